//! A node's way in. A controller's further etcd members are filled once it is a member.

use evenkeel_api::membership::{Member, Phase, Role};
use evenkeel_config::{Component, EtcdCluster};

use super::{Action, Entry, MemberList, Peer, PlanContext, Reason, TIMEOUT, queue};

pub fn next(member: &Member, scene: PlanContext) -> Result<Action, Reason> {
    let etcd = scene.etcd(EtcdCluster::Main);
    // A voter's join is as good as complete, however its agent fares.
    let is_no_voter = |etcd: &&MemberList| !etcd.added_member_of(member).is_some_and(|peer| peer.voter);
    if scene.seen.silence_of(member) >= TIMEOUT
        && (member.added_member.is_none() || etcd.as_ref().is_ok_and(is_no_voter))
    {
        return Ok(Entry::GiveUp.into());
    }
    match (member.role, member.phase) {
        (Role::Worker, Phase::Verified) => Ok(Entry::Complete.into()),
        (Role::Worker, _) | (Role::Controller, Phase::Admitted) => Err(scene.its_own_turn(member)),
        (Role::Controller, _) => {
            let etcd = etcd?;
            match (&member.added_member, etcd.added_member_of(member)) {
                (Some(_), Some(peer)) => settle(member, peer, etcd, scene),
                (None, _) if member.phase == Phase::Prepared => find_added_member(member, etcd, scene),
                _ => Ok(Entry::Unseat.into()),
            }
        }
    }
}

/// Takes a controller that has a seat to full membership. Its promotion comes last, as a voter that fails does harm.
fn settle(member: &Member, peer: &Peer, etcd: &MemberList, scene: PlanContext) -> Result<Action, Reason> {
    if !peer.has_started() {
        let added_member = etcd.added_member(peer, &member.identity.name)?;
        let is_told = member.added_member.as_ref() == Some(&added_member);
        return if is_told { Err(scene.its_own_turn(member)) } else { Ok(Entry::AddedMember(added_member).into()) };
    }
    // etcd never lets a member that has started begin again on an empty directory, so it needs a new ID.
    if !peer.voter && peer.silence >= Some(TIMEOUT) {
        scene.release(peer, etcd)
    } else if member.phase != Phase::Verified {
        Err(scene.its_own_turn(member))
    } else if peer.voter {
        Ok(Entry::Complete.into())
    } else {
        scene.promote(member, peer, etcd)
    }
}

fn find_added_member(member: &Member, etcd: &MemberList, scene: PlanContext) -> Result<Action, Reason> {
    match etcd.peer_of(member, Component::Etcd, scene.membership) {
        // It was added for this node, and the leader was interrupted before it could write that down.
        Some(learner) => Ok(Entry::AddedMember(etcd.added_member(learner, &member.identity.name)?).into()),
        None => queue::add_learner(member, Component::Etcd, etcd, scene),
    }
}
