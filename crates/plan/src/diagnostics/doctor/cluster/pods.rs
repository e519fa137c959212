//! Pods that are stuck on a dead node, or for want of a volume or a node.

use std::collections::{BTreeMap, HashMap};

use super::{
    ClusterObjects,
    views::{Event, Node},
};
use crate::{
    diagnostics::doctor::{Kind, Located, NodeSymptom, Topic, failure, listed, warning},
    kubernetes::views::Pod,
    storage::objects::{self as storage, Claim, Phase, named},
};

/// In seconds. A chart may create a pod a moment before what it needs.
const STARTS_WITHIN: i64 = 15;
/// The Events that say why a pod, or a claim, has no volume.
const VOLUME_EVENTS: [&str; 4] = ["FailedMount", "FailedAttachVolume", "FailedMapVolume", "ProvisioningFailed"];

/// The Events that come only once a pod has all its volumes.
const LATER_EVENTS: [&str; 3] = ["Pulling", "Pulled", "FailedCreatePodSandBox"];
/// In seconds. The kubelet retries within two minutes, and records a repeated Event at least every five.
const EVENT_REPEATS_WITHIN: i64 = 600;

pub fn tells_of_volumes(event: &Event) -> bool {
    VOLUME_EVENTS.iter().chain(&LATER_EVENTS).any(|reason| event.reason == *reason)
}

fn names(pods: &[&Pod]) -> String {
    let names = Vec::from_iter(pods.iter().map(|pod| pod.metadata.full_name()));
    format!("the {} {}", if pods.len() == 1 { "pod" } else { "pods" }, listed(&names))
}

/// A warning, because the node's silence is the failure.
pub(in crate::diagnostics::doctor) fn on_dead_nodes(objects: &ClusterObjects) -> Vec<Located> {
    let owner = |pod: &'_ Pod| pod.metadata.controller().map(|owner| owner.kind.clone()).unwrap_or_default();
    let mut symptoms = Vec::new();
    for node in objects.nodes.iter().filter(|node| node.is_silent()) {
        let name = &node.metadata.name;
        let on_node = objects.pods.iter().filter(|pod| pod.spec.node_name == *name && !pod.has_finished());
        // These two belong to their node, and would not run elsewhere.
        let mut pods: Vec<_> = on_node.filter(|pod| !matches!(owner(pod).as_str(), "DaemonSet" | "Node")).collect();
        if pods.is_empty() {
            continue;
        }
        // Kubernetes replaces a ReplicaSet's pods by itself, so the others matter more.
        pods.sort_by_key(|pod| owner(pod) == "ReplicaSet");
        let cause = format!("its kubelet has stopped reporting, which leaves {} stuck there", names(&pods));
        let fix = format!(
            "bring {name} back; if it is gone for good, `evenkeel node remove {name}` frees them; if it is only off, \
             `evenkeel kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute` does, and \
             you take that taint off once it is back"
        );
        symptoms.push((name.clone(), warning(Topic::Pod, cause, fix).of(Kind::PodsOnDeadNode)));
    }
    symptoms
}

/// One finding for all the pods that one thing holds up.
pub(super) fn that_cannot_start(objects: &ClusterObjects) -> Vec<NodeSymptom> {
    let lookup = Lookup::of(objects);
    let mut stuck: BTreeMap<String, (NodeSymptom, Vec<&Pod>)> = BTreeMap::new();
    for pod in objects.pods.iter().filter(|pod| waits_to_start(pod, objects)) {
        let obstacle = lookup.missing_claim(pod).or_else(|| lookup.failed_mount(pod)).or_else(|| unschedulable(pod));
        if let Some(obstacle) = obstacle {
            stuck.entry(obstacle.cause.clone()).or_insert((obstacle, Vec::new())).1.push(pod);
        }
    }
    let with_pods = |(obstacle, pods): (NodeSymptom, Vec<&Pod>)| NodeSymptom {
        cause: format!("{} cannot start: {}", names(&pods), obstacle.cause),
        kind: Kind::PodsCannotStart(pods.iter().map(|pod| pod.metadata.full_name()).collect()),
        ..obstacle
    };
    stuck.into_values().map(with_pods).collect()
}

/// The kubelet makes a pod's sandbox only after it has mounted all volumes.
fn waits_to_start(pod: &Pod, objects: &ClusterObjects) -> bool {
    let has_sandbox =
        pod.status.conditions.iter().any(|found| found.kind == "PodReadyToStartContainers" && found.status == "True");
    let runs = pod.status.container_statuses.iter().any(|container| container.state.running.is_some());
    let is_old = objects.age(pod.metadata.creation_timestamp.as_deref()) > STARTS_WITHIN;
    is_old && !has_sandbox && !runs && !pod.has_finished() && !pod.metadata.is_being_deleted()
}

/// A warning, because a full cluster, or a selector that fits no node, can be meant.
fn unschedulable(pod: &Pod) -> Option<NodeSymptom> {
    let condition =
        pod.status.conditions.iter().find(|found| found.kind == "PodScheduled" && found.status == "False")?;
    let why = condition.message.as_deref()?.split(" preemption:").next()?;
    let fix = format!("`evenkeel kubectl -n {} describe pod {}` has more", namespace(pod), pod.metadata.name);
    Some(warning(Topic::Pod, why, fix))
}

fn namespace(pod: &Pod) -> &str {
    pod.metadata.namespace.as_deref().unwrap_or_default()
}

struct Lookup<'a> {
    objects: &'a ClusterObjects,
    /// By `NAMESPACE/NAME`.
    claims: HashMap<String, &'a Claim>,
    /// The latest that [`tells_of_volumes`], by the UID of its object.
    events: HashMap<&'a str, &'a Event>,
}

impl<'a> Lookup<'a> {
    fn of(objects: &'a ClusterObjects) -> Self {
        let mut events: Vec<_> = objects.events.iter().collect();
        events.sort_by_key(|event| (&event.last_timestamp, LATER_EVENTS.contains(&&*event.reason)));
        Self {
            objects,
            claims: objects.claims.iter().map(|claim| (claim.metadata.full_name(), claim)).collect(),
            events: events.into_iter().map(|event| (event.involved_object.uid.as_str(), event)).collect(),
        }
    }

    fn missing_claim(&self, pod: &Pod) -> Option<NodeSymptom> {
        let mut sources = pod.spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        sources.find_map(|source| self.claim_fault(namespace(pod), &source.claim_name))
    }

    fn claim_fault(&self, namespace: &str, name: &str) -> Option<NodeSymptom> {
        let full_name = format!("{namespace}/{name}");
        let fault = |why: &str, fix: String| Some(failure(Topic::Pod, format!("the claim {full_name} {why}"), fix));
        let start_again = format!(
            "to start again with an empty volume, `evenkeel kubectl -n {namespace} delete pvc {name} --wait=false`, \
             delete the pod, and make both again"
        );
        let Some(claim) = self.claims.get(&full_name) else {
            return fault("does not exist", "create it; a StatefulSet does so when its pod is deleted".into());
        };
        if claim.metadata.is_being_deleted() {
            return fault("is being deleted", "delete the pods that use it, and then make it again".into());
        }
        let volume_name = &claim.spec.volume_name;
        if volume_name.is_empty() {
            let class = &claim.spec.storage_class_name;
            if !class.is_empty() && named(&self.objects.storage_classes, class).is_none() {
                let fix = "create that class or a volume of it, or make the claim again with another class";
                return fault(&format!("has no volume, and its StorageClass {class} does not exist"), fix.into());
            }
            let describe = format!("`evenkeel kubectl -n {namespace} describe pvc {name}` has more");
            return match self.events.get(claim.metadata.uid.as_str()) {
                Some(event) => fault(&format!("gets no volume: {}", event.message), describe),
                None if class.is_empty() => {
                    fault("has no volume, and no StorageClass", "create a PersistentVolume that fits it".into())
                }
                None => None,
            };
        }
        let Some(volume) = named(&self.objects.volumes, volume_name) else {
            let fix = format!("create that PersistentVolume again; {start_again}");
            return fault(&format!("is for the volume {volume_name}, which does not exist"), fix);
        };
        if claim.status.phase != Phase::Bound {
            return None;
        }
        let nodes: Vec<_> =
            self.objects.nodes.iter().map(|node| storage::Node { metadata: node.metadata.clone() }).collect();
        let allowed = volume.allowed_nodes(&nodes)?;
        let is_silent = |allowed: &&storage::Node| {
            self.objects.nodes.iter().any(|node: &Node| node.metadata.name == allowed.metadata.name && node.is_silent())
        };
        match allowed.first() {
            None => {
                let host = volume.only_host().unwrap_or("a node");
                let why = format!("has the volume {volume_name} on {host}, which is not in the cluster");
                fault(&why, format!("join that host again; {start_again}"))
            }
            // The node's silence is the failure.
            Some(node) if allowed.iter().all(is_silent) => {
                let node = &node.metadata.name;
                let why = format!("has the volume {volume_name} on {node}, whose kubelet has stopped reporting");
                fault(&why, format!("bring {node} back; {start_again}")).map(|symptom| symptom.failure_if(false))
            }
            Some(_) => None,
        }
    }

    fn failed_mount(&self, pod: &Pod) -> Option<NodeSymptom> {
        let Event { reason, message, last_timestamp, .. } = self.events.get(pod.metadata.uid.as_str())?;
        if !VOLUME_EVENTS.contains(&reason.as_str()) || self.objects.age(Some(last_timestamp)) > EVENT_REPEATS_WITHIN {
            return None;
        }
        let describe = format!("`evenkeel kubectl -n {} describe pod {}` has more", namespace(pod), pod.metadata.name);
        let fix = if message.contains("does not exist") || message.contains("type check failed") {
            format!(
                "put that path back on {}, or delete the pod and give it another volume; {describe}",
                pod.spec.node_name
            )
        } else if message.contains("not found") {
            format!("create what is missing; {describe}")
        } else {
            describe
        };
        Some(failure(Topic::Pod, message, fix))
    }
}
