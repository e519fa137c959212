use proptest::prelude::*;

use super::*;
use crate::etcd::members::{Shortfall, timeouts::STARTS_WITHIN};

#[test]
fn a_leader_hands_over_to_one_that_stays_before_it_is_removed() {
    let mut world = World::with_voters(3);
    world.set("n1", Phase::Departing);
    world.set("n2", Phase::Draining);
    assert_eq!(
        world.settle(),
        ["n1: moved etcd's leadership to 3", "n1: removed the etcd voter 1", "n1: began to shut it out"]
    );
}

#[test]
fn a_voter_stays_while_the_rest_need_it() {
    let mut world = World::with_voters(1);
    world.set("n1", Phase::Departing);
    assert_eq!(world.reason("n1"), Reason::Needed(Shortfall::LastVoter));

    let mut world = World::with_voters(3);
    world.set("n2", Phase::Departing);
    world.kill("n3");
    assert_eq!(
        world.reason("n2").to_string(),
        "its etcd member is needed: only 1 of the 2 remaining voters would be healthy (down: n3)"
    );
    world.set("n3", Phase::Departing);
    assert_eq!(world.settle()[0], "n3: removed the etcd voter 3");
    assert_eq!(world.etcd.peers.len(), 1);
}

#[test]
fn a_dead_voter_goes_before_the_join_that_it_blocks() {
    let mut world = World::with_voters(3);
    world.kill("n3");
    world.prepare_joiner(4);
    assert_eq!(world.reason("n4"), Reason::VoterDown("n3".into()));
    world.set("n3", Phase::Departing);
    assert_eq!(world.settle()[0], "n3: removed the etcd voter 3");
    assert!(world.member("n4").added_member.is_some());
}

#[test]
fn a_removal_gives_a_new_learner_a_moment_to_start_and_then_corrects_its_member_id() {
    let mut world = World::with_voters(2);
    world.prepare_joiner(3);
    world.set("n2", Phase::Departing);
    assert_eq!(world.reason("n2"), Reason::Starting("n3".into()));
    let mut late = world.clone();
    let mut dead = world;
    late.peer("n3").known_for = STARTS_WITHIN;
    dead.agent("n3").silence = LONG;
    for mut world in [late, dead] {
        world.settle();
        let added_member = world.member("n3").added_member.clone().unwrap();
        assert_eq!(added_member.initial_cluster, "n1=https://10.0.0.1:2380,n3=https://10.0.0.3:2380");
    }
}

#[test]
fn a_join_that_is_given_up_loses_even_a_learner_that_was_never_written_down() {
    let mut world = World::with_voters(1);
    world.add(2, Role::Controller, Phase::Prepared);
    world.step();
    world.set("n2", Phase::Departing);
    assert_eq!(world.settle(), ["n2: removed the etcd learner a1", "n2: began to shut it out"]);
}

/// What a node does by itself once it has been assigned a member.
fn carry_on(world: &mut World, id: &str) {
    let member = world.member(id).clone();
    match member.phase {
        Phase::Admitted => world.set(id, Phase::Prepared),
        Phase::Prepared
            if member.added_member.as_ref().is_some_and(|added| world.etcd.with_id(&added.id).is_some()) =>
        {
            world.start(id);
            world.set(id, Phase::Verified);
        }
        _ => {}
    }
}

proptest! {
    /// `World::step` checks the quorum after each change.
    #[test]
    fn any_history_keeps_the_quorum_and_converges(events in prop::collection::vec((0..7, 2..7u8), 0..80)) {
        let mut world = World::with_voters(3);
        for (event, number) in events {
            let id = format!("n{number}");
            let Some(member) = world.membership.members.get(&id).cloned() else {
                world.add(number, Role::Controller, Phase::Admitted);
                continue;
            };
            let peer = world.etcd.peer_of(&member, Component::Etcd, &world.membership);
            let peer = peer.filter(|peer| peer.has_started()).cloned();
            match (event, peer) {
                (0, _) if member.phase < Phase::Departing => world.set(&id, Phase::Departing),
                (1, Some(peer)) if !peer.leader => {
                    world.kill(&id);
                    if world.etcd.can_lose(&[], &world.membership).is_err() {
                        world.start(&id);
                    }
                }
                (2, _) => world.agent(&id).silence = LONG,
                (3, _) => carry_on(&mut world, &id),
                _ => drop(world.step()),
            }
        }
        world.agents.values_mut().for_each(|agent| agent.silence = None);
        world.etcd.peers.iter_mut().filter(|peer| peer.has_started()).for_each(|peer| peer.silence = None);
        for _ in 0..10 {
            world.settle();
            world.membership.members.clone().keys().for_each(|id| carry_on(&mut world, id));
        }
        prop_assert_eq!(world.decision(), Decision::Rest);
        let members = world.membership.members.values().filter(|member| member.phase == Phase::Member);
        let mut voters: Vec<_> = world.etcd.peers.iter().map(|peer| (&peer.name, peer.voter)).collect();
        voters.sort();
        prop_assert_eq!(voters, members.map(|member| (&member.id, true)).collect::<Vec<_>>());
    }
}
