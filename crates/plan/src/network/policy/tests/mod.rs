mod agreement;
mod generate;
mod nftables;

use std::net::IpAddr;

use evenkeel_api::network_policy::{Change, NamespacedName, Pod, Protocol};
use serde_json::{Value, json};

use self::nftables::Nftables;
use super::{
    CLUSTER_DNS, Compiler, Link, Owner,
    reference::{Connection, End},
};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn name(namespace: &str, name: &str) -> NamespacedName {
    NamespacedName { namespace: namespace.into(), name: name.into() }
}

fn link(name: &NamespacedName, pod: &Pod) -> Link {
    let owner = Owner::Pod { name: name.clone(), uid: pod.uid.clone() };
    Link { name: format!("v{}", pod.uid), addresses: pod.addresses.clone(), owner }
}

fn pod(app: &str, address: &str) -> Pod {
    let labels = [("app".into(), app.into())].into();
    Pod { uid: format!("u-{app}"), labels, addresses: vec![ip(address)], ports: Vec::new() }
}

fn connection(from: &str, to: &str) -> Connection<'static> {
    let [from, to] = [from, to].map(|address| End { address: ip(address), pod: None });
    Connection { from, to, protocol: Protocol::Tcp, port: 80 }
}

struct Node {
    compiler: Compiler,
    tables: Nftables,
}

impl Node {
    fn new(number: usize) -> Self {
        let subnets = [format!("10.244.{number}.0/24"), format!("fd00:244:0:{number}::/64")];
        let compiler = Compiler::new(&subnets.map(|subnet| subnet.parse().unwrap()), ip("10.96.0.1"));
        Self { compiler, tables: Nftables::default() }
    }

    /// Node 0, with the pod `db`. Only the pod `web` may call it, which is on node 1.
    fn of_shop() -> Self {
        let mut node = Self::new(0);
        node.allow("db", "web");
        node.set_pod("web", pod("web", "10.244.1.5"));
        node.set_pod("db", pod("db", "10.244.0.5"));
        node.compiler.set_links(vec![link(&name("shop", "db"), &pod("db", "10.244.0.5"))]);
        node.commit();
        node
    }

    fn commit(&mut self) -> String {
        let commands = self.compiler.take_commands();
        self.tables.run(&commands);
        commands
    }

    fn set_pod(&mut self, pod_name: &str, pod: Pod) {
        self.compiler.apply(Change::Pod(name("shop", pod_name), Some(pod)));
    }

    fn set_policy(&mut self, policy_name: &str, spec: Value) {
        self.compiler.apply(Change::Policy(name("shop", policy_name), serde_json::from_value(spec).unwrap()));
    }

    fn allow(&mut self, server: &str, client: &str) {
        let [own, peer] = [server, client].map(|app| json!({"matchLabels": {"app": app}}));
        self.set_policy(server, json!({"podSelector": own, "ingress": [{"from": [{"podSelector": peer}]}]}));
    }

    fn allows(&mut self, from: &str, to: &str) -> bool {
        self.commit();
        self.tables.allows(&connection(from, to), true)
    }
}

#[test]
fn a_label_change_touches_one_element_and_a_packet_meets_only_its_own_policies() {
    let mut node = Node::of_shop();
    for number in 0..200 {
        let app = format!("app-{number}");
        node.allow(&app, &app);
        node.set_pod(&app, pod(&app, &format!("10.244.2.{number}")));
    }
    node.commit();
    let rules = node.tables.rules(&connection("10.244.1.5", "10.244.0.5"), true);
    assert_eq!(rules.map(|chain| chain.map(Vec::len)), [None, Some(2)]);

    node.set_pod("web", pod("other", "10.244.1.5"));
    assert_eq!(node.commit(), "delete element inet evenkeel-policy set-1 { 10.244.1.5 }\n");
    node.set_pod("web", pod("yet-another", "10.244.1.5"));
    node.allow("db", "web");
    assert_eq!(node.commit(), "");
}

#[test]
fn a_rules_lists_of_peers_and_ports_do_not_multiply() {
    let mut node = Node::of_shop();
    let peers = Vec::from_iter((0..1000).map(|it| json!({"podSelector": {"matchLabels": {"app": format!("a{it}")}}})));
    let ports = Vec::from_iter((1..1000).flat_map(|it| [json!({"port": format!("p{it}")}), json!({"port": 2 * it})]));
    node.set_policy("db", json!({"ingress": [{"from": peers, "ports": ports}]}));
    node.set_pod("last", pod("a999", "10.244.1.9"));
    assert!(node.allows("10.244.1.9", "10.244.0.5") && !node.allows("10.244.1.5", "10.244.0.5"));
    let rules = node.tables.rules(&connection("10.244.1.9", "10.244.0.5"), true);
    assert_eq!(rules[1].map(Vec::len), Some(3));
}

#[test]
fn a_pod_that_the_api_has_not_told_of_is_isolated_and_inherits_nothing() {
    let mut node = Node::of_shop();
    assert!(node.allows("10.244.1.5", "10.244.0.5") && node.allows("10.244.0.5", "192.0.2.7"));
    let successor = Pod { uid: "u-2".into(), ..pod("db", "10.244.0.5") };
    for namespace in ["shop", "one-with-no-known-policy"] {
        node.compiler.set_links(vec![link(&name(namespace, "db"), &successor)]);
        assert!(!node.allows("10.244.1.5", "10.244.0.5") && !node.allows("10.244.0.5", "192.0.2.7"));
        assert_eq!(node.tables.elements("links-ip"), [r#""vu-2" . 10.244.0.5"#].into());
    }
    node.compiler.set_links(vec![link(&name("shop", "db"), &successor)]);
    node.set_pod("db", Pod { addresses: Vec::new(), ..successor });
    assert!(node.allows("10.244.1.5", "10.244.0.5"), "it need not wait for its status");
}

#[test]
fn a_static_pod_with_no_mirror_pod_is_isolated_only_where_a_policy_could_select_it() {
    let mut node = Node::of_shop();
    let static_pod = Pod { uid: "5d41".into(), ..pod("x", "10.244.0.6") };
    for (namespace, is_open) in [("shop", false), ("elsewhere", true)] {
        node.compiler.set_links(vec![link(&name(namespace, "x"), &static_pod)]);
        assert_eq!(node.allows("10.244.0.6", "192.0.2.7"), is_open, "{namespace}");
    }
}

#[test]
fn the_senders_node_stops_a_pod_that_has_the_address_of_an_allowed_one() {
    let mut sender = Node::new(1);
    sender.allow("db", "web");
    sender.set_pod("db", pod("db", "10.244.0.5"));
    for (app, is_allowed) in [("web", true), ("successor", false)] {
        // The status of `web` goes on showing the address.
        sender.set_pod(app, pod(app, "10.244.1.5"));
        sender.compiler.set_links(vec![link(&name("shop", app), &pod(app, "10.244.1.5"))]);
        assert_eq!(sender.allows("10.244.1.5", "10.244.0.5"), is_allowed, "{app}");
    }
}

#[test]
fn an_address_that_two_pods_of_another_node_show_is_neithers() {
    let mut node = Node::of_shop();
    node.set_pod("successor", pod("other", "10.244.1.5"));
    assert!(!node.allows("10.244.1.5", "10.244.0.5"));
    node.compiler.apply(Change::Pod(name("shop", "successor"), None));
    assert!(node.allows("10.244.1.5", "10.244.0.5"));
}

#[test]
fn only_a_link_with_a_plain_name_is_bound_and_only_to_addresses_that_are_its_alone() {
    let mut node = Node::new(0);
    let probe =
        |name: &str, address| Link { name: name.into(), addresses: vec![ip(address)], owner: Owner::Unrestricted };
    node.compiler.set_links(vec![
        probe("veth-evenkeel", "10.244.0.254"),
        probe("veth*", "10.244.0.2"),
        probe("a\" }", "10.244.0.3"),
        probe("foreign", "10.244.1.2"),
        probe("twin1", "10.244.0.4"),
        probe("twin2", "10.244.0.4"),
    ]);
    node.commit();
    assert_eq!(node.tables.elements("links-ip"), [r#""veth-evenkeel" . 10.244.0.254"#].into());
    assert_eq!(node.tables.elements("multicast-links"), [r#""veth-evenkeel""#].into());
    assert!(Node::of_shop().tables.elements("multicast-links").is_empty());
}

#[test]
fn no_text_from_the_api_reaches_nft() {
    let bad = "x; flush ruleset";
    let mut node = Node::of_shop();
    let peers = json!([{"podSelector": {"matchLabels": {"app": bad}}}, {"ipBlock": {"cidr": bad}}, {}]);
    let ports = json!([{"port": bad}, {"port": 90, "endPort": 80}]);
    node.set_policy(bad, json!({"ingress": [{"from": peers, "ports": ports}]}));
    node.set_pod(bad, pod(bad, "10.244.1.6"));
    assert!(!node.compiler.whole().contains("ruleset"));
}

#[test]
fn only_coredns_in_its_own_namespace_is_let_through_to_the_api() {
    let (namespace, (key, value)) = CLUSTER_DNS;
    assert_eq!(CLUSTER_DNS, (crate::kubernetes::objects::NAMESPACE, crate::kubernetes::objects::dns::LABEL));
    let mut node = Node::new(0);
    let mut links = Vec::new();
    for (namespace, app, address) in [(namespace, "dns", "10.244.0.2"), ("shop", "fake", "10.244.0.3")] {
        let pod = Pod { labels: [(key.into(), value.into())].into(), ..pod(app, address) };
        links.push(link(&name(namespace, app), &pod));
        node.compiler.apply(Change::Pod(name(namespace, app), Some(pod)));
    }
    node.compiler.set_links(links);
    node.commit();
    assert_eq!(node.tables.elements("cluster-dns-ip"), ["10.244.0.2"].into());
}

#[test]
fn the_last_policy_takes_its_chains_and_sets_with_it() {
    let mut node = Node::of_shop();
    assert!(node.compiler.has_policies());
    node.set_policy("db", Value::Null);
    assert!(node.allows("192.0.2.7", "10.244.0.5") && !node.compiler.has_policies());
    assert_eq!(node.tables.size()[..2], [0, 0]);
    assert!(node.tables.elements("set-1").is_empty());
}
