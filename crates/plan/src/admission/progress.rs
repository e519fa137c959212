//! What a member's own word changes in the roster.

use evenkeel_config::{Config, Sha256};

use super::{member_with, refuse, rules};
use crate::{
    diagnose::Diagnosis,
    node_api::{Milestone, Refusal, Sync},
    ranges::Ranges,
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
    if let Some(address) = sync.address.filter(|new| *new != member.identity.address && member.phase < Phase::Departing)
    {
        member.identity.address = address;
        member.profile = sync.profile.clone().unwrap_or(member.profile);
        refuse(obstacles_to_move(&member, roster, config))?;
    }
    member.is_adrift = is_adrift(&member, sync);
    member.is_behind &= !catches_up(&member, sync, roster);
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

pub fn catches_up(member: &Member, sync: &Sync, roster: &Roster) -> bool {
    member.is_behind && sync.epoch == Some(roster.epoch)
}

/// A word that names no address changes nothing.
pub fn is_adrift(member: &Member, sync: &Sync) -> bool {
    match (sync.address, sync.refused_address) {
        (None, None) => member.is_adrift,
        (_, refused) => refused.is_some_and(|refused| refused != member.identity.address),
    }
}

/// `member` has its new address and profile. The address goes into its certificates, so it is checked as at a join.
fn obstacles_to_move(member: &Member, roster: &Roster, config: &Config) -> Vec<Diagnosis> {
    let Member { role, identity, profile, .. } = member;
    if roster.members.len() == 1 {
        return rules::marks(*role, identity, profile, config);
    }
    let address = identity.address;
    // Two hosts that have swapped addresses would otherwise wait for each other.
    let mut others = roster.members.values().filter(|other| other.id != member.id && !other.is_adrift);
    let holder = others.find(|other| other.identity.address == address);
    let taken = holder.map(|other| {
        let other = &other.identity.name;
        Diagnosis::new(format!("the node {other} already has the address {address}")).hint(format!(
            "if that node is gone, run `evenkeel node remove {other}`; otherwise change this host's address"
        ))
    });
    let unusable = match Ranges::of(&config.cluster.network) {
        Ok(ranges) => rules::address(address, config, ranges),
        Err(problem) => Some(Diagnosis::new(problem.message)),
    };
    taken.into_iter().chain(unusable).chain(rules::profile(*role, identity, profile, config)).collect()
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
