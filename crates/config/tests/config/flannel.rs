//! flannel's JSON network config.

use evenkeel_config::{Loaded, Problem};

use crate::{config, load, refused};

const NET_CONF: &str = r#"{
	"Network": "10.1.0.0/16",
	"SubnetLen": 25,
	"EnableNFTables": false,
	"Backend": {
		"Type": "vxlan",
		"VNI": 4096,
		"Port": 4789,
		"MTU": 1400,
		"DirectRouting": true
	}
}
"#;

fn with_file(yaml: &str, json: &str) -> Result<Loaded, Vec<String>> {
    let yaml = format!("network:\n  flannelFile: net-conf.json\n{yaml}");
    let loaded = evenkeel_config::load("c.yaml", yaml.as_bytes(), &|_| Ok(json.into()));
    loaded.map_err(|problems| problems.iter().map(Problem::to_string).collect())
}

fn inline(json: &str) -> String {
    format!("network:\n  flannel: {json}\n")
}

fn backend(keys: &str) -> String {
    inline(&format!(r#"{{"Network": "10.1.0.0/16", "Backend": {{{keys}}}}}"#))
}

#[test]
fn an_object_text_and_a_file_all_become_our_own_fields() {
    let ours = config(
        "network:
  podCIDRs: [10.1.0.0/16]
  nodeCIDRMaskSizes: [25]
  vxlan: {vni: 4096, port: 4789, mtu: 1400, directRouting: true}",
    );
    let one_line = NET_CONF.replace(['\n', '\t'], " ");
    assert_eq!(config(inline(&one_line)), ours);
    assert_eq!(config(inline(&format!("'{one_line}'"))), ours);
    assert_eq!(config(inline(&format!("|\n    {}", NET_CONF.replace('\n', "\n    ")))), ours);
    let from_file = with_file("  podCIDRs: [10.1.0.0/16]", NET_CONF).unwrap();
    assert_eq!((from_file.config, from_file.warnings), (ours, Vec::new()));
}

#[test]
fn it_is_read_as_flannel_reads_it() {
    let json = r#"{"network": "10.1.0.9/23", "SubnetLen": 0, "backend": {"type": "vxlan", "port": 0, "MTU": null}}"#;
    assert_eq!(config(inline(json)), config("network: {podCIDRs: [10.1.0.0/23], nodeCIDRMaskSizes: [25]}"));
}

#[test]
fn its_ipv6_keys_make_a_dual_stack_or_an_ipv6_cluster() {
    let ranges = |keys: &str, services: &str| {
        let json = format!(r#"{{"Network": "10.1.0.0/16", {keys}, "Backend": {{"Type": "vxlan"}}}}"#);
        let network = config(format!("{}  serviceCIDRs: [{services}]", inline(&json))).cluster.network;
        serde_json::json!([network.pod_cidrs, network.node_cidr_mask_sizes]).to_string()
    };
    let ipv6 = r#""EnableIPv6": true, "IPv6Network": "fd00:1::/56""#;
    let both = "10.96.0.0/12, 'fd00:96::/112'";
    assert_eq!(ranges(ipv6, both), r#"[["10.1.0.0/16","fd00:1::/56"],[24,64]]"#);
    assert_eq!(ranges(ipv6, "'fd00:96::/112', 10.96.0.0/12"), r#"[["fd00:1::/56","10.1.0.0/16"],[64,24]]"#);
    assert_eq!(ranges(&format!(r#"{ipv6}, "IPv6SubnetLen": 72"#), both), r#"[["10.1.0.0/16","fd00:1::/56"],[24,72]]"#);
    assert_eq!(ranges(&ipv6.replace("/56", "/64"), both), r#"[["10.1.0.0/16","fd00:1::/64"],[24,66]]"#);
    assert_eq!(ranges(&format!(r#"{ipv6}, "EnableIPv4": false"#), "'fd00:96::/112'"), r#"[["fd00:1::/56"],[64]]"#);
    assert_eq!(ranges(r#""IPv6Network": "fd00:1::/56""#, "10.96.0.0/12"), r#"[["10.1.0.0/16"],[24]]"#);
}

#[test]
fn what_has_no_effect_gets_a_warning() {
    let loaded = load(inline(r#"{"Network": "10.1.0.0/16", "SubnetMin": "10.1.5.0", "Bakend": {}}"#)).unwrap();
    let warnings = loaded.warnings.iter().map(Problem::to_string).collect::<String>();
    for words in ["SubnetMin: it has no effect", "did you mean `Backend`?", "vxlan is used"] {
        assert!(warnings.contains(words), "{warnings}");
    }
}

#[test]
fn a_mistake_names_its_line_in_flannels_file() {
    let only = |yaml, json: &str| with_file(yaml, json).unwrap_err().join("\n");
    assert_eq!(
        only("  vxlan: {port: 8472}", NET_CONF),
        "c.yaml:3: network.vxlan.port: it is 8472, but flannel's `Port` at net-conf.json:8 makes it 4789; \
         keep one of the two"
    );
    assert!(only("", &NET_CONF.replace("1400", "14")).starts_with("net-conf.json:9: network.vxlan.mtu: "));
    assert!(only("", &NET_CONF.replace("10.1.", "10.96.")).starts_with("net-conf.json:2: network.podCIDRs: "));
    assert!(only("", &NET_CONF.replace("25,", "25")).starts_with("net-conf.json:4: network.flannelFile: "));
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    refused(&[
        (
            &backend(r#""Type": "wireguard", "PSK": "x""#),
            r#"c.yaml:2: network.flannel.Backend.Type: the backend "wire"#,
        ),
        (&backend(r#""Type": "host-gw""#), "DirectRouting"),
        (&backend(""), "`Type` is missing"),
        (&backend(r#""Type": "vxlan", "GBP": true"#), "not supported"),
        (&backend(r#""Type": "vxlan", "Port": "8472""#), "a whole number up to 65535"),
        (&backend(r#""Type": "vxlan", "VNI": 0"#), "a number from 1"),
        (&backend(r#""Type": "vxlan", "VNI": 16777215"#), "cannot be the VNI"),
        (&inline(r#"{"Network": "10.1.0.0/16", "EnableIPv6": true}"#), "`IPv6Network` is missing"),
        (&inline(r#"{"EnableIPv4": false}"#), "neither IPv4 nor IPv6"),
        (&inline(r#"{"Network": "fd00::/56"}"#), "an IPv4 range"),
        (&inline(r#"{"Network": "10.1.0.0"}"#), "an IPv4 range"),
        (&inline("{}"), "`Network` is missing"),
        (&inline("[]"), "expected a JSON object"),
        (&inline("net-conf.json"), "`flannelFile`"),
        ("network: {provider: none, flannel: {Network: 10.1.0.0/16}}", "`provider` is none"),
        ("network: {flannel: {}, flannelFile: a}", "keep one of the two"),
        ("network: {flannelFile: gone.json}", "cannot use `gone.json`"),
        ("network: {vxlan: {port: 0}}", "not a port"),
        ("kind: Node\noverlayInterface: a/b", "an interface name"),
    ]);
}
