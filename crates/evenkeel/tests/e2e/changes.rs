//! `up -c` with another file on a running node, and clusters that are created far from the defaults.

pub mod removals;
pub mod secrets;

use std::net::TcpListener;

use evenkeel_config::Component::{self, *};
use evenkeel_lab::Init;

use crate::{
    bad_flags::up_fails_for_a_bad_flag,
    fixtures::{BUSYBOX, pod},
    harness::{CONFIG, Node, expect},
    power::{comes_back_with_its_data, reboot},
};

const DEFAULTS: &str = "kind: Cluster";

pub fn a_bad_change_to_each_component_is_rolled_back(node: &Node) {
    let others = [Containerd, KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet];
    for component in others {
        assert_rolled_back(node, component);
    }
}

pub fn what_cannot_change_is_refused(node: &Node) {
    let before = node.status();
    let stored = node.sh("evenkeel config show");
    for (config, field) in [
        ("network: {podCIDRs: [10.32.0.0/16]}", "podCIDRs"),
        ("network: {serviceCIDRs: [10.43.0.0/16]}", "serviceCIDRs"),
        ("network: {nodeCIDRMaskSizes: [25]}", "nodeCIDRMaskSizes"),
        ("network: {clusterDomain: other.test}", "clusterDomain"),
        ("kubernetes: {version: 1.32.3}", "kubernetes.version"),
        ("{kind: Node, name: other}", "name"),
        ("{kind: Node, role: worker}", "role"),
        ("{kind: Node, address: 10.77.0.99}", "address"),
        ("{kind: Node, paths: {state: /srv/state}}", "paths"),
        ("{kind: Node, paths: {etcd: /srv/etcd}}", "paths"),
    ] {
        expect(node.try_up(config), 2, &["cluster.yaml:1", field]);
    }
    assert_eq!((node.status().generation, node.sh("evenkeel config show")), (before.generation, stored));
    assert_eq!(node.restarted_since(&before), []);
}

pub fn a_change_restarts_only_its_component_and_is_recorded(node: &Node) {
    let record = || node.sh(&format!("{} get --prefix /evenkeel/", node.etcdctl()));
    let before = node.status();
    let first_record = record();
    assert_ne!(first_record, "");

    let config = "components: {kubelet: {config: {maxPods: 50, podPidsLimit: 4000}}}\n\
                  ---\nkind: Node\ncomponents: {kubelet: {config: {maxPods: 77}}}\n";
    node.up(config);
    assert_eq!(node.restarted_since(&before), [Kubelet]);
    let running = node.kubectl("get --raw /api/v1/nodes/n1/proxy/configz");
    assert!(running.contains("\"maxPods\":77") && running.contains("\"podPidsLimit\":4000"), "{running}");
    let changed = node.status();
    let second_record = record();
    assert_ne!(changed.generation, before.generation);
    assert_ne!(second_record, first_record);
    assert!(node.sh("evenkeel config show").contains("maxPods: 77"));

    node.up(&format!("# Only the lines have moved.\n\n{config}"));
    assert_eq!((node.status().generation, record()), (changed.generation, second_record));
    assert_eq!(node.restarted_since(&changed), []);

    node.up(&format!("{config}labels: {{rack: seven}}\n"));
    assert_eq!(node.kubectl("get nodes -l rack=seven -o name"), "node/n1");
    assert_eq!(node.restarted_since(&changed), []);
    node.host.write(CONFIG, DEFAULTS).unwrap();
    expect(node.run("evenkeel up -c cluster.yaml"), 2, &["n1: labels.rack (was seven)", "--yes"]);
    node.up(DEFAULTS);
    assert_eq!(node.kubectl("get nodes -l rack -o name"), "");
    assert_eq!(node.restarted_since(&changed), [Kubelet]);
}

fn assert_rolled_back(node: &Node, component: Component) {
    let stored = node.sh("evenkeel config show");
    up_fails_for_a_bad_flag(node, component);
    node.await_recovery();
    assert_eq!(node.flag(component, "--foo"), None);
    assert_eq!(node.sh("evenkeel config show"), stored);
}

/// Without etcd the stored config is out of reach, so that rollback must work from the disk alone.
pub fn a_bad_change_is_rolled_back(node: &Node) {
    let before = node.status();
    assert_rolled_back(node, KubeProxy);
    assert_eq!(node.restarted_since(&before), [KubeProxy]);
    assert_rolled_back(node, Etcd);
}

pub fn a_new_api_name_gets_a_new_certificate(node: &Node) {
    let before = node.status();
    let request = format!("{} --connect-to ::n1: https://k8s.example.test:6443/readyz", node.curl_as_admin());
    expect(node.run(&request), 60, &["k8s.example.test"]);
    node.up("api: {extraNames: [k8s.example.test]}");
    // The API server takes up the new file by itself, and `up` does not wait for that.
    assert_eq!(node.until(&request), "ok");
    assert_eq!(node.restarted_since(&before), []);
}

#[test]
#[ignore = "a long variation: every default is moved"]
fn directories_ports_ranges_and_names_can_all_move_and_the_host_can_reboot() {
    let node = Node::boot(Init::Systemd).with_busybox();
    let usual_ports = [2379, 2380, 6443, 10248, 10249, 10250, 10256, 10257, 10259];
    let _taken =
        node.host.on_network(|| usual_ports.map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap())).unwrap();
    node.up(include_str!("moved.yaml"));

    node.sh("test -d /mnt/fast/etcd/member -a -f /srv/evenkeel/pki/ca.crt -a -d /srv/evenkeel/containerd");
    node.sh("test ! -e /srv/evenkeel/etcd -a ! -e /var/lib/evenkeel/etcd -a ! -e /var/lib/evenkeel/pki");
    assert!(node.sh("evenkeel kubeconfig").contains("https://10.77.0.1:7443"));
    assert_eq!(node.flag(KubeApiserver, "--event-ttl").as_deref(), Some("2h"));
    assert_eq!(node.flag(KubeApiserver, "--profiling"), None);
    node.sh(&format!("grep -qz ^GOGC=41$ /proc/{}/environ", node.pid(Etcd)));
    node.await_taints("dedicated");
    assert_eq!(
        node.kubectl(
            "get nodes -l node-role.kubernetes.io/edge -o 'jsonpath={..metadata.name} {..podCIDR} {..taints[*].key}'"
        ),
        "edge-1 172.20.0.0/25 dedicated"
    );

    let mut tolerant = pod("dns", BUSYBOX, "cat /etc/resolv.conf");
    tolerant["spec"]["tolerations"] = serde_json::json!([{"key": "dedicated", "operator": "Exists"}]);
    node.apply(&tolerant.to_string());
    let resolver = node.await_success("dns");
    assert!(resolver.contains("nameserver 172.21.0.10") && resolver.contains("svc.edge.test"), "{resolver}");

    comes_back_with_its_data(&node, "/srv/evenkeel", reboot);
}

#[test]
#[ignore = "a variation: the datastores test has no pod network either"]
fn with_no_provider_the_node_awaits_a_cni() {
    let node = Node::boot(Init::Plain);
    expect(node.up("network: {provider: none}"), 0, &["CNI"]);
    node.sh("test ! -e /sys/class/net/cni0 -a ! -e /etc/cni/net.d/10-evenkeel.conflist");
    expect(node.run("nft list table ip evenkeel"), 1, &["No such file"]);
    assert!(node.kubectl("get nodes").contains("NotReady"));

    let own = r#"{"cniVersion": "1.0.0", "name": "own", "plugins": [{"type": "bridge", "bridge": "own0",
        "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}"#;
    node.host.write("/etc/cni/net.d/50-own.conflist", own).unwrap();
    node.kubectl("wait node n1 --for condition=Ready --timeout 4m");
    node.await_recovery();
    node.sh("test -e /sys/class/net/own0 -a ! -e /sys/class/net/cni0");
}
