//! The JSON Schema of what the operator writes. The loader follows it too, so the two cannot drift apart.

use std::{borrow::Cow, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema};
use serde_json::{Value, json};
use url::Url;

use crate::{API_VERSION, Arg, Cluster, Component, DatastoreName, Node, Sha256, Span, VersionSpec};

/// The format of a flag's value: one scalar, a list of them, or null.
pub const FLAG_VALUES: &str = "flag-values";

/// The format of a JSON object that is written either as a map or as text.
pub const JSON_OBJECT: &str = "json-object";

/// The format of a file's name, which starts from the directory of the file that it is written in.
pub const FILE_NAME: &str = "file-name";

/// The registry keys that can be read from a file, which is named under `KEYFile`.
pub const FILE_KEYS: [&str; 4] = ["ca", "password", "certificate", "key"];

/// The same for a CA.
pub const CA_FILE_KEYS: [&str; 2] = ["certificate", "key"];

/// The same for the recycler.
pub const RECYCLER_FILE_KEYS: [&str; 2] = ["hostPath", "nfs"];

/// The schema of an [`IpNet`].
pub struct Cidr;

/// The schema of a string that needs no quotes even if it looks like a number or a boolean.
pub struct Text;

macro_rules! written_as {
    ($type:ty, $schema:tt) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }
            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

written_as!(Cidr, {"type": "string", "format": "cidr", "pattern": "^[0-9a-fA-F.:]+/[0-9]+$"});
written_as!(Text, {"type": ["string", "number", "boolean"]});
// An editor takes an unquoted 1.36 for a number. The loader reads its text, so 1.40 stays 1.40.
written_as!(VersionSpec, {"type": ["string", "number"], "format": "version", "pattern": "^v?[0-9]+(\\.[0-9]+){1,2}$"});
written_as!(Sha256, {"type": "string", "format": "sha256", "pattern": "^(sha256:)?[0-9a-fA-F]{64}$"});
written_as!(Span, {"type": "string", "format": "time-span"});
// Only these take overrides under `components`.
written_as!(Component, {"type": "string", "enum": Component::ALL.map(Component::name)});
written_as!(DatastoreName, {"type": "string", "format": "datastore-name"});
written_as!(Arg, {
    "type": ["string", "number", "boolean", "array", "null"],
    "format": FLAG_VALUES,
    "items": {"type": ["string", "number", "boolean"]},
});

/// Why `text` is not of the schema's `format`.
pub fn format_error(format: &str, text: &str) -> Option<String> {
    let shown = text.escape_debug();
    match format {
        "version" => VersionSpec::from_str(text).err(),
        "sha256" => Sha256::from_str(text).err(),
        "time-span" => Span::from_str(text).err(),
        "datastore-name" => DatastoreName::from_str(text).err(),
        "cidr" if IpNet::from_str(text).is_err() => {
            Some(format!("`{shown}` is not an address range; write an address and a length, as in 10.244.0.0/16"))
        }
        "ip" if IpAddr::from_str(text).is_err() => {
            Some(format!("`{shown}` is not an address; write it with no length or port, as in 192.0.2.10"))
        }
        // The text is not repeated, because a URL can hold a password.
        "uri" => Url::parse(text).err().map(|why| format!("this is not a URL ({why}); write https://HOST/PATH")),
        _ => None,
    }
}

pub fn add_file_keys(registry: &mut Schema) {
    add_keys_for_files(registry, &FILE_KEYS);
}

pub fn add_ca_file_keys(ca: &mut Schema) {
    add_keys_for_files(ca, &CA_FILE_KEYS);
}

pub fn add_content_file_key(file: &mut Schema) {
    add_keys_for_files(file, &["content"]);
}

pub fn add_manifest_file_key(pod: &mut Schema) {
    add_keys_for_files(pod, &["manifest"]);
}

pub fn add_recycler_file_keys(recycler: &mut Schema) {
    add_keys_for_files(recycler, &RECYCLER_FILE_KEYS);
}

pub fn add_addon_keys(addon: &mut Schema) {
    if let Some(Value::Object(properties)) = addon.get_mut("properties") {
        let description = "A chart's files: the text of each, under its path.";
        let files = json!({"type": "object", "additionalProperties": {"type": "string"}, "description": description});
        properties.extend([
            ("chartFrom".into(), file_name("A chart's directory or archive")),
            ("chartFiles".into(), files),
            ("manifestsFrom".into(), file_name("A file, directory or archive of manifests")),
            ("valuesFile".into(), file_name("A file of values, which `values` overrides")),
        ]);
    }
}

fn file_name(what: &str) -> Value {
    json!({"type": "string", "format": FILE_NAME, "description": format!("{what}, relative to the config file.")})
}

pub fn add_keys_for_files(section: &mut Schema, keys: &[&str]) {
    if let Some(Value::Object(properties)) = section.get_mut("properties") {
        for key in keys {
            properties.insert(format!("{key}File"), file_name(&format!("A file that holds `{key}`")));
        }
    }
}

pub fn add_flannel_keys(network: &mut Schema) {
    if let Some(Value::Object(properties)) = network.get_mut("properties") {
        let description = "flannel's JSON network config, as an object or as text. It sets the fields that it covers.";
        let inline = json!({"type": ["object", "string"], "format": JSON_OBJECT, "description": description});
        let file = file_name("A file that holds `flannel`");
        properties.extend([("flannel".into(), inline), ("flannelFile".into(), file)]);
    }
}

/// The schema of one kind of document.
pub fn document<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    schema["properties"]["apiVersion"] = json!({"type": "string", "const": API_VERSION});
    schema["properties"]["kind"] = json!({"type": "string", "const": T::schema_name()});
    schema
}

/// The JSON Schema that each document of a config file matches.
pub fn schema() -> Value {
    let mut node = document::<Node>();
    node["required"] = json!(["kind"]);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "evenkeel configuration",
        "type": "object",
        "if": {"properties": {"kind": {"const": "Node"}}, "required": ["kind"]},
        "then": node,
        "else": document::<Cluster>(),
    })
}
