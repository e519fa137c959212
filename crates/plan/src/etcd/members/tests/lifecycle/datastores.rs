use evenkeel_config::DatastoreName;

use super::*;
use crate::membership::departure;

fn name() -> DatastoreName {
    "events".parse().unwrap()
}

fn events() -> Component {
    Component::Datastore(name())
}

/// Each controller votes in it. n1 has bootstrapped it, as e1.
fn with_datastore(controllers: u8) -> World {
    let mut world = World::with_voters(controllers);
    world.policy.datastores.insert(name());
    world.say("n1", events(), ReportedState::Ready);
    let first_controller = unstarted(0xe1, world.sockets("n1", events()).peer_url());
    let first_controller = Peer { name: "n1".into(), voter: true, leader: true, silence: None, ..first_controller };
    world.datastores.push(MemberList::new(EtcdCluster::Datastore(name()), true, vec![first_controller]));
    world.say("n1", events(), ReportedState::Holds { id: "e1".into() });
    (2..=controllers).for_each(|number| world.fill(&format!("n{number}"), events()));
    world
}

#[test]
fn it_is_bootstrapped_once_whatever_becomes_of_its_first_controller() {
    let mut world = World::with_voters(3);
    world.say("n1", events(), ReportedState::Unfit);
    for node in ["n2", "n3"] {
        world.say(node, events(), ReportedState::Ready);
    }
    let member_states = ["n1", "n2", "n3"].map(|node| world.etcd_member(node, events()).member_state.clone());
    assert_eq!(member_states, [EtcdMemberState::Vacant, EtcdMemberState::Bootstrapping, EtcdMemberState::Vacant]);
    world.membership.members.remove("n2");
    world.say("n3", events(), ReportedState::Ready);
    assert_eq!(world.reason("n3"), Reason::DatastoreDown(name()));
}

#[test]
fn one_that_was_taken_out_of_the_config_is_forgotten_and_resumes_with_its_data() {
    let mut world = with_datastore(1);
    let silence = |world: &mut World| apply_reports(&mut world.membership, "n1", &[].into(), &world.policy, 0);
    silence(&mut world);
    assert_eq!(world.member("n1").etcd_members.len(), 2);
    world.policy.datastores.clear();
    silence(&mut world);
    assert_eq!((world.member("n1").etcd_members.len(), world.membership.bootstrapped.len()), (1, 0));
    world.say("n1", events(), ReportedState::Holds { id: "e1".into() });
    assert!(world.is_at_rest() && world.membership.bootstrapped.contains_key("events"));
}

#[test]
fn its_member_is_rebuilt_apart_from_the_main_one() {
    let mut world = with_datastore(3);
    let main = world.etcd.clone();
    world.fail("n3", events(), Cause::Wiped);
    assert_eq!(clusters_to_list(&world.membership, &world.policy), [EtcdCluster::Datastore(name())].into());
    assert_eq!(world.settle()[0], "n3: removed the etcd-events voter a2");
    world.fill("n3", events());
    assert_eq!(world.etcd, main);
}

#[test]
fn a_departing_controller_leaves_it_before_the_main_etcd() {
    let mut world = with_datastore(3);
    world.set("n1", Phase::Departing);
    assert_eq!(
        world.settle(),
        [
            "n1: moved etcd-events's leadership to a1",
            "n1: removed the etcd-events voter e1",
            "n1: its etcd-events is no member any more",
            "n1: moved etcd's leadership to 2",
            "n1: removed the etcd voter 1",
            "n1: began to shut it out"
        ]
    );
}

#[test]
fn a_controller_that_it_needs_cannot_depart() {
    let mut world = with_datastore(3);
    world.peer_at("n2", events()).silence = LONG;
    let may_depart =
        |lists: &[MemberList]| departure::may_depart(&world.membership.members["n3"], lists, &world.membership);
    let lists = [world.etcd.clone(), world.datastores[0].clone()];
    assert!(matches!(may_depart(&lists), Err(Reason::Needed(_))));
    assert_eq!(may_depart(&lists[..1]), Err(Reason::DatastoreDown(name())));
}

#[test]
fn without_its_quorum_a_dead_controller_leaves_the_main_etcd_and_is_not_yet_shut_out() {
    let mut world = with_datastore(3);
    world.datastores.clear();
    world.kill("n3");
    assert_eq!(
        departure::may_depart(&world.membership.members["n3"], &[world.etcd.clone()], &world.membership),
        Ok(())
    );
    world.set("n3", Phase::Departing);
    assert_eq!(world.settle(), ["n3: removed the etcd voter 3"]);
    assert_eq!(world.reason("n3"), Reason::DatastoreDown(name()));
}
