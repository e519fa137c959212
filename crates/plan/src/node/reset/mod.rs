//! What a reset removes. Whatever cannot be shown to be ours stays.

pub mod mounts;
pub mod namespaces;
pub mod rules;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use evenkeel_api::layout::{CONTAINERD_SOCKET, Layout};
use evenkeel_config::Component;
use evenkeel_pki::CertificateAuthority;

use super::claims::{Claims, KUBEADM_ENTRIES, SYSCTLS};
use crate::{
    host::facts::{Holder, Interface},
    network::{BRIDGE_FILTERING, FORWARDING, IPV6_BRIDGE_FILTERING, IPV6_FORWARDING},
};

/// What is seen of Kubernetes on the host once our own components have stopped.
#[derive(Clone, Debug, Default)]
pub struct OtherInstallation {
    /// Our kubelet ran until just now, so no other was using its directory.
    pub ours_was_running: bool,
    pub kubelet: Option<Holder>,
    /// A kubelet listens in its directory. k3s and others run one under another name.
    pub kubelet_listens: bool,
    /// Another containerd runs something in the pods' cgroups.
    pub foreign_pods: bool,
    pub kubelet_directory: BTreeSet<String>,
}

/// The evidence, if any, that another Kubernetes installation has taken over the host since we recorded our claims.
pub fn successor(seen: &OtherInstallation) -> Option<String> {
    if let Some(kubelet) = &seen.kubelet {
        return Some(format!("another installation's {kubelet} is running"));
    }
    if seen.kubelet_listens || seen.foreign_pods {
        return Some("another installation's kubelet or pods are running".into());
    }
    if seen.ours_was_running {
        return None;
    }
    let file = KUBEADM_ENTRIES.iter().find(|name| seen.kubelet_directory.contains(**name))?;
    Some(format!("another installation has written {file} there"))
}

/// The etcd members that a node may have kept, told from the names in its `pki` directory when the claims are damaged.
pub fn likely_etcd_members(pki: &BTreeSet<String>) -> BTreeSet<Component> {
    let datastores = pki.iter().filter_map(|name| match name.strip_suffix("-ca.crt")?.to_owned().try_into() {
        Ok(CertificateAuthority::Datastore(name)) => Some(Component::Datastore(name)),
        _ => None,
    });
    datastores.chain(Component::AUXILIARIES).collect()
}

pub fn is_containerd_entry(name: &str) -> bool {
    name.starts_with("io.containerd.") || name == "tmpmounts" || name == crate::host::set_aside::COPIES
}

/// The API server's audit log, or one that it has rotated and named after the time.
pub fn is_audit_log(name: &str) -> bool {
    let middle = name.strip_prefix("audit").and_then(|rest| rest.trim_end_matches(".gz").strip_suffix(".log"));
    middle.is_some_and(|time| time.chars().all(|c| c.is_ascii_digit() || "-T.".contains(c)))
}

/// A directory of pod logs, which the kubelet names `NAMESPACE_POD_UID`.
pub fn is_pod_log_directory(name: &str) -> bool {
    let is_uid = |uid: &str| uid.len() >= 32 && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    matches!(name.split('_').collect::<Vec<_>>()[..], [_, _, uid] if is_uid(uid))
}

/// A process of the host itself, outside any container.
#[derive(Clone, Debug, Default)]
pub struct Running {
    pub binary: PathBuf,
    pub args: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Agent,
    /// A component, or something that one runs.
    Binary,
    /// Its descendants are a pod.
    Shim,
}

/// What a process is to us, judged without its record, which may be lost. The layouts' links must be resolved.
pub fn role(process: &Running, layouts: &[Layout]) -> Option<Role> {
    let name = process.binary.file_name()?.to_str()?;
    let serves_us = process.args.windows(2).any(|pair| pair[0] == "-address" && pair[1] == CONTAINERD_SOCKET);
    let is_agent = |layout: &Layout| process.binary == layout.agent_binary();
    let is_stored = |layout: &Layout| process.binary.starts_with(layout.store().join("sha256"));
    if name.starts_with("containerd-shim") {
        serves_us.then_some(Role::Shim)
    } else if layouts.iter().any(is_agent) {
        match process.args.get(1)?.as_str() {
            "agent" => Some(Role::Agent),
            "balancer" => Some(Role::Binary),
            _ => None,
        }
    } else {
        // kubectl may be talking to another cluster.
        (name != "kubectl" && layouts.iter().any(is_stored)).then_some(Role::Binary)
    }
}

/// Everything below `ancestors`, given each process's parent.
pub fn descendants(ancestors: &BTreeSet<u32>, parents: &BTreeMap<u32, u32>) -> BTreeSet<u32> {
    let ancestry = |pid: u32| std::iter::successors(parents.get(&pid), |pid| parents.get(pid)).take(parents.len());
    parents.keys().copied().filter(|pid| ancestry(*pid).any(|above| ancestors.contains(above))).collect()
}

/// The file name of a shim's socket, which containerd derives from its own address and the task.
pub fn shim_socket_name(namespace: &str, id: &str) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, format!("{CONTAINERD_SOCKET}/{namespace}/{id}").as_bytes()))
}

/// Our links and the pods' ends of them, pods first. A link with an address outside our ranges has a new owner.
pub fn links<'a>(claims: &Claims, interfaces: &'a [Interface]) -> Vec<&'a Interface> {
    let in_range = |link: &Interface| {
        link.addresses.iter().all(|own| claims.pod_ranges.iter().any(|range| range.contains(&own.addr())))
    };
    let ours: Vec<_> = interfaces.iter().filter(|link| claims.links.contains(&link.name) && in_range(link)).collect();
    let pods =
        interfaces.iter().filter(|link| link.veth && ours.iter().any(|bridge| link.bridge == Some(bridge.index)));
    pods.chain(ours.iter().copied()).collect()
}

#[derive(Debug, PartialEq, Eq)]
pub enum Setting<'a> {
    Restore {
        key: &'a str,
        value: &'a str,
    },
    /// Something that came after us, such as Docker, may rely on it.
    StillNeeded {
        key: &'a str,
    },
}

/// The settings that still have the value that running a node gave them. One that was changed since is left alone.
pub fn settings<'a>(claims: &'a Claims, now: impl Fn(&str) -> Option<String>, others_route: bool) -> Vec<Setting<'a>> {
    let decide = |(key, ours): (&'a str, &str)| {
        let value =
            claims.earlier_sysctls.get(key).filter(|earlier| *earlier != ours && now(key).as_deref() == Some(ours))?;
        let needed =
            others_route && [FORWARDING, BRIDGE_FILTERING, IPV6_FORWARDING, IPV6_BRIDGE_FILTERING].contains(&key);
        Some(if needed { Setting::StillNeeded { key } } else { Setting::Restore { key, value } })
    };
    SYSCTLS.into_iter().filter_map(decide).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        host::directories::{is_log, is_state_entry},
        node::preflight::tests::{interface, names},
    };

    fn layout() -> Layout {
        Layout { state: "/data".into(), etcd: "/data/etcd".into() }
    }

    #[test]
    fn dockers_processes_are_not_ours() {
        let of = |binary: &str, args: &[&str]| {
            let args = [binary].iter().chain(args).map(ToString::to_string).collect();
            role(&Running { binary: binary.into(), args }, &[layout()])
        };
        let shim = "/usr/bin/containerd-shim-runc-v2";
        assert_eq!(of(shim, &["-address", CONTAINERD_SOCKET]), Some(Role::Shim));
        assert_eq!(of(shim, &["-address", "/run/containerd/containerd.sock"]), None);
        assert_eq!(of("/usr/bin/ctr", &["-address", CONTAINERD_SOCKET]), None);
        assert_eq!(of("/usr/bin/containerd", &[]), None);
        assert_eq!(of("/data/assets/sha256/ab/containerd", &[]), Some(Role::Binary));
        assert_eq!(of("/data/assets/sha256/ab/kubectl", &[]), None);
        assert_eq!(of("/data/agent/evenkeel", &["agent"]), Some(Role::Agent));
        assert_eq!(of("/data/agent/evenkeel", &["balancer"]), Some(Role::Binary));
        assert_eq!(of("/data/agent/evenkeel", &["reset"]), None);
    }

    #[test]
    fn descendants_are_found_at_any_depth_even_if_a_reused_pid_makes_a_loop() {
        let parents = [(10, 1), (11, 10), (12, 11), (20, 1), (30, 31), (31, 30)].into();
        assert_eq!(descendants(&[10].into(), &parents), [11, 12].into());
    }

    #[test]
    fn only_our_names_go_from_a_state_directory() {
        for ours in ["pki", "agent", "node", ".claims.json.evenkeel-new"] {
            assert!(is_state_entry(&layout(), ours), "{ours}");
        }
        for theirs in ["photos", "images", "pki.backup", "node.bak", "lost+found"] {
            assert!(!is_state_entry(&layout(), theirs), "{theirs}");
        }
    }

    #[test]
    fn a_datastore_is_known_by_its_ca() {
        let found = likely_etcd_members(&names(&["etcd-ca.crt", "datastore-a-ca.crt", "datastore-b-peer.crt"]));
        let found = Vec::from_iter(found.iter().map(Component::to_string));
        assert_eq!(found, ["etcd-auxiliary-1", "etcd-auxiliary-2", "etcd-a"]);
    }

    #[test]
    fn names_that_only_resemble_ours_stay() {
        let is_log = |name| is_log(name, &["etcd-calico".parse().unwrap()].into());
        assert!(["agent.log", "etcd.log.2", "etcd-calico.log", ".kubelet.log.1.evenkeel-new"].into_iter().all(is_log));
        assert!(
            !["etcd-backups", "etcd-backup.log", "agent-datadog.log", "etcd.log.keep", "audit"].into_iter().any(is_log)
        );
        assert!(is_audit_log("audit-2026-01-02T03-04-05.678.log") && !is_audit_log("audit-app.log"));
        assert!(
            is_pod_log_directory("default_web_282bea3a-25fe-4c20-96e4-b0ae0d00d6fa")
                && !is_pod_log_directory("my_own_app")
        );
    }

    #[test]
    fn any_sign_of_another_node_is_a_successor_but_a_file_beside_our_running_kubelet() {
        let ours = OtherInstallation { kubelet_directory: names(&["pods"]), ..OtherInstallation::default() };
        assert_eq!(successor(&ours), None);
        assert!(successor(&OtherInstallation { kubelet_listens: true, ..ours.clone() }).is_some());
        assert!(successor(&OtherInstallation { foreign_pods: true, ..ours.clone() }).is_some());
        let kubeadm = OtherInstallation { kubelet_directory: names(&["config.yaml", "pods"]), ..ours };
        assert_eq!(successor(&kubeadm).unwrap(), "another installation has written config.yaml there");
        assert_eq!(successor(&OtherInstallation { ours_was_running: true, ..kubeadm }), None);
    }

    #[test]
    fn a_bridge_goes_with_its_pods_unless_it_has_a_new_owner() {
        let pod_ranges = ["10.244.0.0/16".parse().unwrap()].into();
        let claims = Claims { links: names(&["cni0"]), pod_ranges, ..Claims::default() };
        let removed = |address| {
            let veth = |name: &str, bridge| Interface { name: name.into(), veth: true, bridge, ..Interface::default() };
            let all =
                [Interface { index: 5, ..interface("cni0", address) }, veth("pod", Some(5)), veth("docker", Some(6))];
            links(&claims, &all).iter().map(|link| link.name.clone()).collect::<Vec<_>>()
        };
        assert_eq!(removed("10.244.0.1/24"), ["pod", "cni0"]);
        assert!(removed("10.42.0.1/24").is_empty());
    }

    #[test]
    fn a_setting_is_restored_unless_it_was_changed_since_or_others_need_it() {
        let earlier_sysctls = [FORWARDING, "kernel.panic"].map(|key| (key.into(), "0".into())).into();
        let claims = Claims { earlier_sysctls, ..Claims::default() };
        let now = |key: &str| Some(if key == FORWARDING { "1" } else { "30" }.into());
        assert_eq!(settings(&claims, now, false), [Setting::Restore { key: FORWARDING, value: "0" }]);
        assert_eq!(settings(&claims, now, true), [Setting::StillNeeded { key: FORWARDING }]);
    }
}
