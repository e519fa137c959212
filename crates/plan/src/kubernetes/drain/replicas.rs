//! The pods of a node that gets a second pod subnet. Only a new pod has an address in it, but no pod has to go.
//!
//! So its drain leaves the pods that nothing would start again, and a workload's last replica that serves. Those that
//! have stayed are replaced once the node has the subnet.

use std::{collections::BTreeMap, time::Duration};

use super::{is_never_evicted, is_of_daemon_set, stays};
use crate::kubernetes::{objects::dns, views::Pod};

/// How long a pod waits for another replica to serve. It then stays.
const REPLICA_STARTS_WITHIN: Duration = Duration::from_secs(60);

/// A namespace, and a label selector that may be empty.
pub type PodQuery = (String, String);

/// The drain has its own rules for these, and cluster DNS has only the primary family.
fn is_dns_pod(pod: &Pod) -> bool {
    let (key, value) = dns::LABEL;
    pod.metadata.label(key) == Some(value)
}

fn serves(pod: &Pod) -> bool {
    pod.is_ready() && !pod.is_terminating()
}

/// The UID of the workload of which the pod is a replica.
fn workload(pod: &Pod) -> Option<&str> {
    let owner = pod.metadata.controller().filter(|owner| owner.kind != "Job" && !is_dns_pod(pod))?;
    Some(&owner.uid)
}

/// Whether the drain evicts the pod, or waits for it to end.
pub fn is_drained(pod: &Pod) -> bool {
    !stays(pod) && (pod.metadata.controller().is_some() || is_dns_pod(pod))
}

/// Whether the pod is evicted after the node has got its second subnet. A CNI may give the next one a single address
/// too, so only the `initial_pods` are.
pub fn is_replaced(pod: &Pod, initial_pods: &[Pod]) -> bool {
    pod.status.pod_ips.len() == 1
        && workload(pod).is_some()
        && !pod.spec.host_network
        && !is_never_evicted(pod)
        && !pod.is_terminating()
        && initial_pods.iter().any(|initial| initial.metadata.uid == pod.metadata.uid)
}

/// Where the other replicas of this pod are found, if they matter.
pub fn query_for_replicas(pod: &Pod) -> Option<PodQuery> {
    if !serves(pod) || workload(pod).is_none() {
        return None;
    }
    let selector = pod.metadata.label("pod-template-hash").map(|hash| format!("pod-template-hash={hash}"));
    Some((pod.metadata.namespace.clone()?, selector.unwrap_or_default()))
}

/// Takes one pod of each workload out of `evict` that has several replicas, and would be left with none that serves.
/// Returns what that waits for, until its time is up.
pub fn spare_last_replicas(evict: &mut Vec<Pod>, replicas: &[Pod], elapsed: Duration) -> Option<String> {
    let is_evicted = |pod: &Pod| evict.iter().any(|evicted| evicted.metadata.uid == pod.metadata.uid);
    let mut spared = BTreeMap::new();
    for pod in evict.iter().filter(|pod| serves(pod)) {
        let Some(own) = workload(pod) else { continue };
        let all = replicas.iter().filter(|replica| workload(replica) == Some(own) && !replica.has_finished());
        let others: Vec<_> = all.filter(|replica| replica.metadata.uid != pod.metadata.uid).collect();
        if !others.is_empty() && !others.iter().any(|other| serves(other) && !is_evicted(other)) {
            spared.entry(own.to_owned()).or_insert_with(|| pod.metadata.clone());
        }
    }
    evict.retain(|pod| spared.values().all(|spared| spared.uid != pod.metadata.uid));
    let first = spared.values().next().filter(|_| elapsed < REPLICA_STARTS_WITHIN)?;
    Some(format!("waiting for another replica of the pod {} to be ready", first.full_name()))
}

/// What the replacement of the node's `pods` still waits for, once all have been evicted.
pub fn awaited(pods: &[Pod], initial_pods: &[Pod], elapsed: Duration) -> Option<String> {
    if elapsed >= REPLICA_STARTS_WITHIN {
        return None;
    }
    let is_new = |pod: &Pod| initial_pods.iter().all(|initial| initial.metadata.uid != pod.metadata.uid);
    let is_awaited = |pod: &&Pod| is_of_daemon_set(pod) && (pod.is_terminating() || (is_new(pod) && !pod.is_ready()));
    let pod = pods.iter().find(is_awaited)?;
    Some(format!("waiting for the pod {} to be replaced", pod.metadata.full_name()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubernetes::views::tests::view;

    fn pod(name: &str, kind: &str) -> Pod {
        let owner = json!({"kind": kind, "uid": kind, "controller": true});
        view(&json!({
            "metadata": {"name": name, "namespace": "ns", "uid": name, "ownerReferences": [owner]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}], "podIPs": [{"ip": "10.244.0.9"}]},
        }))
    }

    fn starting(name: &str, kind: &str) -> Pod {
        Pod { status: Default::default(), ..pod(name, kind) }
    }

    /// The pods that are evicted of those `here`, and whether the drain waits for another.
    fn evicted(here: &[&Pod], elsewhere: &[&Pod], elapsed: Duration) -> (String, bool) {
        let replicas: Vec<Pod> = here.iter().chain(elsewhere).map(|pod| Pod::clone(pod)).collect();
        let mut evict = replicas[..here.len()].to_vec();
        let waiting = spare_last_replicas(&mut evict, &replicas, elapsed);
        (evict.iter().map(|pod| pod.metadata.name.as_str()).collect(), waiting.is_some())
    }

    #[test]
    fn one_replica_of_a_workload_serves_throughout() {
        let [a, b] = ["a", "b"].map(|name| pod(name, "ReplicaSet"));
        let next = starting("c", "ReplicaSet");
        let stranger = pod("d", "StatefulSet");
        assert_eq!(evicted(&[&a, &b], &[], Duration::ZERO), ("b".into(), true));
        assert_eq!(evicted(&[&a], &[&next, &stranger], Duration::ZERO), ("".into(), true));
        assert_eq!(evicted(&[&a], &[&b], Duration::ZERO), ("a".into(), false));
        // With nowhere to go it stays, and holds up nothing.
        assert_eq!(evicted(&[&a], &[&next], REPLICA_STARTS_WITHIN), ("".into(), false));
    }

    #[test]
    fn a_single_replica_and_the_pods_of_a_job_are_evicted_at_once() {
        let here = [pod("a", "ReplicaSet"), pod("b", "Job"), pod("c", "Job")];
        assert_eq!(evicted(&here.each_ref(), &[], Duration::ZERO), ("abc".into(), false));
    }

    #[test]
    fn a_pod_that_nothing_would_start_again_is_never_evicted() {
        let mut bare = pod("bare", "ReplicaSet");
        bare.metadata.owner_references.clear();
        assert!(!is_drained(&bare) && !is_replaced(&bare, std::slice::from_ref(&bare)));
        assert!(is_drained(&pod("web", "ReplicaSet")));
        // The drain itself has detached this one from its ReplicaSet.
        bare.metadata.labels.insert(dns::LABEL.0.into(), dns::LABEL.1.into());
        assert!(is_drained(&bare));
    }

    #[test]
    fn the_pods_of_daemon_sets_are_replaced_once_and_only_for_an_address() {
        let mut initial = ["single", "dual", "host"].map(|name| pod(name, "DaemonSet"));
        initial[1].status.pod_ips.push(Default::default());
        initial[2].spec.host_network = true;
        assert_eq!(initial.each_ref().map(|pod| is_replaced(pod, &initial)), [true, false, false]);
        assert!(!is_drained(&initial[0]) && !is_replaced(&pod("next", "DaemonSet"), &initial));

        let next = [starting("next", "DaemonSet")];
        assert!(awaited(&next, &initial, Duration::ZERO).is_some());
        assert_eq!(
            [awaited(&next, &initial, REPLICA_STARTS_WITHIN), awaited(&next, &next, Duration::ZERO)],
            [None, None]
        );
    }
}
