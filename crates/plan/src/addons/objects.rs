//! An add-on's objects: the order of applying them, their owner, and their drift.

use std::fmt;

use evenkeel_config::ProtectedKind;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::kubernetes::{json_view::read, views::Metadata};

/// The annotation on each object of an add-on's manifests.
const OWNER: &str = "evenkeel/addon";
const HELM_OWNER: &str = "meta.helm.sh/release-name";
/// With the value `keep`, Helm does not delete the object.
pub const HELM_POLICY: &str = "helm.sh/resource-policy";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectRef {
    pub api_version: String,
    pub kind: String,
    /// Ignored unless the kind is namespaced.
    pub namespace: String,
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    api_version: String,
    kind: String,
    metadata: Metadata,
}

impl ObjectRef {
    pub fn of(object: &Value, default_namespace: &str) -> Self {
        let Header { api_version, kind, metadata } = read(object);
        let namespace = metadata.namespace.filter(|namespace| !namespace.is_empty());
        Self { api_version, kind, namespace: namespace.unwrap_or(default_namespace.into()), name: metadata.name }
    }

    /// Its kind, if objects of that kind hold data.
    pub fn protected_kind(&self) -> Option<ProtectedKind> {
        let is_built_in = self.api_version == "v1" || self.api_version.starts_with("apiextensions.k8s.io/");
        if is_built_in { serde_json::from_value(self.kind.as_str().into()).ok() } else { None }
    }

    /// What others need comes first. Webhooks and APIServices come last, as they fail requests until their pods run.
    pub fn apply_order(&self) -> u8 {
        match self.kind.as_str() {
            "Namespace" | "CustomResourceDefinition" => 0,
            "Deployment" | "DaemonSet" | "StatefulSet" | "Job" | "CronJob" | "Pod" => 2,
            "APIService" | "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => 3,
            _ => 1,
        }
    }

    pub fn is_crd(&self) -> bool {
        self.kind == "CustomResourceDefinition"
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.kind, self.name)
    }
}

/// The add-on or Helm release that has last written the object.
pub fn owner(live: &Metadata) -> Option<&str> {
    [OWNER, HELM_OWNER].into_iter().find_map(|key| live.annotation(key))
}

/// The object as it is sent, with its owner. A chart's gets the annotations and the label that Helm needs to adopt it.
pub fn marked(object: &Value, addon: &str, release_namespace: Option<&str>) -> Value {
    let mut object = without_status(object);
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else { return object };
    // A manifest that was exported from a cluster has these.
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

/// Whether the live object has every desired value. If not, only a dry run can tell whether that is drift, because the
/// API server rewrites some values.
pub fn satisfies(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Null) => true,
        // What a manifest leaves empty is often for a controller to fill in.
        (_, Value::String(text)) if text.is_empty() => true,
        (Value::Null, Value::Bool(_) | Value::Number(_)) => *desired == false || *desired == 0,
        (_, Value::Object(desired)) => {
            desired.iter().all(|(key, value)| key == "caBundle" || satisfies(&live[key], value))
        }
        (_, Value::Array(desired)) if desired.iter().all(Value::is_object) => {
            desired.iter().all(|desired| live.as_array().into_iter().flatten().any(|live| satisfies(live, desired)))
        }
        _ => live == desired,
    }
}

/// Whether an apply would change the object. `applied` is the result of a dry run.
pub fn would_change(live: &Value, applied: &Value) -> bool {
    without_server_fields(live) != without_server_fields(applied)
}

fn without_server_fields(object: &Value) -> Value {
    let mut object = without_status(object);
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|key, _| key == "labels" || key == "annotations");
    }
    object
}

fn without_status(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    object
}

/// Such a Job disappears when it is done, which is no drift.
pub fn deletes_itself(object: &Value) -> bool {
    object["kind"] == "Job" && !object["spec"]["ttlSecondsAfterFinished"].is_null()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_and_additions_are_no_drift_but_another_value_is() {
        let desired = json!({"args": ["a"], "env": [{"name": "A", "value": ""}], "hostPID": false, "nodeSelector": {}});
        assert!(satisfies(&json!({"args": ["a"], "env": [{"name": "B"}, {"name": "A"}], "more": 1}), &desired));
        assert!(!satisfies(&json!({"args": ["a", "b"], "env": [{"name": "A"}]}), &desired));
        assert!(!satisfies(&json!({"args": ["a"], "env": [{"name": "A"}], "hostPID": true}), &desired));
        assert!(!satisfies(&json!({"args": ["a"]}), &desired));
    }

    #[test]
    fn metadata_of_the_wrong_shape_is_left_for_the_api_server_to_refuse() {
        let odd = json!({"metadata": {"name": "a", "annotations": "words"}});
        assert_eq!(marked(&odd, "addon", None), odd);
        let sent = marked(&json!({"metadata": {"uid": "u"}}), "addon", Some("default"));
        assert_eq!(owner(&Metadata::of(&sent)), Some("addon"));
    }
}
