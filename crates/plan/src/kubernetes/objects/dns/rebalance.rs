//! Spreads CoreDNS's replicas again once they have ended up together, as they do after a drain.
//!
//! Their anti-affinity counts only when a pod is placed. So one is evicted while the others serve, and the scheduler
//! places its successor. Whether another node has room shows only then, so each try is noted on the Deployment.

use std::collections::BTreeMap;

use evenkeel_api::membership::{Maintenance, Membership, Phase};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::can_run_on;
use crate::kubernetes::views::{Deployment, Node, Pod, Schedulability};

/// On the Deployment, from the first eviction until the replicas are spread.
const TRIES: &str = "evenkeel/rebalance";
/// In seconds. It is four times as long after each try.
const FIRST_PAUSE: i64 = 300;

#[derive(Serialize, Deserialize)]
struct Tries {
    count: u32,
    /// Of the last, in Unix seconds.
    at: i64,
    /// How many nodes could have taken the replica. A further one is worth a new try at once.
    nodes: usize,
}

/// The part of a Node that says whether a replica can go there.
pub struct Placement {
    schedulability: Schedulability,
    labels: BTreeMap<String, String>,
}

impl Placement {
    pub fn of(node: &Node) -> Self {
        Self { schedulability: node.schedulability(), labels: node.metadata.labels.clone() }
    }
}

/// Each `Value` is a merge patch for the Deployment, which fails if another controller has come first.
#[derive(Debug, PartialEq)]
pub enum RebalanceStep<'a> {
    /// The patch comes first.
    Evict(&'a Pod, Value),
    ForgetTries(Value),
    Wait,
}

/// A drain moves replicas too, and the two together could leave none. So could an eviction while one is not ready.
pub fn may_rebalance(deployment: &Deployment, membership: &Membership) -> bool {
    let is_draining = membership
        .members
        .values()
        .any(|member| member.phase == Phase::Draining || member.maintenance == Maintenance::Draining);
    let replicas = deployment.spec.replicas.unwrap_or(1);
    replicas > 1
        && u64::try_from(deployment.status.ready_replicas) == Ok(replicas)
        && membership.rollout().is_none()
        && !is_draining
}

/// If not, [`next_step`] needs no Nodes.
pub fn are_crowded(pods: &[Pod], membership: &Membership) -> bool {
    let share = pods.len().div_ceil(membership.members.len().max(1));
    by_node(pods).values().any(|together| together.len() > share)
}

pub fn next_step<'a>(
    deployment: &Deployment,
    pods: &'a [Pod],
    nodes: &BTreeMap<String, Placement>,
    now: i64,
) -> RebalanceStep<'a> {
    let all_serve = pods.iter().all(|pod| pod.is_ready() && !pod.is_terminating());
    if !all_serve || deployment.spec.replicas != Some(pods.len() as u64) {
        return RebalanceStep::Wait;
    }
    let patch = |tries: Value| json!({"metadata": {"resourceVersion": deployment.metadata.resource_version, "annotations": {TRIES: tries}}});
    let noted = deployment.metadata.annotation(TRIES);
    let Some((pod, targets)) = pod_to_move(pods, nodes) else {
        return if noted.is_some() { RebalanceStep::ForgetTries(patch(Value::Null)) } else { RebalanceStep::Wait };
    };
    let earlier = noted.and_then(|text| serde_json::from_str::<Tries>(text).ok());
    let count = match earlier.filter(|tries| tries.nodes >= targets) {
        Some(tries) => {
            let pause = FIRST_PAUSE.saturating_mul(4_i64.saturating_pow(tries.count.saturating_sub(1)));
            if now < tries.at.saturating_add(pause) {
                return RebalanceStep::Wait;
            }
            tries.count.saturating_add(1)
        }
        None => 1,
    };
    RebalanceStep::Evict(pod, patch(json!(Tries { count, at: now, nodes: targets }).to_string().into()))
}

/// The newest replica of the node that has most, and how many nodes would be better for it.
fn pod_to_move<'a>(pods: &'a [Pod], nodes: &BTreeMap<String, Placement>) -> Option<(&'a Pod, usize)> {
    let by_node = by_node(pods);
    let (crowded, together) = by_node.iter().max_by_key(|(_, together)| together.len())?;
    // On a node that is not Ready they may not serve at all, and a cordoned one may be being drained by hand.
    if !nodes.get(*crowded)?.schedulability.is_schedulable {
        return None;
    }
    let pod = *together.iter().max_by_key(|pod| &pod.metadata.creation_timestamp)?;
    let is_better = |(name, node): &(&String, &Placement)| {
        by_node.get(name.as_str()).map_or(0, Vec::len) + 1 < together.len()
            && can_run_on(&node.schedulability, &pod.spec)
            && pod.spec.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
    };
    let targets = nodes.iter().filter(is_better).count();
    (targets > 0).then_some((pod, targets))
}

fn by_node(pods: &[Pod]) -> BTreeMap<&str, Vec<&Pod>> {
    let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pod in pods {
        by_node.entry(pod.spec.node_name.as_str()).or_default().push(pod);
    }
    by_node
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{etcd::members::tests::World, kubernetes::views::tests::view};

    fn deployment() -> Deployment {
        view(&json!({"spec": {"replicas": 2}, "status": {"readyReplicas": 2}}))
    }

    fn pods_on(nodes: [&str; 2]) -> [Pod; 2] {
        nodes.map(|node| {
            let spec = json!({"nodeName": node, "nodeSelector": {"dns": "yes"}});
            view(&json!({"spec": spec, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}))
        })
    }

    fn nodes(count: usize) -> BTreeMap<String, Placement> {
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let node = view(&json!({"metadata": {"labels": {"dns": "yes"}}, "status": ready}));
        (1..=count).map(|number| (format!("n{number}"), Placement::of(&node))).collect()
    }

    /// Whether it evicts. The try is noted as the API server would.
    fn evicts(deployment: &mut Deployment, pods: &[Pod], nodes: &BTreeMap<String, Placement>, now: i64) -> bool {
        let RebalanceStep::Evict(_, patch) = next_step(deployment, pods, nodes, now) else { return false };
        deployment.metadata.annotations = view(&patch["metadata"]["annotations"]);
        true
    }

    #[test]
    fn a_replica_moves_only_while_all_serve_and_another_node_would_take_it() {
        let together = pods_on(["n1", "n1"]);
        assert!(evicts(&mut deployment(), &together, &nodes(2), 0));
        assert!(!evicts(&mut deployment(), &pods_on(["n1", "n2"]), &nodes(3), 0));
        let obstacles: [fn(&mut Placement); 3] = [
            |node| node.schedulability.is_schedulable = false,
            |node| node.schedulability.taints.push(view(&json!({"key": "gpu", "effect": "NoSchedule"}))),
            |node| node.labels.clear(),
        ];
        for obstacle in obstacles {
            let mut nodes = nodes(2);
            obstacle(nodes.get_mut("n2").unwrap());
            assert!(!evicts(&mut deployment(), &together, &nodes, 0));
        }
        let mut one_is_starting = together.clone();
        one_is_starting[0].status.conditions.clear();
        assert!(!evicts(&mut deployment(), &one_is_starting, &nodes(2), 0));
    }

    #[test]
    fn a_replica_that_keeps_coming_back_is_evicted_ever_more_rarely_until_there_is_a_new_node() {
        let together = pods_on(["n1", "n1"]);
        let mut deployment = deployment();
        let two = nodes(2);
        let day = (0..24 * 3600).step_by(20);
        let evicted_at: Vec<_> = day.filter(|now| evicts(&mut deployment, &together, &two, *now)).collect();
        assert_eq!(evicted_at, [0, 300, 1500, 6300, 25_500]);
        assert!(evicts(&mut deployment, &together, &nodes(3), 24 * 3600));
        let apart = pods_on(["n1", "n3"]);
        assert!(matches!(next_step(&deployment, &apart, &BTreeMap::new(), 0), RebalanceStep::ForgetTries(_)));
    }

    #[test]
    fn nothing_moves_during_a_drain_or_on_a_single_node() {
        let mut world = World::with_voters(2);
        let together = pods_on(["n1", "n1"]);
        assert!(may_rebalance(&deployment(), &world.membership) && are_crowded(&together, &world.membership));
        world.member("n1").maintenance = Maintenance::Draining;
        assert!(!may_rebalance(&deployment(), &world.membership));
        assert!(!are_crowded(&together, &World::with_voters(1).membership));
    }
}
