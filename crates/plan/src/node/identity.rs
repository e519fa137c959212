//! A node's name and addresses: chosen once, and used everywhere.

use std::net::IpAddr;

use evenkeel_api::{membership::Identity, node_state::NodeState};
use evenkeel_config::{Cluster, Config, IpFamily, Node, Problem};

use super::{address_change, secondary_address};
use crate::{
    host::facts::{Facts, Interface, Ipv6Support, host_name},
    network::overlay::{can_be_a_host, underlay},
};

/// Which Node document describes this host: the only one, or else the one with its name or one of its addresses.
pub fn own_document(config: &Config, facts: &Facts, known: Option<&Identity>) -> Result<Option<usize>, Problem> {
    if config.nodes.len() < 2 {
        return Ok(config.nodes.first().map(|_| 0));
    }
    let name = known.map_or_else(|| host_name(facts), |known| known.name.clone());
    let is_ours = |node: &Node| {
        node.name.as_ref() == Some(&name) || node.addresses().into_iter().any(|address| facts.has_address(address))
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

/// The identity that the Node document at `index` gives this host. A `known` node that is bootstrapped keeps what the
/// document leaves open, so that a new host name or default route does not change it.
pub fn choose(
    cluster: &Cluster,
    document: &Node,
    index: usize,
    known: Option<&NodeState>,
    facts: &Facts,
) -> Result<Identity, Vec<Problem>> {
    let path = |key: &str| format!("nodes.{index}.{key}");
    let known = known.filter(|node| node.is_bootstrapped());
    let document = &known.map_or(document.clone(), |node| keep_identity(node, document.clone(), facts));
    // A change of the primary family is refused as such, and not for the address that the node has.
    let family = known.map_or(cluster.network.primary_family(), |node| IpFamily::of(node.identity.address));
    let (name, address) = match (choose_name(document, facts, path), choose_address(document, family, facts, path)) {
        (Ok(name), Ok(address)) => (name, address),
        (name, address) => return Err(name.err().into_iter().chain(address.err()).collect()),
    };
    if document.overlay_interface.is_some()
        && let Err(why) = underlay(document.overlay_interface.as_deref(), address, &facts.interfaces)
    {
        return Err(vec![Problem::new(path("overlayInterface"), why).hint(choices(facts))]);
    }
    if document.secondary_address.is_some() && cluster.network.secondary_family().is_none() {
        let problem = Problem::new(path("secondaryAddress"), format!("the cluster has {family} alone"));
        return Err(vec![problem.hint("remove it, or add a range of the other family to network.podCIDRs")]);
    }
    let mut identity = Identity::new(name, address);
    identity.secondary_address = known.and_then(|node| node.identity.secondary_address);
    identity.secondary_address =
        secondary_address::choose(cluster, Some(document), index, &identity, facts).map_err(|problem| vec![problem])?;
    Ok(identity)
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

pub(super) fn choose_address(
    node: &Node,
    family: IpFamily,
    facts: &Facts,
    path: impl Fn(&str) -> String,
) -> Result<IpAddr, Problem> {
    let interface = node.interface.as_ref().map(|name| {
        let missing =
            || Problem::new(path("interface"), format!("there is no interface `{name}`")).hint(choices(facts));
        facts.interface(name).ok_or_else(missing)
    });
    match (node.address, interface.transpose()?) {
        (Some(address), interface) => {
            check_given(address, family, facts, path("address"))?;
            match interface {
                Some(interface) if !usable(interface, family).any(|own| own == address) => {
                    let message = format!("{address} is not on {}", interface.name);
                    Err(Problem::new(path("address"), message).hint(choices(facts)))
                }
                _ => Ok(address),
            }
        }
        (None, Some(interface)) => usable(interface, family).next().ok_or_else(|| {
            let message = format!("{} has no usable {family} address", interface.name);
            Problem::new(path("interface"), message).hint(choices(facts))
        }),
        (None, None) => default_address(facts, family).ok_or_else(|| no_default_address(family, facts)),
    }
}

/// Checks an address that a Node document gives at `path`.
pub(super) fn check_given(address: IpAddr, family: IpFamily, facts: &Facts, path: String) -> Result<(), Problem> {
    let mut unusable = facts.interfaces.iter().flat_map(|interface| &interface.unusable);
    let fault = if IpFamily::of(address) != family {
        format!("is not an {family} address, as the cluster's pod ranges require here")
    } else if !can_be_a_host(address) {
        "cannot be reached by pods or other nodes".into()
    } else if facts.has_address(address) {
        return Ok(());
    } else if let Some((_, why)) = unusable.find(|(own, _)| *own == address) {
        format!("is {why}")
    } else {
        "is not an address of this host".into()
    };
    Err(Problem::new(path, format!("{address} {fault}")).hint(choices(facts)))
}

fn no_default_address(family: IpFamily, facts: &Facts) -> Problem {
    let other = family.other();
    let has_none = facts.interfaces.iter().all(|interface| usable(interface, family).next().is_none());
    let mut problem = if has_none {
        lacks_family(family, facts)
    } else {
        Problem::new("", "the host has no default route to choose its address by")
            .hint(format!("set `address` or `interface` in a Node document; {}", choices(facts)))
    };
    if default_address(facts, other).is_some() {
        let [pods, services] = match other {
            IpFamily::V4 => ["10.244.0.0/16", "10.96.0.0/12"],
            IpFamily::V6 => ["fd00:244::/56", "fd00:96::/112"],
        };
        let hint = problem.hint.take().unwrap_or_default();
        problem = problem.hint(format!(
            "{hint}; for a new cluster with {other} alone, put `network: {{podCIDRs: [\"{pods}\"], serviceCIDRs: \
             [\"{services}\"]}}` in its config"
        ));
    }
    problem
}

/// For a host that has no address of a family that the cluster needs.
pub(super) fn lacks_family(family: IpFamily, facts: &Facts) -> Problem {
    let needed = format!("the cluster has an {family} pod range");
    match (family, facts.ipv6) {
        (IpFamily::V6, Ipv6Support::Absent) => Problem::new("", format!("{needed}, and this kernel runs without IPv6"))
            .hint("remove `ipv6.disable=1` from the kernel's command line, and reboot"),
        (IpFamily::V6, Ipv6Support::DisabledBySysctl) => {
            Problem::new("", format!("{needed}, and IPv6 is disabled on this host")).hint(
                "set net.ipv6.conf.all.disable_ipv6 to 0, also in /etc/sysctl.d, and give the host an IPv6 address",
            )
        }
        _ => Problem::new("", format!("{needed}, and this host has no usable {family} address"))
            .hint(format!("give it one; {}", choices(facts))),
    }
}

/// The address of the family's default route, or else the only one of that family that the host has.
pub fn default_address(facts: &Facts, family: IpFamily) -> Option<IpAddr> {
    let routed = facts.default_route(family).and_then(|route| {
        let interface = facts.interface(route.interface.as_deref()?)?;
        let towards_gateway =
            interface.own_addresses_first(family).find(|own| route.gateway.is_some_and(|ip| own.contains(&ip)));
        let preferred = route.source.into_iter().chain(towards_gateway.map(|own| own.addr()));
        preferred.filter(|address| can_be_a_host(*address)).chain(usable(interface, family)).next()
    });
    routed.or_else(|| {
        let plain = facts.interfaces.iter().filter(|interface| interface.up && !interface.routes_for_others);
        let candidates: Vec<_> = plain.flat_map(|interface| usable(interface, family)).collect();
        <[_; 1]>::try_from(candidates).ok().map(|[only]| only)
    })
}

pub(crate) fn usable(interface: &Interface, family: IpFamily) -> impl Iterator<Item = IpAddr> {
    interface.own_addresses_first(family).map(|own| own.addr()).filter(|address| can_be_a_host(*address))
}

pub(super) fn choices(facts: &Facts) -> String {
    format!("this host has {}", addresses(facts))
}

fn addresses(facts: &Facts) -> String {
    let mut all = Vec::new();
    for interface in &facts.interfaces {
        for family in IpFamily::ALL {
            all.extend(usable(interface, family).map(|address| format!("{address} on {}", interface.name)));
        }
    }
    if all.is_empty() { "no usable address".into() } else { all.join(", ") }
}

/// The addresses at which any of the API servers may be, and which so belong to no one node.
pub(super) fn api_addresses(cluster: &Cluster) -> impl Iterator<Item = IpAddr> {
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
    let address = node.identity.address;
    named.is_some_and(|interface| usable(interface, IpFamily::of(address)).any(|own| own == address))
}

fn keep_identity(node: &NodeState, mut document: Node, facts: &Facts) -> Node {
    document.name.get_or_insert_with(|| node.identity.name.clone());
    let is_anew = chooses_anew(node.generations.desired.node(), &document);
    if document.address.is_none() && (!is_anew || is_on_named_interface(node, &document, facts)) {
        document.address = Some(address_change::successor_address(node, facts).unwrap_or(node.identity.address));
    }
    document
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        host::facts::Unusable,
        node::preflight::tests::{DUAL_STACK, IPV6_ONLY, cluster_with, good_host, interface, route},
    };

    fn two_networks() -> Facts {
        let (mut facts, _) = good_host();
        facts.interfaces.insert(1, interface("eth1", "198.51.100.4/24"));
        facts
    }

    fn chosen(node: &Node, facts: &Facts) -> Result<String, Vec<String>> {
        chosen_in(&Cluster::default(), node, None, facts)
    }

    fn chosen_in(
        cluster: &Cluster,
        node: &Node,
        known: Option<&NodeState>,
        facts: &Facts,
    ) -> Result<String, Vec<String>> {
        let messages = |problems: Vec<Problem>| problems.into_iter().map(|problem| problem.message).collect();
        let shown = |identity: Identity| format!("{} {}", identity.name, identity.addresses_text());
        choose(cluster, node, 0, known, facts).map(shown).map_err(messages)
    }

    /// As the kernel lists them, the newest first: a deprecated address, one from a router, and a static one.
    fn with_ipv6(mut facts: Facts) -> Facts {
        let eth0 = facts.interfaces.last_mut().unwrap();
        let addresses: [ipnet::IpNet; 3] =
            ["2001:db8:1::a/64", "2001:db8::a/64", "2001:db8::10/64"].map(|own| own.parse().unwrap());
        eth0.addresses.extend(addresses);
        eth0.floating.push(addresses[0].addr());
        eth0.expiring.extend([addresses[0].addr(), addresses[1].addr()]);
        eth0.unusable.push(("2001:db8::beef".parse().unwrap(), Unusable::Temporary));
        facts.routes.push(route("::/0", "eth0"));
        facts
    }

    #[test]
    fn the_pod_ranges_say_which_families_are_chosen_and_a_static_ipv6_address_comes_first() {
        let facts = with_ipv6(two_networks());
        let chosen = |pods: &[&str]| chosen_in(&cluster_with(pods), &Node::default(), None, &facts).unwrap();
        assert_eq!(chosen(&DUAL_STACK[..1]), "web-1 192.0.2.10");
        assert_eq!(chosen(DUAL_STACK), "web-1 192.0.2.10, 2001:db8::10");
        assert_eq!(chosen(IPV6_ONLY), "web-1 2001:db8::10");
        assert_eq!(chosen(&[DUAL_STACK[1], DUAL_STACK[0]]), "web-1 2001:db8::10, 192.0.2.10");
    }

    #[test]
    fn a_given_address_that_cannot_serve_is_refused_with_the_reason() {
        let facts = with_ipv6(two_networks());
        for (address, reason) in [
            ("2001:db8::beef", "is a temporary address"),
            ("fe80::1", "cannot be reached"),
            ("192.0.2.10", "is not an IPv6 address"),
            ("2001:db8::99", "is not an address of this host"),
        ] {
            let node = Node { address: address.parse().ok(), ..Node::default() };
            let messages = chosen_in(&cluster_with(IPV6_ONLY), &node, None, &facts).unwrap_err();
            assert!(messages[0].contains(reason), "{messages:?}");
        }
        let node = Node { secondary_address: "2001:db8::10".parse().ok(), ..Node::default() };
        assert_eq!(chosen(&node, &facts).unwrap_err(), ["the cluster has IPv4 alone"]);
    }

    #[test]
    fn an_ipv6_only_host_is_told_the_ranges_that_it_needs() {
        let interfaces = vec![interface("lo", "127.0.0.1/8"), interface("eth0", "2001:db8::10/64")];
        let facts = Facts { interfaces, routes: vec![route("::/0", "eth0")], ..good_host().0 };
        let problem = choose(&Cluster::default(), &Node::default(), 0, None, &facts).unwrap_err().remove(0);
        assert_eq!(problem.message, "the cluster has an IPv4 pod range, and this host has no usable IPv4 address");
        assert!(problem.hint.unwrap().contains(r#"podCIDRs: ["fd00:244::/56"], serviceCIDRs: ["fd00:96::/112"]"#));
    }

    #[test]
    fn a_host_without_ipv6_is_told_why_it_has_none() {
        for (ipv6, cause) in [
            (Ipv6Support::Absent, "this kernel runs without IPv6"),
            (Ipv6Support::DisabledBySysctl, "IPv6 is disabled on this host"),
            (Ipv6Support::Enabled, "this host has no usable IPv6 address"),
        ] {
            let facts = Facts { ipv6, ..good_host().0 };
            for pods in [DUAL_STACK, IPV6_ONLY] {
                let messages = chosen_in(&cluster_with(pods), &Node::default(), None, &facts).unwrap_err();
                assert_eq!(messages, [format!("the cluster has an IPv6 pod range, and {cause}")]);
            }
            assert_eq!(chosen(&Node::default(), &facts).unwrap(), "web-1 192.0.2.10");
        }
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
            chosen_in(&Cluster::default(), &document, Some(&node), &two_networks()).unwrap()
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
