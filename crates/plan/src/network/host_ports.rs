//! Host ports in our own table, derived from the ports that the runtime records in the CNI result cache.
//!
//! On a host without `iptables`, which the portmap plugin needed before its version 1.6, they are the only rules.
//! Elsewhere they come after portmap's, and take over when something flushes those, as a reload of firewalld can.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use evenkeel_api::layout::BRIDGE;
use evenkeel_config::IpFamily;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::bridge::PodLink;

/// Starts the name of each attachment's cache file, and names the directory of the address leases.
pub const CNI_NETWORK: &str = "evenkeel";

pub fn leases_directory() -> String {
    format!("{}/ipam", evenkeel_api::layout::CONTAINERD_STATE)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    /// Absent: every address of the host in the family of `pod`.
    host: Option<IpAddr>,
    protocol: &'static str,
    port: u16,
    pub pod: IpAddr,
    pod_port: u16,
}

impl HostPort {
    pub fn family(&self) -> IpFamily {
        IpFamily::of(self.pod)
    }
}

/// The match and the action of its rule.
impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, protocol, port, pod, pod_port } = self;
        if let Some(host) = host {
            write!(f, "{} daddr {host} ", self.family().nft_name())?;
        }
        write!(f, "{protocol} dport {port} dnat to {}", SocketAddr::new(*pod, *pod_port))
    }
}

/// What the CNI library keeps of one attachment.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub container_id: String,
    #[serde(default)]
    capability_args: Value,
    #[serde(default)]
    cni_args: Option<Vec<(String, String)>>,
    result: Value,
}

impl Attachment {
    /// The primary family's first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let listed = self.result["ips"].as_array().into_iter().flatten();
        listed.filter_map(|ip| Some(ip["address"].as_str()?.parse::<IpNet>().ok()?.addr())).collect()
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.addresses().first().copied()
    }

    /// One of the runtime's `CNI_ARGS`, such as `K8S_POD_NAME`. Empty if it is not there.
    pub fn argument(&self, name: &str) -> &str {
        self.cni_args.iter().flatten().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    /// The bridge plugin lists the bridge, the host's end of the pod's link, and then the pod's end.
    pub fn link(&self) -> Option<PodLink> {
        let interfaces = &self.result["interfaces"];
        if interfaces[0]["name"] != BRIDGE {
            return None;
        }
        let mac = |index: usize| interfaces[index]["mac"].as_str()?.parse().ok();
        Some(PodLink {
            sandbox: self.container_id.clone(),
            pod: format!("{}/{}", self.argument("K8S_POD_NAMESPACE"), self.argument("K8S_POD_NAME")),
            name: interfaces[1]["name"].as_str()?.into(),
            mac: mac(1),
            bridge_mac: mac(0),
        })
    }

    pub fn host_ports(&self) -> Vec<HostPort> {
        let mut ports = Vec::new();
        for address in self.addresses() {
            let mappings = self.capability_args["portMappings"].as_array().into_iter().flatten();
            ports.extend(mappings.filter_map(|mapping| host_port(mapping, address)));
        }
        ports
    }
}

fn host_port(mapping: &Value, pod: IpAddr) -> Option<HostPort> {
    // Go reads keys in any case, and containerd does not write them as the convention spells them.
    let get = |name| mapping.as_object()?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|found| found.1);
    let port = |name| u16::try_from(get(name)?.as_u64()?).ok().filter(|port| *port > 0);
    let protocol = get("protocol")?.as_str()?;
    let host = match get("hostIP").and_then(Value::as_str) {
        None | Some("") => None,
        Some(address) => Some(address.parse::<IpAddr>().ok()?),
    };
    // As with portmap, a `hostIP` opens the port in its own family alone, also if it is `0.0.0.0` or `::`.
    if host.is_some_and(|host| host.is_ipv4() != pod.is_ipv4() || (host.is_ipv6() && host.is_loopback())) {
        return None;
    }
    Some(HostPort {
        host: host.filter(|host| !host.is_unspecified()),
        protocol: ["tcp", "udp", "sctp"].into_iter().find(|known| known.eq_ignore_ascii_case(protocol))?,
        port: port("hostPort")?,
        pod,
        pod_port: port("containerPort")?,
    })
}

/// The chains for one family's table, as `nft` lists them. Only the host itself reaches a port on its loopback.
pub(super) fn chains(family: IpFamily, ports: &[HostPort]) -> String {
    let ip = family.nft_name();
    let mut forwards = String::new();
    let mut hairpins = String::new();
    for port in ports.iter().filter(|port| port.family() == family) {
        let pod = port.pod;
        forwards += &format!("\t\t{port}\n");
        hairpins += &format!("\t\t{ip} saddr {pod} {ip} daddr {pod} masquerade\n");
    }
    if forwards.is_empty() {
        return String::new();
    }
    let (from_others, loopback, unforwarded) = match family {
        IpFamily::V4 => {
            let masquerade = format!("\t\tip saddr 127.0.0.0/8 oifname \"{BRIDGE}\" masquerade\n");
            ("ip daddr != 127.0.0.0/8 ", masquerade, String::new())
        }
        IpFamily::V6 => ("", String::new(), keep_on_ipv6_loopback(ports)),
    };
    let entry = "fib daddr type local jump host-ports";
    format!(
        "
	chain host-ports {{
{forwards}	}}

	chain prerouting {{
		type nat hook prerouting priority dstnat + 1; policy accept;
		{from_others}{entry}
	}}

	chain output {{
		type nat hook output priority -99; policy accept;
		{entry}
	}}

	chain hairpin {{
		type nat hook postrouting priority srcnat + 1; policy accept;
{loopback}{hairpins}	}}
{unforwarded}"
    )
}

/// The kernel cannot route ::1 to a pod, so a client of `localhost` would hang there, and not go on to 127.0.0.1. Only a
/// connection's first translation counts, and this one, which changes nothing, comes before portmap's and ours.
fn keep_on_ipv6_loopback(ports: &[HostPort]) -> String {
    let mut rules = String::new();
    for HostPort { protocol, port, .. } in ports.iter().filter(|port| port.pod.is_ipv6() && port.host.is_none()) {
        rules += &format!("\t\tip6 daddr ::1 {protocol} dport {port} dnat to ::1\n");
    }
    format!(
        "
	chain loopback-ports {{
		type nat hook output priority -101; policy accept;
{rules}	}}
"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rules(mappings: Value) -> Vec<String> {
        rules_at(json!([{"address": "10.244.0.5/24"}]), mappings)
    }

    fn rules_at(ips: Value, mappings: Value) -> Vec<String> {
        let cached = json!({
            "containerId": "a",
            "capabilityArgs": {"portMappings": mappings},
            "result": {"ips": ips},
        });
        serde_json::from_value::<Attachment>(cached).unwrap().host_ports().iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_port_is_forwarded_at_every_address_or_at_the_one_that_it_names() {
        let mappings = json!([
            {"HostPort": 80, "ContainerPort": 8080, "Protocol": "tcp", "HostIP": ""},
            {"hostPort": 53, "containerPort": 53, "protocol": "UDP", "hostIP": "192.0.2.1"},
        ]);
        assert_eq!(
            rules(mappings),
            ["tcp dport 80 dnat to 10.244.0.5:8080", "ip daddr 192.0.2.1 udp dport 53 dnat to 10.244.0.5:53"]
        );
    }

    #[test]
    fn a_dual_stack_pod_has_its_port_in_both_families_unless_a_host_ip_names_one() {
        let rules = |host: &str| {
            let ips = json!([{"address": "10.244.0.5/24"}, {"address": "fd00:244::5/64"}]);
            rules_at(ips, json!([{"HostPort": 80, "ContainerPort": 8080, "Protocol": "tcp", "HostIP": host}]))
        };
        let ipv4 = "tcp dport 80 dnat to 10.244.0.5:8080";
        let ipv6 = "tcp dport 80 dnat to [fd00:244::5]:8080";
        assert_eq!(rules(""), [ipv4, ipv6]);
        assert_eq!(rules("0.0.0.0"), [ipv4]);
        assert_eq!(rules("::"), [ipv6]);
        assert_eq!(rules("2001:db8::1"), [format!("ip6 daddr 2001:db8::1 {ipv6}")]);
        assert!(rules("::1").is_empty());
    }

    #[test]
    fn only_a_pod_on_our_bridge_has_a_link() {
        let link = |bridge| {
            let cached = json!({
                "containerId": "a",
                "cniArgs": [["K8S_POD_NAME", "web"], ["K8S_POD_NAMESPACE", "shop"]],
                "result": {"interfaces": [{"name": bridge, "mac": "d2:41:b9:3d:2c:bd"}, {"name": "veth4b2e0e72"}]},
            });
            serde_json::from_value::<Attachment>(cached).unwrap().link()
        };
        let ours = link(BRIDGE).unwrap();
        assert_eq!((ours.pod.as_str(), ours.name.as_str()), ("shop/web", "veth4b2e0e72"));
        assert_eq!(ours.bridge_mac, "d2:41:b9:3d:2c:bd".parse().ok());
        assert_eq!(link("docker0"), None);
    }

    #[test]
    fn nothing_but_numbers_and_addresses_reaches_a_rule() {
        let mappings = json!([
            {"HostPort": 80, "ContainerPort": 80, "Protocol": "tcp; flush ruleset"},
            {"HostPort": 80, "ContainerPort": 80, "Protocol": "tcp", "HostIP": "::1"},
            {"HostPort": 65536, "ContainerPort": 80, "Protocol": "tcp"},
            {"HostPort": 0, "ContainerPort": 80, "Protocol": "tcp"},
            7,
        ]);
        assert!(rules(mappings).is_empty());
    }
}
