use evenkeel_api::membership::tokens::TokenEntry;

use super::*;
use crate::etcd::members::timeouts::{BLOCKS_QUEUE_FOR, JOIN_TIMEOUT};

#[test]
fn a_controller_is_promoted_last_and_only_then_spends_its_token() {
    let mut world = World::with_voters(1);
    let id = "t".to_owned();
    let hash = Sha256([0; 32]);
    let role = Role::Controller;
    let token = TokenEntry {
        id,
        hash,
        role,
        created_at: 0,
        expires_at: 9,
        uses: Some(1),
        used: 0,
        abandoned: 0,
        revoked: false,
    };
    world.membership.tokens.insert("t".into(), token);
    assert_eq!(
        world.prepare_joiner(2),
        [
            "n2: added an etcd learner at https://10.0.0.2:2380",
            "n2: assigned it the etcd member a1 of n1=https://10.0.0.1:2380,n2=https://10.0.0.2:2380"
        ]
    );
    world.start("n2");
    assert_eq!(world.reason("n2"), Reason::NodeStarting);
    world.set("n2", Phase::Verified);
    world.kill("n2");
    assert_eq!(world.reason("n2"), Reason::LearnerSilent);
    world.start("n2");
    assert_eq!(world.membership.tokens["t"].used, 0);
    assert_eq!(world.settle(), ["n2: promoted the etcd learner a1", "n2: its join is complete"]);
    assert_eq!((world.membership.tokens["t"].used, &world.membership.members["n2"].token), (1, &None));
    assert_eq!(world.decision(), Decision::Rest);
}

#[test]
fn without_a_proven_list_no_controller_moves_but_a_worker_does() {
    let mut world = World::with_voters(3);
    world.prepare_joiner(4);
    world.add(5, Role::Controller, Phase::Prepared);
    world.agent("n4").silence = Some(JOIN_TIMEOUT);
    world.set("n3", Phase::Departing);
    world.etcd.proven = false;
    assert_eq!(world.decision(), Decision::Wait(Reason::NoQuorum));
    world.add(6, Role::Worker, Phase::Verified);
    assert_eq!(world.decision(), Decision::Take("n6".into(), MembershipChange::Complete.into()));
}

#[test]
fn the_learner_goes_to_the_longest_waiting_joiner_that_answers() {
    let mut world = World::with_voters(1);
    for (number, waited) in [(2, 1), (3, 5), (4, 9)] {
        world.add(number, Role::Controller, Phase::Prepared);
        world.queue(&format!("n{number}"), Duration::from_secs(waited));
    }
    world.agent("n4").silence = LONG;
    assert!(world.settle().iter().all(|step| step.starts_with("n3: ")));
    assert_eq!([world.reason("n2"), world.reason("n4")], [Reason::Behind("n3".into()), Reason::AgentSilent]);
}

#[test]
fn a_learner_that_has_run_under_another_node_is_removed_and_not_adopted() {
    let mut world = World::with_voters(1);
    world.etcd.peers.push(Peer { name: "n2".into(), ..unstarted(7, "https://10.0.0.2:2380".into()) });
    assert_eq!(world.prepare_joiner(2), [""; 0]);
    world.kill("n2");
    assert_eq!(world.settle()[0], "n2: removed the etcd learner 7");
    assert_eq!(world.member("n2").added_member.as_ref().unwrap().id, "a1");
}

#[test]
fn a_voter_at_a_joiners_address_is_left_alone_and_holds_up_no_other() {
    let mut world = World::with_voters(2);
    world.membership.members.remove("n2");
    assert_eq!(world.prepare_joiner(2), [""; 0]);
    assert_eq!(world.reason("n2"), Reason::AddressTaken("n2".into()));
    assert_eq!(world.prepare_joiner(3).len(), 2);
    world.set("n2", Phase::Departing);
    assert_eq!(world.settle(), ["n2: began to shut it out"]);
}

#[test]
fn a_dead_learner_is_removed_only_for_another_joiner() {
    let mut world = World::with_voters(1);
    world.prepare_joiner(2);
    world.agent("n2").silence = LONG;
    assert_eq!(world.settle(), [""; 0]);
    assert_eq!(
        world.prepare_joiner(3)[..3],
        [
            "n3: removed the etcd learner a1",
            "n2: restarted its join, as its etcd learner is gone",
            "n3: added an etcd learner at https://10.0.0.3:2380"
        ]
    );
    let evicted = world.member("n2");
    assert_eq!((evicted.phase, &evicted.added_member), (Phase::Admitted, &None));
}

#[test]
fn a_live_learner_may_hold_up_another_for_three_minutes() {
    let mut world = World::with_voters(1);
    world.prepare_joiner(2);
    world.peer("n2").known_for = BLOCKS_QUEUE_FOR * 2;
    world.queue("n3", BLOCKS_QUEUE_FOR - Duration::from_secs(1));
    assert_eq!(world.prepare_joiner(3), [""; 0]);
    world.queue("n3", BLOCKS_QUEUE_FOR);
    assert_eq!(world.step().unwrap(), "n3: removed the etcd learner a1");
    world.step();
    world.set("n2", Phase::Prepared);
    assert!(world.settle().iter().all(|step| step.starts_with("n3: ")));
}

#[test]
fn a_verified_claim_does_not_outlive_its_member_id() {
    let mut world = World::with_voters(1);
    world.prepare_joiner(2);
    world.set("n2", Phase::Verified);
    world.etcd.peers.pop();
    world.settle();
    assert_eq!(world.member("n2").phase, Phase::Admitted);
}

#[test]
fn a_long_silent_joiner_is_given_up_unless_it_is_a_voter_already() {
    let mut world = World::with_voters(1);
    world.prepare_joiner(2);
    world.add(3, Role::Worker, Phase::Admitted);
    for id in ["n2", "n3"] {
        world.agent(id).silence = Some(JOIN_TIMEOUT);
    }
    let mut promoted = world.clone();
    world.settle();
    assert_eq!([world.member("n2").phase, world.member("n3").phase], [Phase::Expelled; 2]);
    assert_eq!(world.etcd.peers.len(), 1);

    promoted.start("n2");
    promoted.peer("n2").voter = true;
    promoted.set("n2", Phase::Verified);
    promoted.settle();
    assert_eq!(promoted.member("n2").phase, Phase::Member);
}

#[test]
fn a_joiners_learner_is_replaced_when_it_stays_silent_or_its_address_changes() {
    let mut silent = World::with_voters(1);
    silent.prepare_joiner(2);
    silent.start("n2");
    let mut moved = silent.clone();
    silent.peer("n2").silence = Some(JOIN_TIMEOUT);
    moved.member("n2").profile.endpoints.control_plane.as_mut().unwrap().etcd_peer.set_port(2381);
    for mut world in [silent, moved] {
        assert_eq!(
            world.settle(),
            ["n2: removed the etcd learner a1", "n2: restarted its join, as its etcd learner is gone"]
        );
    }
}

#[test]
fn a_joiner_that_votes_early_must_still_verify_itself() {
    let mut world = World::with_voters(1);
    world.prepare_joiner(2);
    world.start("n2");
    world.peer("n2").voter = true;
    assert_eq!(world.reason("n2"), Reason::NodeStarting);
}

#[test]
fn a_step_is_dropped_when_its_node_has_moved_on() {
    let mut world = World::with_voters(1);
    let planned = world.add(2, Role::Worker, Phase::Verified).clone();
    world.set("n2", Phase::Departing);
    assert!(!MembershipChange::Complete.apply(&planned, 0, &mut world.membership));
    assert_eq!(world.member("n2").phase, Phase::Departing);
}

#[test]
fn a_refusal_that_means_not_yet_is_told_from_a_fault() {
    let said = "etcdserver: can only promote a learner member which is in sync with leader";
    assert_eq!(Reason::of_refusal(said), Some(Reason::CatchingUp));
    assert_eq!(Reason::of_refusal("etcdserver: unhealthy cluster"), Some(Reason::Settling));
    assert_eq!(Reason::of_refusal("etcdserver: request timed out"), None);
}
