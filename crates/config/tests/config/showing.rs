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
    assert_eq!(config(&shown).with_secrets_of(&Config::default()).unwrap_err().len(), 3);

    let elsewhere = config(shown.replace("proxy.example.com", "other.example.com"));
    assert_eq!(elsewhere.with_secrets_of(&stored).unwrap_err()[0].path, "components.kubelet.env.HTTPS_PROXY");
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
        prop_assert_eq!(config(original.show().unwrap()), original);
    }
}
