//! Hosts that come to have another address.

use std::net::Ipv4Addr;

use evenkeel_testkit::network_faults;

use crate::{cluster::Cluster, harness::Node};

/// Returns the new address. The next boot gives the host its first one again.
pub fn renumber(node: &Node) -> Ipv4Addr {
    move_to(node, Ipv4Addr::from(node.host.address().to_bits() + 100))
}

fn move_to(node: &Node, new: Ipv4Addr) -> Ipv4Addr {
    network_faults::change_address(&node.host, new).unwrap();
    new
}

fn cycle_the_power(node: &Node) {
    node.host.power_off().unwrap();
    node.host.power_on().unwrap();
}

/// With no command that changes anything.
#[track_caller]
fn await_at(node: &Node, address: Ipv4Addr, admin: &Node) {
    node.recovers(&format!("evenkeel status --local | grep -F '({address}) is healthy'"));
    let name = node.name();
    let internal = r#"{.status.addresses[?(@.type=="InternalIP")].address}"#;
    let public = r"{.metadata.annotations.flannel\.alpha\.coreos\.com/public-ip}";
    admin.recovers(&format!(
        "test \"$(evenkeel kubectl get node {name} -o jsonpath='{internal} {public}')\" = '{address} {address}'"
    ));
    // The API server checks the kubelet's certificate against the address.
    admin.recovers(&format!("evenkeel kubectl get --raw /api/v1/nodes/{name}/proxy/healthz"));
}

#[track_caller]
fn await_peer_url(node: &Node, address: Ipv4Addr) {
    let pki = "/var/lib/evenkeel/pki";
    node.recovers(&format!(
        "/var/lib/evenkeel/bin/etcdctl --endpoints https://{address}:2379 --cacert {pki}/etcd-ca.crt \
         --cert {pki}/etcd-peer.crt --key {pki}/etcd-peer.key member list | grep 'https://{address}:2380'"
    ));
}

pub fn a_single_node_follows_its_address(node: &Node) {
    node.kubectl("create service nodeport moving --tcp 80:8080 --node-port 30080");
    node.kubectl("set selector service moving app=web");
    let new = renumber(node);
    await_at(node, new, node);
    await_peer_url(node, new);
    node.kubectl("get configmap created-with");
    node.recovers(&format!("curl -sS --fail --max-time 5 http://{new}:30080"));
}

pub fn a_single_node_boots_with_another_address(node: &Node) {
    cycle_the_power(node);
    await_at(node, node.host.address(), node);
    await_peer_url(node, node.host.address());
}

/// n2 is a controller, and n4 a worker.
pub fn a_controller_and_a_worker_follow_their_addresses(cluster: &Cluster) {
    let admin = cluster.node(1);
    let movers = [cluster.node(2), cluster.node(4)];
    let members = || admin.etcd_members().into_iter().map(|member| member.id).collect::<Vec<_>>();
    let before = members();
    let addresses = movers.map(renumber);
    for (node, new) in movers.into_iter().zip(addresses) {
        await_at(node, new, admin);
    }
    await_peer_url(movers[0], addresses[0]);
    cluster.await_healthy();
    for node in movers.iter() {
        node.recovers("evenkeel check");
    }

    movers.into_iter().for_each(cycle_the_power);
    for node in movers.iter() {
        await_at(node, node.host.address(), admin);
    }
    await_peer_url(movers[0], movers[0].host.address());
    cluster.await_healthy();
    assert_eq!(members(), before);
}

/// As after a power cut in a network with DHCP. Neither evenkeel nor etcd lets two members have one address.
pub fn two_controllers_swap_their_addresses(cluster: &Cluster) {
    let [admin, second, third] = [1, 2, 3].map(|number| cluster.node(number));
    let moves = [(second, third.host.address()), (third, second.host.address())];
    for (node, new) in moves.iter() {
        move_to(node, *new);
    }
    for (node, new) in moves {
        await_at(node, new, admin);
        node.recovers(&format!("{} member list | grep -F '{}, https://{new}:2380'", admin.etcdctl(), node.name()));
    }
    cluster.await_healthy();
}
