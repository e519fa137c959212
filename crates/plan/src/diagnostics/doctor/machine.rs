//! A host's disks and clock.

use evenkeel_api::{eviction::eviction_threshold, inspection::DiskTest};

use super::{NodeSymptom, Topic, failure, warning};
use crate::{diagnostics::disk_usage, membership::join::LARGEST_SKEW};

/// etcd asks for 10 ms at the 99th percentile, so a mean of twice that is beyond doubt.
const SLOWEST_SYNC_MS: f64 = 20.0;
/// etcd complains from one second on. The rest allows for the latency of the answer.
const NOTICEABLE_SKEW_MS: i64 = 2000;

pub(super) fn disk(disk: &DiskTest) -> Vec<NodeSymptom> {
    let directory = disk.directory.display();
    let free = disk.free_bytes >> 20;
    let evicts_below = eviction_threshold(disk.total_bytes);
    let room = "free some space there, or enlarge the disk";
    let mut state = format!("{free} MiB are free");
    if !disk.users.is_empty() {
        state += &format!(", and {}", disk_usage::describe(&disk.users));
    }
    if disk.has_more_users {
        state += "; it has too many files to look at all of them";
    }
    let mut signs = Vec::new();
    if disk.free_bytes < evicts_below {
        signs.push(failure(Topic::Disk, format!("the disk of {directory} is full: {state}"), room));
    } else if disk.is_nearly_full() {
        signs.push(warning(Topic::Disk, format!("the disk of {directory} is nearly full: {state}"), room));
    }
    if let Some(took) = disk.sync_ms.filter(|took| *took > SLOWEST_SYNC_MS) {
        let cause =
            format!("the disk of {directory} is slow: a write takes {took:.0} ms to sync, and etcd needs 10 ms");
        signs.push(warning(Topic::Disk, cause, "take other load off it, or put etcd on an SSD with paths.etcd"));
    }
    signs
}

pub(super) fn clock(ahead_ms: i64, of: &str) -> Option<NodeSymptom> {
    let skew = ahead_ms.saturating_abs();
    let side = if ahead_ms > 0 { "ahead of" } else { "behind" };
    let cause = format!("its clock is {} s {side} that of {of}", skew.saturating_add(500) / 1000);
    let fix = "set the clocks right, and keep them so with NTP";
    match skew {
        ..=NOTICEABLE_SKEW_MS => None,
        _ if skew / 1000 > LARGEST_SKEW => Some(failure(Topic::Clock, cause, fix)),
        _ => Some(warning(Topic::Clock, cause, fix)),
    }
}
