//! Fields that a component says it does not know. Most components only log that, and run on without the setting.

#[cfg(test)]
mod tests;

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_state::{NodeState, generations::Generation},
};
use evenkeel_config::Component;
use serde_json::Value;

use super::render;

/// etcd reads these itself, and still lists them as unrecognized because they are no flags.
const ETCD_READS_DIRECTLY: [&str; 3] = ["ETCD_UNSUPPORTED_ARCH", "ETCD_CLIENT_DEBUG", "ETCD_VERIFY"];

/// The unknown fields in what a process has logged as it started. Each is a dotted path, such as `rules.0.levle`.
pub fn in_log(log: &str) -> Vec<String> {
    let mut fields = Vec::new();
    for line in log.lines() {
        if line.contains("strict decoding error") {
            // The quotes are escaped or not, depending on the component and its log format.
            for rest in line.replace('\\', "").split("unknown field \"").skip(1) {
                fields.push(up_to(rest, '"').replace('[', ".").replace(']', ""));
            }
        } else if line.contains("Ignoring unknown key in TOML") {
            let Some(key) = logfmt_value(line, "key") else { continue };
            let plugin = logfmt_value(line, "plugin").map(|plugin| format!("plugins.{plugin}."));
            fields.push(plugin.unwrap_or_default() + &key.replace(' ', "."));
        } else if line.contains("unrecognized environment variable")
            && let Some(start) = line.find("ETCD_")
        {
            // The value that follows may be a secret.
            let name = up_to(&line[start..], '=');
            if !ETCD_READS_DIRECTLY.contains(&name) {
                fields.push(name.into());
            }
        }
    }
    fields.sort();
    fields.dedup();
    fields
}

fn up_to(text: &str, end: char) -> &str {
    text.split(end).next().unwrap_or_default()
}

fn logfmt_value<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = line.split_once(&format!(" {name}="))?;
    Some(match rest.strip_prefix('"') {
        Some(quoted) => up_to(quoted, '"'),
        None => up_to(rest, ' '),
    })
}

/// What the operator wrote, and its path in the config.
struct Source {
    path: String,
    value: Value,
}

/// `None` if the config does not have that field.
fn source(generation: &Generation, component: Component, field: &str) -> Option<Source> {
    let layers = render::layers_of(component, &generation.config, generation.document);
    // The node's settings come last, and win.
    for (section, overrides) in layers.iter().rev() {
        if let Some(value) = overrides.env.get(field) {
            return Some(Source { path: format!("{section}.env.{field}"), value: value.as_str().into() });
        }
        let mut matches = Vec::new();
        find(&Value::Object(overrides.config.clone()), format!("{section}.config"), &format!(".{field}"), &mut matches);
        // A component names the field from the top of its file, or of a plugin's part in that.
        if let Some(outermost) = matches.into_iter().min_by_key(|found| found.path.len()) {
            return Some(outermost);
        }
    }
    let flag_values = layers.iter().flat_map(|(_, overrides)| overrides.args.values()).flat_map(|values| &values.0);
    flag_values.into_iter().find_map(|value| host_file_with(generation, value, field))
}

fn find(value: &Value, path: String, ending: &str, matches: &mut Vec<Source>) {
    match value {
        Value::Null => {}
        _ if path.ends_with(ending) => matches.push(Source { path, value: value.clone() }),
        Value::Object(map) => {
            for (key, child) in map {
                find(child, format!("{path}.{key}"), ending, matches);
            }
        }
        Value::Array(items) => {
            for (index, child) in items.iter().enumerate() {
                find(child, format!("{path}.{index}"), ending, matches);
            }
        }
        _ => {}
    }
}

/// A host file that has the field, and that a flag names by its path or its directory.
fn host_file_with(generation: &Generation, named: &str, field: &str) -> Option<Source> {
    let key = field.rsplit('.').next()?;
    let mut sections = Vec::new();
    if let (Some(index), Some(node)) = (generation.document, generation.node()) {
        sections.push((format!("nodes.{index}.host"), &node.host));
    }
    sections.push(("host".into(), &generation.config.cluster.host));
    for (section, host) in sections {
        for (path, file) in &host.files {
            let is_named = named.starts_with('/') && path.starts_with(named);
            if is_named && file.content.as_ref().is_some_and(|content| content.contains(key)) {
                // Its other lines may change without making the field a new one.
                return Some(Source { path: format!("{section}.files.{}", path.display()), value: key.into() });
            }
        }
    }
    None
}

/// Names the field, and where it was written.
pub fn describe(generation: &Generation, component: Component, field: &str) -> String {
    let unknown = format!("{component} does not know the field `{}`", field.escape_debug());
    let Some(Source { path, .. }) = source(generation, component, field) else { return unknown };
    match generation.origins.nearest(&path) {
        Some(origin) => format!("{unknown}, which comes from {origin}, {path}"),
        None => format!("{unknown}, which comes from {path}"),
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// For the fields that the desired generation has introduced.
    pub failure: Option<Diagnosis>,
    /// For those that the cluster has run with before. To fail on them would take a working cluster down.
    pub warnings: Vec<String>,
}

/// `reported` comes from processes that run with the desired generation's settings.
pub fn judge(node: &NodeState, reported: &[(Component, String)]) -> Verdict {
    let mut details = Vec::new();
    let mut warnings = Vec::new();
    for (component, field) in reported {
        let description = describe(&node.generations.desired, *component, field);
        if is_new(node, *component, field) {
            details.push(description);
        } else {
            warnings.push(format!("{description}; it has no effect, so correct or remove it"));
        }
    }
    if details.is_empty() {
        return Verdict { failure: None, warnings };
    }
    let diagnosis = Diagnosis { details, ..Diagnosis::new("a component would ignore a setting") };
    let hint = "correct the field's name or remove it, and run the command again; no reset is needed";
    Verdict { failure: Some(diagnosis.hint(hint)), warnings }
}

fn is_new(node: &NodeState, component: Component, field: &str) -> bool {
    let Some(written) = source(&node.generations.desired, component, field) else { return false };
    let Some(last_good) = &node.generations.last_good else {
        // A node that joins or is restored takes the cluster's settings as they are.
        let is_new_cluster = node.cluster.inherited.is_none() && node.generations.desired.epoch == 1;
        return is_new_cluster || written.path.starts_with("nodes.");
    };
    // A rollback returns to `before`.
    let mut have_worked = std::iter::once(last_good).chain(&node.generations.following.before);
    !have_worked.any(|earlier| source(earlier, component, field).is_some_and(|old| old.value == written.value))
}
