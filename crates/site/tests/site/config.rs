use evenkeel_config::{Component, Content, Loaded};
use serde_json::json;

use crate::*;

pub const NOW: i64 = 1_800_000_000;
const CLUSTER: &str = "evenkeel/Cluster/v1";
const CHILD: &str = "site, parentSelector: {a: 1}, actions: [{method: merge, path: .}]";

/// Each file that is named holds its own name.
pub fn load(site: &Site) -> Result<Loaded, Vec<Problem>> {
    let manifest =
        |name: &str| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}, "from": name});
    site.load(&|name| Ok(name.into()), &|name| Ok(Content::File(manifest(name).to_string().into())), NOW)
}

fn base(data: &str) -> String {
    of_schema(CLUSTER, "base", "global, abstract: true", "labels: {a: 1}", data)
}

pub fn layered() -> String {
    base("{kubernetes: {version: v1.34.3}, components: {kubelet: {args: {--max-pods: 9, v: 1.10}}}}")
        + &of_schema(CLUSTER, "own", CHILD, "", "{name: edge, components: {kubelet: {args: {max-pods: 7}}}}")
        + &of_schema("evenkeel/Node/v1", "n1", "site", "", "{address: 192.0.2.1}")
}

#[test]
fn layers_and_a_plain_file_give_the_same_config() {
    let plain = "kind: Node\nname: n1\naddress: 192.0.2.1\n---\napiVersion: evenkeel/v1\nkind: Cluster\nname: edge\n\
        kubernetes: {version: 1.34.3}\ncomponents: {kubelet: {args: {--max-pods: 7, --v: '1.10'}}}";
    let wanted = evenkeel_config::load("", plain.as_bytes(), &|_| unreachable!()).unwrap().config;
    assert_eq!(load(&site(&[&layered()])).unwrap().config, wanted);
    let as_site = Site::render(&[file("s.yaml", plain)], Missing::Refuse);
    assert_eq!(load(&as_site).unwrap().config, wanted);
    let printed = Site::render(&[file("s.yaml", as_site.to_yaml(WHOLE))], Missing::Refuse);
    assert_eq!(load(&printed).unwrap().config, wanted);
}

#[test]
fn a_path_finds_a_flag_with_or_without_its_dashes() {
    let layering = "site, parentSelector: {a: 1}, actions: [{method: delete, path: .components.etcd.args.a}]";
    let all = base("{components: {etcd: {args: {--a: 1, b: 2}}}}") + &of_schema(CLUSTER, "own", layering, "", "{}");
    let args = &load(&site(&[&all])).unwrap().config.cluster.components[&Component::Etcd].args;
    assert_eq!(Vec::from_iter(args.keys()), ["--b"]);
}

#[test]
fn faults_of_the_whole_come_together_each_from_the_file_that_has_the_value() {
    let node = |name, address| format!("---\nkind: Node\nname: {name}\naddress: {address}\n");
    let files = [
        file("base/c.yaml", POLICY.to_owned() + &base("\n  kubernetes: {version: 1.30}")),
        file("own/c.yaml", of_schema(CLUSTER, "own", CHILD, "", "\n  network: {serviceCIDRs: [10.244.0.0/20]}")),
        file("own/n.yaml", node("a", "192.0.2.1") + &node("b", "192.0.2.1") + &node("a", "192.0.2.2")),
        file("own/x.yaml", of_schema("evenkeel/node/v1", "x", "site", "", "{}")),
    ];
    let found = lines(&load(&Site::render(&files, Missing::Refuse)).unwrap_err());
    let wanted = [
        "base/c.yaml:8: kubernetes.version: Kubernetes 1.30 is not supported",
        "own/c.yaml:5: network.serviceCIDRs: the pod range",
        "own/n.yaml:8: nodes.1.address: 192.0.2.1 is another Node's too",
        "own/n.yaml:10: evenkeel/Node/v1 `a` is already on line 2",
        "own/x.yaml:2: the schema `evenkeel/node/v1` is not known; did you mean `evenkeel/Node/v1`?",
    ];
    assert!(
        found.len() == wanted.len() && found.iter().zip(wanted).all(|(is, wanted)| is.starts_with(wanted)),
        "{found:#?}"
    );
}

#[test]
fn an_even_number_of_controllers_is_warned_of() {
    let controllers = |count| {
        (0..count).map(|at| format!("---\n{{kind: Node, name: n{at}, role: controller}}\n")).collect::<String>()
    };
    is_one(&load(&site(&[&controllers(2)])).unwrap().warnings, "2 controllers, an even number");
    assert_eq!(load(&site(&[&controllers(3)])).unwrap().warnings, []);
}

#[test]
fn a_named_file_is_beside_the_one_that_names_it_and_is_no_document() {
    let parent = base("{host: {files: {/etc/a: {contentFile: a.json}}}, addons: {x: {manifestsFrom: ../shared}}}");
    let files = [
        file("base/a.json", "{not even JSON"),
        file("base/c.yaml", POLICY.to_owned() + &parent),
        file("own/c.yaml", of_schema(CLUSTER, "own", CHILD, "", "{}")),
        file("own/stray.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: a}}"),
        file("shared/deep/x.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: a}}"),
    ];
    let loaded = load(&Site::render(&files, Missing::Refuse)).unwrap();
    assert_eq!(json!(loaded.config.cluster.host.files)["/etc/a"]["content"], "base/a.json");
    is_one(&loaded.warnings, "own/stray.yaml:1: the file holds another program's objects");
}

#[test]
fn a_secret_that_is_written_into_the_config_is_hidden_too() {
    let site = site(&["---\nregistries: {a.test: {username: me, password: hunter2}}"]);
    assert!(site.to_yaml(WHOLE).contains("hunter2") && !site.to_yaml(Detail::default()).contains("hunter2"));
}

const PASSPHRASE: &str = "deckhand/Passphrase/v1";

fn taking_a_passphrase(to: &str, data: &str) -> String {
    let rule =
        format!("substitutions: [{{src: {{schema: {PASSPHRASE}, name: p, path: .}}, dest: {{path: \"{to}\"}}}}]");
    of_schema(CLUSTER, "own", "site", &rule, data)
}

#[test]
fn no_message_quotes_a_secret_that_is_in_the_wrong_place() {
    let secret = of_schema(PASSPHRASE, "p", "site", "", "'hunter \"2\"'");
    for to in [".name", ".kubernetes.version", ".api.extraNames[0]", ".network.provider"] {
        let found = lines(&load(&site(&[&secret, &taking_a_passphrase(to, "{}")])).unwrap_err()).concat();
        assert!(found.contains("(hidden)") && !found.contains("hunter"), "{found}");
    }
}

#[test]
fn only_what_follows_from_an_allowed_gap_is_excused() {
    let load = |data| {
        load(&Site::render(&[file("s", taking_a_passphrase(".registries.'a.test'.password", data))], Missing::Warn))
    };
    assert_eq!(load("{registries: {a.test: {username: me}}}").unwrap().warnings.len(), 2);
    is_one(&load("{name: '!', registries: {a.test: {username: me}}}").unwrap_err(), "not a cluster name");
}
