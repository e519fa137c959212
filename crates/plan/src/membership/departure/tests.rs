use std::time::Duration;

use serde_json::json;

use super::{actions::CLOCKS_DIFFER_BY, *};
use crate::etcd::members::tests::World;

const LEAVE: Change = Change::Leave { drain: true };
const FORCE: Change = Change::Leave { drain: false };
const DAY: Duration = Duration::from_secs(86_400);

fn ask(world: &mut World, node: &str, change: Change) -> Result<Option<String>, String> {
    let node_request = NodeRequest { node: node.into(), id: None, change };
    let before = world.membership.clone();
    grant(&node_request, std::slice::from_ref(&world.etcd), &mut world.membership)
        .map(|outcome| outcome.pending)
        .map_err(|refusal| {
            assert_eq!(world.membership, before);
            format!("{}; {}", refusal.diagnosis.message, refusal.diagnosis.hint.unwrap())
        })
}

fn refused(world: &mut World, node: &str, change: Change, words: &str) {
    let said = ask(world, node, change).unwrap_err();
    assert!(said.contains(words), "{said}");
}

fn finish(world: &mut World, id: &str) -> NodeAction {
    let action = NodeAction::of(world.member(id)).unwrap();
    assert!(action.finish(id, &mut world.membership, DAY, 100));
    action
}

#[test]
fn a_mistyped_name_gets_the_nearest() {
    let mut world = World::with_voters(1);
    world.add(2, Role::Worker, Phase::Member).identity.name = "storage-1".into();
    refused(&mut world, "storag-1", LEAVE, "no node named storag-1; did you mean `storage-1`?");
}

#[test]
fn the_last_controller_stays_whoever_else_is_on_the_way() {
    let mut world = World::with_voters(1);
    world.add(5, Role::Worker, Phase::Member);
    refused(&mut world, "n1", FORCE, "n1 is the last controller");
    world.add(2, Role::Controller, Phase::Verified);
    refused(&mut world, "n1", LEAVE, "wait for the join of n2");

    let mut world = World::with_voters(2);
    ask(&mut world, "n2", LEAVE).unwrap();
    refused(&mut world, "n1", LEAVE, "n2 is leaving");
}

#[test]
fn dead_voters_and_those_already_leaving_count_against_the_quorum() {
    let mut world = World::with_voters(4);
    world.kill("n4");
    ask(&mut world, "n3", LEAVE).unwrap();
    refused(&mut world, "n2", FORCE, "etcd would lose its quorum without n2");
    ask(&mut world, "n4", LEAVE).unwrap();
    ask(&mut world, "n2", LEAVE).unwrap();
}

#[test]
fn dead_controllers_can_be_removed_while_others_wait_to_leave_if_a_healthy_one_stays() {
    let mut world = World::with_voters(5);
    ask(&mut world, "n1", FORCE).unwrap();
    ask(&mut world, "n2", FORCE).unwrap();
    world.kill("n3");
    world.kill("n4");
    refused(&mut world, "n5", FORCE, "etcd would lose its quorum without n5");
    ask(&mut world, "n3", FORCE).unwrap();
    ask(&mut world, "n4", FORCE).unwrap();

    let mut world = World::with_voters(5);
    for leaver in ["n1", "n2", "n3"] {
        ask(&mut world, leaver, FORCE).unwrap();
    }
    world.kill("n4");
    world.kill("n5");
    refused(&mut world, "n4", FORCE, "etcd would lose its quorum without n4");
}

#[test]
fn a_drained_controller_goes_on_serving_if_a_voter_has_died_meanwhile() {
    let mut world = World::with_voters(3);
    ask(&mut world, "n2", LEAVE).unwrap();
    assert_eq!(may_depart(&world.membership.members["n2"], &[world.etcd.clone()], &world.membership), Ok(()));
    world.kill("n3");
    assert!(may_depart(&world.membership.members["n2"], &[world.etcd.clone()], &world.membership).is_err());
    assert_eq!(ask(&mut world, "n2", LEAVE), Ok(Some("evicting its pods".into())));
}

#[test]
fn two_voters_with_one_dead_is_final_and_a_larger_loss_may_be_local() {
    let code = |voters, silent| without_quorum(voters, &vec!["n".into(); silent]).map(|refusal| refusal.code);
    assert_eq!([code(2, 1), code(3, 2)], [Some(Code::Conflict), Some(Code::Unavailable)]);
    assert_eq!([code(2, 0), code(3, 1), code(0, 0)], [None; 3]);
}

#[test]
fn a_joiner_and_a_forced_node_skip_the_drain_and_cannot_come_back() {
    let mut world = World::with_voters(1);
    world.add(2, Role::Controller, Phase::Prepared);
    world.add(3, Role::Worker, Phase::Draining);
    for (id, change) in [("n2", LEAVE), ("n3", FORCE), ("n3", LEAVE)] {
        ask(&mut world, id, change).unwrap();
        assert_eq!(world.member(id).phase, Phase::Departing);
        refused(&mut world, id, Change::Stay, "too late");
    }
}

#[test]
fn a_repeated_request_ends_at_the_tombstone_and_spares_a_successor() {
    let mut world = World::with_voters(1);
    world.add(2, Role::Worker, Phase::Expelled);
    finish(&mut world, "n2");
    refused(&mut world, "n2", LEAVE, "already been removed");
    world.add(3, Role::Worker, Phase::Member).identity.name = "n2".into();
    let node_request = NodeRequest { node: "n2".into(), id: Some("n2".into()), change: LEAVE };
    assert_eq!(grant(&node_request, &[], &mut world.membership).unwrap().pending, None);
    assert!(!has_work(&world.membership));
}

#[test]
fn a_command_that_still_waits_does_not_undo_a_cancellation() {
    let mut world = World::with_voters(2);
    ask(&mut world, "n2", LEAVE).unwrap();
    let again = NodeRequest { node: "n2".into(), id: Some("n2".into()), change: LEAVE };
    assert!(grant(&again, &[], &mut world.membership).is_ok());
    ask(&mut world, "n2", Change::Stay).unwrap();
    assert_eq!(grant(&again, &[], &mut world.membership).unwrap_err().code, Code::Conflict);
    assert_eq!(world.member("n2").phase, Phase::Member);
}

#[test]
fn staying_uncordons_unless_the_node_is_in_maintenance() {
    let mut world = World::with_voters(2);
    ask(&mut world, "n2", LEAVE).unwrap();
    assert!(ask(&mut world, "n2", Change::Stay).unwrap().is_some());
    assert!(!NodeAction::DrainToLeave.finish("n2", &mut world.membership, DAY, 0));
    assert_eq!(finish(&mut world, "n2"), NodeAction::Uncordon);
    assert_eq!(ask(&mut world, "n2", Change::Stay), Ok(None));

    ask(&mut world, "n2", Change::Maintenance(true)).unwrap();
    assert_eq!(finish(&mut world, "n2"), NodeAction::DrainToMaintain);
    ask(&mut world, "n2", LEAVE).unwrap();
    refused(&mut world, "n2", Change::Maintenance(true), "is leaving");
    assert_eq!(ask(&mut world, "n2", Change::Stay), Ok(None));
    assert_eq!(ask(&mut world, "n2", Change::Maintenance(true)), Ok(None));
    assert!(!has_work(&world.membership));
    ask(&mut world, "n2", Change::Maintenance(false)).unwrap();
    assert_eq!(finish(&mut world, "n2"), NodeAction::Uncordon);
}

#[test]
fn a_tombstone_outlasts_the_certificates() {
    let mut world = World::with_voters(1);
    world.add(2, Role::Worker, Phase::Expelled);
    finish(&mut world, "n2");
    assert_eq!(prune(&mut world.membership, 100 + 86_400 + CLOCKS_DIFFER_BY), [""; 0]);
    assert_eq!(prune(&mut world.membership, 101 + 86_400 + CLOCKS_DIFFER_BY), ["n2"]);
}

#[test]
fn tombstones_are_pruned_a_hundred_at_a_time() {
    let mut world = World::with_voters(1);
    for number in 2..152 {
        world.add(number, Role::Worker, Phase::Expelled);
        finish(&mut world, &format!("n{number}"));
    }
    assert_eq!([(); 3].map(|()| prune(&mut world.membership, i64::MAX).len()), [100, 50, 0]);
}

#[test]
fn only_a_node_with_finalizers_is_patched_before_its_deletion() {
    let patch = |metadata| without_finalizers(&serde_json::from_value(json!({"metadata": metadata})).unwrap());
    assert_eq!(patch(json!({"finalizers": ["example.test/stay"]})), Some(json!({"metadata": {"finalizers": null}})));
    assert_eq!(patch(json!({})), None);
}
