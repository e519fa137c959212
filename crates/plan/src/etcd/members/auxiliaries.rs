//! The temporary voters on the first host: they never lead etcd for long, and they retire once they are not needed.

use std::time::Duration;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{Member, Membership, Phase},
};
use evenkeel_config::Component;

use super::{
    Action, EtcdMemberChange, MemberContext, Peer, Policy, Reason, Reconfigure, Rule, SafetyRules,
    timeouts::CONTROLLER_DEAD_AFTER,
};

/// For this long nothing in etcd may have changed before an auxiliary member is removed.
pub(super) const SETTLES_FOR: Duration = Duration::from_secs(5);

pub fn voting_auxiliaries(membership: &Membership) -> impl Iterator<Item = (&Member, Component, &EtcdMember)> {
    membership.etcd_members().filter(|(_, component, etcd_member)| {
        matches!(component, Component::Auxiliary(_))
            && matches!(etcd_member.member_state, EtcdMemberState::Voting { .. } | EtcdMemberState::Retiring { .. })
    })
}

/// Whether this is an auxiliary member that is no longer needed, provided that the permanent voters are healthy.
pub(super) fn is_due(component: Component, membership: &Membership, policy: &Policy<impl SafetyRules>) -> bool {
    matches!(component, Component::Auxiliary(_))
        && permanent_voters(membership).count() >= policy.auxiliaries_until.unwrap_or(0).into()
}

/// For an auxiliary member that votes.
pub(super) fn next(peer: &Peer, subject: MemberContext<impl SafetyRules>) -> Result<Option<Action>, Reason> {
    let MemberContext { component, etcd_member, etcd, context, .. } = subject;
    if peer.leader && peer.is_healthy() {
        let is_permanent = |voter: &&Peer| permanent_voters(context.membership).any(|id| id == voter.hex_id());
        if let Some(candidate) = context.leader_candidates(etcd).into_iter().find(is_permanent) {
            return etcd.via_leader(Reconfigure::MoveLeader(candidate.id)).map(Some);
        }
    }
    let is_retiring = |etcd_member: &EtcdMember| matches!(etcd_member.member_state, EtcdMemberState::Retiring { .. });
    if !is_due(component, context.membership, context.policy) {
        // A retirement that is under way is called off.
        return Ok(if is_retiring(etcd_member) { Some(subject.record(EtcdMemberChange::Vote)) } else { None });
    }
    check_enough_permanent(subject)?;
    if !is_retiring(etcd_member) {
        if context.membership.etcd_members().any(|(.., other)| is_retiring(other)) {
            return Err(Reason::RetiresNext);
        }
        if context.enforces(Rule::QuorumRemains) {
            etcd.can_lose(&[peer.id], context.membership).map_err(Reason::Needed)?;
        }
        return Ok(Some(subject.record(EtcdMemberChange::BeginRetiring)));
    }
    if etcd.steady_for < SETTLES_FOR {
        return Err(Reason::Settling);
    }
    check_unused(subject)?;
    context.remove_if_quorum_remains(peer, etcd).map(Some)
}

/// For an auxiliary member that is vacant, and due to retire.
pub(super) fn retire_vacant(subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let MemberContext { member, component, etcd, context, .. } = subject;
    if let Some(peer) = etcd.peer_of(member, component, context.membership) {
        return context.remove_if_quorum_remains(peer, etcd);
    }
    check_enough_permanent(subject)?;
    Ok(subject.record(EtcdMemberChange::Retire))
}

/// The member IDs of the voters that are there to stay.
fn permanent_voters(membership: &Membership) -> impl Iterator<Item = &str> {
    let staying = membership.members.values().filter(|member| member.phase == Phase::Member);
    staying.filter_map(|member| match &member.etcd_members.get(&Component::Etcd)?.member_state {
        EtcdMemberState::Voting { id } => Some(id.as_str()),
        _ => None,
    })
}

fn check_enough_permanent(subject: MemberContext<impl SafetyRules>) -> Result<(), Reason> {
    let MemberContext { etcd, context, .. } = subject;
    let wanted = context.policy.auxiliaries_until.unwrap_or(0);
    let is_healthy = |id: &&str| etcd.with_id(id).is_some_and(|peer| peer.voter && peer.is_healthy());
    let healthy = permanent_voters(context.membership).filter(is_healthy).count();
    if healthy < wanted.into() && context.enforces(Rule::EnoughPermanent) {
        return Err(Reason::TooFewPermanent(wanted));
    }
    Ok(())
}

fn check_unused(subject: MemberContext<impl SafetyRules>) -> Result<(), Reason> {
    let MemberContext { etcd_member, context, .. } = subject;
    for member in context.membership.controllers() {
        let may_use_it = match context.observed.agents.get(&member.id).and_then(|agent| agent.sends_to.as_ref()) {
            Some(backends) => backends.contains(&etcd_member.sockets.client),
            // A dead controller would otherwise keep the auxiliary members for ever.
            None => member.phase.serves() && context.observed.agent_silence(member) < CONTROLLER_DEAD_AFTER,
        };
        if may_use_it && member.phase < Phase::Departing && context.enforces(Rule::Unused) {
            return Err(Reason::InUse(member.identity.name.clone()));
        }
    }
    Ok(())
}
