//! When a broken member may be removed, and when its etcd member may be filled again.

use std::time::Duration;

use evenkeel_api::{
    etcd::{Cause, EtcdMember, EtcdMemberState, Rebuild, ReportedState},
    membership::Member,
};

use super::{Policy, RepairInput, Rule};
use crate::etcd::members::{Action, Peer, Reason};

/// It bounds the pause, at 21 minutes.
pub(crate) const REBUILDS_KEPT: usize = 12;
const REBUILDS_WITHOUT_PAUSE: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// In seconds.
const COUNTS_FOR: u64 = 6 * 3600;

pub(super) fn remove(peer: &Peer, case: RepairInput) -> Result<Action, Reason> {
    let RepairInput { member, etcd, scene, .. } = case;
    is_in_service(member, scene.policy)?;
    is_turned_on(scene.policy)?;
    let voters = etcd.voters().count();
    let healthy = etcd.voters().filter(|other| other.id != peer.id && etcd.is_sound(other, scene.membership)).count();
    if healthy * 2 <= voters && scene.obeys(Rule::OthersHaveQuorum) {
        return Err(Reason::OthersLackQuorum { healthy, voters });
    }
    scene.remove(peer, etcd)
}

/// The pause comes after the removal, as a broken voter would keep every other member from being added.
pub(super) fn may_refill(member: &Member, etcd_member: &EtcdMember, policy: &Policy, now: i64) -> Result<(), Reason> {
    is_in_service(member, policy)?;
    let Some(last) = etcd_member.rebuilds.last() else { return Ok(()) };
    is_turned_on(policy)?;
    // A clock that was set back must not make the pause endless.
    if now.abs_diff(last.at) < pause_after(&etcd_member.rebuilds).as_secs() && policy.rules.has(Rule::BackOff) {
        return Err(Reason::BackingOff(recent(&etcd_member.rebuilds)));
    }
    Ok(())
}

/// How long an etcd member stays vacant after the last of these.
pub fn pause_after(rebuilds: &[Rebuild]) -> Duration {
    let doublings = recent(rebuilds).min(REBUILDS_KEPT).checked_sub(REBUILDS_WITHOUT_PAUSE + 1);
    doublings.map_or(Duration::ZERO, |doublings| FIRST_PAUSE * (1 << doublings))
}

fn recent(rebuilds: &[Rebuild]) -> usize {
    let last = rebuilds.last().map_or(0, |last| last.at);
    rebuilds.iter().filter(|rebuild| rebuild.at.abs_diff(last) < COUNTS_FOR).count()
}

pub(super) fn is_in_service(member: &Member, policy: &Policy) -> Result<(), Reason> {
    let is_paused = member.maintenance.pauses_repairs();
    if is_paused && policy.rules.has(Rule::Paused) { Err(Reason::InMaintenance) } else { Ok(()) }
}

fn is_turned_on(policy: &Policy) -> Result<(), Reason> {
    if !policy.rebuild && policy.rules.has(Rule::Paused) { Err(Reason::RebuildsOff) } else { Ok(()) }
}

/// What to remember of a member that is gone. A sound learner that made way for another is no rebuild.
pub(super) fn record(etcd_member: &EtcdMember, at: i64) -> Option<Rebuild> {
    let member = etcd_member.member_state.id()?.to_owned();
    let cause = match (&etcd_member.member_state, &etcd_member.claim) {
        (EtcdMemberState::Broken { cause, .. }, _) => *cause,
        (_, ReportedState::Broken { id, cause }) if *id == member => *cause,
        (EtcdMemberState::Learning(_), _) => return None,
        _ => Cause::Removed,
    };
    Some(Rebuild { at, cause, member })
}
