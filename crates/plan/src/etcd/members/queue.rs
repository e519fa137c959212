//! Each etcd cluster takes one learner at a time. Joins and etcd members wait for that place in one queue.

use std::{cmp::Reverse, time::Duration};

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, ReportedState, member_name},
    membership::{Member, Membership, Phase},
};
use evenkeel_config::Component;

use super::{Action, DEAD_AFTER, MemberList, Peer, PlanContext, Reason, Reconfigure, peer_url};
use crate::etcd::repair::{self, Policy};

/// How long a live learner may hold up another. It leaves a joiner time to finish within `join`'s default wait.
pub(crate) const HOLDS_UP_FOR: Duration = Duration::from_secs(180);
/// The same for a member's learner that may be catching up. It answers nothing while it receives a large database.
pub(crate) const CATCHES_UP_WITHIN: Duration = Duration::from_secs(1800);
/// A member's agent gets longer than a joiner's, as a large database can keep its host busy.
const MEMBER_DEAD_AFTER: Duration = Duration::from_secs(60);

/// All who could start a member now, those of the longest-serving controller first.
pub fn waiting<'a>(membership: &'a Membership, policy: &Policy, now: i64) -> Vec<(&'a Member, Component)> {
    let etcd_members = membership.etcd_members().filter(|(member, component, etcd_member)| {
        repair::wants_learner(member, *component, etcd_member, membership, policy, now)
    });
    let joiners =
        membership.controllers().into_iter().filter(|it| it.phase == Phase::Prepared && it.added_member.is_none());
    etcd_members
        .map(|(member, component, _)| (member, component))
        .chain(joiners.map(|it| (it, Component::Etcd)))
        .collect()
}

/// The next step towards a learner for one who has no member in `etcd`.
pub fn add_learner(
    member: &Member,
    component: Component,
    etcd: &MemberList,
    scene: PlanContext,
) -> Result<Action, Reason> {
    let PlanContext { seen, membership, policy } = scene;
    if let Some(learner) = etcd.learner() {
        if !seen.answers(member) {
            return Err(Reason::AgentSilent);
        }
        if has_had_its_turn(learner, seen.queued_for(member, component), etcd, scene) {
            return etcd.order(Reconfigure::RemoveLearner(learner.id));
        }
        let owner = etcd
            .owner_of(learner, membership)
            .map(|(owner, etcd_member)| member_name(&owner.identity.name, etcd_member));
        return Err(Reason::Behind(owner.unwrap_or_else(|| learner.label())));
    }
    if !seen.answers(member) {
        return Err(scene.its_own_turn(member));
    }
    let url = url_of(member, component).ok_or(Reason::NoPeerAddress)?;
    if let Some(peer) = etcd.at(&url) {
        return Err(Reason::AddressTaken(peer.label()));
    }
    let could_start = |(other, etcd_member): &(&Member, Component)| {
        etcd_member.etcd_cluster() == Some(etcd.cluster)
            && seen.answers(other)
            && url_of(other, *etcd_member).is_some_and(|url| etcd.at(&url).is_none())
    };
    let queue = waiting(membership, policy, seen.now).into_iter().filter(could_start);
    let first = queue.min_by_key(|(other, etcd_member)| Reverse(seen.queued_for(other, *etcd_member)));
    if let Some((first, etcd_member)) =
        first.filter(|(first, etcd_member)| (&first.id, *etcd_member) != (&member.id, component))
    {
        return Err(Reason::Behind(member_name(&first.identity.name, etcd_member)));
    }
    if let Some(down) = etcd.voters().find(|voter| !voter.is_healthy()) {
        return Err(Reason::VoterDown(down.label()));
    }
    etcd.order(Reconfigure::AddLearner(url))
}

fn url_of(member: &Member, component: Component) -> Option<String> {
    member.etcd_members.get(&component).map(|etcd_member| etcd_member.sockets.peer_url()).or_else(|| peer_url(member))
}

/// Whether a learner must make way for one who has been queued for this long.
fn has_had_its_turn(learner: &Peer, queued_for: Duration, etcd: &MemberList, scene: PlanContext) -> bool {
    let held_up_for = learner.known_for.min(queued_for);
    let own_silence = learner.silence.unwrap_or_default();
    let Some((owner, component)) = etcd.owner_of(learner, scene.membership) else {
        return own_silence >= DEAD_AFTER || held_up_for >= HOLDS_UP_FOR;
    };
    let silence = scene.seen.silence_of(owner);
    let timeout = match owner.etcd_members.get(&component) {
        None => return silence >= DEAD_AFTER || held_up_for >= HOLDS_UP_FOR,
        Some(EtcdMember { claim: ReportedState::Unfit, .. }) => DEAD_AFTER,
        Some(EtcdMember { member_state: EtcdMemberState::Learning(_), .. })
            if !learner.has_started() || own_silence < HOLDS_UP_FOR =>
        {
            CATCHES_UP_WITHIN
        }
        Some(_) => HOLDS_UP_FOR,
    };
    silence >= MEMBER_DEAD_AFTER || held_up_for >= timeout
}
