//! A node's way in. A controller's further posts are filled once it is a member.

use evenkeel_config::{Component, EtcdCluster};

use super::{Action, Entry, Membership, PATIENCE, Peer, Reason, Scene, queue};
use crate::roster::{Member, Phase, Role};

pub fn next(member: &Member, scene: Scene) -> Result<Action, Reason> {
    let etcd = scene.etcd(EtcdCluster::Main);
    // A voter's join is as good as complete, however its agent fares.
    let is_no_voter = |etcd: &&Membership| !etcd.seat_of(member).is_some_and(|peer| peer.voter);
    if scene.seen.silence_of(member) >= PATIENCE && (member.seat.is_none() || etcd.as_ref().is_ok_and(is_no_voter)) {
        return Ok(Entry::GiveUp.into());
    }
    match (member.role, member.phase) {
        (Role::Worker, Phase::Verified) => Ok(Entry::Complete.into()),
        (Role::Worker, _) | (Role::Controller, Phase::Admitted) => Err(scene.its_own_turn(member)),
        (Role::Controller, _) => {
            let etcd = etcd?;
            match (&member.seat, etcd.seat_of(member)) {
                (Some(_), Some(peer)) => settle(member, peer, etcd, scene),
                (None, _) if member.phase == Phase::Prepared => find_seat(member, etcd, scene),
                _ => Ok(Entry::Unseat.into()),
            }
        }
    }
}

/// Takes a controller that has a seat to full membership. Its promotion comes last, as a voter that fails does harm.
fn settle(member: &Member, peer: &Peer, etcd: &Membership, scene: Scene) -> Result<Action, Reason> {
    if !peer.has_started() {
        let seat = etcd.seat(peer, &member.identity.name)?;
        let is_told = member.seat.as_ref() == Some(&seat);
        return if is_told { Err(scene.its_own_turn(member)) } else { Ok(Entry::Seat(seat).into()) };
    }
    // etcd never lets a member that has started begin again on an empty folder, so it needs a new ID.
    if !peer.voter && peer.silence >= Some(PATIENCE) {
        scene.release(peer, etcd)
    } else if member.phase != Phase::Verified {
        Err(scene.its_own_turn(member))
    } else if peer.voter {
        Ok(Entry::Complete.into())
    } else {
        scene.promote(member, peer, etcd)
    }
}

fn find_seat(member: &Member, etcd: &Membership, scene: Scene) -> Result<Action, Reason> {
    match etcd.peer_of(member, Component::Etcd, scene.roster) {
        // It was added for this node, and the steward was interrupted before it could write that down.
        Some(learner) => Ok(Entry::Seat(etcd.seat(learner, &member.identity.name)?).into()),
        None => queue::add_learner(member, Component::Etcd, etcd, scene),
    }
}
