//! Losses that the agent repairs, and those that it must never hide.

use evenkeel_lab::Init;

use crate::harness::{Node, STATE, expect};

#[test]
#[ignore = "a long variation: these repairs wait for half a minute and more"]
fn a_deleted_node_and_a_frozen_agent_come_back() {
    let node = Node::running(Init::Systemd, "kind: Node\ntaints: [{key: edge, effect: NoExecute}]\n");
    node.kubectl("delete node n1");
    node.recovers("evenkeel kubectl get nodes -l kubernetes.io/hostname=n1 -o name | grep n1");
    assert_eq!(node.kubectl("get node n1 -o jsonpath={.spec.podCIDR}"), "10.244.0.0/24");
    node.await_recovery();
    node.await_taints("edge");

    let before = node.status();
    node.sh(&format!("kill -STOP {}", before.agent.pid));
    node.await_status("a new agent", |now| now.agent.pid != before.agent.pid && now.healthy);
    assert_eq!(node.restarted_since(&before), []);
}

pub fn the_agents_own_files_come_back(node: &Node) {
    let stored = format!("{STATE}/node/* {STATE}/copies/*");
    let boot = format!("{STATE}/agent/evenkeel /etc/systemd/system/evenkeel.service");
    node.sh(&format!("sha256sum {stored} {boot} > sums; truncate -s 9 {stored}; rm {boot}"));
    node.recovers("grep -v guard.json sums | sha256sum --check --quiet");
    // By itself, the agent looks at that one only once a minute.
    node.recovers("evenkeel up; sha256sum --check --quiet sums");
}

pub fn deleted_objects_and_images_come_back(node: &Node) {
    let helper = &node.status().images["helper"];
    node.sh(&format!("{STATE}/bin/ctr -a /run/evenkeel/containerd/containerd.sock -n k8s.io images rm {helper}"));
    node.kubectl(
        "-n kube-system delete service/kube-dns deployment/coredns clusterrolebinding/evenkeel:admins --wait=false",
    );
    node.sh("evenkeel up");
    node.kubectl("-n kube-system get service/kube-dns deployment/coredns");
}

pub fn dns_follows_the_hosts_resolvers(node: &Node) {
    node.sh("echo nameserver 10.77.0.253 > /etc/resolv.conf; evenkeel up");
    node.recovers("grep -qx 'nameserver 10.77.0.253' /proc/$(pgrep -nx coredns)/root/etc/resolv.conf");
}

pub fn etcd_is_not_started_on_an_empty_directory(node: &Node) {
    node.sh(&format!("evenkeel stop etcd; mv {STATE}/etcd/member {STATE}/elsewhere"));
    expect(node.run("evenkeel up"), 1, &["etcd's data is gone"]);
    node.sh(&format!("test ! -e {STATE}/etcd/member; mv {STATE}/elsewhere {STATE}/etcd/member; evenkeel up"));
    node.kubectl("get configmap created-with");
}

pub fn a_missing_state_directory_is_not_taken_for_a_fresh_host(node: &Node) {
    node.sh(&format!("systemctl stop evenkeel; mount -t tmpfs tmpfs {STATE}"));
    expect(node.try_up(""), 1, &["state is missing"]);
    assert_eq!(node.sh(&format!("ls -A {STATE}")), "");
    node.sh(&format!("umount {STATE}; evenkeel up"));
    node.kubectl("get configmap created-with");
}

#[test]
#[ignore = "a variation of the power cuts that needs a host of its own"]
fn images_that_a_power_cut_emptied_are_imported_again() {
    let node = Node::boot(Init::Systemd);
    // With this flag etcd never starts, and so no pod does: the moment before the kubelet's start lasts.
    expect(node.try_up("components: {etcd: {args: {--foo: lish}}}"), 1, &["--foo"]);
    let note = format!("{STATE}/containerd/evenkeel-unsynced");
    node.recovers(&format!(
        "grep -q 'imported localhost/evenkeel/coredns' /var/log/evenkeel/agent.log; test ! -e {note}"
    ));
    let names: String = node.status().images.values().map(|name| format!("{name}\n")).collect();
    let unpacked = node.sh(&format!("find {STATE}/containerd/*overlayfs/snapshots -type f"));
    assert!(unpacked.contains("/pause"), "{unpacked}");
    node.host.power_off().unwrap();
    node.host.write(&note, names).unwrap();
    for file in unpacked.lines() {
        node.host.write(file, "").unwrap();
    }
    node.host.power_on().unwrap();
    node.up("name: corrected");
}
