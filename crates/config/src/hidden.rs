//! Which values of a config are hidden when it is shown.
//!
//! Where any value could be a secret, all are hidden: in a user's chart, in `env`, and in the content of files and
//! manifests. A component's flags and config have names that upstream chose, so only those are judged by name.

mod restore;

use serde_json::Value;
use url::Url;

use crate::{
    Addon, BUILT_IN_ADDONS, Config, manifest,
    report::{Report, join},
};

pub const PLACEHOLDER: &str = "(hidden)";

/// The endings of a component's flags and keys that hold a secret, in lower case.
const SECRET_NAMES: [&str; 15] = [
    "password",
    "passwd",
    "passphrase",
    "token",
    "secret",
    "_key",
    "-key",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "encryptionkey",
    "authorization",
    "credentials",
    "dsn",
];

/// Calls `visit` with each string, number and boolean, its path and the key that it (or its list) is under.
fn each_scalar(value: &mut Value, path: &str, key: &str, visit: &mut dyn FnMut(&str, &str, &mut Value)) {
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                each_scalar(item, &join(path, index), key, visit);
            }
        }
        Value::Object(map) => {
            for (key, item) in map {
                each_scalar(item, &join(path, key), key, visit);
            }
        }
        Value::Null => {}
        scalar => visit(path, key, scalar),
    }
}

/// The config in its stored form, after `visit` has seen each scalar under its path in [`crate::Origins`].
fn visited(config: &Config, visit: &mut dyn FnMut(&str, &str, &mut Value)) -> Value {
    let mut value = serde_json::json!(config);
    each_scalar(&mut value["cluster"], "", "", visit);
    each_scalar(&mut value["nodes"], "nodes", "", visit);
    value
}

fn text_of(scalar: &Value) -> String {
    scalar.as_str().map_or_else(|| scalar.to_string(), String::from)
}

fn hide_scalar(path: &str, key: &str, scalar: &mut Value) {
    let text = text_of(scalar);
    let shown = hide(path, key, &text);
    if shown != text {
        *scalar = shown.into();
    }
}

/// The text as it may be shown. `path` is as in [`crate::Origins`], and `key` is what the text or its list is under.
pub fn hide(path: &str, key: &str, text: &str) -> String {
    if is_secret(path, &key.to_lowercase(), text) { PLACEHOLDER.into() } else { without_credentials(text) }
}

fn is_secret(path: &str, key: &str, text: &str) -> bool {
    let parts: Vec<_> = path.split('.').collect();
    let in_document = match &parts[..] {
        ["nodes", _, rest @ ..] => rest,
        all => all,
    };
    match in_document {
        ["addons", name, "values", ..] if BUILT_IN_ADDONS.contains(name) => {
            // These two are Corefile text, and some plugins take credentials.
            ["extraplugins", "extraservers"].contains(&key) && !text.is_empty()
        }
        ["addons", _, "values" | "chartFiles" | "manifests" | "packedChart" | "packedManifests", ..] => true,
        ["tools", "install", _, "env", ..] | ["keys", ..] | ["recycler", "hostPath" | "nfs"] => true,
        ["host", ..] => key == "content" || key == "manifest",
        ["registries" | "certificates", ..] => key == "password" || key == "key" || text.contains("PRIVATE KEY-----"),
        ["etcd", "snapshots", ..] => ["accesskeyid", "secretaccesskey", "sessiontoken"].contains(&key),
        ["components", _, setting @ ..] | ["etcd", "datastores", _, setting @ ..] => {
            setting.contains(&"env") || is_secret_setting(setting, key, text)
        }
        _ => false,
    }
}

/// `setting` is the path within a component, which begins with `args` or `config`.
fn is_secret_setting(setting: &[&str], key: &str, text: &str) -> bool {
    // Flags such as --kubelet-client-key name a file, and some are switches.
    let is_flag = setting.first() == Some(&"args") || setting.len() == 2;
    if (is_flag && text.starts_with('/')) || text == "true" || text == "false" {
        return false;
    }
    let is_dsn = text.to_lowercase().contains("password=") || text.contains("@tcp(");
    is_dsn || text.contains("PRIVATE KEY-----") || key == "auth" || SECRET_NAMES.iter().any(|name| key.ends_with(name))
}

/// A URL loses its password, and its query, which is where a signed link has its signature.
fn without_credentials(text: &str) -> String {
    let has_credentials = |url: &Url| url.has_host() && (url.password().is_some() || url.query().is_some());
    let Some(mut url) = Url::parse(text).ok().filter(has_credentials) else { return text.into() };
    if url.query().is_some() {
        url.set_query(Some(PLACEHOLDER));
    }
    if url.password().is_some() && url.set_password(Some(PLACEHOLDER)).is_err() {
        return PLACEHOLDER.into();
    }
    url.into()
}

/// The config in its stored form, with a placeholder for each secret.
pub fn without_secrets(config: &Config) -> Value {
    visited(config, &mut hide_scalar)
}

fn paths_of_placeholders(config: &Config) -> Vec<String> {
    let mut paths = Vec::new();
    visited(config, &mut |path, _, scalar| {
        if scalar.as_str().is_some_and(|text| text.contains(PLACEHOLDER)) {
            paths.push(path.to_owned());
        }
    });
    paths
}

pub fn warn_of_placeholders(config: &Config, report: &mut Report) {
    let paths = paths_of_placeholders(config);
    let Some(first) = paths.first() else { return };
    let others = if paths.len() > 1 { format!(", here and in {} more", paths.len() - 1) } else { String::new() };
    let message = format!("`{PLACEHOLDER}` stands for a secret{others}");
    report.warn(first, message, "`up` and `apply` keep what the node has stored, and fail if it has none");
}

/// The values of `env` and the data of Secrets, which an error or the kubelet's log may quote alone.
fn secrets_in_objects(objects: Vec<Value>) -> Vec<String> {
    let mut found = Vec::new();
    for mut object in objects {
        let is_secret = object["kind"] == "Secret";
        each_scalar(&mut object, "", "", &mut |path, key, scalar| {
            let is_data = is_secret && (path.starts_with("data.") || path.starts_with("stringData."));
            if is_data || (key == "value" && path.contains(".env.")) {
                found.push(text_of(scalar));
            }
        });
    }
    found
}

impl Addon {
    /// The add-on's hidden values, which Helm or the API server may quote in an error.
    pub fn secrets(&self, name: &str) -> Vec<String> {
        let inline = self.manifests.as_deref().map(manifest::objects);
        let packed = self.packed_manifests.as_ref().map(|packed| packed.objects());
        let mut found = secrets_in_objects(inline.or(packed).and_then(Result::ok).unwrap_or_default());
        let mut values = Value::from(self.values.clone());
        each_scalar(&mut values, &format!("addons.{name}.values"), "", &mut |path, key, scalar| {
            let text = text_of(scalar);
            if hide(path, key, &text) != text {
                found.push(text);
            }
        });
        found
    }
}

impl Config {
    /// The same config, with a placeholder for each secret.
    pub fn hidden(&self) -> Result<Config, serde_json::Error> {
        serde_json::from_value(without_secrets(self))
    }

    /// Every text that [`Config::show`] hides, in whole or in part, and that a log may quote.
    pub fn secrets(&self) -> Vec<String> {
        let mut found = Vec::new();
        visited(self, &mut |path, key, scalar| {
            let text = text_of(scalar);
            if !path.starts_with("addons.") && hide(path, key, &text) != text {
                found.push(text);
            }
        });
        for (name, addon) in &self.cluster.addons {
            found.extend(addon.secrets(name));
        }
        let hosts = self.nodes.iter().map(|node| &node.host).chain([&self.cluster.host]);
        let pods = hosts.flat_map(|host| host.static_pods.values());
        let pods = pods.filter_map(|pod| manifest::pod(pod.manifest.as_deref()?).ok());
        found.extend(secrets_in_objects(pods.collect()));
        found
    }

    /// Whether it came from the output of [`Config::show`], and lacks a secret.
    pub fn has_placeholders(&self) -> bool {
        !paths_of_placeholders(self).is_empty()
    }
}
