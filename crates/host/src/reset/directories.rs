//! Unmounts what was mounted for pods, and deletes our files.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use evenkeel_api::{
    addons::CONTENT_DIRECTORY,
    assets::STORE_MARKER,
    layout::{CNI_BIN, CNI_CONFIG, CNI_CONFIG_DIR, CONTAINERD_STATE, DEFAULT_STATE, IMAGES, KUBELET_ROOT, LOGS, RUN},
};
use evenkeel_plan::{
    host::directories::{CNI_RESULTS, ETCD_ENTRIES, POD_LOGS, SHIM_SOCKETS, is_log},
    node::{
        claims::is_kubelets_entry,
        reset::{
            is_audit_log, is_containerd_entry, is_pod_log_directory,
            mounts::{Kind, Roots, is_bound_to_itself, to_detach},
            shim_socket_name,
        },
    },
};
use rustix::{
    io::Errno,
    mount::{UnmountFlags, unmount},
};

use super::Reset;
use crate::{cni, facts::names_in, files, managed_files::ManagedFiles, mounts, procfs, tree};

/// Detaching one mount can uncover another at the same place.
const UNMOUNT_ROUNDS: usize = 10;
const NRI_DIRECTORY: &str = "/run/nri";
const NRI_SOCKET: &str = "nri.sock";

impl Reset<'_> {
    pub(super) fn remove_managed_files(&mut self) -> Result<()> {
        for layout in &self.node.layouts {
            match ManagedFiles::load(layout.managed_files_file()) {
                Ok(mut managed_files) => {
                    for path in managed_files.paths() {
                        managed_files.remove(&path)?;
                    }
                }
                Err(_) => self.report_kept("any host files and tools: the list of them cannot be read".into()),
            }
        }
        Ok(())
    }

    pub(super) fn unmount(&mut self) -> Result<()> {
        let kubelet = self.shared_claims.map(|_| mounts::resolve(Path::new(KUBELET_ROOT)));
        let pods = Path::new(KUBELET_ROOT).join("pods");
        let roots = Roots {
            kubelet,
            // The kubelet makes `plugins` in a pod's directory before it mounts anything there.
            pods: names_in(&pods).into_iter().filter(|pod| pods.join(pod).join("plugins").is_dir()).collect(),
            containerd_state: mounts::resolve(Path::new(CONTAINERD_STATE)),
            containerd_roots: self
                .node
                .layouts
                .iter()
                .map(|layout| mounts::resolve(&layout.containerd_root()))
                .collect(),
        };
        for _ in 0..UNMOUNT_ROUNDS {
            let table = mounts::list()?;
            let mut to_remove = to_detach(&table, &roots);
            to_remove.sort_by_key(|(mount, _)| &mount.point);
            to_remove.dedup_by_key(|(mount, _)| &mount.point);
            if to_remove.is_empty() {
                return Ok(());
            }
            for (mount, kind) in to_remove {
                let point = &mount.point;
                let has_children = table.iter().any(|other| other.point != *point && other.point.starts_with(point));
                match mounts::detach(point, has_children) {
                    Err(error) => self.failures.push(error),
                    Ok(()) if kind == Kind::Volume => {
                        self.report_kept(format!("the data of the volume that was mounted at {}", point.display()));
                    }
                    Ok(()) => {}
                }
            }
            if !self.failures.is_empty() {
                return Ok(());
            }
        }
        bail!("something keeps mounting volumes under {KUBELET_ROOT} or {CONTAINERD_STATE}")
    }

    pub(super) fn delete_files(&mut self) {
        let node = self.node;
        self.delete_shared_files();
        // These may be disks of their own, which clearing the state directory would not enter.
        for directory in node.etcd_directories() {
            self.clear(directory, |name| ETCD_ENTRIES.contains(&name));
        }
        for layout in &node.layouts {
            self.clear(layout.containerd_root(), is_containerd_entry);
        }
        for layout in &node.layouts {
            let keep = |path: PathBuf| {
                path == layout.claims_file() || node.layouts.iter().any(|any| any.etcd.starts_with(&path))
            };
            // It can hold Secrets, so it goes even if the binaries stay.
            if layout.store().join(STORE_MARKER).exists() {
                self.clear(layout.store(), |name| name == CONTENT_DIRECTORY);
            }
            self.clear(&layout.state, |name| node.should_remove(layout, name) && !keep(layout.state.join(name)));
        }
        self.clear(audit_directory(), is_audit_log);
        self.clear(LOGS, |name| is_log(name, &node.etcd_members()));
        self.clear(RUN, |_| true);
    }

    fn delete_shared_files(&mut self) {
        let tasks = Path::new(CONTAINERD_STATE).join("io.containerd.runtime.v2.task");
        let mut sockets = BTreeSet::new();
        for namespace in names_in(&tasks) {
            sockets.extend(names_in(&tasks.join(&namespace)).iter().map(|id| shim_socket_name(&namespace, id)));
        }
        self.clear(SHIM_SOCKETS, |name| sockets.contains(name));
        self.clear(CNI_CONFIG_DIR, |name| Path::new(CNI_CONFIG).ends_with(name) || is_half_written(name));

        let Some(claims) = self.shared_claims else { return };
        // Every containerd 2 on the host listens here, so the socket stays while another one does.
        let nri_socket = format!("{NRI_DIRECTORY}/{NRI_SOCKET}");
        let is_in_use = procfs::text("/proc/net/unix").lines().any(|line| line.ends_with(&nri_socket));
        if claims.new_directories.contains(Path::new(NRI_DIRECTORY)) && !is_in_use {
            self.clear(NRI_DIRECTORY, |name| name == NRI_SOCKET);
        }
        self.clear(CNI_BIN, |name| {
            let path = Path::new(CNI_BIN).join(name);
            let is_ours =
                |digests: &BTreeSet<_>| fs::read(&path).is_ok_and(|bytes| digests.contains(&cni::digest(&bytes)));
            is_half_written(name) || !path.is_symlink() && claims.cni_plugins.get(name).is_some_and(is_ours)
        });
        let is_new = |directory: &str, name: &str| {
            claims.earlier_entries.get(Path::new(directory)).is_some_and(|earlier| !earlier.contains(name))
        };
        let [pod_logs, log_links] = POD_LOGS;
        self.clear(pod_logs, |name| is_new(pod_logs, name) && is_pod_log_directory(name));
        self.clear(log_links, |name| {
            let target = fs::read_link(Path::new(log_links).join(name));
            is_new(log_links, name) && target.is_ok_and(|target| target.starts_with(pod_logs))
        });
        self.clear(CNI_RESULTS, |name| {
            is_new(CNI_RESULTS, name) && procfs::text(Path::new(CNI_RESULTS).join(name)).contains("K8S_POD_NAME")
        });
        self.clear(KUBELET_ROOT, |name| is_kubelets_entry(name) || is_half_written(name));
    }

    fn clear(&mut self, directory: impl AsRef<Path>, to_remove: impl Fn(&str) -> bool) {
        match tree::clear(directory.as_ref(), to_remove) {
            Ok(mounts) => {
                for mount in mounts {
                    self.report_kept(format!("the mount at {}", mount.display()));
                }
            }
            Err(error) => self.failures.push(error),
        }
    }

    /// Undoes the kubelet's bind mount of its directory on itself, unless a mount that we kept is still inside.
    pub(super) fn release_kubelet_directory(&self) -> Result<()> {
        let directory = Path::new(KUBELET_ROOT);
        let made_by_us = self.shared_claims.is_some_and(|claims| claims.new_directories.contains(directory));
        if made_by_us && is_bound_to_itself(&mounts::resolve(directory), &mounts::list()?) {
            match unmount(directory, UnmountFlags::NOFOLLOW) {
                Err(Errno::BUSY) => {}
                done => done.with_context(|| format!("cannot unmount {KUBELET_ROOT}"))?,
            }
        }
        Ok(())
    }

    /// Removes the directories that we made, if they are empty.
    pub(super) fn remove_empty_directories(&self) {
        let mut directories: BTreeSet<_> = [DEFAULT_STATE, IMAGES, LOGS, RUN].map(PathBuf::from).into();
        directories.insert(audit_directory());
        directories.extend(self.node.backup_directories());
        // A moved main directory may have been there before us. The claims say whether it was.
        let is_moved = |directory: &PathBuf| {
            !directory.starts_with(DEFAULT_STATE) && self.node.layouts.iter().any(|layout| layout.etcd == *directory)
        };
        directories.extend(self.node.etcd_directories().into_iter().filter(|directory| !is_moved(directory)));
        directories.extend(self.node.claims.iter().flat_map(|claims| claims.new_directories.clone()));
        for directory in directories.iter().rev() {
            // It fails on whatever holds something, is mounted or is a link, and all of those must stay.
            let _ = fs::remove_dir(directory);
        }
    }
}

fn audit_directory() -> PathBuf {
    Path::new(LOGS).join("audit")
}

fn is_half_written(name: &str) -> bool {
    files::temporary_beside(Path::new("x")).extension() == Path::new(name).extension()
}
