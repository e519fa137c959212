//! The fields of claims, volumes, classes, pods and Nodes that storage decisions use.

use std::{cmp::Ordering, collections::BTreeMap};

use k8s_openapi::api::core::v1::{HostPathVolumeSource, NFSVolumeSource};
use serde::Deserialize;
use serde_json::Value;

use super::{Change, HOSTNAME, VolumeAction};
use crate::kubernetes::views::Metadata;

pub trait Object {
    const KIND: &'static str;

    fn metadata(&self) -> &Metadata;

    fn name(&self) -> &str {
        &self.metadata().name
    }

    fn action(&self, change: Change) -> VolumeAction {
        VolumeAction { kind: Self::KIND, object: self.metadata().clone(), change }
    }
}

macro_rules! impl_object {
    ($($view:ty = $kind:literal),+) => {
        $(impl Object for $view {
            const KIND: &'static str = $kind;

            fn metadata(&self) -> &Metadata {
                &self.metadata
            }
        })+
    };
}

impl_object!(
    Claim = "PersistentVolumeClaim",
    Volume = "PersistentVolume",
    StorageClass = "StorageClass",
    Pod = "Pod",
    Node = "Node"
);

pub(crate) fn named<'a, T: Object>(objects: &'a [T], name: &str) -> Option<&'a T> {
    objects.iter().find(|object| object.name() == name)
}

/// The phases of claims, volumes and pods that matter here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Phase {
    Pending,
    Bound,
    Released,
    Succeeded,
    Failed,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Capacity {
    /// A quantity, such as `10Mi`.
    pub storage: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Claim {
    pub metadata: Metadata,
    pub spec: ClaimSpec,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    pub storage_class_name: String,
    pub volume_name: String,
    pub volume_mode: String,
    pub access_modes: Vec<String>,
    pub resources: Resources,
    pub selector: Option<Value>,
    pub data_source: Option<Value>,
    pub data_source_ref: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Resources {
    pub requests: Capacity,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ClaimStatus {
    pub phase: Phase,
    pub capacity: Capacity,
    /// Kept whole, because a merge patch replaces the list.
    pub conditions: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Volume {
    pub metadata: Metadata,
    pub spec: VolumeSpec,
    pub status: VolumeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSpec {
    pub capacity: Capacity,
    pub claim_ref: Option<ClaimRef>,
    #[serde(rename = "persistentVolumeReclaimPolicy")]
    pub reclaim_policy: ReclaimPolicy,
    pub local: Option<LocalSource>,
    pub host_path: Option<HostPathVolumeSource>,
    pub nfs: Option<NFSVolumeSource>,
    pub node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ClaimRef {
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// Absent while the volume is only reserved for a claim of that name.
    pub uid: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum ReclaimPolicy {
    Delete,
    Recycle,
    #[default]
    #[serde(other)]
    Retain,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct LocalSource {
    pub path: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeStatus {
    pub phase: Phase,
    pub last_phase_transition_time: Option<String>,
}

impl Volume {
    pub fn claim_uid(&self) -> Option<&str> {
        self.spec.claim_ref.as_ref()?.uid.as_deref()
    }

    /// The namespace and the name of its claim.
    pub fn claim(&self) -> Option<(&str, &str)> {
        let claim = self.spec.claim_ref.as_ref()?;
        Some((claim.namespace.as_ref()?, claim.name.as_ref()?))
    }

    /// The directory of a `local` or a `hostPath` volume.
    pub fn path(&self) -> Option<&str> {
        match &self.spec.local {
            Some(local) => Some(&local.path),
            None => Some(&self.spec.host_path.as_ref()?.path),
        }
    }

    /// The host name in its node affinity, if that names exactly one.
    pub(crate) fn only_host(&self) -> Option<&str> {
        let [term] = &self.spec.node_affinity.required.as_ref()?.node_selector_terms[..] else { return None };
        let rule = term.match_expressions.iter().find(|rule| rule.key == HOSTNAME && rule.operator == Operator::In)?;
        let [host] = &rule.values[..] else { return None };
        Some(host)
    }

    /// The Nodes that its node affinity allows, or `None` if it has no affinity.
    pub(crate) fn allowed_nodes<'a>(&self, nodes: &'a [Node]) -> Option<Vec<&'a Node>> {
        let terms = &self.spec.node_affinity.required.as_ref()?.node_selector_terms;
        Some(nodes.iter().filter(|node| terms.iter().any(|term| term.selects(node))).collect())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct NodeAffinity {
    required: Option<NodeSelector>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<Term>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    #[serde(other)]
    Unknown,
}

impl Term {
    /// An empty term selects no Node. The only field that a term can match is the Node's name.
    fn selects(&self, node: &Node) -> bool {
        let is_empty = self.match_expressions.is_empty() && self.match_fields.is_empty();
        !is_empty
            && self.match_expressions.iter().all(|rule| rule.is_met_by(node.metadata.label(&rule.key)))
            && self.match_fields.iter().all(|rule| rule.is_met_by(Some(node.name())))
    }
}

impl Requirement {
    fn is_met_by(&self, found: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|value| Some(value.as_str()) == found);
        let order = || Some(found?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => found.is_some(),
            Operator::DoesNotExist => found.is_none(),
            Operator::Gt => order() == Some(Ordering::Greater),
            Operator::Lt => order() == Some(Ordering::Less),
            Operator::Unknown => false,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StorageClass {
    pub metadata: Metadata,
    pub provisioner: String,
    pub reclaim_policy: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    pub volumes: Vec<PodVolume>,
    pub node_selector: BTreeMap<String, String>,
    pub scheduling_gates: Vec<SchedulingGate>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodVolume {
    pub host_path: Option<HostPathVolumeSource>,
    pub nfs: Option<NFSVolumeSource>,
    pub persistent_volume_claim: Option<ClaimSource>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSource {
    pub claim_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct SchedulingGate {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct PodStatus {
    pub phase: Phase,
}

#[derive(Debug, Default, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
}

impl Node {
    pub(super) fn hostname(&self) -> Option<&str> {
        self.metadata.label(HOSTNAME)
    }
}
