//! What a node needs its host's firewall to let through.
//!
//! An accept in our own nftables table cannot overrule another table's drop, so the rules go into the firewall's own
//! config. There they also outlast a reload or a reboot while no agent runs.

pub mod direct_rules;
pub mod firewalld;
#[cfg(test)]
mod tests;
pub mod ufw;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};

use evenkeel_api::{
    etcd::Sockets,
    membership::{Endpoints, Identity},
};
use evenkeel_config::{Cluster, Component, IpFamily, Provider};
use ipnet::{IpNet, Ipv6Net};

use super::{guard::serves_pods, peers::Announcements, routing::anywhere};

const LINK_LOCAL: IpNet = IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10));

/// Accepts what matches. Both ranges are of one family. The order of the fields puts the rules that a node needs first before those for each peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    /// Absent: every protocol and port.
    port: Option<Port>,
    chain: Chain,
    from: IpNet,
    to: IpNet,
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
    pub fn family(self) -> IpFamily {
        IpFamily::of_range(self.from)
    }

    fn input(port: Port, from: IpNet) -> Self {
        Self { port: Some(port), chain: Chain::Input, from, to: anywhere(IpFamily::of_range(from)) }
    }

    fn for_anyone(at: SocketAddr) -> Self {
        Self { to: at.ip().into(), ..Self::input(Port::tcp(at.port()), anywhere(IpFamily::of(at.ip()))) }
    }

    fn forward(from: IpNet, to: IpNet) -> Self {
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
fn parse_range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(Into::into))
}

/// The default asks for no rule at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DesiredRules {
    rules: BTreeSet<Rule>,
    pods: Vec<IpNet>,
    other_nodes: Vec<IpNet>,
    /// The Nodes are not known, so a rule that is not among `rules` may still be needed.
    keeps_others: bool,
}

impl DesiredRules {
    /// For a host that is no node yet, and that the controllers call back.
    pub fn for_callback(controllers: &[SocketAddr], tcp: &[SocketAddr], udp: Option<u16>) -> Self {
        let ports = tcp.iter().map(|address| Port::tcp(address.port())).chain(udp.map(Port::udp));
        let sources = ranges(controllers.iter().map(SocketAddr::ip));
        let rules = ports.flat_map(|port| sources.iter().map(move |from| Rule::input(port, *from)));
        Self { rules: rules.collect(), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Our rules after the change, given those that the firewall has. Where a rule of the operator's names a port,
    /// it says who may call that, and we add only the nodes.
    fn in_place_of(&self, present: &BTreeSet<Rule>, named: &[NamedPorts]) -> BTreeSet<Rule> {
        let mut rules = if self.keeps_others { &self.rules | present } else { self.rules.clone() };
        for rule in self.rules.iter().filter(|rule| rule.from.prefix_len() == 0) {
            if rule.port.is_some_and(|port| named.iter().any(|ports| ports.contains(&port.number))) {
                rules.remove(rule);
                let nodes = self.other_nodes.iter().filter(|from| IpFamily::of_range(**from) == rule.family());
                rules.extend(nodes.map(|from| Rule { from: *from, ..*rule }));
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
    address: IpAddr,
    for_anyone: BTreeSet<Rule>,
    for_nodes: BTreeSet<Port>,
    for_controllers: BTreeSet<Port>,
    /// For the nodes' addresses in the primary family.
    tunnel: Option<Port>,
    /// For the ranges that the config lets in.
    for_allowed_sources: BTreeSet<Rule>,
    pods: Vec<IpNet>,
    /// Packets for this node's pods can arrive with another node's own address as their source.
    is_routed_directly: bool,
}

impl ServedPorts {
    /// Absent if the firewall is left to the operator.
    pub fn of(
        cluster: &Cluster,
        identity: &Identity,
        pods: &[IpNet],
        endpoints: &Endpoints,
        etcd_members: &BTreeMap<Component, Sockets>,
    ) -> Option<Self> {
        let network = &cluster.network;
        if !network.manage_firewall {
            return None;
        }
        let pods: Vec<_> = pods.iter().map(IpNet::trunc).collect();
        let port = |at: SocketAddr| (!at.ip().is_loopback()).then_some(Port::tcp(at.port()));
        // On a worker too: a restored controller announces itself there, from an address that nobody knows yet.
        let mut public = vec![endpoints.node_api];
        if let Some(plane) = endpoints.control_plane {
            public.push(plane.api);
            let secondary = identity.secondary_address.filter(|_| plane.api.ip() == identity.address);
            public.extend(secondary.map(|address| SocketAddr::new(address, plane.api.port())));
        }
        let for_anyone = public.into_iter().filter(|at| !at.ip().is_loopback()).map(Rule::for_anyone).collect();
        // Not only the API servers call the kubelet: a pod such as metrics-server does, with its node's address.
        let mut for_nodes = BTreeSet::from_iter(port(endpoints.kubelet));
        for_nodes.extend(cluster.agent.metrics_port.map(Port::tcp));
        let tunnel = network.vxlan_port().map(Port::udp);
        let mut for_controllers = BTreeSet::new();
        let mut for_allowed_sources = BTreeSet::new();
        for (member, sockets) in etcd_members {
            for_controllers.extend(port(sockets.peer));
            let clients = if serves_pods(cluster, *member) { &mut for_nodes } else { &mut for_controllers };
            clients.extend(port(sockets.client));
            for port in [sockets.peer, sockets.client].into_iter().filter_map(port) {
                let sources = cluster.etcd.allowed_source_ranges.iter();
                for_allowed_sources.extend(sources.map(|from| Rule::input(port, from.trunc())));
            }
        }
        for from in network.allowed_source_ranges.iter().map(IpNet::trunc) {
            for_allowed_sources.extend(tunnel.map(|port| Rule::input(port, from)));
            for_allowed_sources.extend(to_pods(from, &pods));
        }
        Some(Self {
            address: identity.address,
            for_anyone,
            for_nodes,
            for_controllers,
            tunnel,
            for_allowed_sources,
            pods,
            is_routed_directly: network.vxlan.direct_routing || network.provider == Provider::None,
        })
    }

    /// Opens the API and the node API only to the cluster's nodes.
    pub fn without_anyone(mut self) -> Self {
        self.for_nodes.extend(std::mem::take(&mut self.for_anyone).iter().filter_map(|rule| rule.port));
        self
    }

    /// `controllers` are from the node's stored view, so etcd can form while there is no API to list the `nodes`.
    pub fn rules(&self, controllers: &BTreeSet<IpAddr>, nodes: Option<&Announcements>) -> DesiredRules {
        let mut others = controllers.clone();
        for node in nodes.iter().flat_map(|nodes| nodes.values()) {
            let addresses = node.host_addresses();
            if !addresses.contains(&self.address) {
                others.extend(addresses);
            }
        }
        let other_nodes = ranges(others);

        let mut rules = &self.for_anyone | &self.for_allowed_sources;
        for pods in &self.pods {
            let from_pods = Rule::forward(*pods, anywhere(IpFamily::of_range(*pods)));
            rules.extend([from_pods, Rule { chain: Chain::Input, ..from_pods }]);
        }
        // The firewall also sees what pods on one bridge send each other, such as their neighbour discovery.
        rules.extend(to_pods(LINK_LOCAL, &self.pods));
        for from in ranges(controllers.iter().copied()) {
            rules.extend(self.for_controllers.iter().map(|port| Rule::input(*port, from)));
        }
        for from in other_nodes.iter().copied() {
            let tunnel = self.tunnel.filter(|_| IpFamily::of_range(from) == IpFamily::of(self.address));
            rules.extend(self.for_nodes.iter().chain(&tunnel).map(|port| Rule::input(*port, from)));
            if self.is_routed_directly {
                rules.extend(to_pods(from, &self.pods));
            }
        }
        // The firewall may have been told to do without the other family.
        rules.retain(|rule| rule.family().first_range(&self.pods).is_some());
        DesiredRules { rules, pods: self.pods.clone(), other_nodes, keeps_others: nodes.is_none() }
    }
}

/// Absent if pods have no address in that family.
fn to_pods(from: IpNet, pods: &[IpNet]) -> Option<Rule> {
    Some(Rule::forward(from, IpFamily::of_range(from).first_range(pods)?))
}

/// The fewest ranges that hold these addresses and no other.
fn ranges(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpNet> {
    IpNet::aggregate(&addresses.into_iter().map(IpNet::from).collect())
}
