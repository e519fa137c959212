//! Which directories must take writes, and what a failed test of one means.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use evenkeel_api::{
    layout::{self, Layout},
    status::FaultKind,
};

use crate::host::directories::{CNI_RESULTS, POD_LOGS, SHIM_SOCKETS};

/// A busy disk is slow for seconds. This leaves time to report a hung one within 30 s.
pub const HANGS_AFTER: Duration = Duration::from_secs(15);
/// More than the agent releases from etcd's reserve on a full disk, so that a release does not hide the fault.
const FULL_BELOW_BYTES: u64 = 64 << 20;
const FULL_BELOW_INODES: u64 = 64;

/// Any of them can be a mount of its own. Those that are written only when the config changes are left out, since an
/// immutable host may keep them read-only. `others` are those of etcd's members and of volumes.
pub fn directories(layout: &Layout, others: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut all = vec![layout.state.clone(), layout.containerd_root()];
    all.extend([layout::KUBELET_ROOT, layout::LOGS, layout::RUN, CNI_RESULTS, SHIM_SOCKETS].map(PathBuf::from));
    all.extend(POD_LOGS.map(PathBuf::from));
    all.extend(others);
    all
}

/// containerd's directory is not among them: a container's overlay does not inherit `noexec` from its layers.
pub fn directories_of_binaries(layout: &Layout) -> [PathBuf; 2] {
    [layout.store(), layout::CNI_BIN.into()]
}

/// How far down a test goes. The deeper, the more it finds, and the more it costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Finds a read-only or frozen mount, with no I/O.
    Mount,
    /// Finds a file system that has stopped after an error. On ext4 it causes an empty commit of the journal.
    FileSystem,
    /// A real write, at some 45 KiB of journal.
    Device,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskFault {
    ReadOnly,
    NoInodes,
    Full,
    Hangs,
    NoExec,
    /// With the kernel's error.
    Fails(String),
}

impl DiskFault {
    pub fn kind(&self) -> FaultKind {
        match self {
            Self::NoInodes => FaultKind::NoInodes,
            Self::Full => FaultKind::DiskFull,
            Self::Hangs => FaultKind::DiskHangs,
            Self::NoExec => FaultKind::NoExec,
            Self::ReadOnly | Self::Fails(_) => FaultKind::Other,
        }
    }

    /// It holds no figure that changes, so that a lasting fault is logged once.
    pub fn describe(&self, directory: &Path) -> String {
        let what = match self {
            Self::ReadOnly => "is read-only".into(),
            Self::NoInodes => "has no inodes left".into(),
            Self::Full => "is full".into(),
            Self::Hangs => format!("has not finished a write for {} s", HANGS_AFTER.as_secs()),
            Self::NoExec => "is mounted noexec, so its binaries cannot run".into(),
            Self::Fails(error) => format!("fails writes: {error}"),
        };
        format!("the disk of {} {what}", directory.display())
    }
}

/// Bytes or inodes. The total is 0 where a file system sets no limit.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// To any user: pods do not get the blocks that are kept for root.
    pub available: u64,
    pub total: u64,
}

pub fn shortage(bytes: Capacity, inodes: Capacity) -> Option<DiskFault> {
    // A small file system, such as that of /run, is sound with little room.
    let is_used_up = |capacity: Capacity, floor: u64| capacity.available < floor.min(capacity.total.div_ceil(100));
    if is_used_up(bytes, FULL_BELOW_BYTES) {
        Some(DiskFault::Full)
    } else if is_used_up(inodes, FULL_BELOW_INODES) {
        Some(DiskFault::NoInodes)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const UNLIMITED: Capacity = Capacity { available: 0, total: 0 };

    #[test]
    fn a_disk_is_full_by_its_own_size_and_stays_so_after_a_release_from_the_reserve() {
        let of = |available, total| shortage(Capacity { available, total }, UNLIMITED);
        assert_eq!(of(48 * MIB, 8192 * MIB), Some(DiskFault::Full));
        assert_eq!(of(100 * MIB, 8192 * 1024 * MIB), None);
        assert_eq!(of(20 * MIB, 24 * MIB), None);
        assert_eq!(of(0, 24 * MIB), Some(DiskFault::Full));
        assert_eq!(of(0, 0), None);
    }

    #[test]
    fn inodes_run_out_only_where_they_are_limited() {
        let of = |available, total| shortage(UNLIMITED, Capacity { available, total });
        assert_eq!([of(3, 500_000), of(0, 10)], [Some(DiskFault::NoInodes), Some(DiskFault::NoInodes)]);
        assert_eq!([of(1000, 500_000), of(5, 10), of(0, 0)], [None, None, None]);
    }
}
