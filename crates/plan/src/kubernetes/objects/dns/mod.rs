//! CoreDNS: its values, where it may run, and how many replicas it has.

pub mod rebalance;
#[cfg(test)]
mod tests;

use evenkeel_api::membership::{JOINING_TAINT, Member, Membership, Phase};
use evenkeel_config::{Cluster, Component, Taint};
use serde_json::{Map, Value, json};

use crate::{
    kubernetes::views::{self, Deployment, Pod, PodSpec, Schedulability, SchedulabilityByNode, Toleration},
    network::{dns_relay, ranges::Ranges},
};

/// On each of its pods.
pub const LABEL: (&str, &str) = ("k8s-app", "kube-dns");
/// On the Deployment: the count of replicas that we last gave it. If the chart puts anything but a number
/// there, we leave the replicas alone.
const SPREAD: &str = "evenkeel/spread";
/// A ReplicaSet selects its pods by this label.
const TEMPLATE_HASH: &str = "pod-template-hash";
/// Holds that label's value on a pod that a drain has detached from its ReplicaSet.
const RELEASED: &str = "evenkeel/released-from";
const NOT_READY: &str = "node.kubernetes.io/not-ready";
/// Kubernetes' limit for a pod.
const MAX_RESOLVERS: usize = 3;

/// The chart's values. They follow the longest-serving controller, so that other nodes come and go without an upgrade.
pub fn values(membership: &Membership, cluster: &Cluster, image: &str) -> Option<Map<String, Value>> {
    let serving: Vec<_> = membership.controllers().into_iter().filter(|member| member.phase.serves()).collect();
    let profile = &serving.first()?.profile;
    // The operator may have told every kubelet where the resolvers are listed.
    let uses_nodes_resolvers = cluster
        .components
        .get(&Component::Kubelet)
        .is_some_and(|kubelet| kubelet.config.contains_key("resolvConf") || kubelet.args.contains_key("--resolv-conf"));
    let address = Ranges::of(&cluster.network).ok()?.dns_service();
    // A host may list cluster DNS itself, and forwarding there would loop.
    let resolvers = profile.resolvers.iter().filter(|resolver| **resolver != address);
    let mut values = json!({
        "image": image,
        "clusterIP": address,
        "clusterDomain": cluster.network.cluster_domain,
        "resolvers": resolvers.take(MAX_RESOLVERS).collect::<Vec<_>>(),
        "usesNodesResolvers": uses_nodes_resolvers,
        // A cluster whose only node is tainted still needs DNS.
        "clusterTolerations": tolerations(&profile.taints),
    });
    // Only the relays follow the other controllers, so that outside names resolve while the first is down.
    let relay = |member: &&Member| dns_relay::address(cluster, &member.profile.resolvers, address, member.pod_subnet);
    if !uses_nodes_resolvers && serving.first().and_then(relay).is_some() {
        values["relays"] = json!(Vec::from_iter(serving.iter().filter_map(relay).take(MAX_RESOLVERS)));
    }
    values.as_object().cloned()
}

fn tolerations(taints: &[Taint]) -> Vec<Value> {
    let for_seconds =
        |key, seconds| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    let mut tolerations = vec![
        // So that it is already placed when the first node becomes ready.
        json!({"key": NOT_READY, "operator": "Exists", "effect": "NoSchedule"}),
        json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}),
        json!({"key": "CriticalAddonsOnly", "operator": "Exists"}),
        for_seconds(NOT_READY, 30),
        // The node has by then been silent for the controller manager's whole grace period.
        for_seconds("node.kubernetes.io/unreachable", 5),
    ];
    let configured =
        taints.iter().filter(|taint| ![JOINING_TAINT, "node.kubernetes.io/unschedulable"].contains(&&*taint.key));
    tolerations.extend(configured.map(|taint| json!({"key": taint.key, "operator": "Exists", "effect": taint.effect})));
    tolerations
}

/// Whether a new DNS pod with this spec could start on the Node.
pub fn can_run_on(node: &Schedulability, pod: &PodSpec) -> bool {
    let is_tolerated = |taint: &views::Taint| {
        let matches = |toleration: &Toleration| {
            toleration.key.as_ref().is_none_or(|key| *key == taint.key)
                && toleration.effect.as_ref().is_none_or(|effect| *effect == taint.effect)
        };
        taint.effect == "PreferNoSchedule" || pod.tolerations.iter().any(matches)
    };
    node.is_schedulable && node.taints.iter().all(is_tolerated)
}

/// Whether to scale CoreDNS to the cluster's size.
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
pub fn may_spread(deployment: &Deployment, membership: &Membership) -> bool {
    let last_set = match deployment.metadata.annotations.get(SPREAD) {
        Some(count) => count.parse().ok(),
        None => Some(1),
    };
    last_set == deployment.spec.replicas && last_set.is_some_and(|count| count != replicas_for(membership))
}

fn is_member(name: &str, membership: &Membership) -> bool {
    membership.named(name).is_some_and(|member| member.phase == Phase::Member)
}

fn has_joining_taint(node: &Schedulability) -> bool {
    node.taints.iter().any(|taint| taint.key == JOINING_TAINT)
}

/// If not, [`spread`] decides the same without this Node.
pub fn affects_spread(name: &str, node: &Schedulability, deployment: &Deployment, membership: &Membership) -> bool {
    (has_joining_taint(node) || can_run_on(node, &deployment.spec.template.spec)) && is_member(name, membership)
}

pub fn spread(deployment: &Deployment, membership: &Membership, nodes: &SchedulabilityByNode) -> Spread {
    let members = || nodes.iter().filter(|(name, _)| is_member(name, membership)).map(|(_, node)| node);
    let eligible = members().filter(|node| can_run_on(node, &deployment.spec.template.spec));
    let replicas = replicas_for(membership);
    if !may_spread(deployment, membership) {
        Spread::No
    } else if eligible.count() > 1 || replicas == 1 {
        let annotations = json!({SPREAD: replicas.to_string()});
        Spread::Now(json!({
            "metadata": {"resourceVersion": deployment.metadata.resource_version, "annotations": annotations},
            "spec": {"replicas": replicas},
        }))
    } else if members().any(has_joining_taint) {
        Spread::Soon
    } else {
        Spread::No
    }
}

/// The merge patch that detaches a pod from its ReplicaSet, and leaves it in the Service.
pub fn release(pod: &Pod) -> Option<Value> {
    move_label(pod, TEMPLATE_HASH, RELEASED)
}

/// The merge patch that returns a released pod to its ReplicaSet, which then deletes its surplus pod.
pub fn reattach(pod: &Pod) -> Option<Value> {
    move_label(pod, RELEASED, TEMPLATE_HASH)
}

fn move_label(pod: &Pod, from: &str, to: &str) -> Option<Value> {
    let value = pod.metadata.labels.get(from)?;
    Some(json!({"metadata": {"labels": {from: null, to: value}}}))
}
