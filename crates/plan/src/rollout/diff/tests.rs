use evenkeel_api::node_state::generations::Proposal;
use evenkeel_config::Loaded;

use super::{lines::HIDDEN_CONTENT, summary::Summary, *};
use crate::rollout::generation;
use crate::rollout::generation::tests::running;

pub fn config(text: &str) -> Loaded {
    evenkeel_config::load("c.yaml", text.as_bytes(), &|_| Err(std::io::ErrorKind::NotFound.into())).unwrap()
}

fn on_a_controller(old: &str, new: &str) -> Difference {
    let [old, new] = [old, new].map(|text| config(text).config);
    let identity = Identity::new("n1", [192, 0, 2, 1]);
    between(Side::alone(&old, None), Side::alone(&new, None), &identity, Role::Controller, Secrecy::Hide).unwrap()
}

fn summarize(old: &str, new: &str) -> Summary {
    let new = config(new);
    summary::of_configs(&config(old).config, &new.config, &new.origins)
}

const DEFAULTS: &str = "kind: Cluster";

#[test]
fn a_flag_restarts_its_component_alone_and_a_name_only_issues_a_certificate() {
    let flag = on_a_controller(DEFAULTS, "components: {kube-scheduler: {args: {--v: 2}}}");
    assert_eq!(flag.restarts, [(Component::KubeScheduler, vec!["+ --v=2".to_owned()])].into());
    assert!(flag.files.is_empty() && flag.certificates.is_empty());
    let name = on_a_controller(DEFAULTS, "api: {extraNames: [k8s.example.test]}");
    assert_eq!(name, Difference { certificates: vec!["kube-apiserver".into()], ..Difference::default() });
}

#[test]
fn a_secret_that_changes_is_named_and_never_shown() {
    let text = |secret: &str| {
        format!(
            "registries: {{r.test: {{username: me, password: {secret}}}}}
components: {{kubelet: {{env: {{ANY: {secret}}}}}}}
addons: {{shop: {{chartFiles: {{Chart.yaml: a}}, values: {{db: [{{url: {secret}}}], same: hunter0}}}}}}"
        )
    };
    let changed = on_a_controller(&text("hunter2"), &text("hunter3"));
    assert_eq!(changed.restarts[&Component::Kubelet], ["~ ANY changes (hidden)"]);
    assert!(changed.files.values().any(|lines| *lines == [HIDDEN_CONTENT]), "{changed:?}");
    let [old, new] = ["hunter2", "hunter3"].map(|secret| config(&text(secret)).config);
    let keys = ["addons.shop.values.db.0.url", "components.kubelet.env.ANY", "registries.r.test.password"];
    assert_eq!(of_configs(&old, &new, Secrecy::Hide)[1..], keys.map(|key| format!("~ {key} changes (hidden)")));
    assert!(of_configs(&old, &new, Secrecy::Show).concat().contains("ANY: hunter3"));

    let added = on_a_controller(DEFAULTS, &text("hunter3"));
    let removed = summarize(&text("hunter3"), DEFAULTS);
    let shown = format!("{changed:?}{added:?}{removed:?}{:?}", of_configs(&Config::default(), &new, Secrecy::Hide));
    assert!(!shown.contains("hunter") && !shown.contains("bWU6aHVudGVy"), "{shown}");
}

#[test]
fn what_goes_is_not_said_to_be_written_restarted_or_issued() {
    let old = "host: {files: {/etc/a: {content: a}}}\netcd: {datastores: {x: {clientPort: 3379, peerPort: 3380}}}";
    let gone = on_a_controller(old, DEFAULTS);
    assert!(gone.deletes.contains(&"/etc/a".into()) && !gone.files.contains_key(&PathBuf::from("/etc/a")), "{gone:?}");
    assert_eq!((gone.stops, gone.certificates), (vec!["etcd-x".parse().unwrap()], vec![]));
    let mode =
        on_a_controller("host: {files: {/etc/a: {content: a}}}", "host: {files: {/etc/a: {content: a, mode: 644}}}");
    assert_eq!(Vec::from_iter(mode.files.into_values()), [["~ mode 0600 -> 0644"]]);
}

#[test]
fn no_node_is_shown_with_a_value_that_is_not_its_own() {
    let set = on_a_controller(DEFAULTS, "components: {kubelet: {config: {resolvConf: /etc/mine, podPidsLimit: 77}}}");
    assert_eq!(Vec::from_iter(set.files.into_values()), [["+ podPidsLimit: 77", "+ resolvConf: \"/etc/mine\""]]);

    let nodes = |second: &str, third: &str| {
        let node = |name, file| {
            format!("{{kind: Node, name: {name}, components: {{kubelet: {{config: {{resolvConf: {file}}}}}}}}}")
        };
        config(&format!("{}\n---\n{}", node("n2", second), node("n3", third))).config
    };
    let mut lines = of_configs(&nodes("/a", "/b"), &nodes("/b", "/c"), Secrecy::Hide);
    lines.retain(|line| !line.starts_with(' '));
    let lines = Vec::from_iter(lines.iter().map(|line| line.replace(' ', "")));
    assert_eq!(lines, ["@Noden2", "-resolvConf:/a", "+resolvConf:/b", "@Noden3", "-resolvConf:/b", "+resolvConf:/c"]);
}

#[test]
fn a_file_of_one_line_removes_all_that_it_leaves_out() {
    let full = "
addons:
  local-storage: {values: {reclaimPolicy: Retain}}
  shop: {chartFiles: {Chart.yaml: a}}
api: {extraNames: [a.test]}
components:
  kube-apiserver: {config: {admission: {plugins: []}, auditPolicy: {rules: []}}}
etcd: {snapshots: {folder: /mnt/backups, keep: 40}}
host: {files: {/etc/a: {content: a}}}";
    let summary = summarize(full, "components: {kubelet: {config: {maxPods: 50}}}");
    assert_eq!(
        summary.to_string(),
        "summary:
  added:     components.kubelet.config.maxPods
  changed:   nothing
  restarted: nothing
  removed:   addons.local-storage.values.reclaimPolicy (was Retain)
             addons.shop
             api.extraNames (was a.test)
             components.kube-apiserver.config.admission
             components.kube-apiserver.config.auditPolicy
             etcd.snapshots.folder (was /mnt/backups)
             etcd.snapshots.keep (was 40)
             host.files./etc/a"
    );
}

fn manifests(names: &[&str]) -> String {
    let objects = names.iter().map(|name| format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}}}"));
    serde_json::json!({"addons": {"a": {"manifests": objects.collect::<Vec<_>>().join("\n---\n")}}}).to_string()
}

#[test]
fn each_kind_of_removal_is_found() {
    let chart = |more: &str| format!("addons: {{a: {{chartFiles: {{Chart.yaml: a}}, {more}}}}}");
    let store = |more: &str| format!("etcd: {{datastores: {{x: {{clientPort: 3379, peerPort: 3380, {more}}}}}}}");
    let flag = |value: &str| format!("components: {{kubelet: {{args: {{--a: {value}}}}}}}");
    let taint = |key: &str| format!("{{kind: Node, name: n1, taints: [{{key: {key}, effect: NoSchedule}}]}}");
    for (old, new, removed) in [
        (DEFAULTS, "addons: {local-storage: {enabled: false}}", "addons.local-storage"),
        (DEFAULTS, "network: {provider: none}", "the built-in pod network"),
        (&manifests(&["x", "w"]), &manifests(&["x", "z"]), "addons.a (the ConfigMap w)"),
        (&chart("timeout: 9m"), &chart(""), "addons.a.timeout (was 9m)"),
        (&chart("values: {l: [1, 2]}"), &chart("values: {l: [1]}"), "addons.a.values.l (1 of its 2 items)"),
        (&chart("values: {l: [{a: 1, b: 2}]}"), &chart("values: {l: [{a: 1}]}"), "addons.a.values.l.0.b"),
        (&chart("values: {l: [{a: 1, b: 2}]}"), &chart("values: {l: [{c: 3}, {a: 1}]}"), "addons.a.values.l.0.b"),
        (&chart("values: {l: [{name: x}]}"), &chart("values: {l: [{name: w}, {name: z}]}"), "addons.a.values.l.0"),
        (
            &chart("namespace: x"),
            &chart("namespace: z"),
            "addons.a (all that it has in the namespace x; it is installed anew)",
        ),
        (&store("kubernetesEvents: true"), &store(""), "etcd.datastores.x.kubernetesEvents (was true)"),
        (&flag("b"), &flag("null"), "components.kubelet.args.--a (was b)"),
        (&flag("[b, c]"), &flag("b"), "components.kubelet.args.--a"),
        ("api: {extraNames: [a.test]}", "api: {extraNames: [b.test]}", "api.extraNames (was a.test)"),
        ("{kind: Node, name: n1, labels: {rack: a}}", "{kind: Node, name: n1}", "n1: labels.rack (was a)"),
        (&taint("a"), &taint("b"), "n1: taints.a:NoSchedule"),
        (
            "host: {files: {/etc/a: {content: a}}}",
            "host: {files: {/etc/a: {content: a, role: worker}}}",
            "host.files./etc/a (from each node that is no worker)",
        ),
    ] {
        assert_eq!(summarize(old, new).removed, [removed]);
    }
}

#[test]
fn adding_and_altering_removes_nothing() {
    let chart = |values: &str| format!("addons: {{a: {{chartFiles: {{Chart.yaml: a}}, values: {values}}}}}");
    for (old, new) in [
        ("etcd: {snapshots: {keep: 40}}", "etcd: {snapshots: {keep: 12}}"),
        ("api: {extraNames: [a.test]}", "api: {extraNames: [b.test, a.test]}"),
        ("kubernetes: {version: 1.34.3}", DEFAULTS),
        ("addons: {local-storage: {enabled: false}}", DEFAULTS),
        ("{kind: Node, name: n1, address: 192.0.2.1}", "{kind: Node, name: n1, labels: {a: b}}"),
        (&chart("{on: true, l: [{a: 1}, {b: 2}]}"), &chart("{on: false, l: [{b: 2}, {a: 1}], more: 1}")),
        (&chart("{l: [{a: 1, c: 1}, {b: 2}]}"), &chart("{l: [{b: 2}, {a: 1, c: 5}]}")),
        (&manifests(&["x"]), &manifests(&["w", "x"])),
    ] {
        let summary = summarize(old, new);
        assert!(summary.removed.is_empty() && summary != Summary::default(), "{new}: {summary}");
    }
}

#[test]
fn up_removes_only_from_a_config_that_has_worked() {
    let next = |node: &evenkeel_api::node_state::NodeState, text: &str| {
        let Loaded { config, origins, .. } = config(text);
        generation::next_generation(
            node,
            Proposal { document: config.nodes.first().map(|_| 0), config, origins, source: None },
        )
    };
    let mut node = running();
    node.generations.desired.assets = None;
    node.generations.last_good = None;
    node.generations.desired = next(&node, "{kind: Node, labels: {rack: a}}");
    assert_eq!(summary::summary_of(&node, &next(&node, DEFAULTS)), None);

    node.generations.last_good = Some(node.generations.desired.clone());
    assert_eq!(summary::summary_of(&node, &next(&node, DEFAULTS)).unwrap().removed, ["n1: labels.rack (was a)"]);
    node.generations.desired =
        next(&node, "{kind: Node, labels: {rack: a}, components: {kubelet: {args: {--typo: 1}}}}");
    let corrected = summary::summary_of(
        &node,
        &next(&node, "{kind: Node, labels: {rack: a}, components: {kubelet: {args: {--v: 1}}}}"),
    );
    let Summary { removed, restarted, .. } = corrected.unwrap();
    assert_eq!((removed, restarted), (vec![], [(Component::Kubelet, vec!["n1".into()])].into()));
}
