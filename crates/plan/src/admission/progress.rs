//! What a member's own word changes in the roster.

use evenkeel_config::{Config, Sha256};

use super::{member_with, refuse, rules};
use crate::{
    node_api::{Milestone, Refusal, Sync},
    roster::{Member, Phase, Role, Roster},
    tokens,
};

/// Gives the phase that the member has moved to, if it has.
///
/// A word that comes late or twice changes nothing, and is no error: the member learns its phase from the answer.
pub fn sync(roster: &mut Roster, caller: Sha256, sync: &Sync, config: &Config) -> Result<Option<Phase>, Refusal> {
    let mut member = member_with(roster, caller)?.clone();
    let moved = sync.reached.as_ref().and_then(|milestone| phase_after(&member, milestone));
    if let Some(phase) = moved {
        (member.phase, member.waiting) = (phase, None);
    }
    // A bad profile must not keep a node from giving up, or from hearing that it is to go.
    if let Some(profile) =
        sync.profile.as_ref().filter(|new| **new != member.profile && member.phase < Phase::Departing)
    {
        // No other node has to reach a controller that is alone, and endpoints that stay have passed before.
        let are_settled = roster.members.len() == 1 || profile.endpoints == member.profile.endpoints;
        let check = if are_settled { rules::marks } else { rules::profile };
        refuse(check(member.role, &member.identity, profile, config))?;
        member.profile = profile.clone();
    }
    let id = member.id.clone();
    roster.members.insert(id.clone(), member);
    if moved == Some(Phase::Member) {
        tokens::spend(roster, &id);
    }
    Ok(moved)
}

fn phase_after(member: &Member, milestone: &Milestone) -> Option<Phase> {
    let own_seat = member.seat.as_ref().map(|seat| &seat.id);
    match (milestone, member.role, member.phase) {
        (_, _, phase) if !phase.is_joining() => None,
        (Milestone::GaveUp, ..) => Some(Phase::Departing),
        (Milestone::Prepared, Role::Controller, Phase::Admitted) => Some(Phase::Prepared),
        (Milestone::Verified { seat: Some(seat) }, Role::Controller, Phase::Prepared) if own_seat == Some(seat) => {
            Some(Phase::Verified)
        }
        // A worker has nothing to be promoted in.
        (Milestone::Verified { .. }, Role::Worker, _) => Some(Phase::Member),
        _ => None,
    }
}
