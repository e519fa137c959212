//! Which pods a drain evicts, and when it is done.

pub mod replicas;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    objects::{PROBE_OF, dns},
    views::{Node, Pod, SchedulabilityByNode},
};

/// Marks a Node that we cordoned. One that the operator had cordoned stays so afterwards.
const CORDONED: &str = "evenkeel/cordoned";
/// How long the last DNS pod waits for its replacement.
const DNS_TIMEOUT: Duration = Duration::from_secs(120);

pub struct ObservedDrain<'a> {
    pub node: &'a str,
    pub node_is_ready: bool,
    pub agent_is_silent: bool,
    /// The pods on the node now.
    pub pods: &'a [Pod],
    /// The pods that were on it when the drain began.
    pub initial_pods: &'a [Pod],
    /// The whole cluster's.
    pub dns_pods: &'a [Pod],
    pub elapsed: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub struct DrainRound<'a> {
    pub evict: Vec<&'a Pod>,
    /// A DNS pod to detach from its ReplicaSet, which then starts another while this one still serves.
    pub release: Option<&'a Pod>,
    /// What the drain waits for. Absent once the node is drained.
    pub waiting: Option<String>,
}

impl<'a> ObservedDrain<'a> {
    /// Other Nodes matter only to whether this node's DNS pod can go.
    pub fn depends_on_other_nodes(&self) -> bool {
        !self.node_is_dead() && self.own_dns_pod().is_some()
    }

    fn node_is_dead(&self) -> bool {
        self.agent_is_silent || !self.node_is_ready
    }

    fn serving_dns_pods(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.dns_pods.iter().filter(|pod| pod.is_ready() && !pod.is_terminating())
    }

    fn own_dns_pod(&self) -> Option<&'a Pod> {
        self.serving_dns_pods().find(|pod| pod.spec.node_name == self.node)
    }

    /// The DNS pod on this node that must go on serving, because no other node has one that will.
    fn last_dns_pod(&self, nodes: &SchedulabilityByNode) -> Option<&'a Pod> {
        let will_go_on_serving = |pod: &Pod| {
            let host = &pod.spec.node_name;
            host != self.node && nodes.get(host).is_some_and(|host| host.is_schedulable)
        };
        if self.node_is_dead() || self.serving_dns_pods().any(will_go_on_serving) {
            return None;
        }
        self.own_dns_pod()
    }
}

pub fn next_round<'a>(observed: &ObservedDrain<'a>, nodes: &SchedulabilityByNode) -> DrainRound<'a> {
    let moving = observed.pods.iter().filter(|pod| !stays(pod) && !came_back(pod, observed.initial_pods));
    let (terminating, evict): (Vec<_>, Vec<_>) = moving.partition(|pod| pod.is_terminating());
    let mut round = DrainRound { evict, ..DrainRound::default() };
    if let Some(last) = observed.last_dns_pod(nodes) {
        round.evict.retain(|pod| pod.metadata.uid != last.metadata.uid);
        // With nowhere to go it stays: it does more good here than pending.
        let can_move = nodes.iter().any(|(name, node)| name != observed.node && dns::can_run_on(node, &last.spec));
        if can_move && observed.elapsed < DNS_TIMEOUT {
            let replicas = observed.dns_pods.iter().filter(|pod| !pod.is_terminating() && !pod.has_finished());
            if replicas.count() == 1 && dns::release(last).is_some() {
                round.release = Some(last);
            }
            round.waiting = Some("waiting for CoreDNS to start on another node".into());
        }
    }
    if !round.evict.is_empty() {
        round.waiting = Some("evicting its pods".into());
    } else if let Some(pod) = terminating.first()
        && !observed.node_is_dead()
    {
        round.waiting = Some(format!("waiting for the pod {} to end", pod.metadata.full_name()));
    }
    round
}

/// [`next_round`] from cached Nodes, which are good enough for going on waiting.
///
/// Absent if the round would move a DNS pod or end the drain. That takes a consistent list: the cache may not show yet
/// that another drain has cordoned the only other node with a DNS pod, or has uncordoned one.
pub fn next_round_from_cache<'a>(observed: &ObservedDrain<'a>, nodes: &SchedulabilityByNode) -> Option<DrainRound<'a>> {
    let round = next_round(observed, nodes);
    let is_dns_pod = |pod: &&Pod| observed.dns_pods.iter().any(|dns_pod| dns_pod.metadata.uid == pod.metadata.uid);
    if round.waiting.is_none() || round.release.is_some() || round.evict.iter().any(is_dns_pod) {
        return None;
    }
    Some(round)
}

fn stays(pod: &Pod) -> bool {
    is_of_daemon_set(pod) || is_never_evicted(pod)
}

fn is_of_daemon_set(pod: &Pod) -> bool {
    pod.metadata.controller().is_some_and(|owner| owner.kind == "DaemonSet")
}

fn is_never_evicted(pod: &Pod) -> bool {
    pod.metadata.annotations.contains_key("kubernetes.io/config.mirror")
        || pod.metadata.labels.contains_key(PROBE_OF)
        || pod.has_finished()
}

/// Whether the pod replaces one that was evicted. A workload that tolerates the cordon, or names the node, would keep a
/// drain going for ever.
fn came_back(pod: &Pod, initial_pods: &[Pod]) -> bool {
    let Some(owner) = pod.metadata.controller() else { return false };
    let mut initial_owners = initial_pods.iter().filter_map(|initial| initial.metadata.controller());
    initial_owners.any(|initial| initial.uid == owner.uid)
        && !initial_pods.iter().any(|initial| initial.metadata.uid == pod.metadata.uid)
}

/// The merge patch that cordons a Node, if it needs one.
pub fn cordon(node: &Node) -> Option<Value> {
    if node.spec.unschedulable {
        return None;
    }
    Some(json!({"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": true}}))
}

/// The merge patch that lifts our own cordon, if there is one.
pub fn uncordon(node: &Node) -> Option<Value> {
    if !node.metadata.annotations.contains_key(CORDONED) {
        return None;
    }
    Some(json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": null}}))
}
