//! A node's way out of every etcd cluster: its auxiliary and datastore members first, and its main member last.

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{Member, Phase, Role},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{Action, EtcdMemberChange, MemberList, MembershipChange, Peer, PlanContext, Reason, SafetyRules};

pub fn next(member: &Member, context: PlanContext<impl SafetyRules>) -> Result<Action, Reason> {
    if member.role == Role::Worker {
        return Ok(MembershipChange::Expel.into());
    }
    let main = context.etcd(EtcdCluster::Main)?;
    let mut held_up = None;
    for (component, etcd_member) in member.etcd_members.iter().filter(|(component, _)| **component != Component::Etcd) {
        match give_up(member, *component, etcd_member, context) {
            Ok(Some(action)) => return Ok(action),
            Ok(None) => {}
            Err(reason) => held_up = held_up.or(Some(reason)),
        }
    }
    match (main.peer_of(member, Component::Etcd, context.membership), held_up) {
        (None, None) => Ok(MembershipChange::Expel.into()),
        (Some(peer), None) => remove(peer, main, context),
        // A dead voter keeps all others from joining, so it goes whatever else waits.
        (Some(peer), Some(_)) if !peer.is_healthy() => remove(peer, main, context),
        (_, Some(reason)) => Err(reason),
    }
}

/// Returns `None` once the etcd member is vacant or retired.
fn give_up(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    context: PlanContext<impl SafetyRules>,
) -> Result<Option<Action>, Reason> {
    let is_gone = matches!(etcd_member.member_state, EtcdMemberState::Vacant | EtcdMemberState::Retired);
    let etcd = match component.etcd_cluster().map(|cluster| context.etcd(cluster)) {
        Some(Ok(etcd)) => etcd,
        Some(Err(reason)) if !is_gone => return Err(reason),
        _ => return Ok(None),
    };
    if let Some(peer) = etcd.peer_of(member, component, context.membership) {
        return remove(peer, etcd, context).map(Some);
    }
    let change = match component {
        _ if is_gone => return Ok(None),
        Component::Auxiliary(_) => EtcdMemberChange::Retire,
        _ => EtcdMemberChange::Vacate(None),
    };
    Ok(Some(MembershipChange::EtcdMember(component, change).into()))
}

/// A controller learns of a new voter, even its own, only through the voters that its balancer already uses. The last
/// of those must stay until it has.
fn remove(peer: &Peer, etcd: &MemberList, context: PlanContext<impl SafetyRules>) -> Result<Action, Reason> {
    let action = context.remove_if_quorum_remains(peer, etcd)?;
    let staying = context.membership.members.values().filter(|member| member.phase == Phase::Member);
    let backends: Vec<_> =
        staying.filter_map(|member| context.observed.agents.get(&member.id)?.sends_to.as_ref()).flatten().collect();
    let is_backend = |voter: &Peer| {
        etcd.recorded(voter, context.membership).is_some_and(|recorded| backends.contains(&&recorded.sockets.client))
    };
    let is_last_backend = is_backend(peer) && !etcd.voters().any(|other| other.id != peer.id && is_backend(other));
    if etcd.cluster == EtcdCluster::Main && is_last_backend { Err(Reason::OnlyKnownVoter) } else { Ok(action) }
}
