//! The nftables table.

use std::{
    collections::BTreeSet,
    fmt::Display,
    net::{IpAddr, SocketAddr},
};

use evenkeel_api::layout::BRIDGE;
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{COUNTERS, Controllers, DesiredGuard, KnownSources, TABLE, nodes::OtherNodes};
use crate::network::overlay::{Overlay, device_name};

/// After the operator's own rules. A joining host can then tell their silence from our refusal.
const LATE: &str = "filter + 10";
/// Only the start of a connection is checked, so no change of addresses cuts one that etcd has.
const CONNECTS: &str = "tcp flags & (syn | ack) == syn";
const DROP_TUNNEL: &str = "counter name \"tunnel\" drop";

/// The rules of the base chains, and the table's other parts.
#[derive(Default)]
struct Parts {
    declarations: Vec<String>,
    prerouting: Vec<String>,
    input: Vec<String>,
    forward: Vec<String>,
}

impl DesiredGuard {
    /// Absent if the node has nothing to guard.
    pub fn table(&self, controllers: &Controllers, known: &KnownSources) -> Option<String> {
        if self.overlay.is_none() && self.etcd_ports.is_empty() {
            return None;
        }
        let controller_addresses = known.addresses_of(controllers);
        let nodes = known.nodes.as_ref();
        let mut parts = Parts::default();
        parts.declarations.extend(COUNTERS.map(|name| block(&format!("counter {name}"), [])));
        if let Some(nodes) = nodes.filter(|_| self.depends_on_nodes()) {
            parts.declare_nodes(&(&nodes.addresses | &controller_addresses));
        }
        if let (Some(overlay), Some(nodes)) = (&self.overlay, nodes) {
            self.guard_tunnel(overlay, &mut parts);
            self.guard_routed(overlay, nodes, &mut parts);
        }
        if !self.etcd_ports.is_empty() {
            self.guard_etcd(controllers, &controller_addresses, nodes, &mut parts);
        }
        Some(parts.into_table())
    }

    /// A packet in the tunnel can have any source, so whoever may send one can pass for any pod.
    fn guard_tunnel(&self, overlay: &Overlay, parts: &mut Parts) {
        let port = overlay.vxlan.port;
        let from_pods = format!("iifname {{ \"{BRIDGE}\", \"{}\" }} {DROP_TUNNEL}", device_name(&overlay.vxlan));
        let allowed = matching("saddr", &self.allowed_to_pods, "accept");

        let vni = overlay.vxlan.vni;
        // Another VXLAN link may share the port.
        let of_other_link = format!("@th,64,32 0x8000000 @th,96,24 != {vni:#x} accept");
        let mut received = vec!["iifname \"lo\" accept".into(), of_other_link, from_pods.clone()];
        // No node sends its tunnel packets there, but a Service could lead a pod's there under a node's address.
        received.extend(matching("daddr", &self.pod_ranges, DROP_TUNNEL));
        received.extend(matching_nodes("saddr", "accept"));
        received.extend(allowed.clone());
        received.push(DROP_TUNNEL.into());
        parts.declarations.push(block("chain tunnel", received));
        parts.input.push(format!("udp dport {port} jump tunnel"));

        // Masquerade would give these this node's address. Pods may have tunnels of their own to each other, and this
        // node may be the router between other nodes.
        let mut forwarded = matching("daddr", &self.pod_ranges, "accept");
        forwarded.push(from_pods);
        forwarded.push(format!("ct status dnat {DROP_TUNNEL}"));
        forwarded.extend(matching_nodes("saddr", "accept"));
        forwarded.extend(allowed);
        forwarded.extend(matching_nodes("daddr", DROP_TUNNEL));
        parts.declarations.push(block("chain forwarded-tunnel", forwarded));
        parts.forward.push(format!("udp dport {port} @th,96,24 {vni:#x} jump forwarded-tunnel"));
    }

    /// This comes before DNAT, where a packet for a NodePort, a host port or a load balancer is not yet one for a pod.
    fn guard_routed(&self, overlay: &Overlay, nodes: &OtherNodes, parts: &mut Parts) {
        let mut rules = vec!["ct direction reply accept".into(), "ct state related accept".into()];
        rules.extend(accept_macs(nodes));
        let on_other_links = matching("saddr", &nodes.without_ethernet, "accept");
        rules.extend(on_other_links.iter().map(|rule| format!("meta iiftype != ether {rule}")));
        if overlay.vxlan.direct_routing {
            rules.extend(matching("saddr", &nodes.without_annotation, "accept"));
        }
        rules.extend(matching("saddr", &self.allowed_to_pods, "accept"));
        rules.push("counter name \"routed\" drop".into());
        parts.declarations.push(block("chain routed", rules));

        parts
            .prerouting
            .push(format!("iifname {{ \"lo\", \"{BRIDGE}\", \"{}\" }} accept", device_name(&overlay.vxlan)));
        parts.prerouting.extend(matching("daddr", self.pod_ranges.iter().chain(&self.service_ranges), "jump routed"));
        // Through a NodePort or a host port, another host could otherwise pass for a pod that a NetworkPolicy allows.
        parts.prerouting.extend(matching("saddr", &self.pod_ranges, "jump routed"));
    }

    fn guard_etcd(
        &self,
        controllers: &Controllers,
        addresses: &BTreeSet<IpAddr>,
        nodes: Option<&OtherNodes>,
        parts: &mut Parts,
    ) {
        let mut rules = vec!["iifname \"lo\" accept".into()];
        let sources: Vec<_> = addresses.iter().copied().map(IpNet::from).collect();
        rules.extend(matching("saddr", sources.iter().chain(&self.allowed_to_etcd), "accept"));
        rules.push("meta l4proto tcp counter name \"etcd\" reject with tcp reset".into());
        parts.declarations.push(block("chain etcd", rules));

        if let Some(nodes) = nodes
            && self.etcd_ports.iter().any(|port| port.serves_pods)
        {
            // Another CNI may give pods addresses of its own choice. They come through the datastore's Service.
            let mut rules = vec!["ct status dnat accept".into()];
            rules.extend(matching("saddr", &self.pod_ranges, "accept"));
            rules.extend(matching_nodes("saddr", "accept"));
            // Masquerade may choose an address that the Node does not list, such as a temporary IPv6 one.
            rules.extend(accept_macs(nodes));
            rules.push("jump etcd".into());
            parts.declarations.push(block("chain datastore", rules));
        }
        for port in self.etcd_ports.iter().filter(|port| nodes.is_some() || !port.serves_pods) {
            parts.input.push(connection_to(port.address, if port.serves_pods { "datastore" } else { "etcd" }));
        }
        // The other controllers would take this one's pods for it, because of masquerade.
        parts.forward.extend(controllers.etcd_ports.iter().map(|address| connection_to(*address, "etcd")));
    }
}

impl Parts {
    fn declare_nodes(&mut self, addresses: &BTreeSet<IpAddr>) {
        for family in IpFamily::ALL {
            let mut lines = vec![format!("type {}", family.nft_address_type())];
            let elements: Vec<_> = addresses.iter().filter(|address| IpFamily::of(**address) == family).collect();
            if !elements.is_empty() {
                lines.push(format!("elements = {}", list(elements)));
            }
            self.declarations.push(block(&format!("set nodes-{}", family.nft_name()), lines));
        }
    }

    fn into_table(mut self) -> String {
        let hooks =
            [("prerouting", "mangle", self.prerouting), ("input", LATE, self.input), ("forward", LATE, self.forward)];
        for (hook, priority, rules) in hooks.into_iter().filter(|(.., rules)| !rules.is_empty()) {
            let head = format!("type filter hook {hook} priority {priority}; policy accept;");
            self.declarations.push(block(&format!("chain {hook}"), [head].into_iter().chain(rules)));
        }
        format!("table {TABLE} {{\n{}}}\n", self.declarations.join("\n"))
    }
}

fn block(head: &str, lines: impl IntoIterator<Item = String>) -> String {
    let body: String = lines.into_iter().map(|line| format!("\t\t{line}\n")).collect();
    format!("\t{head} {{\n{body}\t}}\n")
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("{{ {} }}", Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", "))
}

/// A rule for each family that has any of the ranges. They are merged, because `nft` refuses those that overlap.
fn matching<'a>(field: &str, ranges: impl IntoIterator<Item = &'a IpNet>, action: &str) -> Vec<String> {
    let merged = IpNet::aggregate(&ranges.into_iter().map(IpNet::trunc).collect());
    let mut rules = Vec::new();
    for family in IpFamily::ALL {
        let of_family: Vec<_> = merged.iter().filter(|range| IpFamily::of_range(**range) == family).collect();
        if !of_family.is_empty() {
            rules.push(format!("{} {field} {} {action}", family.nft_name(), list(of_family)));
        }
    }
    rules
}

fn accept_macs(nodes: &OtherNodes) -> Option<String> {
    (!nodes.macs.is_empty()).then(|| format!("ether saddr {} accept", list(&nodes.macs)))
}

fn matching_nodes(field: &str, action: &str) -> [String; 2] {
    IpFamily::ALL.map(IpFamily::nft_name).map(|protocol| format!("{protocol} {field} @nodes-{protocol} {action}"))
}

/// Go takes either family's unspecified address for all addresses of both.
fn connection_to(address: SocketAddr, chain: &str) -> String {
    let ip = address.ip();
    let host = if ip.is_unspecified() { String::new() } else { format!("{} daddr {ip} ", IpFamily::of(ip).nft_name()) };
    format!("{host}tcp dport {} {CONNECTS} jump {chain}", address.port())
}
