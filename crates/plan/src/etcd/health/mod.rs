//! What is wrong with one etcd member, and whether only a rebuild cures it.
//!
//! A verdict rests on evidence that slowness cannot produce: a fatal message, a missing file, a proven member list, a
//! hash. Silence is never evidence.

mod advice;
mod check;
mod condition;
mod events;
mod exit_cause;
mod hashes;
#[cfg(test)]
mod tests;
pub mod voters;

use std::{path::Path, time::Duration};

use evenkeel_api::{
    diagnosis::Diagnosis,
    etcd::{
        Cause,
        local_member::{DataHistory, Permission},
    },
};
use evenkeel_config::EtcdRepair;

use self::hashes::{Comparisons, HashAgreement};
pub use self::{
    check::{Answer, Check, Disk, Listed, Other, Process},
    condition::Condition,
    events::RepairEvent,
    exit_cause::{ExitCause, Obstacle},
    hashes::{Hash, Hashes},
};
use crate::components::supervise::STEADY_AFTER;

/// One crash can be etcd's own fault, which the next start gets over.
const CRASHES_FOR_A_VERDICT: u32 = 2;
/// A busy host is silent too, so silence must last this many times as long before advice takes it for a lost quorum.
const SILENCE_FACTOR: u32 = 5;
/// etcd allocates two log files of 64 MB in advance.
pub(crate) const ROOM_TO_START: u64 = 160 << 20;

pub struct Settings<'a> {
    pub repair: &'a EtcdRepair,
    /// This node's name.
    pub node: &'a str,
    /// The newest backup on this node.
    pub backup: Option<&'a Path>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Finding {
    /// The ID under which it answers.
    pub member: Option<String>,
    pub condition: Condition,
    /// The member with this ID is to be rebuilt.
    pub verdict: Option<(String, Cause)>,
    /// Its node could start a new member now.
    pub is_fit: bool,
    /// It must not run, because it would serve wrong data.
    pub stop: bool,
    /// What the operator must do, where nothing else will help.
    pub advice: Option<Diagnosis>,
}

/// What the checks of one etcd member have shown so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HealthHistory {
    /// The ID of the member that the evidence is about.
    member: Option<String>,
    evidence: Evidence,
    counted_at: Option<Duration>,
    process: Option<Process>,
    /// The size of the database, as last reported by any member.
    size: u64,
}

/// The evidence against one member. Each count is of checks in a row.
#[derive(Clone, Debug, Default, PartialEq)]
struct Evidence {
    exit_cause: Option<ExitCause>,
    /// How many runs in a row have exited for that cause.
    exits: u32,
    /// It has exited since the last check that counted.
    has_exited: bool,
    crashed: u32,
    wiped: u32,
    unlisted: u32,
    idle: u32,
    /// It has said itself that it knows no leader.
    cut_off: u32,
    leaderless: u32,
    leaderless_since: Option<Duration>,
    has_answered: bool,
    serving_since: Option<Duration>,
    comparisons: Comparisons,
}

impl HealthHistory {
    /// Whether the next check should bring hashes.
    pub fn wants_hashes(&self, check: &Check, repair: &EtcdRepair) -> bool {
        let may_compare = !check.paused && check.answer.as_ref().is_some_and(|answer| answer.serves);
        may_compare && self.evidence.comparisons.is_due(check, repair, self.size)
    }
}

/// Adds one check to the history. It may be called at any rate: at most one check in each `checkEvery` counts.
pub fn judge(check: &Check, history: &mut HealthHistory, settings: &Settings) -> Finding {
    let id = check.local_member.id();
    let repair = settings.repair;
    // Nothing counts against a member that the operator has stopped, or whose node is in maintenance.
    if history.member.as_ref() != id || check.paused {
        history.member = id.cloned();
        history.evidence = Evidence::default();
    }
    let counts = history.counted_at.is_none_or(|at| check.at.saturating_sub(at) >= repair.check_every.0);
    if counts {
        history.counted_at = Some(check.at);
    }
    let answers = check.answer.iter().chain(check.others.iter().filter_map(|other| other.answer.as_ref()));
    history.size = answers.map(|answer| answer.size).max().unwrap_or(history.size);
    let before = history.process.replace(check.process.clone()).unwrap_or_else(|| check.process.clone());
    let evidence = &mut history.evidence;
    evidence.record(check, &before, counts);
    evidence.comparisons.record(check, repair);

    let condition = evidence.condition(check, repair.failed_checks.max(1));
    let verdict = match condition {
        Condition::Broken(cause) if repair.rebuild => id.map(|id| (id.clone(), cause)),
        _ => None,
    };
    let lacks_quorum = evidence.lacks_quorum(check, condition, repair);
    let has_room = check.disk.free >= ROOM_TO_START.saturating_add(history.size);
    Finding {
        member: check.answer.as_ref().map(|answer| answer.id.clone()),
        stop: matches!(verdict, Some((_, Cause::Diverged))),
        verdict,
        is_fit: has_room && !check.paused,
        advice: advice::advise(check, condition, lacks_quorum, has_room, settings),
        condition,
    }
}

/// Whether a CORRUPT alarm has done its work: a majority agree, and no voter that still runs differs from them.
/// Until it is lifted nobody can write, and so nobody can rebuild the member that it was about.
pub fn may_lift_alarm(check: &Check) -> bool {
    !check.paused && check.has_corruption_alarm() && check.hashes.as_ref().is_some_and(Hashes::is_unanimous)
}

impl Evidence {
    fn record(&mut self, check: &Check, before: &Process, counts: bool) {
        let process = &check.process;
        let id = check.local_member.id();
        // The supervisor counts anew under new settings.
        let new_exits = process.exits.checked_sub(before.exits).unwrap_or(process.exits);
        if new_exits > 0 {
            if self.exit_cause != process.exit_cause {
                self.exit_cause = process.exit_cause;
                self.exits = 0;
                self.crashed = 0;
            }
            self.exits = self.exits.saturating_add(1);
        }
        if process.pid != before.pid {
            self.has_answered = false;
            self.serving_since = None;
            self.idle = 0;
            self.comparisons.restart();
        }
        self.has_answered |= check.answer.is_some();
        // A bad page can let it run for a while each time, so a good answer alone clears nothing.
        if check.is_working() && check.at.saturating_sub(*self.serving_since.get_or_insert(check.at)) >= STEADY_AFTER {
            self.exit_cause = None;
            self.exits = 0;
            self.crashed = 0;
        }
        // A check that finds it starting has not failed, however long the start takes.
        self.has_exited |= new_exits > 0;
        if counts && (std::mem::take(&mut self.has_exited) || (self.exit_cause.is_some() && process.pid.is_none())) {
            self.crashed = self.crashed.saturating_add(1);
        }

        let count = |checks: &mut u32, failed: bool| {
            *checks = if failed { checks.saturating_add(counts.into()) } else { 0 };
        };
        let is_another = matches!((&check.answer, id), (Some(answer), Some(id)) if answer.id != *id);
        let is_gone = !check.disk.has_log || (check.answer.is_some() && !check.disk.has_database);
        count(&mut self.wiped, check.local_member.past() == DataHistory::Voting && (is_gone || is_another));
        match (&check.listed, id) {
            (Some(listed), Some(id)) => count(&mut self.unlisted, listed.iter().all(|member| member.id != *id)),
            _ if check.serves() => self.unlisted = 0,
            _ => {}
        }
        let is_silent = process.pid.is_some() && check.answer.is_none();
        count(&mut self.idle, is_silent && process.cpu_ticks == before.cpu_ticks);
        count(&mut self.cut_off, check.answer.is_some() && !check.shows_a_leader());
        count(&mut self.leaderless, !check.shows_a_leader());
        self.leaderless_since = if check.shows_a_leader() { None } else { self.leaderless_since.or(Some(check.at)) };
    }

    fn lacks_quorum(&self, check: &Check, condition: Condition, repair: &EtcdRepair) -> bool {
        let limit = repair.failed_checks.max(1);
        let timeout = repair.check_every.0.saturating_mul(limit.saturating_mul(SILENCE_FACTOR));
        let has_lasted = self.leaderless_since.is_some_and(|since| check.at.saturating_sub(since) >= timeout);
        self.leaderless >= limit && (has_lasted || self.cut_off >= limit || matches!(condition, Condition::Broken(_)))
    }

    fn condition(&self, check: &Check, limit: u32) -> Condition {
        let local_member = &check.local_member;
        if !local_member.may_run() {
            return if local_member.permission == Permission::Retired { Condition::Retired } else { Condition::Vacant };
        }
        let is_exempt = check.paused || local_member.permission == Permission::Retiring;
        let suspicion = if is_exempt { None } else { self.suspicion(check, limit) };
        match (suspicion, &check.answer, self.exit_cause) {
            (Some((cause, true)), ..) => Condition::Broken(cause),
            (Some((cause, false)), ..) => Condition::Suspect(cause),
            (None, Some(answer), _) if !answer.has_leader => Condition::CutOff,
            (None, Some(_), _) if self.comparisons.agreement(limit) == HashAgreement::Disputed => Condition::Disputed,
            (None, Some(answer), _) if answer.serves => Condition::Healthy,
            (None, Some(answer), _) if answer.is_learner => Condition::CatchingUp,
            (None, Some(_), _) => Condition::Slow,
            (None, None, _) if check.paused && check.process.pid.is_none() => Condition::Stopped,
            (None, None, _) if self.has_answered && self.idle >= limit => Condition::Hung,
            (None, None, _) if self.has_answered => Condition::Slow,
            (None, None, _) if check.disk.free < ROOM_TO_START => Condition::Failing(Obstacle::FullDisk),
            (None, None, Some(ExitCause::Blocked(obstacle))) => Condition::Failing(obstacle),
            (None, None, _) => Condition::Starting,
        }
    }

    /// The cause for which it may need a rebuild, and whether that is proven.
    fn suspicion(&self, check: &Check, limit: u32) -> Option<(Cause, bool)> {
        let crashes_of = |cause| self.exit_cause == Some(cause) && !check.is_working();
        let keeps_crashing = self.exits >= CRASHES_FOR_A_VERDICT && self.crashed >= limit;
        // A full disk leaves files cut short or missing, and a new member would meet the same disk.
        let has_room = check.disk.free >= ROOM_TO_START;
        let agreement = self.comparisons.agreement(limit);
        let is_listed = check.listed.is_some() && self.unlisted == 0;
        let is_learner = check.local_member.permission == Permission::Learning;
        // Each is a cause, whether there is a sign of it, and whether that is proof.
        let signs = [
            (
                Cause::Diverged,
                matches!(agreement, HashAgreement::Doubted | HashAgreement::Outvoted),
                agreement == HashAgreement::Outvoted,
            ),
            (Cause::Removed, self.unlisted > 0, self.unlisted >= limit),
            (Cause::Wiped, has_room && self.wiped > 0, self.wiped >= limit),
            // The directory is that of an earlier member.
            (Cause::Wiped, has_room && is_listed && crashes_of(ExitCause::Removed), keeps_crashing),
            (Cause::Damaged, has_room && crashes_of(ExitCause::Damaged), keeps_crashing),
            (
                Cause::StaleInitialCluster,
                has_room && is_learner && crashes_of(ExitCause::StaleInitialCluster),
                keeps_crashing,
            ),
        ];
        let present = signs.into_iter().filter(|(_, is_present, _)| *is_present);
        present.map(|(cause, _, is_proven)| (cause, is_proven)).min_by_key(|(_, is_proven)| !is_proven)
    }
}
