//! This node's object in the Kubernetes API.

pub mod marks;
mod registration;

use std::{collections::BTreeMap, time::Duration};

use evenkeel_config::{Node, Taint};
use ipnet::Ipv4Net;
pub use marks::{CONTROL_PLANE_LABEL, Marks};
pub use registration::{Registration, is_valid, new_node};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::roster::{Member, Phase};

/// A healthy kubelet whose Node is missing for longer has had it deleted.
pub const REGISTERS_WITHIN: Duration = Duration::from_secs(30);
/// Only the kubelet's registration sets it.
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
/// Lists what we set, so that a label or taint that leaves the config is removed and those of others stay.
const APPLIED: &str = "evenkeel/applied";

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

impl Wanted {
    pub fn of(document: Option<&Node>) -> Self {
        let mut labels = BTreeMap::from([("node-role.kubernetes.io/control-plane".into(), String::new())]);
        labels.extend(document.iter().flat_map(|node| node.labels.clone()));
        Self { labels, taints: document.map(|node| node.taints.clone()).unwrap_or_default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Readiness {
    Ready,
    /// All that is missing is a CNI config.
    AwaitsNetwork,
    NotReady(String),
}

/// How the cluster sees this node, and its DNS.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registered {
    pub readiness: Readiness,
    pub pod_subnet: Option<Ipv4Net>,
    pub dns_is_available: bool,
}

impl Registered {
    pub fn of(node: &Value, dns_is_available: bool) -> Self {
        Self { readiness: readiness(node), pod_subnet: pod_subnet(node), dns_is_available }
    }
}

/// Holds the place of a deleted Node. Left to the kubelet, it would get another subnet and strand every running pod.
pub fn placeholder(name: &str, pod_subnet: Ipv4Net, wanted: &Wanted) -> Value {
    let spec = json!({"podCIDR": pod_subnet, "taints": wanted.taints.iter().map(taint).collect::<Vec<_>>()});
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec})
}

pub fn is_registered(node: &Value) -> bool {
    node["metadata"]["labels"][HOSTNAME_LABEL].is_string()
}

/// Whether we still put this Node right. `node` is null if there is none, and a leaving member's stays so.
pub fn is_kept(node: &Value, member: &Member) -> bool {
    if node.is_null() { !member.phase.is_leaving() } else { member.phase <= Phase::Draining }
}

pub fn pod_subnet(node: &Value) -> Option<Ipv4Net> {
    node["spec"]["podCIDR"].as_str()?.parse().ok()
}

pub(crate) fn is_in_domain(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether the NodeRestriction admission plugin lets a kubelet set this label on its own Node.
fn kubelet_may_set(key: &str) -> bool {
    const WELL_KNOWN: [&str; 10] = [
        HOSTNAME_LABEL,
        "kubernetes.io/arch",
        "kubernetes.io/os",
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/zone",
        "beta.kubernetes.io/arch",
        "beta.kubernetes.io/instance-type",
        "beta.kubernetes.io/os",
        "failure-domain.beta.kubernetes.io/region",
        "failure-domain.beta.kubernetes.io/zone",
    ];
    let is_in = |domains: [&str; 2]| {
        key.split_once('/').is_some_and(|(prefix, _)| domains.iter().any(|domain| is_in_domain(prefix, domain)))
    };
    !is_in(["kubernetes.io", "k8s.io"])
        || is_in(["kubelet.kubernetes.io", "node.kubernetes.io"])
        || WELL_KNOWN.contains(&key)
}

pub fn taint(taint: &Taint) -> Value {
    let mut object = json!({"key": taint.key, "effect": taint.effect});
    if let Some(value) = taint.value.as_ref().filter(|value| !value.is_empty()) {
        object["value"] = value.as_str().into();
    }
    object
}

fn taint_id(taint: &Value) -> String {
    format!("{}:{}", taint["key"].as_str().unwrap_or_default(), taint["effect"].as_str().unwrap_or_default())
}

/// The merge patch that gives the Node its labels and taints, unless it has them.
pub fn patch(node: &Value, wanted: &Wanted) -> Option<Value> {
    let metadata = &node["metadata"];
    let note = metadata["annotations"][APPLIED].as_str().unwrap_or_default();
    let before: Marks = serde_json::from_str(note).unwrap_or_default();
    let ours: Vec<_> = wanted.taints.iter().map(taint).collect();
    let after = Marks { labels: wanted.labels.keys().cloned().collect(), taints: ours.iter().map(taint_id).collect() };

    let mut labels: Map<_, _> = before.labels.difference(&after.labels).map(|key| (key.clone(), Value::Null)).collect();
    let differing = wanted.labels.iter().filter(|(key, value)| metadata["labels"][key.as_str()] != **value);
    labels.extend(differing.map(|(key, value)| (key.clone(), value.as_str().into())));

    let found = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
    let is_present = |taint: &Value| {
        found.iter().any(|other| taint_id(other) == taint_id(taint) && other["value"] == taint["value"])
    };
    let new_note = json!(after).to_string();
    if labels.is_empty() && ours.iter().all(is_present) && note == new_note {
        return None;
    }
    let is_ours = |taint: &Value| before.taints.contains(&taint_id(taint)) || after.taints.contains(&taint_id(taint));
    let taints: Vec<_> = found.iter().filter(|taint| !is_ours(taint)).chain(&ours).collect();
    // The list of taints is replaced whole, so the version keeps us from undoing a change that we have not seen.
    Some(json!({
        "metadata": {"resourceVersion": metadata["resourceVersion"], "labels": labels, "annotations": {APPLIED: new_note}},
        "spec": {"taints": taints},
    }))
}

fn readiness(node: &Value) -> Readiness {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let Some(ready) = conditions.find(|condition| condition["type"] == "Ready") else {
        return Readiness::NotReady("the kubelet has not reported yet".into());
    };
    match ready["message"].as_str().unwrap_or_default() {
        _ if ready["status"] == "True" => Readiness::Ready,
        // Several reasons come as a list in brackets.
        message if message.starts_with("container runtime network not ready") => Readiness::AwaitsNetwork,
        message => Readiness::NotReady(message.into()),
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_config::TaintEffect;

    use super::*;

    #[test]
    fn only_our_own_labels_and_taints_come_and_go() {
        let edge = Taint { key: "edge".into(), value: None, effect: TaintEffect::NoSchedule };
        let wanted = Wanted { labels: [("zone".into(), "a".into())].into(), taints: vec![edge] };
        let foreign = json!({"key": "other", "effect": "NoExecute"});
        let first =
            patch(&json!({"metadata": {"labels": {"x": "y"}}, "spec": {"taints": [foreign]}}), &wanted).unwrap();
        assert_eq!(first["metadata"]["labels"], json!({"zone": "a"}));
        assert_eq!(first["spec"]["taints"], json!([foreign, {"key": "edge", "effect": "NoSchedule"}]));
        assert_eq!(patch(&first, &wanted), None);

        let second = patch(&first, &Wanted { labels: BTreeMap::new(), taints: Vec::new() }).unwrap();
        assert_eq!(second["metadata"]["labels"], json!({"zone": null}));
        assert_eq!(second["spec"]["taints"], json!([foreign]));
    }

    #[test]
    fn a_missing_network_is_told_from_other_reasons() {
        let of = |message| {
            readiness(&json!({"status": {"conditions": [{"type": "Ready", "status": "False", "message": message}]}}))
        };
        assert_eq!(of("container runtime network not ready: NetworkReady=false"), Readiness::AwaitsNetwork);
        assert!(matches!(of("[PLEG is not healthy, container runtime network not ready]"), Readiness::NotReady(_)));
        assert!(matches!(readiness(&json!({})), Readiness::NotReady(_)));
    }
}
