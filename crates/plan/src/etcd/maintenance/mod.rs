//! When an etcd member is defragmented, and how a cluster gets out of a full quota.
//!
//! A full etcd refuses leases and writes, so nothing here can take a lock. Each node maintains its own members, and
//! they take turns in an order that each works out for itself: by ID, and etcd's leader last.

#[cfg(test)]
mod tests;

use std::time::Duration;

use evenkeel_config::Component;

use super::health::ROOM_TO_START;
use crate::components::render::ProcessSpec;

const DEFAULT_QUOTA: u64 = 2 << 30;
const WORTH_A_STALL: u64 = 64 << 20;
/// etcd takes requests of up to 1.5 MB, and raises the alarm for one that would not fit.
const LEAST_HEADROOM: u64 = 2 << 20;
/// A turn must last from one observation to the next, so that two members never begin on different views.
const CONFIRMED_AFTER: Duration = Duration::from_secs(3);
/// How long a member waits for each one before it, which may have no agent or no room.
const TIMEOUT: Duration = Duration::from_secs(300);
const TIMEOUT_WHEN_FULL: Duration = Duration::from_secs(15);
/// A slow disk rewrites this many bytes in a second.
const SLOW_REWRITE: u64 = 20 << 20;
const BETWEEN_TRIES: Duration = Duration::from_secs(600);

/// An etcd cluster as observed by a voter that has just proven a quorum. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedUsage {
    /// On a monotonic clock.
    pub at: Duration,
    pub own: Usage,
    /// Every other member. Absent: it is a learner, or served no linearizable read just now.
    pub others: Vec<(u64, Option<Usage>)>,
    pub quota: u64,
    /// On this member's disk.
    pub free: u64,
    pub revision: i64,
    pub has_quota_alarm: bool,
    pub has_corruption_alarm: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub id: u64,
    pub size: u64,
    pub in_use: u64,
    pub is_leader: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaintenanceStep {
    Nothing,
    Defragment,
    /// Drop all history. Defragmenting then needs room for a second copy.
    Reclaim {
        defragments: bool,
    },
    LiftAlarm,
}

#[derive(Clone, Debug, Default)]
pub struct MaintenanceHistory {
    /// Since when it has waited, and for whom.
    turn: Option<(Duration, Vec<u64>)>,
    defragmented_at: Option<Duration>,
    /// Its last try under the present alarm: when, at which revision, and whether it had room.
    reclaimed: Option<(Duration, i64, bool)>,
}

impl Usage {
    pub fn pays_to_defragment(&self, quota: u64) -> bool {
        let spare = self.size.saturating_sub(self.in_use);
        (spare >= WORTH_A_STALL && spare >= self.size / 2) || (self.size >= quota / 5 * 4 && spare >= quota / 5)
    }

    fn is_full(&self, quota: u64) -> bool {
        self.size.saturating_add(LEAST_HEADROOM.max(quota / 20)) >= quota
    }
}

impl ObservedUsage {
    fn has_room(&self) -> bool {
        self.free >= self.own.in_use.saturating_add(ROOM_TO_START)
    }

    fn silent(&self) -> impl Iterator<Item = u64> {
        self.others.iter().filter(|(_, usage)| usage.is_none()).map(|(id, _)| *id)
    }

    fn serving(&self) -> impl Iterator<Item = Usage> {
        self.others.iter().filter_map(|(_, usage)| *usage)
    }

    fn earlier(&self) -> impl Iterator<Item = Usage> {
        self.serving().filter(|other| (other.is_leader, other.id) < (self.own.is_leader, self.own.id))
    }
}

impl MaintenanceHistory {
    /// Gives up its place in the order. Call when the member needs nothing or has no quorum.
    pub fn end_turn(&mut self) {
        self.turn = None;
    }

    /// Call once a step has been tried to its end, whatever came of it.
    pub fn tried(&mut self, step: MaintenanceStep, observed: &ObservedUsage) {
        self.turn = None;
        match step {
            MaintenanceStep::Defragment => self.defragmented_at = Some(observed.at),
            MaintenanceStep::Reclaim { defragments } => {
                self.reclaimed = Some((observed.at, observed.revision, defragments))
            }
            MaintenanceStep::Nothing | MaintenanceStep::LiftAlarm => {}
        }
    }

    fn has_waited(&mut self, observed: &ObservedUsage, mut ahead: Vec<u64>, timeout: Duration) -> bool {
        ahead.sort_unstable();
        let needed = CONFIRMED_AFTER + timeout.saturating_mul(ahead.len().try_into().unwrap_or(u32::MAX));
        let since = self.turn.take().filter(|(_, before)| *before == ahead).map_or(observed.at, |(since, _)| since);
        self.turn = Some((since, ahead));
        observed.at.saturating_sub(since) >= needed
    }
}

pub fn next_step(observed: &ObservedUsage, history: &mut MaintenanceHistory) -> MaintenanceStep {
    // Under this alarm etcd refuses compaction, and the health check is about to stop a member.
    if observed.has_corruption_alarm {
        history.end_turn();
        return MaintenanceStep::Nothing;
    }
    let rewrite = Duration::from_secs(observed.own.size / SLOW_REWRITE);
    let timeout = if observed.has_quota_alarm { TIMEOUT_WHEN_FULL + rewrite } else { TIMEOUT };
    let (step, mut ahead) = if observed.has_quota_alarm {
        when_full(observed, history, timeout)
    } else {
        history.reclaimed = None;
        when_not_full(observed, history)
    };
    if step == MaintenanceStep::Nothing {
        history.end_turn();
        return step;
    }
    // A silent member may be defragmenting, or down for good.
    ahead.extend(observed.silent());
    if history.has_waited(observed, ahead, timeout) { step } else { MaintenanceStep::Nothing }
}

/// The step, and the members whose turn comes first.
fn when_not_full(observed: &ObservedUsage, history: &MaintenanceHistory) -> (MaintenanceStep, Vec<u64>) {
    let is_due = history.defragmented_at.is_none_or(|at| observed.at.saturating_sub(at) >= BETWEEN_TRIES);
    let is_safe = observed.has_room() && observed.silent().next().is_none();
    if !is_due || !is_safe || !observed.own.pays_to_defragment(observed.quota) {
        return (MaintenanceStep::Nothing, Vec::new());
    }
    let ahead = observed.earlier().filter(|other| other.pays_to_defragment(observed.quota));
    (MaintenanceStep::Defragment, ahead.map(|other| other.id).collect())
}

/// The step, and the members whose turn comes first.
fn when_full(observed: &ObservedUsage, history: &MaintenanceHistory, pause: Duration) -> (MaintenanceStep, Vec<u64>) {
    if !observed.own.is_full(observed.quota) {
        let step = if observed.serving().any(|other| other.is_full(observed.quota)) {
            MaintenanceStep::Nothing
        } else {
            MaintenanceStep::LiftAlarm
        };
        return (step, observed.serving().filter(|other| other.is_leader).map(|leader| leader.id).collect());
    }
    // Deletions still work, and raise the revision.
    let is_worth_a_try = history.reclaimed.is_none_or(|(at, revision, had_room)| {
        let has_changed = (revision, had_room) != (observed.revision, observed.has_room());
        observed.at.saturating_sub(at) >= if has_changed { pause } else { BETWEEN_TRIES }
    });
    let step = if is_worth_a_try {
        MaintenanceStep::Reclaim { defragments: observed.has_room() }
    } else {
        MaintenanceStep::Nothing
    };
    (step, observed.earlier().filter(|other| other.is_full(observed.quota)).map(|other| other.id).collect())
}

/// For `status`.
pub fn warning(member: Component, observed: &ObservedUsage, history: &MaintenanceHistory) -> Option<String> {
    if !observed.has_quota_alarm {
        return None;
    }
    let quota = observed.quota >> 20;
    let is_full = observed.own.is_full(observed.quota);
    let what = match history.reclaimed {
        Some((.., true)) if is_full => {
            "compaction does not make enough room; delete objects, or raise --quota-backend-bytes"
        }
        Some((.., false)) if is_full => "its disk has no room to defragment it; make room there",
        _ => "its history is being dropped to make room",
    };
    Some(format!("{member} has reached its quota of {quota} MiB and takes no writes: {what}"))
}

/// How long a defragmentation of this etcd can take.
pub fn longest_rewrite(spec: &ProcessSpec) -> Duration {
    Duration::from_secs(quota(spec).min(64 << 30) / SLOW_REWRITE)
}

/// The quota under which this etcd runs.
pub fn quota(spec: &ProcessSpec) -> u64 {
    let flag = spec.args.iter().rev().find_map(|arg| arg.strip_prefix("--quota-backend-bytes="));
    let given = flag.or(spec.env.get("ETCD_QUOTA_BACKEND_BYTES").map(String::as_str));
    match given.and_then(|given| given.parse::<i64>().ok()) {
        None | Some(0) => DEFAULT_QUOTA,
        // A negative one turns it off.
        Some(bytes) => bytes.try_into().unwrap_or(u64::MAX),
    }
}
