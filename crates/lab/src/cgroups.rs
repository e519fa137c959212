//! Each host's cgroups: one in every hierarchy of the machine, below the keeper's, so the caller's limits still hold.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::{
    claim::Process,
    directory::{make_dir, write},
    mounts::{self, Mount, mount},
    wait,
};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// The kubelet does not start without these.
const NEEDED: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hierarchy {
    /// As in `/proc/self/cgroup`: `cpu,cpuacct`, `name=systemd`, or empty for cgroup v2.
    pub controllers: String,
    /// A host's cgroup is this path with `-nN` added.
    pub stem: PathBuf,
}

/// The machine has cgroup v2 and nothing else.
pub fn machine_is_v2() -> bool {
    Path::new(MOUNT_POINT).join("cgroup.controllers").exists()
}

fn is_v2(hierarchies: &[Hierarchy]) -> bool {
    hierarchies.iter().all(|hierarchy| hierarchy.controllers.is_empty())
}

/// The directory of each cgroup that a `/proc/PID/cgroup` lists, with its controllers.
fn locate(listing: &str, mounts: &[Mount]) -> Vec<(String, PathBuf)> {
    let directory = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let serves = |mount: &&Mount| match controllers {
            "" => mount.kind == "cgroup2",
            _ => mount.kind == "cgroup" && controllers.split(',').all(|one| mount.options.iter().any(|o| o == one)),
        };
        let mut candidates = mounts.iter().filter(|mount| mount.point.starts_with(MOUNT_POINT)).filter(serves);
        let found =
            candidates.find_map(|mount| Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?)));
        Some((controllers.into(), found?.components().collect()))
    };
    listing.lines().filter_map(directory).collect()
}

fn of_process(listing: &Path) -> Result<Vec<(String, PathBuf)>> {
    let text = fs::read_to_string(listing).with_context(|| format!("cannot read {}", listing.display()))?;
    Ok(locate(&text, &mounts::table()?))
}

/// Chooses where the hosts' cgroups go. `has_own_scope`: systemd has delegated the caller's cgroup to it alone.
pub fn choose(label: &str, has_own_scope: bool) -> Result<Vec<Hierarchy>> {
    let mut own = of_process("/proc/self/cgroup".as_ref())?;
    if machine_is_v2() {
        own.retain(|(controllers, _)| controllers.is_empty());
        for (_, directory) in &mut own {
            if has_own_scope {
                move_to_leaf(directory, "keeper")?;
            }
            *directory = nearest_with_controllers(directory)?;
        }
    }
    if own.is_empty() {
        bail!("no cgroups are mounted at {MOUNT_POINT}");
    }
    Ok(own.into_iter().map(|(controllers, directory)| Hierarchy { controllers, stem: directory.join(label) }).collect())
}

/// Under v2 a cgroup holds processes or hands controllers to its children, never both.
fn move_to_leaf(group: &Path, leaf: &str) -> Result<()> {
    make_dir(&group.join(leaf))?;
    write(&group.join(leaf).join("cgroup.procs"), "0")?;
    for controller in fs::read_to_string(group.join("cgroup.controllers"))?.split_whitespace() {
        write(&group.join("cgroup.subtree_control"), format!("+{controller}"))?;
    }
    Ok(())
}

fn nearest_with_controllers(own: &Path) -> Result<PathBuf> {
    let hands_down = |group: &&Path| {
        let enabled = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
        NEEDED.iter().all(|needed| enabled.split_whitespace().any(|found| found == *needed))
    };
    own.ancestors().find(hands_down).map(Path::to_path_buf).with_context(|| {
        format!(
            "no cgroup at or above {} hands down the controllers {}; enable them in its cgroup.subtree_control",
            own.display(),
            NEEDED.join(", ")
        )
    })
}

fn of_host(hierarchies: &[Hierarchy], number: u8) -> impl Iterator<Item = PathBuf> {
    hierarchies.iter().map(move |hierarchy| {
        let mut path = hierarchy.stem.clone().into_os_string();
        path.push(format!("-n{number}"));
        path.into()
    })
}

/// Makes the host's cgroups, and moves the caller there.
pub fn make_and_join(hierarchies: &[Hierarchy], number: u8) -> Result<()> {
    for (hierarchy, group) in hierarchies.iter().zip(of_host(hierarchies, number)) {
        make_dir(&group)?;
        // A new v1 cpuset has no processors, and so takes no process.
        if hierarchy.controllers.split(',').any(|controller| controller == "cpuset") {
            for setting in ["cpuset.cpus", "cpuset.mems"] {
                write(&group.join(setting), fs::read(group.with_file_name(setting))?)?;
            }
        }
        write(&group.join("cgroup.procs"), "0")?;
    }
    Ok(())
}

/// Mounts the hierarchies as the machine has them. The caller is in the host's cgroup namespace and root.
pub fn mount_in_host(hierarchies: &[Hierarchy]) -> Result<()> {
    let top = Path::new(MOUNT_POINT);
    if is_v2(hierarchies) {
        mount("cgroup2", top, "")?;
        return move_to_leaf(top, "init.scope");
    }
    mount("tmpfs", top, "mode=755")?;
    for Hierarchy { controllers, .. } in hierarchies {
        match controllers.strip_prefix("name=") {
            Some(name) => mount("cgroup", &top.join(name), &format!("none,{controllers}"))?,
            None if controllers.is_empty() => mount("cgroup2", &top.join("unified"), "")?,
            None => mount("cgroup", &top.join(controllers), controllers)?,
        }
        for alias in controllers.split(',').filter(|alias| alias != controllers) {
            symlink(controllers, top.join(alias))?;
        }
    }
    Ok(())
}

/// The `cgroup.procs` files through which another process joins this one.
pub fn procs_files(process: &Process) -> Result<Vec<File>> {
    let open = |(_, group): (String, PathBuf)| {
        let file = OpenOptions::new().write(true).open(group.join("cgroup.procs"));
        file.with_context(|| format!("cannot join the cgroup {}", group.display()))
    };
    of_process(&process.proc("cgroup"))?.into_iter().map(open).collect()
}

/// Removes the cgroups of a host whose process 1 has been killed, as soon as they are empty.
pub fn remove(hierarchies: &[Hierarchy], number: u8) -> Result<()> {
    wait::until(&format!("the processes of n{number} to end"), || {
        let mut gone = true;
        for group in of_host(hierarchies, number) {
            match remove_group(&group) {
                Ok(()) => {}
                Err(error) if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::DirectoryNotEmpty) => {
                    gone = false;
                }
                // The host's power supply and whoever cut it both clean up.
                Err(_) if !group.exists() => {}
                Err(error) => return Err(error).with_context(|| format!("cannot remove {}", group.display())),
            }
        }
        Ok(gone)
    })
}

fn remove_group(group: &Path) -> io::Result<()> {
    // Under v1 a frozen process does not even die.
    let thaw = OpenOptions::new().write(true).open(group.join("freezer.state"));
    let _ = thaw.and_then(|mut state| io::Write::write_all(&mut state, b"THAWED"));
    for entry in fs::read_dir(group)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        // A child that stays makes its parent busy, which is what the caller sees.
        let _ = remove_group(&entry.path());
    }
    fs::remove_dir(group)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn located(listing: &str, mountinfo: &str) -> Vec<String> {
        let found = locate(listing, &mounts::parse(mountinfo.as_bytes()));
        found.iter().map(|(controllers, directory)| format!("{controllers} {}", directory.display())).collect()
    }

    #[test]
    fn a_hybrid_machine_has_joined_named_and_unified_hierarchies() {
        let mountinfo = "1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
            2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n\
            4 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        assert_eq!(
            located("4:rdma:/\n3:cpu,cpuacct:/\n1:name=systemd:/a:b\n0::/user.slice\n", mountinfo),
            [
                "cpu,cpuacct /sys/fs/cgroup/cpu,cpuacct",
                "name=systemd /sys/fs/cgroup/systemd/a:b",
                " /sys/fs/cgroup/unified/user.slice"
            ]
        );
    }

    #[test]
    fn a_container_sees_only_its_part_of_a_hierarchy() {
        let mountinfo = "1 0 0:1 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
        assert_eq!(located("2:memory:/docker/abc/job", mountinfo), ["memory /sys/fs/cgroup/memory/job"]);
    }

    #[test]
    fn under_v2_hosts_go_below_the_nearest_cgroup_that_hands_down_what_the_kubelet_needs() {
        let top = tempfile::tempdir().unwrap();
        let own = top.path().join("slice/scope");
        fs::create_dir_all(&own).unwrap();
        fs::write(top.path().join("slice/cgroup.subtree_control"), "cpuset memory pids\n").unwrap();
        assert!(nearest_with_controllers(&own).is_err());
        fs::write(top.path().join("cgroup.subtree_control"), "cpuset cpu io memory pids\n").unwrap();
        assert_eq!(nearest_with_controllers(&own).unwrap(), top.path());
    }
}
