use evenkeel_api::{diagnosis::Diagnosis, membership::Phase};
use evenkeel_config::{Component, Node};

use super::*;
use crate::{
    membership::join_state::tests::membership_view,
    node::preflight::tests::route,
    rollout::{generation::tests::running, node_rollback},
};

const OWN: &str = "192.0.2.1/24";
const FLOATING: &str = "192.0.2.100/24";

/// An address is followed by `dynamic` or `label` if it has a lifetime or a label.
fn host(interfaces: &[(&str, &[&str])]) -> Facts {
    let mut facts = Facts::default();
    for (name, addresses) in interfaces {
        let mut interface = Interface { name: (*name).into(), up: true, ..Interface::default() };
        for text in *addresses {
            let (own, mark) = text.split_once(' ').unwrap_or((text, ""));
            let own: IpNet = own.parse().unwrap();
            interface.addresses.push(own);
            interface.expiring.extend((mark == "dynamic").then_some(own.addr()));
            interface.floating.extend((mark == "label").then_some(own.addr()));
        }
        facts.interfaces.push(interface);
    }
    facts
}

fn eth0(addresses: &[&str]) -> Facts {
    Facts { routes: vec![route("0.0.0.0/0", "eth0")], ..host(&[("eth0", addresses)]) }
}

/// Does what the agent does once these facts have lasted, and says where it moved and after how many seconds.
fn follow(node: &mut NodeState, facts: &Facts) -> Option<String> {
    (node.interface, node.addresses) = noted(node, facts, 0);
    let next = next_move(node, facts)?;
    next.apply(node);
    (node.interface, node.addresses) = noted(node, facts, 0);
    assert_eq!(next_move(node, facts), None);
    Some(format!("{} after {}", next.to, next.delay().as_secs()))
}

fn node_on(addresses: &[&str]) -> NodeState {
    let mut node = running();
    assert_eq!(follow(&mut node, &eth0(addresses)), None);
    node
}

fn change(node: &mut NodeState, document: Node) {
    let serial = node.generations.next_serial();
    let desired = &mut node.generations.desired;
    desired.config.nodes = vec![document];
    desired.document = Some(0);
    desired.serial = serial;
    desired.number += 1;
}

#[test]
fn a_node_follows_its_own_interface_and_no_other() {
    let other: (&str, &[&str]) = ("eth1", &["198.51.100.1/24"]);
    let moved = |interfaces: &[(&str, &[&str])]| follow(&mut node_on(&[OWN]), &host(interfaces));
    assert_eq!(moved(&[("eth0", &["192.0.2.7/24"]), other]).unwrap(), "192.0.2.7 after 5");
    assert_eq!(moved(&[("eth0", &["192.0.2.7/24", OWN])]), None);
    assert_eq!(moved(&[("eth0", &[]), other]), None);
    assert_eq!(moved(&[other]).unwrap(), "198.51.100.1 after 5");
}

#[test]
fn a_node_never_moves_to_the_other_family() {
    let mut node = node_on(&[OWN, "2001:db8::1/64"]);
    assert!(node.addresses.others.is_empty());
    assert_eq!(follow(&mut node, &eth0(&["2001:db8::7/64"])), None);
}

#[test]
fn an_ipv6_node_waits_for_a_tentative_address_and_returns_from_one_that_a_router_gave() {
    let [own, from_router] = ["2001:db8::1/64", "2001:db8::a/64 dynamic"];
    let mut node = running();
    node.identity.address = "2001:db8::1".parse().unwrap();
    assert_eq!(follow(&mut node, &eth0(&[OWN, from_router, own])), None);
    let mut booting = eth0(&[OWN, from_router]);
    booting.interfaces[0].unusable.push((node.identity.address, Unusable::Tentative));
    assert_eq!(follow(&mut node, &booting), None);
    assert_eq!(follow(&mut node, &eth0(&[OWN, from_router])).unwrap(), "2001:db8::a after 60");
    assert_eq!(follow(&mut node, &eth0(&[OWN, from_router, own])).unwrap(), "2001:db8::1 after 5");
    assert_eq!(follow(&mut node, &eth0(&["2001:db8::b/128 dynamic"])).unwrap(), "2001:db8::b after 5");
}

#[test]
fn it_takes_no_address_that_cannot_be_its_own() {
    let mut node = node_on(&[OWN]);
    node.generations.desired.config.cluster.api.extra_names.push("192.0.2.200".into());
    for address in ["169.254.3.4/16", "192.0.2.100/32", "192.0.2.200/24", "10.244.0.9/24"] {
        assert_eq!(follow(&mut node, &host(&[("eth0", &[address])])), None, "{address}");
    }
    assert_eq!(follow(&mut node, &host(&[("eth1", &["192.0.2.200/24"])])), None);
}

#[test]
fn an_address_in_the_config_is_never_given_up() {
    let mut node = node_on(&[OWN]);
    change(&mut node, Node { address: "192.0.2.1".parse().ok(), ..Node::default() });
    assert_eq!(follow(&mut node, &eth0(&["192.0.2.7/24"])), None);
}

#[test]
fn an_address_that_was_beside_its_own_is_the_last_resort_or_none() {
    for floating in ["192.0.2.100/32", "192.0.2.100/32 dynamic", "192.0.2.100/24 label"] {
        assert_eq!(follow(&mut node_on(&[OWN, floating]), &eth0(&[floating])), None, "{floating}");
    }
    let mut node = node_on(&[OWN, FLOATING]);
    assert_eq!(successor_address(&node, &eth0(&[FLOATING])), None);
    assert_eq!(follow(&mut node.clone(), &eth0(&[FLOATING, "192.0.2.7/24"])).unwrap(), "192.0.2.7 after 5");
    assert_eq!(follow(&mut node, &eth0(&[FLOATING])).unwrap(), "192.0.2.100 after 60");
}

#[test]
fn its_own_address_is_regained_however_it_was_left() {
    let mut node = node_on(&[OWN]);
    assert_eq!(follow(&mut node, &eth0(&[FLOATING])).unwrap(), "192.0.2.100 after 5");
    assert_eq!(follow(&mut node, &eth0(&["192.0.2.101/24"])).unwrap(), "192.0.2.101 after 5");
    assert_eq!(follow(&mut node, &eth0(&["192.0.2.101/24", FLOATING, OWN])).unwrap(), "192.0.2.1 after 5");
    assert_eq!(node.addresses.lost, []);
}

#[test]
fn an_address_in_the_extra_names_is_regained_only_if_it_was_there_before() {
    for (is_named_before, expected) in [(true, Some("192.0.2.1 after 5")), (false, None)] {
        let mut node = node_on(&[OWN]);
        let name = |node: &mut NodeState| {
            node.generations.desired.config.cluster.api.extra_names = vec!["192.0.2.1".into()];
        };
        if is_named_before {
            name(&mut node);
        }
        follow(&mut node, &eth0(&[FLOATING])).unwrap();
        name(&mut node);
        for as_a_virtual_ip in ["192.0.2.1/32", "192.0.2.1/24 label"] {
            assert_eq!(follow(&mut node, &eth0(&[FLOATING, as_a_virtual_ip])), None);
        }
        assert_eq!(follow(&mut node, &eth0(&[FLOATING, OWN])).as_deref(), expected);
    }
}

#[test]
fn with_auxiliary_members_only_the_address_in_the_membership_is_regained() {
    let mut node = node_on(&[OWN]);
    node.etcd.local_members.insert(Component::AUXILIARIES[0], Default::default());
    node.cluster.membership_view = Some(membership_view(&node, Phase::Member));
    node.cluster.membership_view.as_mut().unwrap().me.identity = node.identity.clone();
    follow(&mut node, &eth0(&[FLOATING])).unwrap();
    assert_eq!(follow(&mut node.clone(), &eth0(&[FLOATING, OWN])).unwrap(), "192.0.2.1 after 5");

    node.cluster.membership_view.as_mut().unwrap().me.identity = node.identity.clone();
    assert_eq!(follow(&mut node, &eth0(&[FLOATING, OWN])), None);
}

#[test]
fn a_new_lease_is_followed_at_once_and_for_good() {
    let lease = "192.0.2.7/24 dynamic";
    let mut node = node_on(&[OWN, FLOATING, lease]);
    assert_eq!(follow(&mut node, &eth0(&[FLOATING, lease])).unwrap(), "192.0.2.7 after 5");
    assert_eq!(follow(&mut node, &eth0(&[FLOATING, lease, OWN])), None);

    let mut node = node_on(&[OWN, FLOATING]);
    follow(&mut node, &eth0(&[FLOATING])).unwrap();
    assert_eq!(follow(&mut node, &eth0(&[FLOATING, lease])).unwrap(), "192.0.2.7 after 5");
}

#[test]
fn a_former_address_that_comes_back_as_a_floating_one_or_much_later_is_left_alone() {
    let new = "192.0.2.7/24";
    let mut node = node_on(&[OWN]);
    follow(&mut node, &eth0(&[new])).unwrap();
    assert_eq!(follow(&mut node, &eth0(&[new, "192.0.2.1/32"])), None);
    node.addresses = noted(&node, &eth0(&[new]), REGAINED_WITHIN).1;
    assert_eq!(follow(&mut node, &eth0(&[new, OWN])), None);
}

#[test]
fn a_floating_address_that_comes_and_goes_is_stored_once() {
    let node = node_on(&[OWN, FLOATING]);
    for addresses in [&[OWN][..], &[FLOATING, OWN]] {
        assert_eq!(noted(&node, &eth0(addresses), 99), (node.interface.clone(), node.addresses.clone()));
    }
}

#[test]
fn a_change_moves_the_node_and_either_rollback_moves_it_back() {
    let facts = host(&[("eth0", &[OWN]), ("eth1", &["198.51.100.9/32", "198.51.100.1/24"])]);
    let by_address = Node { address: "198.51.100.1".parse().ok(), ..Node::default() };
    let by_interface = Node { interface: Some("eth1".into()), ..Node::default() };
    for document in [by_address, by_interface] {
        let mut node = node_on(&[OWN]);
        change(&mut node, document);
        assert_eq!(follow(&mut node, &facts).unwrap(), "198.51.100.1 after 0");

        let mut confirmed = node.clone();
        confirmed.generations.confirm(confirmed.generations.desired.clone());
        assert_eq!(follow(&mut confirmed, &facts), None);
        confirmed.generations.desired = Generation { serial: 3, ..running().generations.desired };
        assert_eq!(follow(&mut confirmed, &facts).unwrap(), "192.0.2.1 after 0");

        assert!(node_rollback::roll_back(&mut node, 2, Diagnosis::new("bad")));
        assert_eq!(follow(&mut node, &facts).unwrap(), "192.0.2.1 after 0");
    }
}

#[test]
fn a_change_that_the_host_cannot_follow_is_named() {
    let facts = host(&[("eth0", &[FLOATING, OWN]), ("cni0", &["10.244.0.1/24"])]);
    let outcome = |address: &str, interface: Option<&str>| {
        let mut node = running();
        let interface = interface.map(String::from);
        change(&mut node, Node { address: address.parse().ok(), interface, ..Node::default() });
        configured(&node, &facts).map(|chosen| chosen.map_or_else(|problem| problem.message, |to| to.to_string()))
    };
    assert_eq!(outcome("", None), None);
    assert_eq!(outcome("", Some("eth0")).unwrap(), "192.0.2.1");
    assert_eq!(outcome("", Some("eth1")).unwrap(), "there is no interface `eth1`");
    assert_eq!(outcome("192.0.2.9", None).unwrap(), "192.0.2.9 is not an address of this host");
    assert_eq!(outcome("192.0.2.1", Some("cni0")).unwrap(), "192.0.2.1 is not on cni0");
    assert!(outcome("", Some("cni0")).unwrap().contains("inside 10.244.0.0/16"));
}
