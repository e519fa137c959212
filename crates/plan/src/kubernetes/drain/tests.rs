use super::*;
use crate::kubernetes::views::{Schedulability, tests::view};

fn pod(name: &str, node: &str) -> Pod {
    let owner = json!({"kind": "ReplicaSet", "uid": "set", "controller": true});
    let labels = json!({"pod-template-hash": "h"});
    view(&json!({
        "metadata": {"name": name, "namespace": "ns", "uid": name, "labels": labels, "ownerReferences": [owner]},
        "spec": {"nodeName": node},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }))
}

fn schedulable(names: &[&str]) -> SchedulabilityByNode {
    names.iter().map(|name| (name.to_string(), Schedulability { is_schedulable: true, taints: Vec::new() })).collect()
}

/// A drain of the live node `a` that has just begun.
fn observed<'a>(pods: &'a [Pod], dns_pods: &'a [Pod]) -> ObservedDrain<'a> {
    ObservedDrain {
        node: "a",
        node_is_ready: true,
        agent_is_silent: false,
        pods,
        initial_pods: pods,
        dns_pods,
        elapsed: Duration::ZERO,
    }
}

/// A DNS pod that serves on `a`, and its replacement, which is starting on `b`.
fn dns_pod_and_starting_replacement() -> [Pod; 2] {
    let mut replacement = pod("next", "b");
    replacement.status.conditions.clear();
    [pod("dns", "a"), replacement]
}

#[test]
fn pods_that_belong_to_the_node_or_have_finished_stay() {
    let mut pods = ["daemon", "mirror", "probe", "done", "web"].map(|name| pod(name, "a"));
    pods[0].metadata.owner_references[0].kind = "DaemonSet".into();
    pods[1].metadata.annotations.insert("kubernetes.io/config.mirror".into(), "x".into());
    pods[2].metadata.labels.insert(PROBE_OF.into(), "x".into());
    pods[3].status.phase = "Succeeded".into();
    let nodes = schedulable(&["a"]);
    assert_eq!(next_round(&observed(&pods, &[]), &nodes).evict, [&pods[4]]);
    assert_eq!(next_round(&observed(&pods[..4], &[]), &nodes), DrainRound::default());
}

#[test]
fn an_evicted_pod_is_awaited_only_on_a_live_node() {
    let mut pods = [pod("web", "a")];
    pods[0].metadata.deletion_timestamp = Some("now".into());
    let nodes = schedulable(&["a"]);
    assert_eq!(next_round(&observed(&pods, &[]), &nodes).waiting.unwrap(), "waiting for the pod ns/web to end");
    let silent = ObservedDrain { agent_is_silent: true, ..observed(&pods, &[]) };
    assert_eq!(next_round(&silent, &nodes), DrainRound::default());
    let not_ready = ObservedDrain { node_is_ready: false, ..observed(&pods, &[]) };
    assert_eq!(next_round(&not_ready, &nodes), DrainRound::default());
}

#[test]
fn a_pod_that_comes_back_despite_the_cordon_is_not_evicted_again() {
    let initial = [pod("old", "a")];
    let again = [pod("new", "a")];
    let nodes = schedulable(&["a"]);
    let mut drain = observed(&again, &[]);
    drain.initial_pods = &initial;
    assert_eq!(next_round(&drain, &nodes), DrainRound::default());
    drain.initial_pods = &[];
    assert_eq!(next_round(&drain, &nodes).evict.len(), 1);
}

#[test]
fn the_last_dns_pod_serves_until_its_replacement_does() {
    let here = [pod("dns", "a")];
    let nodes = schedulable(&["a", "b"]);
    let round = next_round(&observed(&here, &here), &nodes);
    assert_eq!((round.evict.len(), round.release), (0, Some(&here[0])));

    let starting = dns_pod_and_starting_replacement();
    let round = next_round(&observed(&here, &starting), &nodes);
    assert_eq!((round.evict.len(), round.release, round.waiting.is_some()), (0, None, true));
    let overdue = ObservedDrain { elapsed: DNS_TIMEOUT, ..observed(&here, &starting) };
    assert_eq!(next_round(&overdue, &nodes), DrainRound::default());

    let started = [here[0].clone(), pod("next", "b")];
    assert_eq!(next_round(&observed(&here, &started), &nodes).evict, [&here[0]]);
}

#[test]
fn dns_stays_where_no_other_node_can_take_it() {
    let here = [pod("dns", "a")];
    let ready_with = |spec| {
        let node: Node = view(&json!({"spec": spec, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
        node.schedulability()
    };
    let mut nodes = schedulable(&["a"]);
    nodes.insert("b".into(), ready_with(json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]})));
    nodes.insert("c".into(), ready_with(json!({"unschedulable": true})));
    assert_eq!(next_round(&observed(&here, &here), &nodes), DrainRound::default());
}

#[test]
fn other_nodes_matter_only_while_a_live_node_serves_dns() {
    let here = [pod("dns", "a")];
    assert!(observed(&here, &here).depends_on_other_nodes());
    assert!(!observed(&here, &[pod("next", "b")]).depends_on_other_nodes());
    assert!(!ObservedDrain { node_is_ready: false, ..observed(&here, &here) }.depends_on_other_nodes());
}

#[test]
fn cached_nodes_never_move_a_dns_pod_or_end_the_drain() {
    let here = [pod("dns", "a")];
    let nodes = schedulable(&["a", "b"]);
    let starting = dns_pod_and_starting_replacement();
    assert!(next_round_from_cache(&observed(&here, &starting), &nodes).is_some());

    let started = [here[0].clone(), pod("next", "b")];
    assert_eq!(next_round_from_cache(&observed(&here, &started), &nodes), None, "it would evict");
    assert_eq!(next_round_from_cache(&observed(&here, &here), &nodes), None, "it would release");
    assert_eq!(next_round_from_cache(&observed(&here, &here), &schedulable(&["a"])), None, "it would end");
}

#[test]
fn the_operators_own_cordon_is_kept() {
    let by_hand = view(&json!({"spec": {"unschedulable": true}}));
    assert_eq!((cordon(&by_hand), uncordon(&by_hand)), (None, None));
    assert!(uncordon(&view(&cordon(&Node::default()).unwrap())).is_some());
}
