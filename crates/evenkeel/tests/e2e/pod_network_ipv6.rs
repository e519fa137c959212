//! The pod network of a cluster with IPv6 alone: the tunnel, masquerade, host ports and their repairs.

use std::net::{Ipv6Addr, SocketAddrV6, TcpListener, UdpSocket};

use evenkeel_lab::SWITCH_V6;
use rustix::net::{AddressFamily, SocketType, ipproto, netdevice::name_to_index, socket, sockopt};

use crate::{
    cluster::Cluster,
    harness::{Node, expect},
    overlay::{Mesh, curl},
    pod_network::{HOST_PORT, source_seen_by},
};

/// Has the switch tell all hosts, once, that it is their router for half an hour.
pub fn advertise_router(node: &Node) {
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    // RFC 4861, section 4.2. The kernel fills in the checksum.
    const ADVERTISEMENT: [u8; 16] = [134, 0, 0, 0, 64, 0, 0x07, 0x08, 0, 0, 0, 0, 0, 0, 0, 0];
    let send = || {
        let raw = socket(AddressFamily::INET6, SocketType::RAW, Some(ipproto::ICMPV6)).unwrap();
        sockopt::set_ipv6_multicast_hops(&raw, 255).unwrap();
        let link = name_to_index(&raw, "switch").unwrap();
        UdpSocket::from(raw).send_to(&ADVERTISEMENT, SocketAddrV6::new(ALL_NODES, 0, 0, link)).unwrap();
    };
    node.lab.on_switch(send).unwrap();
}

/// For two nodes on links with an MTU of 1500.
pub fn the_pod_network_works_and_is_repaired(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let mesh = Mesh::start(first, &[first, second]);
    let address = second.host.address();
    expect(second.run("ip -details link show flannel.1"), 0, &[&format!("local {address} dev eth0"), "mtu 1430"]);
    first.sh(&format!("evenkeel kubectl get node n2 -o yaml | grep 'public-ipv6: .*{address}'"));
    second.sh("! nft list table ip evenkeel");
    mesh.reaches_all_from(first, 1430);

    let list = "nft list table ip6 evenkeel";
    second.until(&format!("{list} > table; grep 'dport {HOST_PORT}' table"));
    let host_port_answers = || {
        for node in [first, second] {
            assert_eq!(node.recovers(&curl(address, HOST_PORT)), "mesh-n2");
            let fetch = format!("busybox timeout 5 wget -qO- \"http://[{address}]:{HOST_PORT}/\"");
            assert_eq!(mesh.within(node, &fetch), "mesh-n2");
        }
        // Refused at once, and not left to time out.
        expect(second.run(&curl(Ipv6Addr::LOCALHOST.into(), HOST_PORT)), 7, &[]);
    };
    host_port_answers();

    // With portmap's rules gone, the agent's must take over.
    second.sh("ip6tables -t nat -F CNI-HOSTPORT-DNAT; nft delete table ip6 evenkeel");
    second.sh("echo 0 > /proc/sys/net/ipv6/conf/all/forwarding");
    second.recovers(&format!("{list} | diff table -; grep 1 /proc/sys/net/ipv6/conf/all/forwarding"));
    host_port_answers();
    let listener = second.lab.on_switch(|| TcpListener::bind((SWITCH_V6, 0))).unwrap().unwrap();
    assert_eq!(source_seen_by(&listener, first, "mesh-n2"), address);
    // The next scenario may start a mesh of its own.
    first.kubectl("delete pods -l app=mesh");
}

pub fn the_links_are_repaired(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let mesh = Mesh::start(first, &[first, second]);
    for damage in [
        "ip -6 address flush dev cni0 scope global",
        "ip link set cni0 down",
        "ip link set cni0 mtu 1000",
        "ip link delete cni0",
        "ip link delete flannel.1",
    ] {
        second.sh(damage);
        mesh.reaches_all_from(first, 1430);
    }
    cluster.await_healthy();
}
