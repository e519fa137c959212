//! The cgroup hierarchies, and the part of them that a kubelet makes for pods.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use evenkeel_plan::preflight::{Cgroups, Mount};
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::procfs;

const ROOT: &str = "/sys/fs/cgroup";
/// The top cgroup of all pods under the systemd driver.
pub const POD_SLICE: &str = "kubepods.slice";

pub fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn hierarchies(mounts: &[Mount]) -> impl Iterator<Item = &Mount> {
    mounts.iter().filter(|mount| mount.file_system.starts_with("cgroup") && mount.point.starts_with(ROOT))
}

pub fn survey(mounts: &[Mount]) -> Cgroups {
    let v2 = is_v2();
    let controllers = if v2 {
        procfs::text(Path::new(ROOT).join("cgroup.controllers")).split_whitespace().map(String::from).collect()
    } else {
        let v1 = hierarchies(mounts).filter(|mount| mount.file_system == "cgroup");
        v1.flat_map(|mount| mount.options.split(',')).map(String::from).collect()
    };
    let is_writable =
        |mount: &Mount| statvfs(&mount.point).is_ok_and(|fs| !fs.f_flag.contains(StatVfsMountFlags::RDONLY));
    Cgroups {
        v2,
        controllers,
        writable: hierarchies(mounts).any(is_writable),
        has_pods: pod_groups(mounts).iter().any(|group| !members(group).is_empty()),
    }
}

/// The pods' cgroups in every hierarchy, parents before their children.
pub fn pod_groups(mounts: &[Mount]) -> Vec<PathBuf> {
    let tops = hierarchies(mounts).flat_map(|mount| ["kubepods", POD_SLICE].map(|name| mount.point.join(name)));
    let mut groups: Vec<_> = tops.filter(|top| top.is_dir()).collect();
    let mut next = 0;
    while let Some(group) = groups.get(next) {
        let entries = fs::read_dir(group).into_iter().flatten().flatten();
        groups.extend(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()));
        next += 1;
    }
    groups
}

pub fn members(group: &Path) -> BTreeSet<u32> {
    // A process outside our PID namespace is listed as 0.
    procfs::text(group.join("cgroup.procs"))
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|pid| *pid != 0)
        .collect()
}
