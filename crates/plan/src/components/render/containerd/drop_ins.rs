//! Merges the host's drop-ins into containerd's config.
//!
//! containerd's own `imports` would lose settings. Before 2.0 an import replaces a plugin's whole table, and with it our
//! sandbox image and cgroup driver. From 2.0 to 2.2 an import of version 2, which NVIDIA's toolkit writes unless it finds
//! a config to follow, adds no runtime to a file of version 3.

use std::path::Path;

use serde_json::Value;

use super::{
    defaults,
    format::{Format, parse, put},
    merge,
};
use crate::host::containerd::{DropIn, DropInState};

/// A drop-in adds to these.
const PLUGIN_LISTS: [&str; 2] = ["/disabled_plugins", "/required_plugins"];

/// A drop-in, in the version of our own file.
pub struct Migrated<'a> {
    path: &'a Path,
    settings: Value,
}

/// Those that can be used. Each of the others gets a warning.
pub fn read<'a>(drop_ins: &'a [DropIn], format: Format, warnings: &mut Vec<String>) -> Vec<Migrated<'a>> {
    let mut usable = Vec::new();
    for drop_in in drop_ins {
        let path = drop_in.path.display();
        match (settings(drop_in, format), &drop_in.state) {
            (Err(why), _) => warnings.push(format!("{path} is left out: {why}; correct or remove it")),
            (_, DropInState::Broken(why)) => warnings.push(format!(
                "{path} is left out, because containerd does not start with it: {why}; \
                 correct it, or `touch` it to have it tried again"
            )),
            (_, DropInState::Suspected) => {
                warnings.push(format!("{path} is left out for now, to find why containerd did not start"));
            }
            (Ok(settings), _) => usable.push(Migrated { path: &drop_in.path, settings }),
        }
    }
    usable
}

fn settings(drop_in: &DropIn, format: Format) -> Result<Value, String> {
    let mut settings: Value = parse(&drop_in.content.clone()?)?;
    // Otherwise it would keep the whole node from being rendered.
    toml::to_string(&settings).map_err(|error| format!("it has a value that cannot be used ({error})"))?;
    drop_empty_strings(&mut settings);
    format.migrate(&mut settings)?;
    match misplaced_value(&settings, &defaults(format)) {
        Some(key) => Err(format!("`{key}` must be a table")),
        None => Ok(settings),
    }
}

/// A key at which a plain value would replace a table, with all that the earlier files have put in it.
fn misplaced_value<'a>(settings: &Value, defaults: &'a Value) -> Option<&'a str> {
    let mut tables = defaults.as_object()?.iter().filter(|(_, default)| default.is_object());
    tables.find_map(|(key, table)| match settings.get(key)? {
        given if given.is_object() => misplaced_value(given, table),
        _ => Some(key.as_str()),
    })
}

/// Generated files have these for what is not set, even for keys that later releases have removed.
fn drop_empty_strings(value: &mut Value) {
    if let Value::Object(table) = value {
        table.retain(|_, value| value.as_str() != Some(""));
        table.values_mut().for_each(drop_empty_strings);
    }
}

impl Migrated<'_> {
    pub fn merge_into(&self, config: &mut Value) {
        let mut settings = self.settings.clone();
        for list in PLUGIN_LISTS {
            let items = |file: &Value| file.pointer(list).and_then(Value::as_array).cloned();
            if let (Some(mut all), Some(mut added)) = (items(config), items(&settings)) {
                added.retain(|item| !all.contains(item));
                all.extend(added);
                put(&mut settings, list, all);
            }
        }
        merge(config, &settings);
    }

    /// A warning that names its settings which the other drop-ins had left standing, and which `config` does not have.
    pub fn overruled(&self, with_drop_ins: &Value, config: &Value) -> Option<String> {
        let keys = lost_keys(&self.settings, with_drop_ins, config);
        if keys.is_empty() {
            return None;
        }
        let path = self.path.display();
        Some(format!("evenkeel's own settings overrule these in {path}: {}; remove them there", keys.join(", ")))
    }
}

fn lost_keys(settings: &Value, before: &Value, after: &Value) -> Vec<String> {
    let mut lost = Vec::new();
    for (key, value) in settings.as_object().into_iter().flatten() {
        if value.is_object() {
            lost.extend(lost_keys(value, &before[key], &after[key]).iter().map(|below| format!("{key}.{below}")));
        } else if before[key] == *value && after[key] != *value {
            lost.push(key.clone());
        }
    }
    lost
}
