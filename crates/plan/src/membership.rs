//! The one safe change to make next to the members of any etcd cluster, or to what the roster says of them.
//!
//! Every step is small, and the next one follows from what is then seen. So a crash between any two is harmless.

mod departing;
mod joining;
mod memory;
pub(crate) mod queue;
mod reason;
mod scene;
mod seen;
mod step;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use evenkeel_config::{Component, EtcdCluster};

pub(crate) use self::scene::Scene;
pub use self::{
    memory::Memory,
    reason::{Reason, Shortfall},
    seen::{Agent, Membership, Peer, Seen, peer_url},
    step::{Action, Entry, PostChange, Reconfigure, Step},
};
use crate::{
    anchor::Hashes,
    post::Tenure,
    roster::{Member, Phase, Roster},
    seating::{self, Policy, Rule},
};

/// After this long without an answer, a node counts as dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(10);
/// How long a joiner may stay silent.
pub const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Take(Step),
    Wait(Reason),
    /// Nothing is left to do.
    Rest,
}

/// What one node's join or departure, or one of its posts, needs next.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    /// The node's ID.
    pub node: String,
    pub post: Option<Component>,
    pub next: Result<Action, Reason>,
}

/// The most urgent step, or else the first reason for waiting.
pub fn next_step(seen: &Seen, roster: &Roster, policy: &Policy) -> Decision {
    match needs(seen, roster, policy).into_iter().next() {
        Some(Need { node, next: Ok(action), .. }) => Decision::Take(Step { node, action }),
        Some(Need { next: Err(reason), .. }) => Decision::Wait(reason),
        None => Decision::Rest,
    }
}

/// All that is unfinished, the most urgent first. Once one step is taken, the others are void.
pub fn needs(seen: &Seen, roster: &Roster, policy: &Policy) -> Vec<Need> {
    let (scene, mut needs) = (Scene { seen, roster, policy }, Vec::new());
    for member in roster.members.values() {
        let mut add = |post, next| needs.push(Need { node: member.id.clone(), post, next });
        if member.phase.is_joining() {
            add(None, joining::next(member, scene));
        } else if member.phase == Phase::Departing {
            add(None, departing::next(member, scene));
        }
        for (component, post) in member.posts.iter().filter(|_| policy.keeps_posts_of(member)) {
            if let Some(next) = seating::next(member, *component, post, scene).transpose() {
                add(Some(*component), next);
            }
        }
    }
    needs.sort_by_key(|need| need.next.as_ref().map_or(u8::MAX, Action::urgency));
    needs
}

/// The etcd clusters on whose members a decision depends. The others need not be looked at.
pub fn clusters_to_see(roster: &Roster, policy: &Policy) -> BTreeSet<EtcdCluster> {
    let in_transit = |member: &&Member| matches!(member.phase, Phase::Prepared | Phase::Verified | Phase::Departing);
    let main = roster.controllers().iter().any(in_transit) || seating::voting_auxiliaries(roster).next().is_some();
    let posts = roster.posts().filter(|(member, component, post)| {
        member.phase == Phase::Departing || seating::is_unsettled(member, *component, post, roster, policy)
    });
    posts.filter_map(|(_, component, _)| component.etcd_cluster()).chain(main.then_some(EtcdCluster::Main)).collect()
}

/// The client addresses at which to ask for a cluster's members, each with the ID of the member that must answer.
pub fn witnesses(roster: &Roster, cluster: EtcdCluster) -> Vec<(SocketAddr, Option<String>)> {
    let posts = roster.posts().filter(|(_, component, _)| component.etcd_cluster() == Some(cluster));
    let known = posts.filter_map(|(.., post)| Some((post.sockets.client, Some(post.tenure.id()?.to_owned()))));
    // The founder has no post before its first report.
    let is_founder = |member: &&Member| {
        cluster == EtcdCluster::Main
            && (Phase::Member..Phase::Expelled).contains(&member.phase)
            && member.token.is_none()
            && !member.posts.contains_key(&Component::Etcd)
    };
    let founder = roster.members.values().filter(is_founder).filter_map(|it| it.profile.endpoints.control_plane);
    known.chain(founder.map(|endpoints| (endpoints.etcd, None))).collect()
}

/// The nodes on whose agents a decision depends.
pub fn agents_to_ask<'a>(roster: &'a Roster, policy: &Policy) -> Vec<&'a Member> {
    let posts_move = seating::has_work(roster, policy) || depends_on_balancers(roster);
    let matters = |member: &&Member| member.phase.is_joining() || (posts_move && !member.posts.is_empty());
    roster.members.values().filter(matters).collect()
}

/// Whether a voter is on its way out, which it may be only as far as the controllers' balancers allow.
pub fn depends_on_balancers(roster: &Roster) -> bool {
    roster.posts().any(|(member, _, post)| {
        matches!(post.tenure, Tenure::Retiring { .. })
            || (member.phase == Phase::Departing && post.tenure.id().is_some())
    })
}

/// Whether a learner that has its copy may be promoted, by the voters' hashes since then. As a copy of a leader whose
/// data was altered, it would help to outvote the members that are right.
pub fn may_promote(hashes: &Hashes, policy: &Policy) -> bool {
    !policy.rules.has(Rule::VotersAgree) || hashes.show_no_dissent()
}

/// Whether a change to etcd's members that was planned from one roster may be sent, the roster being `present` by now.
pub fn may_reconfigure(holds_lease: bool, planned: &Roster, present: &Roster, policy: &Policy) -> bool {
    let essentials = |roster: &Roster| -> Vec<_> {
        let essential = |member: &Member| {
            let posts = member.posts.values().map(|post| (post.sockets, post.tenure.clone(), post.claim.clone()));
            let node = (member.id.clone(), member.phase, member.maintenance);
            (node, member.seat.clone(), peer_url(member), posts.collect::<Vec<_>>())
        };
        roster.controllers().into_iter().map(essential).collect()
    };
    !policy.rules.has(Rule::OneAtATime)
        || (holds_lease && planned.epoch == present.epoch && essentials(planned) == essentials(present))
}
