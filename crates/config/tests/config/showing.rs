//! The forms in which a config is written out again.

use evenkeel_config::{Arg, Component, Config, Overrides, schema};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{FULL, config};

#[test]
fn the_stored_form_round_trips() {
    for config in [Config::default(), config(FULL)] {
        assert_eq!(serde_json::from_str::<Config>(&serde_json::to_string(&config).unwrap()).unwrap(), config);
    }
}

#[test]
fn a_fraction_of_a_second_survives_being_stored_and_shown() {
    for (text, millis) in [("500ms", 500), ("1500ms", 1500)] {
        let loaded = config(format!("etcd: {{repair: {{checkEvery: {text}}}}}"));
        let stored: Config = serde_json::from_value(json!(loaded)).unwrap();
        assert_eq!(stored.cluster.etcd.repair.check_every.0.as_millis(), millis);
        assert_eq!(config(loaded.show().unwrap()), loaded);
    }
}

#[test]
fn the_defaults_are_shown_and_load_again() {
    let shown = Config::default().show().unwrap();
    assert!(shown.contains("10.96.0.0/12") && shown.contains("lifetime: 8760h"), "{shown}");
    assert_eq!(config(shown), Config::default());
}

#[test]
fn secrets_are_hidden_and_come_back_from_the_stored_config() {
    let stored = config(FULL);
    let shown = stored.show().unwrap();
    assert!(!shown.contains("hunter") && !shown.contains("PRIVATE KEY"), "{shown}");
    assert!(config(&shown).has_placeholders() && !stored.has_placeholders());
    assert_eq!(config(&shown).with_secrets_of(&stored), Ok(stored.clone()));
    assert_eq!(config(&shown).with_secrets_of(&Config::default()).unwrap_err().len(), 5);

    let stored = config("assets: {mirror: 'https://me:hunter@mirror.example.com'}");
    let elsewhere = config(stored.show().unwrap().replace("mirror.example.com", "other.example.com"));
    assert_eq!(elsewhere.with_secrets_of(&stored).unwrap_err()[0].path, "assets.mirror");
}

fn chart(values: &str) -> String {
    format!("addons: {{shop: {{chartFiles: {{Chart.yaml: a}}, values: {values}}}}}")
}

#[test]
fn every_value_of_a_chart_and_of_env_is_hidden_and_comes_back_with_its_type() {
    let values = "{password: 987654, id: /s3cret, passphrase: s3cret, encryptionKey: s3cret, db: 'me:s3cret@tcp(db)/x', \
                  on: true, ratio: 0.987654, a.b: 1, a: {b: '1'}, list: [s3cret, [987654], {x: false}], gone: null}";
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{name: a, image: a, env: [{name: A, value: s3cret}]}]}}";
    let stored = config(format!(
        "{}
components:
  kubelet: {{env: {{ANY: /s3cret}}}}
  containerd: {{config: {{auth: {{password: 987654, accessKey: /s3cret}}}}}}
etcd: {{datastores: {{x: {{clientPort: 3379, peerPort: 3380, env: {{ANY: s3cret}}}}}}}}
tools: {{install: {{helm: {{env: {{ANY: s3cret}}}}}}}}
assets: {{programs: {{runc: {{url: 'https://a.test/runc?signature=s3cret', sha256: '{}'}}}}}}
host: {{staticPods: {{a: {{manifest: '{pod}'}}}}}}
---
{{kind: Node, components: {{kube-proxy: {{env: {{ANY: s3cret}}}}}}}}",
        chart(values),
        "0".repeat(64)
    ));
    let shown = stored.show().unwrap();
    assert!(!shown.contains("s3cret") && !shown.contains("987654") && shown.contains("gone: null"), "{shown}");
    assert_eq!(config(&shown).with_secrets_of(&stored), Ok(stored.clone()));
    assert_eq!(crate::load(&shown).unwrap().warnings.len(), 1);
    assert_eq!(config(stored.in_full().unwrap()), stored);
}

#[test]
fn an_edited_list_keeps_the_right_values_or_is_refused() {
    let edit = |stored: &str, edited: &str| {
        let restored = config(chart(&edited.replace('_', "(hidden)"))).with_secrets_of(&config(chart(stored)));
        restored
            .map(|config| json!(config.cluster.addons["shop"].values["l"]))
            .map_err(|problems| problems[0].to_string())
    };
    // The third may have been replaced, or the first deleted.
    assert!(edit("{l: [a, b, c]}", "{l: [_, _, new]}").unwrap_err().contains("--show-secrets"));
    assert_eq!(edit("{l: [a, 2]}", "{l: [new, _, _, last]}"), Ok(json!(["new", "a", 2, "last"])));
    assert_eq!(edit("{l: [{a: 1}, {b: 2}, {c: 3}]}", "{l: [{c: _}, {a: _}]}"), Ok(json!([{"c": 3}, {"a": 1}])));
    assert_eq!(edit("{l: [{a: 1}, {a: 2}]}", "{l: [{a: _, b: 5}, {a: _}]}"), Ok(json!([{"a": 1, "b": 5}, {"a": 2}])));
    assert!(edit("{l: [a, b, c]}", "{l: [_, _]}").unwrap_err().contains("--show-secrets"));
    assert!(edit("{other: a}", "{l: [_]}").unwrap_err().contains("does not have"));
}

#[test]
fn a_node_gets_its_own_hidden_values_wherever_its_document_is() {
    let node = |name: &str, value: &str| {
        format!("{{kind: Node, name: {name}, components: {{kubelet: {{env: {{A: {value}}}}}}}}}")
    };
    let stored = config(format!("{}\n---\n{}", node("n1", "first"), node("n2", "second")));
    assert_eq!(config(node("n2", "(hidden)")).with_secrets_of(&stored), Ok(config(node("n2", "second"))));
    assert!(config(node("n3", "(hidden)")).with_secrets_of(&stored).is_err());
}

fn keys(schema: &Value) -> Vec<String> {
    match schema {
        Value::Object(map) => {
            let own = map.get("properties").and_then(Value::as_object).into_iter().flat_map(|all| all.keys().cloned());
            own.chain(map.values().flat_map(keys)).collect()
        }
        Value::Array(items) => items.iter().flat_map(keys).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn the_manual_names_every_key() {
    let manual = concat!(
        include_str!("../../../../docs/configuration.md"),
        include_str!("../../../../docs/backups.md"),
        include_str!("../../../../docs/certificates.md"),
        include_str!("../../../../docs/datastores.md"),
        include_str!("../../../../docs/addons.md"),
        include_str!("../../../../docs/host.md"),
        include_str!("../../../../docs/volumes.md"),
    );
    let keys = keys(&schema());
    assert!(keys.contains(&"passwordFile".into()));
    let named =
        |key: &String| [format!("`{key}`"), format!(".{key}`"), format!("`{key}.")].iter().any(|k| manual.contains(k));
    assert_eq!(keys.iter().filter(|key| !named(key)).collect::<Vec<_>>(), [""; 0]);
}

proptest! {
    #[test]
    fn any_text_survives_being_shown(
        text in "[-+0-9.exo_]{0,5}|null|~|True|yes|<<|[ -~é]{0,8}|[a #:]{90}", lines in "[a \n\t]{0,8}",
    ) {
        let mut original = Config::default();
        original.cluster.components.insert(Component::Kubelet, Overrides {
            args: [("--a".into(), Arg(vec![text.clone()]))].into(),
            config: json!({"a": [text, lines, null], "b": {&text: 1}}).as_object().unwrap().clone(),
            env: [("A".into(), text)].into(),
        });
        prop_assert_eq!(config(original.in_full().unwrap()), original);
    }
}
