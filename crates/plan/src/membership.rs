//! The one safe change to make next to etcd's members, or to the phase of a node that is joining or departing.
//!
//! Every step is small, and the next one follows from what is then seen. So a crash between any two is harmless.

mod reason;
mod seen;
mod step;
#[cfg(test)]
pub(crate) mod tests;

use std::time::Duration;

pub use self::{
    reason::{Reason, Shortfall},
    seen::{Joiner, Membership, Peer, Seen, peer_url},
    step::{Action, Entry, Reconfigure, Step},
};
use crate::roster::{Member, Phase, Role, Roster};

/// After this long without an answer, a node counts as dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(10);
/// How long a joiner may stay silent.
pub const PATIENCE: Duration = Duration::from_secs(600);
/// How long a live learner may hold up another joiner. It leaves that one time to finish within `join`'s default wait.
const HOLDS_UP_FOR: Duration = Duration::from_secs(180);
/// How long a new learner has to start, during which the members that it was told of stay.
const STARTS_WITHIN: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Take(Step),
    Wait(Reason),
    /// Nothing is left to do.
    Rest,
}

/// The most urgent step that any node needs, or else the first reason for waiting.
pub fn next_step(seen: &Seen, roster: &Roster) -> Decision {
    let rank = |decision: &Decision| match decision {
        Decision::Take(step) => (0, step.action.urgency()),
        Decision::Wait(_) => (1, 0),
        Decision::Rest => (2, 0),
    };
    roster.members.values().map(|member| next_for(member, seen, roster)).min_by_key(rank).unwrap_or(Decision::Rest)
}

/// What one node needs next. Only `next_step` says whose turn it is.
pub fn next_for(member: &Member, seen: &Seen, roster: &Roster) -> Decision {
    let action = if member.phase.is_joining() {
        join(member, seen, roster)
    } else if member.phase == Phase::Departing {
        depart(member, seen, roster)
    } else {
        return Decision::Rest;
    };
    action.map_or_else(Decision::Wait, |action| Decision::Take(Step { node: member.id.clone(), action }))
}

/// Whether any decision depends on etcd's members. If not, they need not be looked at.
pub fn needs_etcd(roster: &Roster) -> bool {
    let in_transit = |member: &&Member| matches!(member.phase, Phase::Prepared | Phase::Verified | Phase::Departing);
    roster.controllers().iter().any(in_transit)
}

/// Whether two rosters agree on all that a change to etcd's members is planned from.
pub fn plans_alike(one: &Roster, other: &Roster) -> bool {
    let essentials = |roster: &Roster| -> Vec<_> {
        let essential = |member: &Member| (member.id.clone(), member.phase, member.seat.clone(), peer_url(member));
        roster.controllers().into_iter().map(essential).collect()
    };
    essentials(one) == essentials(other)
}

fn join(member: &Member, seen: &Seen, roster: &Roster) -> Result<Action, Reason> {
    // A voter's join is as good as complete, however its agent fares.
    let is_no_voter = |etcd: &Membership| !etcd.seat_of(member).is_some_and(|peer| peer.voter);
    if seen.silence_of(member) >= PATIENCE && (member.seat.is_none() || seen.etcd.as_ref().is_some_and(is_no_voter)) {
        return Ok(Entry::GiveUp.into());
    }
    match (member.role, member.phase) {
        (Role::Worker, Phase::Verified) => Ok(Entry::Complete.into()),
        (Role::Worker, _) | (Role::Controller, Phase::Admitted) => Err(its_own_turn(member, seen)),
        (Role::Controller, _) => {
            let etcd = seen.etcd.as_ref().ok_or(Reason::NoQuorum)?;
            match (&member.seat, etcd.seat_of(member)) {
                (Some(_), Some(peer)) => settle(member, peer, seen, etcd),
                (None, _) if member.phase == Phase::Prepared => find_seat(member, seen, etcd, roster),
                _ => Ok(Entry::Unseat.into()),
            }
        }
    }
}

fn its_own_turn(member: &Member, seen: &Seen) -> Reason {
    if seen.silence_of(member) >= DEAD_AFTER { Reason::AgentSilent } else { Reason::ItsOwnTurn }
}

/// Takes a controller that has a seat to full membership. Its promotion comes last, as a voter that fails does harm.
fn settle(member: &Member, peer: &Peer, seen: &Seen, etcd: &Membership) -> Result<Action, Reason> {
    if !peer.has_started() {
        let seat = etcd.seat(peer, member)?;
        return if member.seat.as_ref() == Some(&seat) {
            Err(its_own_turn(member, seen))
        } else {
            Ok(Entry::Seat(seat).into())
        };
    }
    if member.phase != Phase::Verified {
        Err(its_own_turn(member, seen))
    } else if peer.voter {
        Ok(Entry::Complete.into())
    } else if !peer.is_healthy() {
        Err(Reason::LearnerSilent)
    } else if !seen.answers(member) {
        // Its word that it works is old by now, and nobody would restart its etcd.
        Err(Reason::AgentSilent)
    } else {
        Ok(Action::Etcd { at: etcd.healthy_leader()?.id, change: Reconfigure::Promote(peer.id) })
    }
}

fn find_seat(member: &Member, seen: &Seen, etcd: &Membership, roster: &Roster) -> Result<Action, Reason> {
    if let Some(learner) = etcd.learner() {
        let owner = etcd.owner_of(learner, roster);
        // It was added for this node, and the steward was interrupted before it could write that down.
        if owner.is_some_and(|owner| owner.id == member.id) {
            return Ok(Entry::Seat(etcd.seat(learner, member)?).into());
        }
        if !seen.answers(member) {
            return Err(Reason::AgentSilent);
        }
        let silence = owner.map_or(learner.silence.unwrap_or_default(), |owner| seen.silence_of(owner));
        if silence >= DEAD_AFTER || learner.known_for.min(seen.queued_for(member)) >= HOLDS_UP_FOR {
            return Ok(Action::Etcd { at: etcd.healthy_leader()?.id, change: Reconfigure::RemoveLearner(learner.id) });
        }
        return Err(Reason::Behind(owner.map_or_else(|| learner.label(), |owner| owner.identity.name.clone())));
    }
    if !seen.answers(member) {
        return Err(its_own_turn(member, seen));
    }
    let url = peer_url(member).ok_or(Reason::NoPeerAddress)?;
    if let Some(peer) = etcd.peers.iter().find(|peer| peer.peer_urls.contains(&url)) {
        return Err(Reason::AddressTaken(peer.label()));
    }
    let could_start = |other: &&Member| {
        let is_free = |url: String| !etcd.peers.iter().any(|peer| peer.peer_urls.contains(&url));
        other.phase == Phase::Prepared
            && other.seat.is_none()
            && seen.answers(other)
            && peer_url(other).is_some_and(is_free)
    };
    // Of those who have waited equally long, the one admitted first.
    let first = roster
        .controllers()
        .into_iter()
        .filter(could_start)
        .min_by_key(|other| std::cmp::Reverse(seen.queued_for(other)));
    if let Some(first) = first.filter(|first| first.id != member.id) {
        return Err(Reason::Behind(first.identity.name.clone()));
    }
    if let Some(down) = etcd.voters().find(|voter| !voter.is_healthy()) {
        return Err(Reason::VoterDown(down.label()));
    }
    Ok(Action::Etcd { at: etcd.healthy_leader()?.id, change: Reconfigure::AddLearner(url) })
}

fn depart(member: &Member, seen: &Seen, roster: &Roster) -> Result<Action, Reason> {
    if member.role == Role::Worker {
        return Ok(Entry::Expel.into());
    }
    let etcd = seen.etcd.as_ref().ok_or(Reason::NoQuorum)?;
    let Some(peer) = etcd.peer_of(member, roster) else { return Ok(Entry::Expel.into()) };
    let leader = etcd.healthy_leader()?;
    if !peer.voter {
        return Ok(Action::Etcd { at: leader.id, change: Reconfigure::RemoveLearner(peer.id) });
    }
    etcd.can_lose(&[peer.id]).map_err(Reason::Needed)?;
    if let Some(joiner) = about_to_start(seen, etcd, roster) {
        return Err(Reason::Starting(joiner.identity.name.clone()));
    }
    if leader.id != peer.id {
        return Ok(Action::Etcd {
            at: leader.id,
            change: Reconfigure::RemoveVoter { id: peer.id, healthy: peer.is_healthy() },
        });
    }
    let stays = |voter: &Peer| etcd.owner_of(voter, roster).is_some_and(|owner| owner.phase == Phase::Member);
    let heirs = etcd.voters().filter(|voter| voter.is_healthy() && voter.id != peer.id);
    let heir = heirs.min_by_key(|voter| !stays(voter)).ok_or(Reason::Needed(Shortfall::LastVoter))?;
    Ok(Action::Etcd { at: leader.id, change: Reconfigure::MoveLeader(heir.id) })
}

/// etcd refuses to start when the members that it was told of are not those that it finds.
fn about_to_start<'a>(seen: &Seen, etcd: &Membership, roster: &'a Roster) -> Option<&'a Member> {
    let learner = etcd.learner().filter(|learner| !learner.has_started() && learner.known_for < STARTS_WITHIN)?;
    etcd.owner_of(learner, roster).filter(|owner| owner.phase.is_joining() && seen.answers(owner))
}
