//! Which pods a drain evicts, and when it is done.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use super::objects::{PROBE_OF, dns};

/// Marks a Node that we cordoned. One that the operator had cordoned stays so afterwards.
const CORDONED: &str = "evenkeel/cordoned";
/// How long the last DNS pod waits for its replacement.
const DNS_TIMEOUT: Duration = Duration::from_secs(120);

pub struct ObservedDrain<'a> {
    pub node: &'a str,
    /// The pods on it now, and when the drain began.
    pub pods: &'a [Value],
    pub pods_at_first: &'a [Value],
    pub since: Duration,
    pub agent_is_silent: bool,
    /// The whole cluster's.
    pub nodes: &'a [Value],
    pub dns_pods: &'a [Value],
}

#[derive(Debug, Default, PartialEq)]
pub struct DrainRound<'a> {
    pub evict: Vec<&'a Value>,
    /// A DNS pod to take from its ReplicaSet, which then starts another while this one still serves.
    pub release: Option<&'a Value>,
    /// What it waits for. Absent: the node is drained.
    pub waiting: Option<String>,
}

pub fn next_round<'a>(scene: &ObservedDrain<'a>) -> DrainRound<'a> {
    let own = scene.nodes.iter().find(|node| node["metadata"]["name"] == scene.node);
    let is_dead = scene.agent_is_silent || !own.is_some_and(is_ready);
    let moving = scene.pods.iter().filter(|pod| !stays(pod) && !came_back(pod, scene.pods_at_first));
    let (ending, mut evict): (Vec<_>, Vec<_>) = moving.partition(|pod| is_ending(pod));
    let mut round = DrainRound::default();
    if let Some(last) = last_dns_pod(scene).filter(|_| !is_dead) {
        evict.retain(|pod| pod["metadata"]["uid"] != last["metadata"]["uid"]);
        // With nowhere to go it stays: it does more good here than pending.
        let has_a_place = |node: &Value| node["metadata"]["name"] != scene.node && dns::can_run_on(node, &last["spec"]);
        if scene.nodes.iter().any(has_a_place) && scene.since < DNS_TIMEOUT {
            let is_alone = scene.dns_pods.iter().filter(|pod| !is_ending(pod) && !has_finished(pod)).count() == 1;
            round.release = Some(last).filter(|last| is_alone && dns::release(last).is_some());
            round.waiting = Some("waiting for CoreDNS to start on another node".into());
        }
    }
    if let Some(pod) = ending.first().filter(|_| !is_dead) {
        round.waiting = Some(format!("waiting for the pod {} to end", full_name(pod)));
    }
    if !evict.is_empty() {
        round.waiting = Some("evicting its pods".into());
    }
    DrainRound { evict, ..round }
}

/// The ready DNS pod on this node that must go on serving, as no other node has one that will.
fn last_dns_pod<'a>(scene: &ObservedDrain<'a>) -> Option<&'a Value> {
    let serving = || scene.dns_pods.iter().filter(|pod| is_ready(pod) && !is_ending(pod));
    let is_settled = |pod: &Value| {
        let host = scene.nodes.iter().find(|node| node["metadata"]["name"] == pod["spec"]["nodeName"]);
        pod["spec"]["nodeName"] != scene.node && host.is_some_and(|host| is_ready(host) && !is_cordoned(host))
    };
    serving().find(|pod| pod["spec"]["nodeName"] == scene.node).filter(|_| !serving().any(is_settled))
}

fn stays(pod: &Value) -> bool {
    owner(pod).is_some_and(|owner| owner["kind"] == "DaemonSet")
        || pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
        || pod["metadata"]["labels"][PROBE_OF].is_string()
        || has_finished(pod)
}

/// A workload that tolerates the cordon, or names the node, would keep a drain going for ever.
fn came_back(pod: &Value, at_first: &[Value]) -> bool {
    let owner_id = |pod| owner(pod).and_then(|owner| owner["uid"].as_str());
    let owners: BTreeSet<_> = at_first.iter().filter_map(owner_id).collect();
    owner_id(pod).is_some_and(|id| owners.contains(id))
        && !at_first.iter().any(|first| first["metadata"]["uid"] == pod["metadata"]["uid"])
}

fn owner(pod: &Value) -> Option<&Value> {
    pod["metadata"]["ownerReferences"].as_array()?.iter().find(|owner| owner["controller"] == true)
}

fn has_finished(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

fn is_ending(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

/// For a pod or a Node.
pub(crate) fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub(crate) fn is_cordoned(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

pub fn full_name(pod: &Value) -> String {
    ["namespace", "name"].map(|field| pod["metadata"][field].as_str().unwrap_or_default()).join("/")
}

/// The merge patch that cordons a Node, if it needs one.
pub fn cordon(node: &Value) -> Option<Value> {
    (!is_cordoned(node))
        .then(|| json!({"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": true}}))
}

/// The merge patch that takes our own cordon back, if there is one.
pub fn uncordon(node: &Value) -> Option<Value> {
    let is_ours = node["metadata"]["annotations"][CORDONED].is_string();
    is_ours.then(|| json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": null}}))
}
