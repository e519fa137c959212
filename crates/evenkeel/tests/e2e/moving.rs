//! Hosts that come to have another address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use evenkeel_lab::{Init, SWITCH, SWITCH_V6, Spec};
use evenkeel_testkit::network_faults;

use crate::{
    cluster::{Cluster, TIMEOUT},
    harness::{Node, expect, scenarios},
    routing, servers,
};

/// As under Vagrant: the default route leaves by a link on which every host has the same address.
const BEHIND_NAT: &str = "ip link add nat0 type veth peer name nat1; ip link set nat0 up; ip link set nat1 up
    ip address add 10.0.2.15/24 dev nat0; ip route replace default via 10.0.2.2";
/// Without it, the kernel deletes a subnet's other addresses along with the first.
const PROMOTE_SECONDARIES: &str = "echo 1 > /proc/sys/net/ipv4/conf/eth0/promote_secondaries";

/// Returns the new address. The next boot gives the host its first one again.
pub fn renumber(node: &Node) -> IpAddr {
    move_to(node, spare_address(node))
}

fn spare_address(node: &Node) -> IpAddr {
    beside(node.host.address())
}

fn beside(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() + 100).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() + 0x100).into(),
    }
}

fn move_to(node: &Node, new: IpAddr) -> IpAddr {
    network_faults::change_address(&node.host, new).unwrap();
    new
}

fn cycle_the_power(node: &Node) {
    node.host.power_off().unwrap();
    node.host.power_on().unwrap();
}

/// With no command that changes anything.
#[track_caller]
fn await_at(node: &Node, address: IpAddr, admin: &Node) {
    node.recovers(&format!("evenkeel status --local | grep -E '[(]{address}(, .*)?[)] is healthy'"));
    let name = node.name();
    let internal = r#"{.status.addresses[?(@.type=="InternalIP")].address}"#;
    let suffix = if address.is_ipv6() { "v6" } else { "" };
    let public = format!(r"{{.metadata.annotations.flannel\.alpha\.coreos\.com/public-ip{suffix}}}");
    admin.recovers(&format!(
        "evenkeel kubectl get node {name} -o jsonpath='{public} {internal}' | grep -E '^{address} {address}( |$)'"
    ));
    // The API server checks the kubelet's certificate against the address.
    admin.recovers(&format!("evenkeel kubectl get --raw /api/v1/nodes/{name}/proxy/healthz"));
}

#[track_caller]
fn await_peer_url(node: &Node, address: IpAddr) {
    let pki = "/var/lib/evenkeel/pki";
    let [client, peer] = [2379, 2380].map(|port| SocketAddr::new(address, port));
    node.recovers(&format!(
        "/var/lib/evenkeel/bin/etcdctl --endpoints 'https://{client}' --cacert {pki}/etcd-ca.crt \
         --cert {pki}/etcd-peer.crt --key {pki}/etcd-peer.key member list | grep -F 'https://{peer}'"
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

/// The cluster is dual-stack with IPv4 first, and its last node is a worker.
pub fn a_worker_follows_its_secondary_address(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.members().pop().unwrap();
    let [first, second] = [worker.host.address(), worker.host.ipv6_address().into()];
    let await_secondary = |address: IpAddr| {
        let internal = r#"{.status.addresses[?(@.type=="InternalIP")].address}"#;
        let get = format!("evenkeel kubectl get node {} -o jsonpath='{internal}'", worker.name());
        admin.recovers(&format!("test \"$({get})\" = '{first} {address}'"));
        admin.recovers(&format!("evenkeel node list -o json | grep -F '\"{address}\"'"));
    };
    worker.sh(&format!("ip address del {second}/64 dev eth0"));
    worker.recovers("evenkeel status --local 2>&1 | grep -F \"has lost the node's IPv6 address\"");
    let new = beside(second);
    worker.sh(&format!("ip address add {new}/64 dev eth0; ip route replace default via {SWITCH_V6}"));
    await_secondary(new);
    worker.sh(&format!("ip address add {second}/64 dev eth0 nodad; ip address del {new}/64 dev eth0"));
    await_secondary(second);
    cluster.await_healthy();
}

/// The cluster has IPv6 alone, and n1 is its only controller.
pub fn a_worker_follows_its_ipv6_address(cluster: &Cluster) {
    let [admin, worker] = [1, 2].map(|number| cluster.node(number));
    await_at(worker, renumber(worker), admin);
    cluster.await_healthy();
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

/// n2 is a worker, and the cluster has the [`servers`].
pub fn a_node_keeps_its_address_beside_a_floating_one(cluster: &Cluster) {
    let worker = cluster.node(2);
    let own = worker.host.address();
    let floating = spare_address(worker);
    worker.sh(&format!("{PROMOTE_SECONDARIES}; ip address add {floating}/24 dev eth0"));
    worker.until(&format!("grep -F '\"{floating}\"' /var/lib/evenkeel/node/node.json"));
    // The pause is the fault. The agent that starts during it has never seen both addresses.
    worker.sh(&format!(
        "ip address del {own}/24 dev eth0; systemctl restart --no-block evenkeel; sleep 20
        ip address add {own}/24 dev eth0; ip address del {floating}/24 dev eth0; ip route replace default via {SWITCH}"
    ));
    await_at(worker, own, cluster.node(1));
    expect(worker.run(&format!("grep -F 'moves from {own} to {floating}' /var/log/evenkeel/agent.log")), 1, &[]);
    servers::await_sound(cluster);
}

#[test]
#[ignore = "a long variation: the hosts' first choice of address is wrong"]
fn hosts_that_share_their_default_routes_address_become_a_cluster() {
    let cluster = Cluster::boot(Spec { hosts: 2, init: Init::Plain, ..Spec::default() });
    let [first, second] = [1, 2].map(|number| cluster.node(number));
    for node in [first, second] {
        node.sh(BEHIND_NAT);
    }
    expect(first.up(""), 0, &["n1 (10.0.2.15)"]);
    first.kubectl("create configmap before-the-move");
    let cause = "a controller at 10.0.2.15, and this host has that address too";
    expect(second.try_join(&cluster.token("")), 1, &[cause, "`address` or `interface`", "nothing was changed"]);

    let address = first.host.address();
    expect(first.up("{kind: Node, interface: eth0}"), 0, &[&format!("n1 ({address})")]);
    await_at(first, address, first);
    await_peer_url(first, address);
    assert!(first.sh("evenkeel kubeconfig").contains(&format!("https://{address}:6443")));
    first.sh("(umask 077; evenkeel kubeconfig > admin.yaml)");
    first.kubectl("--kubeconfig admin.yaml get configmap before-the-move");

    let token = cluster.token("");
    second.host.write("/root/node.yaml", "{kind: Node, interface: nat0}").unwrap();
    expect(second.try_join(&format!("{token} -c node.yaml")), 1, &["a controller's host has that address too"]);
    expect(second.join(&token), 0, &[&format!("Joining at {}", second.host.address())]);
    await_at(second, second.host.address(), first);

    second.sh(&format!("ip route delete default; {}; ip rule add pref 5270 lookup 52", routing::VPN));
    second.until(&format!("test $({} | wc -l) = 4", routing::OURS));
    second.sh("evenkeel reset --yes");
    assert_eq!(second.sh(routing::OURS), "");
    second.sh("ip rule | grep '^5270:'; ip route show table 52 | grep default");
}

#[test]
#[ignore = "a long variation: each role moves, in each way"]
fn the_nodes_of_a_running_cluster_move_and_come_back() {
    let cluster = Cluster::boot(Spec { hosts: 4, init: Init::Systemd, ..Spec::default() });
    // Neither a host with no default route nor a floating address that is listed first misleads `up`.
    let first = cluster.node(1);
    let own = first.host.address();
    first.sh(&format!(
        "ip address flush dev eth0; ip address add {}/24 dev eth0 label eth0:vip; ip address add {own}/24 dev eth0",
        spare_address(first)
    ));
    expect(first.up("{kind: Node, interface: eth0}"), 0, &[&format!("n1 ({own})")]);
    first.until("curl -sk --max-time 5 https://10.96.0.1/livez");
    scenarios!(
        cluster.grown_to(3, 1),
        a_controller_regains_its_address_across_a_restart_of_its_agent,
        a_controller_moves_with_up_and_a_worker_with_apply,
        a_move_that_fails_is_rolled_back,
    );
}

/// The floating address comes only after the node's own has gone, so the node takes it for a new one.
fn a_controller_regains_its_address_across_a_restart_of_its_agent(cluster: &Cluster) {
    let [admin, mover] = [1, 3].map(|number| cluster.node(number));
    let own = mover.host.address();
    await_at(mover, renumber(mover), admin);
    mover.sh(&format!("systemctl stop evenkeel; ip address add {own}/24 dev eth0; systemctl start evenkeel"));
    await_at(mover, own, admin);
    await_peer_url(mover, own);
    cluster.await_healthy();
}

/// Each keeps its old address too, which stays the first of the subnet.
fn a_controller_moves_with_up_and_a_worker_with_apply(cluster: &Cluster) {
    let [admin, controller, worker] = [1, 2, 4].map(|number| cluster.node(number));
    let members = || Vec::from_iter(admin.etcd_members().into_iter().map(|member| member.id));
    let before = members();
    for (mover, operator, verb) in [(controller, controller, "up"), (worker, admin, "apply")] {
        let new = spare_address(mover);
        mover.sh(&format!("ip address add {new}/24 dev eth0"));
        let document = format!("{{kind: Node, name: {}, address: {new}}}", mover.name());
        operator.host.write("/root/node.yaml", &document).unwrap();
        operator.sh(&format!("evenkeel {verb} -c node.yaml {TIMEOUT}"));
        await_at(mover, new, admin);
        cluster.await_healthy();
        mover.recovers("evenkeel check");
    }
    let new = spare_address(controller);
    await_peer_url(controller, new);
    controller.until(&format!("ip route get {} | grep -F 'src {new} '", admin.host.address()));
    assert!(admin.sh("evenkeel kubeconfig").contains(&format!("https://{new}:6443")));
    assert_eq!(members(), before);
}

fn a_move_that_fails_is_rolled_back(cluster: &Cluster) {
    let [admin, worker] = [1, 4].map(|number| cluster.node(number));
    let apply = |settings: &str| {
        admin.host.write("/root/node.yaml", format!("{{kind: Node, name: n4, {settings}}}")).unwrap();
        admin.run(&format!("evenkeel apply -c node.yaml --yes {TIMEOUT}"))
    };
    expect(apply("address: 10.77.0.99"), 1, &["10.77.0.99 is not an address of this host"]);
    let bad_flag = "components: {kubelet: {args: {--no-such-flag: 1}}}";
    expect(apply(&format!("address: {}, {bad_flag}", worker.host.address())), 1, &["no-such-flag"]);
    await_at(worker, spare_address(worker), admin);
    cluster.await_healthy();
}
