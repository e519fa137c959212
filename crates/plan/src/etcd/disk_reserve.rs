//! How much disk space is held for etcd, so that it outlasts a full disk.
//!
//! Free space cannot be kept for one process: a writer that runs as root takes it as soon as it appears. So etcd's
//! own files get their blocks before etcd needs them, and a reserve file holds the blocks to top them up with.

use std::time::Duration;

use evenkeel_api::eviction::eviction_threshold;

const MIB: u64 = 1 << 20;

/// etcd allocates its next WAL segment under these two names in turn, and keeps the blocks of a file that is there.
pub const NEXT_SEGMENTS: [&str; 2] = ["0.tmp", "1.tmp"];
pub const SEGMENT_BYTES: u64 = 64_000_000;
/// The last write to a segment passes its end. And as etcd starts, it frees the segment's unused blocks and allocates
/// them again, while another writer takes some.
pub const OPEN_SEGMENT_BYTES: u64 = SEGMENT_BYTES + 16 * MIB;
/// etcd writes and removes these as it starts, to see that it can.
pub const WRITE_TESTS: [&str; 4] = [".touch", "member/.touch", "member/snap/.touch", "member/wal/.touch"];
/// Empty files, to put where etcd is about to create one.
pub const SPARE_INODES: u32 = 32;
/// A snapshot needs a new file, and etcd exits if it cannot write one. This puts the next one off.
pub const FLAG_ON_A_FULL_DISK: &str = "--snapshot-count=100000";

const RESERVE_BYTES: u64 = 384 * MIB;
/// The rest is given to the whole node bit by bit, because deleting a pod or a volume needs some room too.
const FOR_ETCD_ALONE: u64 = 256 * MIB;
const RELEASE_BYTES: u64 = 16 * MIB;
const FIRST_RELEASE_PAUSE: Duration = Duration::from_secs(5);
/// ext4 keeps up to 16 MiB of its free blocks for itself.
const FULL_BELOW: u64 = 32 * MIB;
const DATABASE_HEADROOM: u64 = 32 * MIB;

/// All in bytes, but for the inodes.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total: u64,
    /// For any user. The kubelet evicts by this.
    pub available: u64,
    /// For root.
    pub free: u64,
    /// Absent where the file system has no limit on them.
    pub free_inodes: Option<u64>,
}

impl DiskSpace {
    pub fn is_full(&self) -> bool {
        self.free < FULL_BELOW || self.lacks_inodes()
    }

    pub fn lacks_inodes(&self) -> bool {
        self.free_inodes.is_some_and(|free| free < u64::from(SPARE_INODES))
    }

    pub fn has_inodes_to_spare(&self) -> bool {
        self.free_inodes.is_some_and(|free| free > 100 * u64::from(SPARE_INODES))
    }
}

/// How much of the database's file is to have blocks. bbolt extends it by 16 MiB at a time, and allocates nothing.
pub fn database_bytes(file_size: u64) -> u64 {
    file_size.saturating_add(DATABASE_HEADROOM)
}

/// The size that the reserve is to have now. `since_release` is absent if this agent has released nothing yet.
pub fn reserve_bytes(held: u64, disk: &DiskSpace, database: u64, since_release: Option<Duration>) -> u64 {
    if disk.free < FULL_BELOW {
        // While a writer takes each release, the pauses double. So some is left for when that writer has been stopped.
        let releases = RESERVE_BYTES.saturating_sub(held) / RELEASE_BYTES;
        let pause = FIRST_RELEASE_PAUSE * (1 << releases.min(8));
        if held <= FOR_ETCD_ALONE || since_release.is_some_and(|since| since < pause) {
            return held;
        }
        return held.saturating_sub(RELEASE_BYTES).max(FOR_ETCD_ALONE);
    }
    // The reserve itself must cause no eviction, and hold up no backup or defragmentation.
    let needed = eviction_threshold(disk.total).saturating_add(room_for_etcd(database));
    let affordable = disk.available.saturating_sub(needed) / RELEASE_BYTES * RELEASE_BYTES;
    held.saturating_add(affordable).min(RESERVE_BYTES)
}

/// Four of etcd's log files.
pub const LEAST_ROOM: u64 = 256 << 20;

/// The bytes that must stay free on etcd's disk: room to defragment, and to take in a leader's snapshot.
pub fn room_for_etcd(databases: u64) -> u64 {
    databases.saturating_mul(2).saturating_add(LEAST_ROOM)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(free_mib: u64) -> DiskSpace {
        DiskSpace { total: 10_240 * MIB, available: free_mib * MIB, free: free_mib * MIB, free_inodes: None }
    }

    #[test]
    fn the_reserve_grows_only_from_room_that_nothing_else_needs() {
        let grown = |held_mib: u64, free_mib| reserve_bytes(held_mib * MIB, &disk(free_mib), 0, None) / MIB;
        assert_eq!([grown(0, 9000), grown(384, 9000)], [384, 384]);
        // The kubelet evicts below 1024 MiB, and etcd's maintenance needs 256 more.
        assert_eq!([grown(0, 1280), grown(0, 1300), grown(200, 100)], [0, 16, 200]);
    }

    #[test]
    fn a_writer_that_takes_every_release_gets_it_ever_more_slowly_and_never_etcds_part() {
        let mut held = RESERVE_BYTES;
        let mut released_at = Vec::new();
        for second in 0..100_000_u64 {
            let since_release = released_at.last().map(|at| Duration::from_secs(second - at));
            let next = reserve_bytes(held, &disk(0), 0, since_release);
            if next != held {
                released_at.push(second);
            }
            held = next;
        }
        assert_eq!(released_at, [0, 10, 30, 70, 150, 310, 630, 1270]);
        assert_eq!(held, FOR_ETCD_ALONE);
    }
}
