//! The nftables rules of the built-in pod network.

use evenkeel_config::IpFamily;
use evenkeel_plan::network::{
    DesiredNetwork,
    host_ports::{Attachment, HostPort},
    open_chain,
    ranges::Ranges,
    replace_table, ruleset, table_name,
};
use insta::assert_snapshot;
use serde_json::json;

use crate::fixtures::{DEFAULTS, FEATURES, load};

fn wanted(yaml: &str) -> DesiredNetwork {
    let network = load(yaml).config.cluster.network;
    let ranges = Ranges::of(&network).unwrap();
    DesiredNetwork {
        provider: network.provider,
        vxlan: network.vxlan,
        pod_ranges: ranges.pod_ranges(),
        node_subnets: ranges.first_subnets(),
    }
}

fn transaction(yaml: &str, ports: &[HostPort]) -> String {
    transaction_in(IpFamily::V4, yaml, ports)
}

fn transaction_in(family: IpFamily, yaml: &str, ports: &[HostPort]) -> String {
    replace_table(&table_name(family), wanted(yaml).table(family, ports).as_deref())
}

#[test]
fn default_table() {
    assert_snapshot!(transaction(DEFAULTS, &[]));
}

#[test]
fn table_with_host_ports() {
    let attachment = json!({
        "containerId": "a",
        "capabilityArgs": {"portMappings": [
            {"HostPort": 80, "ContainerPort": 8080, "Protocol": "tcp"},
            {"HostPort": 53, "ContainerPort": 53, "Protocol": "udp", "HostIP": "192.0.2.1"},
        ]},
        "result": {"ips": [{"address": "10.32.0.5/24"}]},
    });
    let attachment: Attachment = serde_json::from_value(attachment).unwrap();
    assert_snapshot!(transaction(FEATURES, &attachment.host_ports()));
}

#[test]
fn ipv6_table_with_host_ports() {
    let attachment = json!({
        "containerId": "a",
        "capabilityArgs": {"portMappings": [{"HostPort": 80, "ContainerPort": 8080, "Protocol": "tcp"}]},
        "result": {"ips": [{"address": "fd00:244::5/64"}]},
    });
    let attachment: Attachment = serde_json::from_value(attachment).unwrap();
    let yaml = "network: {podCIDRs: ['fd00:244::/56'], serviceCIDRs: ['fd00:96::/112']}";
    assert_eq!(wanted(yaml).table(IpFamily::V4, &[]), None);
    assert_snapshot!(transaction_in(IpFamily::V6, yaml, &attachment.host_ports()));
}

#[test]
fn no_table_without_pod_network() {
    assert_snapshot!(transaction("network: {provider: none}", &[]));
}

#[test]
fn forward_chain_that_drops() {
    let listing = "table ip filter {\n\tchain FORWARD {\n\t\ttype filter hook forward priority 0; policy drop;\n\t}\n}";
    let chains = ruleset::parse(listing);
    let commands = open_chain(&chains[0], &wanted(DEFAULTS).routed_ranges());
    assert_snapshot!(commands.join("\n"));
}
