//! Finds the pods' links and host ports in the CNI results that containerd caches for its pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::SystemTime,
};

use evenkeel_plan::{
    host::directories::CNI_RESULTS,
    network::{
        bridge::PodLink,
        host_ports::{Attachment, HostPort},
    },
};

use crate::{containerd::cni_files, facts::names_in, procfs};

/// A file's size, and when it was last written.
pub(crate) type Stamp = Option<(u64, SystemTime)>;

#[derive(Debug, Default)]
pub struct Attachments {
    /// The result files that existed when `live` was read. A complete file never changes.
    seen: BTreeSet<String>,
    /// Those that were being written, or that a power cut has emptied for good.
    unreadable: BTreeMap<String, Stamp>,
    /// Each stays while its pod holds its address, even if its file is damaged or removed meanwhile.
    known: BTreeMap<String, Attachment>,
    /// Those that did not name their result's pod. A lost lease is written again.
    awaited_leases: BTreeMap<PathBuf, Stamp>,
    live: Live,
}

/// What belongs to pods that hold an address of ours.
#[derive(Debug, Default, PartialEq)]
pub struct Live {
    pub ports: Vec<HostPort>,
    pub links: Vec<PodLink>,
}

impl Attachments {
    /// Whether a pod has come or gone since [`Self::current`], or a file that was incomplete then has changed.
    pub fn is_stale(&self) -> bool {
        self.is_stale_in(Path::new(CNI_RESULTS))
    }

    pub fn current(&mut self) -> &Live {
        self.current_in(Path::new(CNI_RESULTS), &cni_files::leases())
    }

    fn is_stale_in(&self, directory: &Path) -> bool {
        cached_results(directory) != self.seen
            || self.unreadable.iter().any(|(name, then)| stamp(&directory.join(name)) != *then)
            || self.awaited_leases.iter().any(|(lease, then)| stamp(lease) != *then)
    }

    fn current_in(&mut self, directory: &Path, leases: &Path) -> &Live {
        // A read can also fail for a transient reason, which leaves the stamp unchanged.
        if !self.unreadable.is_empty() || self.is_stale_in(directory) {
            let known = std::mem::take(&mut self.known);
            *self = Self { seen: cached_results(directory), known, ..Self::default() };
            for name in &self.seen {
                let path = directory.join(name);
                // Taken first, so that a write during the read shows.
                let before = stamp(&path);
                match serde_json::from_str::<Attachment>(&procfs::text(&path)) {
                    Ok(attachment) => drop(self.known.insert(name.clone(), attachment)),
                    Err(_) => drop(self.unreadable.insert(name.clone(), before)),
                }
            }
            // Results survive a reboot, after which the address may be another pod's. IPAM leases do not.
            self.known.retain(|_, attachment| {
                let Some(address) = attachment.address() else { return false };
                let lease = leases.join(address.to_string());
                let before = stamp(&lease);
                let is_live = procfs::text(&lease).lines().next() == Some(&attachment.container_id);
                if !is_live {
                    self.awaited_leases.insert(lease, before);
                }
                is_live
            });
            for attachment in self.known.values() {
                self.live.ports.extend(attachment.host_ports());
                self.live.links.extend(attachment.link());
            }
            self.live.ports.sort();
            self.live.ports.dedup();
        }
        &self.live
    }
}

pub(crate) fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

fn cached_results(directory: &Path) -> BTreeSet<String> {
    let mut names = names_in(directory);
    // Not by the network's name: when Multus calls our plugins, the result is under its own.
    names.retain(|name| name.ends_with("-eth0"));
    names
}

#[cfg(test)]
mod tests {
    use evenkeel_plan::network::host_ports::CNI_NETWORK;

    use super::*;

    #[test]
    fn a_pod_is_known_while_it_has_its_lease_even_if_its_result_is_lost() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name| directory.path().join(name);
        let result = r#"{"containerId": "a", "result": {
            "interfaces": [{"name": "cni0"}, {"name": "veth1"}], "ips": [{"address": "10.244.0.5/24"}]}}"#;
        std::fs::write(at("evenkeel-a-eth0"), result).unwrap();
        let mut attachments = Attachments::default();
        let mut links = || attachments.current_in(directory.path(), directory.path()).links.len();
        assert_eq!(links(), 0);
        std::fs::write(at("10.244.0.5"), "a\r\neth0").unwrap();
        assert_eq!(links(), 1);
        std::fs::remove_file(at("evenkeel-a-eth0")).unwrap();
        assert_eq!(links(), 1);
        std::fs::write(at("10.244.0.5"), "b\r\neth0").unwrap();
        std::fs::write(at("evenkeel-b-eth0"), "").unwrap();
        assert_eq!(links(), 0);
    }

    #[test]
    fn an_unreadable_result_is_stale_only_when_it_comes_changes_or_goes() {
        let directory = tempfile::tempdir().unwrap();
        let mut ports = Attachments::default();
        let result = directory.path().join(format!("{CNI_NETWORK}-pod-eth0"));
        for content in [Some(""), Some("{"), None] {
            content.map_or_else(|| std::fs::remove_file(&result), |text| std::fs::write(&result, text)).unwrap();
            assert!(ports.is_stale_in(directory.path()), "{content:?}");
            assert_eq!(*ports.current_in(directory.path(), directory.path()), Live::default());
            assert!(!ports.is_stale_in(directory.path()), "{content:?}");
        }
    }
}
