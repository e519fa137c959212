use evenkeel_api::{etcd::Rebuild, membership::Maintenance};

use super::*;
use crate::etcd::members::{
    rebuild::REBUILDS_KEPT,
    timeouts::{BLOCKS_QUEUE_FOR, CATCHES_UP_WITHIN},
};

/// Three controllers, of which n3 has been assigned a new learner.
fn with_new_learner() -> World {
    let mut world = World::with_voters(3);
    world.fail("n3", ETCD, Cause::Damaged);
    world.settle();
    world.say("n3", ETCD, ReportedState::Ready);
    world.settle();
    world
}

#[test]
fn a_broken_leader_hands_over_and_comes_back_as_a_learner() {
    let mut world = World::with_voters(3);
    world.fail("n1", ETCD, Cause::Diverged);
    assert_eq!(
        world.settle(),
        [
            "n1: moved etcd's leadership to 2",
            "n1: removed the etcd voter 1",
            "n1: its etcd is to be rebuilt, as its data differs from the others'"
        ]
    );
    world.say("n1", ETCD, ReportedState::Unfit);
    assert_eq!(world.reason("n1"), Reason::Unfit);
    world.say("n1", ETCD, ReportedState::Ready);
    assert_eq!(world.settle()[0], "n1: added an etcd learner at https://10.0.0.1:2380");
    world.start_member("n1", ETCD);
    assert_eq!(world.settle(), ["n1: promoted the etcd learner a1", "n1: its etcd votes"]);
    assert_eq!(world.etcd_member("n1", ETCD).rebuilds, [Rebuild { at: 0, cause: Cause::Diverged, member: "1".into() }]);
    world.say("n1", ETCD, ReportedState::Broken { id: "1".into(), cause: Cause::Diverged });
    assert!(world.is_at_rest(), "a late report about the old member has counted");
}

#[test]
fn nothing_is_touched_unless_the_others_are_a_sound_quorum() {
    let mut world = World::with_voters(3);
    world.fail("n2", ETCD, Cause::Diverged);
    world.fail("n3", ETCD, Cause::Diverged);
    assert_eq!(world.decision(), Decision::Wait(Reason::OthersLackQuorum { healthy: 1, voters: 3 }));
    for voters in [1, 2] {
        let mut world = World::with_voters(voters);
        world.fail("n1", ETCD, Cause::Diverged);
        assert_eq!(world.settle(), NOTHING);
    }
}

#[test]
fn a_broken_voter_does_not_count_for_anothers_departure() {
    let mut world = World::with_voters(3);
    world.policy.rebuild = false;
    world.fail("n3", ETCD, Cause::Diverged);
    world.set("n2", Phase::Departing);
    assert_eq!(world.settle(), NOTHING);
}

#[test]
fn an_unproven_list_moves_nothing() {
    let mut world = World::with_voters(3);
    world.fail("n3", ETCD, Cause::Damaged);
    world.etcd.proven = false;
    world.etcd.peers.remove(1);
    assert_eq!(world.decision(), Decision::Wait(Reason::NoQuorum));
}

#[test]
fn a_member_that_is_down_or_recovers_is_not_rebuilt() {
    let mut world = World::with_voters(3);
    world.fail("n3", ETCD, Cause::Damaged);
    world.say("n3", ETCD, ReportedState::Holds { id: "3".into() });
    assert!(world.is_at_rest());
}

#[test]
fn two_broken_of_five_are_removed_before_either_is_added() {
    let mut world = World::with_voters(5);
    for node in ["n4", "n5"] {
        world.fail(node, ETCD, Cause::Damaged);
    }
    world.settle();
    assert_eq!(world.etcd.peers.len(), 3);
    world.say("n4", ETCD, ReportedState::Ready);
    world.say("n5", ETCD, ReportedState::Ready);
    world.settle();
    assert_eq!(world.reason("n5"), Reason::Behind("n4".into()));
}

#[test]
fn maintenance_and_the_setting_pause_both_halves_of_a_rebuild() {
    type Pause = fn(&mut World);
    let pauses: [(Pause, _); 2] = [
        (|world| world.member("n3").maintenance = Maintenance::On, Reason::InMaintenance),
        (|world| world.policy.rebuild = false, Reason::RebuildsOff),
    ];
    for (pause, reason) in pauses {
        let mut broken = World::with_voters(3);
        broken.fail("n3", ETCD, Cause::Damaged);
        let mut vacant = broken.clone();
        vacant.settle();
        vacant.say("n3", ETCD, ReportedState::Ready);
        for mut world in [broken, vacant] {
            pause(&mut world);
            assert_eq!(world.decision(), Decision::Wait(reason.clone()));
        }
    }
}

#[test]
fn a_removed_node_is_never_brought_back() {
    let mut world = World::with_voters(3);
    world.set("n3", Phase::Departing);
    world.settle();
    for claim in [ReportedState::Broken { id: "3".into(), cause: Cause::Removed }, ReportedState::Ready] {
        world.say("n3", ETCD, claim);
        assert!(world.is_at_rest());
    }
}

#[test]
fn rebuilds_that_repeat_are_put_off_longer_each_time_and_old_ones_are_forgiven() {
    let mut world = World::with_voters(3);
    let mut pauses = Vec::new();
    for round in 0..15 {
        world.now += if round == 14 { 7 * 3600 } else { 1 };
        world.fail("n3", ETCD, Cause::Damaged);
        world.settle();
        world.say("n3", ETCD, ReportedState::Ready);
        let vacated = world.now;
        while matches!(world.decision(), Decision::Wait(Reason::BackingOff(_))) {
            world.now += 1;
        }
        pauses.push(world.now - vacated);
        world.fill("n3", ETCD);
    }
    assert_eq!(pauses, [0, 0, 0, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 1280, 1280, 0]);
    assert_eq!(world.etcd_member("n3", ETCD).rebuilds.len(), REBUILDS_KEPT);
}

#[test]
fn a_member_that_was_added_again_by_hand_is_adopted_unless_it_has_run_elsewhere() {
    let mut world = World::with_voters(3);
    world.policy.rebuild = false;
    world.etcd.peers[2] = Peer { voter: true, ..unstarted(0x77, "https://10.0.0.3:2380".into()) };
    assert_eq!(world.settle(), ["n3: its etcd is to be rebuilt, as it was removed from etcd by hand"]);
    let mut stranger = world.clone();
    world.fill("n3", ETCD);
    assert_eq!(world.id_of("n3", ETCD), "77");

    stranger.start("n3");
    stranger.say("n3", ETCD, ReportedState::Ready);
    assert_eq!(stranger.reason("n3"), Reason::AddressTaken("n3".into()));
    stranger.kill("n3");
    assert_eq!(stranger.settle(), ["n3: removed the etcd voter 77"]);
}

#[test]
fn a_learner_is_promoted_only_while_it_and_its_node_answer() {
    let mut world = with_new_learner();
    world.start("n3");
    assert_eq!(world.reason("n3"), Reason::NodeStarting);
    world.start_member("n3", ETCD);
    world.agent("n3").silence = LONG;
    assert_eq!(world.reason("n3"), Reason::AgentSilent);
    world.kill("n3");
    assert_eq!(world.reason("n3"), Reason::LearnerSilent);
}

#[test]
fn a_learner_that_breaks_is_rebuilt_in_its_turn() {
    let mut world = with_new_learner();
    world.fail("n3", ETCD, Cause::Damaged);
    assert_eq!(world.settle()[0], "n3: removed the etcd learner a1");
    assert_eq!(world.etcd_member("n3", ETCD).rebuilds.len(), 2);
}

#[test]
fn slow_catching_up_is_no_failure_and_yet_holds_no_join_up_for_ever() {
    let mut world = with_new_learner();
    let learner = world.peer("n3");
    learner.known_for = CATCHES_UP_WITHIN * 9;
    learner.silence = Some(CATCHES_UP_WITHIN * 9);
    assert_eq!(world.settle(), NOTHING);
    world.queue("n4", BLOCKS_QUEUE_FOR * 2);
    assert_eq!(world.prepare_joiner(4), NOTHING);
    let mut unfit = world.clone();
    let mut dead = world.clone();
    unfit.say("n3", ETCD, ReportedState::Unfit);
    dead.agent("n3").silence = Some(BLOCKS_QUEUE_FOR);
    world.queue("n4", CATCHES_UP_WITHIN);
    for mut world in [world, unfit, dead] {
        assert_eq!(world.settle()[0], "n4: removed the etcd learner a1");
        assert!(world.member("n4").added_member.is_some());
        assert_eq!(world.etcd_member("n3", ETCD).rebuilds.len(), 1);
    }
}

#[test]
fn a_stuck_joiner_makes_way_for_a_repair() {
    let mut world = World::with_voters(3);
    world.prepare_joiner(4);
    world.start("n4");
    world.fail("n3", ETCD, Cause::Damaged);
    world.settle();
    world.say("n3", ETCD, ReportedState::Ready);
    assert_eq!(world.reason("n3"), Reason::Behind("n4".into()));
    world.peer("n4").known_for = BLOCKS_QUEUE_FOR;
    world.queue("n3", BLOCKS_QUEUE_FOR);
    world.fill("n3", ETCD);
}
