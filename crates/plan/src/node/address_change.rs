//! What a node does when its host has lost the node's address.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use evenkeel_api::node_state::NodeState;
use evenkeel_config::Cluster;

use super::identity::{default_address, usable};
use crate::host::facts::{Facts, Interface};

/// How long the agent watches a new address before it moves. During a boot, addresses come and go.
pub const SETTLES_WITHIN: Duration = Duration::from_secs(5);

/// The interface that has the node's address.
pub fn interface_in<'a>(node: &NodeState, facts: &'a Facts) -> Option<&'a String> {
    let has_address = |interface: &&Interface| usable(interface).any(|own| own == node.identity.address);
    facts.interfaces.iter().find(has_address).map(|interface| &interface.name)
}

/// The address to move to, if the node's own is gone and one has clearly taken its place. Only the facts'
/// interfaces and routes are read.
///
/// While the old interface is there, no other counts: its cable or its DHCP server may only be late.
pub fn successor_address(node: &NodeState, facts: &Facts) -> Option<Ipv4Addr> {
    let document = node.generations.desired.node();
    if facts.has_address(node.identity.address.into()) || document.is_some_and(|document| document.address.is_some()) {
        return None;
    }
    let named = document.and_then(|document| document.interface.as_ref());
    let Some(interface) = named.or(node.interface.as_ref()).and_then(|name| facts.interface(name)) else {
        return if named.is_none() { default_address(facts) } else { None };
    };
    let has_default_route =
        facts.default_route().is_some_and(|route| route.interface.as_ref() == Some(&interface.name));
    // A lone /32 with no route is more likely an address that floats between hosts.
    let is_own = |address: &Ipv4Addr| {
        interface.addresses.iter().any(|own| own.addr() == *address && (own.prefix_len() < 32 || has_default_route))
    };
    let in_a_subnet = interface.addresses.iter().filter(|own| own.prefix_len() < 32).map(|own| own.addr());
    let default = if has_default_route { default_address(facts) } else { None };
    let preferred = default.into_iter().chain(in_a_subnet);
    let Cluster { network, api, .. } = &node.generations.desired.config.cluster;
    let is_cluster_address = |address: &Ipv4Addr| {
        let mut ranges = network.pod_cidrs.iter().chain(&network.service_cidrs);
        ranges.any(|range| range.contains(&IpAddr::V4(*address))) || api.extra_names.contains(&address.to_string())
    };
    preferred
        .filter(is_own)
        .find(|address| usable(interface).any(|own| own == *address) && !is_cluster_address(address))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Node;

    use super::*;
    use crate::rollout::generation::tests::running;

    fn successor(node: &NodeState, interfaces: &[(&str, &[&str])]) -> Option<String> {
        let interface = |(name, addresses): &(&str, &[&str])| Interface {
            name: (*name).into(),
            up: true,
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            ..Interface::default()
        };
        let facts = Facts { interfaces: interfaces.iter().map(interface).collect(), ..Facts::default() };
        successor_address(node, &facts).map(|address| address.to_string())
    }

    #[test]
    fn a_node_follows_its_own_interface_and_no_other() {
        let node = NodeState { interface: Some("eth0".into()), ..running() };
        let other: (&str, &[&str]) = ("eth1", &["198.51.100.1/24"]);
        assert_eq!(successor(&node, &[("eth0", &["192.0.2.7/24"]), other]).unwrap(), "192.0.2.7");
        assert_eq!(successor(&node, &[("eth0", &["192.0.2.7/24", "192.0.2.1/24"])]), None);
        assert_eq!(successor(&node, &[("eth0", &[]), other]), None);
        assert_eq!(successor(&node, &[other]).unwrap(), "198.51.100.1");
    }

    #[test]
    fn it_takes_no_address_that_cannot_be_its_own() {
        let mut node = NodeState { interface: Some("eth0".into()), ..running() };
        node.generations.desired.config.cluster.api.extra_names.push("192.0.2.200".into());
        for address in ["169.254.3.4/16", "192.0.2.100/32", "192.0.2.200/24", "10.244.0.9/24"] {
            assert_eq!(successor(&node, &[("eth0", &[address])]), None, "{address}");
        }
    }

    #[test]
    fn an_address_in_the_config_is_never_given_up() {
        let mut node = NodeState { interface: Some("eth0".into()), ..running() };
        node.generations
            .desired
            .config
            .nodes
            .push(Node { address: Some(node.identity.address.into()), ..Node::default() });
        node.generations.desired.document = Some(0);
        assert_eq!(successor(&node, &[("eth0", &["192.0.2.7/24"])]), None);
    }
}
