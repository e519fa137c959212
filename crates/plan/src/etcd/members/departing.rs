//! A node's way out of every etcd cluster: auxiliary members first, and the main member last.

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{Member, Phase, Role},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{Action, Entry, EtcdMemberChange, MemberList, Peer, PlanContext, Reason};

pub fn next(member: &Member, scene: PlanContext) -> Result<Action, Reason> {
    if member.role == Role::Worker {
        return Ok(Entry::Expel.into());
    }
    let main = scene.etcd(EtcdCluster::Main)?;
    let own = main.peer_of(member, Component::Etcd, scene.membership);
    let mut held_up = None;
    for (component, etcd_member) in member.etcd_members.iter().filter(|(component, _)| **component != Component::Etcd) {
        match give_up(member, *component, etcd_member, scene) {
            Ok(Some(action)) => return Ok(action),
            Ok(None) => {}
            Err(reason) => held_up = held_up.or(Some(reason)),
        }
    }
    match (own, held_up) {
        (None, None) => Ok(Entry::Expel.into()),
        // A dead voter keeps all others from joining, so it goes whatever else waits.
        (Some(peer), held_up) if held_up.is_none() || !peer.is_healthy() => release(peer, main, scene),
        (_, held_up) => Err(held_up.unwrap_or(Reason::Settling)),
    }
}

/// Gives nothing once the etcd member is empty.
fn give_up(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    scene: PlanContext,
) -> Result<Option<Action>, Reason> {
    let is_empty = matches!(etcd_member.member_state, EtcdMemberState::Vacant | EtcdMemberState::Retired);
    let etcd = match component.etcd_cluster().map(|cluster| scene.etcd(cluster)) {
        Some(Ok(etcd)) => etcd,
        Some(Err(reason)) if !is_empty => return Err(reason),
        _ => return Ok(None),
    };
    let change = if matches!(component, Component::Auxiliary(_)) {
        EtcdMemberChange::Retire
    } else {
        EtcdMemberChange::Vacate(None)
    };
    match etcd.peer_of(member, component, scene.membership) {
        Some(peer) => release(peer, etcd, scene).map(Some),
        None => Ok((!is_empty).then(|| Entry::EtcdMember(component, change).into())),
    }
}

/// A controller hears of a new voter, even its own, only through the voters that it knows. The last of those must stay
/// until it has.
fn release(peer: &Peer, etcd: &MemberList, scene: PlanContext) -> Result<Action, Reason> {
    let action = scene.release(peer, etcd)?;
    let staying = scene.membership.members.values().filter(|member| member.phase == Phase::Member);
    let known = Vec::from_iter(staying.filter_map(|it| scene.seen.agents.get(&it.id)?.sends_to.as_ref()).flatten());
    let is_known = |voter: &Peer| {
        let etcd_member =
            etcd.owner_of(voter, scene.membership).and_then(|(owner, component)| owner.etcd_members.get(&component));
        etcd_member.is_some_and(|etcd_member| known.contains(&&etcd_member.sockets.client))
    };
    let is_the_only_way_in = is_known(peer) && !etcd.voters().any(|other| other.id != peer.id && is_known(other));
    if etcd.cluster == EtcdCluster::Main && is_the_only_way_in { Err(Reason::OnlyKnownVoter) } else { Ok(action) }
}
