//! Hosts with no default route, and hosts with a VPN. n1 is a controller and n2 a worker, with the [`servers`].

use evenkeel_lab::{SWITCH, SWITCH_V6};

use crate::{cluster::Cluster, harness::Node, servers};

/// A link that leads nowhere, with a default route in table 52.
pub const VPN: &str = "ip link add vpn0 type veth peer name vpn1; ip link set vpn0 up; ip link set vpn1 up
    ip address add 100.64.0.1/32 dev vpn0; ip route add default dev vpn0 table 52";
/// Prints our routes and rules.
pub const OURS: &str = "{ ip route; ip rule; ip -6 route; ip -6 rule; } | sed -n '/proto 75/p'";

#[track_caller]
fn await_none_of_ours(node: &Node) {
    node.until(&format!("test -z \"$({OURS})\""));
}

#[track_caller]
fn await_interface(node: &Node, address: &str, interface: &str) {
    node.until(&format!("ip route get {address} | grep -F 'dev {interface} '"));
}

pub fn services_are_reached_with_no_default_route(cluster: &Cluster) {
    let nodes = [cluster.node(1), cluster.node(2)];
    for node in nodes {
        assert_eq!(node.sh(OURS), "");
        node.sh("ip route delete default");
    }
    servers::await_sound(cluster);

    let worker = cluster.node(2);
    worker.sh("ip route delete 10.96.0.0/12");
    worker.until("grep -F 'the route 10.96.0.0/12 dev eth0' /var/log/evenkeel/agent.log | grep -F 'was gone'");
    await_interface(worker, "10.96.0.1", "eth0");

    // The operator's route is wider, and still gets the Services.
    worker.sh(&format!("ip route add 10.0.0.0/8 via {SWITCH}"));
    worker.until(&format!("ip route get 10.96.0.1 | grep -F 'via {SWITCH} '"));
    worker.sh("ip route delete 10.0.0.0/8; ip route add blackhole default");
    await_interface(worker, "10.96.0.1", "eth0");

    for node in nodes {
        node.sh(&format!("ip route replace default via {SWITCH}"));
        await_none_of_ours(node);
    }
    servers::await_sound(cluster);
}

pub fn the_clusters_traffic_keeps_its_routes_under_a_vpn(cluster: &Cluster) {
    let worker = cluster.node(2);
    let await_kept = || {
        for (address, interface) in [("10.244.0.1", "flannel.1"), ("10.96.0.1", "eth0"), ("10.77.0.1", "eth0")] {
            await_interface(worker, address, interface);
        }
        await_interface(worker, "203.0.113.1", "vpn0");
        servers::await_sound(cluster);
    };
    worker.sh(&format!("{VPN}; ip rule add pref 5270 lookup 52"));
    await_kept();

    worker.sh("ip rule delete to 10.244.0.0/16");
    worker.until("grep -F 'to 10.244.0.0/16 lookup main` was gone' /var/log/evenkeel/agent.log");

    // wg-quick's rules go ahead of all others, ours included.
    worker.sh("ip rule add not fwmark 51820 table 52; ip rule add table main suppress_prefixlength 0");
    await_kept();
    worker.sh("ip rule delete not fwmark 51820 table 52; ip rule delete table main suppress_prefixlength 0
        ip rule delete pref 5270");
    await_none_of_ours(worker);

    worker.sh("ip rule add pref 0 to 10.96.0.0/11 lookup 52");
    worker.until("{ evenkeel status --local -o json || true; } | grep -F 'priority 0 sends 10.96.0.0/12 to table 52'");
    worker.sh("ip rule delete to 10.96.0.0/11 lookup 52; ip link delete vpn0");
    servers::await_sound(cluster);
}

/// n4 is a worker of a dual-stack cluster.
pub fn ipv6_has_its_own_routes_and_rules(cluster: &Cluster) {
    let worker = cluster.node(4);
    let service = "fd00:96::1";
    worker.sh("ip -6 route delete default");
    await_interface(worker, service, "eth0");
    worker.sh(&format!("ip -6 route add default via {SWITCH_V6}"));
    await_none_of_ours(worker);

    worker.sh(&format!("{VPN}; ip -6 route add default dev vpn0 table 52; ip -6 rule add pref 5270 lookup 52"));
    for address in [service, "fd00:77::1"] {
        await_interface(worker, address, "eth0");
    }
    await_interface(worker, "2001:db8::1", "vpn0");
    worker.until(&format!("test $({OURS} | wc -l) = 3"));
    worker.sh("ip -6 rule delete pref 5270; ip link delete vpn0");
    await_none_of_ours(worker);
    cluster.await_healthy();
}
