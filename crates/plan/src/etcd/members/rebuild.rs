//! When a member is rebuilt: when a broken one is removed, and when it may be added again.
//!
//! Whether a member is broken is decided on its own node, in `etcd::health`.

use std::time::Duration;

use evenkeel_api::{
    etcd::{Cause, EtcdMember, EtcdMemberState, Rebuild, ReportedState},
    membership::Member,
};

use super::{Action, EtcdMemberChange, MemberContext, Peer, Policy, Reason, Rule, SafetyRules};

/// This also bounds the backoff, at 21 minutes.
pub const REBUILDS_KEPT: usize = 12;
const REBUILDS_WITHOUT_BACKOFF: usize = 3;
const FIRST_BACKOFF: Duration = Duration::from_secs(5);
/// How long a rebuild counts towards the backoff.
const RECENT: Duration = Duration::from_secs(6 * 3600);

/// For a member that its node reports as broken.
pub fn remove(peer: &Peer, subject: MemberContext<impl SafetyRules>) -> Result<Action, Reason> {
    let MemberContext { member, etcd, context, .. } = subject;
    check_not_in_maintenance(member, context.policy)?;
    check_enabled(context.policy)?;
    let voters = etcd.voters().count();
    let healthy = etcd.voters().filter(|other| other.id != peer.id && etcd.is_sound(other, context.membership)).count();
    if healthy * 2 <= voters && context.enforces(Rule::OthersHaveQuorum) {
        return Err(Reason::OthersLackQuorum { healthy, voters });
    }
    context.remove(peer, etcd)
}

/// For a member that etcd no longer lists. A sound learner that made way for another does not count as a rebuild.
pub fn vacate(subject: MemberContext<impl SafetyRules>) -> Action {
    let MemberContext { etcd_member, context, .. } = subject;
    let member = etcd_member.member_state.id().unwrap_or_default().to_owned();
    let cause = match (&etcd_member.member_state, &etcd_member.claim) {
        (EtcdMemberState::Broken { cause, .. }, _) => *cause,
        (_, ReportedState::Broken { id, cause }) if *id == member => *cause,
        (EtcdMemberState::Learning(_), _) => return subject.record(EtcdMemberChange::Vacate(None)),
        _ => Cause::Removed,
    };
    subject.record(EtcdMemberChange::Vacate(Some(Rebuild { at: context.observed.now, cause, member })))
}

/// The backoff comes after the removal, because etcd adds no member at all while a broken voter is listed.
pub fn may_add_again(
    member: &Member,
    etcd_member: &EtcdMember,
    policy: &Policy<impl SafetyRules>,
    now: i64,
) -> Result<(), Reason> {
    check_not_in_maintenance(member, policy)?;
    let Some(last) = etcd_member.rebuilds.last() else { return Ok(()) };
    check_enabled(policy)?;
    let recent = etcd_member.rebuilds.iter().filter(|rebuild| rebuild.at.abs_diff(last.at) < RECENT.as_secs()).count();
    // A clock that was set back must not make the backoff endless.
    if now.abs_diff(last.at) < backoff(recent).as_secs() && policy.rules.enforces(Rule::BackOff) {
        return Err(Reason::BackingOff(recent));
    }
    Ok(())
}

fn backoff(recent_rebuilds: usize) -> Duration {
    let doublings = recent_rebuilds.min(REBUILDS_KEPT).checked_sub(REBUILDS_WITHOUT_BACKOFF + 1);
    doublings.map_or(Duration::ZERO, |doublings| FIRST_BACKOFF * (1 << doublings))
}

pub fn check_not_in_maintenance(member: &Member, policy: &Policy<impl SafetyRules>) -> Result<(), Reason> {
    let is_paused = member.maintenance.pauses_repairs();
    if is_paused && policy.rules.enforces(Rule::Paused) { Err(Reason::InMaintenance) } else { Ok(()) }
}

fn check_enabled(policy: &Policy<impl SafetyRules>) -> Result<(), Reason> {
    if !policy.rebuild && policy.rules.enforces(Rule::Paused) { Err(Reason::RebuildsOff) } else { Ok(()) }
}
