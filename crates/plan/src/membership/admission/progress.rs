//! What a member's heartbeat changes in the membership.

use std::net::IpAddr;

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Member, Membership, Phase, Role, tokens},
    node_api::{Heartbeat, Milestone, Refusal},
};
use evenkeel_config::{Config, Sha256};

use super::{member_with, refuse, validation};

/// Applies a heartbeat, and returns the phase that the member has moved to, if it has.
///
/// A heartbeat that comes late or twice changes nothing, and is no error: the member learns its phase from the answer.
pub fn sync(
    membership: &mut Membership,
    caller: Sha256,
    heartbeat: &Heartbeat,
    config: &Config,
) -> Result<Option<Phase>, Refusal> {
    let mut member = member_with(membership, caller)?.clone();
    let moved = heartbeat.reached.as_ref().and_then(|milestone| phase_after(&member, milestone));
    if let Some(phase) = moved {
        member.phase = phase;
        member.waiting = None;
    }
    if let Some(address) = heartbeat.address
        && address != member.identity.address
        && member.phase < Phase::Departing
    {
        member.identity.address = address;
        member.profile = heartbeat.profile.clone().unwrap_or(member.profile);
        refuse(obstacles_to_move(&member, membership, config))?;
    }
    if has_new_secondary_address(&member, heartbeat) {
        // One that is refused must not keep the rest of the heartbeat out. The old one is given up all the same, so that
        // two hosts can swap theirs.
        let may_have = |address: &IpAddr| may_have_as_secondary(&member, *address, membership, config);
        member.identity.secondary_address = heartbeat.secondary_address.filter(may_have);
    }
    member.has_lost_address = has_lost_address(&member, heartbeat);
    if catches_up(&member, heartbeat, membership) {
        member.is_behind = false;
    }
    // A bad profile must not keep a node from giving up, or from learning that it is being removed.
    if let Some(profile) = &heartbeat.profile
        && *profile != member.profile
        && member.phase < Phase::Departing
    {
        // No other node has to reach a controller that is alone, and unchanged endpoints were checked before.
        let are_settled = membership.members.len() == 1 || profile.endpoints == member.profile.endpoints;
        let check = if are_settled { validation::labels_and_taints } else { validation::profile };
        refuse(check(member.role, &member.identity, profile, config))?;
        member.profile = profile.clone();
    }
    let id = member.id.clone();
    membership.members.insert(id.clone(), member);
    if moved == Some(Phase::Member) {
        tokens::spend(membership, &id);
    }
    Ok(moved)
}

/// A heartbeat that names no address says nothing of the secondary one either.
pub fn has_new_secondary_address(member: &Member, heartbeat: &Heartbeat) -> bool {
    heartbeat.address.is_some()
        && heartbeat.secondary_address != member.identity.secondary_address
        && member.phase < Phase::Departing
}

fn may_have_as_secondary(member: &Member, address: IpAddr, membership: &Membership, config: &Config) -> bool {
    let is_taken = membership.members.values().any(|other| other.identity.secondary_address == Some(address));
    // In a rollout, the node may have the second family before the controller that answers it.
    let is_needed = config.cluster.network.secondary_family().is_some() || membership.rollout().is_some();
    is_needed && !is_taken && validation::secondary_address(address, member.role, config).is_none()
}

/// Whether a member that was behind now reports the present epoch.
pub fn catches_up(member: &Member, heartbeat: &Heartbeat, membership: &Membership) -> bool {
    member.is_behind && heartbeat.epoch == Some(membership.epoch)
}

/// A heartbeat that names no address changes nothing.
pub fn has_lost_address(member: &Member, heartbeat: &Heartbeat) -> bool {
    match (heartbeat.address, heartbeat.refused_address) {
        (None, None) => member.has_lost_address,
        (_, refused) => refused.is_some_and(|refused| refused != member.identity.address),
    }
}

/// `member` has its new address and profile. The address goes into its certificates, so it is checked as at a join.
fn obstacles_to_move(member: &Member, membership: &Membership, config: &Config) -> Vec<Diagnosis> {
    let Member { role, identity, profile, .. } = member;
    if membership.members.len() == 1 {
        return validation::labels_and_taints(*role, identity, profile, config);
    }
    let address = identity.address;
    // Two hosts that have swapped addresses would otherwise wait for each other.
    let mut others = membership.members.values().filter(|other| other.id != member.id && !other.has_lost_address);
    let holder = others.find(|other| other.identity.address == address);
    let taken = holder.map(|other| {
        let other = &other.identity.name;
        Diagnosis::new(format!("the node {other} already has the address {address}")).hint(format!(
            "if that node is gone, run `evenkeel node remove {other}`; otherwise change this host's address"
        ))
    });
    let unusable = validation::address(address, config);
    taken.into_iter().chain(unusable).chain(validation::profile(*role, identity, profile, config)).collect()
}

fn phase_after(member: &Member, milestone: &Milestone) -> Option<Phase> {
    let own_added_member = member.added_member.as_ref().map(|added_member| &added_member.id);
    match (milestone, member.role, member.phase) {
        (_, _, phase) if !phase.is_joining() => None,
        (Milestone::GaveUp, ..) => Some(Phase::Departing),
        (Milestone::Prepared, Role::Controller, Phase::Admitted) => Some(Phase::Prepared),
        (Milestone::Verified { added_member: Some(added_member) }, Role::Controller, Phase::Prepared)
            if own_added_member == Some(added_member) =>
        {
            Some(Phase::Verified)
        }
        // A worker has no etcd learner to be promoted first.
        (Milestone::Verified { .. }, Role::Worker, _) => Some(Phase::Member),
        _ => None,
    }
}
