//! Typed views of Kubernetes objects, with only the fields that we read. An absent field takes its default.
//!
//! The types of `k8s-openapi` would cost much code and memory, and they read `managedFields`. A kubelet can nest those
//! of its Node or its mirror pods deeper than serde_json reads, which would fail every list that holds one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::network::peers::Announcement;

/// An object of any kind.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub api_version: String,
    pub kind: String,
    pub metadata: Metadata,
}

impl Object {
    pub fn of(object: &Value) -> Self {
        super::json_view::read(object)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: String,
    pub resource_version: String,
    pub generation: u64,
    /// In RFC 3339 and UTC, so times compare as text.
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub deletion_grace_period_seconds: Option<u64>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub owner_references: Vec<OwnerReference>,
    pub finalizers: Vec<String>,
}

impl Metadata {
    pub fn of(object: &Value) -> Self {
        super::json_view::read(&object["metadata"])
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn is_being_deleted(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// `NAMESPACE/NAME`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace.as_deref().unwrap_or_default(), self.name)
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct OwnerReference {
    pub kind: String,
    pub uid: String,
    pub controller: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub message: Option<String>,
}

fn is_ready(conditions: &[Condition]) -> bool {
    conditions.iter().any(|condition| condition.kind == "Ready" && condition.status == "True")
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ResourceList {
    /// A quantity.
    pub memory: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDR")]
    pub pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
}

impl NodeSpec {
    /// The primary family's first.
    pub fn subnets(&self) -> Vec<String> {
        if self.pod_cidrs.is_empty() { Vec::from_iter(self.pod_cidr.clone()) } else { self.pod_cidrs.clone() }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub conditions: Vec<Condition>,
    pub allocatable: ResourceList,
    pub addresses: Vec<NodeAddress>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        is_ready(&self.status.conditions)
    }

    pub fn schedulability(&self) -> Schedulability {
        Schedulability { is_schedulable: self.is_ready() && !self.spec.unschedulable, taints: self.spec.taints.clone() }
    }

    pub fn announcement(&self) -> Announcement {
        let created = self.metadata.creation_timestamp.clone().unwrap_or_default();
        let internal = self.status.addresses.iter().filter(|entry| entry.kind == "InternalIP");
        let addresses = internal.filter_map(|entry| entry.address.parse().ok()).collect();
        Announcement::new(created, self.spec.subnets(), addresses, &self.metadata.annotations)
    }
}

/// The part of a Node that says which new pods it takes.
#[derive(Clone, Debug)]
pub struct Schedulability {
    /// It is Ready, and not cordoned.
    pub is_schedulable: bool,
    pub taints: Vec<Taint>,
}

pub type SchedulabilityByNode = BTreeMap<String, Schedulability>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Such as `timeAdded`. A patch replaces all of a Node's taints, so those of others must go back whole.
    #[serde(flatten)]
    pub other_fields: Map<String, Value>,
}

impl Taint {
    /// `KEY:EFFECT`, which is unique on a Node.
    pub fn id(&self) -> String {
        format!("{}:{}", self.key, self.effect)
    }
}

impl From<&evenkeel_config::Taint> for Taint {
    fn from(taint: &evenkeel_config::Taint) -> Self {
        Self {
            key: taint.key.clone(),
            effect: format!("{:?}", taint.effect),
            value: taint.value.clone().filter(|value| !value.is_empty()),
            other_fields: Map::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// Empty until the pod is scheduled.
    pub node_name: String,
    pub node_selector: BTreeMap<String, String>,
    pub runtime_class_name: Option<String>,
    pub tolerations: Vec<Toleration>,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub resources: Resources,
    pub overhead: ResourceList,
    pub host_network: bool,
    pub volumes: Vec<PodVolume>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodVolume {
    pub persistent_volume_claim: Option<ClaimSource>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSource {
    pub claim_name: String,
}

/// An absent field matches every taint.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Toleration {
    pub key: Option<String>,
    pub effect: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub restart_policy: String,
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub requests: ResourceList,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub message: Option<String>,
    pub conditions: Vec<Condition>,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodIp {
    pub ip: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    pub state: ContainerState,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ContainerState {
    pub waiting: Option<StateDetails>,
    pub running: Option<StateDetails>,
    pub terminated: Option<StateDetails>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct StateDetails {
    pub reason: String,
    pub message: Option<String>,
}

impl Pod {
    pub fn is_ready(&self) -> bool {
        is_ready(&self.status.conditions)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub metadata: Metadata,
    pub spec: DeploymentSpec,
    pub status: DeploymentStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeploymentSpec {
    pub replicas: Option<u64>,
    pub template: PodTemplate,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodTemplate {
    pub spec: PodSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    pub ready_replicas: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Metadata,
    pub spec: ServiceSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: String,
}

/// Not `Debug`, so that its data cannot reach a log.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Secret {
    /// In Base64. An empty value can come as null.
    pub data: BTreeMap<String, Option<String>>,
}

#[cfg(test)]
pub(crate) mod tests {
    use evenkeel_config::TaintEffect;
    use serde::de::DeserializeOwned;
    use serde_json::json;

    use super::*;

    pub fn view<T: DeserializeOwned>(object: &Value) -> T {
        T::deserialize(object).unwrap()
    }

    #[test]
    fn a_configured_taint_is_written_as_kubernetes_spells_it() {
        for effect in [TaintEffect::NoSchedule, TaintEffect::PreferNoSchedule, TaintEffect::NoExecute] {
            let configured = evenkeel_config::Taint { key: "a".into(), value: Some(String::new()), effect };
            assert_eq!(json!(Taint::from(&configured)), json!({"key": "a", "effect": effect}));
        }
    }

    #[test]
    fn the_nulls_that_an_api_server_sends_are_read() {
        let template = json!({"metadata": {"creationTimestamp": null}, "spec": {"containers": [{"resources": {}}]}});
        assert_eq!(view::<Pod>(&template).spec.containers.len(), 1);
        let condition = json!({"type": "Ready", "status": "True", "lastTransitionTime": null});
        assert!(view::<Node>(&json!({"status": {"conditions": [condition]}})).is_ready());
        assert_eq!(view::<Secret>(&json!({"data": {"a": null}})).data["a"], None);
    }
}
