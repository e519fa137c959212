//! What a controller's reports about its own etcd members change in the membership.

use std::collections::BTreeMap;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, MemberReport, ReportedState},
    membership::{Bootstrapped, Membership, Role},
};
use evenkeel_config::Component;

use super::{Policy, Rule, SafetyRules, lifecycle::is_unsettled};

/// A repeated report changes nothing. `now` is in Unix seconds.
pub fn apply_reports(
    membership: &mut Membership,
    node_id: &str,
    reports: &BTreeMap<Component, MemberReport>,
    policy: &Policy<impl SafetyRules>,
    now: i64,
) {
    let Some(member) = membership.members.get(node_id) else { return };
    if member.role != Role::Controller || member.phase.is_joining() {
        return;
    }
    let is_kept = policy.keeps_etcd_members_of(member);
    let mut etcd_members = member.etcd_members.clone();
    for (component, report) in reports.iter().filter(|(component, _)| component.is_etcd()) {
        let mut etcd_member = match (etcd_members.remove(component), first_member_state(*component, &report.claim)) {
            (Some(known), _) => known,
            (None, Some(member_state)) if is_kept => EtcdMember::new(report.sockets, member_state),
            (None, _) => continue,
        };
        if etcd_member.member_state != EtcdMemberState::Retired {
            etcd_member.moved |=
                etcd_member.sockets.peer != report.sockets.peer && etcd_member.member_state != EtcdMemberState::Vacant;
            etcd_member.sockets = report.sockets;
            etcd_member.claim = report.claim.clone();
        }
        if let Component::Datastore(name) = component {
            let is_bootstrapped = if policy.rules.enforces(Rule::BootstrapOnce) {
                membership.bootstrapped.contains_key(&name.to_string())
            } else {
                membership.etcd_members().any(|(_, of, other)| of == *component && other.member_state.is_voting())
            };
            if !is_bootstrapped
                && is_kept
                && etcd_member.member_state == EtcdMemberState::Vacant
                && etcd_member.claim == ReportedState::Ready
            {
                etcd_member.member_state = EtcdMemberState::Bootstrapping;
                etcd_member.waiting = None;
            }
            if etcd_member.member_state != EtcdMemberState::Vacant {
                membership
                    .bootstrapped
                    .entry(name.to_string())
                    .or_insert_with(|| Bootstrapped { by: node_id.into(), at: now });
            }
        }
        apply_reported_state(&mut etcd_member);
        // A wait can end without a step, and then no leader is left to clear its reason.
        if !membership
            .members
            .get(node_id)
            .is_some_and(|member| is_unsettled(member, *component, &etcd_member, membership, policy))
        {
            etcd_member.waiting = None;
        }
        etcd_members.insert(*component, etcd_member);
    }
    let is_dropped = |component: &Component| match component {
        Component::Datastore(name) => !policy.datastores.contains(name) && !reports.contains_key(component),
        _ => false,
    };
    let dropped: Vec<_> = etcd_members.extract_if(.., |component, _| is_dropped(component)).collect();
    if let Some(member) = membership.members.get_mut(node_id) {
        member.etcd_members = etcd_members;
    }
    // A datastore that the operator has taken out of the config is forgotten once no node has a member of it.
    for (component, _) in dropped {
        if let Component::Datastore(name) = component
            && !membership.etcd_members().any(|(_, of, _)| of == component)
        {
            membership.bootstrapped.remove(&name.to_string());
        }
    }
}

/// A member that already runs is never stopped because of a report: only etcd's member list can show that it is gone.
fn first_member_state(component: Component, claim: &ReportedState) -> Option<EtcdMemberState> {
    match claim {
        ReportedState::Holds { id } | ReportedState::Broken { id, .. } => {
            Some(EtcdMemberState::Voting { id: id.clone() })
        }
        // The first controller's member holds this very membership, and its node has yet to see it answer.
        ReportedState::Ready | ReportedState::Unfit if component == Component::Etcd => None,
        ReportedState::Ready | ReportedState::Unfit => Some(EtcdMemberState::Vacant),
    }
}

/// Makes the changes of state that follow from the node's report alone.
pub(super) fn apply_reported_state(etcd_member: &mut EtcdMember) {
    let member_state = match (&etcd_member.member_state, &etcd_member.claim) {
        (EtcdMemberState::Bootstrapping, ReportedState::Holds { id }) => EtcdMemberState::Voting { id: id.clone() },
        (EtcdMemberState::Bootstrapping, ReportedState::Broken { id, cause }) => {
            EtcdMemberState::Broken { id: id.clone(), cause: *cause }
        }
        (EtcdMemberState::Broken { id: own, .. }, ReportedState::Holds { id }) if own == id => {
            EtcdMemberState::Voting { id: id.clone() }
        }
        (
            EtcdMemberState::Voting { id: own } | EtcdMemberState::Retiring { id: own },
            ReportedState::Broken { id, cause },
        ) if own == id => EtcdMemberState::Broken { id: id.clone(), cause: *cause },
        _ => return,
    };
    etcd_member.member_state = member_state;
    etcd_member.waiting = None;
}
