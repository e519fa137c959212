//! What evenkeel owns on a host that other software uses too. It is recorded before the host is touched, so that a
//! reset knows what to remove.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use evenkeel_api::layout::{BRIDGE, CNI_BIN, CNI_CONFIG_DIR, KUBELET_ROOT, Layout};
use evenkeel_config::{Component, IpFamily, Sha256};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::preflight::Needs;
use crate::{
    host::{
        directories::{CNI_RESULTS, POD_LOGS, SHIM_SOCKETS},
        facts::Facts,
    },
    network::{
        BRIDGE_FILTERING, FORWARDING, IPV6_BRIDGE_FILTERING, IPV6_FORWARDING,
        overlay::{SUBNET_ENV_DIRECTORY, device_name},
    },
};

pub const VERSION: u32 = 1;

/// Directories that upstream binaries make in fixed places.
const FIXED_DIRECTORIES: [&str; 8] = [
    SHIM_SOCKETS,
    crate::host::containerd::NETWORK_NAMESPACES,
    "/run/containerd/fifo",
    "/run/nri",
    "/opt/containerd/bin",
    "/opt/containerd/lib",
    "/usr/libexec/kubernetes/kubelet-plugins/volume/exec",
    "/etc/systemd/system/multi-user.target.wants",
];

/// What kubeadm writes in the kubelet's directory, and we never do.
pub const KUBEADM_ENTRIES: [&str; 3] = ["config.yaml", "instance-config.yaml", "kubeadm-flags.env"];

/// The settings that we, the kubelet or kube-proxy change, each with the value that it gets.
pub const SYSCTLS: [(&str, &str); 12] = [
    (FORWARDING, "1"),
    (BRIDGE_FILTERING, "1"),
    (IPV6_FORWARDING, "1"),
    (IPV6_BRIDGE_FILTERING, "1"),
    ("net.netfilter.nf_conntrack_tcp_timeout_established", "86400"),
    ("net.netfilter.nf_conntrack_tcp_timeout_close_wait", "3600"),
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
];

/// Those of [`SYSCTLS`] that only a cluster with IPv6 changes.
const IPV6_SYSCTLS: [&str; 2] = [IPV6_FORWARDING, IPV6_BRIDGE_FILTERING];

/// The mere existence of this record claims the kubelet's directory, the pods' cgroups and kube-proxy's rules.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claims {
    pub version: u32,
    /// A reset has begun, so the state is no longer whole.
    pub resetting: bool,
    #[serde(rename = "stateFolders")]
    pub state_directories: BTreeSet<PathBuf>,
    #[serde(rename = "etcdFolders")]
    pub etcd_directories: BTreeSet<PathBuf>,
    /// The etcd members that have, or have had, a directory and a log here.
    pub etcd_members: BTreeSet<Component>,
    /// Directories that did not exist. A reset removes those that end up empty.
    #[serde(rename = "newFolders")]
    pub new_directories: BTreeSet<PathBuf>,
    /// What the directories that we share held before.
    pub earlier_entries: BTreeMap<PathBuf, BTreeSet<String>>,
    pub earlier_tables: BTreeSet<String>,
    pub earlier_sysctls: BTreeMap<String, String>,
    pub links: BTreeSet<String>,
    /// Any of them also claims `subnet.env`.
    pub overlay_devices: BTreeSet<String>,
    pub pod_ranges: BTreeSet<IpNet>,
    pub service_ranges: BTreeSet<IpNet>,
    /// Every digest that we have installed under each name. A file with another digest is someone else's.
    pub cni_plugins: BTreeMap<String, BTreeSet<Sha256>>,
}

impl Claims {
    pub fn has_range(&self, range: IpNet) -> bool {
        self.pod_ranges.contains(&range) || self.service_ranges.contains(&range)
    }

    pub fn has_family(&self, family: IpFamily) -> bool {
        self.pod_ranges.iter().any(|range| IpFamily::of_range(*range) == family)
    }

    /// IPv6's settings are noted with its first range, which may come years after the others. `sysctl` reads one.
    pub fn add_ranges(&mut self, pods: &[IpNet], services: &[IpNet], sysctl: impl Fn(&str) -> Option<String>) {
        if !self.has_family(IpFamily::V6) && IpFamily::V6.first_range(pods).is_some() {
            self.earlier_sysctls.extend(IPV6_SYSCTLS.into_iter().filter_map(|key| Some((key.into(), sysctl(key)?))));
        }
        self.pod_ranges.extend(pods.iter().map(IpNet::trunc));
        self.service_ranges.extend(services.iter().map(IpNet::trunc));
    }

    /// Keeps what the agent has added to the stored claims since these were read.
    pub fn keep_additions(&mut self, stored: Self) {
        for (name, digests) in stored.cni_plugins {
            self.cni_plugins.entry(name).or_default().extend(digests);
        }
        self.earlier_sysctls.extend(stored.earlier_sysctls);
        self.pod_ranges.extend(stored.pod_ranges);
        self.service_ranges.extend(stored.service_ranges);
    }
}

/// The claims for a host that has passed preflight. What the host was like is noted only the first time.
pub fn record(facts: &Facts, needs: &Needs) -> Claims {
    let mut claims = needs.claims.clone().unwrap_or_else(|| {
        let earlier = |directory: &str| (directory.into(), facts.names_in(directory).map(String::from).collect());
        let mut earlier_sysctls = facts.sysctls.clone();
        earlier_sysctls.retain(|key, _| !IPV6_SYSCTLS.contains(&key.as_str()));
        Claims {
            version: VERSION,
            new_directories: facts.absent_directories.clone(),
            earlier_entries: POD_LOGS.into_iter().chain([CNI_RESULTS]).map(earlier).collect(),
            earlier_tables: facts.tables.clone(),
            earlier_sysctls,
            ..Claims::default()
        }
    });
    let layout = &needs.layout;
    let is_new_state = claims.state_directories.insert(layout.state.clone());
    let is_new_etcd = claims.etcd_directories.insert(layout.etcd.clone());
    if is_new_state || is_new_etcd {
        let parents = layout.state.ancestors().chain(layout.etcd.ancestors());
        claims
            .new_directories
            .extend(parents.filter(|path| facts.absent_directories.contains(*path)).map(Path::to_owned));
    }
    claims.etcd_members.extend(&needs.etcd_members);
    claims.add_ranges(&needs.network.pod_cidrs, &needs.network.service_cidrs, |key| facts.sysctls.get(key).cloned());
    if needs.runs_pod_network() && facts.interface(BRIDGE).is_none() {
        claims.links.insert(BRIDGE.into());
    }
    if needs.runs_pod_network() {
        claims.overlay_devices.insert(device_name(&needs.network.vxlan));
    }
    claims
}

/// The directories whose content preflight or [`record`] looks at.
pub fn listed_directories(layout: &Layout) -> Vec<PathBuf> {
    let shared =
        POD_LOGS.into_iter().chain([CNI_RESULTS, CNI_CONFIG_DIR, CNI_BIN, SUBNET_ENV_DIRECTORY]).map(PathBuf::from);
    let backups = layout.state.join("snapshots");
    shared.chain([layout.state.clone(), layout.etcd.clone(), layout.store(), backups]).collect()
}

/// Every directory that running a node may create outside our own.
pub fn watched_directories(layout: &Layout) -> BTreeSet<PathBuf> {
    let fixed = FIXED_DIRECTORIES.into_iter().chain([KUBELET_ROOT]).map(PathBuf::from);
    let directories: Vec<_> = listed_directories(layout).into_iter().chain(fixed).collect();
    directories.iter().flat_map(|directory| directory.ancestors()).map(Path::to_owned).collect()
}

/// What a kubelet makes in its directory. Operators keep credentials, profiles and even volumes beside these.
pub fn is_kubelets_entry(name: &str) -> bool {
    const DIRECTORIES: [&str; 10] = [
        crate::host::set_aside::COPIES,
        "checkpoints",
        "device-plugins",
        "image_manager",
        "pki",
        "plugins",
        "plugins_registry",
        "pod-resources",
        "pods",
        "volumeplugins",
    ];
    let is_checkpoint = ["_manager_state", "_pods_state", "_node_shutdown_state"].iter().any(|end| name.ends_with(end));
    let is_half_written = name.strip_prefix('.').is_some_and(|number| number.parse::<u64>().is_ok());
    DIRECTORIES.contains(&name) || is_checkpoint || is_half_written
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::preflight::tests::{good_host, interface, names};

    #[test]
    fn a_second_stake_keeps_what_the_host_was_like_at_first() {
        let (mut facts, mut needs) = good_host();
        facts.sysctls.insert(FORWARDING.into(), "0".into());
        facts.absent_directories.insert(KUBELET_ROOT.into());
        let first = record(&facts, &needs);
        assert_eq!(first.earlier_sysctls[FORWARDING], "0");
        assert_eq!(first.links, names(&[BRIDGE]));

        facts.sysctls.insert(FORWARDING.into(), "1".into());
        facts.absent_directories.clear();
        facts.entries.insert(POD_LOGS[0].into(), names(&["kube-system_coredns"]));
        facts.interfaces.push(interface(BRIDGE, "10.244.0.1/24"));
        needs.claims = Some(first.clone());
        assert_eq!(record(&facts, &needs), first);
    }

    #[test]
    fn the_settings_of_ipv6_are_noted_when_the_cluster_gets_it_and_never_again() {
        let (mut facts, needs) = good_host();
        facts.sysctls.insert(IPV6_FORWARDING.into(), "1".into());
        let first = record(&facts, &needs);
        assert_eq!(first.earlier_sysctls.get(IPV6_FORWARDING), None);

        let mut extended = first.clone();
        let pods = ["fd00:244::/56".parse().unwrap()];
        for value in ["0", "1"] {
            extended.add_ranges(&pods, &[], |_| Some(value.into()));
            assert_eq!(extended.earlier_sysctls[IPV6_FORWARDING], "0");
        }
        let mut outdated = first;
        outdated.keep_additions(extended.clone());
        assert_eq!(outdated, extended);
    }

    #[test]
    fn the_bridge_of_another_provider_is_not_claimed() {
        let (facts, mut needs) = good_host();
        needs.network.provider = evenkeel_config::Provider::None;
        assert!(record(&facts, &needs).links.is_empty());
    }
}
