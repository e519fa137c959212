//! The temporary voters on the first host: they never lead for long, and they go once they are not needed.

use std::time::Duration;

use evenkeel_config::Component;

use super::{Case, Policy, Rule};
use crate::{
    membership::{Action, Peer, PostChange, Reason, Reconfigure},
    post::{Post, Tenure},
    roster::{Member, Phase, Roster},
};

/// For this long nothing in etcd may have changed before an auxiliary member is removed.
pub(super) const SETTLES_FOR: Duration = Duration::from_secs(5);
/// A controller whose agent has been silent for this long is taken to use no auxiliary member.
const IGNORED_AFTER: Duration = Duration::from_secs(60);

pub fn voting_auxiliaries(roster: &Roster) -> impl Iterator<Item = (&Member, Component, &Post)> {
    roster.posts().filter(|(_, component, post)| {
        matches!(component, Component::Auxiliary(_))
            && matches!(post.tenure, Tenure::Voting { .. } | Tenure::Retiring { .. })
    })
}

/// The member IDs of the voters that are there to stay.
fn permanent(roster: &Roster) -> impl Iterator<Item = &str> {
    let staying = roster.members.values().filter(|member| member.phase == Phase::Member);
    staying.filter_map(|member| match &member.posts.get(&Component::Etcd)?.tenure {
        Tenure::Voting { id } => Some(id.as_str()),
        _ => None,
    })
}

/// Whether this is an auxiliary post that is no longer needed, provided that the permanent voters are healthy.
pub(super) fn is_due(component: Component, roster: &Roster, policy: &Policy) -> bool {
    matches!(component, Component::Auxiliary(_))
        && permanent(roster).count() >= policy.auxiliaries_until.unwrap_or(0).into()
}

/// For one that votes.
pub(super) fn next(peer: &Peer, case: Case) -> Result<Option<Action>, Reason> {
    let Case { component, post, etcd, scene, .. } = case;
    if peer.leader && peer.is_healthy() {
        let is_permanent = |heir: &&Peer| permanent(scene.roster).any(|id| id == heir.hex_id());
        if let Some(heir) = scene.heirs(etcd).into_iter().find(is_permanent) {
            return etcd.order(Reconfigure::MoveLeader(heir.id)).map(Some);
        }
    }
    let is_retiring = |post: &Post| matches!(post.tenure, Tenure::Retiring { .. });
    if !is_due(component, scene.roster, scene.policy) {
        return is_retiring(post).then(|| case.change(PostChange::Vote)).transpose();
    }
    has_enough_permanent(case)?;
    if !is_retiring(post) {
        if scene.roster.posts().any(|(.., other)| is_retiring(other)) {
            return Err(Reason::RetiresNext);
        }
        if scene.obeys(Rule::QuorumRemains) {
            etcd.can_lose(&[peer.id], scene.roster).map_err(Reason::Needed)?;
        }
        return case.change(PostChange::BeginRetiring).map(Some);
    }
    if etcd.steady_for < SETTLES_FOR {
        return Err(Reason::Settling);
    }
    is_unused(case)?;
    scene.release(peer, etcd).map(Some)
}

/// For one that is vacant, and due.
pub(super) fn close(case: Case) -> Result<Action, Reason> {
    match case.etcd.peer_of(case.member, case.component, case.scene.roster) {
        Some(peer) => case.scene.release(peer, case.etcd),
        None => has_enough_permanent(case).and_then(|()| case.change(PostChange::Retire)),
    }
}

fn has_enough_permanent(Case { etcd, scene, .. }: Case) -> Result<(), Reason> {
    let wanted = scene.policy.auxiliaries_until.unwrap_or(0);
    let is_healthy = |id: &&str| etcd.with_id(id).is_some_and(|peer| peer.voter && peer.is_healthy());
    if permanent(scene.roster).filter(is_healthy).count() < wanted.into() && scene.obeys(Rule::EnoughPermanent) {
        return Err(Reason::TooFewPermanent(wanted));
    }
    Ok(())
}

fn is_unused(Case { post, scene, .. }: Case) -> Result<(), Reason> {
    let may_use = |member: &&Member| {
        match scene.seen.agents.get(&member.id).and_then(|agent| agent.sends_to.as_ref()) {
            Some(servers) => servers.contains(&post.sockets.client),
            // A dead controller would otherwise keep the auxiliary members for ever.
            None => member.phase.serves() && scene.seen.silence_of(member) < IGNORED_AFTER,
        }
    };
    match scene.roster.controllers().into_iter().filter(|member| member.phase < Phase::Departing).find(may_use) {
        Some(user) if scene.obeys(Rule::Unused) => Err(Reason::InUse(user.identity.name.clone())),
        _ => Ok(()),
    }
}
