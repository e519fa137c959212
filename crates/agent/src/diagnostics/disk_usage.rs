//! Finds the largest users of a disk, and asks the API whose they are.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::{
    inspection::{DiskTest, DiskUser},
    layout::Layout,
    membership::Role,
};
use evenkeel_host::{mounts, procfs};
use evenkeel_plan::{
    diagnostics::disk_usage::{self, MOST_USERS},
    kubernetes::json_view::read_all,
};
use kube::api::ListParams;
use tokio::time::timeout;

use super::cluster_objects::connect;
use crate::clients::kube_api;

const SEARCH_FOR: Duration = Duration::from_secs(10);
const API_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the stack.
const DEEPEST: usize = 200;

/// The largest users of the disk that holds `directory`, and whether there was time to scan all of it.
pub fn largest_users(directory: &Path, used: u64, layout: &Layout) -> Result<(Vec<DiskUser>, bool)> {
    let mounts = mounts::list()?;
    let top = mounts::disk(directory, &mounts)?.mount_point;
    let mut search = Search {
        layout,
        mount_points: mounts.into_iter().map(|mount| mount.point).collect(),
        least_bytes: disk_usage::least_bytes(used),
        deadline: Instant::now() + SEARCH_FOR,
        users: Vec::new(),
    };
    search.measure(&top, 0, true);
    let is_complete = Instant::now() < search.deadline;
    search.add_open_files(fs::metadata(directory)?.dev());
    search.users.sort_by_key(|user| Reverse(user.bytes));
    search.users.truncate(MOST_USERS);
    Ok((search.users, is_complete))
}

struct Search<'a> {
    layout: &'a Layout,
    mount_points: BTreeSet<PathBuf>,
    least_bytes: u64,
    deadline: Instant,
    users: Vec<DiskUser>,
}

impl Search<'_> {
    /// Gives the bytes at and below `path` that belong to no user yet.
    fn measure(&mut self, path: &Path, depth: usize, may_be_user: bool) -> u64 {
        let Ok(found) = fs::symlink_metadata(path) else { return 0 };
        let mut bytes = found.blocks() * 512;
        if found.is_dir() && depth < DEEPEST {
            let has_users_inside = may_be_user && !disk_usage::is_one_user(path, self.layout);
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            let mut children: Vec<_> = entries.map(|entry| entry.path()).collect();
            // Pods keep their data there, so it is scanned before the time can run out.
            children.sort_by_key(|child| !child.starts_with("/var"));
            for child in children {
                if !self.mount_points.contains(&child) && Instant::now() < self.deadline {
                    bytes += self.measure(&child, depth + 1, has_users_inside);
                }
            }
        }
        if !may_be_user || bytes < self.least_bytes || (depth == 0 && !self.users.is_empty()) {
            return bytes;
        }
        self.users.push(DiskUser { path: path.to_string_lossy().into(), bytes, owners: Vec::new() });
        0
    }

    /// Names the processes that have a large file open. A deleted one is in no directory, and still takes up space.
    fn add_open_files(&mut self, device: u64) {
        for pid in procfs::pids() {
            for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
                let Some((bytes, is_deleted)) = size_on(device, &descriptor.path()) else { continue };
                let Ok(target) = fs::read_link(descriptor.path()) else { continue };
                if bytes < self.least_bytes {
                    continue;
                }
                let path = target.to_string_lossy();
                if is_deleted && self.users.iter().all(|user| user.path != path) {
                    self.users.push(DiskUser { path: path.to_string(), bytes, owners: Vec::new() });
                }
                if let Some(user) = self.users.iter_mut().find(|user| user.path == path)
                    && let Some(process) = procfs::stat(pid)
                    && user.owners.is_empty()
                {
                    user.owners.push(format!("open in {}", process.holder));
                }
            }
        }
    }
}

/// The bytes of an open file on that device, and whether it is deleted.
fn size_on(device: u64, descriptor: &Path) -> Option<(u64, bool)> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
    // A file on a network share that does not answer must not hold this up.
    let found = statx(CWD, descriptor, AtFlags::STATX_DONT_SYNC, StatxFlags::BLOCKS | StatxFlags::NLINK).ok()?;
    let is_on_device = makedev(found.stx_dev_major, found.stx_dev_minor) == device;
    is_on_device.then_some((found.stx_blocks * 512, found.stx_nlink == 0))
}

/// Adds the claims and the pods of the node `name`, as far as a node of this role may read them.
pub async fn name_owners(layout: &Layout, role: Role, name: &str, disks: &mut [DiskTest]) {
    let mut users: Vec<_> = disks.iter_mut().flat_map(|disk| &mut disk.users).collect();
    if users.is_empty() {
        return;
    }
    let ask = async {
        let client = connect(layout, role).await?;
        let pods = kube_api::pods_on(&client, name).await?;
        // A worker may not list them.
        let volumes = kube_api::api(&client, "v1", "PersistentVolume", None);
        let volumes = kube_api::list(&volumes, &ListParams::default()).await.unwrap_or_default();
        anyhow::Ok((read_all(&pods), read_all(&volumes)))
    };
    // The paths are useful by themselves, and an API that is down is a finding of its own.
    let Ok(Ok((pods, volumes))) = timeout(API_TIMEOUT, ask).await else { return };
    for user in &mut users {
        user.owners.splice(..0, disk_usage::owners(Path::new(&user.path), &pods, &volumes));
    }
}
