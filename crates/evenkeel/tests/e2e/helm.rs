//! Charts under Helm 3 and Helm 4, and their CRDs.

use evenkeel_lab::{Init, SWITCH, Share, Spec};
use serde_json::{Value, json};

use crate::{
    addons::{self, repository_files},
    assets::serve_at,
    charts::{config_map, definition, head},
    fixtures::{BUSYBOX, pod},
    harness::{Node, expect, provided, scenarios},
};

const HELM_3: &str = "/lab/helm-3";
const NEEDS_THE_CLUSTER: &str =
    r#"{{ if not (lookup "v1" "Namespace" "" "kube-system") }}{{ fail "there is no cluster" }}{{ end }}"#;

/// A chart that only a cluster with its CRDs can render. `sub` is an archive in it, and `extra` is turned off.
fn write_operator(node: &Node, edition: &str, kubernetes: &str) {
    let described =
        |kind| definition(kind).replace("{type: object,", &format!("{{description: {edition}, type: object,"));
    let extra = json!({"name": "extra", "version": "1.0.0", "condition": "extra.enabled"});
    let dependencies = json!([{"name": "sub", "version": "1.0.0"}, extra]);
    let chart = json!({
        "apiVersion": "v2", "name": "operator", "version": "1.0.0",
        "kubeVersion": kubernetes, "dependencies": dependencies,
    });
    let has_kind = r#"{{ if not (.Capabilities.APIVersions.Has "lab.test/v1/Gear") }}{{ fail "no Gears" }}{{ end }}"#;
    let gear = json!({"apiVersion": "lab.test/v1", "kind": "Gear", "metadata": {"name": "one"}, "edition": edition});
    for (path, text) in [
        ("operator/Chart.yaml", chart.to_string()),
        ("operator/values.yaml", "extra: {enabled: false}".into()),
        ("operator/crds/gear.yaml", described("Gear")),
        ("operator/crds/other.yaml", config_map("beside-crds")["manifests"].as_str().unwrap().into()),
        ("operator/templates/gear.yaml", format!("{NEEDS_THE_CLUSTER}{has_kind}\n{gear}")),
        ("operator/charts/extra/Chart.yaml", head("extra")),
        ("operator/charts/extra/crds/lever.yaml", described("Lever")),
        ("sub/Chart.yaml", head("sub")),
        ("sub/crds/wheel.yaml", described("Wheel")),
        ("sub/templates/check.yaml", NEEDS_THE_CLUSTER.into()),
    ] {
        node.host.write(format!("/root/{path}"), text).unwrap();
    }
    node.sh("tar czf operator/charts/sub-1.0.0.tgz sub");
}

/// `config` gives the node's config with these further add-ons.
fn crds_follow_their_chart(node: &Node, config: impl Fn(Value) -> String) {
    let operator = json!({"chartFrom": "operator", "repair": false, "prune": ["CustomResourceDefinition"]});
    let with_operator = config(json!({"operator": operator}));
    let editions = || {
        node.kubectl(
            "get crd gears.lab.test levers.lab.test springs.lab.test wheels.lab.test --ignore-not-found \
            -o 'jsonpath={range .items[*]}{.spec.names.kind}={.spec.versions[0].schema.openAPIV3Schema.description} {end}'",
        )
    };
    node.sh("rm -rf operator");
    write_operator(node, "first", ">=1.30.0-0");
    // It is there before the chart, and the next edition no longer has it.
    node.apply(&definition("Belt"));
    node.host.write("/root/operator/crds/belt.yaml", definition("Belt")).unwrap();
    node.roll_out(&with_operator);
    node.sh("rm operator/crds/belt.yaml; grep 'belts.lab.test too, and leaves it' /var/log/evenkeel/agent.log");
    assert_eq!(editions(), "Gear=first Wheel=first");

    // A server-side apply would take this for a conflict.
    node.kubectl("patch gear one --type merge -p '{\"edition\": \"edited\"}'");
    write_operator(node, "second", ">=1.30.0-0");
    node.host.write("/root/operator/crds/spring.yaml", definition("Spring")).unwrap();
    node.roll_out(&with_operator);
    assert_eq!(editions(), "Gear=second Spring= Wheel=second");
    assert_eq!(node.kubectl("get gear one -o jsonpath={.edition}"), "second");

    write_operator(node, "third", ">=9.0.0");
    expect(node.try_with("apply", &with_operator), 1, &["the add-on operator has failed", "requires kubeVersion"]);
    assert_eq!(editions(), "Gear=second Spring= Wheel=second");

    // It has outlasted the pruning after the upgrade.
    node.kubectl("delete configmap beside-crds");
    node.roll_out(&config(json!({})));
    node.kubectl("delete crd belts.lab.test");
    assert_eq!(node.kubectl("get crd gears.lab.test springs.lab.test wheels.lab.test --ignore-not-found -o name"), "");
}

/// For the node of the add-on tests.
pub fn crds_are_upgraded_though_the_chart_needs_the_cluster(node: &Node) {
    crds_follow_their_chart(node, |more| {
        addons::config(|config| config["addons"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone()))
    });
}

/// The config for Helm 3, or for the bundle's Helm 4.
fn with_helm(node: &Node, major: u8, addons: Value) -> String {
    let mut config = json!({"tools": {"install": {"helm": {}}}, "addons": addons});
    if major == 3 {
        let sha256 = node.sh(&format!("sha256sum {HELM_3} | cut -c -64"));
        config["assets"] = json!({"programs": {"helm": {"url": format!("file://{HELM_3}"), "sha256": sha256}}});
    }
    config.to_string()
}

#[track_caller]
fn assert_helm(node: &Node, major: u8) {
    expect(node.run("helm version --short"), 0, &[&format!("v{major}.")]);
}

#[test]
#[ignore = "a long variation: Helm 3, and the move from it to Helm 4"]
fn helm_3_works_and_its_releases_live_on_under_helm_4() {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_HELM_3"), HELM_3)];
    let node = Node::boot_with(Spec { init: Init::Systemd, shares, ..Spec::default() }).with_busybox();
    node.up(&with_helm(&node, 3, json!({})));
    assert_helm(&node, 3);
    scenarios!(
        node,
        |node| crds_follow_their_chart(node, |addons| with_helm(node, 3, addons)),
        helm_3_pulls_from_a_repository_and_says_why_it_cannot,
        a_release_is_rolled_back_upgraded_and_removed_by_the_other_helm,
    );
}

fn helm_3_pulls_from_a_repository_and_says_why_it_cannot(node: &Node) {
    let far = json!({"chart": "far", "repository": format!("http://{SWITCH}:8879"), "version": "1.0.0"});
    let config = with_helm(node, 3, json!({"far": far}));
    let server = serve_at(node, 8879);
    expect(node.try_with("apply", &config), 1, &["the add-on far has failed", "index.yaml : 404"]);
    for (path, content) in repository_files(node, "far") {
        server.put(&path, content);
    }
    node.roll_out(&config);
    node.kubectl("get configmap far");
}

fn a_release_is_rolled_back_upgraded_and_removed_by_the_other_helm(node: &Node) {
    let with = |major, word: &str, script: &str| {
        let mut hook = pod("hook", BUSYBOX, script);
        hook["metadata"]["annotations"] = json!({"helm.sh/hook": "post-install,post-upgrade"});
        // The name of a key changes too, so the old one must go.
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "moved"}, "data": {word: "on"}});
        let files = json!({"Chart.yaml": head("moved"), "templates/hook.yaml": hook.to_string(), "templates/map.yaml": map.to_string()});
        with_helm(node, major, json!({"moved": {"chartFiles": files, "timeout": "20s"}}))
    };
    let data = || node.kubectl("get configmap moved -o jsonpath={.data}");
    node.roll_out(&with(3, "first", "true"));
    node.roll_out(&with(4, "first", "true"));
    assert_helm(node, 4);
    assert_eq!(["moved", "coredns"].map(|release| node.revision(release)), [1, 1]);

    // The hook is still running when the next upgrade replaces it.
    let stuck = node.try_with("apply", &with(4, "second", "sleep 9999"));
    expect(stuck, 1, &["the add-on moved has failed", "hooks failed", "its last good release runs"]);
    assert_eq!(data(), r#"{"first":"on"}"#);
    node.roll_out(&with(4, "third", "true"));
    assert_eq!(data(), r#"{"third":"on"}"#);

    // A rollout that fails, or `rollout undo`, brings Helm 3 back.
    node.roll_out(&with(3, "fourth", "true"));
    assert_helm(node, 3);
    assert_eq!(data(), r#"{"fourth":"on"}"#);
    node.roll_out(&with_helm(node, 4, json!({})));
    assert_eq!(node.kubectl("get configmap moved --ignore-not-found -o name"), "");
    assert_eq!(node.sh("helm list --all-namespaces --short | xargs"), "coredns local-storage");
}
