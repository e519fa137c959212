//! A node's name and address: chosen once, and used everywhere.

use std::net::{IpAddr, Ipv4Addr};

use evenkeel_api::{membership::Identity, node_state::NodeState};
use evenkeel_config::{Cluster, Config, Node, Problem};

use super::address_change;
use crate::{
    host::facts::{Facts, Interface, host_name},
    network::overlay::underlay,
};

/// Which Node document describes this host: the only one, or else the one with its name or one of its addresses.
pub fn own_document(config: &Config, facts: &Facts, known: Option<&Identity>) -> Result<Option<usize>, Problem> {
    if config.nodes.len() < 2 {
        return Ok(config.nodes.first().map(|_| 0));
    }
    let name = known.map_or_else(|| host_name(facts), |known| known.name.clone());
    let is_ours = |node: &Node| {
        node.name.as_ref() == Some(&name) || node.address.is_some_and(|address| facts.has_address(address))
    };
    let mut matches = config.nodes.iter().enumerate().filter(|(_, node)| is_ours(node)).map(|(index, _)| index);
    match (matches.next(), matches.next()) {
        (Some(_), Some(second)) => Err(Problem::new(
            format!("nodes.{second}"),
            format!("this Node document and an earlier one both describe this host, {name}"),
        )
        .hint("merge them, or correct a name or an address")),
        (None, _) if known.is_none() => {
            Err(Problem::new("", format!("none of the {} Node documents describes this host", config.nodes.len()))
                .hint(format!("give one `name: {name}`, or one of this host's addresses: {}", addresses(facts))))
        }
        (only, _) => Ok(only),
    }
}

/// The identity that the Node document at `index` gives this host.
pub fn choose(node: &Node, index: usize, facts: &Facts) -> Result<Identity, Vec<Problem>> {
    let path = |key: &str| format!("nodes.{index}.{key}");
    match (choose_name(node, facts, path), choose_address(node, facts, path)) {
        (Ok(name), Ok(address)) => match underlay(node.overlay_interface.as_deref(), address, &facts.interfaces) {
            Err(why) if node.overlay_interface.is_some() => Err(vec![
                Problem::new(path("overlayInterface"), why).hint(format!("this host has {}", addresses(facts))),
            ]),
            _ => Ok(Identity { name, address }),
        },
        (name, address) => Err(name.err().into_iter().chain(address.err()).collect()),
    }
}

fn choose_name(node: &Node, facts: &Facts, path: impl Fn(&str) -> String) -> Result<String, Problem> {
    let name = node.name.clone().unwrap_or_else(|| host_name(facts));
    let is_label = |label: &str| {
        let allowed = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        allowed && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    // The name is also the value of the kubernetes.io/hostname label, which holds 63 characters.
    if name.len() <= 63 && name.split('.').all(is_label) {
        return Ok(name);
    }
    let rule = "a node name has up to 63 lower-case letters, digits, dots and inner dashes";
    Err(match node.name {
        Some(_) => Problem::new(path("name"), format!("`{name}` cannot be a node name")).hint(rule),
        None => Problem::new("", format!("the host name `{}` cannot be a node name", facts.host_name))
            .hint(format!("{rule}; rename the host, or set `name` in a Node document")),
    })
}

pub(super) fn choose_address(node: &Node, facts: &Facts, path: impl Fn(&str) -> String) -> Result<Ipv4Addr, Problem> {
    let choices = || format!("this host has {}", addresses(facts));
    let interface = node.interface.as_ref().map(|name| {
        let missing = || Problem::new(path("interface"), format!("there is no interface `{name}`")).hint(choices());
        facts.interface(name).ok_or_else(missing)
    });
    match (node.address, interface.transpose()?) {
        (Some(address), interface) => {
            let refuse =
                |reason: &str| Err(Problem::new(path("address"), format!("{address} {reason}")).hint(choices()));
            match address {
                IpAddr::V4(address) if !is_usable(address) => refuse("cannot be reached by pods or other nodes"),
                IpAddr::V4(_) if !facts.has_address(address) => refuse("is not an address of this host"),
                IpAddr::V4(address) => match interface {
                    Some(interface) if !usable(interface).any(|own| own == address) => {
                        refuse(&format!("is not on {}", interface.name))
                    }
                    _ => Ok(address),
                },
                IpAddr::V6(_) => refuse("is not an IPv4 address"),
            }
        }
        (None, Some(interface)) => usable(interface).next().ok_or_else(|| {
            Problem::new(path("interface"), format!("{} has no usable IPv4 address", interface.name)).hint(choices())
        }),
        (None, None) => default_address(facts).ok_or_else(|| {
            Problem::new("", "the host has no default route to choose its address by")
                .hint(format!("set `address` or `interface` in a Node document; {}", choices()))
        }),
    }
}

/// The default route's address, or else the only one that the host has.
pub fn default_address(facts: &Facts) -> Option<Ipv4Addr> {
    let routed = facts.default_route().and_then(|route| {
        let interface = facts.interface(route.interface.as_deref()?)?;
        let towards_gateway =
            interface.own_addresses_first().find(|own| route.gateway.is_some_and(|ip| own.contains(&ip)));
        let preferred = route.source.into_iter().chain(towards_gateway.map(|own| own.addr()));
        preferred.filter(|address| is_usable(*address)).chain(usable(interface)).next()
    });
    routed.or_else(|| {
        let plain = facts.interfaces.iter().filter(|interface| interface.up && !interface.routes_for_others);
        let candidates: Vec<_> = plain.flat_map(usable).collect();
        <[_; 1]>::try_from(candidates).ok().map(|[only]| only)
    })
}

fn is_usable(address: Ipv4Addr) -> bool {
    !(address.is_loopback() || address.is_link_local() || address.is_unspecified() || address.is_multicast())
}

pub(crate) fn usable(interface: &Interface) -> impl Iterator<Item = Ipv4Addr> {
    interface.own_addresses_first().map(|own| own.addr()).filter(|address| is_usable(*address))
}

fn addresses(facts: &Facts) -> String {
    let all = facts
        .interfaces
        .iter()
        .flat_map(|interface| usable(interface).map(|address| format!("{address} on {}", interface.name)));
    let all: Vec<_> = all.collect();
    if all.is_empty() { "no usable IPv4 address".into() } else { all.join(", ") }
}

/// The addresses at which any of the API servers may be, and which so belong to no one node.
pub(super) fn api_addresses(cluster: &Cluster) -> impl Iterator<Item = Ipv4Addr> {
    cluster.api.extra_names.iter().filter_map(|name| name.parse().ok())
}

/// Adds what the config knows to what the kernel says of floating addresses.
pub fn mark_floating(facts: &mut Facts, cluster: &Cluster) {
    for interface in &mut facts.interfaces {
        interface.floating.extend(api_addresses(cluster));
    }
}

/// Whether `document` says where the node's address is, and says something else than the one before it.
pub(super) fn chooses_anew(before: Option<&Node>, document: &Node) -> bool {
    let has_new_address = document.address != before.and_then(|before| before.address);
    let has_new_interface = document.interface.as_ref() != before.and_then(|before| before.interface.as_ref());
    (document.address.is_some() && has_new_address) || (document.interface.is_some() && has_new_interface)
}

pub(super) fn is_on_named_interface(node: &NodeState, document: &Node, facts: &Facts) -> bool {
    let named = document.interface.as_ref().and_then(|name| facts.interface(name));
    named.is_some_and(|interface| usable(interface).any(|own| own == node.identity.address))
}

/// Fills in what the document leaves open, so that a new host name or default route does not change a bootstrapped node.
pub fn keep_identity(node: &NodeState, mut document: Node, facts: &Facts) -> Node {
    if !node.is_bootstrapped() {
        return document;
    }
    document.name.get_or_insert_with(|| node.identity.name.clone());
    let is_anew = chooses_anew(node.generations.desired.node(), &document);
    if document.address.is_none() && (!is_anew || is_on_named_interface(node, &document, facts)) {
        document.address = Some(address_change::successor_address(node, facts).unwrap_or(node.identity.address).into());
    }
    document
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::preflight::tests::{good_host, interface};

    fn two_networks() -> Facts {
        let (mut facts, _) = good_host();
        facts.interfaces.insert(1, interface("eth1", "198.51.100.4/24"));
        facts
    }

    fn chosen(node: &Node, facts: &Facts) -> Result<String, Vec<String>> {
        let messages = |problems: Vec<Problem>| problems.into_iter().map(|problem| problem.message).collect();
        choose(node, 0, facts).map(|identity| format!("{} {}", identity.name, identity.address)).map_err(messages)
    }

    #[test]
    fn the_default_is_the_lower_case_host_name_and_the_default_routes_address() {
        assert_eq!(chosen(&Node::default(), &two_networks()).unwrap(), "web-1 192.0.2.10");
        let node = Node { interface: Some("eth1".into()), ..Node::default() };
        assert_eq!(chosen(&node, &two_networks()).unwrap(), "web-1 198.51.100.4");
    }

    #[test]
    fn a_floating_address_that_is_listed_first_is_not_chosen() {
        let on_eth0 = Node { interface: Some("eth0".into()), ..Node::default() };
        let mut cluster = Cluster::default();
        cluster.api.extra_names.push("192.0.2.200".into());
        for floating in ["192.0.2.100/32", "192.0.2.101/24", "192.0.2.200/24"] {
            let (mut facts, _) = good_host();
            facts.routes[0].gateway = "192.0.2.254".parse().ok();
            facts.interfaces[1].addresses.insert(0, floating.parse().unwrap());
            facts.interfaces[1].floating.push([192, 0, 2, 101].into());
            mark_floating(&mut facts, &cluster);
            for node in [&Node::default(), &on_eth0] {
                assert_eq!(chosen(node, &facts).unwrap(), "web-1 192.0.2.10", "{floating}");
            }
        }
    }

    #[test]
    fn a_running_node_keeps_its_address_until_another_interface_is_named() {
        let mut node = crate::rollout::generation::tests::running();
        node.identity.address = [198, 51, 100, 4].into();
        let kept = |interface: Option<&str>| {
            let document = Node { interface: interface.map(String::from), ..Node::default() };
            chosen(&keep_identity(&node, document, &two_networks()), &two_networks()).unwrap()
        };
        assert_eq!(
            [None, Some("eth1"), Some("eth0")].map(kept),
            ["n1 198.51.100.4", "n1 198.51.100.4", "n1 192.0.2.10"]
        );
    }

    #[test]
    fn without_a_default_route_only_a_lone_address_is_chosen() {
        let lone = Facts { routes: Vec::new(), ..good_host().0 };
        assert_eq!(chosen(&Node::default(), &lone).unwrap(), "web-1 192.0.2.10");
        let several = Facts { routes: Vec::new(), ..two_networks() };
        assert!(chosen(&Node::default(), &several).unwrap_err()[0].contains("no default route"));
    }

    #[test]
    fn a_bad_name_and_a_bad_address_are_reported_together() {
        let facts = Facts { host_name: "web_1".into(), ..two_networks() };
        let node = Node { address: "192.0.2.99".parse().ok(), ..Node::default() };
        assert_eq!(
            chosen(&node, &facts).unwrap_err(),
            ["the host name `web_1` cannot be a node name", "192.0.2.99 is not an address of this host"]
        );
    }

    #[test]
    fn among_several_documents_the_name_or_an_address_decides() {
        let named = |name: &str| Node { name: Some(name.into()), ..Node::default() };
        let addressed = Node { address: "198.51.100.4".parse().ok(), ..named("other") };
        let own = |nodes| own_document(&Config { nodes, ..Config::default() }, &two_networks(), None);
        assert_eq!(own(vec![]), Ok(None));
        assert_eq!(own(vec![named("db")]), Ok(Some(0)));
        assert_eq!(own(vec![named("db"), named("web-1")]), Ok(Some(1)));
        assert_eq!(own(vec![addressed.clone(), named("db")]), Ok(Some(0)));
        assert_eq!(own(vec![addressed, named("web-1")]).unwrap_err().path, "nodes.1");
        assert!(own(vec![named("a"), named("b")]).is_err());
    }
}
