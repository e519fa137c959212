use std::{collections::BTreeSet, path::PathBuf};

use evenkeel_api::layout;
use evenkeel_config::{Cluster, IpFamily, Paths};

use super::*;
use crate::{
    host::facts::{Cgroups, Disk, Holder, Interface, KernelFeature, Listener, Route},
    node::claims::record,
};

pub fn names(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(ToString::to_string).collect()
}

pub fn interface(name: &str, address: &str) -> Interface {
    Interface { name: name.into(), up: true, addresses: vec![address.parse().unwrap()], ..Interface::default() }
}

pub fn route(destination: &str, interface: &str) -> Route {
    Route { destination: destination.parse().unwrap(), interface: Some(interface.into()), ..Route::default() }
}

pub const DUAL_STACK: &[&str] = &["10.244.0.0/16", "fd00:244::/56"];
pub const IPV6_ONLY: &[&str] = &["fd00:244::/56"];

/// With these pod ranges, and a Service range in the family of each.
pub fn cluster_with(pods: &[&str]) -> Cluster {
    let mut cluster = Cluster::default();
    let network = &mut cluster.network;
    network.pod_cidrs = pods.iter().map(|range| range.parse().unwrap()).collect();
    network.node_cidr_mask_sizes.clear();
    let services = |family| if family == IpFamily::V4 { "10.96.0.0/12" } else { "fd00:96::/112" };
    network.service_cidrs = network.families().into_iter().map(|family| services(family).parse().unwrap()).collect();
    cluster
}

fn disk(gibibytes: u64) -> Disk {
    Disk { mount_point: "/var".into(), free_bytes: gibibytes << 30, shared: true, ..Disk::default() }
}

pub fn good_host() -> (Facts, Needs) {
    let facts = Facts {
        privileged: true,
        host_name: "Web-1".into(),
        kernel_release: "6.1.0-18-amd64".into(),
        cgroups: Cgroups {
            v2: true,
            writable: true,
            controllers: names(&["cpu", "cpuset", "memory", "pids"]),
            has_pods: false,
        },
        memory_bytes: 4 << 30,
        binaries: [("nft".into(), Ok("nftables v1.0.6 (Lester Gooch #5)".into()))].into(),
        interfaces: vec![interface("lo", "127.0.0.1/8"), interface("eth0", "192.0.2.10/24")],
        routes: vec![route("0.0.0.0/0", "eth0"), route("192.0.2.0/24", "eth0")],
        resolvers: vec!["192.0.2.1".parse().unwrap()],
        disks: [(layout::DEFAULT_STATE.into(), disk(50))].into(),
        ..Facts::default()
    };
    let port = |component: Component, address: &str, setting: &str| Port {
        user: component.to_string(),
        address: address.parse().unwrap(),
        setting: Some(setting.into()),
    };
    let needs = Needs {
        identity: Identity::new("web-1", [192, 0, 2, 10]),
        ports: vec![
            port(Component::Etcd, "127.0.0.1:2379", "the etcd URL"),
            port(Component::Etcd, "192.0.2.10:2379", "the etcd URL"),
            port(Component::KubeApiserver, "0.0.0.0:6443", "--secure-port"),
        ],
        network: Network::default(),
        overlay_interface: None,
        layout: Layout::new(&Paths::default()),
        etcd_members: vec![Component::Etcd],
        claims: None,
        own_pids: Vec::new(),
    };
    (facts, needs)
}

fn judged(change: impl FnOnce(&mut Facts, &mut Needs)) -> Vec<String> {
    let (mut facts, mut needs) = good_host();
    change(&mut facts, &mut needs);
    let line = |finding: Finding| format!("{}{}", if finding.fatal { "" } else { "warning: " }, finding.message);
    judge(&facts, &needs).into_iter().map(line).collect()
}

fn listener(address: &str, pid: u32, session: u32) -> Listener {
    Listener { address: address.parse().unwrap(), holder: Some(Holder { pid, session, name: "nginx".into() }) }
}

const NOTHING: [&str; 0] = [];

#[test]
fn a_good_host_passes_in_silence() {
    assert_eq!(judged(|_, _| {}), NOTHING);
}

#[test]
fn all_faults_come_at_once_with_failures_first() {
    let found = judged(|facts, needs| {
        facts.firewalls.push("ufw".into());
        needs.network.manage_firewall = false;
        facts.kernel_release = "5.4.0-150-generic".into();
        facts.missing_features.insert(KernelFeature::Overlay);
        facts.cgroups.controllers.remove("memory");
        facts.binaries.insert("nft".into(), Ok("nftables v0.9.8 (E.D.S.)".into()));
        facts.binaries.insert("mount".into(), Err("it is not installed".into()));
        facts.disks.insert(layout::DEFAULT_STATE.into(), Disk { no_exec: true, ..disk(1) });
        facts.listeners.push(listener("[::]:2379", 7, 1));
    });
    assert_eq!(
        found,
        [
            "the kernel is 5.4.0-150-generic, and kube-proxy's nftables mode needs 5.13",
            "the kernel has no overlay module, which holds the containers' files",
            "the kubelet needs cgroup controllers that are not available: memory",
            "`nft` is nftables v0.9.8 (E.D.S.), and kube-proxy needs 1.0.1",
            "`mount` does not work: it is not installed",
            "binaries cannot run from /var/lib/evenkeel, because /var is mounted noexec",
            "/var/lib/evenkeel has 1.0 GiB free, and needs 2.0 GiB",
            "port 2379, which etcd needs, is held by nginx (pid 7) at [::]:2379",
            "warning: ufw is active and network.manageFirewall is false, so it may block pods and other nodes",
        ]
    );
}

#[test]
fn a_port_is_free_on_another_address_or_when_we_hold_it() {
    let found = judged(|facts, needs| {
        facts.listeners = vec![listener("127.0.0.2:2379", 7, 1), listener("[::]:6443", 9, 8)];
        needs.own_pids = vec![8];
    });
    assert_eq!(found, NOTHING);
}

#[test]
fn two_components_cannot_share_a_port() {
    let found = judged(|_, needs| needs.ports[2].address.set_port(2379));
    assert_eq!(found, ["etcd and kube-apiserver would both listen on port 2379"]);
}

#[test]
fn a_range_may_overlap_no_network_but_a_split_default_route() {
    let with = |destination| judged(|facts, _| facts.routes.push(route(destination, "tun0")));
    assert_eq!(with("10.244.7.0/24"), ["the pod range 10.244.0.0/16 overlaps the route 10.244.7.0/24 dev tun0"]);
    assert_eq!(with("10.0.0.0/8").len(), 2);
    assert_eq!(with("0.0.0.0/1"), NOTHING);
    let resolver = judged(|facts, _| facts.resolvers = vec!["10.100.0.2".parse().unwrap()]);
    assert_eq!(resolver, ["the Service range 10.96.0.0/12 holds the host's resolver, 10.100.0.2"]);
}

fn judged_as_dual_stack(routes: &[(&str, &str)]) -> Vec<String> {
    judged(|facts, needs| {
        needs.network = cluster_with(DUAL_STACK).network;
        facts.interfaces[1].mtu = 1500;
        facts.routes.extend(routes.iter().map(|(destination, interface)| route(destination, interface)));
    })
}

#[test]
fn an_ipv6_range_may_overlap_no_network_but_a_vpns_wide_route_or_a_delegated_prefix() {
    assert_eq!(
        judged_as_dual_stack(&[("fd00:244:0:7::/64", "tun0"), ("fd00:96::/48", "eth0")]),
        [
            "the pod range fd00:244::/56 overlaps the route fd00:244:0:7::/64 dev tun0",
            "the Service range fd00:96::/112 overlaps the route fd00:96::/48 dev eth0",
        ]
    );
    assert_eq!(judged_as_dual_stack(&[("::/0", "eth0"), ("fd00::/8", "tun0"), ("fd00:244::/48", "lo")]), NOTHING);
}

#[test]
fn a_running_node_judges_only_the_ranges_that_are_new() {
    let node = crate::rollout::generation::tests::running();
    let eth0 = Interface { mtu: 1500, ..interface("eth0", "192.0.2.1/24") };
    let mut facts = Facts { interfaces: vec![eth0, interface("cni0", "10.244.0.1/24")], ..Facts::default() };
    let new = cluster_with(DUAL_STACK).network;
    assert!(of_new_ranges(&facts, &node, &new).is_empty());
    facts.routes.push(route("fd00:244::/64", "eth0"));
    facts.interfaces[0].mtu = 1280;
    assert_eq!(of_new_ranges(&facts, &node, &new).len(), 2);
}

fn used_by_a_cluster(facts: &mut Facts) {
    facts.interfaces.push(interface("cni0", "10.244.0.1/24"));
    facts.kubelet_files = names(&["config.json", "pods", "pv1"]);
    facts.cgroups.has_pods = true;
    facts.entries.insert(layout::CNI_CONFIG_DIR.into(), names(&["10-flannel.conflist", "87-podman.conflist"]));
}

#[test]
fn another_installation_is_refused_and_our_own_leftovers_are_not() {
    assert_eq!(
        judged(|facts, _| used_by_a_cluster(facts)),
        [
            "the pod range 10.244.0.0/16 overlaps the route 10.244.0.0/24 dev cni0",
            "/var/lib/kubelet holds another installation's state: pods",
            "another installation's pods are running, and a new kubelet would kill them",
            "/etc/cni/net.d holds another pod network's config: 10-flannel.conflist",
            "the link cni0 belongs to another pod network",
        ]
    );
    let again = judged(|facts, needs| {
        needs.claims = Some(record(facts, needs));
        used_by_a_cluster(facts);
    });
    assert_eq!(again, NOTHING);
}

#[test]
fn an_unfinished_reset_must_be_finished() {
    let found = judged(|facts, needs| needs.claims = Some(Claims { resetting: true, ..record(facts, needs) }));
    assert_eq!(found, ["a reset of this node did not finish"]);
}

#[test]
fn the_default_directory_is_ours_by_name_unless_it_leads_elsewhere() {
    let with = |elsewhere| {
        judged(|facts, _| {
            facts.default_state_is_elsewhere = elsewhere;
            facts.entries.insert(layout::DEFAULT_STATE.into(), names(&["bin"]));
        })
    };
    assert_eq!(with(false), NOTHING);
    assert_eq!(with(true), ["/var/lib/evenkeel already holds bin, which evenkeel did not put there"]);
}

#[test]
fn a_moved_directory_may_be_shared_unless_our_names_are_taken() {
    let with = |state: &[&str], etcd: &[&str]| {
        judged(|facts, needs| {
            needs.layout = Layout { state: "/data".into(), etcd: "/var/lib/etcd".into() };
            facts.entries.insert(PathBuf::from("/data"), names(state));
            facts.entries.insert(PathBuf::from("/var/lib/etcd"), names(etcd));
        })
    };
    assert_eq!(with(&["assets", "photos"], &["lost+found"]), NOTHING);
    assert_eq!(
        with(&["config", "photos"], &["member"]),
        [
            "/data already holds config, which evenkeel did not put there",
            "/var/lib/etcd already holds member, which evenkeel did not put there"
        ]
    );
}
