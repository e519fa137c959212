//! The host's side of the pod network: kernel settings, packet rules and the overlay.

pub mod balancing;
pub mod bridge;
pub mod cni_config;
pub mod dns;
pub mod dns_relay;
pub mod firewall;
pub mod host_ports;
pub mod overlay;
pub mod peer_changes;
pub mod peers;
pub mod probe;
pub mod ranges;
pub mod routing;
pub mod ruleset;
pub mod tunnels;

use evenkeel_api::layout::{BRIDGE, NFT_TABLE};
use evenkeel_config::{Provider, Vxlan};
use ipnet::{IpNet, Ipv4Net};

use self::{host_ports::HostPort, ruleset::Chain};

pub const FORWARDING: &str = "net.ipv4.ip_forward";
/// Sends traffic between pods on one bridge through the Service rules.
pub const BRIDGE_FILTERING: &str = "net.bridge.bridge-nf-call-iptables";
/// Lets a connection to a host port on loopback go on to its pod.
pub const LOOPBACK_ROUTING: &str = "net.ipv4.conf.cni0.route_localnet";
/// VPNs stand in for the default route with a few very wide ones, which claim no network of their own.
pub(crate) const WIDEST_NETWORK: u8 = 8;
/// Marks the rules that we add to chains of others.
const RULE_COMMENT: &str = "evenkeel-pods";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DesiredNetwork {
    pub provider: Provider,
    pub vxlan: Vxlan,
    pub pod_cidr: Ipv4Net,
    pub node_subnet: Ipv4Net,
}

impl DesiredNetwork {
    /// The range that we route for. With another provider there is none.
    pub fn routed_range(&self) -> Option<Ipv4Net> {
        (self.provider != Provider::None).then_some(self.pod_cidr.trunc())
    }

    /// Our table, as `nft` lists it.
    pub fn table(&self, ports: &[HostPort]) -> Option<String> {
        let pods = self.routed_range()?;
        let local = self.node_subnet.trunc();
        let host_ports = host_ports::chains(ports);
        let untracked = untracked_tunnel(&self.vxlan);
        // kube-proxy masquerades what it has marked, and masquerading twice breaks VXLAN's checksums.
        // The last rule brings replies to a client outside the pod network back through this node.
        // With `LOOPBACK_ROUTING`, which portmap sets too, pods could reach what listens on the host's loopback
        // (CVE-2020-8558). Replies from a host port get their loopback addresses only after the guard.
        // portmap would also forward a host port on loopback for a neighbour that routes 127.0.0.1 to this host.
        Some(format!(
            "table ip {NFT_TABLE} {{
	chain postrouting {{
		type nat hook postrouting priority srcnat; policy accept;
		meta mark & 0x00004000 == 0x00004000 return
		ip saddr {local} ip daddr != {pods} ip daddr != 224.0.0.0/4 masquerade fully-random
		ip saddr != {pods} ip daddr {pods} ip daddr != {local} masquerade fully-random
	}}

	chain loopback-guard {{
		type filter hook prerouting priority raw; policy accept;
		ip daddr 127.0.0.0/8 iifname \"{BRIDGE}\" drop
		ip saddr 127.0.0.0/8 iifname \"{BRIDGE}\" drop
	}}

	chain loopback-ports {{
		type filter hook forward priority filter; policy accept;
		ct original ip daddr 127.0.0.0/8 drop
	}}
{untracked}{host_ports}}}
"
        ))
    }
}

/// The chains that keep the tunnel's outer packets from connection tracking. No packet answers them, so each would
/// count as a new connection and walk all of kube-proxy's checks. The pods' packets inside are still tracked.
fn untracked_tunnel(vxlan: &Vxlan) -> String {
    // The port alone would also match the answers to a flow that masquerade happened to give that port.
    let header = 0x08 << 56 | u64::from(vxlan.vni) << 8;
    let tunnel = format!("udp dport {} @th,64,64 {header:#x}", vxlan.port);
    format!(
        "
	chain tunnel-in {{
		type filter hook prerouting priority raw; policy accept;
		{tunnel} fib daddr type local notrack
	}}

	chain tunnel-out {{
		type filter hook output priority raw; policy accept;
		{tunnel} notrack
	}}
"
    )
}

pub fn ipv4_ranges(ranges: &[IpNet]) -> impl Iterator<Item = Ipv4Net> {
    ranges.iter().filter_map(|range| match range {
        IpNet::V4(range) => Some(range.trunc()),
        IpNet::V6(_) => None,
    })
}

/// One transaction that puts `table` in place of ours, whether or not that exists.
pub fn replace_table(table: Option<&str>) -> String {
    format!("add table ip {NFT_TABLE}\ndelete table ip {NFT_TABLE}\n{}", table.unwrap_or_default())
}

/// The `nft` commands that make a forward chain pass `pods`, or that take our rules out when there is no range.
///
/// A packet must pass every table's forward chain, so an accept in our own table cannot overrule a drop policy such as
/// Docker's. Our rules go last, where they replace only the policy, and are plain enough for iptables-nft to list.
pub fn open_chain(chain: &Chain, pods: Option<Ipv4Net>) -> Vec<String> {
    let mut wanted = Vec::new();
    if let Some(pods) = pods
        && chain.drops
    {
        wanted.extend([format!("ip saddr {pods} "), format!("ip daddr {pods} ")]);
    }
    let found: Vec<_> = chain.rules.iter().filter(|rule| rule.text.contains(RULE_COMMENT)).collect();
    // A saved and restored rule comes back with a counter, so only its match is compared.
    if found.len() == wanted.len() && found.iter().zip(&wanted).all(|(rule, matcher)| rule.text.starts_with(matcher)) {
        return Vec::new();
    }
    let additions = wanted.iter().map(|matcher| format!("add rule {chain} {matcher}accept comment \"{RULE_COMMENT}\""));
    found.iter().map(|rule| chain.delete(rule)).chain(additions).collect()
}

/// The same as [`open_chain`] for legacy iptables: from the output of `-S FORWARD`, the commands' arguments.
pub fn open_legacy_chain(listing: &str, pods: Option<Ipv4Net>) -> Vec<String> {
    let drops = listing.lines().any(|line| line == "-P FORWARD DROP");
    let rule = |side, pods| format!("FORWARD {side} {pods} -m comment --comment {RULE_COMMENT} -j ACCEPT");
    let mut wanted = Vec::new();
    if let Some(pods) = pods
        && drops
    {
        wanted.extend([rule("-s", pods), rule("-d", pods)]);
    }
    let ours = listing.lines().filter(|line| line.contains(RULE_COMMENT));
    let found: Vec<_> = ours.filter_map(|line| Some(line.strip_prefix("-A ")?.replace('"', ""))).collect();
    if found == wanted {
        return Vec::new();
    }
    found.iter().map(|rule| format!("-D {rule}")).chain(wanted.iter().map(|rule| format!("-A {rule}"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pods() -> Option<Ipv4Net> {
        "10.244.0.0/16".parse().ok()
    }

    fn chain(policy: &str, rules: &str) -> Chain {
        let listing = format!(
            "table ip filter {{\n\tchain FORWARD {{ # handle 1\n\t\ttype filter hook forward priority filter; \
             policy {policy};\n\t\tjump DOCKER # handle 2\n{rules}\t}}\n}}\n"
        );
        ruleset::parse(&listing).remove(0)
    }

    const OURS: &str = "\t\tip saddr 10.244.0.0/16 accept comment \"evenkeel-pods\" # handle 7\n\
                        \t\tip daddr 10.244.0.0/16 counter accept comment \"evenkeel-pods\" # handle 8\n";

    #[test]
    fn only_packets_with_the_tunnels_port_and_header_go_untracked() {
        let chains = untracked_tunnel(&Vxlan { vni: 0xab_cdef, port: 4789, ..Vxlan::default() });
        assert_eq!(
            Vec::from_iter(chains.lines().map(str::trim).filter(|line| line.ends_with("notrack"))),
            [
                "udp dport 4789 @th,64,64 0x8000000abcdef00 fib daddr type local notrack",
                "udp dport 4789 @th,64,64 0x8000000abcdef00 notrack"
            ]
        );
    }

    #[test]
    fn only_a_chain_that_drops_is_opened_and_only_once() {
        assert!(open_chain(&chain("accept", ""), pods()).is_empty());
        assert_eq!(
            open_chain(&chain("drop", ""), pods()),
            [
                "add rule ip filter FORWARD ip saddr 10.244.0.0/16 accept comment \"evenkeel-pods\"",
                "add rule ip filter FORWARD ip daddr 10.244.0.0/16 accept comment \"evenkeel-pods\""
            ]
        );
        assert!(open_chain(&chain("drop", OURS), pods()).is_empty());
    }

    #[test]
    fn closing_a_chain_removes_our_rules_alone() {
        assert_eq!(
            open_chain(&chain("drop", OURS), None),
            ["delete rule ip filter FORWARD handle 7", "delete rule ip filter FORWARD handle 8"]
        );
    }

    #[test]
    fn a_legacy_chain_is_opened_once_and_closed_again() {
        let mut listing = "-P FORWARD DROP\n-A FORWARD -j DOCKER\n".to_owned();
        let added = open_legacy_chain(&listing, pods());
        assert_eq!(added.len(), 2);
        listing += &added.join("\n");
        assert!(open_legacy_chain(&listing, pods()).is_empty());
        assert_eq!(open_legacy_chain(&listing, None), [added[0].replace("-A", "-D"), added[1].replace("-A", "-D")]);
    }
}
