//! Host ports in our own table, derived from the ports that the runtime records in the CNI result cache.
//!
//! On a host without `iptables`, which the portmap plugin needed before its version 1.6, they are the only rules.
//! Elsewhere they come after portmap's, and take over when something flushes those, as a reload of firewalld can.

use std::{fmt, net::Ipv4Addr};

use evenkeel_api::layout::BRIDGE;
use ipnet::Ipv4Net;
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
    /// Absent: every address of the host.
    host: Option<Ipv4Addr>,
    protocol: &'static str,
    port: u16,
    pub pod: Ipv4Addr,
    pod_port: u16,
}

/// The match and the action of its rule.
impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, protocol, port, pod, pod_port } = self;
        if let Some(host) = host {
            write!(f, "ip daddr {host} ")?;
        }
        write!(f, "{protocol} dport {port} dnat to {pod}:{pod_port}")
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
    pub fn address(&self) -> Option<Ipv4Addr> {
        Some(self.result["ips"][0]["address"].as_str()?.parse::<Ipv4Net>().ok()?.addr())
    }

    /// The bridge plugin lists the bridge, the host's end of the pod's link, and then the pod's end.
    pub fn link(&self) -> Option<PodLink> {
        let interfaces = &self.result["interfaces"];
        if interfaces[0]["name"] != BRIDGE {
            return None;
        }
        let mac = |index: usize| interfaces[index]["mac"].as_str()?.parse().ok();
        let argument =
            |name| self.cni_args.iter().flatten().find(|(key, _)| key == name).map_or("", |(_, value)| value);
        Some(PodLink {
            sandbox: self.container_id.clone(),
            pod: format!("{}/{}", argument("K8S_POD_NAMESPACE"), argument("K8S_POD_NAME")),
            name: interfaces[1]["name"].as_str()?.into(),
            mac: mac(1),
            bridge_mac: mac(0),
        })
    }

    pub fn host_ports(&self) -> Vec<HostPort> {
        let Some(address) = self.address() else { return Vec::new() };
        let mappings = self.capability_args["portMappings"].as_array().into_iter().flatten();
        mappings.filter_map(|mapping| host_port(mapping, address)).collect()
    }
}

fn host_port(mapping: &Value, pod: Ipv4Addr) -> Option<HostPort> {
    // Go reads keys in any case, and containerd does not write them as the convention spells them.
    let get = |name| mapping.as_object()?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|found| found.1);
    let port = |name| u16::try_from(get(name)?.as_u64()?).ok().filter(|port| *port > 0);
    let protocol = get("protocol")?.as_str()?;
    let host = match get("hostIP").and_then(Value::as_str) {
        None | Some("" | "0.0.0.0") => None,
        Some(address) => Some(address.parse().ok()?),
    };
    Some(HostPort {
        host,
        protocol: ["tcp", "udp", "sctp"].into_iter().find(|known| known.eq_ignore_ascii_case(protocol))?,
        port: port("hostPort")?,
        pod,
        pod_port: port("containerPort")?,
    })
}

/// The chains for our table, as `nft` lists them. Only the host itself reaches a port on its loopback.
pub(super) fn chains(ports: &[HostPort]) -> String {
    if ports.is_empty() {
        return String::new();
    }
    let lines = |line: fn(&HostPort) -> String| ports.iter().map(line).collect::<String>();
    let forwards = lines(|port| format!("\t\t{port}\n"));
    let hairpins = lines(|HostPort { pod, .. }| format!("\t\tip saddr {pod} ip daddr {pod} masquerade\n"));
    let entry = "fib daddr type local jump host-ports";
    format!(
        "
	chain host-ports {{
{forwards}	}}

	chain prerouting {{
		type nat hook prerouting priority dstnat + 1; policy accept;
		ip daddr != 127.0.0.0/8 {entry}
	}}

	chain output {{
		type nat hook output priority -99; policy accept;
		{entry}
	}}

	chain hairpin {{
		type nat hook postrouting priority srcnat + 1; policy accept;
		ip saddr 127.0.0.0/8 oifname \"{BRIDGE}\" masquerade
{hairpins}	}}
"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rules(mappings: Value) -> Vec<String> {
        let cached = json!({
            "containerId": "a",
            "capabilityArgs": {"portMappings": mappings},
            "result": {"ips": [{"address": "10.244.0.5/24"}]},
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
