//! The nftables rules of the built-in pod network.

use evenkeel_plan::network::{
    DesiredNetwork,
    host_ports::{Attachment, HostPort},
    open_chain,
    ranges::Ranges,
    replace_table, ruleset,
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
        pod_cidr: ranges.pods,
        node_subnet: ranges.first_subnet(),
    }
}

fn transaction(yaml: &str, ports: &[HostPort]) -> String {
    replace_table(wanted(yaml).table(ports).as_deref())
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
fn no_table_without_pod_network() {
    assert_snapshot!(transaction("network: {provider: none}", &[]));
}

#[test]
fn forward_chain_that_drops() {
    let listing = "table ip filter {\n\tchain FORWARD {\n\t\ttype filter hook forward priority 0; policy drop;\n\t}\n}";
    let chains = ruleset::parse(listing);
    let commands = open_chain(&chains[0], wanted(DEFAULTS).routed_range());
    assert_snapshot!(commands.join("\n"));
}
