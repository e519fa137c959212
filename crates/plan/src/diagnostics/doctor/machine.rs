//! A host's disks and clock.

use evenkeel_api::{eviction::eviction_threshold, inspection::DiskTest};

use super::{DoctorInput, Kind, Located, NodeSymptom, Topic, failure, warning};
use crate::{diagnostics::disk_usage, membership::join::LARGEST_SKEW};

/// etcd asks for 10 ms at the 99th percentile, so a mean of twice that is beyond doubt.
const SLOWEST_SYNC_MS: f64 = 20.0;
/// etcd complains from one second on. The rest allows for the latency of the answer.
const NOTICEABLE_SKEW_MS: i64 = 2000;

pub(super) const FREE_SPACE: &str = "free some space";

pub(super) fn disk(disk: &DiskTest) -> Vec<NodeSymptom> {
    let directory = disk.directory.display();
    let free = disk.free_bytes >> 20;
    let evicts_below = eviction_threshold(disk.total_bytes);
    let room = format!("{FREE_SPACE} there, or enlarge the disk");
    let mut state = format!("{free} MiB are free");
    if !disk.users.is_empty() {
        state += &format!(", and {}", disk_usage::describe(&disk.users));
    }
    if disk.has_more_users {
        state += "; it has too many files to look at all of them";
    }
    let mut signs = Vec::new();
    if disk.free_bytes < evicts_below {
        signs.push(failure(Topic::Disk, format!("the disk of {directory} is full: {state}"), room).of(Kind::FullDisk));
    } else if disk.is_nearly_full() {
        signs.push(
            warning(Topic::Disk, format!("the disk of {directory} is nearly full: {state}"), room).of(Kind::FullDisk),
        );
    }
    if let Some(took) = disk.sync_ms.filter(|took| *took > SLOWEST_SYNC_MS) {
        let cause =
            format!("the disk of {directory} is slow: a write takes {took:.0} ms to sync, and etcd needs 10 ms");
        signs.push(warning(Topic::Disk, cause, "take other load off it, or put etcd on an SSD with paths.etcd"));
    }
    signs
}

/// Each clock is compared with the one in the middle, so that a wrong clock on this host is not held against all others.
pub(super) fn clocks(input: &DoctorInput) -> Vec<Located> {
    let mut offsets = Vec::new();
    for (node, found) in input.examined() {
        offsets.push((found.clock_ms.saturating_sub(node.answered_ms), &node.name));
    }
    offsets.sort();
    // Of two in the middle, the one that is nearer to this host's.
    let middle = [offsets.len().saturating_sub(1) / 2, offsets.len() / 2];
    let middle = middle.into_iter().filter_map(|index| offsets.get(index));
    let Some((usual, of)) = middle.min_by_key(|(offset, _)| offset.saturating_abs()) else { return Vec::new() };
    let judge = |(offset, name): &(i64, &String)| {
        Some((name.to_string(), clock(offset.saturating_sub(*usual), of)?.of(Kind::Clock)))
    };
    offsets.iter().filter_map(judge).collect()
}

fn clock(ahead_ms: i64, of: &str) -> Option<NodeSymptom> {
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
