//! Each etcd cluster takes one learner at a time. Joins and rebuilds wait for that place in one queue.

use std::cmp::Reverse;

use evenkeel_api::{
    etcd::{EtcdMemberState, ReportedState, member_name},
    membership::{Member, Membership, Phase},
};
use evenkeel_config::Component;

use super::{
    Action, MemberContext, Peer, Policy, Reason, Reconfigure, SafetyRules, auxiliaries, peer_url, rebuild,
    timeouts::LearnerTimeouts,
};

/// The etcd members whose nodes could start a learner now, those of the longest-serving controller first.
pub fn waiting<'a>(
    membership: &'a Membership,
    policy: &Policy<impl SafetyRules>,
    now: i64,
) -> Vec<(&'a Member, Component)> {
    let mut queue = Vec::new();
    for (member, component, etcd_member) in membership.etcd_members() {
        if etcd_member.member_state == EtcdMemberState::Vacant
            && etcd_member.claim == ReportedState::Ready
            && policy.keeps_etcd_members_of(member)
            && !auxiliaries::is_due(component, membership, policy)
            && rebuild::may_add_again(member, etcd_member, policy, now).is_ok()
        {
            queue.push((member, component));
        }
    }
    for member in membership.controllers() {
        if member.phase == Phase::Prepared && member.added_member.is_none() {
            queue.push((member, Component::Etcd));
        }
    }
    queue
}

/// The next step towards a learner for an etcd member that etcd does not list.
pub fn add_learner(subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let MemberContext { member, component, etcd_member, etcd, context } = subject;
    if let Some(learner) = etcd.learner() {
        if !context.observed.agent_answers(member) {
            return Err(Reason::AgentSilent);
        }
        if must_make_way(learner, subject) {
            return context.remove(learner, etcd);
        }
        return Err(Reason::Behind(match etcd.owner_of(learner, context.membership) {
            Some((owner, owned)) => member_name(&owner.identity.name, owned),
            None => learner.label(),
        }));
    }
    if !context.observed.agent_answers(member) {
        return Err(context.waiting_for_node(member));
    }
    let url = etcd_member.sockets.peer_url();
    if let Some(peer) = etcd.at(&url) {
        return Err(Reason::AddressTaken(peer.label()));
    }
    if let Some((first, first_component)) = first_in_queue(subject)
        && (first.id != member.id || first_component != component)
    {
        return Err(Reason::Behind(member_name(&first.identity.name, first_component)));
    }
    if let Some(down) = etcd.voters().find(|voter| !voter.is_healthy()) {
        return Err(Reason::VoterDown(down.label()));
    }
    etcd.via_leader(Reconfigure::AddLearner(url))
}

/// The one that has waited longest for the subject's cluster, among those that could be added now.
fn first_in_queue<'a>(subject: MemberContext<'a, impl SafetyRules>) -> Option<(&'a Member, Component)> {
    let MemberContext { etcd, context, .. } = subject;
    let could_be_added = |(member, component): &(&Member, Component)| {
        let url = match member.etcd_members.get(component) {
            Some(etcd_member) => Some(etcd_member.sockets.peer_url()),
            None => peer_url(member),
        };
        component.etcd_cluster() == Some(etcd.cluster)
            && context.observed.agent_answers(member)
            && url.is_some_and(|url| etcd.at(&url).is_none())
    };
    let queue = waiting(context.membership, context.policy, context.observed.now).into_iter().filter(could_be_added);
    queue.min_by_key(|(member, component)| Reverse(context.observed.queued_for(member, *component)))
}

/// Whether the present learner loses its place to the subject.
fn must_make_way(learner: &Peer, subject: MemberContext<impl SafetyRules>) -> bool {
    let MemberContext { member, component, etcd, context, .. } = subject;
    let timeouts = LearnerTimeouts::of(learner, etcd.recorded(learner, context.membership));
    let silence = match etcd.owner_of(learner, context.membership) {
        Some((owner, _)) => context.observed.agent_silence(owner),
        // It belongs to no node, so there is no agent to ask.
        None => learner.silence.unwrap_or_default(),
    };
    let has_blocked_for = learner.known_for.min(context.observed.queued_for(member, component));
    silence >= timeouts.agent_silent || has_blocked_for >= timeouts.blocks_queue
}
