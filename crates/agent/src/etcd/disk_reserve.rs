//! Allocates the blocks of etcd's files ahead of time, from the reserve if the disk has none left.

use std::{
    collections::BTreeMap,
    fs::{self, File, OpenOptions},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_api::layout::DISK_RESERVE;
use evenkeel_host::{facts::names_in, files};
use evenkeel_plan::etcd::disk_reserve::{
    self, DiskSpace, NEXT_SEGMENTS, OPEN_SEGMENT_BYTES, SEGMENT_BYTES, SPARE_INODES, WRITE_TESTS,
};
use rustix::{
    fs::{CWD, FallocateFlags, RenameFlags, fallocate, renameat_with, statvfs},
    io::Errno,
};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::runtime::reconciler::{Fault, Reconciler, Report};

const BLOCKS: &str = "blocks";
const INODE: &str = "inode-";
const DATABASE: &str = "member/snap/db";
/// Blocks pass from the reserve to etcd's files in steps of this size, so that another writer can take few of them.
const STEP: u64 = 2 << 20;

#[derive(Default)]
pub struct DiskReserve {
    /// When the node was last given room, for each reserve.
    released_at: BTreeMap<PathBuf, Instant>,
}

impl Reconciler for DiskReserve {
    /// The data directories of the node's etcd members, the main one first, each with whether its member is healthy.
    type Input = Vec<(PathBuf, bool)>;
    type Output = ();
    const DOING: &'static str = "reserving disk space for etcd";
    const EVERY: Duration = Duration::from_secs(5);
    const RETRIES_WITHIN: Duration = Self::EVERY;

    async fn run(&mut self, members: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let directories: Vec<_> = members.iter().map(|(directory, _)| directory.clone()).collect();
        // The directory of any other member may be about to be set aside or removed.
        for (directory, _) in members.iter().filter(|(_, is_healthy)| *is_healthy) {
            let reserve = reserve_for(directory, &directories);
            let since_release = self.released_at.get(&reserve).map(Instant::elapsed);
            let directory = directory.clone();
            let own_reserve = reserve.clone();
            if spawn_blocking(move || maintain(&directory, &own_reserve, since_release)).await?? {
                self.released_at.insert(reserve, Instant::now());
            }
        }
        Ok(())
    }
}

/// Call just before the member in `directory` starts. Returns the flags that it needs in addition on this disk.
pub fn before_start(directory: &Path, all_directories: &[PathBuf]) -> Vec<String> {
    if !space(directory).is_ok_and(|disk| disk.is_full()) {
        return Vec::new();
    }
    let reserve = reserve_for(directory, all_directories);
    let write_tests = WRITE_TESTS.map(|name| directory.join(name));
    // etcd may still have all that it needs, so this stops no start.
    if let Err(error) =
        provide_inodes(directory, &write_tests, &reserve).and_then(|()| preallocate(directory, &reserve))
    {
        warn!("cannot give etcd room on its full disk: {error:#}");
    }
    vec![disk_reserve::FLAG_ON_A_FULL_DISK.into()]
}

/// The members on one disk share a reserve.
fn reserve_for(directory: &Path, all_directories: &[PathBuf]) -> PathBuf {
    let device = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.dev());
    let first = all_directories.iter().find(|other| device(other) == device(directory));
    first.map_or(directory, PathBuf::as_path).join(DISK_RESERVE)
}

fn space(directory: &Path) -> Result<DiskSpace> {
    let disk = statvfs(directory).with_context(|| format!("cannot examine {}", directory.display()))?;
    Ok(DiskSpace {
        total: disk.f_blocks.saturating_mul(disk.f_frsize),
        available: disk.f_bavail.saturating_mul(disk.f_frsize),
        free: disk.f_bfree.saturating_mul(disk.f_frsize),
        free_inodes: (disk.f_files > 0).then_some(disk.f_ffree),
    })
}

/// Returns whether it has released room to the node.
fn maintain(directory: &Path, reserve: &Path, since_release: Option<Duration>) -> Result<bool> {
    preallocate(directory, reserve)?;
    let disk = space(directory)?;
    let blocks = reserve.join(BLOCKS);
    let held = size_of_file(&blocks);
    let wanted = disk_reserve::reserve_bytes(held, &disk, size_of_file(&directory.join(DATABASE)), since_release);
    if wanted < held {
        shrink(reserve, held - wanted)?;
        info!("the disk of {} is full: released {} MiB of the reserve", directory.display(), (held - wanted) >> 20);
    } else if wanted > held {
        files::ensure_dir(reserve, 0o700)?;
        match fallocate(open(&blocks, true)?, FallocateFlags::empty(), 0, wanted) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot allocate {}", blocks.display())),
        }
    }
    if reserve.is_dir() && disk.has_inodes_to_spare() && !disk.is_full() {
        let present = names_in(reserve);
        for name in (0..SPARE_INODES).map(|index| format!("{INODE}{index}")).filter(|name| !present.contains(name)) {
            open(&reserve.join(name), true)?;
        }
    }
    Ok(wanted < held)
}

/// The most urgent file comes first. No file's size or content changes, so etcd can be using them.
fn preallocate(directory: &Path, reserve: &Path) -> Result<()> {
    let wal = directory.join("member/wal");
    let Some(newest) = names_in(&wal).into_iter().rfind(|name| name.ends_with(".wal")) else { return Ok(()) };
    allocate(&open(&wal.join(newest), false)?, OPEN_SEGMENT_BYTES, reserve)?;
    let database = open(&directory.join(DATABASE), false)?;
    allocate(&database, disk_reserve::database_bytes(database.metadata()?.len()), reserve)?;
    let next_segments = NEXT_SEGMENTS.map(|name| wal.join(name));
    provide_inodes(directory, &next_segments, reserve)?;
    for path in next_segments {
        allocate(&open(&path, true)?, SEGMENT_BYTES, reserve)?;
    }
    Ok(())
}

/// Gives the first `wanted` bytes of the file their blocks, as far as the disk and the reserve have any.
fn allocate(file: &File, wanted: u64, reserve: &Path) -> Result<()> {
    let allocated = file.metadata()?.blocks() * 512;
    if allocated >= wanted {
        return Ok(());
    }
    // etcd fills its files from the front. The count of blocks includes a few that describe the others.
    let mut offset = (allocated / STEP).saturating_sub(1) * STEP;
    while offset < wanted {
        match fallocate(file, FallocateFlags::KEEP_SIZE, offset, STEP.min(wanted - offset)) {
            Ok(()) => offset += STEP,
            Err(Errno::NOSPC) if shrink(reserve, STEP)? => {}
            Err(Errno::NOSPC | Errno::OPNOTSUPP) => break,
            Err(error) => return Err(error).context("cannot allocate blocks for a file of etcd"),
        }
    }
    Ok(())
}

/// Returns whether the reserve had anything to give.
fn shrink(reserve: &Path, bytes: u64) -> Result<bool> {
    let path = reserve.join(BLOCKS);
    let held = size_of_file(&path);
    if held > 0 {
        let shrunk = open(&path, false)?.set_len(held.saturating_sub(bytes));
        shrunk.with_context(|| format!("cannot shrink {}", path.display()))?;
    }
    Ok(held > 0)
}

/// If the disk lacks inodes, puts a spare empty file at each of the paths that has no file.
fn provide_inodes(directory: &Path, paths: &[PathBuf], reserve: &Path) -> Result<()> {
    if !space(directory)?.lacks_inodes() {
        return Ok(());
    }
    let absent = paths.iter().filter(|path| !path.exists());
    let spares = names_in(reserve).into_iter().filter(|name| name.starts_with(INODE));
    for (path, spare) in absent.zip(spares) {
        // etcd may have created the file since.
        match renameat_with(CWD, reserve.join(spare), CWD, path, RenameFlags::NOREPLACE) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot create {}", path.display())),
        }
    }
    Ok(())
}

fn open(path: &Path, creates: bool) -> Result<File> {
    let opened = OpenOptions::new().write(true).create(creates).truncate(false).mode(0o600).open(path);
    opened.with_context(|| format!("cannot open {}", path.display()))
}

fn size_of_file(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etcds_files_get_blocks_and_keep_their_size_and_content() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        for name in ["member/wal/0-0.wal", "member/wal/1-9.wal", DATABASE] {
            fs::create_dir_all(path(name).parent().unwrap()).unwrap();
            fs::write(path(name), "data").unwrap();
        }
        preallocate(directory.path(), &path(DISK_RESERVE)).unwrap();
        let allocated = |name: &str| fs::metadata(path(name)).unwrap().blocks() * 512;
        assert!(allocated("member/wal/0-0.wal") < STEP);
        assert!(allocated("member/wal/1-9.wal") >= OPEN_SEGMENT_BYTES);
        assert!(allocated("member/wal/1.tmp") >= SEGMENT_BYTES);
        assert!(allocated(DATABASE) >= disk_reserve::database_bytes(4));
        assert_eq!(fs::read(path("member/wal/1-9.wal")).unwrap(), b"data");
        assert_eq!(fs::read(path(DATABASE)).unwrap(), b"data");
    }
}
