//! Whether an add-on's objects really work, and if not, what their pods report.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::kubernetes::{
    json_view::{read, read_all},
    views::Metadata,
};

/// From best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ready,
    /// Some of a workload's pods serve.
    Degraded(String),
    Down(String),
    /// No wait will help.
    Failed(String),
}

/// Whether the Node's kubelet has stopped reporting. A DaemonSet still counts it, though no pod can start there.
pub fn is_unreachable(node: &Value) -> bool {
    read::<Object>(node).condition("Ready").is_some_and(|ready| ready.status == "Unknown")
}

pub fn of(object: &Value, unreachable_nodes: u64) -> Health {
    let object: Object = read(object);
    let Object { spec, status, .. } = &object;
    if object.metadata.is_being_deleted() {
        return Health::Down(object.describe("is being deleted", None));
    }
    // With these strategies, it is for the operator to replace the pods.
    let is_manual = spec.update_strategy.kind == "OnDelete" || spec.update_strategy.rolling_update.partition > 0;
    let updated = |count| if is_manual { u64::MAX } else { count };
    match (object.api_version.as_str(), object.kind.as_str()) {
        ("apps/v1", "Deployment") => object.rollout_health(PodCounts {
            desired: spec.replicas.unwrap_or(1),
            updated: status.updated_replicas,
            available: status.available_replicas,
            has_old: status.replicas > status.updated_replicas,
        }),
        ("apps/v1", "StatefulSet") => object.rollout_health(PodCounts {
            desired: spec.replicas.unwrap_or(1),
            updated: updated(status.updated_replicas),
            available: status.available_replicas,
            has_old: false,
        }),
        ("apps/v1", "DaemonSet") => {
            let scheduled = status.desired_number_scheduled;
            object.rollout_health(PodCounts {
                desired: scheduled.saturating_sub(unreachable_nodes).max(scheduled.min(1)),
                updated: updated(status.updated_number_scheduled),
                available: status.number_available,
                has_old: false,
            })
        }
        ("batch/v1", "Job") if object.is("Failed") => Health::Failed(object.describe("has failed", Some("Failed"))),
        ("batch/v1", "Job") if !spec.suspend => object.require("Complete"),
        ("v1", "Pod") if status.phase != "Succeeded" => object.require("Ready"),
        (_, "CustomResourceDefinition") => object.require("Established"),
        ("apiregistration.k8s.io/v1", "APIService") => object.require("Available"),
        ("v1", _) => Health::Ready,
        _ if object.condition("Ready").is_some() => object.require("Ready"),
        _ => Health::Ready,
    }
}

/// The label selector of a workload's pods.
pub fn selector(object: &Value) -> Option<String> {
    let mut pairs = Vec::new();
    for (key, value) in read::<Object>(object).spec.template.metadata.labels {
        pairs.push(format!("{key}={}", value.as_str()?));
    }
    if pairs.is_empty() { None } else { Some(pairs.join(",")) }
}

impl Health {
    /// Adds the reason of the newest of the object's pods that is not ready.
    pub fn explained_by(self, pods: &[Value]) -> Self {
        let mut unready: Vec<Object> = read_all(pods);
        unready.retain(|pod| !pod.is("Ready") && pod.status.phase != "Succeeded" && !pod.metadata.is_being_deleted());
        let Some(pod) = unready.iter().max_by_key(|pod| &pod.metadata.creation_timestamp) else { return self };
        let Some(cause) = pod.why_unready() else { return self };
        let waiting = pod.unready_container().and_then(|container| container.state.waiting.reason.as_deref());
        let explained = |why| format!("{why}; the pod {}: {cause}", pod.metadata.name);
        match self {
            Self::Ready => Self::Ready,
            Self::Degraded(why) => Self::Degraded(explained(why)),
            Self::Down(why) if waiting != Some("InvalidImageName") => Self::Down(explained(why)),
            Self::Down(why) | Self::Failed(why) => Self::Failed(explained(why)),
        }
    }
}

struct PodCounts {
    desired: u64,
    updated: u64,
    available: u64,
    has_old: bool,
}

impl Object {
    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    fn is(&self, condition: &str) -> bool {
        self.condition(condition).is_some_and(|found| found.status == "True")
    }

    fn require(&self, condition: &str) -> Health {
        if self.is(condition) {
            return Health::Ready;
        }
        Health::Down(self.describe(&format!("is not {}", condition.to_lowercase()), Some(condition)))
    }

    /// A sentence about the object, with the reason that this condition gives.
    fn describe(&self, what: &str, condition: Option<&str>) -> String {
        let sentence = format!("the {} {} {what}", self.kind, self.metadata.name);
        match condition.and_then(|kind| self.reason_of(kind)) {
            Some(reason) => format!("{sentence}: {reason}"),
            None => sentence,
        }
    }

    fn reason_of(&self, condition: &str) -> Option<String> {
        self.condition(condition).and_then(|found| join(&found.reason, &found.message))
    }

    fn rollout_health(&self, PodCounts { desired, updated, available, has_old }: PodCounts) -> Health {
        let serving = available.min(updated);
        let describe = |what: &str| self.describe(what, Some("ReplicaFailure"));
        if self.status.observed_generation >= self.metadata.generation && serving >= desired {
            return if has_old {
                Health::Degraded(describe("still has pods of an earlier version"))
            } else {
                Health::Ready
            };
        }
        let why = describe(&format!("has {serving} of {desired} pods ready"));
        if available > 0 { Health::Degraded(why) } else { Health::Down(why) }
    }

    fn unready_container(&self) -> Option<&ContainerStatus> {
        let Status { init_container_statuses, container_statuses, .. } = &self.status;
        init_container_statuses.iter().chain(container_statuses).find(|container| !container.ready)
    }

    fn why_unready(&self) -> Option<String> {
        let Some(container) = self.unready_container() else {
            return join(&self.status.reason, &self.status.message).or(self.reason_of("PodScheduled"));
        };
        let waiting = &container.state.waiting;
        let Some(end) = container.state.terminated.as_ref().or(container.last_state.terminated.as_ref()) else {
            let is_running = "it runs, and its readiness probe has not passed";
            return Some(join(&waiting.reason, &waiting.message).unwrap_or(is_running.into()));
        };
        let details = join(&end.reason, &end.message).unwrap_or_default();
        let exit = format!("{} exited with status {} ({})", container.name, end.exit_code, details.trim());
        join(&waiting.reason, &Some(exit))
    }
}

/// `reason: message`, or whichever of them is there.
fn join(reason: &Option<String>, message: &Option<String>) -> Option<String> {
    match (reason, message) {
        (Some(reason), Some(message)) => Some(format!("{reason}: {message}")),
        _ => reason.clone().or(message.clone()),
    }
}

/// The fields that health depends on, for objects of every kind. Those that a kind lacks are empty.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Object {
    api_version: String,
    kind: String,
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    replicas: Option<u64>,
    update_strategy: UpdateStrategy,
    template: Template,
    suspend: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct UpdateStrategy {
    #[serde(rename = "type")]
    kind: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
struct RollingUpdate {
    partition: u64,
}

#[derive(Default, Deserialize)]
struct Template {
    metadata: TemplateMetadata,
}

#[derive(Default, Deserialize)]
struct TemplateMetadata {
    /// In a custom resource, these need not be strings.
    labels: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    observed_generation: u64,
    // Of a Deployment or a StatefulSet.
    replicas: u64,
    updated_replicas: u64,
    available_replicas: u64,
    // Of a DaemonSet.
    desired_number_scheduled: u64,
    updated_number_scheduled: u64,
    number_available: u64,
    // Of a pod.
    phase: String,
    reason: Option<String>,
    message: Option<String>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: Option<String>,
    message: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    ready: bool,
    state: ContainerState,
    last_state: ContainerState,
}

#[derive(Deserialize)]
struct ContainerState {
    waiting: StateDetails,
    terminated: Option<StateDetails>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StateDetails {
    reason: Option<String>,
    message: Option<String>,
    exit_code: i64,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn workload(kind: &str, status: Value) -> Value {
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "a", "generation": 2}, "status": status})
    }

    #[test]
    fn an_old_pod_does_not_count_as_a_new_one() {
        let deployment = |observed, replicas, available| {
            let status = json!({"observedGeneration": observed, "replicas": replicas, "updatedReplicas": 1, "availableReplicas": available});
            of(&workload("Deployment", status), 0)
        };
        assert!(matches!([deployment(1, 1, 1), deployment(2, 2, 1)], [Health::Degraded(_), Health::Degraded(_)]));
        assert_eq!(deployment(2, 1, 0), Health::Down("the Deployment a has 0 of 1 pods ready".into()));
        assert_eq!(deployment(2, 1, 1), Health::Ready);
    }

    #[test]
    fn a_daemon_set_does_not_wait_for_an_unreachable_node() {
        let status = json!({"observedGeneration": 2, "desiredNumberScheduled": 3, "updatedNumberScheduled": 2, "numberAvailable": 2});
        let set = workload("DaemonSet", status);
        assert!(matches!([of(&set, 0), of(&set, 1)], [Health::Degraded(_), Health::Ready]));
    }

    #[test]
    fn the_pods_own_reason_is_given() {
        let state = json!({"name": "app", "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 3, "reason": "Error"}}});
        let pod = json!({"metadata": {"name": "p"}, "status": {"containerStatuses": [state]}});
        let expected = "down; the pod p: CrashLoopBackOff: app exited with status 3 (Error)";
        assert_eq!(Health::Down("down".into()).explained_by(&[pod]), Health::Down(expected.into()));
    }

    #[test]
    fn only_an_invalid_image_name_makes_a_waiting_pod_a_failure() {
        let with = |reason: &str| {
            let container = json!({"state": {"waiting": {"reason": reason, "message": "m"}}});
            let pod = json!({"metadata": {"name": "p"}, "status": {"initContainerStatuses": [container]}});
            Health::Down("down".into()).explained_by(&[pod])
        };
        assert_eq!(with("InvalidImageName"), Health::Failed("down; the pod p: InvalidImageName: m".into()));
        assert_eq!(with("ErrImagePull"), Health::Down("down; the pod p: ErrImagePull: m".into()));
    }

    #[test]
    fn a_custom_resource_of_any_shape_is_judged_by_its_ready_condition() {
        let gadget = |status: Value| {
            let object = json!({"apiVersion": "a.test/v1", "kind": "Gadget", "metadata": {"name": "g"}, "spec": 7, "status": status});
            of(&object, 0)
        };
        let conditions = json!(["odd", {"type": "Ready", "status": "False", "reason": "Cold"}]);
        let status = json!({"replicas": "many", "phase": {}, "conditions": conditions});
        assert_eq!(gadget(status), Health::Down("the Gadget g is not ready: Cold".into()));
        assert_eq!([gadget(json!("text")), gadget(json!({"conditions": {}}))], [Health::Ready, Health::Ready]);
    }
}
