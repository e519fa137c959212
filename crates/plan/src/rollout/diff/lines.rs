//! The lines that a plan shows of a changed config, process or file.

use std::{collections::BTreeMap, path::Path};

use evenkeel_config::{Config, Node, Origins, PLACEHOLDER};
use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use super::{Secrecy, changed, summary};
use crate::components::render::{File, ProcessSpec};

pub(super) const HIDDEN_CONTENT: &str = "~ hidden content changes";

/// Each document is compared by itself and under its name, so that no line is taken for another node's.
pub fn of_configs(old: &Config, new: &Config, secrecy: Secrecy) -> Vec<String> {
    let mut lines = Vec::new();
    let mut add = |head: String, configs: [Config; 2]| {
        if configs[0] != configs[1] {
            lines.push(format!("@ {head}"));
            lines.extend(of_document(&configs, secrecy));
        }
    };
    add("Cluster".into(), [old, new].map(|config| Config { cluster: config.cluster.clone(), nodes: Vec::new() }));
    for node in &new.nodes {
        let blank = Node { name: node.name.clone(), ..Node::default() };
        let before = old.nodes.iter().find(|other| other.name == node.name).unwrap_or(&blank);
        let configs = [before, node].map(|node| Config { nodes: vec![node.clone()], ..Config::default() });
        add(format!("Node {}", node.name.as_deref().unwrap_or_default()), configs);
    }
    lines
}

fn of_document(configs: &[Config; 2], secrecy: Secrecy) -> Vec<String> {
    let text = |config: &Config| if secrecy == Secrecy::Hide { config.show() } else { config.in_full() };
    let [was, is] = configs.each_ref().map(|config| text(config).unwrap_or_default());
    let mut lines = changed_lines(&was, &is, 2);
    if secrecy == Secrecy::Hide {
        let hidden = summary::of_configs(&configs[0], &configs[1], &Origins::default()).hidden;
        lines.extend(hidden.iter().map(|setting| format!("~ {setting} changes {PLACEHOLDER}")));
    }
    lines
}

/// Each pair is the process before and after. `shown` was rendered without the secrets, if they are hidden.
pub(super) fn of_process(
    real: [Option<&ProcessSpec>; 2],
    shown: [Option<&ProcessSpec>; 2],
    secrecy: Secrecy,
) -> Vec<String> {
    let [Some(before), Some(after)] = real else { return Vec::new() };
    let [was, is] = shown.map(|process| process.map(|process| process.args.join("\n") + "\n").unwrap_or_default());
    let mut lines = changed_lines(&was, &is, 0);
    let [flags_before, flags_after] = [before, after].map(flags);
    let [shown_before, shown_after] = shown.map(|process| process.map(flags).unwrap_or_default());
    for flag in changed(&flags_before, &flags_after, PartialEq::eq) {
        if shown_before.get(flag) == shown_after.get(flag) {
            lines.push(format!("~ {flag} changes {PLACEHOLDER}"));
        }
    }
    for name in changed(&before.env, &after.env, PartialEq::eq) {
        let [was, is] = [before, after].map(|process| process.env.get(name));
        if secrecy == Secrecy::Hide && was.is_some() && is.is_some() {
            lines.push(format!("~ {name} changes {PLACEHOLDER}"));
            continue;
        }
        for (sign, value) in [('-', was), ('+', is)] {
            let value = value.map(|value| if secrecy == Secrecy::Hide { PLACEHOLDER } else { value });
            lines.extend(value.map(|value| format!("{sign} {name}={value}")));
        }
    }
    lines
}

fn flags(process: &ProcessSpec) -> BTreeMap<&str, Vec<&str>> {
    let mut flags = BTreeMap::<_, Vec<_>>::new();
    for (flag, value) in process.args.iter().filter_map(|arg| arg.split_once('=')) {
        flags.entry(flag).or_default().push(value);
    }
    flags
}

/// `real` and `shown` are as for a process. `defaults` has the file under the default config, with the old and the new binaries.
pub(super) fn of_file(
    path: &Path,
    real: [Option<&File>; 2],
    shown: [Option<&File>; 2],
    defaults: [Option<&File>; 2],
) -> Vec<String> {
    if path.parent().is_some_and(|directory| directory.ends_with("pki")) {
        return Vec::new();
    }
    let mut lines = Vec::new();
    if let [Some(before), Some(after)] = real {
        if before.mode != after.mode {
            lines.push(format!("~ mode {:04o} -> {:04o}", before.mode, after.mode));
        }
        if before.content == after.content {
            return lines;
        }
    }
    let [was, is] = shown.map(|file| file.map_or("", |file| &file.content));
    match defaults {
        _ if was == is => lines.push(HIDDEN_CONTENT.into()),
        [old, Some(new)] => lines.extend(changed_keys(path, [was, is, &old.unwrap_or(new).content, &new.content])),
        [_, None] => lines.extend(changed_lines(was, is, 0)),
    }
    lines
}

/// Defaults are left out. Many follow the host, as `resolvConf` does, and a plan is rendered for a placeholder host.
fn changed_keys(path: &Path, texts: [&str; 4]) -> Vec<String> {
    let [was, is, old_default, new_default] = texts.map(|text| {
        let is_toml = path.extension().is_some_and(|extension| extension == "toml");
        let parsed = if is_toml { toml::from_str(text).ok() } else { serde_json::from_str(text).ok() };
        let mut values = BTreeMap::new();
        if let Some(parsed) = parsed {
            flatten(String::new(), parsed, &mut values);
        }
        values
    });
    let mut lines = Vec::new();
    for key in changed(&was, &is, PartialEq::eq) {
        for (sign, value, default) in [('-', was.get(key), &old_default), ('+', is.get(key), &new_default)] {
            if let Some(value) = value
                && Some(value) != default.get(key)
            {
                lines.push(format!("{sign} {}: {value}", key.trim_start_matches('.')));
            }
        }
    }
    lines
}

fn flatten(path: String, value: Value, values: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(map) if !map.is_empty() => {
            for (key, item) in map {
                flatten(format!("{path}.{key}"), item, values);
            }
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            for (index, item) in items.into_iter().enumerate() {
                flatten(format!("{path}.{index}"), item, values);
            }
        }
        other => drop(values.insert(path, other)),
    }
}

fn changed_lines(old: &str, new: &str, context: usize) -> Vec<String> {
    let diff = TextDiff::from_lines(old, new);
    let groups = diff.grouped_ops(context);
    let line = |change: similar::Change<&str>| {
        let sign = match change.tag() {
            ChangeTag::Delete => '-',
            ChangeTag::Insert => '+',
            ChangeTag::Equal => ' ',
        };
        format!("{sign} {}", change.value().trim_end())
    };
    groups.iter().flatten().flat_map(|operation| diff.iter_changes(operation)).map(line).collect()
}
