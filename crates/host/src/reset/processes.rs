//! Ends our processes, and nobody else's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    os::fd::OwnedFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_api::layout::{AGENT_RECORD, KUBELET_ROOT, Layout, process_record};
use evenkeel_config::Component;
use evenkeel_plan::node::reset::{OtherInstallation, Role, descendants, role};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::Reset;
use crate::{
    binaries, cgroups, facts, mounts, process,
    procfs::{self, Stat},
};

/// Pods may be writing to volumes that outlast them. Components get no grace period, as their data is about to be
/// deleted.
const POD_GRACE: Duration = Duration::from_secs(5);
/// Only a process that is stuck in the kernel outlasts it.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// Every kubelet listens here, wherever its own directory is.
const KUBELET_SOCKET: &str = " /var/lib/kubelet/device-plugins/kubelet.sock";

pub fn any_running(layouts: &[Layout]) -> bool {
    !Snapshot::take(layouts).roles.is_empty()
}

pub fn our_kubelet_runs() -> bool {
    process::recorded(&process_record(Component::Kubelet)).is_ok_and(|found| found.is_some())
}

/// Call once our components have stopped.
pub fn tenancy(layouts: &[Layout], ours_was_running: bool) -> Result<OtherInstallation> {
    let seen = Snapshot::take(layouts);
    let native = || seen.all.values().map(|stat| &stat.holder).filter(|process| procfs::is_native(process.pid));
    let foreign =
        native().filter(|process| process.name == "containerd-shim" && !seen.roles.contains_key(&process.pid));
    let theirs = descendants(&foreign.map(|shim| shim.pid).collect(), &seen.parents());
    let groups = cgroups::pod_groups(&mounts::list()?);
    Ok(OtherInstallation {
        ours_was_running,
        kubelet: facts::foreign_kubelets(layouts).into_iter().next(),
        kubelet_listens: procfs::text("/proc/net/unix").lines().any(|socket| socket.ends_with(KUBELET_SOCKET)),
        foreign_pods: groups.iter().any(|group| !cgroups::members(group).is_disjoint(&theirs)),
        kubelet_directory: facts::names_in(Path::new(KUBELET_ROOT)),
    })
}

/// Stops whatever could start a pod: the agent first, then the components, with or without their records.
pub fn stop_components(layouts: &[Layout], etcd_members: &BTreeSet<Component>) -> Result<()> {
    let stop = |record: &Path| match process::recorded(record) {
        Ok(Some(process)) => process.stop(Duration::ZERO),
        _ => Ok(()),
    };
    stop(Path::new(AGENT_RECORD))?;
    kill_all(layouts, |seen| seen.in_role(Role::Agent))?;
    let components = etcd_members | &Component::ALL.into();
    for component in components.into_iter().rev() {
        stop(&process_record(component))?;
    }
    kill_all(layouts, |seen| seen.in_role(Role::Binary))
}

/// Ends what runs below our shims and, if those are ours too, in the pods' cgroups. Then it ends the shims.
pub fn stop_pods(layouts: &[Layout], with_cgroups: bool) -> Result<()> {
    stop_containers(layouts, with_cgroups)?;
    kill_all(layouts, |seen| seen.roles.keys().copied().collect())
}

/// Ends the pods and the shims of a node whose components go on.
pub fn end_pods(layouts: &[Layout]) -> Result<()> {
    stop_containers(layouts, true)?;
    kill_all(layouts, |seen| seen.in_role(Role::Shim))
}

fn stop_containers(layouts: &[Layout], with_cgroups: bool) -> Result<()> {
    let groups = if with_cgroups { cgroups::pod_groups(&mounts::list()?) } else { Vec::new() };
    for group in &groups {
        // On cgroup v1 a frozen process does not die. The file is absent in other hierarchies.
        let _ = fs::write(group.join("freezer.state"), "THAWED");
    }
    let seen = Snapshot::take(layouts);
    let shims = seen.in_role(Role::Shim);
    let containers = seen.all.values().filter(|stat| shims.contains(&stat.parent));
    signal_and_wait(containers, Signal::TERM, Instant::now() + POD_GRACE);
    kill_all(layouts, |seen| {
        let mut pods = descendants(&seen.in_role(Role::Shim), &seen.parents());
        pods.extend(groups.iter().flat_map(|group| cgroups::members(group)));
        pods
    })
}

/// Repeats until none is left, because a process may have forked since the last snapshot.
fn kill_all(layouts: &[Layout], choose: impl Fn(&Snapshot) -> BTreeSet<u32>) -> Result<()> {
    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        let seen = Snapshot::take(layouts);
        let targets: Vec<_> = choose(&seen).iter().filter_map(|pid| seen.all.get(pid)).collect();
        match targets.first() {
            None => return Ok(()),
            Some(stuck) if Instant::now() > deadline => {
                bail!("{} does not end although it was killed; `dmesg` may show a stuck disk", stuck.holder)
            }
            Some(_) => signal_and_wait(targets.iter().copied(), Signal::KILL, deadline),
        }
    }
}

fn signal_and_wait<'a>(processes: impl Iterator<Item = &'a Stat> + Clone, signal: Signal, deadline: Instant) {
    // One handle at a time, because there may be more processes than we can have open files.
    for pidfd in processes.clone().filter_map(pidfd_of) {
        let _ = pidfd_send_signal(&pidfd, signal);
    }
    for pidfd in processes.filter_map(pidfd_of) {
        procfs::exits_within(&pidfd, deadline.saturating_duration_since(Instant::now()));
    }
}

/// A handle on the very process that was seen, and not on a later one with its number.
fn pidfd_of(seen: &Stat) -> Option<OwnedFd> {
    let pidfd = pidfd_open(Pid::from_raw(seen.holder.pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
    (procfs::stat(seen.holder.pid)?.started == seen.started).then_some(pidfd)
}

/// Every process but this one and process 1.
struct Snapshot {
    all: BTreeMap<u32, Stat>,
    roles: BTreeMap<u32, Role>,
}

impl Snapshot {
    fn take(layouts: &[Layout]) -> Self {
        let layouts = facts::resolved(layouts);
        let others = procfs::pids().filter(|pid| *pid != 1 && *pid != std::process::id());
        let all: BTreeMap<_, _> = others.filter_map(|pid| Some((pid, procfs::stat(pid)?))).collect();
        let mut roles = BTreeMap::new();
        for &pid in all.keys() {
            if let Some(running) = procfs::running(pid)
                && procfs::is_native(pid)
                && let Some(role) = role(&running, &layouts)
            {
                roles.insert(pid, role);
            }
        }
        Self { all, roles }
    }

    fn parents(&self) -> BTreeMap<u32, u32> {
        self.all.iter().map(|(pid, stat)| (*pid, stat.parent)).collect()
    }

    fn in_role(&self, wanted: Role) -> BTreeSet<u32> {
        self.roles.iter().filter(|(_, role)| **role == wanted).map(|(pid, _)| *pid).collect()
    }
}

impl Reset<'_> {
    pub(super) fn remove_pod_cgroups(&mut self) -> Result<()> {
        if self.shared_claims.is_none() {
            return Ok(());
        }
        let mounts = mounts::list()?;
        if facts::systemd_is_init() && !cgroups::pod_groups(&mounts).is_empty() {
            binaries::run("systemctl", &["stop", cgroups::POD_SLICE])?;
        }
        let deadline = Instant::now() + KILL_TIMEOUT;
        for group in cgroups::pod_groups(&mounts).iter().rev() {
            loop {
                match fs::remove_dir(group) {
                    // The kernel lets go of a cgroup a moment after its last process has ended.
                    Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                        thread::sleep(Duration::from_millis(10));
                    }
                    Err(error) if error.kind() == ErrorKind::NotFound => break,
                    removed => {
                        break removed.with_context(|| format!("cannot remove the cgroup {}", group.display()))?;
                    }
                }
            }
        }
        Ok(())
    }
}
