//! Writes a config back as YAML.

use serde_json::Value;

use crate::{API_VERSION, Config, hidden};

/// A file to start from. As it stands it means the defaults.
pub const TEMPLATE: &str = include_str!("template.yaml");

impl Config {
    /// YAML that loads as this config again, with the defaults written out and the secrets hidden.
    pub fn show(&self) -> Result<String, serde_saphyr::SerializeError> {
        as_yaml(&hidden::without_secrets(self))
    }

    /// The same, with the secrets.
    pub fn in_full(&self) -> Result<String, serde_saphyr::SerializeError> {
        as_yaml(&serde_json::json!(self))
    }

    /// `cluster` and `nodes` as the operator would write them, with the defaults and the secrets.
    pub fn settings(&self) -> Value {
        let mut settings = serde_json::json!(self);
        as_written(&mut settings);
        settings
    }
}

fn as_yaml(stored: &Value) -> Result<String, serde_saphyr::SerializeError> {
    let nodes = stored["nodes"].as_array().into_iter().flatten().map(|node| ("Node", node));
    let documents = [("Cluster", &stored["cluster"])].into_iter().chain(nodes).map(|(kind, document)| {
        let mut document = document.clone();
        as_written(&mut document);
        Ok(format!("apiVersion: {API_VERSION}\nkind: {kind}\n{}", serde_saphyr::to_string(&document)?))
    });
    Ok(documents.collect::<Result<Vec<_>, serde_saphyr::SerializeError>>()?.join("---\n"))
}

/// Leaves out what is absent, and writes a flag with one value or none as the operator would.
fn as_written(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(as_written),
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            for (key, value) in map {
                match (key.as_str(), value) {
                    // Here null means "remove".
                    ("config" | "values", _) => {}
                    ("args", Value::Object(args)) => args.values_mut().for_each(unwrap_short_list),
                    (_, value) => as_written(value),
                }
            }
        }
        _ => {}
    }
}

fn unwrap_short_list(value: &mut Value) {
    if let Value::Array(values) = value
        && values.len() < 2
    {
        *value = values.pop().unwrap_or_default();
    }
}
