//! Each node keeps testing the pod network, reports its own faults and no other's, and needs no room for that.

use evenkeel_config::Component::KubeProxy;
use evenkeel_lab::{Init, Spec};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod, web},
    harness::{Node, expect, finish, scenarios},
    wait::{recovers, require},
};

const CONDITION: &str = "network-probe";

/// The reason of the node's condition, while that is failing.
#[track_caller]
fn failure(node: &Node) -> Option<String> {
    let status: Value = serde_json::from_str(&node.run("evenkeel status --local -o json").stdout).unwrap();
    let condition = status["conditions"].as_array().unwrap().iter().find(|found| found["name"] == CONDITION).unwrap();
    (condition["state"] == "retrying").then(|| condition["reason"].as_str().unwrap().to_owned())
}

/// Waits, with no command that makes the agent look, until the node's `status` fails with these words.
#[track_caller]
fn await_failure(node: &Node, words: &[&str]) {
    recovers("the fault to be reported", || {
        let reason = failure(node).unwrap_or_default();
        require(words.iter().all(|word| reason.contains(word)), reason)
    });
    expect(node.run("evenkeel status"), 1, &words[..1]);
}

/// The address of the node's probe, once it has one.
#[track_caller]
fn probe_address(cluster: &Cluster, node: &Node) -> String {
    let annotation = "-o 'jsonpath={.metadata.annotations.evenkeel/network-probe}'";
    let script = format!("evenkeel kubectl get node {} {annotation} | grep address", node.name());
    cluster.node(1).await_json::<Value>(&script)["address"].as_str().unwrap().into()
}

/// Undoes a [`Node::block`] even if the scenario fails, so that the later ones have a sound cluster.
struct Blocked<'a>(&'a Node);

impl<'a> Blocked<'a> {
    fn at(node: &'a Node, hook: &str, packets: &str) -> Self {
        node.block(hook, packets);
        Self(node)
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.run("nft delete table inet fault");
    }
}

pub fn dropped_dns_is_reported_with_its_rule(cluster: &Cluster) {
    let worker = cluster.node(2);
    let subnet = worker.sh("sed -n 's|^FLANNEL_SUBNET=\\(.*\\)\\.1/24$|\\1.0/24|p' /run/flannel/subnet.env");
    let blocked = Blocked::at(worker, "forward", &format!("iifname cni0 ip saddr {subnet} udp dport 53"));
    await_failure(worker, &["pods get no answer from cluster DNS", "over UDP", "dport 53 drop", "inet fault forward"]);
    expect(cluster.node(1).run("evenkeel status"), 1, &["pods get no answer from cluster DNS"]);
    assert_eq!(failure(cluster.node(1)), None);
    drop(blocked);
    worker.check();
    worker.until("! nft list table inet evenkeel-trace");
    // The probe closes its connections to the API server before any handshake.
    expect(cluster.node(1).run("grep 'TLS handshake error' /var/log/evenkeel/kube-apiserver.log"), 1, &[]);
    cluster.await_healthy();
}

/// The controller's pods meet the rule, but it is the worker's.
pub fn dropped_connections_from_other_nodes_are_reported_by_the_node_that_drops_them(cluster: &Cluster) {
    let worker = cluster.node(2);
    // Without DNS, because every replica of CoreDNS may be on the worker.
    let blocked = Blocked::at(worker, "forward", "iifname flannel.1 ct state new th dport != 53");
    await_failure(worker, &["pods on n1 cannot reach this node's pods", "TCP or UDP", "inet fault forward"]);
    expect(worker.run("evenkeel check"), 1, &["pods on n1 cannot reach"]);
    cluster.node(1).check();
    drop(blocked);
    worker.check();
    cluster.await_healthy();
}

/// For a dual-stack cluster in which n4 is a worker.
pub fn a_fault_of_the_second_family_alone_is_reported(cluster: &Cluster) {
    let worker = cluster.node(4);
    let blocked = Blocked::at(worker, "forward", "meta nfproto ipv6 iifname cni0 oifname flannel.1");
    await_failure(worker, &["in IPv6, pods cannot reach pods on n", "inet fault forward"]);
    assert_eq!(failure(cluster.node(1)), None);
    drop(blocked);
    cluster.await_healthy();
}

pub fn a_node_with_110_pods_is_healthy_and_tested(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    // They wait for a volume, so each takes a slot and starts no process.
    let filler = |number| {
        let mut filler = pod(&format!("filler-{number}"), BUSYBOX, "true");
        filler["metadata"]["labels"] = json!({"app": "filler"});
        filler["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": worker.name()});
        filler["spec"]["volumes"] = json!([{"name": "absent", "configMap": {"name": "absent"}}]);
        filler["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "absent", "mountPath": "/absent"}]);
        filler
    };
    // Those that are too many stay pending, and take any slot that becomes free.
    admin
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..110).map(filler))}).to_string());
    let active = "spec.nodeName=n2,status.phase!=Failed,status.phase!=Succeeded";
    admin.until(&format!("test $(evenkeel kubectl get pods -A --field-selector {active} -o name | wc -l) = 110"));

    let address = probe_address(cluster, worker);
    let agent = worker.status().agent.pid;
    worker.check();
    worker.sh(&format!("evenkeel restart {KubeProxy}"));
    worker.kill(agent);
    worker.await_status("a new agent to be healthy", |status| status.agent.pid != agent && status.healthy);
    assert_eq!(probe_address(cluster, worker), address);
    admin.until(&format!("timeout 5 bash -c ': > /dev/tcp/{address}/6441'"));

    admin.kubectl("delete --raw '/api/v1/namespaces/default/pods?labelSelector=app%3Dfiller&gracePeriodSeconds=0'");
    admin.recovers("test -z \"$(evenkeel kubectl get pods -l app=filler -o name)\"");
    cluster.await_healthy();
}

#[test]
#[ignore = "a long variation: it waits for each fault to be confirmed"]
fn other_faults_of_the_pod_network_are_told_apart() {
    let cluster = Cluster::create(Spec { hosts: 3, init: Init::Systemd, ..Spec::default() }, "").grown_to(1, 2);
    scenarios!(
        cluster,
        a_closed_tunnel_is_reported_by_its_own_node,
        lost_large_packets_are_reported,
        dns_that_is_dropped_only_between_nodes_is_reported,
        an_earlier_fault_does_not_roll_a_change_back,
        the_probe_can_be_turned_off_where_it_fails,
        a_partition_between_two_workers_is_reported_by_both,
        a_coredns_that_hangs_is_told_from_dropped_packets,
        a_lost_link_or_lease_is_made_again,
        a_peer_that_is_frozen_or_off_is_no_fault,
    );
}

fn a_closed_tunnel_is_reported_by_its_own_node(cluster: &Cluster) {
    let blocked = Blocked::at(cluster.node(3), "input", "udp dport 8472");
    await_failure(cluster.node(3), &["no pod traffic passes between this node and", "inet fault input"]);
    let of_others = [1, 2].map(|number| failure(cluster.node(number)).unwrap_or_default());
    assert!(of_others.iter().all(|reason| !reason.contains("n3")), "{of_others:?}");
    drop(blocked);
    cluster.await_healthy();
}

fn lost_large_packets_are_reported(cluster: &Cluster) {
    let blocked = Blocked::at(cluster.node(3), "input", "udp dport 8472 meta length > 1200");
    await_failure(cluster.node(3), &["packets as large as the pods' MTU, 1450, are lost"]);
    drop(blocked);
    cluster.await_healthy();
}

fn dns_that_is_dropped_only_between_nodes_is_reported(cluster: &Cluster) {
    let blocked = Blocked::at(cluster.node(1), "forward", "oifname flannel.1 udp dport 53");
    await_failure(cluster.node(1), &["DNS", "inet fault forward"]);
    drop(blocked);
    cluster.await_healthy();
}

fn an_earlier_fault_does_not_roll_a_change_back(cluster: &Cluster) {
    let node = cluster.node(3);
    let blocked = Blocked::at(node, "forward", "iifname flannel.1 ct state new th dport != 53");
    await_failure(node, &["cannot reach this node's pods"]);
    let config = "{kind: Node, name: n3, components: {kubelet: {config: {podPidsLimit: 4000}}}}";
    let confirmed = "grep -c 'generation .* works' /var/log/evenkeel/agent.log || true";
    let before = node.sh(confirmed);
    let apply = cluster.node(1).start_with("apply", config);
    recovers("the change to be confirmed", || require(node.sh(confirmed) != before, "it is not"));
    await_failure(node, &["cannot reach this node's pods"]);
    drop(blocked);
    expect(finish(apply), 0, &[]);
    cluster.await_healthy();
}

fn the_probe_can_be_turned_off_where_it_fails(cluster: &Cluster) {
    let admin = cluster.node(1);
    let node = cluster.node(3);
    let blocked = Blocked::at(node, "forward", "tcp dport 6441");
    await_failure(node, &["over TCP"]);
    admin.roll_out("network: {probe: false}");
    cluster.await_healthy();
    node.until("! ip link show veth-evenkeel");
    drop(blocked);
    admin.roll_out("network: {probe: true}");
    node.until("ip link show veth-evenkeel");
    cluster.await_healthy();
}

fn a_partition_between_two_workers_is_reported_by_both(cluster: &Cluster) {
    let blocked = Blocked::at(cluster.node(3), "input", &format!("ip saddr {}", cluster.node(2).host.address()));
    await_failure(cluster.node(2), &["no pod traffic passes between this node and n3"]);
    await_failure(cluster.node(3), &["no pod traffic passes between this node and n2"]);
    drop(blocked);
    cluster.await_healthy();
}

/// It uses `check`, because the kubelet takes such a CoreDNS out of its Service after half a minute.
fn a_coredns_that_hangs_is_told_from_dropped_packets(cluster: &Cluster) {
    let signal = |name: &str| {
        for node in cluster.members() {
            node.sh(&format!("for pid in $(pidof coredns || true); do kill -{name} $pid; done"));
        }
    };
    signal("STOP");
    let refusal = cluster.node(2).run("evenkeel check");
    signal("CONT");
    expect(refusal, 1, &["CoreDNS answers no question"]);
    cluster.await_healthy();
}

fn a_lost_link_or_lease_is_made_again(cluster: &Cluster) {
    let node = cluster.node(2);
    let leases = "/run/evenkeel/containerd/ipam/evenkeel";
    for damage in ["ip link delete veth-evenkeel", "ip link set veth-evenkeel nomaster", &format!("rm {leases}/*.254")]
    {
        node.sh(damage);
        node.until(&format!("ip link show veth-evenkeel | grep 'master cni0'; grep evenkeel-probe {leases}/*.254"));
        assert_eq!(failure(node), None);
    }
}

fn a_peer_that_is_frozen_or_off_is_no_fault(cluster: &Cluster) {
    let admin = cluster.node(1);
    let peer = cluster.node(3);
    admin.kubectl("drain n3 --ignore-daemonsets");
    admin.kubectl("-n kube-system rollout status deploy/coredns");
    peer.sh(&format!("kill -STOP {}", peer.status().agent.pid));
    cluster.node(2).check();
    peer.host.power_off().unwrap();
    admin.check();
    cluster.node(2).check();
}

#[test]
#[ignore = "a long variation: it fills a subnet with pods"]
fn a_full_subnet_leaves_every_address_to_the_pods() {
    let node = Node::boot(Init::Systemd).with_busybox();
    let config = "network: {podCIDRs: [10.244.0.0/24], nodeCIDRMaskSizes: [28]}";
    node.up(config);
    // A /28 has 13 addresses for pods, and CoreDNS has one. A further pod would get none, which `status` reports.
    node.apply(&web(BUSYBOX, 12));
    node.recovers("test $(evenkeel kubectl get pods -A -o 'jsonpath={..status.podIP}' | wc -w) = 13");
    node.await_recovery();
    expect(node.run("evenkeel status"), 0, &["the pod network is not tested", "no address to spare"]);
    node.up(&format!("{config}\ncomponents: {{kubelet: {{config: {{podPidsLimit: 4000}}}}}}"));

    node.kubectl("delete deployment web");
    node.recovers("ip link show veth-evenkeel && ! evenkeel status | grep 'not tested'");
}
