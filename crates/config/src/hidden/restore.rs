//! Puts the stored values back where a config that was shown, and perhaps edited, has placeholders.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{PLACEHOLDER, each_scalar, hide_scalar, without_credentials};
use crate::{Config, Node, Problem, report::join};

impl Config {
    /// Replaces each placeholder that [`Config::show`] wrote with the value that `stored` has in the same place.
    pub fn with_secrets_of(&self, stored: &Config) -> Result<Config, Vec<Problem>> {
        let mut problems = Vec::new();
        let mut cluster = json!(self.cluster);
        restore(&mut cluster, &json!(stored.cluster), "", "", &mut problems);
        let mut nodes = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let mut document = json!(node);
            let stored_document = json!(stored_document_of(node, self, stored));
            restore(&mut document, &stored_document, &format!("nodes.{index}"), "", &mut problems);
            nodes.push(document);
        }
        if !problems.is_empty() {
            return Err(problems);
        }
        serde_json::from_value(json!({"cluster": cluster, "nodes": nodes}))
            .map_err(|error| vec![Problem::new("", error.to_string())])
    }
}

/// Matches by name or address. Matching by position could give one node the secrets of another.
fn stored_document_of<'a>(node: &Node, file: &Config, stored: &'a Config) -> Option<&'a Node> {
    if let Some(named) = stored.nodes.iter().find(|other| other.name == node.name) {
        return Some(named);
    }
    if let Some(addressed) = stored.nodes.iter().find(|other| node.address.is_some() && other.address == node.address) {
        return Some(addressed);
    }
    match (&file.nodes[..], &stored.nodes[..]) {
        ([_], [only]) if node.name.is_none() || only.name.is_none() => Some(only),
        _ => None,
    }
}

fn has_placeholder(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains(PLACEHOLDER),
        Value::Array(items) => items.iter().any(has_placeholder),
        Value::Object(map) => map.values().any(has_placeholder),
        _ => false,
    }
}

fn restore(value: &mut Value, stored: &Value, path: &str, key: &str, problems: &mut Vec<Problem>) {
    match value {
        Value::Object(map) => {
            for (key, item) in map {
                restore(item, &stored[key], &join(path, key), key, problems);
            }
        }
        Value::Array(items) => {
            let stored_items = stored.as_array().map(Vec::as_slice).unwrap_or_default();
            let Some(pairs) = pair_items(items, stored_items, path, key) else {
                let message =
                    format!("an item of it is gone, so it is unclear which values `{PLACEHOLDER}` stands for");
                let hint = "write its values out; `evenkeel config show --show-secrets` prints them";
                return problems.push(Problem::new(path, message).hint(hint));
            };
            for (index, stored_index) in pairs {
                restore(&mut items[index], &stored[stored_index], &join(path, index), key, problems);
            }
        }
        Value::String(text) if text.contains(PLACEHOLDER) => {
            // The rest of a URL must match, so that its password never follows it to another host.
            let is_same_url = stored.as_str().is_some_and(|stored| without_credentials(stored) == *text);
            if is_same_url || (text == PLACEHOLDER && !stored.is_null()) {
                *value = stored.clone();
            } else {
                let message = format!("`{PLACEHOLDER}` stands for a secret that this node does not have");
                problems.push(Problem::new(path, message).hint("write the secret in its place"));
            }
        }
        _ => {}
    }
}

/// Pairs the index of each item that has a placeholder with the index of its stored item. `None` if that is ambiguous,
/// as when one of several items that look alike has been deleted.
fn pair_items(items: &[Value], stored: &[Value], path: &str, key: &str) -> Option<Vec<(usize, usize)>> {
    let with_placeholders =
        |items: &[Value]| Vec::from_iter((0..items.len()).filter(|at| has_placeholder(&items[*at])));
    let kept = with_placeholders(items);
    if kept.is_empty() {
        return Some(Vec::new());
    }
    let mut shown = stored.to_vec();
    for (index, item) in shown.iter_mut().enumerate() {
        each_scalar(item, &join(path, index), key, &mut hide_scalar);
    }
    let only_match = |index: &usize| {
        let mut matches = (0..shown.len()).filter(|at| shown[*at] == items[*index]);
        let first = matches.next()?;
        matches.next().is_none().then_some(first)
    };
    let matches: Option<Vec<_>> = kept.iter().map(only_match).collect();
    let hidden = with_placeholders(&shown);
    let has_look_alikes = BTreeSet::from_iter(hidden.iter().map(|at| shown[*at].to_string())).len() < hidden.len();
    let stored_indexes = match matches {
        Some(matches) if BTreeSet::from_iter(&matches).len() == kept.len() => matches,
        // Items have only been added or edited.
        _ if kept.len() == hidden.len() => hidden,
        // Items have been replaced where they stood, or there was no such list.
        _ if (items.len() == stored.len() && !has_look_alikes) || stored.is_empty() => kept.clone(),
        _ => return None,
    };
    Some(kept.into_iter().zip(stored_indexes).collect())
}
