//! An add-on's objects: their order, their owner, their drift, and which may be pruned.

use std::{collections::BTreeSet, fmt};

use evenkeel_config::Precious;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// On each object of an add-on's manifests.
const OWNER: &str = "evenkeel/addon";
const HELM_OWNER: &str = "meta.helm.sh/release-name";
/// With the value `keep`, Helm does not delete the object.
pub const HELM_POLICY: &str = "helm.sh/resource-policy";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectRef {
    pub api_version: String,
    pub kind: String,
    /// It counts only if the kind has namespaces.
    pub namespace: String,
    pub name: String,
}

impl ObjectRef {
    pub fn of(object: &Value, default_namespace: &str) -> Self {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        Self {
            api_version: text("/apiVersion").unwrap_or_default().into(),
            kind: text("/kind").unwrap_or_default().into(),
            namespace: text("/metadata/namespace").unwrap_or(default_namespace).into(),
            name: text("/metadata/name").unwrap_or_default().into(),
        }
    }

    pub fn precious(&self) -> Option<Precious> {
        let is_upstreams = self.api_version == "v1" || self.api_version.starts_with("apiextensions.k8s.io/");
        serde_json::from_value(self.kind.as_str().into()).ok().filter(|_| is_upstreams)
    }

    /// What others need comes first. What would refuse them, while its pods do not run yet, comes last.
    pub fn rank(&self) -> u8 {
        match self.kind.as_str() {
            "Namespace" | "CustomResourceDefinition" => 0,
            "Deployment" | "DaemonSet" | "StatefulSet" | "Job" | "CronJob" | "Pod" => 2,
            "APIService" | "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => 3,
            _ => 1,
        }
    }

    /// The highest goes first. A custom resource may need its controller to let it go.
    pub fn pruning_rank(&self) -> u8 {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        if group.contains('.') && !group.ends_with(".k8s.io") { 4 } else { self.rank() }
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.kind, self.name)
    }
}

/// The objects of `inventory` that are not among `current` and may go, in the order in which they do.
pub fn leftovers(inventory: &BTreeSet<ObjectRef>, current: &[ObjectRef], prune: &BTreeSet<Precious>) -> Vec<ObjectRef> {
    let may_go = |object: &&ObjectRef| object.precious().is_none_or(|kind| prune.contains(&kind));
    let mut all: Vec<_> = inventory.iter().filter(|it| !current.contains(it)).filter(may_go).cloned().collect();
    all.sort_by_key(|object| std::cmp::Reverse(object.pruning_rank()));
    all
}

/// The add-on or Helm release that has last written the object.
pub fn owner(found: &Value) -> Option<&str> {
    [OWNER, HELM_OWNER].into_iter().find_map(|key| found["metadata"]["annotations"][key].as_str())
}

/// The object as it is sent. That of a `release` gets the marks without which Helm would not take it for its own.
pub fn marked(object: &Value, addon: &str, release_namespace: Option<&str>) -> Value {
    let mut object = object.clone();
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else { return object };
    // They come with what was exported from a cluster.
    metadata.retain(|key, _| !["uid", "resourceVersion", "creationTimestamp", "managedFields"].contains(&key.as_str()));
    let mut mark = |section: &str, key: &str, value: &str| {
        if let section @ (Value::Null | Value::Object(_)) = metadata.entry(section).or_insert(Value::Null) {
            section[key] = value.into();
        }
    };
    match release_namespace {
        Some(namespace) => {
            mark("annotations", HELM_OWNER, addon);
            mark("annotations", "meta.helm.sh/release-namespace", namespace);
            mark("labels", "app.kubernetes.io/managed-by", "Helm");
        }
        None => mark("annotations", OWNER, addon),
    }
    object
}

/// Whether `found` plainly has all that is wanted. If not, only the API server can say whether that is drift, as it
/// rewrites some values.
pub fn holds(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (_, Value::Null) => true,
        // What a manifest leaves empty is often for a controller to fill in.
        (_, Value::String(text)) if text.is_empty() => true,
        (Value::Null, Value::Bool(_) | Value::Number(_)) => *wanted == false || *wanted == 0,
        (_, Value::Object(wanted)) => wanted.iter().all(|(key, value)| key == "caBundle" || holds(&found[key], value)),
        (_, Value::Array(wanted)) if wanted.iter().all(Value::is_object) => {
            wanted.iter().all(|wanted| found.as_array().into_iter().flatten().any(|found| holds(found, wanted)))
        }
        _ => found == wanted,
    }
}

/// `applied` is the answer to a dry run.
pub fn would_change(found: &Value, applied: &Value) -> bool {
    let [found, applied] = [found, applied].map(|object| {
        let mut object = object.clone();
        object.as_object_mut().map(|fields| fields.remove("status"));
        object.get_mut("metadata").and_then(Value::as_object_mut).into_iter().for_each(|metadata| {
            metadata.retain(|key, _| ["labels", "annotations"].contains(&key.as_str()));
        });
        object
    });
    found != applied
}

/// It deletes itself when it is done, and must not be run again for that.
pub fn is_fleeting(object: &Value) -> bool {
    object["kind"] == "Job" && !object["spec"]["ttlSecondsAfterFinished"].is_null()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(api_version: &str, kind: &str) -> ObjectRef {
        ObjectRef::of(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}}), "default")
    }

    #[test]
    fn what_holds_data_is_pruned_only_on_request_and_last() {
        let [map, claim, namespace] =
            ["ConfigMap", "PersistentVolumeClaim", "Namespace"].map(|kind| object("v1", kind));
        let definition = object("apiextensions.k8s.io/v1", "CustomResourceDefinition");
        let all = [map.clone(), claim, namespace.clone(), definition].into();
        assert_eq!(leftovers(&all, &[], &[Precious::Namespace].into()), [map.clone(), namespace]);
        assert_eq!(leftovers(&all, &[map], &[].into()), []);
    }

    #[test]
    fn defaults_and_additions_are_no_drift_but_another_value_is() {
        let wanted = json!({"args": ["a"], "env": [{"name": "A", "value": ""}], "hostPID": false, "nodeSelector": {}});
        assert!(holds(&json!({"args": ["a"], "env": [{"name": "B"}, {"name": "A"}], "more": 1}), &wanted));
        assert!(!holds(&json!({"args": ["a", "b"], "env": [{"name": "A"}]}), &wanted));
        assert!(!holds(&json!({"args": ["a"], "env": [{"name": "A"}], "hostPID": true}), &wanted));
        assert!(!holds(&json!({"args": ["a"]}), &wanted));
    }

    #[test]
    fn metadata_of_the_wrong_shape_is_left_for_the_api_server_to_refuse() {
        let odd = json!({"metadata": {"name": "a", "annotations": "words"}});
        assert_eq!(marked(&odd, "addon", None), odd);
        assert_eq!(owner(&marked(&json!({"metadata": {"uid": "u"}}), "addon", Some("default"))), Some("addon"));
    }
}
