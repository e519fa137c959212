//! The one safe change to make next to the members of any etcd cluster, or to what the membership says of them.
//!
//! Every step is small, and the next one follows from what is then seen. So a crash between any two is harmless.

mod context;
mod departing;
mod joining;
mod observed;
pub(crate) mod queue;
mod reason;
mod step;
#[cfg(test)]
pub(crate) mod tests;
mod timers;

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use evenkeel_api::{
    etcd::EtcdMemberState,
    membership::{Member, Membership, Phase},
};
use evenkeel_config::{Component, EtcdCluster};

pub(crate) use self::context::PlanContext;
pub use self::{
    observed::{Agent, MemberList, ObservedMembers, Peer, peer_url},
    reason::{Reason, Shortfall},
    step::{Action, Entry, EtcdMemberChange, MemberStep, Reconfigure},
    timers::MemberTimers,
};
use super::{
    health::Hashes,
    repair::{self, Policy, Rule},
};

/// After this long without an answer, a node counts as dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(10);
/// How long a joiner may stay silent.
pub const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Take(MemberStep),
    Wait(Reason),
    /// Nothing is left to do.
    Rest,
}

/// What one node's join or departure, or one of its etcd members, needs next.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    /// The node's ID.
    pub node: String,
    pub etcd_member: Option<Component>,
    pub next: Result<Action, Reason>,
}

/// The most urgent step, or else the first reason for waiting.
pub fn next_step(seen: &ObservedMembers, membership: &Membership, policy: &Policy) -> Decision {
    match needs(seen, membership, policy).into_iter().next() {
        Some(Need { node, next: Ok(action), .. }) => Decision::Take(MemberStep { node, action }),
        Some(Need { next: Err(reason), .. }) => Decision::Wait(reason),
        None => Decision::Rest,
    }
}

/// All that is unfinished, the most urgent first. Once one step is taken, the others are void.
pub fn needs(seen: &ObservedMembers, membership: &Membership, policy: &Policy) -> Vec<Need> {
    let scene = PlanContext { seen, membership, policy };
    let mut needs = Vec::new();
    for member in membership.members.values() {
        let mut add = |etcd_member, next| needs.push(Need { node: member.id.clone(), etcd_member, next });
        if member.phase.is_joining() {
            add(None, joining::next(member, scene));
        } else if member.phase == Phase::Departing {
            add(None, departing::next(member, scene));
        }
        for (component, etcd_member) in member.etcd_members.iter().filter(|_| policy.keeps_etcd_members_of(member)) {
            if let Some(next) = repair::next(member, *component, etcd_member, scene).transpose() {
                add(Some(*component), next);
            }
        }
    }
    needs.sort_by_key(|need| need.next.as_ref().map_or(u8::MAX, Action::urgency));
    needs
}

/// The etcd clusters on whose members a decision depends. The others need not be looked at.
pub fn clusters_to_see(membership: &Membership, policy: &Policy) -> BTreeSet<EtcdCluster> {
    let in_transit = |member: &&Member| matches!(member.phase, Phase::Prepared | Phase::Verified | Phase::Departing);
    let main =
        membership.controllers().iter().any(in_transit) || repair::voting_auxiliaries(membership).next().is_some();
    let etcd_members = membership.etcd_members().filter(|(member, component, etcd_member)| {
        member.phase == Phase::Departing || repair::is_unsettled(member, *component, etcd_member, membership, policy)
    });
    etcd_members
        .filter_map(|(_, component, _)| component.etcd_cluster())
        .chain(main.then_some(EtcdCluster::Main))
        .collect()
}

/// The client addresses at which to ask for a cluster's members, each with the ID of the member that must answer.
pub fn witnesses(membership: &Membership, cluster: EtcdCluster) -> Vec<(SocketAddr, Option<String>)> {
    let etcd_members = membership.etcd_members().filter(|(_, component, _)| component.etcd_cluster() == Some(cluster));
    let known = etcd_members.filter_map(|(.., etcd_member)| {
        Some((etcd_member.sockets.client, Some(etcd_member.member_state.id()?.to_owned())))
    });
    // The first controller has no etcd member before its first report.
    let is_first_controller = |member: &&Member| {
        cluster == EtcdCluster::Main
            && (Phase::Member..Phase::Expelled).contains(&member.phase)
            && member.token.is_none()
            && !member.etcd_members.contains_key(&Component::Etcd)
    };
    let first_controller =
        membership.members.values().filter(is_first_controller).filter_map(|it| it.profile.endpoints.control_plane);
    known.chain(first_controller.map(|endpoints| (endpoints.etcd, None))).collect()
}

/// The nodes on whose agents a decision depends.
pub fn agents_to_ask<'a>(membership: &'a Membership, policy: &Policy) -> Vec<&'a Member> {
    let etcd_members_move = repair::has_work(membership, policy) || depends_on_balancers(membership);
    let matters =
        |member: &&Member| member.phase.is_joining() || (etcd_members_move && !member.etcd_members.is_empty());
    membership.members.values().filter(matters).collect()
}

/// Whether a voter is on its way out, which it may be only as far as the controllers' balancers allow.
pub fn depends_on_balancers(membership: &Membership) -> bool {
    membership.etcd_members().any(|(member, _, etcd_member)| {
        matches!(etcd_member.member_state, EtcdMemberState::Retiring { .. })
            || (member.phase == Phase::Departing && etcd_member.member_state.id().is_some())
    })
}

/// Whether a learner that has its copy may be promoted, by the voters' hashes since then. As a copy of a leader whose
/// data was altered, it would help to outvote the members that are right.
pub fn may_promote(hashes: &Hashes, policy: &Policy) -> bool {
    !policy.rules.has(Rule::VotersAgree) || hashes.show_no_dissent()
}

/// Whether a change to etcd's members that was planned from one membership may be sent, the membership being `present` by now.
pub fn may_reconfigure(holds_lease: bool, planned: &Membership, present: &Membership, policy: &Policy) -> bool {
    let essentials = |membership: &Membership| -> Vec<_> {
        let essential = |member: &Member| {
            let etcd_members = member
                .etcd_members
                .values()
                .map(|etcd_member| (etcd_member.sockets, etcd_member.member_state.clone(), etcd_member.claim.clone()));
            let node = (member.id.clone(), member.phase, member.maintenance);
            (node, member.added_member.clone(), peer_url(member), etcd_members.collect::<Vec<_>>())
        };
        membership.controllers().into_iter().map(essential).collect()
    };
    !policy.rules.has(Rule::OneAtATime)
        || (holds_lease && planned.epoch == present.epoch && essentials(planned) == essentials(present))
}
