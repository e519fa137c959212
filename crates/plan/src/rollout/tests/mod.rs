mod changes;
mod histories;
mod model;
mod ranges;
mod steps;

use evenkeel_api::{
    assets::Binary,
    node_state::generations::Proposal,
    rollout::{
        Backup, Keys, Part, State,
        messages::{RolloutCommand, RolloutRequest},
    },
};
use evenkeel_config::{Component, Config, Node, Version};

use self::model::{Cluster, Fault, asset, binaries, flag, upgrade};
use super::{
    advance::{self, Duty, ObservedNodes},
    agent_upgrade,
    begin::{is_under_way, steer},
    generation, node_rollback, skew, view,
};

#[test]
fn controllers_go_one_by_one_with_the_leader_last_then_one_worker_then_batches() {
    let mut cluster = Cluster::with_workers(5);
    cluster.apply(flag(Component::Kubelet, 2));
    cluster.settle();
    assert_eq!(cluster.waves_of(2), [&[3][..], &[2], &[1], &[4], &[5, 6], &[7, 8]]);
    assert_eq!(
        (cluster.rollout().state, cluster.membership.generation, cluster.running()),
        (State::Done, 2, vec![2; 8])
    );
}

#[test]
fn a_failure_rolls_back_all_that_changed_and_touches_no_other() {
    let mut cluster = Cluster::with_workers(2);
    cluster.host(4).fault = Some((2, Fault::Fails));
    cluster.apply(flag(Component::Kubelet, 2));
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::RolledBack, vec![1; 5]));
    assert_eq!(cluster.rollout().failure.as_ref().unwrap().message, "n4: it broke");
    assert_eq!(cluster.waves_of(2), [[3], [2], [1], [4]]);
    assert_eq!(cluster.waves_of(1), [[3], [2], [1]]);
}

#[test]
fn a_failure_past_a_point_of_no_return_halts_until_it_is_resumed() {
    let mut cluster = Cluster::with_workers(1);
    cluster.host(2).fault = Some((2, Fault::Fails));
    cluster.apply(upgrade("3.5.32", "1.34.0"));
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::Halted, vec![1, 1, 2, 1]));
    assert!(steer(&mut cluster.membership, RolloutCommand::Abort).is_err());
    cluster.host(2).fault = None;
    steer(&mut cluster.membership, RolloutCommand::Resume).unwrap();
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::Done, vec![4; 4]));
}

#[test]
fn etcd_can_go_back_until_its_last_member_has_answered() {
    for (fault, state, running) in [(Fault::Fails, State::RolledBack, 1), (Fault::FailsPastNoReturn, State::Halted, 2)]
    {
        let mut cluster = Cluster::with_workers(0);
        cluster.host(1).fault = Some((2, fault));
        cluster.apply(upgrade("3.6.0", "1.33.0"));
        cluster.settle();
        assert_eq!((cluster.rollout().state, cluster.running()), (state, vec![running; 3]));
    }
}

#[test]
fn nothing_rolls_back_while_a_one_way_turn_has_no_outcome() {
    for (fault, state) in [(None, State::Halted), (Some((2, Fault::Fails)), State::RolledBack)] {
        let mut cluster = Cluster::with_workers(1);
        cluster.apply(upgrade("3.5.32", "1.34.0"));
        cluster.run_until(|cluster| cluster.hosts[&3].node.generations.is_unconfirmed());
        cluster.switch_off(3);
        cluster.host(4).fault = Some((2, Fault::Unfit));
        cluster.settle();
        assert_eq!(cluster.rollout().state, State::Running);
        assert!(steer(&mut cluster.membership, RolloutCommand::Abort).is_err());
        cluster.host(3).fault = fault;
        cluster.switch_on(3);
        cluster.settle();
        assert_eq!(cluster.rollout().state, state);
    }
}

#[test]
fn an_offline_node_is_skipped_and_catches_up_but_never_takes_a_rolled_back_generation() {
    let mut cluster = Cluster::with_workers(2);
    cluster.switch_off(5);
    cluster.apply(flag(Component::Kubelet, 2));
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::Done, vec![2, 2, 2, 2, 1]));
    cluster.host(4).fault = Some((3, Fault::Fails));
    cluster.apply(flag(Component::Kubelet, 3));
    cluster.settle();
    cluster.waves.clear();
    cluster.switch_on(5);
    cluster.settle();
    assert_eq!((cluster.running(), cluster.waves), (vec![2; 5], vec![(2, vec![5])]));
}

#[test]
fn a_node_that_reboots_in_its_turn_does_not_go_on_with_what_was_aborted_meanwhile() {
    let mut cluster = Cluster::with_workers(1);
    cluster.host(4).fault = Some((2, Fault::Hangs));
    cluster.apply(flag(Component::Kubelet, 2));
    cluster.run_until(|cluster| cluster.hosts[&4].node.generations.is_unconfirmed());
    cluster.switch_off(4);
    steer(&mut cluster.membership, RolloutCommand::Abort).unwrap();
    cluster.settle();
    cluster.switch_on(4);
    cluster.step(4);
    assert_eq!((cluster.rollout().state, cluster.running()), (State::RolledBack, vec![1; 4]));
}

#[test]
fn etcd_is_not_restarted_when_that_would_cost_the_quorum() {
    let mut cluster = Cluster::with_workers(0);
    cluster.host(2).has_etcd = false;
    cluster.apply(upgrade("3.5.33", "1.33.0"));
    cluster.settle();
    // The one that is down already costs nothing.
    assert_eq!(cluster.running(), [1, 2, 1]);
    let waiting = cluster.rollout().waiting.as_deref();
    assert_eq!(waiting, Some("etcd on n3 cannot restart while that on n2 is no healthy voter"));
    cluster.host(2).has_etcd = true;
    cluster.settle();
    assert_eq!(cluster.rollout().state, State::Done);
}

#[test]
fn two_requests_cannot_interleave() {
    let mut cluster = Cluster::with_workers(0);
    let [first, alike, other] = [("first", 2), ("alike", 2), ("other", 3)]
        .map(|(id, level)| RolloutRequest { id: id.into(), ..cluster.order(flag(Component::Kubelet, level)) });
    cluster.begin(&first).unwrap();
    let follows = [&first, &alike, &other].map(|order| is_under_way(&cluster.membership, order, &cluster.specs[&2]));
    assert_eq!(follows, [true, true, false]);
    for why in ["the rollout of generation 2 is under way", "the cluster has moved to generation 2 meanwhile"] {
        let before = cluster.membership.clone();
        assert_eq!(cluster.begin(&other).unwrap_err().diagnosis.message, why);
        assert_eq!(cluster.membership, before);
        cluster.settle();
    }
}

#[test]
fn the_phases_of_an_upgrade_are_in_the_supported_order_after_a_backup() {
    use Binary::{Etcd, Evenkeel, KubeApiserver, KubeScheduler, Kubelet};
    let mut cluster = Cluster::with_workers(1);
    cluster.apply(|target| target.assets = binaries("3.6.0", "1.34.0").with_agent(Some(&asset("0.2.0"))));
    cluster.run_until(|cluster| !cluster.waves.is_empty());
    assert!(matches!(cluster.rollout().backup, Backup::Made(_)));
    cluster.settle();
    let described = cluster.rollout().phases.iter().map(|phase| {
        let [was, is] = [phase.generation - 1, phase.generation].map(|it| cluster.specs[&it].assets.clone().unwrap());
        let mut moved = vec![Evenkeel, Etcd, KubeApiserver, KubeScheduler, Kubelet];
        moved.retain(|binary| was.version_of(*binary) != is.version_of(*binary));
        (phase.part, moved, phase.one_way)
    });
    let expected = [
        (Part::Evenkeel, vec![Evenkeel], None),
        (Part::Etcd, vec![Etcd], Some(Etcd)),
        (Part::ApiServers, vec![KubeApiserver], Some(KubeApiserver)),
        (Part::ControlPlane, vec![KubeScheduler], None),
        (Part::Nodes, vec![Kubelet], None),
    ];
    assert_eq!(described.collect::<Vec<_>>(), expected);
    assert_eq!(cluster.running(), [6; 4]);
}

#[test]
fn each_phase_of_a_key_rotation_can_read_what_its_neighbours_write() {
    let mut cluster = Cluster::with_workers(1);
    cluster.begin(&RolloutRequest { target: None, ..cluster.order(|_| ()) }).unwrap();
    cluster.run_until(|cluster| cluster.rollout().is_rewritten);
    assert_eq!(cluster.running(), [3; 4], "Secrets are rewritten when all use the new key, and still have the old");
    cluster.settle();
    let rings: Vec<_> = cluster.specs.values().map(|spec| spec.keys.as_ref().unwrap()).collect();
    let reads = |reader: &Keys, writer: &Keys| reader.all().any(|key| *key == writer.active);
    assert!(rings.windows(2).all(|pair| reads(pair[0], pair[1]) && reads(pair[1], pair[0])));
    assert!(!reads(rings[3], rings[0]));
    let held: Vec<_> = cluster.hosts.values().map(|host| host.node.generations.desired.keys.as_ref()).collect();
    assert_eq!(held, [Some(rings[3]), Some(rings[3]), Some(rings[3]), None]);
}

#[test]
fn versions_outside_the_skew_rules_are_refused() {
    let old = binaries("3.5.32", "1.33.2");
    let with = |binary, version| {
        let mut set = old.clone();
        set.binaries.insert(binary, asset(version));
        set
    };
    for (old, new, words) in [
        (&old, binaries("3.6.0", "1.34.0"), None),
        (&old, binaries("3.5.31", "1.33.1"), None),
        (&old, with(Binary::Kubelet, "1.30.0"), None),
        (&old, binaries("3.5.32", "1.35.0"), Some("Kubernetes cannot skip")),
        (&old, binaries("3.5.32", "1.32.0"), Some("Kubernetes cannot go back")),
        (&old, binaries("3.7.0", "1.33.2"), Some("etcd cannot skip")),
        (&old, binaries("3.4.0", "1.33.2"), Some("etcd cannot go back")),
        (&binaries("3.5.31", "1.33.2"), binaries("3.6.0", "1.33.2"), Some("etcd 3.5.31 is too old")),
        (&binaries("3.6.10", "1.33.2"), binaries("3.7.0", "1.33.2"), Some("etcd 3.6.10 is too old")),
        (&binaries("3.6.11", "1.33.2"), binaries("3.7.0", "1.33.2"), None),
        (&binaries("3.7.0", "1.33.2"), binaries("3.8.0", "1.33.2"), None),
        (&old, with(Binary::Kubectl, "1.34.0"), None),
        (&old, with(Binary::Kubectl, "1.31.0"), Some("kubectl 1.31.0 cannot work")),
        (&old, with(Binary::Kubelet, "1.34.0"), Some("kubelet 1.34.0 cannot run")),
        (&old, with(Binary::KubeProxy, "1.29.0"), Some("kube-proxy 1.29.0 cannot run")),
        (&with(Binary::KubeScheduler, "1.32.0"), binaries("3.5.32", "1.34.0"), Some("kube-scheduler 1.32.0 cannot")),
    ] {
        let found = skew::refusals(old, &new, std::iter::empty());
        assert_eq!(found.len(), words.iter().len(), "{words:?}: {found:?}");
        assert!(found.iter().zip(words).all(|(it, words)| it.message.starts_with(words)), "{words:?}: {found:?}");
    }
}

#[test]
fn the_kubelet_of_a_node_that_has_yet_to_catch_up_counts_for_the_skew() {
    let mut cluster = Cluster::with_workers(1);
    cluster.membership.members.values_mut().last().unwrap().rollout_progress.report.kubelet = "1.30.0".parse().ok();
    let refusal = cluster.begin(&cluster.order(upgrade("3.5.32", "1.34.0"))).unwrap_err();
    assert!(refusal.diagnosis.message.starts_with("n4 still runs the kubelet 1.30.0"), "{refusal:?}");
}

#[test]
fn a_kubelet_that_reports_the_highest_version_is_not_behind() {
    let old = binaries("3.5.32", "1.33.0");
    let new = binaries("3.5.32", "1.34.0");
    assert!(skew::refusals(&old, &new, std::iter::once(("n4", Version::new(1, u32::MAX, 0)))).is_empty());
}

#[test]
fn a_node_document_that_is_corrected_after_a_failed_catch_up_is_kept() {
    let mut cluster = Cluster::with_workers(1);
    cluster.switch_off(4);
    cluster.apply(flag(Component::Kubelet, 2));
    cluster.settle();
    cluster.host(4).fault = Some((2, Fault::Fails));
    cluster.switch_on(4);
    cluster.settle();
    assert_eq!((cluster.running(), view::warnings(&cluster.membership).len()), (vec![2, 2, 2, 1], 1));

    let node = &mut cluster.host(4).node;
    assert_eq!(node.generations.following.before, None);
    let document = Node { labels: [("repaired".into(), "yes".into())].into(), ..Node::default() };
    let config = Config { nodes: vec![document.clone()], ..Config::default() };
    let next = generation::next_generation(
        node,
        Proposal { config, document: Some(0), origins: Default::default(), source: None },
    );
    generation::accept(node, next, &node.identity.clone(), &node.pod_subnets(), Default::default());
    cluster.host(4).fault = None;
    cluster.settle();
    steer(&mut cluster.membership, RolloutCommand::Resume).unwrap();
    cluster.settle();
    assert_eq!(cluster.running(), [2; 4]);
    assert_eq!(cluster.hosts[&4].node.generations.desired.node().map(|it| &it.labels), Some(&document.labels));
}

#[test]
fn an_agent_that_keeps_exiting_after_it_was_confirmed_is_rolled_back_everywhere() {
    let mut cluster = Cluster::with_workers(1);
    let installed = asset("0.1.0");
    let new = asset("0.2.0");
    cluster.apply(|target| target.assets = target.assets.clone().with_agent(Some(&new)));
    cluster.run_until(|cluster| cluster.hosts[&2].node.generations.is_unconfirmed());

    let node = &mut cluster.host(3).node;
    assert_eq!((node.generations.desired.number, node.generations.is_unconfirmed()), (2, false));
    assert_eq!(agent_upgrade::next(node, false, || Some(new.sha256)), agent_upgrade::AgentStep::Stay);
    node.generations.following.agent_starts = 1;
    assert_eq!(agent_upgrade::next(node, true, || Some(installed.sha256)), agent_upgrade::AgentStep::Try(new));
    node.generations.following.agent_starts = 2;
    let agent_upgrade::AgentStep::GiveUp(why) = agent_upgrade::next(node, true, || Some(installed.sha256)) else {
        panic!("it is tried again")
    };
    node_rollback::roll_back_agent(node, why);
    assert_eq!(node.generations.agent(), None);
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::RolledBack, vec![1; 4]));
    assert!(cluster.rollout().failure.as_ref().unwrap().message.starts_with("n3: evenkeel 0.2.0 ended 2 times"));
}

#[test]
fn the_error_of_a_duty_is_shown_for_as_long_as_that_duty_is_retried() {
    let mut cluster = Cluster::with_workers(0);
    cluster.apply(upgrade("3.6.0", "1.34.0"));
    let id = cluster.rollout().id.clone();
    let round = |cluster: &mut Cluster, running| {
        assert_eq!(advance::advance(&mut cluster.membership, &ObservedNodes::new(), "", running), Some(Duty::LayOut));
        cluster.rollout().waiting.clone().unwrap()
    };
    assert_eq!(round(&mut cluster, None), "storing the phases");
    advance::report_duty(&mut cluster.membership, &id, Duty::LayOut, Err("etcd is full".into()));
    assert_eq!(round(&mut cluster, Some(Duty::LayOut)), "storing the phases: etcd is full");
    assert_eq!(round(&mut cluster, Some(Duty::BackUp)), "storing the phases");
}
