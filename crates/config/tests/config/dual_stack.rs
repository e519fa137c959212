//! Ranges and addresses of either family, or of both.

use evenkeel_config::IpFamily::{V4, V6};

use crate::{config, load, refused};

const PODS: &str = "10.244.0.0/16, 'fd00:244::/56'";
const SERVICES: &str = "10.96.0.0/12, 'fd00:96::/112'";

fn network(pods: &str, services: &str, more: &str) -> String {
    format!("network: {{podCIDRs: [{pods}], serviceCIDRs: [{services}], {more}}}")
}

fn dual_stack(more: &str) -> String {
    network(PODS, SERVICES, more)
}

fn ipv6_only(more: &str) -> String {
    network("'fd00:244::/56'", "'fd00:96::/112'", more)
}

fn with_node(cluster: &str, keys: &str) -> String {
    format!("{cluster}\n---\n{{kind: Node, {keys}}}")
}

#[test]
fn the_first_pod_range_gives_the_primary_family() {
    let families = |text: String| config(text).cluster.network.families();
    assert_eq!(families(dual_stack("")), [V4, V6]);
    assert_eq!(families(ipv6_only("")), [V6]);
    assert_eq!(families(network("'fd00:244::/56', 10.244.0.0/16", "'fd00:96::/112', 10.96.0.0/12", "")), [V6, V4]);
}

#[test]
fn a_range_needs_no_quotes() {
    let text = "network: {podCIDRs: [10.244.0.0/16, fd00:244::/56], serviceCIDRs: [10.96.0.0/12, fd00:96::/112]}";
    assert_eq!(config(text), config(dual_stack("")));
}

#[test]
fn a_mask_size_that_is_left_out_follows_the_family() {
    let sizes = |text: String| config(text).cluster.network.node_cidr_mask_sizes;
    assert_eq!(sizes(dual_stack("")), [24, 64]);
    assert_eq!(sizes(dual_stack("nodeCIDRMaskSizes: [25]")), [25, 64]);
    assert_eq!(sizes(dual_stack("nodeCIDRMaskSizes: [25, 72]")), [25, 72]);
    assert_eq!(sizes(ipv6_only("")), [64]);
}

#[test]
fn a_dual_stack_config_is_shown_and_loads_again() {
    let loaded = config(with_node(&dual_stack("policy: false"), "address: 192.0.2.1, secondaryAddress: '2001:db8::1'"));
    assert_eq!(config(loaded.show().unwrap()), loaded);
}

#[test]
fn ranges_that_kubernetes_or_the_kernel_cannot_use_are_refused() {
    refused(&[
        ("network: {podCIDRs: ['fd00:244::/56']}", "such as this one with fd00:96::/112"),
        (&network(PODS, "'fd00:96::/112', 10.96.0.0/12", ""), "the first pod range is IPv4"),
        (&network("10.244.0.0/16", SERVICES, ""), "pods have no IPv6 addresses"),
        (&network("10.244.0.0/16, 10.245.0.0/16", "10.96.0.0/12", ""), "more than one IPv4 range"),
        (&network(PODS, "10.96.0.0/12, 10.100.0.0/16", ""), "10.96.0.0/12 and 10.100.0.0/16 overlap"),
        (&network(PODS, "10.96.0.0/12, 'fd00:244::/112'", ""), "the pod range fd00:244::/56 and the Service range"),
        (&network(PODS, "10.96.0.0/12, 'fd00:96::/64'", ""), "use a length from /108 to /124"),
        (&network("10.244.0.0/16, 'fd00::/40'", SERVICES, ""), "use at most 56"),
        (&network("10.244.0.0/16, 'fd00::/80'", SERVICES, ""), "a node's /64 does not fit"),
        (&network("10.244.0.0/16, 'fe80::/56'", SERVICES, ""), "link-local"),
        (&network("10.244.0.0/16, 'fd00::1/56'", SERVICES, ""), "did you mean fd00::/56?"),
        (&dual_stack("nodeCIDRMaskSizes: [24, 125]"), "use at most 124"),
        ("network: {nodeCIDRMaskSizes: [24, 64]}", "more mask sizes than pod ranges"),
        (&dual_stack("vxlan: {mtu: 1329}"), "use at least 1330"),
        (&ipv6_only("vxlan: {mtu: 1349}"), "use at least 1350"),
    ]);
}

#[test]
fn services_may_have_further_ranges_or_only_one_family() {
    let further = load(network(PODS, &format!("{SERVICES}, 10.112.0.0/16, 'fd00:97::/108'"), "")).unwrap();
    assert_eq!((further.config.cluster.network.service_cidrs.len(), further.warnings), (4, Vec::new()));
    let warnings = load(network(PODS, "10.96.0.0/12", "")).unwrap().warnings;
    assert!(matches!(&warnings[..], [one] if one.to_string().contains("Services do not")), "{warnings:?}");
}

#[test]
fn a_nodes_addresses_follow_the_clusters_families() {
    let dual = dual_stack("");
    let twice = format!("{dual}\n---\n{{kind: Node, name: b, secondaryAddress: '2001:db8::1'}}");
    refused(&[
        (&with_node("kind: Cluster", "address: '2001:db8::1'"), "give an IPv4 address, or give the cluster IPv6"),
        (&with_node(&ipv6_only(""), "address: 192.0.2.1"), "give an IPv6 address"),
        (&with_node(&dual, "address: '2001:db8::1'"), "this one as `secondaryAddress`"),
        (&with_node("kind: Cluster", "secondaryAddress: '2001:db8::1'"), "the cluster has only IPv4"),
        (&with_node(&dual, "secondaryAddress: 192.0.2.2"), "give an IPv6 address"),
        (&with_node(&dual, "secondaryAddress: 'fe80::1'"), "link-local"),
        (&with_node(&dual, "secondaryAddress: '::ffff:192.0.2.1'"), "IPv4-mapped"),
        (&with_node(&dual, "secondaryAddress: 'fd00:244::7'"), "is inside network.podCIDRs"),
        (&with_node(&twice, "name: a, secondaryAddress: '2001:db8::1'"), "another Node's"),
    ]);
}

#[test]
fn a_node_document_alone_is_for_a_cluster_of_any_family() {
    let node = config("{kind: Node, address: '2001:db8::1', secondaryAddress: 192.0.2.1}").nodes.remove(0);
    assert_eq!(node.addresses().len(), 2);
    refused(&[("{kind: Node, address: 192.0.2.1, secondaryAddress: 192.0.2.2}", "give an IPv6 address")]);
}

#[test]
fn a_datastores_service_is_in_any_range_of_the_primary_family() {
    let with_service = |cluster: String, address: &str| {
        format!(
            "{cluster}\netcd: {{datastores: {{a: {{clientPort: 1, peerPort: 2, service: {{address: '{address}'}}}}}}}}"
        )
    };
    config(with_service(ipv6_only(""), "fd00:96::b"));
    config(with_service(network("10.244.0.0/16", "10.96.0.0/12, 10.112.0.0/16", ""), "10.112.0.10"));
    refused(&[
        (&with_service(ipv6_only(""), "fd00:96::a"), "cluster DNS"),
        (&with_service(dual_stack(""), "fd00:96::b"), "not an address for a Service in 10.96.0.0/12"),
    ]);
}

#[test]
fn a_registry_may_be_at_an_ipv6_address() {
    assert_eq!(config("registries: {'[2001:db8::1]:5000': {}, '[2001:db8::1]': {}}").cluster.registries.len(), 2);
    for host in ["2001:db8::1", "[2001:db8:0::1]:5000", "[2001:db8::1]:0", "[[2001:db8::1]]"] {
        refused(&[(&format!("registries: {{'{host}': {{}}}}"), "not a registry's host")]);
    }
}
