//! Decides the next safe change to the members of any etcd cluster, or to what the membership records of them.
//!
//! Every step is small, and the next one follows from what is observed then. So a crash between any two is harmless.
//!
//! | question | file |
//! |---|---|
//! | What does an etcd member need in its present state? | `lifecycle` |
//! | When is a broken member removed and rebuilt? | `rebuild` |
//! | When is a learner added, given up or promoted? | `learner`, `queue`, `timeouts` |
//! | How does a node join or leave? | `joining`, `departing` |
//! | When does an auxiliary member retire? | `auxiliaries` |
//! | What does a node's report change? | `reports` |
//! | In which order does the leader observe, check and act? | `executor` |

mod auxiliaries;
mod context;
mod departing;
mod executor;
mod hash_check;
mod joining;
mod learner;
mod lifecycle;
mod observed;
mod policy;
mod queue;
mod reason;
mod rebuild;
mod reports;
mod safety;
mod step;
#[cfg(test)]
pub(crate) mod tests;
mod timeouts;
mod timers;

use std::{collections::BTreeSet, net::SocketAddr};

use evenkeel_api::{
    etcd::EtcdMemberState,
    membership::{Member, Membership, Phase},
};
use evenkeel_config::{Component, EtcdCluster};

pub use self::{
    auxiliaries::voting_auxiliaries,
    executor::{ClusterIo, Executor, PassOutcome},
    lifecycle::has_work,
    observed::{Agent, MemberList, Peer, peer_url},
    policy::Policy,
    reason::{Reason, Shortfall},
    reports::apply_reports,
    safety::{AllRules, Rule, SafetyRules},
    step::{Action, EtcdMemberChange, MembershipChange, Reconfigure},
    timeouts::DEAD_AFTER,
};
use self::{
    context::{MemberContext, PlanContext},
    observed::ObservedMembers,
};

/// What one node's join or departure, or one of its etcd members, needs next.
#[derive(Debug)]
struct Need<'a> {
    member: &'a Member,
    /// Absent for a join or a departure.
    component: Option<Component>,
    next: Result<Action, Reason>,
}

/// All unfinished work, the most urgent first. Once one step is taken, the others must be planned again.
fn needs<'a>(
    observed: &ObservedMembers,
    membership: &'a Membership,
    policy: &Policy<impl SafetyRules>,
) -> Vec<Need<'a>> {
    let context = PlanContext { observed, membership, policy };
    let mut needs = Vec::new();
    for member in membership.members.values() {
        if member.phase.is_joining() {
            needs.push(Need { member, component: None, next: joining::next(member, context) });
        } else if member.phase == Phase::Departing {
            needs.push(Need { member, component: None, next: departing::next(member, context) });
        }
        if !policy.keeps_etcd_members_of(member) {
            continue;
        }
        for (component, etcd_member) in &member.etcd_members {
            if let Some(next) = lifecycle::next(member, *component, etcd_member, context).transpose() {
                needs.push(Need { member, component: Some(*component), next });
            }
        }
    }
    needs.sort_by_key(|need| need.next.as_ref().map_or(u8::MAX, Action::urgency));
    needs
}

/// The etcd clusters on whose member lists a decision depends.
fn clusters_to_list(membership: &Membership, policy: &Policy<impl SafetyRules>) -> BTreeSet<EtcdCluster> {
    let mut clusters = BTreeSet::new();
    let in_transit = |member: &&Member| matches!(member.phase, Phase::Prepared | Phase::Verified | Phase::Departing);
    if membership.controllers().iter().any(in_transit) || voting_auxiliaries(membership).next().is_some() {
        clusters.insert(EtcdCluster::Main);
    }
    for (member, component, etcd_member) in membership.etcd_members() {
        if member.phase == Phase::Departing
            || lifecycle::is_unsettled(member, component, etcd_member, membership, policy)
        {
            clusters.extend(component.etcd_cluster());
        }
    }
    clusters
}

/// The client addresses at which to list a cluster's members, each with the ID of the member that must answer there.
pub fn list_endpoints(membership: &Membership, cluster: EtcdCluster) -> Vec<(SocketAddr, Option<String>)> {
    let mut endpoints = Vec::new();
    for (_, component, etcd_member) in membership.etcd_members() {
        if component.etcd_cluster() == Some(cluster)
            && let Some(id) = etcd_member.member_state.id()
        {
            endpoints.push((etcd_member.sockets.client, Some(id.to_owned())));
        }
    }
    // The membership has no etcd member for the first controller until that has reported one.
    for member in membership.members.values() {
        if cluster == EtcdCluster::Main
            && (Phase::Member..Phase::Expelled).contains(&member.phase)
            && member.token.is_none()
            && !member.etcd_members.contains_key(&Component::Etcd)
            && let Some(control_plane) = member.profile.endpoints.control_plane
        {
            endpoints.push((control_plane.etcd, None));
        }
    }
    endpoints
}

/// The nodes on whose agents a decision depends.
fn agents_to_probe<'a>(membership: &'a Membership, policy: &Policy<impl SafetyRules>) -> Vec<&'a Member> {
    let etcd_members_change = has_work(membership, policy) || depends_on_balancers(membership);
    let matters =
        |member: &&Member| member.phase.is_joining() || (etcd_members_change && !member.etcd_members.is_empty());
    membership.members.values().filter(matters).collect()
}

/// Whether a voter is on its way out. When it may go depends on which voters the controllers' balancers use.
pub fn depends_on_balancers(membership: &Membership) -> bool {
    membership.etcd_members().any(|(member, _, etcd_member)| {
        matches!(etcd_member.member_state, EtcdMemberState::Retiring { .. })
            || (member.phase == Phase::Departing && etcd_member.member_state.id().is_some())
    })
}
