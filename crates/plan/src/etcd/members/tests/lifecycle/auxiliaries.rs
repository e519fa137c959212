use super::*;
use crate::{etcd::members::auxiliaries::SETTLES_FOR, membership::departure};

const FIRST: Component = Component::Auxiliary(1);
const SECOND: Component = Component::Auxiliary(2);

/// n1 with both auxiliary members, which are a1 and a2.
fn with_controllers(count: u8) -> World {
    let mut world = World::with_voters(1);
    world.policy.auxiliaries_until = Some(3);
    world.fill("n1", FIRST);
    world.fill("n1", SECOND);
    (2..=count).for_each(|number| world.join(number));
    world
}

fn calm(world: &mut World) {
    world.etcd.steady_for = SETTLES_FOR;
    world.agents.values_mut().for_each(|agent| agent.sends_to = Some(Vec::new()));
}

#[test]
fn they_are_added_before_a_joiner_under_names_of_their_own() {
    let mut world = World::with_voters(1);
    world.policy.auxiliaries_until = Some(3);
    world.say("n1", FIRST, ReportedState::Ready);
    assert_eq!(
        world.prepare_joiner(2)[1],
        "n1: assigned it the etcd-auxiliary-1 member a1 of n1-auxiliary-1=https://10.0.0.1:12380,n1=https://10.0.0.1:2380"
    );
    assert_eq!(world.reason("n2"), Reason::Behind("n1-auxiliary-1".into()));
}

#[test]
fn a_half_built_cluster_rests_and_can_remove_a_dead_joiner() {
    let mut world = with_controllers(2);
    world.kill("n2");
    assert!(world.is_at_rest());
    world.set("n2", Phase::Departing);
    assert_eq!(world.settle(), ["n2: removed the etcd voter a3", "n2: began to shut it out"]);
}

#[test]
fn leadership_goes_back_to_a_permanent_member() {
    let mut world = with_controllers(2);
    world.etcd.peers.iter_mut().for_each(|peer| peer.leader = peer.id == 0xa1);
    let mut alone = world.clone();
    assert_eq!(world.settle(), ["n1: moved etcd's leadership to 1"]);
    alone.kill("n1");
    alone.kill("n2");
    assert_eq!(alone.settle(), NOTHING);
}

#[test]
fn they_retire_one_at_a_time_once_unused_and_never_come_back() {
    let mut world = with_controllers(3);
    assert_eq!(world.settle(), ["n1: its etcd-auxiliary-1 begins to retire"]);
    assert_eq!(world.reason("n1"), Reason::Settling);
    calm(&mut world);
    for sends_to in [None, Some(vec![world.sockets("n1", FIRST).client])] {
        world.agent("n2").sends_to = sends_to;
        assert_eq!(world.reason("n1"), Reason::InUse("n2".into()));
    }
    calm(&mut world);
    assert_eq!(
        world.settle(),
        [
            "n1: removed the etcd voter a1",
            "n1: its etcd-auxiliary-1 has retired",
            "n1: its etcd-auxiliary-2 begins to retire",
            "n1: removed the etcd voter a2",
            "n1: its etcd-auxiliary-2 has retired"
        ]
    );
    world.set("n3", Phase::Departing);
    world.settle();
    world.say("n1", FIRST, ReportedState::Ready);
    assert!(world.is_at_rest());
}

#[test]
fn a_retirement_waits_for_a_sick_member_and_is_called_off_when_one_leaves() {
    let mut world = with_controllers(3);
    world.settle();
    calm(&mut world);
    world.kill("n3");
    assert_eq!(world.decision(), Decision::Wait(Reason::TooFewPermanent(3)));
    world.set("n3", Phase::Departing);
    assert_eq!(world.settle()[0], "n1: its etcd-auxiliary-1 votes");
    assert_eq!(world.etcd.voters().count(), 4);
}

#[test]
fn a_broken_one_is_rebuilt_only_while_it_is_needed() {
    let mut world = with_controllers(2);
    world.fail("n1", SECOND, Cause::Damaged);
    world.settle();
    let mut complete = world.clone();
    world.fill("n1", SECOND);
    complete.join(3);
    complete.say("n1", SECOND, ReportedState::Ready);
    complete.settle();
    assert_eq!(complete.etcd_member("n1", SECOND).member_state, EtcdMemberState::Retired);
}

#[test]
fn dropping_the_setting_retires_them_as_far_as_the_quorum_allows() {
    let mut alone = with_controllers(1);
    let mut limping = with_controllers(2);
    limping.kill("n2");
    for (world, voters) in [(&mut alone, 1), (&mut limping, 3)] {
        world.policy.auxiliaries_until = None;
        calm(world);
        world.settle();
        assert_eq!(world.etcd.voters().count(), voters);
    }
    assert!(alone.is_at_rest());
}

#[test]
fn their_host_gives_them_up_first_when_it_leaves() {
    let mut world = with_controllers(2);
    let mut limping = world.clone();
    limping.kill("n2");
    assert!(departure::may_depart(&limping.membership.members["n1"], &[limping.etcd], &limping.membership).is_err());
    world.set("n1", Phase::Departing);
    assert_eq!(
        world.settle(),
        [
            "n1: removed the etcd voter a1",
            "n1: its etcd-auxiliary-1 has retired",
            "n1: removed the etcd voter a2",
            "n1: its etcd-auxiliary-2 has retired",
            "n1: moved etcd's leadership to a3",
            "n1: removed the etcd voter 1",
            "n1: began to shut it out"
        ]
    );
}
