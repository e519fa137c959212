//! YAML, and the shape of the documents.

use evenkeel_config::{Arg, Component, Config, TEMPLATE, Version};
use proptest::prelude::*;
use serde_json::json;

use crate::{FULL, PEM, config, load, mistakes, refused};

#[test]
fn every_field_is_read() {
    let loaded = load(FULL).unwrap();
    let cluster = &loaded.config.cluster;
    let node = &loaded.config.nodes[0];
    assert_eq!(loaded.warnings, []);
    assert_eq!(cluster.kubernetes.version, Some(Version::new(1, 34, 3).into()));
    assert_eq!(cluster.network.pod_cidrs, ["10.32.0.0/14".parse().unwrap()]);
    assert_eq!(cluster.certificates.lifetime.to_string(), "2160h");
    let registry = &cluster.registries["registry.example.com:5000"];
    assert_eq!(registry.ca.as_deref(), Some(PEM));
    assert_eq!(registry.password.as_ref().unwrap().expose(), "hunter 2");
    assert_eq!(node.labels["example.com/rack"], "07");
    assert_eq!(loaded.origins.0["components.kubelet.args.--max-pods"].to_string(), "c.yaml:15");
    assert_eq!(loaded.origins.0["nodes.0.address"].to_string(), "c.yaml:58");
}

#[test]
fn the_template_and_bare_documents_mean_the_defaults() {
    for text in [TEMPLATE, "kind: Cluster", "{}", "---\nnetwork:\ncomponents:\nregistries:\n---\n"] {
        assert_eq!(config(text), Config::default(), "{text}");
    }
}

#[test]
fn the_examples_in_the_template_are_valid() {
    let lines: Vec<_> = TEMPLATE.lines().skip(2).map(|line| line.trim_start_matches('#')).collect();
    assert_eq!(config(lines.join("\n")).nodes[0].name.as_deref(), Some("node-1"));
}

#[test]
fn all_mistakes_are_reported_together_in_the_order_of_the_file() {
    let text = "\
netwrok: {}
network:
  podCidrs: [10.0.0.0/16]
  serviceCIDRs: [10.244.0.0/20]
  provider: flannel
components:
  apiserver: {}
---
a: [
---
kind: Node
name: Node_1
adress: 192.0.2.1
";
    let found = mistakes(text);
    assert_eq!(
        found[..5],
        [
            "c.yaml:1: netwrok: unknown key; did you mean `network`?",
            "c.yaml:3: network.podCidrs: unknown key; did you mean `podCIDRs`?",
            "c.yaml:4: network.serviceCIDRs: the pod range 10.244.0.0/16 and the Service range 10.244.0.0/20 overlap; \
             move one of them",
            "c.yaml:5: network.provider: `flannel` is not known; choose from vxlan, none",
            "c.yaml:7: components.apiserver: unknown key; did you mean `kube-apiserver`?",
        ]
    );
    assert!(found[5].contains("not valid YAML"), "{found:#?}");
    assert!(found[6].starts_with("c.yaml:12: nodes.0.name: `Node_1` is not a node name"), "{found:#?}");
    assert_eq!(found[7..], ["c.yaml:13: nodes.0.adress: unknown key; did you mean `address`?"]);
}

#[test]
fn flags_keep_their_text() {
    let config =
        config("components: {etcd: {args: {--a: 1.10, --b: 010, --c: no, --d: null, --e: [1e3, x], --f: ''}}}");
    let args: Vec<_> = config.cluster.components[&Component::Etcd].args.values().map(|Arg(all)| all.clone()).collect();
    assert_eq!(args, [&["1.10"][..], &["010"], &["no"], &[], &["1e3", "x"], &[""]]);
}

#[test]
fn a_flag_is_the_same_with_or_without_its_dashes() {
    let with = |args: &str| format!("components: {{kubelet: {{args: {{{args}}}}}}}");
    assert_eq!(config(with("max-pods: 9, -v: 2, a: true")), config(with("--max-pods: '9', --v: '2', --a: 'true'")));
    refused(&[(&with("v: 1, --v: 2"), "args.--v: this key is already on line 1")]);
}

#[test]
fn a_key_can_be_repeated_with_the_same_value() {
    for (repeated, once) in [
        ("name: a\nname: 'a'", "name: a"),
        (
            "api: {nodeAPIPort: 1, extraNames: [a]}\napi: {extraNames: [a], nodeAPIPort: 1}",
            "api: {nodeAPIPort: 1, extraNames: [a]}",
        ),
        ("components: {kubelet: {args: {v: 2, --v: 2}}}", "components: {kubelet: {args: {v: 2}}}"),
    ] {
        assert_eq!(config(repeated), config(once));
    }
    refused(&[
        ("components: {kubelet: {config: {a: 1, a: '1'}}}", "already on line 1, with another value"),
        ("api: {extraNames: [a, b]}\napi: {extraNames: [b, a]}", "already on line 1"),
        ("api: {nodeAPIPort: 1}\napi: {nodeAPIPort: 1, nodeAPIPort: 2}", "already on line 1"),
    ]);
}

#[test]
fn a_components_config_is_typed_as_yaml_1_2() {
    let config = config(
        "components: {kubelet: {config: {a: 1, b: '1', c: no, d: True, e: ~, f: 0o17, g: -.5, h: !!str 2, i: inf}}}",
    );
    assert_eq!(
        json!(config.cluster.components[&Component::Kubelet].config),
        json!({"a": 1, "b": "1", "c": "no", "d": true, "e": null, "f": 15, "g": -0.5, "h": "2", "i": "inf"})
    );
}

#[test]
fn anchors_and_merges_work() {
    let config = config("components:\n  etcd: {env: &e {A: 1, B: 2}}\n  kubelet:\n    env: {B: 3, <<: *e}");
    assert_eq!(json!(config.cluster.components[&Component::Kubelet].env), json!({"A": "1", "B": "3"}));
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    let little: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<_> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [windows.into_bytes(), little, big] {
        assert_eq!(load(bytes), load(FULL));
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    assert_eq!(mistakes(b"name: a\n# caf\xe9\n"), ["c.yaml:2: this is not UTF-8 text; save the file as UTF-8"]);
    // UTF-16 with half a character at its end, and UTF-16 without a byte order mark.
    assert_eq!(mistakes(b"\xff\xfea\0\n\0b"), ["c.yaml:2: this is not UTF-8 text; save the file as UTF-8"]);
    assert!(mistakes(b"a\0:\0 \0b\0").concat().ends_with("save it as UTF-8"));
    let joined = mistakes("\u{feff}name: a\r\n---\r\n\u{feff}kind: Node\r\n").concat();
    assert!(joined.starts_with("c.yaml:3: ") && joined.contains("byte order mark"), "{joined}");
    refused(&[
        ("", "the file is empty"),
        ("# nothing\n---\n", "the file is empty"),
        ("name: a\n\0\0", "c.yaml:2: the file holds a NUL"),
        ("network:\n\u{a0}\u{a0}provider: none", "no-break space"),
        ("kind: Cluster\nname:\u{a0}a\napi: {}", "no-break space"),
        ("name: a\n```", "Markdown fences"),
        ("- a", "must be a map"),
        ("network:\n\tprovider: none", "c.yaml:2: this is not valid YAML: the line is indented with a tab"),
        ("name: a\nname: b", "c.yaml:2: name: this key is already on line 1"),
        ("name: a\n---\nname: b", "c.yaml:3: there is already a Cluster document, on line 1"),
        ("apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nfoo: 1", "reads evenkeel/v1"),
        ("kind: node", "did you mean `Node`?"),
        ("name: !include other.yaml", "tags are not supported"),
        ("name: {{ name }}", "fill in the template"),
        ("name:", "name: expected a value, found nothing"),
        ("name: \"a\\0\"", "NUL"),
        ("podCIDRs: []", "it belongs under a key such as `network`"),
        ("taints: []", "a document with `kind: Node`"),
        ("network: {podCIDRs: 10.0.0.0/16}", "expected a list, found a single value"),
        ("network: {nodeCIDRMaskSizes: [/24]}", "`/24` is not a whole number"),
        ("kubernetes: {version: 1.30}", "Kubernetes 1.30 is not supported"),
        ("kubernetes: {version: latest}", "`latest` is not a version"),
        ("registries: {a: {plainHttp: yes}}", "write true or false"),
        ("components:\n  etcd:\n    args:\n      - --a=b", "c.yaml:3: components.etcd.args: expected a map"),
        ("components:\n  etcd:\n    args:\n      --debug:\n", "`true` for a switch"),
        ("components: {kubelet: {config: {mode: 0644}}}", "octal or decimal"),
        ("assets: {programs: {kubelte: {}}}", "did you mean `kubelet`?"),
        ("kind: Node\ntaints: [{key: a}]", "`effect` is missing"),
        ("kind: Node\naddress: 192.0.2.1/24", "no length or port"),
        ("kind: Node\nssh: -oProxyCommand=id", "is not a destination for ssh"),
        ("kind: Node\nssh: 'root@a;id'", "is not a destination for ssh"),
        ("keys: {encryption: short}", "keys.encryption: this is not 32 bytes"),
        ("keys: {hosts: short}", "keys.hosts: it has fewer than 32"),
        ("a: &a [*a]", "alias"),
    ]);
}

#[test]
fn aliases_and_nesting_cannot_exhaust_the_machine() {
    let level = |n: usize, width| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n}, ").repeat(width));
    let chain = |length, width| format!("a0: &a0 x\n{}", (0..length).map(|n| level(n, width)).collect::<String>());
    refused(&[
        (&chain(12, 9), "too large"),
        (&chain(500, 1), "too deeply"),
        (&"- ".repeat(200), "too deeply"),
        (&"[".repeat(9000), "too deeply"),
    ]);
}

proptest! {
    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(
        at in 0..FULL.len(), cut in 0..40_usize, insert in "[-:\\[\\]{}&*!|>'\"#, \n\t0a~é]{0,6}",
    ) {
        let text = format!("{}{insert}{}", &FULL[..at], &FULL[(at + cut).min(FULL.len())..]);
        for problem in load(&text).err().unwrap_or_default() {
            prop_assert!(problem.origin.is_some(), "{problem}");
        }
    }
}
