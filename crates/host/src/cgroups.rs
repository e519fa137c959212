//! The cgroup hierarchies, the part of them that a kubelet makes for pods, and etcd's cgroup.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_plan::host::facts::{Cgroups, Mount};
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::{mounts, procfs};

const ROOT: &str = "/sys/fs/cgroup";
/// The top cgroup of all pods under the systemd driver.
pub const POD_SLICE: &str = "kubepods.slice";
/// A top-level cgroup, next to the pods': a weight counts only among siblings, and a nice value only within one cgroup.
const ETCD_GROUP: &str = "evenkeel-etcd";
/// The highest that each file takes. The version of cgroups and the kernel decide which of the files exist.
const ETCD_WEIGHTS: [(&str, &str); 6] = [
    ("cpu.weight", "10000"),
    ("io.weight", "10000"),
    ("io.bfq.weight", "1000"),
    ("cpu.shares", "262144"),
    ("blkio.weight", "1000"),
    ("blkio.bfq.weight", "1000"),
];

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

/// The bytes that all pods hold, and that the kernel cannot reclaim.
pub fn memory_of_pods() -> u64 {
    let (hierarchy, fields) = if is_v2() { ("", ["anon", "shmem"]) } else { ("memory", ["total_rss", "total_shmem"]) };
    let mut bytes = 0;
    for group in [POD_SLICE, "kubepods"] {
        let counts = procfs::text(Path::new(ROOT).join(hierarchy).join(group).join("memory.stat"));
        for (_, count) in
            counts.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| fields.contains(name))
        {
            bytes += count.parse().unwrap_or(0);
        }
    }
    bytes
}

/// etcd's cgroup in each hierarchy that shares out CPU or I/O.
fn etcd_groups(mounts: &[Mount]) -> Vec<PathBuf> {
    if is_v2() {
        return vec![Path::new(ROOT).join(ETCD_GROUP)];
    }
    let has_weights = |mount: &&Mount| mount.options.split(',').any(|option| option == "cpu" || option == "blkio");
    hierarchies(mounts).filter(has_weights).map(|mount| mount.point.join(ETCD_GROUP)).collect()
}

/// Moves the process into etcd's cgroup, and writes nothing that is already right. A refusal in one hierarchy does
/// not keep it out of the other.
pub fn join_etcd_group(pid: u32) -> Result<()> {
    let mut results = Vec::new();
    for group in etcd_groups(&mounts::list()?) {
        results
            .push(join_with_weights(&group, pid).with_context(|| format!("cannot use the cgroup {}", group.display())));
    }
    results.into_iter().collect()
}

fn join_with_weights(group: &Path, pid: u32) -> Result<()> {
    if !group.is_dir() {
        fs::create_dir(group)?;
    }
    if !members(group).contains(&pid) {
        fs::write(group.join("cgroup.procs"), pid.to_string())?;
    }
    for (name, weight) in ETCD_WEIGHTS {
        let path = group.join(name);
        if path.exists() && !procfs::text(&path).split_whitespace().any(|word| word == weight) {
            fs::write(path, weight).with_context(|| format!("cannot set {name}"))?;
        }
    }
    Ok(())
}

/// Call once etcd has ended.
pub fn remove_etcd_groups() -> Result<()> {
    for group in etcd_groups(&mounts::list()?).into_iter().filter(|group| group.is_dir()) {
        fs::remove_dir(&group).with_context(|| format!("cannot remove the cgroup {}", group.display()))?;
    }
    Ok(())
}
