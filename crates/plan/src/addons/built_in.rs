//! Our own charts, and the values that follow from the cluster.

use evenkeel_api::membership::Membership;
use evenkeel_config::{Addon, COREDNS, Cluster, LOCAL_STORAGE, Packed, Problem, suggest};
use serde_json::{Map, Value};

use crate::kubernetes::objects;

macro_rules! chart {
    ($name:literal: $($file:literal),+) => {
        &[$(($file, include_str!(concat!("../../charts/", $name, "/", $file)))),+]
    };
}

type Chart = &'static [(&'static str, &'static str)];

const DNS: Chart = chart!("coredns": "Chart.yaml", "values.yaml", "templates/_corefile.tpl", "templates/objects.yaml");
const STORAGE: Chart = chart!("local-storage": "Chart.yaml", "values.yaml", "templates/class.yaml");

/// Gives a built-in add-on its chart and our values, which the operator's override. Any other add-on is unchanged.
pub fn complete(
    name: &str,
    addon: &Addon,
    membership: &Membership,
    cluster: &Cluster,
    dns_image: &str,
) -> Result<Addon, String> {
    let (files, mut values) = match name {
        COREDNS => (DNS, objects::dns::values(membership, cluster, dns_image).ok_or("no controller serves")?),
        LOCAL_STORAGE => (STORAGE, Map::new()),
        _ => return Ok(addon.clone()),
    };
    if addon.values.contains_key("image") {
        values.insert("imagePullPolicy".into(), Value::from("IfNotPresent"));
    }
    values.extend(addon.values.clone());
    let files = files.iter().map(|(path, text)| (path.to_string(), text.as_bytes().into())).collect();
    let packed_chart = Some(Packed::chart(&files)?);
    let namespace = Some(objects::NAMESPACE.into());
    Ok(Addon { packed_chart, namespace, values, ..addon.clone() })
}

/// Mistakes in the values of our charts. Helm ignores a value that a chart does not know, so a typo would go unnoticed.
pub fn problems(cluster: &Cluster) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, chart) in [(COREDNS, DNS), (LOCAL_STORAGE, STORAGE)] {
        let defaults = chart.iter().filter(|(path, _)| *path == "values.yaml").flat_map(|(_, text)| text.lines());
        let keys = defaults.filter(|line| !line.starts_with([' ', '#'])).filter_map(|line| line.split_once(':'));
        let known: Vec<_> = keys.map(|(key, _)| key).collect();
        let given = cluster.addons.get(name).into_iter().flat_map(|addon| addon.values.keys());
        for key in given.filter(|key| !known.contains(&key.as_str())) {
            problems
                .push(Problem::new(format!("addons.{name}.values.{key}"), "unknown key").hint(suggest(key, &known)));
        }
    }
    for key in ["upstreams", "tlsServerName", "hosts", "stubZones", "clusterDomain"] {
        if cluster.addons.get(COREDNS).and_then(|addon| addon.values.get(key)).is_some_and(has_corefile_syntax) {
            let message = "a Corefile would take part of this for its own syntax";
            let hint = "give names and addresses alone; Corefile text belongs in `extraPlugins` or `extraServers`";
            problems.push(Problem::new(format!("addons.{COREDNS}.values.{key}"), message).hint(hint));
        }
    }
    let dns_value = |key: &str| cluster.addons.get(COREDNS)?.values.get(key);
    let mut upstreams =
        dns_value("upstreams").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    if dns_value("tlsServerName").is_some_and(|name| !name.is_null()) && !upstreams.any(|url| url.starts_with("tls://"))
    {
        let problem = Problem::new(format!("addons.{COREDNS}.values.tlsServerName"), "no upstream uses TLS");
        problems.push(problem.hint("write each of `upstreams` as tls://ADDRESS, or leave this out"));
    }
    problems
}

fn has_corefile_syntax(value: &Value) -> bool {
    let is_plain =
        |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/[]%".contains(c));
    match value {
        Value::String(text) => !is_plain(text),
        Value::Array(items) => items.iter().any(has_corefile_syntax),
        Value::Object(map) => map.iter().any(|(key, value)| !is_plain(key) || has_corefile_syntax(value)),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_name_or_address_cannot_add_to_the_corefile() {
        let faults = |values: Value| {
            let cluster = serde_json::from_value(json!({"addons": {"coredns": {"values": values}}})).unwrap();
            problems(&cluster).len()
        };
        assert_eq!(faults(json!({"upstreams": ["tls://[2001:db8::1]:853"], "hosts": {"a.test": "192.0.2.1"}})), 0);
        let hostile = json!({"upstreams": ["a\n}"], "hosts": {"a {": "b"}, "stubZones": {"a": ["b # c"]}, "clusterDomain": "{$X}"});
        assert_eq!(faults(hostile), 4);
        assert_eq!(
            ["dns.example.com", "a\n}"]
                .map(|name| faults(json!({"tlsServerName": name, "upstreams": ["tls://192.0.2.1"]}))),
            [0, 1]
        );
        assert_eq!(faults(json!({"tlsServerName": "dns.example.com", "upstreams": ["192.0.2.1"]})), 1);
    }
}
