//! CoreDNS: its values, where it may run, and how many replicas it has.

#[cfg(test)]
mod tests;

use evenkeel_api::membership::{JOINING_TAINT, Membership, Phase};
use evenkeel_config::{Cluster, Component, Taint};
use serde_json::{Map, Value, json};

use crate::{
    kubernetes::drain::{is_cordoned, is_ready},
    network::ranges::Ranges,
};

/// On each of its pods.
pub const LABEL: (&str, &str) = ("k8s-app", "kube-dns");
/// On the Deployment: the count of replicas that we last gave it. The chart puts a word there to stop us.
const SPREAD: &str = "evenkeel/spread";
/// By this label a ReplicaSet knows its pods.
const TEMPLATE_HASH: &str = "pod-template-hash";
/// Holds that label's value on a pod that a drain has taken from its ReplicaSet.
const RELEASED: &str = "evenkeel/released-from";
const NOT_READY: &str = "node.kubernetes.io/not-ready";
/// Kubernetes' limit for a pod.
const MOST_RESOLVERS: usize = 3;

/// The chart's values. They follow the longest-serving controller, so that other nodes come and go without an upgrade.
pub fn values(membership: &Membership, cluster: &Cluster, image: &str) -> Option<Map<String, Value>> {
    let profile = &membership.controllers().into_iter().find(|member| member.phase.serves())?.profile;
    // The operator may have told every kubelet where the resolvers are listed.
    let uses_nodes_resolvers = cluster
        .components
        .get(&Component::Kubelet)
        .is_some_and(|kubelet| kubelet.config.contains_key("resolvConf") || kubelet.args.contains_key("--resolv-conf"));
    let values = json!({
        "image": image,
        "clusterIP": Ranges::of(&cluster.network).ok()?.dns_service(),
        "clusterDomain": cluster.network.cluster_domain,
        "resolvers": profile.resolvers.iter().take(MOST_RESOLVERS).collect::<Vec<_>>(),
        "usesNodesResolvers": uses_nodes_resolvers,
        // A cluster whose only node is tainted still needs DNS.
        "clusterTolerations": tolerations(&profile.taints),
    });
    values.as_object().cloned()
}

fn tolerations(taints: &[Taint]) -> Vec<Value> {
    let for_a_while =
        |key, seconds| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    let mut tolerations = vec![
        // So that it is already placed when the first node becomes ready.
        json!({"key": NOT_READY, "operator": "Exists", "effect": "NoSchedule"}),
        json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}),
        json!({"key": "CriticalAddonsOnly", "operator": "Exists"}),
        for_a_while(NOT_READY, 30),
        // The node has by then been silent for the controller manager's whole grace period.
        for_a_while("node.kubernetes.io/unreachable", 5),
    ];
    let own = taints.iter().filter(|taint| ![JOINING_TAINT, "node.kubernetes.io/unschedulable"].contains(&&*taint.key));
    tolerations.extend(own.map(|taint| json!({"key": taint.key, "operator": "Exists", "effect": taint.effect})));
    tolerations
}

/// Whether a new DNS pod with this spec could start on the Node.
pub fn can_run_on(node: &Value, pod_spec: &Value) -> bool {
    let is_tolerated = |taint: &Value| {
        let covers = |toleration: &Value| {
            ["key", "effect"].iter().all(|field| toleration[field].is_null() || toleration[field] == taint[field])
        };
        taint["effect"] == "PreferNoSchedule" || pod_spec["tolerations"].as_array().into_iter().flatten().any(covers)
    };
    is_ready(node) && !is_cordoned(node) && node["spec"]["taints"].as_array().into_iter().flatten().all(is_tolerated)
}

#[derive(Debug, PartialEq)]
pub enum Spread {
    /// A merge patch for the Deployment.
    Now(Value),
    /// A new member is about to lose its joining taint. Until then both replicas would land on one node.
    Soon,
    No,
}

/// Two as soon as there are two nodes, and one more for every sixteen beyond those.
fn replicas_for(membership: &Membership) -> u64 {
    let nodes = membership.members.values().filter(|member| member.phase == Phase::Member).count() as u64;
    nodes.clamp(1, 2) + nodes.saturating_sub(2) / 16
}

/// Whether its replicas are due to follow the cluster's size. Once the operator has set another count, they never are.
pub fn may_spread(deployment: &Value, membership: &Membership) -> bool {
    let ours = deployment["metadata"]["annotations"][SPREAD].as_str().map_or(Some(1), |count| count.parse().ok());
    ours == deployment["spec"]["replicas"].as_u64() && ours.is_some_and(|ours| ours != replicas_for(membership))
}

fn is_of_member(node: &Value, membership: &Membership) -> bool {
    let member = node["metadata"]["name"].as_str().and_then(|name| membership.named(name));
    member.is_some_and(|member| member.phase == Phase::Member)
}

fn is_joining(node: &Value) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == JOINING_TAINT)
}

/// `spread` decides the same without any other Node.
pub fn bears_on_spread(node: &Value, deployment: &Value, membership: &Membership) -> bool {
    (is_joining(node) || can_run_on(node, &deployment["spec"]["template"]["spec"])) && is_of_member(node, membership)
}

pub fn spread(deployment: &Value, membership: &Membership, nodes: &[Value]) -> Spread {
    let is_member = |node: &&Value| is_of_member(node, membership);
    let places =
        nodes.iter().filter(is_member).filter(|node| can_run_on(node, &deployment["spec"]["template"]["spec"]));
    let replicas = replicas_for(membership);
    if !may_spread(deployment, membership) {
        Spread::No
    } else if places.count() > 1 || replicas == 1 {
        let annotations = json!({SPREAD: replicas.to_string()});
        Spread::Now(json!({
            "metadata": {"resourceVersion": deployment["metadata"]["resourceVersion"], "annotations": annotations},
            "spec": {"replicas": replicas},
        }))
    } else if nodes.iter().filter(is_member).any(is_joining) {
        Spread::Soon
    } else {
        Spread::No
    }
}

/// The merge patch that takes a pod from its ReplicaSet, and leaves it in the Service.
pub fn release(pod: &Value) -> Option<Value> {
    move_label(pod, TEMPLATE_HASH, RELEASED)
}

/// The merge patch that gives a released pod back. The ReplicaSet then ends the one that it has too many.
pub fn give_back(pod: &Value) -> Option<Value> {
    move_label(pod, RELEASED, TEMPLATE_HASH)
}

fn move_label(pod: &Value, from: &str, to: &str) -> Option<Value> {
    pod["metadata"]["labels"][from].as_str().map(|value| json!({"metadata": {"labels": {from: null, to: value}}}))
}
