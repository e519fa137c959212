//! A host that cannot be a node is told why, and is left as it was.

use std::net::TcpListener;

use evenkeel_lab::Init;

use crate::{
    footprint::Footprint,
    harness::{BUNDLE, Node, TOOLS, expect},
};

#[test]
fn all_faults_of_a_host_are_reported_at_once_and_nothing_changes() {
    let node = Node::boot(Init::Plain);
    let _holder = node.start(&format!("exec {TOOLS}/busybox httpd -f -p 6443"));
    let pid = node.until("ss -Hltnp 'sport = 6443' | grep -oP 'pid=\\K[0-9]+'");
    node.sh("ip route add 10.244.7.0/24 dev eth0
        mkdir -p /var/lib/evenkeel
        mount -t tmpfs -o noexec,size=100m tmpfs /var/lib/evenkeel");
    let before = Footprint::of(&node);

    let broken_nft =
        "mkdir /tmp/bin; printf '#!/bin/sh\\necho no libnftables >&2; exit 127' > /tmp/bin/nft; chmod +x /tmp/bin/nft";
    expect(
        node.run(&format!("{broken_nft}; PATH=/tmp/bin:$PATH {}", node.up_command(""))),
        1,
        &[
            &format!("port 6443, which kube-apiserver needs, is held by busybox (pid {pid})"),
            "overlaps the route 10.244.7.0/24 dev eth0",
            "set network.podCIDRs",
            "/var/lib/evenkeel is mounted noexec",
            "free, and needs 2.0 GiB",
            "`nft` does not work: no libnftables",
        ],
    );
    before.await_on(&node);
    assert_eq!(node.sh("ls -A /var/lib/evenkeel"), "");
}

#[test]
fn the_port_that_is_checked_is_the_configured_one() {
    let node = Node::boot(Init::Plain);
    let _holders =
        node.host.on_network(|| [6443, 7443].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap())).unwrap();
    let refusal = expect(node.try_up("components: {kube-apiserver: {args: {--secure-port: 7443}}}"), 1, &["port 7443"]);
    assert!(!refusal.stderr.contains("6443"), "{refusal}");
}

#[test]
fn a_host_name_that_cannot_be_a_node_name_is_refused() {
    let node = Node::boot(Init::Plain);
    node.sh(&format!("{TOOLS}/busybox hostname web_1"));
    let refusal = node.try_up("");
    assert!(refusal.status != 0 && refusal.stderr.contains("the host name `web_1` cannot be a node name"), "{refusal}");
}

#[test]
fn another_installation_is_refused_by_up_and_spared_by_reset() {
    let node = Node::boot(Init::Plain);
    for file in
        ["/var/lib/kubelet/config.yaml", "/var/lib/kubelet/pods/1/etc-hosts", "/etc/cni/net.d/10-flannel.conflist"]
    {
        node.host.write(file, "theirs").unwrap();
    }
    node.sh("ip link add cni0 type bridge; nft add table ip kube-proxy");
    let before = Footprint::of(&node);
    expect(
        node.try_up(""),
        1,
        &["another installation's state: config.yaml, pods", "10-flannel.conflist", "link cni0"],
    );
    expect(node.run("evenkeel reset --yes"), 0, &["nothing to reset"]);

    // Fetched binaries are ours, and still give no claim on the rest.
    node.sh(&format!("evenkeel assets fetch --bundle {BUNDLE}; evenkeel reset --yes"));
    before.await_on(&node);
}
