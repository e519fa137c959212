//! Which of the operator's overrides apply to a component, and how they combine.

use evenkeel_config::{Component, Config, Overrides};
use serde_json::{Map, Value};

/// The cluster's overrides and then the node's, each with its path in the config.
pub(crate) fn layers_of(component: Component, config: &Config, document: Option<usize>) -> Vec<(String, Overrides)> {
    let cluster = &config.cluster;
    match component {
        Component::Auxiliary(_) => {
            let of_main = layers_of(Component::Etcd, config, document);
            of_main.into_iter().map(|(path, all)| (path, without_addresses(all))).collect()
        }
        Component::Datastore(name) => {
            Vec::from_iter(cluster.etcd.datastores.get(&name).map(|datastore| (name.path(), datastore.overrides())))
        }
        _ => {
            let node = document.and_then(|index| Some((index, config.nodes.get(index)?)));
            let node = node.map(|(index, node)| (format!("nodes.{index}."), &node.components));
            let both = std::iter::once((String::new(), &cluster.components)).chain(node);
            both.filter_map(|(at, all)| Some((format!("{at}components.{component}"), all.get(&component)?.clone())))
                .collect()
        }
    }
}

/// Every flag of etcd that names an address of its own ends in `-urls`, and so does its variable.
fn without_addresses(mut overrides: Overrides) -> Overrides {
    overrides.args.retain(|flag, _| !flag.ends_with("-urls"));
    overrides.config.retain(|key, _| !key.ends_with("-urls"));
    overrides.env.retain(|name, _| !name.ends_with("_URLS"));
    overrides
}

pub(super) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}

/// JSON Merge Patch (RFC 7386): maps merge, null removes, and all else replaces.
pub(super) fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return *target = patch.clone() };
    let mut map = if let Value::Object(map) = target.take() { map } else { Map::new() };
    for (key, value) in patch {
        match value {
            Value::Null => drop(map.remove(key)),
            value => merge(map.entry(key).or_insert(Value::Null), value),
        }
    }
    *target = Value::Object(map);
}
