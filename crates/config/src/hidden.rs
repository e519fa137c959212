//! Hides the secrets of a config that is shown, and puts them back when that text is loaded again.

use serde_json::Value;
use url::Url;

use crate::{
    Config, Problem,
    report::{Report, join},
};

pub const PLACEHOLDER: &str = "(hidden)";

/// The endings of keys, flags and variables that hold a secret, in lower case.
const SECRET_NAMES: [&str; 11] = [
    "password",
    "passwd",
    "token",
    "secret",
    "_key",
    "-key",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "authorization",
];

/// Calls `visit` with each string, its path and the key that it (or its list) is under.
fn each_string(value: &mut Value, path: &str, key: &str, visit: &mut dyn FnMut(&str, &str, &mut String)) {
    match value {
        Value::String(text) => visit(path, key, text),
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(index, item)| each_string(item, &join(path, index), key, visit));
        }
        Value::Object(map) => map.iter_mut().for_each(|(key, item)| each_string(item, &join(path, key), key, visit)),
        _ => {}
    }
}

/// The config in its stored form, after `visit` has seen each string under its path in [`crate::Origins`].
fn visited(config: &Config, visit: &mut dyn FnMut(&str, &str, &mut String)) -> Value {
    let mut value = serde_json::json!(config);
    each_string(&mut value["cluster"], "", "", visit);
    each_string(&mut value["nodes"], "nodes", "", visit);
    value
}

/// The text as it may be shown. `path` is as in [`crate::Origins`], and `key` is what the text or its list is under.
pub fn hide(path: &str, key: &str, text: &str) -> String {
    let key = key.to_lowercase();
    let sections = ["etcd.datastores.", "addons.", "tools."];
    let in_component = path.contains("components.") || sections.iter().any(|section| path.starts_with(section));
    let in_addon = path.starts_with("addons.") && path.matches('.').count() == 2;
    let on_host = path.starts_with("host.") || (path.starts_with("nodes.") && path.split('.').nth(2) == Some("host"));
    let is_yaml = (in_addon && key == "manifests") || (on_host && key == "manifest") || path.starts_with("recycler.");
    let secret = if (in_addon && key.starts_with("packed"))
        || (on_host && key == "content")
        || path.starts_with("keys.")
    {
        true
    } else if is_yaml {
        let text = text.to_lowercase();
        SECRET_NAMES.iter().any(|name| text.contains(name))
    } else if path.starts_with("registries.") || path.starts_with("certificates.") {
        key == "password" || key == "key" || text.contains("PRIVATE KEY-----")
    } else if path.starts_with("etcd.snapshots.") {
        key == "accesskeyid" || key == "secretaccesskey"
    } else {
        // Flags such as --tls-private-key name a file, and some are switches.
        let harmless = text.starts_with('/') || text == "true" || text == "false";
        // A variable's name is beside its `value`, and not above it.
        let is_key = text.contains("PRIVATE KEY-----") || (key == "value" && path.starts_with("addons."));
        in_component && !harmless && (is_key || key == "auth" || SECRET_NAMES.iter().any(|name| key.ends_with(name)))
    };
    if secret {
        return PLACEHOLDER.into();
    }
    match Url::parse(text) {
        Ok(mut url) if url.password().is_some() => {
            url.set_password(Some(PLACEHOLDER)).map_or(PLACEHOLDER.into(), |()| url.into())
        }
        _ => text.into(),
    }
}

/// The config in its stored form, with a placeholder for each secret.
pub fn without_secrets(config: &Config) -> Value {
    visited(config, &mut |path, key, text| *text = hide(path, key, text))
}

pub fn warn_of_placeholders(config: &Config, report: &mut Report) {
    visited(config, &mut |path, _, text| {
        if text.contains(PLACEHOLDER) {
            let message = format!("`{PLACEHOLDER}` stands for a secret");
            report.warn(path, message, "`up` keeps the one in the node's stored config, and fails if there is none");
        }
    });
}

impl Config {
    /// The same config, with a placeholder for each secret.
    pub fn hidden(&self) -> Result<Config, serde_json::Error> {
        serde_json::from_value(without_secrets(self))
    }

    /// Every text that [`Config::show`] hides, in whole or in part.
    pub fn secrets(&self) -> Vec<String> {
        let mut found = Vec::new();
        visited(self, &mut |path, key, text| found.extend((hide(path, key, text) != *text).then(|| text.clone())));
        found
    }

    /// Replaces each placeholder that [`Config::show`] wrote with the secret that `stored` has in the same place.
    pub fn with_secrets_of(&self, stored: &Config) -> Result<Config, Vec<Problem>> {
        let mut secrets = std::collections::BTreeMap::new();
        // The hidden form is part of the key, so that a URL's password never follows it to another host.
        visited(stored, &mut |path, key, text| {
            secrets.insert((path.to_owned(), hide(path, key, text)), text.clone());
        });
        let mut problems = Vec::new();
        let value = visited(self, &mut |path, _, text| {
            if text.contains(PLACEHOLDER) {
                match secrets.remove(&(path.to_owned(), text.clone())) {
                    Some(secret) => *text = secret,
                    None => problems.push(
                        Problem::new(path, format!("`{PLACEHOLDER}` stands for a secret that this node does not have"))
                            .hint("write the secret in its place"),
                    ),
                }
            }
        });
        if !problems.is_empty() {
            return Err(problems);
        }
        serde_json::from_value(value).map_err(|error| vec![Problem::new("", error.to_string())])
    }

    /// Whether it came from the output of [`Config::show`], and lacks a secret.
    pub fn has_placeholders(&self) -> bool {
        let mut found = false;
        visited(self, &mut |_, _, text| found |= text.contains(PLACEHOLDER));
        found
    }
}
