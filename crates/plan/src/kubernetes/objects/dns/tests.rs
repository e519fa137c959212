use evenkeel_api::membership::Role;
use evenkeel_config::TaintEffect;

use super::*;
use crate::{etcd::members::tests::World, kubernetes::views::tests::view};

fn deployment(world: &World) -> Value {
    let values = values(&world.membership, &Cluster::default(), "image").unwrap();
    json!({"values": values, "spec": {"template": {"spec": {"tolerations": values["clusterTolerations"]}}}})
}

fn node(taint: Option<&str>) -> Schedulability {
    let taints = taint.iter().map(|key| view(&json!({"key": key, "effect": "NoSchedule"}))).collect();
    Schedulability { is_schedulable: true, taints }
}

#[test]
fn other_nodes_come_and_go_without_a_rollout() {
    let mut world = World::with_voters(2);
    for name in ["n1", "n2"] {
        world.member(name).profile.resolvers.push([192, 0, 2, 53].into());
    }
    let before = deployment(&world);
    world.add(3, Role::Controller, Phase::Member).profile.resolvers.push([192, 0, 2, 1].into());
    world.membership.members.remove("n1");
    assert_eq!(deployment(&world), before);
}

#[test]
fn it_asks_the_controllers_relays_only_if_the_first_has_no_resolver_for_pods() {
    let mut world = World::with_voters(3);
    let relays = |world: &World| deployment(world)["values"]["relays"].as_array().map(Vec::len);
    world.member("n2").profile.resolvers.push([192, 0, 2, 53].into());
    assert_eq!(relays(&world), Some(2));
    world.member("n1").profile.resolvers.push([192, 0, 2, 53].into());
    assert_eq!(relays(&world), None);
}

#[test]
fn it_runs_on_a_tainted_first_controller_but_not_on_a_joiner() {
    let mut world = World::with_voters(1);
    let taint = |key: &str| Taint { key: key.into(), value: None, effect: TaintEffect::NoSchedule };
    world.member("n1").profile.taints = vec![taint("edge"), taint(JOINING_TAINT)];
    let runs = |key| can_run_on(&node(Some(key)), &view::<Deployment>(&deployment(&world)).spec.template.spec);
    assert_eq!(["edge", NOT_READY, "node-role.kubernetes.io/control-plane"].map(runs), [true; 3]);
    assert_eq!([JOINING_TAINT, "node.kubernetes.io/unschedulable", "gpu"].map(runs), [false; 3]);
}

#[test]
fn its_replicas_follow_the_cluster_when_they_can_land_apart_unless_the_operator_has_chosen() {
    let world = World::with_voters(2);
    let mut found = deployment(&world);
    found["spec"]["replicas"] = 1.into();
    let decide = |found: &Value, taint| {
        let nodes = [("n1".into(), node(None)), ("n2".into(), node(taint))].into();
        spread(&view(found), &world.membership, &nodes)
    };
    assert_eq!([decide(&found, Some(JOINING_TAINT)), decide(&found, Some("gpu"))], [Spread::Soon, Spread::No]);
    let Spread::Now(spread) = decide(&found, None) else { panic!("it stays at one") };
    assert_eq!(spread["spec"]["replicas"], 2);
    assert_eq!(decide(&spread, None), Spread::No);
    assert!(may_spread(&view(&spread), &World::with_voters(1).membership));
    for (annotations, replicas) in [(json!({}), 5), (json!({SPREAD: "2"}), 1), (json!({SPREAD: "fixed"}), 1)] {
        found["metadata"]["annotations"] = annotations;
        found["spec"]["replicas"] = replicas.into();
        assert_eq!(decide(&found, None), Spread::No);
    }
}

#[test]
fn only_a_member_that_could_run_it_now_or_soon_affects_its_replicas() {
    let world = World::with_voters(2);
    let nodes = [("n2", None), ("n2", Some(JOINING_TAINT)), ("n2", Some("gpu")), ("other", None)];
    assert_eq!(
        nodes.map(|(name, taint)| affects_spread(name, &node(taint), &view(&deployment(&world)), &world.membership)),
        [true, true, false, false]
    );
}
