use evenkeel_api::membership::Phase;
use evenkeel_config::Datastore;
use serde_json::json;

use super::*;
use crate::{
    host::{facts::Interface, mac::Mac},
    membership::join_state::tests::membership_view,
    network::{
        overlay::tests::dual_stack,
        peers::{Announcement, tests::announcement_of},
    },
    rollout::generation::tests::running,
};

fn ranges(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn at(host: u8, port: u16) -> SocketAddr {
    ([192, 0, 2, host], port).into()
}

fn worker() -> DesiredGuard {
    DesiredGuard {
        node_name: "n1".into(),
        pod_ranges: dual_stack().pods,
        overlay: Some(dual_stack()),
        service_ranges: ranges(&["10.96.0.0/12", "fd00:96::/112"]),
        allowed_to_pods: Vec::new(),
        etcd_ports: Vec::new(),
        allowed_to_etcd: Vec::new(),
    }
}

/// With the main etcd's client port and a datastore's.
fn controller() -> DesiredGuard {
    let etcd_ports =
        [(2379, false), (6666, true)].map(|(port, serves_pods)| EtcdPort { address: at(1, port), serves_pods });
    DesiredGuard { etcd_ports: etcd_ports.into(), ..worker() }
}

/// The other controller is at 192.0.2.2.
fn controllers(phase: Phase) -> Controllers {
    let mut node = running();
    node.identity.address = at(1, 0).ip();
    node.cluster.membership_view = Some(membership_view(&node, phase));
    Controllers::of(&node, None)
}

/// Its tunnel ends on another link than the one with its address.
fn node(number: u8, macs: Option<&str>) -> (String, Announcement) {
    let mut node = Announcement::default().patch(&dual_stack(), [198, 51, 100, number].into()).unwrap();
    node["spec"] = json!({"podCIDRs": [format!("10.244.{number}.0/24"), format!("fd00:244:0:{number}::/64")]});
    let addresses = [format!("192.0.2.{number}"), format!("2001:db8::{number}")];
    node["status"] = json!({"addresses": addresses.map(|address| json!({"type": "InternalIP", "address": address}))});
    if let Some(macs) = macs {
        node["metadata"]["annotations"][nodes::ANNOTATION] = macs.into();
    }
    (format!("n{number}"), announcement_of(&node))
}

fn knowing(desired: &DesiredGuard, nodes: impl IntoIterator<Item = (String, Announcement)>) -> KnownSources {
    let mut known = KnownSources::default();
    known.follow_nodes(desired, &nodes.into_iter().collect());
    known
}

/// The lines of one chain or set.
fn part(table: &str, head: &str) -> Vec<String> {
    let lines = table.lines().map(str::trim).skip_while(|line| *line != format!("{head} {{"));
    lines.skip(1).take_while(|line| *line != "}").map(String::from).collect()
}

#[test]
fn the_tunnel_is_open_to_each_address_of_the_other_nodes_and_never_to_pods() {
    let table =
        worker().table(&controllers(Phase::Member), &knowing(&worker(), [node(1, None), node(3, None)])).unwrap();
    assert_eq!(part(&table, "set nodes-ip")[1], "elements = { 192.0.2.2, 192.0.2.3, 198.51.100.3 }");
    assert_eq!(part(&table, "set nodes-ip6")[1], "elements = { 2001:db8::3 }");
    let from_pods = r#"iifname { "cni0", "flannel.1" } counter name "tunnel" drop"#;
    assert_eq!(
        part(&table, "chain tunnel"),
        [
            r#"iifname "lo" accept"#,
            "@th,64,32 0x8000000 @th,96,24 != 0x1 accept",
            from_pods,
            r#"ip daddr { 10.244.0.0/16 } counter name "tunnel" drop"#,
            r#"ip6 daddr { fd00:244::/56 } counter name "tunnel" drop"#,
            "ip saddr @nodes-ip accept",
            "ip6 saddr @nodes-ip6 accept",
            r#"counter name "tunnel" drop"#,
        ]
    );
    assert_eq!(part(&table, "chain forward")[1..], ["udp dport 8472 @th,96,24 0x1 jump forwarded-tunnel"]);
    assert_eq!(
        part(&table, "chain forwarded-tunnel")[..3],
        ["ip daddr { 10.244.0.0/16 } accept", "ip6 daddr { fd00:244::/56 } accept", from_pods]
    );
}

#[test]
fn a_pods_address_proves_nothing_where_its_node_has_announced_a_mac() {
    let nodes =
        [node(2, Some("02:00:00:00:00:02,x; flush ruleset,ff:ff:ff:ff:ff:ff")), node(4, Some("")), node(6, None)];
    let accepted = |direct_routing| {
        let mut desired = worker();
        desired.overlay.as_mut().unwrap().vxlan.direct_routing = direct_routing;
        let table = desired.table(&Controllers::default(), &knowing(&desired, nodes.clone())).unwrap();
        let rules = part(&table, "chain routed");
        rules[2..rules.len() - 1].to_vec()
    };
    let expected = [
        "ether saddr { 02:00:00:00:00:02 } accept",
        "meta iiftype != ether ip saddr { 10.244.4.0/24, 192.0.2.4/32, 198.51.100.4/32 } accept",
        "meta iiftype != ether ip6 saddr { 2001:db8::4/128, fd00:244:0:4::/64 } accept",
        "ip saddr { 10.244.6.0/24, 192.0.2.6/32, 198.51.100.6/32 } accept",
        "ip6 saddr { 2001:db8::6/128, fd00:244:0:6::/64 } accept",
    ];
    assert_eq!(accepted(true), expected);
    assert_eq!(accepted(false), expected[..3]);
}

#[test]
fn a_node_announces_the_macs_that_its_frames_can_have() {
    let link = |index: u8, bridge| Interface {
        index: index.into(),
        mac: Some(Mac([2, 0, 0, 0, 0, index])),
        bridge,
        ..Interface::default()
    };
    let links = [
        link(1, Some(3)),
        link(2, None),
        link(3, None),
        Interface { veth: true, ..link(4, Some(9)) },
        Interface { mac: None, ..link(5, None) },
    ];
    assert_eq!(nodes::underlay_macs(3, &links), "02:00:00:00:00:03,02:00:00:00:00:01");
    assert_eq!(nodes::underlay_macs(5, &links), "");
}

#[test]
fn allowed_ranges_may_overlap_and_open_only_their_own_part() {
    let desired = DesiredGuard {
        allowed_to_pods: ranges(&["203.0.113.9/24", "203.0.113.0/25", "::/0"]),
        allowed_to_etcd: ranges(&["192.0.2.0/30"]),
        ..controller()
    };
    let table = desired.table(&controllers(Phase::Member), &knowing(&desired, [])).unwrap();
    for chain in ["chain tunnel", "chain routed"] {
        let rules = part(&table, chain);
        assert_eq!(rules[rules.len() - 3..][..2], ["ip saddr { 203.0.113.0/24 } accept", "ip6 saddr { ::/0 } accept"]);
    }
    assert_eq!(
        part(&table, "chain etcd")[1..],
        ["ip saddr { 192.0.2.0/30 } accept", r#"meta l4proto tcp counter name "etcd" reject with tcp reset"#]
    );
}

#[test]
fn etcd_is_open_to_the_controllers_and_a_datastore_also_to_nodes_and_pods() {
    let desired = DesiredGuard { overlay: None, ..controller() };
    let table = desired.table(&controllers(Phase::Admitted), &knowing(&desired, [node(3, None)])).unwrap();
    let connection =
        |to: &str, port, chain| format!("ip daddr {to} tcp dport {port} tcp flags & (syn | ack) == syn jump {chain}");
    assert_eq!(
        part(&table, "chain input")[1..],
        [connection("192.0.2.1", 2379, "etcd"), connection("192.0.2.1", 6666, "datastore")]
    );
    assert_eq!(part(&table, "chain forward")[1..], [2379, 2380].map(|port| connection("192.0.2.2", port, "etcd")));
    assert_eq!(part(&table, "chain etcd")[1], "ip saddr { 192.0.2.2/32 } accept");
    assert!(part(&table, "chain datastore").contains(&"ip saddr @nodes-ip accept".into()));
    assert!(!table.contains("prerouting") && !table.contains("udp"), "{table}");
    assert_eq!(
        DesiredGuard { overlay: None, ..worker() }.table(&controllers(Phase::Member), &KnownSources::default()),
        None
    );
}

#[test]
fn only_the_client_port_of_a_datastore_that_is_not_for_events_serves_pods() {
    let mut cluster = Cluster::default();
    let member: Component = "etcd-events".parse().unwrap();
    let Component::Datastore(name) = member else { unreachable!() };
    let sockets = Sockets { client: at(1, 2479), peer: at(1, 2480) };
    let listening = [sockets.client, ([127, 0, 0, 1], 2479).into(), sockets.peer];
    let for_pods = |cluster: &Cluster, member| {
        Vec::from_iter(EtcdPort::all_of(cluster, member, sockets, listening).iter().map(|port| port.serves_pods))
    };
    assert_eq!(for_pods(&cluster, member), [true, false]);
    assert_eq!(for_pods(&cluster, Component::Etcd), [false, false]);
    cluster.etcd.datastores.insert(name, Datastore { kubernetes_events: true, ..Datastore::default() });
    assert_eq!(for_pods(&cluster, member), [false, false]);
}

#[test]
fn a_controller_that_calls_from_another_address_is_let_in_until_it_is_removed() {
    let controllers = controllers(Phase::Member);
    let key = *controllers.keys.first().unwrap();
    let mut known = knowing(&controller(), []);
    let unchanged = known.clone();
    known.follow_controllers(&controllers, &[(key, at(2, 0).ip()), (Sha256([7; 32]), at(66, 0).ip())].into());
    assert_eq!(known, unchanged);

    known.follow_controllers(&controllers, &[(key, at(102, 0).ip())].into());
    let mut restarted: KnownSources = serde_json::from_value(json!(known)).unwrap();
    restarted.follow_controllers(&controllers, &BTreeMap::new());
    let table = controller().table(&controllers, &restarted).unwrap();
    assert_eq!(part(&table, "chain etcd")[1], "ip saddr { 192.0.2.2/32, 192.0.2.102/32 } accept");
    restarted.follow_controllers(&Controllers::default(), &BTreeMap::new());
    assert_eq!(restarted, unchanged);
}

#[test]
fn a_new_node_starts_closed_and_an_upgraded_one_first_lists_the_nodes() {
    let mut node = running();
    node.generations.last_good = Some(node.generations.desired.clone());
    let table =
        |node: &NodeState| controller().table(&controllers(Phase::Member), &KnownSources::initial(node)).unwrap();
    let upgraded = table(&node);
    assert!(upgraded.contains("dport 2379"), "{upgraded}");
    assert!(
        ["dport 8472", "jump routed", "dport 6666", "@nodes"].iter().all(|rule| !upgraded.contains(rule)),
        "{upgraded}"
    );
    node.generations.last_good = None;
    assert!(["dport 8472", "jump routed", "dport 6666"].iter().all(|rule| table(&node).contains(rule)));
}

#[test]
fn packets_to_the_clusters_ranges_and_from_its_pods_addresses_are_checked() {
    let table = worker().table(&Controllers::default(), &knowing(&worker(), [])).unwrap();
    assert_eq!(
        part(&table, "chain prerouting")[2..],
        [
            "ip daddr { 10.96.0.0/12, 10.244.0.0/16 } jump routed",
            "ip6 daddr { fd00:96::/112, fd00:244::/56 } jump routed",
            "ip saddr { 10.244.0.0/16 } jump routed",
            "ip6 saddr { fd00:244::/56 } jump routed",
        ]
    );
}
