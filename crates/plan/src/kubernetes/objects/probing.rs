//! The Job that proves that a node can run a pod, and how far that pod has come.

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::NAMESPACE;
use crate::kubernetes::views::Pod;

/// Its value is the [`probe_label`] of the probed node.
pub const PROBE_OF: &str = "evenkeel/probe-of";
pub(super) const PROBE_ACCOUNT: &str = "evenkeel-probe";

fn unprivileged() -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": 65532,
        "runAsGroup": 65532,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// A digest, which is a valid value for a label whatever the node's name.
pub fn probe_label(node: &str) -> String {
    hex::encode(&digest(&SHA256, node.as_bytes()).as_ref()[..8])
}

/// A Job rather than a Pod, and placed by affinity, so that the controller manager and the scheduler do real work too.
pub fn probe(node: &str, image: &str, resolve: &str, on_host_network: bool) -> Value {
    let this_node = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [this_node]}});
    let labels = json!({PROBE_OF: probe_label(node), "app.kubernetes.io/managed-by": "evenkeel"});
    let pod = json!({
        "restartPolicy": "Never",
        "serviceAccountName": PROBE_ACCOUNT,
        "enableServiceLinks": false,
        "hostNetwork": on_host_network,
        // No priority class: a probe must never push a workload off a full node.
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 1,
        "affinity": {"nodeAffinity": affinity},
        "containers": [{
            "name": "probe",
            "image": image,
            "imagePullPolicy": "Never",
            "args": ["resolve", resolve],
            "securityContext": unprivileged(),
        }],
    });
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": "evenkeel-probe-", "namespace": NAMESPACE, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            // These two clean up a probe whose agent was killed.
            "activeDeadlineSeconds": 600,
            "ttlSecondsAfterFinished": 60,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    })
}

#[derive(Debug, PartialEq, Eq)]
pub enum ProbePod {
    Awaited(String),
    /// The pod with this name has a log.
    Started(String),
    Failed(String),
}

/// How far the probe's pod has come, and who is holding it up.
pub fn probe_pod(pod: Option<&Pod>) -> ProbePod {
    let Some(pod) = pod else {
        return ProbePod::Awaited("waiting for kube-controller-manager to make the probe pod".into());
    };
    let because = |what: &str, message: Option<&str>| match message {
        Some(message) => format!("{what}: {message}"),
        None => what.into(),
    };
    let state = pod.status.container_statuses.first().cloned().unwrap_or_default().state;
    if let Some(terminated) = &state.terminated
        && terminated.reason == "StartError"
    {
        ProbePod::Failed(because("the probe pod cannot start", terminated.message.as_deref()))
    } else if state.running.is_some() || state.terminated.is_some() {
        ProbePod::Started(pod.metadata.name.clone())
    } else if pod.status.phase == "Failed" {
        ProbePod::Failed(because("the kubelet refused the probe pod", pod.status.message.as_deref()))
    } else if pod.spec.node_name.is_empty() {
        let message = pod.status.conditions.first().and_then(|condition| condition.message.as_deref());
        ProbePod::Awaited(because("waiting for kube-scheduler to place the probe pod", message))
    } else {
        let message = state.waiting.and_then(|waiting| waiting.message);
        ProbePod::Awaited(because("waiting for the kubelet to start the probe pod", message.as_deref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::views::tests::view;

    #[test]
    fn a_probe_that_waits_names_who_holds_it_up() {
        let unplaced = json!({"status": {"conditions": [{"message": "too many pods"}]}});
        let expected = "waiting for kube-scheduler to place the probe pod: too many pods";
        assert_eq!(probe_pod(Some(&view(&unplaced))), ProbePod::Awaited(expected.into()));
        let ran = json!({"metadata": {"name": "p"}, "status": {"containerStatuses": [{"state": {"terminated": {}}}]}});
        assert_eq!(probe_pod(Some(&view(&ran))), ProbePod::Started("p".into()));
        assert!(matches!(probe_pod(Some(&view(&json!({"status": {"phase": "Failed"}})))), ProbePod::Failed(_)));
    }
}
