//! The temporary voters on the first host: they never lead for long, and they go once they are not needed.

use std::time::Duration;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{Member, Membership, Phase},
};
use evenkeel_config::Component;

use super::{Policy, RepairInput, Rule};
use crate::etcd::members::{Action, EtcdMemberChange, Peer, Reason, Reconfigure};

/// For this long nothing in etcd may have changed before an auxiliary member is removed.
pub(super) const SETTLES_FOR: Duration = Duration::from_secs(5);
/// A controller whose agent has been silent for this long is taken to use no auxiliary member.
const IGNORED_AFTER: Duration = Duration::from_secs(60);

pub fn voting_auxiliaries(membership: &Membership) -> impl Iterator<Item = (&Member, Component, &EtcdMember)> {
    membership.etcd_members().filter(|(_, component, etcd_member)| {
        matches!(component, Component::Auxiliary(_))
            && matches!(etcd_member.member_state, EtcdMemberState::Voting { .. } | EtcdMemberState::Retiring { .. })
    })
}

/// The member IDs of the voters that are there to stay.
fn permanent(membership: &Membership) -> impl Iterator<Item = &str> {
    let staying = membership.members.values().filter(|member| member.phase == Phase::Member);
    staying.filter_map(|member| match &member.etcd_members.get(&Component::Etcd)?.member_state {
        EtcdMemberState::Voting { id } => Some(id.as_str()),
        _ => None,
    })
}

/// Whether this is an auxiliary etcd member that is no longer needed, provided that the permanent voters are healthy.
pub(super) fn is_due(component: Component, membership: &Membership, policy: &Policy) -> bool {
    matches!(component, Component::Auxiliary(_))
        && permanent(membership).count() >= policy.auxiliaries_until.unwrap_or(0).into()
}

/// For one that votes.
pub(super) fn next(peer: &Peer, case: RepairInput) -> Result<Option<Action>, Reason> {
    let RepairInput { component, etcd_member, etcd, scene, .. } = case;
    if peer.leader && peer.is_healthy() {
        let is_permanent = |restore_target: &&Peer| permanent(scene.membership).any(|id| id == restore_target.hex_id());
        if let Some(restore_target) = scene.restore_targets(etcd).into_iter().find(is_permanent) {
            return etcd.order(Reconfigure::MoveLeader(restore_target.id)).map(Some);
        }
    }
    let is_retiring = |etcd_member: &EtcdMember| matches!(etcd_member.member_state, EtcdMemberState::Retiring { .. });
    if !is_due(component, scene.membership, scene.policy) {
        return is_retiring(etcd_member).then(|| case.change(EtcdMemberChange::Vote)).transpose();
    }
    has_enough_permanent(case)?;
    if !is_retiring(etcd_member) {
        if scene.membership.etcd_members().any(|(.., other)| is_retiring(other)) {
            return Err(Reason::RetiresNext);
        }
        if scene.obeys(Rule::QuorumRemains) {
            etcd.can_lose(&[peer.id], scene.membership).map_err(Reason::Needed)?;
        }
        return case.change(EtcdMemberChange::BeginRetiring).map(Some);
    }
    if etcd.steady_for < SETTLES_FOR {
        return Err(Reason::Settling);
    }
    is_unused(case)?;
    scene.release(peer, etcd).map(Some)
}

/// For one that is vacant, and due.
pub(super) fn close(case: RepairInput) -> Result<Action, Reason> {
    match case.etcd.peer_of(case.member, case.component, case.scene.membership) {
        Some(peer) => case.scene.release(peer, case.etcd),
        None => has_enough_permanent(case).and_then(|()| case.change(EtcdMemberChange::Retire)),
    }
}

fn has_enough_permanent(RepairInput { etcd, scene, .. }: RepairInput) -> Result<(), Reason> {
    let wanted = scene.policy.auxiliaries_until.unwrap_or(0);
    let is_healthy = |id: &&str| etcd.with_id(id).is_some_and(|peer| peer.voter && peer.is_healthy());
    if permanent(scene.membership).filter(is_healthy).count() < wanted.into() && scene.obeys(Rule::EnoughPermanent) {
        return Err(Reason::TooFewPermanent(wanted));
    }
    Ok(())
}

fn is_unused(RepairInput { etcd_member, scene, .. }: RepairInput) -> Result<(), Reason> {
    let may_use = |member: &&Member| {
        match scene.seen.agents.get(&member.id).and_then(|agent| agent.sends_to.as_ref()) {
            Some(servers) => servers.contains(&etcd_member.sockets.client),
            // A dead controller would otherwise keep the auxiliary members for ever.
            None => member.phase.serves() && scene.seen.silence_of(member) < IGNORED_AFTER,
        }
    };
    match scene.membership.controllers().into_iter().filter(|member| member.phase < Phase::Departing).find(may_use) {
        Some(user) if scene.obeys(Rule::Unused) => Err(Reason::InUse(user.identity.name.clone())),
        _ => Ok(()),
    }
}
