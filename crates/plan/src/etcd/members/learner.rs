//! Takes an etcd member from vacant to voting: when its learner is added, waited for, given up or promoted.
//!
//! Every new member goes this way, whether its controller is joining, or it is rebuilt, auxiliary or of a datastore.

use evenkeel_api::etcd::{EtcdMemberState, ReportedState, member_name};

use super::{
    Action, DEAD_AFTER, EtcdMemberChange, MemberContext, Peer, Reason, Reconfigure, Rule, SafetyRules, queue, rebuild,
    timeouts::LearnerTimeouts,
};

/// For an etcd member that is vacant or learning.
pub fn next(subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    if subject.etcd_member.member_state == EtcdMemberState::Vacant {
        return add(subject);
    }
    match subject.listed() {
        Some(peer) => advance(peer, subject),
        None => Ok(rebuild::vacate(subject)),
    }
}

fn add(subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let MemberContext { member, component, etcd_member, etcd, context } = subject;
    let at_its_address = etcd.peer_of(member, component, context.membership);
    match at_its_address {
        // Whoever added it has already decided to go ahead: an operator, or a leader that was then interrupted.
        Some(_) => rebuild::check_not_in_maintenance(member, context.policy)?,
        None => rebuild::may_add_again(member, etcd_member, context.policy, context.observed.now)?,
    }
    // Until the node is ready, its old member may still be running at that address.
    if etcd_member.claim != ReportedState::Ready {
        return Err(subject.waiting_for_node());
    }
    match at_its_address {
        None => queue::add_learner(subject),
        Some(peer) if !peer.has_started() => assign(peer, subject),
        // It has run with data that the node knows nothing of, so its ID is never used again.
        Some(peer) if peer.silence >= Some(DEAD_AFTER) => context.remove_if_quorum_remains(peer, etcd),
        Some(peer) => Err(Reason::AddressTaken(peer.label())),
    }
}

/// Tells the node the member ID and the `--initial-cluster` to start with, and waits once it has been told.
pub fn assign(peer: &Peer, subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let name = member_name(&subject.member.identity.name, subject.component);
    let added_member = subject.etcd.added_member(peer, &name)?;
    if subject.etcd_member.member_state == EtcdMemberState::Learning(added_member.clone()) {
        return Err(subject.waiting_for_node());
    }
    Ok(subject.record(EtcdMemberChange::AddedMember(added_member)))
}

fn advance(peer: &Peer, subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let MemberContext { member, component, etcd_member, etcd, context } = subject;
    let is_broken = matches!(&etcd_member.claim, ReportedState::Broken { id, .. } if *id == peer.hex_id());
    let node_confirms = etcd_member.claim == ReportedState::Holds { id: peer.hex_id() };
    if peer.voter && (peer.has_started() || is_broken) {
        // Recording the vote completes a join, so the node must have verified itself first.
        if member.phase.is_joining() && !node_confirms {
            return Err(subject.waiting_for_node());
        }
        return Ok(subject.record(EtcdMemberChange::Vote));
    }
    if is_broken {
        return rebuild::remove(peer, subject);
    }
    // It is replaced, because older releases of etcd turn a learner into a voter when they update its address.
    if !peer.peer_urls.contains(&etcd_member.sockets.peer_url()) {
        return context.remove_if_quorum_remains(peer, etcd);
    }
    if !peer.has_started() {
        return assign(peer, subject);
    }
    // etcd never lets a member that has started begin again on an empty directory, so it needs a new ID.
    let timeouts = LearnerTimeouts::of(peer, member.etcd_members.get(&component));
    if timeouts.etcd_silent.is_some_and(|timeout| peer.silence >= Some(timeout)) {
        return context.remove(peer, etcd);
    }
    if context.enforces(Rule::LiveLearner) {
        // Only a node that has seen its member answer refuses to start it again without its log.
        if !node_confirms {
            return Err(subject.waiting_for_node());
        }
        if !peer.is_healthy() {
            return Err(Reason::LearnerSilent);
        }
        // The node's report is old by now, and nobody would restart its etcd.
        if !context.observed.agent_answers(member) {
            return Err(Reason::AgentSilent);
        }
    }
    // etcd itself refuses this while the learner lags.
    etcd.via_leader(Reconfigure::Promote(peer.id))
}
