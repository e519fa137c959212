use evenkeel_config::TaintEffect;

use super::*;
use crate::{membership::tests::World, objects::wanted_dns, roster::Role};

fn deployment(world: &World) -> Value {
    wanted_dns(&world.roster, &Cluster::default(), "image").unwrap()
}

fn node(name: &str, taint: Option<&str>) -> Value {
    let taints: Vec<_> = taint.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})).collect();
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    json!({"metadata": {"name": name}, "spec": {"taints": taints}, "status": status})
}

#[test]
fn it_forwards_only_when_there_is_somewhere_to_forward_to() {
    let (mut world, cluster) = (World::with_voters(1), Cluster::default());
    let without = corefile(&Dns::of(&world.roster, &cluster, "").unwrap());
    assert!(!without.contains("forward") && !without.contains("fallthrough"));
    assert_eq!(without.matches('{').count(), without.matches('}').count());
    world.member("n1").profile.resolvers = (1..6).map(|last| [192, 0, 2, last].into()).collect();
    assert!(corefile(&Dns::of(&world.roster, &cluster, "").unwrap()).contains("forward . /etc/resolv.conf"));
    let named = &deployment(&world)["spec"]["template"]["spec"]["dnsConfig"]["nameservers"];
    assert_eq!(*named, json!(["192.0.2.1", "192.0.2.2", "192.0.2.3"]));
}

#[test]
fn other_nodes_come_and_go_without_a_rollout() {
    let mut world = World::with_voters(2);
    let before = deployment(&world);
    world.add(3, Role::Controller, Phase::Member).profile.resolvers.push([192, 0, 2, 1].into());
    world.roster.members.remove("n1");
    assert_eq!(deployment(&world), before);
}

#[test]
fn it_runs_on_a_tainted_founder_but_not_on_a_joiner() {
    let mut world = World::with_voters(1);
    let taint = |key: &str| Taint { key: key.into(), value: None, effect: TaintEffect::NoSchedule };
    world.member("n1").profile.taints = vec![taint("edge"), taint(JOINING_TAINT)];
    let runs = |key| can_run_on(&node("n", Some(key)), &deployment(&world)["spec"]["template"]["spec"]);
    assert_eq!(["edge", NOT_READY, "node-role.kubernetes.io/control-plane"].map(runs), [true; 3]);
    assert_eq!([JOINING_TAINT, "node.kubernetes.io/unschedulable", "gpu"].map(runs), [false; 3]);
}

#[test]
fn it_gets_its_second_replica_once_and_only_when_that_can_land_elsewhere() {
    let world = World::with_voters(2);
    let mut found = deployment(&world);
    found["spec"]["replicas"] = 1.into();
    let decide = |found: &Value, taint| spread(found, &world.roster, &[node("n1", None), node("n2", taint)]);
    assert_eq!([decide(&found, Some(JOINING_TAINT)), decide(&found, Some("gpu"))], [Spread::Soon, Spread::No]);
    for (operators, ours) in [(1, 2), (0, 0), (5, 5)] {
        found["spec"]["replicas"] = operators.into();
        assert!(matches!(decide(&found, None), Spread::Now(patch) if patch["spec"]["replicas"] == ours));
    }
    found["metadata"]["annotations"][SPREAD] = "true".into();
    assert_eq!(decide(&found, None), Spread::No);
}
