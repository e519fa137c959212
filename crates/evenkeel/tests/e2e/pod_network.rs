//! Pods reach the world and the world reaches host ports, whatever is done to the host's rules.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream, UdpSocket},
    time::Duration,
};

use evenkeel_lab::{Init, SWITCH};
use serde_json::{Value, json};

use crate::{
    fixtures::{BUSYBOX, pod},
    harness::{Node, expect, finish, scenarios},
    wait::recovers,
};

pub const HOST_PORT: u16 = 8088;
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// The pod `server`, which answers on a port of its host.
pub fn host_port_pod() -> Value {
    let mut server = pod("server", BUSYBOX, "echo welcome > /tmp/index.html; exec httpd -f -p 8080 -h /tmp");
    server["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": HOST_PORT}]);
    server
}

#[test]
fn pods_and_the_outside_reach_each_other() {
    let node = Node::boot(Init::Plain).with_busybox();
    another_flannel_is_refused(&node);
    node.sh("ip link add eth1 mtu 1300 up type veth peer name far; ip address add 198.51.100.1/24 dev eth1");
    node.up("kind: Node\noverlayInterface: eth1");
    node.apply(&host_port_pod().to_string());
    scenarios!(
        node,
        the_overlay_uses_the_chosen_interface,
        a_host_port_answers_the_outside,
        the_outside_sees_the_nodes_address,
        a_neighbour_cannot_reach_a_host_port_on_loopback,
        rules_and_settings_are_repaired,
        a_host_port_outlasts_a_flush_of_iptables,
        a_forward_policy_of_drop_is_no_obstacle,
        another_provider_gets_the_host_to_itself,
    );
}

const FOREIGN_FLANNEL: &str = "ip link add flannel.1 up type vxlan id 1 dstport 8472
    mkdir -p /run/flannel; echo FLANNEL_MTU=1 > /run/flannel/subnet.env";

fn another_flannel_is_refused(node: &Node) {
    node.sh(FOREIGN_FLANNEL);
    expect(node.try_up(""), 1, &["the link flannel.1", "subnet.env belongs to another flannel"]);
    node.sh("ip link delete flannel.1; rm -r /run/flannel");
    let _socket = node.host.on_network(|| UdpSocket::bind("0.0.0.0:8472")).unwrap().unwrap();
    expect(node.try_up(""), 1, &["UDP port 8472"]);
}

fn the_overlay_uses_the_chosen_interface(node: &Node) {
    expect(node.run("ip -details link show flannel.1"), 0, &["local 198.51.100.1 dev eth1", "mtu 1250"]);
    node.until("evenkeel kubectl get nodes -o yaml | grep -F 'public-ip: 198.51.100.1'");
    assert_eq!(node.until("evenkeel kubectl exec server -- cat /sys/class/net/eth0/mtu"), "1250");
}

fn another_provider_gets_the_host_to_itself(node: &Node) {
    node.up("network: {provider: none}");
    node.recovers("! ip link show flannel.1 && ! nft list table ip evenkeel && ! test -e /run/flannel/subnet.env");
    node.sh(FOREIGN_FLANNEL);
    node.sh("evenkeel reset --yes; ip link show flannel.1; grep MTU=1$ /run/flannel/subnet.env");
}

pub fn a_host_port_answers_the_outside(node: &Node) {
    let address = (node.host.address(), HOST_PORT).into();
    let fetch = || {
        let mut stream = TcpStream::connect_timeout(&address, REPLY_TIMEOUT)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    let answer = recovers("the host port to answer", || node.lab.on_switch(fetch).unwrap());
    assert!(answer.ends_with("welcome\n"), "{answer}");
}

fn the_outside_sees_the_nodes_address(node: &Node) {
    node.until("evenkeel kubectl wait --for=condition=Ready pod/server");
    let listener = node.lab.on_switch(|| TcpListener::bind((SWITCH, 0))).unwrap().unwrap();
    assert_eq!(source_seen_by(&listener, node, "server"), node.host.address());
}

/// The address from which a pod's connection arrives.
pub fn source_seen_by(listener: &TcpListener, admin: &Node, pod: &str) -> IpAddr {
    listener.set_nonblocking(true).unwrap();
    let client =
        admin.start(&format!("evenkeel kubectl exec {pod} -- wget -qO- http://{}", listener.local_addr().unwrap()));
    let (connection, peer) = recovers("the pod to connect", || listener.accept());
    drop(connection);
    finish(client);
    peer.ip()
}

/// portmap alone would forward it.
fn a_neighbour_cannot_reach_a_host_port_on_loopback(node: &Node) {
    node.sh("ip netns add neighbour; ip link add near up type veth peer name eth0 netns neighbour
        ip address add 192.0.2.1/24 dev near
        ip netns exec neighbour sh -ec 'echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet
            ip link set eth0 up; ip address add 192.0.2.2/24 dev eth0; ip route add 127.0.0.1 via 192.0.2.1'");
    let call = |address: &str| format!("ip netns exec neighbour curl -sSf --max-time 1 {address}:{HOST_PORT}");
    node.until(&call("192.0.2.1"));
    expect(node.run(&call("127.0.0.1")), 28, &[]);
    node.sh("ip link delete near; ip netns delete neighbour");
}

fn rules_and_settings_are_repaired(node: &Node) {
    let list = "nft list table ip evenkeel";
    node.until(&format!("{list} > table; grep 'dport {HOST_PORT}' table"));
    for damage in ["delete table ip evenkeel", "flush table ip evenkeel", "insert rule ip evenkeel postrouting return"]
    {
        node.sh(&format!("nft {damage}; echo 0 > /proc/sys/net/ipv4/ip_forward"));
        node.recovers(&format!("{list} | diff table -; grep 1 /proc/sys/net/ipv4/ip_forward"));
    }
    the_outside_sees_the_nodes_address(node);
}

fn a_host_port_outlasts_a_flush_of_iptables(node: &Node) {
    node.sh(&format!("iptables -t nat -S | grep {HOST_PORT}; iptables -t nat -F; iptables -t nat -X"));
    a_host_port_answers_the_outside(node);
    assert_eq!(node.until(&format!("curl -sSf --max-time 5 http://127.0.0.1:{HOST_PORT}/")), "welcome");
}

/// Each of the three can drop a packet that the others accept.
fn a_forward_policy_of_drop_is_no_obstacle(node: &Node) {
    node.sh("iptables-nft -P FORWARD DROP
        iptables-legacy -P FORWARD DROP
        nft 'add table inet site; add chain inet site out { type filter hook forward priority 0; policy drop; }'");
    a_host_port_answers_the_outside(node);
    the_outside_sees_the_nodes_address(node);
    assert_eq!(node.sh("iptables-nft -S FORWARD | grep -c evenkeel-pods"), "2", "iptables must still list its chain");
}
