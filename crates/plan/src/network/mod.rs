//! The host's side of the pod network: kernel settings, packet rules and the overlay.

pub mod balancing;
pub mod bridge;
pub mod cni_config;
pub mod dns;
pub mod dns_relay;
pub mod firewall;
pub mod forward_chains;
pub mod forwarding;
pub mod guard;
pub mod host_ports;
pub mod overlay;
pub mod peer_changes;
pub mod peers;
pub mod policy;
pub mod policy_feed;
pub mod probe;
pub mod ranges;
pub mod routing;
pub mod ruleset;
pub mod tunnels;

use evenkeel_api::layout::{BRIDGE, NFT_TABLE};
use evenkeel_config::{IpFamily, Provider, Vxlan};
use ipnet::IpNet;

pub use self::forward_chains::{open_chain, open_legacy_chain};
use self::{host_ports::HostPort, ranges::Ranges};

pub const FORWARDING: &str = "net.ipv4.ip_forward";
pub const IPV6_FORWARDING: &str = "net.ipv6.conf.all.forwarding";
/// Sends traffic between pods on one bridge through the Service rules.
pub const BRIDGE_FILTERING: &str = "net.bridge.bridge-nf-call-iptables";
pub const IPV6_BRIDGE_FILTERING: &str = "net.bridge.bridge-nf-call-ip6tables";
/// Lets a connection to a host port on loopback go on to its pod.
pub const LOOPBACK_ROUTING: &str = "net.ipv4.conf.cni0.route_localnet";
/// VPNs stand in for the default route with a few very wide ones, which claim no network of their own.
pub(crate) const WIDEST_NETWORK: u8 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredNetwork {
    pub provider: Provider,
    pub vxlan: Vxlan,
    /// The primary family's first.
    pub pod_ranges: Vec<IpNet>,
    /// In the same order. While the cluster gains a family, the second may be missing.
    pub node_subnets: Vec<IpNet>,
}

impl DesiredNetwork {
    /// The ranges that we route for. With another provider there are none.
    pub fn routed_ranges(&self) -> Vec<IpNet> {
        if self.provider == Provider::None { Vec::new() } else { self.pod_ranges.iter().map(IpNet::trunc).collect() }
    }

    pub fn has_family(&self, family: IpFamily) -> bool {
        family.first_range(&self.pod_ranges).is_some()
    }

    /// The kernel settings that must be 1, with any provider.
    pub fn sysctls(&self) -> Vec<&'static str> {
        let of_family = |range: &IpNet| match IpFamily::of_range(*range) {
            IpFamily::V4 => [FORWARDING, BRIDGE_FILTERING],
            IpFamily::V6 => [IPV6_FORWARDING, IPV6_BRIDGE_FILTERING],
        };
        self.pod_ranges.iter().flat_map(of_family).collect()
    }

    /// Our table for one family, as `nft` lists it. Absent if this node's pods have no address of that family.
    pub fn table(&self, family: IpFamily, ports: &[HostPort]) -> Option<String> {
        let pods = family.first_range(&self.routed_ranges())?;
        let local = family.first_range(&self.node_subnets)?.trunc();
        let name = table_name(family);
        let ip = family.nft_name();
        let (is_routed, guards) = match family {
            IpFamily::V4 => ("ip daddr != 224.0.0.0/4", loopback_guards()),
            IpFamily::V6 => ("ip6 daddr != ff00::/8 ip6 daddr != fe80::/10", String::new()),
        };
        let is_underlay = self.pod_ranges.first().map(|range| IpFamily::of_range(*range)) == Some(family);
        let untracked = if is_underlay { untracked_tunnel(&self.vxlan) } else { String::new() };
        let host_ports = host_ports::chains(family, ports);
        // kube-proxy masquerades what it has marked, and masquerading twice breaks VXLAN's checksums.
        // The last rule brings replies to a client outside the pod network back through this node.
        Some(format!(
            "table {name} {{
	chain postrouting {{
		type nat hook postrouting priority srcnat; policy accept;
		meta mark & 0x00004000 == 0x00004000 return
		{ip} saddr {local} {ip} daddr != {pods} {is_routed} masquerade fully-random
		{ip} saddr != {pods} {ip} daddr {pods} {ip} daddr != {local} masquerade fully-random
	}}
{guards}{untracked}{host_ports}}}
"
        ))
    }
}

/// The subnets that a node's pod network uses. When a new family is rolled back, the config loses its range before the
/// node loses its subnet.
pub fn node_subnets(ranges: &Ranges, assigned: &[IpNet]) -> Vec<IpNet> {
    let has_range = |subnet: &IpNet| ranges.pod_range(IpFamily::of_range(*subnet)).is_some();
    assigned.iter().map(IpNet::trunc).filter(has_range).collect()
}

/// With [`LOOPBACK_ROUTING`], which portmap sets too, pods could reach what listens on the host's loopback
/// (CVE-2020-8558). Replies from a host port get their loopback addresses only after the guard. portmap would also
/// forward a host port on loopback for a neighbour that routes 127.0.0.1 to this host. IPv6 never routes ::1.
fn loopback_guards() -> String {
    format!(
        "
	chain loopback-guard {{
		type filter hook prerouting priority raw; policy accept;
		ip daddr 127.0.0.0/8 iifname \"{BRIDGE}\" drop
		ip saddr 127.0.0.0/8 iifname \"{BRIDGE}\" drop
	}}

	chain loopback-ports {{
		type filter hook forward priority filter; policy accept;
		ct original ip daddr 127.0.0.0/8 drop
	}}
"
    )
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

/// The family and the name of the table that [`DesiredNetwork::table`] gives.
pub fn table_name(family: IpFamily) -> String {
    format!("{} {NFT_TABLE}", family.nft_name())
}

/// Whether a table of this name, without its family, is one of ours that a reconciler of its own keeps.
pub fn has_own_reconciler(table: &str) -> bool {
    table.strip_prefix(NFT_TABLE).is_some_and(|rest| rest.starts_with('-'))
}

/// One transaction that puts `table` in place of the one with this family and name, whether or not that exists.
pub fn replace_table(name: &str, table: Option<&str>) -> String {
    format!("add table {name}\ndelete table {name}\n{}", table.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn the_settings_follow_the_config_and_the_tables_follow_the_nodes_subnets() {
        let dual_stack = overlay::tests::dual_stack();
        let mut wanted = DesiredNetwork {
            provider: Provider::Vxlan,
            vxlan: dual_stack.vxlan,
            pod_ranges: dual_stack.pods.clone(),
            node_subnets: vec![dual_stack.subnet],
        };
        assert_eq!(wanted.sysctls(), [FORWARDING, BRIDGE_FILTERING, IPV6_FORWARDING, IPV6_BRIDGE_FILTERING]);
        assert_eq!(wanted.table(IpFamily::V6, &[]), None);
        let ipv4 = wanted.table(IpFamily::V4, &[]);
        wanted.node_subnets = dual_stack.subnets();
        assert!(wanted.table(IpFamily::V6, &[]).is_some());
        assert_eq!(wanted.table(IpFamily::V4, &[]), ipv4);
    }
}
