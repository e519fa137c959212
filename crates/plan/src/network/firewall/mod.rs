//! What a node needs its host's firewall to let through.
//!
//! An accept in our own nftables table cannot overrule another table's drop, so the rules go into the firewall's own
//! config. There they also outlast a reload or a reboot while no agent runs.

pub mod direct_rules;
pub mod firewalld;
pub mod ufw;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
};

use evenkeel_api::{etcd::Sockets, membership::Endpoints};
use evenkeel_config::{Cluster, Component, Provider};
use ipnet::Ipv4Net;

use super::peers::Announcements;

const ANYWHERE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0);

/// Accepts what matches. The order of the fields puts the rules that a node needs first before those for each peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    /// Absent: every protocol and port.
    port: Option<Port>,
    chain: Chain,
    from: Ipv4Net,
    to: Ipv4Net,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Chain {
    Input,
    Forward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Port {
    protocol: &'static str,
    number: u16,
}

impl Port {
    fn tcp(number: u16) -> Self {
        Self { protocol: "tcp", number }
    }

    fn udp(number: u16) -> Self {
        Self { protocol: "udp", number }
    }

    fn parse(protocol: &str, number: &str) -> Option<Self> {
        let protocol = ["tcp", "udp"].into_iter().find(|known| *known == protocol)?;
        Some(Self { protocol, number: number.parse().ok()? })
    }
}

impl Rule {
    fn input(port: Port, from: Ipv4Net, to: Ipv4Net) -> Self {
        Self { port: Some(port), chain: Chain::Input, from, to }
    }

    fn forward(from: Ipv4Net, to: Ipv4Net) -> Self {
        Self { port: None, chain: Chain::Forward, from, to }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port, self.chain) {
            (Some(Port { protocol, number }), _) => write!(f, "port {number}/{protocol}")?,
            (None, Chain::Input) => write!(f, "all ports")?,
            (None, Chain::Forward) => write!(f, "forwarding")?,
        }
        write!(f, " from {} to {}", self.from, self.to)
    }
}

/// An address with or without a prefix length.
fn parse_range(text: &str) -> Option<Ipv4Net> {
    text.parse().ok().or_else(|| text.parse::<Ipv4Addr>().ok().map(Into::into))
}

/// The default asks for no rule at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DesiredRules {
    rules: BTreeSet<Rule>,
    pods: Option<Ipv4Net>,
    other_nodes: Vec<Ipv4Net>,
    /// The Nodes are not known, so a rule that is not among `rules` may still be needed.
    keeps_others: bool,
}

impl DesiredRules {
    /// For a host that is no node yet, and that the controllers call back.
    pub fn for_callback(controllers: &[SocketAddr], tcp: &[SocketAddr], udp: Option<u16>) -> Self {
        let ports = tcp.iter().map(|address| Port::tcp(address.port())).chain(udp.map(Port::udp));
        let sources = ranges(controllers.iter().filter_map(ipv4));
        let rules = ports.flat_map(|port| sources.iter().map(move |from| Rule::input(port, *from, ANYWHERE)));
        Self { rules: rules.collect(), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Our rules after the change, given those that the firewall has. Where a rule of the operator's names a port,
    /// it says who may call that, and we add only the nodes.
    fn in_place_of(&self, present: &BTreeSet<Rule>, named: &[NamedPorts]) -> BTreeSet<Rule> {
        let mut rules = if self.keeps_others { &self.rules | present } else { self.rules.clone() };
        for rule in self.rules.iter().filter(|rule| rule.from == ANYWHERE) {
            if rule.port.is_some_and(|port| named.iter().any(|ports| ports.contains(&port.number))) {
                rules.remove(rule);
                rules.extend(self.other_nodes.iter().map(|from| Rule { from: *from, ..*rule }));
            }
        }
        rules
    }
}

/// TCP ports that a rule of the operator's names.
pub type NamedPorts = RangeInclusive<u16>;

/// Such as `80,6000:7000` or `6000-7000`.
fn parse_ports(list: &str) -> impl Iterator<Item = NamedPorts> {
    list.split(',').filter_map(|item| {
        let (first, last) = item.split_once([':', '-']).unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    })
}

/// What a node serves, by who may call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedPorts {
    address: Ipv4Addr,
    for_anyone: BTreeSet<Rule>,
    for_nodes: BTreeSet<Port>,
    for_controllers: BTreeSet<Port>,
    pods: Ipv4Net,
    /// Packets for this node's pods can arrive with another node's own address as their source.
    is_routed_directly: bool,
}

impl ServedPorts {
    /// Absent if the firewall is left to the operator.
    pub fn of(
        cluster: &Cluster,
        address: Ipv4Addr,
        pods: Ipv4Net,
        endpoints: &Endpoints,
        etcd_members: &BTreeMap<Component, Sockets>,
    ) -> Option<Self> {
        let network = &cluster.network;
        if !network.manage_firewall {
            return None;
        }
        let port = |at: SocketAddr| (!at.ip().is_loopback()).then_some(Port::tcp(at.port()));
        // On a worker too: a restored controller announces itself there, from an address that nobody knows yet.
        let mut public = vec![endpoints.node_api];
        public.extend(endpoints.control_plane.map(|plane| plane.api));
        let at_its_address = |at: &SocketAddr| Some(Rule::input(port(*at)?, ANYWHERE, ipv4(at)?.into()));
        let for_anyone = public.iter().filter_map(at_its_address).collect();
        // Not only the API servers call the kubelet: a pod such as metrics-server does, with its node's address.
        let mut for_nodes = BTreeSet::from_iter(port(endpoints.kubelet));
        for_nodes.extend(cluster.agent.metrics_port.map(Port::tcp));
        for_nodes.extend(network.vxlan_port().map(Port::udp));
        let mut for_controllers = BTreeSet::new();
        for (member, sockets) in etcd_members {
            for_controllers.extend(port(sockets.peer));
            let serves_pods = matches!(member, Component::Datastore(_));
            let clients = if serves_pods { &mut for_nodes } else { &mut for_controllers };
            clients.extend(port(sockets.client));
        }
        let is_routed_directly = network.vxlan.direct_routing || network.provider == Provider::None;
        Some(Self { address, for_anyone, for_nodes, for_controllers, pods: pods.trunc(), is_routed_directly })
    }

    /// Opens the API and the node API only to the cluster's nodes.
    pub fn without_anyone(mut self) -> Self {
        self.for_nodes.extend(std::mem::take(&mut self.for_anyone).iter().filter_map(|rule| rule.port));
        self
    }

    /// `controllers` are from the node's stored view, so etcd can form while there is no API to list the `nodes`.
    pub fn rules(&self, controllers: &[SocketAddr], nodes: Option<&Announcements>) -> DesiredRules {
        let controllers: Vec<_> = controllers.iter().filter_map(ipv4).collect();
        let mut others = controllers.clone();
        for node in nodes.iter().flat_map(|nodes| nodes.values()) {
            let addresses = node.host_addresses();
            if !addresses.contains(&self.address) {
                others.extend(addresses);
            }
        }
        let other_nodes = ranges(others);

        let from_pods = Rule::forward(self.pods, ANYWHERE);
        let mut rules = BTreeSet::from([from_pods, Rule { chain: Chain::Input, ..from_pods }]);
        rules.extend(&self.for_anyone);
        for from in ranges(controllers) {
            rules.extend(self.for_controllers.iter().map(|port| Rule::input(*port, from, ANYWHERE)));
        }
        for from in other_nodes.iter().copied() {
            rules.extend(self.for_nodes.iter().map(|port| Rule::input(*port, from, ANYWHERE)));
            if self.is_routed_directly {
                rules.insert(Rule::forward(from, self.pods));
            }
        }
        DesiredRules { rules, pods: Some(self.pods), other_nodes, keeps_others: nodes.is_none() }
    }
}

fn ipv4(address: &SocketAddr) -> Option<Ipv4Addr> {
    match address.ip() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    }
}

/// The fewest ranges that hold these addresses and no other.
fn ranges(addresses: impl IntoIterator<Item = Ipv4Addr>) -> Vec<Ipv4Net> {
    Ipv4Net::aggregate(&addresses.into_iter().map(Ipv4Net::from).collect())
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::ControlPlane;
    use serde_json::json;

    use super::*;
    use crate::network::peers::tests::announcement_of;

    fn at(host: u8, port: u16) -> SocketAddr {
        ([192, 0, 2, host], port).into()
    }

    /// Of the host 192.0.2.1, which is a controller if it has any etcd member.
    pub(super) fn ports(cluster: &Cluster, members: &[(&str, u16)]) -> Option<ServedPorts> {
        let plane = ControlPlane { api: at(1, 6443), etcd: at(1, 2379), etcd_peer: at(1, 2380) };
        let control_plane = (!members.is_empty()).then_some(plane);
        let endpoints = Endpoints { node_api: at(1, 6442), kubelet: at(1, 10250), control_plane };
        let member = |(name, port): &(&str, u16)| {
            (name.parse().unwrap(), Sockets { client: at(1, *port), peer: at(1, port + 1) })
        };
        let pods = "10.244.0.0/16".parse().unwrap();
        ServedPorts::of(cluster, [192, 0, 2, 1].into(), pods, &endpoints, &members.iter().map(member).collect())
    }

    pub(super) fn nodes(hosts: &[u8]) -> Announcements {
        let node = |host| json!({"status": {"addresses": [{"type": "InternalIP", "address": at(host, 0).ip()}]}});
        hosts.iter().map(|host| (format!("n{host}"), announcement_of(&node(*host)))).collect()
    }

    fn described(desired: &DesiredRules) -> Vec<String> {
        desired.rules.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_controller_opens_each_port_only_to_those_who_call_it() {
        let ports = ports(&Cluster::default(), &[("etcd", 2379), ("etcd-calico", 2479)]).unwrap();
        assert_eq!(
            described(&ports.rules(&[at(2, 6442)], Some(&nodes(&[1, 2, 3])))),
            [
                "all ports from 10.244.0.0/16 to 0.0.0.0/0",
                "forwarding from 10.244.0.0/16 to 0.0.0.0/0",
                "port 2379/tcp from 192.0.2.2/32 to 0.0.0.0/0",
                "port 2380/tcp from 192.0.2.2/32 to 0.0.0.0/0",
                "port 2479/tcp from 192.0.2.2/31 to 0.0.0.0/0",
                "port 2480/tcp from 192.0.2.2/32 to 0.0.0.0/0",
                "port 6442/tcp from 0.0.0.0/0 to 192.0.2.1/32",
                "port 6443/tcp from 0.0.0.0/0 to 192.0.2.1/32",
                "port 10250/tcp from 192.0.2.2/31 to 0.0.0.0/0",
                "port 8472/udp from 192.0.2.2/31 to 0.0.0.0/0",
            ]
        );
    }

    #[test]
    fn a_node_that_an_earlier_release_made_opens_no_port_to_anyone() {
        let ports = ports(&Cluster::default(), &[("etcd", 2379)]).unwrap().without_anyone();
        let rules = described(&ports.rules(&[at(2, 6442)], Some(&nodes(&[1, 2]))));
        assert!(rules.iter().all(|rule| !rule.contains("from 0.0.0.0/0")), "{rules:?}");
        for port in [6442, 6443] {
            assert!(rules.contains(&format!("port {port}/tcp from 192.0.2.2/32 to 0.0.0.0/0")), "{rules:?}");
        }
    }

    #[test]
    fn a_worker_follows_the_config() {
        let mut cluster = Cluster::default();
        cluster.agent.metrics_port = Some(9444);
        cluster.network.provider = Provider::None;
        assert_eq!(
            described(&ports(&cluster, &[]).unwrap().rules(&[at(9, 6442)], Some(&nodes(&[1])))),
            [
                "all ports from 10.244.0.0/16 to 0.0.0.0/0",
                "forwarding from 10.244.0.0/16 to 0.0.0.0/0",
                "forwarding from 192.0.2.9/32 to 10.244.0.0/16",
                "port 6442/tcp from 0.0.0.0/0 to 192.0.2.1/32",
                "port 9444/tcp from 192.0.2.9/32 to 0.0.0.0/0",
                "port 10250/tcp from 192.0.2.9/32 to 0.0.0.0/0",
            ]
        );
        cluster.network.manage_firewall = false;
        assert_eq!(ports(&cluster, &[]), None);
    }

    #[test]
    fn no_node_loses_its_rules_while_the_nodes_are_unknown() {
        let ports = ports(&Cluster::default(), &[]).unwrap();
        let present = ports.rules(&[], Some(&nodes(&[7]))).rules;
        assert_eq!(ports.rules(&[], None).in_place_of(&present, &[]), present);
        assert_eq!(ports.rules(&[], Some(&nodes(&[]))).in_place_of(&present, &[]).len(), present.len() - 2);
    }

    #[test]
    fn a_port_that_the_operator_names_is_opened_to_the_nodes_alone_even_before_those_are_known() {
        let ports = ports(&Cluster::default(), &[("etcd", 2379)]).unwrap();
        let present = ports.rules(&[], None).rules;
        let named = Vec::from_iter(parse_ports("22,6443:6500,http"));
        let rules = ports.rules(&[at(2, 6442)], None).in_place_of(&present, &named);
        assert_eq!(
            Vec::from_iter(rules.iter().map(ToString::to_string).filter(|rule| rule.starts_with("port 644"))),
            ["port 6442/tcp from 0.0.0.0/0 to 192.0.2.1/32", "port 6443/tcp from 192.0.2.2/32 to 192.0.2.1/32"]
        );
    }

    #[test]
    fn a_node_can_claim_two_single_addresses_and_no_more() {
        let addresses = ["fd00::1", "0.0.0.0/0", "192.0.2.7", "192.0.2.8"];
        let mut node = json!({
            "metadata": {"annotations": {"flannel.alpha.coreos.com/public-ip": "198.51.100.7"}},
            "status": {"addresses": addresses.map(|address| json!({"type": "InternalIP", "address": address}))},
        });
        assert_eq!(announcement_of(&node).host_addresses(), [[192, 0, 2, 7], [198, 51, 100, 7]].map(Ipv4Addr::from));
        node["metadata"]["annotations"]["flannel.alpha.coreos.com/public-ip"] = "0.0.0.0".into();
        assert_eq!(announcement_of(&node).host_addresses(), [Ipv4Addr::new(192, 0, 2, 7)]);
    }

    #[test]
    fn a_callback_is_open_to_the_controllers_alone() {
        assert_eq!(
            described(&DesiredRules::for_callback(&[at(9, 6442)], &[at(1, 6442)], Some(8472))),
            ["port 6442/tcp from 192.0.2.9/32 to 0.0.0.0/0", "port 8472/udp from 192.0.2.9/32 to 0.0.0.0/0"]
        );
    }
}
