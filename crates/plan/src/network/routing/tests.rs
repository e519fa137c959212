use super::*;
use crate::{
    host::facts::Unusable,
    node::preflight::tests::{interface, route},
};

const TO_SERVICES: &str = "the route 10.96.0.0/12 dev eth0 src 192.0.2.1";

fn desired() -> DesiredRouting {
    DesiredRouting {
        pods: vec!["10.244.0.0/16".parse().unwrap()],
        routes_pods: true,
        services: vec!["10.96.0.0/12".parse().unwrap()],
        addresses: vec![[192, 0, 2, 1].into()],
        overlay_interface: None,
        other_controllers: vec![[192, 0, 2, 2].into()],
        is_controller: true,
    }
}

fn unicast(table: u32, destination: &str, link: &str) -> TableRoute {
    TableRoute { table, kind: RouteKind::Unicast, route: route(destination, link) }
}

fn special(table: u32, destination: &str, kind: RouteKind) -> TableRoute {
    TableRoute { table, kind, route: Route { destination: destination.parse().unwrap(), ..Route::default() } }
}

fn lookup(priority: u32, table: u32) -> Rule {
    Rule { priority, table: Some(table), ..Rule::default() }
}

/// A host with its own subnet, and these routes and rules. It has no default route.
fn host(routes: &[TableRoute], rules: &[Rule]) -> ObservedRouting {
    ObservedRouting {
        links: vec![interface("eth0", "192.0.2.1/24"), interface("tun0", "100.64.0.1/32")],
        routes: [&[unicast(MAIN_TABLE, "192.0.2.0/24", "eth0")], routes].concat(),
        rules: [&[lookup(0, LOCAL_TABLE)], rules, &[lookup(32766, MAIN_TABLE), lookup(32767, DEFAULT_TABLE)]].concat(),
    }
}

/// With a default route in the main table, and one into a VPN in table 52.
fn with_vpn(routes: &[TableRoute], rules: &[Rule]) -> ObservedRouting {
    host(&[routes, &[unicast(MAIN_TABLE, "0.0.0.0/0", "eth0"), unicast(52, "0.0.0.0/0", "tun0")]].concat(), rules)
}

/// Also checks that the plan stays the same once it has been carried out.
fn wanted_by(desired: &DesiredRouting, mut observed: ObservedRouting) -> Vec<String> {
    let first = plan(desired, &observed);
    let entries: Vec<_> = first.wanted.iter().map(|(entry, _)| entry.clone()).collect();
    for entry in entries.clone() {
        match entry {
            Entry::Route(route) => {
                observed.routes.push(TableRoute { table: MAIN_TABLE, kind: RouteKind::Unicast, route })
            }
            Entry::Rule(rule) => observed.rules.push(rule),
        }
    }
    observed.rules.sort_by_key(|rule| rule.priority);
    assert_eq!(plan(desired, &observed), first);
    assert!(observed.ours().len() == entries.len() && observed.ours().iter().all(|found| entries.contains(found)));
    let describe = |entry: Entry| match entry {
        Entry::Rule(rule) => format!("{} {}", rule.priority, rule.to),
        route => route.to_string(),
    };
    entries.into_iter().map(describe).collect()
}

fn wanted(observed: ObservedRouting) -> Vec<String> {
    wanted_by(&desired(), observed)
}

#[test]
fn the_services_get_a_route_only_while_no_other_leads_there() {
    assert_eq!(wanted(host(&[], &[])), [TO_SERVICES]);
    assert_eq!(wanted(host(&[special(MAIN_TABLE, "0.0.0.0/0", RouteKind::Reject)], &[])), [TO_SERVICES]);
    assert_eq!(wanted(host(&[unicast(MAIN_TABLE, "10.96.5.0/24", "tun0")], &[])), [TO_SERVICES]);
    for other in [
        unicast(MAIN_TABLE, "0.0.0.0/0", "eth0"),
        unicast(MAIN_TABLE, "0.0.0.0/1", "tun0"),
        unicast(MAIN_TABLE, "10.96.0.0/12", "tun0"),
        unicast(DEFAULT_TABLE, "0.0.0.0/0", "eth0"),
        special(MAIN_TABLE, "10.96.0.0/12", RouteKind::Reject),
    ] {
        assert_eq!(wanted(host(std::slice::from_ref(&other), &[])), [""; 0], "{other:?}");
    }
    assert_eq!(wanted(ObservedRouting { links: Vec::new(), ..host(&[], &[]) }), [""; 0]);
}

#[test]
fn a_controller_calls_its_peers_from_its_own_address() {
    let mut observed = with_vpn(&[], &[]);
    observed.routes[0].route.source = Some([192, 0, 2, 1].into());
    assert_eq!(wanted(observed.clone()), [""; 0]);
    observed.routes[0].route.source = Some([192, 0, 2, 100].into());
    assert_eq!(wanted(observed.clone()), ["the route 192.0.2.2/32 dev eth0 src 192.0.2.1"]);
    assert_eq!(wanted_by(&DesiredRouting { is_controller: false, ..desired() }, observed), [""; 0]);
}

#[test]
fn it_does_so_through_a_gateway_too() {
    let desired = DesiredRouting { other_controllers: vec![[198, 51, 100, 2].into()], ..desired() };
    let mut observed = with_vpn(&[], &[]);
    observed.routes[1].route.gateway = Some([192, 0, 2, 254].into());
    assert_eq!(wanted_by(&desired, observed.clone()), [""; 0]);
    observed.links[0].addresses.insert(0, "192.0.2.100/24".parse().unwrap());
    assert_eq!(wanted_by(&desired, observed), ["the route 198.51.100.2/32 via 192.0.2.254 dev eth0 src 192.0.2.1"]);
}

#[test]
fn pod_traffic_is_not_taken_out_of_a_vpn_that_is_meant_for_it() {
    let part = |table| Rule { priority: 100, to: "10.244.1.0/24".parse().unwrap(), table, ..Rule::default() };
    for rule in [part(Some(52)), part(None), lookup(100, 7)] {
        assert_eq!(wanted(with_vpn(&[unicast(7, "10.244.1.0/24", "tun0")], &[rule])), [""; 0]);
    }
    let per_node = with_vpn(&[unicast(52, "10.244.1.0/24", "tun0")], &[lookup(100, 52)]);
    assert_eq!(wanted(per_node), ["99 10.96.0.0/12", "99 192.0.2.0/24"]);
}

#[test]
fn pods_services_and_nodes_go_ahead_of_a_vpn() {
    let all = ["5269 10.244.0.0/16", "5269 10.96.0.0/12", "5269 192.0.2.0/24"];
    let marked = |rule| Rule { is_selective: true, ..rule };
    let rejects = |priority| Rule { priority, ..Rule::default() };
    let tailscale = [marked(lookup(5210, MAIN_TABLE)), marked(rejects(5250)), lookup(5270, 52)];
    assert_eq!(wanted(with_vpn(&[], &tailscale)), all);
    assert_eq!(wanted(with_vpn(&[], &[rejects(5270)])), all);
    assert_eq!(wanted(with_vpn(&[special(53, "0.0.0.0/0", RouteKind::Reject)], &[lookup(5270, 53)])), all);
    let other_provider = DesiredRouting { routes_pods: false, ..desired() };
    assert_eq!(wanted_by(&other_provider, with_vpn(&[], &tailscale)), all[1..]);
}

#[test]
fn wg_quick_keeps_the_nodes_subnet_by_itself() {
    let rules = [
        Rule { suppress_prefix_length: Some(0), ..lookup(32764, MAIN_TABLE) },
        Rule { is_selective: true, is_inverted: true, ..lookup(32765, 52) },
    ];
    assert_eq!(wanted(with_vpn(&[], &rules)), ["32764 10.244.0.0/16", "32764 10.96.0.0/12"]);
}

#[test]
fn what_is_routed_on_purpose_is_left_alone() {
    let pods = ["99 10.244.0.0/16"];
    let selective = |table| Rule { is_selective: true, ..lookup(100, table) };
    assert_eq!(wanted(with_vpn(&[], &[selective(52)])), pods);
    assert_eq!(wanted(with_vpn(&[special(7, "0.0.0.0/0", RouteKind::Other)], &[selective(7)])), [""; 0]);
    assert_eq!(wanted(with_vpn(&[unicast(7, "100.64.0.2/32", "tun0")], &[lookup(100, 7)])), [""; 0]);
    let only_for = |range: &str| Rule { to: range.parse().unwrap(), ..lookup(100, 52) };
    assert_eq!(wanted(with_vpn(&[], &["192.0.2.0/24", "10.244.0.0/16", "203.0.113.0/24"].map(only_for))), [""; 0]);
    for own in [unicast(52, "192.0.2.2/32", "tun0"), special(52, "192.0.2.0/24", RouteKind::Throw)] {
        assert_eq!(wanted(with_vpn(&[own], &[lookup(100, 52)])), [pods[0], "99 10.96.0.0/12"]);
    }
}

#[test]
fn a_controller_elsewhere_is_kept_only_by_a_route_to_its_network() {
    let desired = DesiredRouting { other_controllers: vec![[198, 51, 100, 2].into()], ..desired() };
    let kept = |routes: &[TableRoute]| wanted_by(&desired, with_vpn(routes, &[lookup(100, 52)]))[2..].to_vec();
    assert_eq!(kept(&[]), ["99 192.0.2.0/24"]);
    assert_eq!(kept(&[unicast(MAIN_TABLE, "198.51.100.0/24", "eth0")]), ["99 192.0.2.0/24", "99 198.51.100.0/24"]);
}

#[test]
fn a_rule_that_nothing_can_precede_is_named() {
    let RoutingPlan { wanted, obstacle } = plan(&desired(), &with_vpn(&[], &[lookup(0, 52)]));
    assert!(wanted.is_empty());
    assert_eq!(
        obstacle.unwrap().message,
        "the routing rule at priority 0 sends 10.244.0.0/16 to table 52, and no rule can go ahead of it"
    );
    assert_eq!(plan(&desired(), &with_vpn(&[], &[lookup(1, 52)])).obstacle, None);
}

/// IPv6 is the primary family, and has two Service ranges.
fn dual_stack() -> (DesiredRouting, ObservedRouting) {
    let mut desired = desired();
    desired.pods.insert(0, "fd00:244::/56".parse().unwrap());
    desired.services.extend(["fd00:96::/112", "fd00:97::/112"].map(|range| range.parse::<IpNet>().unwrap()));
    desired.addresses.insert(0, "2001:db8::1".parse().unwrap());
    desired.other_controllers = vec!["2001:db8::2".parse().unwrap()];
    let mut observed = with_vpn(&[unicast(MAIN_TABLE, "2001:db8::/64", "eth0")], &[]);
    observed.links[0].addresses.push("2001:db8::1/64".parse().unwrap());
    observed.rules.extend([in_ipv6(lookup(0, LOCAL_TABLE)), in_ipv6(lookup(32766, MAIN_TABLE))]);
    (desired, observed)
}

fn in_ipv6(rule: Rule) -> Rule {
    Rule { to: anywhere(IpFamily::V6), ..rule }
}

#[test]
fn each_family_has_its_own_routes_and_rules() {
    let (desired, mut observed) = dual_stack();
    assert_eq!(
        wanted_by(&desired, observed.clone()),
        ["the route fd00:96::/112 dev eth0 src 2001:db8::1", "the route fd00:97::/112 dev eth0 src 2001:db8::1"]
    );
    observed.routes.extend([unicast(MAIN_TABLE, "::/0", "eth0"), unicast(52, "::/0", "tun0")]);
    observed.rules.insert(observed.rules.len() - 1, in_ipv6(lookup(100, 52)));
    assert_eq!(
        wanted_by(&desired, observed),
        ["99 fd00:244::/56", "99 fd00:96::/112", "99 fd00:97::/112", "99 2001:db8::/64"]
    );
}

#[test]
fn a_controller_with_several_ipv6_addresses_calls_its_peers_from_its_own() {
    let (desired, mut observed) = dual_stack();
    observed.routes.push(unicast(MAIN_TABLE, "::/0", "eth0"));
    observed.links[0].unusable.push(("fe80::1".parse().unwrap(), Unusable::LinkLocal));
    assert_eq!(wanted_by(&desired, observed.clone()), [""; 0]);
    let to_peer = ["the route 2001:db8::2/128 dev eth0 src 2001:db8::1"];
    let mut with_temporary = observed.clone();
    with_temporary.links[0].unusable.push(("2001:db8::9999".parse().unwrap(), Unusable::Temporary));
    assert_eq!(wanted_by(&desired, with_temporary), to_peer);
    observed.links[0].addresses.push("2001:db8::3/64".parse().unwrap());
    assert_eq!(wanted_by(&desired, observed), to_peer);
}
