//! What a controller's own word about its etcd members changes in the membership.

use std::collections::BTreeMap;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, MemberReport, ReportedState},
    membership::{Bootstrapped, Member, Membership, Role},
};
use evenkeel_config::Component;

use super::{Policy, Rule, is_unsettled};

/// A word that is repeated changes nothing. `now` is in Unix seconds.
pub fn hear(
    membership: &mut Membership,
    node_id: &str,
    reports: &BTreeMap<Component, MemberReport>,
    policy: &Policy,
    now: i64,
) {
    let is_heard = |member: &&Member| member.role == Role::Controller && !member.phase.is_joining();
    let Some(member) = membership.members.get(node_id).filter(is_heard) else { return };
    let is_kept = policy.keeps_etcd_members_of(member);
    let mut etcd_members = member.etcd_members.clone();
    for (component, report) in reports.iter().filter(|(component, _)| component.is_etcd()) {
        let first = || first_member_state(*component, &report.claim).filter(|_| is_kept);
        let known = etcd_members.remove(component).or_else(|| Some(EtcdMember::new(report.sockets, first()?)));
        let Some(mut etcd_member) = known else { continue };
        if etcd_member.member_state != EtcdMemberState::Retired {
            etcd_member.moved |=
                etcd_member.sockets.peer != report.sockets.peer && etcd_member.member_state != EtcdMemberState::Vacant;
            etcd_member.sockets = report.sockets;
            etcd_member.claim = report.claim.clone();
        }
        if let Component::Datastore(name) = component {
            let is_bootstrapped = match policy.rules.has(Rule::BootstrapOnce) {
                true => membership.bootstrapped.contains_key(&name.to_string()),
                false => membership
                    .etcd_members()
                    .any(|(_, of, etcd_member)| of == *component && etcd_member.member_state.is_voting()),
            };
            if !is_bootstrapped
                && is_kept
                && (&etcd_member.member_state, &etcd_member.claim) == (&EtcdMemberState::Vacant, &ReportedState::Ready)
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
        heed_claim(&mut etcd_member);
        // A wait can end without a step, and the leader is then gone.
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
    // A datastore that the operator has taken out of the config is over once no node keeps it.
    for (component, _) in dropped {
        let is_over = !membership.etcd_members().any(|(_, of, _)| of == component);
        if let (Component::Datastore(name), true) = (component, is_over) {
            membership.bootstrapped.remove(&name.to_string());
        }
    }
}

/// A member that already runs is never told to stop on its own word: only etcd's list can say that it is none.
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

/// Makes the changes of member state that need no look at etcd.
pub(crate) fn heed_claim(etcd_member: &mut EtcdMember) {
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
