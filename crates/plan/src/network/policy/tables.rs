//! The part of the tables that no policy changes.

use std::net::IpAddr;

use evenkeel_api::layout::BRIDGE;
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::API_SERVICE_PORT;

pub const TABLE: &str = "evenkeel-policy";
/// Each with its nftables family.
pub const TABLES: [(&str, &str); 2] = [("inet", TABLE), ("bridge", TABLE)];
/// The counters of dropped packets, each with its table's family.
///
/// `source` counts packets from an address that is not bound to their link, and `destination` those to one.
pub const COUNTERS: [(&str, &str); 5] =
    [("inet", "ingress"), ("inet", "egress"), ("inet", "source"), ("bridge", "source"), ("bridge", "destination")];

const NEIGHBOUR_DISCOVERY: &str = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }";

/// One transaction that deletes the tables, whether or not they exist.
pub fn remove() -> String {
    TABLES.map(|(family, name)| format!("add table {family} {name}\ndelete table {family} {name}\n")).concat()
}

/// Both tables with empty sets, through which no pod sends or receives.
pub(super) fn empty(subnets: &[IpNet], api_service: IpAddr) -> String {
    bridge_table(subnets) + &inet_table(subnets, api_service)
}

/// Lets a link carry only the addresses that are bound to it.
///
/// The table also sees the host's other bridges, and not every kernel can match a bridge's name. So a link that is not
/// bound is known by the node's subnets, and the `inet` table stops what it sends from other addresses. Such a link may
/// use ARP and NDP, because a pod announces its addresses only once, at its start.
fn bridge_table(subnets: &[IpNet]) -> String {
    let unbound_sources = for_each(subnets, |ip, subnet| format!("{ip} saddr {subnet} counter name source drop"));
    // The second rule stops multicast, and frames that the bridge floods.
    let unbound_destinations = for_each(subnets, |ip, subnet| {
        format!(
            "{ip} daddr {subnet} counter name destination drop
		oifname \"veth*\" {ip} saddr {subnet} drop"
        )
    });
    let link_local = link_local();
    // br_netfilter passes over a tagged frame, and Linux receives one of VLAN 0 as if it had no tag.
    format!(
        "table bridge {TABLE} {{
	counter source {{}}
	counter destination {{}}
	set links {{ type ifname; }}
	set multicast-links {{ type ifname; }}
	set links-ip {{ type ifname . ipv4_addr; }}
	set links-ip6 {{ type ifname . ipv6_addr; }}

	chain tagged {{
		iifname @links counter name source drop
		iifname \"veth*\" @ll,112,16 & 0xfff == 0 counter name source drop
	}}

	chain own-targets {{
	}}

	chain advertisement {{
		@th,64,16 0xfe80 accept
		jump own-targets
		counter name source drop
	}}

	chain other-source {{
		iifname . arp saddr ip @links-ip accept
		{link_local}
		counter name source drop
	}}

	chain from-link {{
		type filter hook prerouting priority filter; policy accept;
		ether type ip iifname . ip saddr @links-ip accept
		ether type 0x8100 jump tagged
		ether type 0x88a8 jump tagged
		icmpv6 type nd-neighbor-advert iifname @links goto advertisement
		iifname . ip6 saddr @links-ip6 accept
		iifname @links goto other-source
		{NEIGHBOUR_DISCOVERY} accept
{unbound_sources}	}}

	chain to-link {{
		type filter hook postrouting priority filter; policy accept;
		oifname . ip daddr @links-ip accept
		oifname . ip6 daddr @links-ip6 accept
		ether type arp accept
		{NEIGHBOUR_DISCOVERY} accept
		ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00 oifname @multicast-links accept
		oifname @links drop
{unbound_destinations}	}}
}}
"
    )
}

/// Judges every packet by its connection, whose tuples name the client and the server as they are without NAT.
///
/// No data passes for being established, so a connection ends with the rule or the pod that it was allowed for. What
/// the host itself sends takes neither hook, and so the kubelet's probes pass.
fn inet_table(subnets: &[IpNet], api_service: IpAddr) -> String {
    let other_sources = IpFamily::ALL.map(|family| other_sources(family, subnets)).concat();
    let egress = for_each(subnets, |ip, _| format!("ct original {ip} saddr vmap @egress-{ip}"));
    let ingress = for_each(subnets, |ip, _| format!("ct reply {ip} saddr vmap @ingress-{ip}"));
    let empty_segments = IpFamily::ALL.map(empty_segments).concat();
    // The other end's node judges its own pod. Our second opinion is only needed when a connection begins.
    let own_ends = for_each(subnets, |ip, subnet| {
        format!(
            "{ip} length <= 60 jump empty-segment
		ct original {ip} saddr {subnet} ct original {ip} saddr vmap @egress-{ip}
		ct reply {ip} saddr {subnet} ct reply {ip} saddr vmap @ingress-{ip}"
        )
    });
    let link_local = link_local();
    let ip = IpFamily::of(api_service).nft_name();
    let api = format!("ct original {ip} daddr {api_service} meta l4proto 6 ct original proto-dst {API_SERVICE_PORT}");
    format!(
        "table inet {TABLE} {{
	counter ingress {{}}
	counter egress {{}}
	counter source {{}}
	set hairpins-ip {{ type ipv4_addr . ipv4_addr; }}
	set hairpins-ip6 {{ type ipv6_addr . ipv6_addr; }}
	set cluster-dns-ip {{ type ipv4_addr; }}
	set cluster-dns-ip6 {{ type ipv6_addr; }}
	map egress-ip {{ type ipv4_addr : verdict; }}
	map egress-ip6 {{ type ipv6_addr : verdict; }}
	map ingress-ip {{ type ipv4_addr : verdict; }}
	map ingress-ip6 {{ type ipv6_addr : verdict; }}
	map untracked-egress-ip {{ type ipv4_addr : verdict; }}
	map untracked-egress-ip6 {{ type ipv6_addr : verdict; }}
	map untracked-ingress-ip {{ type ipv4_addr : verdict; }}
	map untracked-ingress-ip6 {{ type ipv6_addr : verdict; }}

	chain deny-egress {{
		ct original ip saddr . ct reply ip saddr @hairpins-ip return
		ct original ip6 saddr . ct reply ip6 saddr @hairpins-ip6 return
		ct original {ip} saddr @cluster-dns-{ip} {api} return
		counter name egress drop
	}}

	chain deny-ingress {{
		ct original ip saddr . ct reply ip saddr @hairpins-ip return
		ct original ip6 saddr . ct reply ip6 saddr @hairpins-ip6 return
		counter name ingress drop
	}}

	chain no-connection {{
		{NEIGHBOUR_DISCOVERY} ip6 hoplimit 255 accept
		ct state invalid drop
		ct state related meta l4proto {{ 1, 58 }} accept
		ct state related return
		ip saddr vmap @untracked-egress-ip
		ip daddr vmap @untracked-ingress-ip
		ip6 saddr vmap @untracked-egress-ip6
		ip6 daddr vmap @untracked-ingress-ip6
	}}

	chain other-source {{
		{link_local}
		counter name source drop
	}}

	chain empty-segment {{
{empty_segments}	}}

	chain open-connection {{
{own_ends}	}}

	chain forward {{
		type filter hook forward priority filter; policy accept;
{other_sources}		iifname != \"{BRIDGE}\" oifname != \"{BRIDGE}\" accept
		ct state established goto open-connection
		ct state invalid,related,untracked jump no-connection
{egress}{ingress}	}}

	chain input {{
		type filter hook input priority filter; policy accept;
		iifname != \"{BRIDGE}\" accept
{other_sources}		ct direction reply accept
		ct state invalid,related,untracked jump no-connection
{egress}	}}
}}
"
    )
}

/// The rule for what comes from the bridge with a source outside the node's subnets.
fn other_sources(family: IpFamily, subnets: &[IpNet]) -> String {
    let is_other = match family.first_range(subnets) {
        Some(subnet) => format!("{} saddr != {}", family.nft_name(), subnet.trunc()),
        None => format!("meta nfproto {}", family.to_string().to_lowercase()),
    };
    format!("\t\t{is_other} iifname \"{BRIDGE}\" goto other-source\n")
}

/// Passes the segments of an established connection that have no data, and one of the usual lengths of TCP's header.
/// They are most of a short connection's packets, and this costs less than to judge them.
fn empty_segments(family: IpFamily) -> String {
    let ip = family.nft_name();
    // Only IPv4 counts its own header in the length.
    let ip_header = if family == IpFamily::V4 { 20 } else { 0 };
    let rule = |words: u8| format!("\t\t{ip} length {} tcp doff {words} accept\n", ip_header + 4 * words);
    [8, 10, 5].map(rule).concat()
}

/// The rules for what every IPv6 stack sends from a link-local address. None of it counts as forged.
fn link_local() -> String {
    let needed = "nd-neighbor-solicit, nd-neighbor-advert, mld-listener-report, mld2-listener-report";
    format!(
        "icmpv6 type {{ {needed} }} ip6 saddr {{ ::, fe80::/10 }} accept
		icmpv6 type {{ nd-router-solicit, mld-listener-done }} drop"
    )
}

fn for_each(subnets: &[IpNet], rule: impl Fn(&str, IpNet) -> String) -> String {
    let line = |subnet: &IpNet| format!("\t\t{}\n", rule(IpFamily::of_range(*subnet).nft_name(), subnet.trunc()));
    subnets.iter().map(line).collect()
}
