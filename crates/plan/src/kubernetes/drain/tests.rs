use super::*;

fn ready() -> Value {
    json!({"conditions": [{"type": "Ready", "status": "True"}]})
}

fn node(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {}, "status": ready()})
}

fn pod(name: &str, node: &str) -> Value {
    let owner = json!({"kind": "ReplicaSet", "uid": "set", "controller": true});
    let labels = json!({"pod-template-hash": "h"});
    let metadata = json!({"name": name, "namespace": "ns", "uid": name, "labels": labels, "ownerReferences": [owner]});
    json!({"metadata": metadata, "spec": {"nodeName": node}, "status": ready()})
}

fn with(mut object: Value, path: &[&str], value: Value) -> Value {
    *path.iter().fold(&mut object, |object, field| &mut object[*field]) = value;
    object
}

fn scene<'a>(pods: &'a [Value], nodes: &'a [Value], dns_pods: &'a [Value]) -> ObservedDrain<'a> {
    ObservedDrain {
        node: "a",
        pods,
        pods_at_first: pods,
        since: Duration::ZERO,
        agent_is_silent: false,
        nodes,
        dns_pods,
    }
}

#[test]
fn pods_that_belong_to_the_node_or_have_finished_stay() {
    let but = |path: &[&str], value| with(pod("p", "a"), path, value);
    let pods = [
        but(&["metadata", "ownerReferences"], json!([{"kind": "DaemonSet", "controller": true}])),
        but(&["metadata", "annotations", "kubernetes.io/config.mirror"], json!("x")),
        but(&["metadata", "labels", PROBE_OF], json!("x")),
        but(&["status", "phase"], json!("Succeeded")),
        pod("web", "a"),
    ];
    let nodes = [node("a")];
    assert_eq!(next_round(&scene(&pods, &nodes, &[])).evict, [&pods[4]]);
    assert_eq!(next_round(&scene(&pods[..4], &nodes, &[])), DrainRound::default());
}

#[test]
fn an_evicted_pod_is_awaited_only_on_a_live_node() {
    let pods = [with(pod("web", "a"), &["metadata", "deletionTimestamp"], json!("now"))];
    let live = [node("a")];
    let down = [with(node("a"), &["status"], json!({}))];
    assert_eq!(next_round(&scene(&pods, &live, &[])).waiting.unwrap(), "waiting for the pod ns/web to end");
    assert_eq!(next_round(&ObservedDrain { agent_is_silent: true, ..scene(&pods, &live, &[]) }), DrainRound::default());
    assert_eq!(next_round(&scene(&pods, &down, &[])), DrainRound::default());
}

#[test]
fn a_pod_that_comes_back_despite_the_cordon_is_not_chased() {
    let first = [pod("old", "a")];
    let again = [pod("new", "a")];
    let nodes = [node("a")];
    assert_eq!(
        next_round(&ObservedDrain { pods_at_first: &first, ..scene(&again, &nodes, &[]) }),
        DrainRound::default()
    );
    assert_eq!(next_round(&ObservedDrain { pods_at_first: &[], ..scene(&again, &nodes, &[]) }).evict.len(), 1);
}

#[test]
fn the_last_dns_pod_serves_until_its_replacement_does() {
    let here = [pod("dns", "a")];
    let nodes = [node("a"), node("b")];
    let round = next_round(&scene(&here, &nodes, &here));
    assert_eq!((round.evict.len(), round.release), (0, Some(&here[0])));

    let starting = [here[0].clone(), with(pod("next", "b"), &["status"], json!({}))];
    let round = next_round(&scene(&here, &nodes, &starting));
    assert_eq!((round.evict.len(), round.release, round.waiting.is_some()), (0, None, true));
    assert_eq!(
        next_round(&ObservedDrain { since: DNS_TIMEOUT, ..scene(&here, &nodes, &starting) }),
        DrainRound::default()
    );

    let started = [here[0].clone(), pod("next", "b")];
    assert_eq!(next_round(&scene(&here, &nodes, &started)).evict, [&here[0]]);
}

#[test]
fn dns_stays_where_no_other_node_can_take_it() {
    let here = [pod("dns", "a")];
    let tainted = with(node("b"), &["spec", "taints"], json!([{"key": "gpu", "effect": "NoSchedule"}]));
    let nodes = [node("a"), tainted, with(node("c"), &["spec", "unschedulable"], json!(true))];
    assert_eq!(next_round(&scene(&here, &nodes, &here)), DrainRound::default());
}

#[test]
fn the_operators_own_cordon_is_kept() {
    let by_hand = with(node("a"), &["spec", "unschedulable"], json!(true));
    assert_eq!((cordon(&by_hand), uncordon(&by_hand)), (None, None));
    assert!(uncordon(&cordon(&node("a")).unwrap()).is_some());
}
