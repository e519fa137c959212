//! Hosts that come to have another address.

use std::net::Ipv4Addr;

use evenkeel_lab::SWITCH;

use crate::{cluster::Cluster, harness::Node};

/// Returns the new address. The next boot gives the host its first one again.
fn renumber(node: &Node) -> Ipv4Addr {
    let old = node.host.address();
    let new = Ipv4Addr::from(old.to_bits() + 100);
    node.sh(&format!(
        "ip address del {old}/24 dev eth0; ip address add {new}/24 dev eth0; ip route add default via {SWITCH}"
    ));
    new
}

fn reboot(node: &Node) {
    node.host.power_off().unwrap();
    node.host.power_on().unwrap();
}

/// With no command that changes anything.
#[track_caller]
fn await_at(node: &Node, address: Ipv4Addr, admin: &Node) {
    node.until(&format!("evenkeel status --local | grep -F '({address}) is healthy'"));
    let (name, internal) = (node.name(), r#"{.status.addresses[?(@.type=="InternalIP")].address}"#);
    let public = r"{.metadata.annotations.flannel\.alpha\.coreos\.com/public-ip}";
    admin.until(&format!(
        "test \"$(evenkeel kubectl get node {name} -o jsonpath='{internal} {public}')\" = '{address} {address}'"
    ));
    // The API server checks the kubelet's certificate against the address.
    admin.until(&format!("evenkeel kubectl get --raw /api/v1/nodes/{name}/proxy/healthz"));
}

#[track_caller]
fn await_peer_url(node: &Node, address: Ipv4Addr) {
    let pki = "/var/lib/evenkeel/pki";
    node.until(&format!(
        "/var/lib/evenkeel/bin/etcdctl --endpoints https://{address}:2379 --cacert {pki}/etcd-ca.crt \
         --cert {pki}/etcd-peer.crt --key {pki}/etcd-peer.key member list | grep 'https://{address}:2380'"
    ));
}

pub fn a_single_node_follows_its_address(node: &Node) {
    let new = renumber(node);
    await_at(node, new, node);
    await_peer_url(node, new);
    node.kubectl("get configmap founded-with");
}

pub fn a_single_node_boots_with_another_address(node: &Node) {
    reboot(node);
    await_at(node, node.host.address(), node);
    await_peer_url(node, node.host.address());
}

/// n2 is a controller, and n4 a worker.
pub fn a_controller_and_a_worker_follow_their_addresses(cluster: &Cluster) {
    let (admin, movers) = (cluster.node(1), [cluster.node(2), cluster.node(4)]);
    let members = || admin.etcd_members().into_iter().map(|member| member.id).collect::<Vec<_>>();
    let before = members();
    for (node, new) in movers.into_iter().zip(movers.map(renumber)) {
        await_at(node, new, admin);
    }
    await_peer_url(movers[0], Ipv4Addr::from(movers[0].host.address().to_bits() + 100));
    cluster.await_healthy();
    movers.iter().for_each(|node| drop(node.until("evenkeel check")));

    movers.into_iter().for_each(reboot);
    movers.iter().for_each(|node| await_at(node, node.host.address(), admin));
    await_peer_url(movers[0], movers[0].host.address());
    cluster.await_healthy();
    assert_eq!(members(), before);
}
