//! The Job that proves that a node can run a pod, and how far that pod has come.

use evenkeel_api::network_policy::Labels;
use ipnet::IpNet;
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};

use super::NAMESPACE;
use crate::{kubernetes::views::Pod, network::overlay::gateway};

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

/// The labels that the probe pod has before Kubernetes adds those of its Job.
pub fn probe_labels(node: &str) -> Labels {
    [(PROBE_OF.into(), probe_label(node)), ("app.kubernetes.io/managed-by".into(), "evenkeel".into())].into()
}

/// A Job rather than a Pod, and placed by affinity, so that the controller manager and the scheduler do real work too.
pub fn probe(node: &str, image: &str, resolve: &str, on_host_network: bool) -> Value {
    let this_node = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [this_node]}});
    let labels = probe_labels(node);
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
    /// The scheduler or the kubelet counts too many pods on the node. See [`is_full`].
    NoSlot(String),
    /// All addresses of the node's subnet are leased. See [`fills_subnet`].
    NoAddress(String),
}

/// An Event of the type Warning, about the pod or else its Job. Some causes are told nowhere else.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ProbeWarning {
    reason: String,
    message: String,
}

/// Whether the Node runs as many pods as it may. The scheduler also says so of a Node whose kubelet has not reported yet.
pub fn is_full(node: &Value, pods: &[Pod]) -> bool {
    let allowed = node["status"]["allocatable"]["pods"].as_str().unwrap_or_default().replace('k', "000");
    allowed.parse().is_ok_and(|allowed: usize| allowed > 0 && count_active(pods) >= allowed)
}

/// Whether the Node's pods can account for all addresses of one of its subnets. If not, leases have leaked, which is a fault.
///
/// The probe pod has no address, and so is counted in place of the network probe, which may have one.
pub fn fills_subnet(node: &Value, pods: &[Pod]) -> bool {
    let spec = &node["spec"];
    let listed = spec["podCIDRs"].as_array().into_iter().flatten().chain([&spec["podCIDR"]]);
    let mut subnets = listed.filter_map(|subnet| subnet.as_str()?.parse::<IpNet>().ok());
    let active = count_active(pods);
    subnets.any(|subnet| subnet.hosts().filter(|address| *address > gateway(subnet)).nth(active).is_none())
}

fn count_active(pods: &[Pod]) -> usize {
    pods.iter().filter(|pod| !pod.has_finished()).count()
}

/// How far the probe's pod has come, and who is holding it up.
pub fn probe_pod(pod: Option<&Pod>, warnings: &[ProbeWarning]) -> ProbePod {
    let warning = |reason: &str| {
        warnings.iter().rfind(|warning| warning.reason == reason).map(|warning| warning.message.as_str())
    };
    let says = |message: Option<&str>, words: &str| message.is_some_and(|message| message.contains(words));
    let Some(pod) = pod else {
        return match warning("FailedCreate") {
            Some(why) => {
                let why = why.trim_start_matches("Error creating: ");
                ProbePod::Failed(format!("the probe pod cannot be created: {why}"))
            }
            None => ProbePod::Awaited("waiting for kube-controller-manager to make the probe pod".into()),
        };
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
        let message = pod.status.message.as_deref();
        let why = because("the kubelet refused the probe pod", message);
        if says(message, "enough resource: pods,") { ProbePod::NoSlot(why) } else { ProbePod::Failed(why) }
    } else if pod.spec.node_name.is_empty() {
        let message = pod.status.conditions.first().and_then(|condition| condition.message.as_deref());
        let why = because("waiting for kube-scheduler to place the probe pod", message);
        if says(message, "Too many pods") { ProbePod::NoSlot(why) } else { ProbePod::Awaited(why) }
    } else {
        let waiting = state.waiting.and_then(|waiting| waiting.message);
        let message = waiting.as_deref().or(warning("FailedCreatePodSandBox"));
        let why = because("waiting for the kubelet to start the probe pod", message);
        if says(message, "no IP addresses available") { ProbePod::NoAddress(why) } else { ProbePod::Awaited(why) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::views::tests::view;

    fn progress(pod: Value, warnings: Value) -> ProbePod {
        let pod = (!pod.is_null()).then(|| view::<Pod>(&pod));
        probe_pod(pod.as_ref(), &serde_json::from_value::<Vec<ProbeWarning>>(warnings).unwrap())
    }

    #[test]
    fn a_probe_that_waits_names_who_holds_it_up() {
        let unplaced = json!({"status": {"conditions": [{"message": "no nodes"}]}});
        let expected = "waiting for kube-scheduler to place the probe pod: no nodes";
        assert_eq!(progress(unplaced, json!([])), ProbePod::Awaited(expected.into()));
        let ran = json!({"metadata": {"name": "p"}, "status": {"containerStatuses": [{"state": {"terminated": {}}}]}});
        assert_eq!(progress(ran, json!([])), ProbePod::Started("p".into()));
        assert!(matches!(progress(json!({"status": {"phase": "Failed"}}), json!([])), ProbePod::Failed(_)));
        let refusal = json!([{"reason": "FailedCreate", "message": "Error creating: a webhook"}]);
        assert_eq!(
            progress(Value::Null, refusal),
            ProbePod::Failed("the probe pod cannot be created: a webhook".into())
        );
    }

    #[test]
    fn a_want_of_room_is_told_from_a_fault() {
        let unplaced = json!({"status": {"conditions": [{"message": "0/1 nodes are available: 1 Too many pods."}]}});
        assert!(matches!(progress(unplaced, json!([])), ProbePod::NoSlot(_)));
        let refused = json!({"status": {"phase": "Failed", "message": "Node didn't have enough resource: pods, "}});
        assert!(matches!(progress(refused, json!([])), ProbePod::NoSlot(_)));
        let placed = |message: &str| {
            let warnings = json!([{"reason": "FailedCreatePodSandBox", "message": message}]);
            progress(json!({"spec": {"nodeName": "n1"}}), warnings)
        };
        assert!(matches!(placed("no IP addresses available in range set"), ProbePod::NoAddress(_)));
        assert!(matches!(placed("no such plugin"), ProbePod::Awaited(why) if why.ends_with("no such plugin")));
    }

    #[test]
    fn leases_that_no_pods_account_for_are_no_full_subnet() {
        let filled_by =
            |count| fills_subnet(&json!({"spec": {"podCIDR": "10.244.0.0/28"}}), &vec![Pod::default(); count]);
        assert_eq!([3, 12, 13].map(filled_by), [false, false, true]);
        let dual = |ipv6: &str| {
            fills_subnet(&json!({"spec": {"podCIDRs": ["10.244.0.0/24", ipv6]}}), &vec![Pod::default(); 14])
        };
        assert_eq!(["fd00::/64", "fd00::/124"].map(dual), [false, true]);
    }

    #[test]
    fn a_node_that_has_not_reported_its_capacity_is_not_full() {
        let pods = ["Running", "Pending", "Succeeded"].map(|phase| view::<Pod>(&json!({"status": {"phase": phase}})));
        let full = |allowed: Value| is_full(&json!({"status": {"allocatable": {"pods": allowed}}}), &pods);
        assert!(full("2".into()));
        assert!(!full("3".into()) && !full("1k".into()) && !full("0".into()) && !full(Value::Null));
    }
}
