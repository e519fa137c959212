//! A node's way into the cluster. A controller gets its other etcd members once it has joined.

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, ReportedState, Sockets},
    membership::{Member, Phase, Role},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{
    Action, MemberContext, MembershipChange, PlanContext, Reason, SafetyRules, learner, timeouts::JOIN_TIMEOUT,
};

pub fn next(member: &Member, context: PlanContext<impl SafetyRules>) -> Result<Action, Reason> {
    if context.observed.agent_silence(member) >= JOIN_TIMEOUT && !may_be_voter(member, context) {
        return Ok(MembershipChange::GiveUp.into());
    }
    match (member.role, member.phase) {
        (Role::Worker, Phase::Verified) => Ok(MembershipChange::Complete.into()),
        (Role::Worker, _) | (Role::Controller, Phase::Admitted) => Err(context.waiting_for_node(member)),
        (Role::Controller, phase) => {
            let etcd = context.etcd(EtcdCluster::Main)?;
            if phase == Phase::Verified && member.added_member.is_none() {
                return Ok(MembershipChange::RestartJoin.into());
            }
            let etcd_member = &as_etcd_member(member).ok_or(Reason::NoPeerAddress)?;
            learner::next(MemberContext { member, component: Component::Etcd, etcd_member, etcd, context })
        }
    }
}

/// A voter's join is as good as complete, whatever happens to its agent.
fn may_be_voter(member: &Member, context: PlanContext<impl SafetyRules>) -> bool {
    let Some(added_member) = &member.added_member else { return false };
    match context.etcd(EtcdCluster::Main) {
        Ok(etcd) => etcd.with_id(&added_member.id).is_some_and(|peer| peer.voter),
        Err(_) => true,
    }
}

/// The membership stores a joining controller's etcd member as the node's phase and `added_member`. This is the same
/// state in the form that all other etcd members have. [`MemberContext::record`] translates the other way.
fn as_etcd_member(member: &Member) -> Option<EtcdMember> {
    let control_plane = member.profile.endpoints.control_plane?;
    let sockets = Sockets { client: control_plane.etcd, peer: control_plane.etcd_peer };
    let member_state = member.added_member.clone().map_or(EtcdMemberState::Vacant, EtcdMemberState::Learning);
    // The promotion waits until the whole node is verified, as a voter that fails does harm.
    let claim = match &member.added_member {
        Some(added_member) if member.phase == Phase::Verified => ReportedState::Holds { id: added_member.id.clone() },
        _ => ReportedState::Ready,
    };
    Some(EtcdMember { claim, ..EtcdMember::new(sockets, member_state) })
}
