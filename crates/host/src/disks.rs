//! Tests whether a directory takes writes, and leaves nothing in it.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use evenkeel_plan::node::disks::{self, Capacity, Depth, DiskFault};
use rustix::{
    fs::{Mode, OFlags, StatVfsMountFlags, open, removexattr, statvfs},
    io::Errno,
};

/// Blocks for as long as the file system is frozen. A directory that does not exist has no fault.
///
/// Removing an attribute that is not there passes the kernel's checks for a write, and changes no file. The mount's
/// flags would not do: ext4 no longer sets them when an error makes it read-only. A real write confirms any refusal.
pub fn test(directory: &Path, depth: Depth) -> Option<DiskFault> {
    // A name in no known namespace never reaches the file system.
    let attribute = if depth == Depth::Mount { "evenkeel.write-test" } else { "user.evenkeel-write-test" };
    let refusal = match removexattr(directory, attribute) {
        Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => None,
        Err(Errno::NOENT | Errno::NOTDIR) => return None,
        Err(errno) => Some(errno),
    };
    let mut error = None;
    if depth == Depth::Device || refusal.is_some() {
        error = write_unnamed_file(directory).err().and_then(|error| Errno::from_io_error(&error));
    }
    if error == Some(Errno::OPNOTSUPP) {
        // This file system has no unnamed files.
        error = refusal.filter(|errno| *errno != Errno::PERM);
    }
    match error {
        Some(Errno::ROFS) => Some(DiskFault::ReadOnly),
        Some(Errno::NOSPC | Errno::DQUOT) => shortage(directory).or(Some(DiskFault::Full)),
        // These say nothing of the disk: a network file system may refuse root, for one.
        None | Some(Errno::ACCESS | Errno::NOENT | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => shortage(directory),
        Some(errno) => Some(DiskFault::Fails(errno.to_string())),
    }
}

pub fn is_noexec(directory: &Path) -> bool {
    statvfs(directory).is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

fn write_unnamed_file(directory: &Path) -> io::Result<()> {
    let file = File::from(open(directory, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR)?);
    file.write_all_at(&[1; 4096], 0)?;
    file.sync_data()
}

fn shortage(directory: &Path) -> Option<DiskFault> {
    let disk = statvfs(directory).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    disks::shortage(
        Capacity { available: bytes(disk.f_bavail), total: bytes(disk.f_blocks) },
        Capacity { available: disk.f_ffree, total: disk.f_files },
    )
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::MetadataExt};

    use super::*;

    #[test]
    fn a_sound_directory_passes_and_is_left_as_it_was() {
        let directory = tempfile::tempdir().unwrap();
        let changed_at = || fs::metadata(&directory).map(|found| (found.ctime(), found.ctime_nsec())).unwrap();
        let before = changed_at();
        for depth in [Depth::Mount, Depth::FileSystem, Depth::Device] {
            assert_eq!(test(directory.path(), depth), None);
        }
        assert_eq!((changed_at(), fs::read_dir(&directory).unwrap().count()), (before, 0));
        assert_eq!(test(&directory.path().join("absent"), Depth::Device), None);
    }
}
