//! The state machine of a controller's etcd member: its main one, an auxiliary one, or one of a datastore.
//!
//! ```text
//! voting -> broken -> (removed) -> vacant -> (added) -> learning -> (promoted) -> voting
//! voting -> retiring -> (removed) -> retired
//! ```

use std::net::SocketAddr;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{Member, Membership},
};
use evenkeel_config::Component;

use super::{
    Action, EtcdMemberChange, MemberContext, Peer, PlanContext, Policy, Reason, Reconfigure, SafetyRules, auxiliaries,
    learner, rebuild,
};

/// Whether any etcd member needs the leader, as far as the membership tells.
pub fn has_work(membership: &Membership, policy: &Policy<impl SafetyRules>) -> bool {
    membership
        .etcd_members()
        .any(|(member, component, etcd_member)| is_unsettled(member, component, etcd_member, membership, policy))
}

pub(super) fn is_unsettled(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    membership: &Membership,
    policy: &Policy<impl SafetyRules>,
) -> bool {
    if !policy.keeps_etcd_members_of(member) {
        return false;
    }
    match etcd_member.member_state {
        EtcdMemberState::Bootstrapping | EtcdMemberState::Retired => false,
        EtcdMemberState::Voting { .. } => etcd_member.moved || auxiliaries::is_due(component, membership, policy),
        EtcdMemberState::Vacant
        | EtcdMemberState::Learning(_)
        | EtcdMemberState::Broken { .. }
        | EtcdMemberState::Retiring { .. } => true,
    }
}

/// Returns `None` if the etcd member is as it should be.
pub(super) fn next(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    context: PlanContext<impl SafetyRules>,
) -> Result<Option<Action>, Reason> {
    let etcd = match component.etcd_cluster().map(|cluster| context.etcd(cluster)) {
        Some(Ok(etcd)) => etcd,
        Some(Err(reason)) if is_unsettled(member, component, etcd_member, context.membership, context.policy) => {
            return Err(reason);
        }
        _ => return Ok(None),
    };
    let subject = MemberContext { member, component, etcd_member, etcd, context };
    let is_due_to_retire = auxiliaries::is_due(component, context.membership, context.policy);
    let action = match (&etcd_member.member_state, subject.listed()) {
        (EtcdMemberState::Bootstrapping | EtcdMemberState::Retired, _) => return Ok(None),
        (EtcdMemberState::Vacant, _) if is_due_to_retire => auxiliaries::retire_vacant(subject)?,
        (EtcdMemberState::Learning(_), Some(peer)) if is_due_to_retire && !peer.voter => context.remove(peer, etcd)?,
        (EtcdMemberState::Vacant | EtcdMemberState::Learning(_), _) => learner::next(subject)?,
        (EtcdMemberState::Retiring { .. }, None) => subject.record(EtcdMemberChange::Retire),
        (_, None) => rebuild::vacate(subject),
        (EtcdMemberState::Broken { .. }, Some(peer)) => rebuild::remove(peer, subject)?,
        (_, Some(peer)) if !peer.voter => learner::assign(peer, subject)?,
        (_, Some(peer)) if etcd_member.moved => update_peer_url(peer, subject)?,
        (_, Some(peer)) if matches!(component, Component::Auxiliary(_)) => return auxiliaries::next(peer, subject),
        (_, Some(_)) => return Ok(None),
    };
    Ok(Some(action))
}

fn update_peer_url(peer: &Peer, subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let MemberContext { etcd_member, etcd, context, .. } = subject;
    let peer_url = etcd_member.sockets.peer_url();
    let Some(occupant) = etcd.at(&peer_url) else {
        return etcd.via_leader(Reconfigure::Update { id: peer.id, peer_url });
    };
    if occupant.id == peer.id {
        return Ok(subject.record(EtcdMemberChange::PeerUrlUpdated));
    }
    // etcd lists no URL twice. Of two members that have swapped addresses, one first moves to an unused port.
    let unused_url = format!("https://{}", SocketAddr::new(etcd_member.sockets.peer.ip(), 1));
    let occupant_has_moved = etcd.recorded(occupant, context.membership).is_some_and(|other| other.moved);
    if occupant_has_moved && !peer.peer_urls.contains(&unused_url) {
        return etcd.via_leader(Reconfigure::Update { id: peer.id, peer_url: unused_url });
    }
    Err(Reason::AddressTaken(occupant.label()))
}
