//! Whether an add-on's objects really work, and if not, what their pods say.

use serde_json::Value;

/// From best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ready,
    /// Some of a workload's pods serve.
    Partly(String),
    Down(String),
    /// No wait will help.
    Hopeless(String),
}

fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// `reason: message`, as far as there are any.
fn words(cause: &Value) -> Option<String> {
    let parts: Vec<_> = ["reason", "message"].into_iter().filter_map(|key| cause[key].as_str()).collect();
    (!parts.is_empty()).then(|| parts.join(": "))
}

/// A DaemonSet counts a node that is off, though no pod can start there.
pub fn is_silent(node: &Value) -> bool {
    condition(node, "Ready")["status"] == "Unknown"
}

pub fn of(object: &Value, silent_nodes: u64) -> Health {
    let kind = object["kind"].as_str().unwrap_or_default();
    let status = &object["status"];
    let name = format!("the {kind} {}", object["metadata"]["name"].as_str().unwrap_or_default());
    let said =
        |what: &str, cause: &Value| format!("{name} {what}{}", words(cause).map_or("".into(), |it| format!(": {it}")));
    let needs = |kind: &str| match condition(object, kind) {
        met if met["status"] == "True" => Health::Ready,
        unmet => Health::Down(said(&format!("is not {}", kind.to_lowercase()), unmet)),
    };
    let count = |field: &str| status[field].as_u64().unwrap_or(0);
    let is_seen = Some(count("observedGeneration")) >= object["metadata"]["generation"].as_u64();
    let pods = |wanted: u64, updated: u64, available: u64, has_old: bool| {
        let serving = available.min(updated);
        let cause = condition(object, "ReplicaFailure");
        match said(&format!("has {serving} of {wanted} pods ready"), cause) {
            _ if is_seen && serving >= wanted && !has_old => Health::Ready,
            _ if is_seen && serving >= wanted => Health::Partly(said("still has pods of an earlier version", cause)),
            why if available > 0 => Health::Partly(why),
            why => Health::Down(why),
        }
    };
    let replicas = object["spec"]["replicas"].as_u64().unwrap_or(1);
    let strategy = &object["spec"]["updateStrategy"];
    // With these, it is for the operator to replace the pods.
    let rolls = strategy["type"] != "OnDelete" && strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0) == 0;
    let updated = |field| if rolls { count(field) } else { u64::MAX };
    match (object["apiVersion"].as_str().unwrap_or_default(), kind) {
        _ if !object["metadata"]["deletionTimestamp"].is_null() => Health::Down(format!("{name} is being deleted")),
        ("apps/v1", "Deployment") => {
            let updated = count("updatedReplicas");
            let available = count("availableReplicas");
            pods(replicas, updated, available, count("replicas") > updated)
        }
        ("apps/v1", "StatefulSet") => pods(replicas, updated("updatedReplicas"), count("availableReplicas"), false),
        ("apps/v1", "DaemonSet") => {
            let desired = count("desiredNumberScheduled");
            let wanted = desired.saturating_sub(silent_nodes).max(desired.min(1));
            pods(wanted, updated("updatedNumberScheduled"), count("numberAvailable"), false)
        }
        ("batch/v1", "Job") if condition(object, "Failed")["status"] == "True" => {
            Health::Hopeless(said("has failed", condition(object, "Failed")))
        }
        ("batch/v1", "Job") if object["spec"]["suspend"] != true => needs("Complete"),
        ("v1", "Pod") if status["phase"] != "Succeeded" => needs("Ready"),
        (_, "CustomResourceDefinition") => needs("Established"),
        ("apiregistration.k8s.io/v1", "APIService") => needs("Available"),
        ("v1", _) => Health::Ready,
        _ if condition(object, "Ready").is_object() => needs("Ready"),
        _ => Health::Ready,
    }
}

/// The label selector of a workload's pods.
pub fn selector(object: &Value) -> Option<String> {
    let labels = object["spec"]["template"]["metadata"]["labels"].as_object().filter(|labels| !labels.is_empty())?;
    let pairs = labels.iter().map(|(key, value)| Some(format!("{key}={}", value.as_str()?)));
    Some(pairs.collect::<Option<Vec<_>>>()?.join(","))
}

impl Health {
    /// Adds what the newest of the object's pods that is not ready says of itself.
    pub fn explained_by(self, pods: &[Value]) -> Self {
        let is_ailing = |pod: &&Value| {
            condition(pod, "Ready")["status"] != "True"
                && pod["status"]["phase"] != "Succeeded"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let newest = pods.iter().filter(is_ailing).max_by_key(|pod| pod["metadata"]["creationTimestamp"].as_str());
        let Some((pod, cause)) = newest.and_then(|pod| Some((pod, cause_of(pod)?))) else { return self };
        let told = |why| format!("{why}; the pod {}: {cause}", pod["metadata"]["name"].as_str().unwrap_or_default());
        match self {
            Self::Ready => Self::Ready,
            Self::Partly(why) => Self::Partly(told(why)),
            Self::Down(why) if !cause.starts_with("InvalidImageName") => Self::Down(told(why)),
            Self::Down(why) | Self::Hopeless(why) => Self::Hopeless(told(why)),
        }
    }
}

fn cause_of(pod: &Value) -> Option<String> {
    let status = &pod["status"];
    let containers =
        ["initContainerStatuses", "containerStatuses"].into_iter().filter_map(|key| status[key].as_array());
    let Some(container) = containers.flatten().find(|container| container["ready"] != true) else {
        return words(status).or(words(condition(pod, "PodScheduled")));
    };
    let ends = [&container["state"]["terminated"], &container["lastState"]["terminated"]];
    let ended = ends.into_iter().find(|end| end.is_object()).map(|end| {
        let name = container["name"].as_str().unwrap_or_default();
        format!("{name} exited with status {} ({})", end["exitCode"], words(end).unwrap_or_default().trim())
    });
    let waiting = &container["state"]["waiting"];
    Some(match (ended, waiting["reason"].as_str()) {
        (Some(ended), Some(reason)) => format!("{reason}: {ended}"),
        (Some(ended), None) => ended,
        (None, _) => words(waiting).unwrap_or("it runs, and its readiness probe has not passed".into()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn workload(kind: &str, status: Value) -> Value {
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "a", "generation": 2}, "status": status})
    }

    #[test]
    fn an_old_pod_does_not_vouch_for_a_new_one() {
        let deployment = |seen, replicas, available| {
            let status = json!({"observedGeneration": seen, "replicas": replicas, "updatedReplicas": 1, "availableReplicas": available});
            of(&workload("Deployment", status), 0)
        };
        assert!(matches!([deployment(1, 1, 1), deployment(2, 2, 1)], [Health::Partly(_), Health::Partly(_)]));
        assert_eq!(deployment(2, 1, 0), Health::Down("the Deployment a has 0 of 1 pods ready".into()));
        assert_eq!(deployment(2, 1, 1), Health::Ready);
    }

    #[test]
    fn a_node_that_is_off_holds_no_daemon_set_up() {
        let status = json!({"observedGeneration": 2, "desiredNumberScheduled": 3, "updatedNumberScheduled": 2, "numberAvailable": 2});
        let set = workload("DaemonSet", status);
        assert!(matches!([of(&set, 0), of(&set, 1)], [Health::Partly(_), Health::Ready]));
    }

    #[test]
    fn the_pods_own_reason_is_given() {
        let state = json!({"name": "app", "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 3, "reason": "Error"}}});
        let pod = json!({"metadata": {"name": "p"}, "status": {"containerStatuses": [state]}});
        let told = "down; the pod p: CrashLoopBackOff: app exited with status 3 (Error)";
        assert_eq!(Health::Down("down".into()).explained_by(&[pod]), Health::Down(told.into()));
    }
}
