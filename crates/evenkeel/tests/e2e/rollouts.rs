//! A changed config goes through a running cluster, or comes back from it.
//!
//! Each scenario leaves the cluster with the config that it found.

use evenkeel_api::rollout::{
    State,
    view::{GenerationInfo, GenerationState, NodeProgress, View},
};
use evenkeel_config::Component::{self, *};
use evenkeel_lab::{Init, Spec};
use evenkeel_testkit::etcd_faults::{self, Alarm};

use crate::{
    cluster::Cluster,
    fixtures::{assert_kept, start_writers},
    harness::{Node, await_output, expect, finish},
    key_rotation,
    rolling::{finish_rollout, only},
    scenario::scenarios,
};

#[test]
#[ignore = "a long variation: every kind of rollout on three controllers and a worker"]
fn configs_roll_through_three_controllers_and_a_worker() {
    scenarios!(
        Cluster::create(Spec { hosts: 4, init: Init::Systemd, ..Spec::default() }, "").grown_to(3, 1),
        a_scheduler_flag_restarts_only_schedulers,
        what_a_live_cluster_cannot_take_is_refused,
        |cluster| a_bad_flag_touches_one_node(cluster, KubeApiserver),
        |cluster| a_bad_flag_touches_one_node(cluster, Etcd),
        |cluster| a_bad_flag_touches_one_node(cluster, Kubelet),
        a_paused_rollout_admits_no_other_and_is_aborted,
        a_node_that_was_off_never_takes_what_was_rolled_back,
        a_rollout_outlasts_its_terminal_and_its_leader,
        key_rotation::every_secret_stays_readable_through_interruptions,
    );
}

/// The cluster's present config, with one flag more.
#[track_caller]
fn with_flag(admin: &Node, component: Component, flag: &str, value: &str) -> String {
    let shown = admin.sh("evenkeel config show");
    let mut config: serde_json::Value = serde_saphyr::from_multiple(&shown).unwrap().remove(0);
    config["components"][component.name()]["args"][flag] = value.into();
    serde_saphyr::to_string(&config).unwrap()
}

fn count(view: &View, state: NodeProgress) -> usize {
    view.nodes.iter().filter(|node| node.state == state).count()
}

pub fn a_scheduler_flag_restarts_only_schedulers(cluster: &Cluster) {
    let admin = cluster.node(1);
    let controllers = cluster.controllers();
    let before = cluster.processes();
    let first = admin.rollout().generation;
    let config = with_flag(admin, KubeScheduler, "--v", "2");
    let diff = expect(admin.try_with("diff", &config), 0, &["restart kube-scheduler", "+ --v=2"]);
    assert_eq!(diff.stdout.matches("restart ").count(), 1, "{diff}");
    let preview: serde_json::Value = serde_json::from_str(&admin.try_with("diff -o json", &config).stdout).unwrap();
    assert_eq!(preview["from"], first);
    assert_eq!((before.restarts(), admin.rollout().generation), ([].into(), first));

    let writers = start_writers(&controllers);
    admin.roll_out(&config);
    assert_kept(&writers.stop(), &controllers);
    assert_eq!(before.restarts(), only(KubeScheduler, &controllers));
    for node in controllers.iter() {
        assert_eq!(node.flag(KubeScheduler, "--v").as_deref(), Some("2"));
    }

    // JSON has its keys in another order, and on other lines.
    let changed = cluster.processes();
    let second = admin.rollout().generation;
    let reordered = format!("# The same.\n{:#}", serde_saphyr::from_str::<serde_json::Value>(&config).unwrap());
    let other = controllers.last().unwrap();
    expect(other.try_with("apply", &reordered), 0, &["Nothing differs"]);
    expect(other.try_with("up", &reordered), 0, &[]);
    assert_eq!((changed.restarts(), admin.rollout().generation), ([].into(), second));

    expect(finish_rollout(other.start("evenkeel rollout undo --yes")), 0, &["- --v=2"]);
    assert_eq!(changed.restarts(), only(KubeScheduler, &controllers));
    assert_eq!(admin.flag(KubeScheduler, "--v"), None);
    let history: Vec<GenerationInfo> = admin.await_json("evenkeel rollout history -o json");
    let latest: Vec<_> =
        history.iter().filter(|generation| generation.number >= first).map(|generation| generation.state).collect();
    assert_eq!(latest, [GenerationState::Earlier, GenerationState::Earlier, GenerationState::Current]);
}

pub fn what_a_live_cluster_cannot_take_is_refused(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = cluster.processes();
    for (config, words) in [
        ("network: {serviceCIDRs: [10.43.0.0/16]}", ["serviceCIDRs", "Services keep their addresses"]),
        ("network: {vxlan: {vni: 9}}", ["vxlan.vni", "one node"]),
        ("kubernetes: {version: 1.36.0}", ["kubernetes.version", "cannot skip"]),
        ("etcd: {auxiliariesUntil: 5}", ["auxiliariesUntil", "one node"]),
        ("{kind: Node, name: n1, role: worker}", ["role", "cannot become a worker"]),
        ("{kind: Node, name: n2, paths: {state: /srv/state}}", ["paths.state", "data is there"]),
    ] {
        expect(expect(admin.try_with("apply", config), 2, &words), 2, &["cluster.yaml:1"]);
    }
    let worker = *cluster.members().last().unwrap();
    expect(worker.try_with("apply", "kind: Cluster"), 1, &["controller"]);
    assert_eq!(before.restarts(), [].into());
}

pub fn a_bad_flag_touches_one_node(cluster: &Cluster, component: Component) {
    let admin = cluster.node(1);
    let controllers = cluster.controllers();
    let before = cluster.processes();
    let generation = admin.rollout().generation;
    let config = with_flag(admin, component, "--foo", "lish");
    let writers = start_writers(&controllers);
    // `up` hands a change to the whole cluster over, as `apply` does.
    let failed = admin.try_with(if component == Kubelet { "up" } else { "apply" }, &config);
    expect(failed, 1, &[&format!("{component} exited"), "-foo", "cluster.yaml:", "rolled back"]);
    writers.await_more().unwrap();
    assert_kept(&writers.stop(), &controllers);
    assert_eq!(cluster.await_one_generation(), generation);
    assert_eq!(before.restarts().into_values().collect::<Vec<_>>(), [[component]]);
    assert_eq!(admin.rollout().rollout.unwrap().state, State::RolledBack);
}

/// With its only etcd or API server down, the node has nobody to ask.
pub fn a_single_node_rolls_a_bad_change_back(node: &Node) {
    for component in [Etcd, KubeApiserver] {
        let stored = node.sh("evenkeel config show");
        let config = with_flag(node, component, "--foo", "lish");
        node.recovers(&format!("evenkeel kubectl create configmap before-{component}"));
        expect(node.try_with("apply", &config), 1, &[&format!("{component} exited"), "-foo", "rolled back"]);
        node.await_recovery();
        assert_eq!((node.flag(component, "--foo"), node.sh("evenkeel config show")), (None, stored));
        node.kubectl(&format!("get configmap before-{component}"));
    }
}

/// For a cluster with one controller, whose etcd is made to refuse every write.
pub fn a_write_that_fails_is_the_reason_for_waiting(cluster: &Cluster) {
    let admin = cluster.node(1);
    let etcdctl = admin.etcdctl_of_local_member();
    let raise = etcd_faults::alarm_command(&admin.host, Alarm::NoSpace, 1).unwrap();
    // The rollout waits for the silent worker, and then has to record that it skips it.
    let worker = *cluster.members().last().unwrap();
    let agent = worker.status().agent.pid;
    worker.sh(&format!("kill -STOP {agent}"));
    // No node runs this change. The alarm can cost the scheduler its lease, and that exit would fail a node's turn.
    let apply = admin.start_with("apply", "{kind: Node, name: not-joined, labels: {waited: once}}");
    await_output(&apply, "fetching the generation");
    // The agent lifts an alarm that has no cause, so it is raised again at once.
    let raising = admin.start(&format!("for round in $(seq 9000); do test -e enough && break; {raise}; done"));
    admin.recovers("evenkeel rollout status | grep 'waiting: n1 cannot .*database space exceeded'");
    admin.sh("touch enough");
    expect(finish(raising), 0, &[]);
    admin.recovers(&format!("{etcdctl} alarm disarm"));
    worker.sh(&format!("kill -CONT {agent}"));
    expect(finish_rollout(apply), 0, &[]);
    cluster.await_one_generation();
    assert_eq!(admin.rollout().rollout.unwrap().waiting, None);
}

fn a_paused_rollout_admits_no_other_and_is_aborted(cluster: &Cluster) {
    let admin = cluster.node(1);
    let other = cluster.node(2);
    let before = cluster.processes();
    let generation = admin.rollout().generation;
    let config = with_flag(admin, KubeScheduler, "--v", "3");
    let rival = with_flag(admin, KubeScheduler, "--v", "4");
    let present = admin.sh("evenkeel config show");
    // The first node cannot pass its verification, so the pause is sure to come in time.
    for node in cluster.members() {
        node.block_dns();
    }
    let apply = admin.start_with("apply", &config);
    await_output(&apply, "changing");
    other.sh("evenkeel rollout pause");
    for node in cluster.members() {
        node.unblock();
    }
    admin.await_rollout("the first node to be done", |view| count(view, NodeProgress::Done) == 1);

    expect(other.try_with("apply", &rival), 1, &["under way", "nothing was changed"]);
    expect(other.try_with("apply", &present), 1, &["has not ended"]);
    expect(other.run("evenkeel status"), 0, &["paused"]);
    expect(finish_rollout(other.start("evenkeel rollout abort")), 0, &["aborted"]);
    expect(finish_rollout(apply), 1, &["aborted"]);
    assert_eq!(cluster.await_one_generation(), generation);
    assert_eq!(before.restarts().into_values().collect::<Vec<_>>(), [[KubeScheduler]]);
    for node in cluster.controllers() {
        assert_eq!(node.flag(KubeScheduler, "--v"), None);
    }
}

/// The controllers take the change, and the worker, which is last, fails with it.
fn a_node_that_was_off_never_takes_what_was_rolled_back(cluster: &Cluster) {
    let admin = cluster.node(1);
    let off = cluster.node(3);
    let generation = cluster.await_one_generation();
    let good = with_flag(admin, KubeScheduler, "--v", "5");
    let config = format!("{good}---\nkind: Node\nname: n4\ncomponents: {{kube-proxy: {{args: {{--foo: lish}}}}}}\n");
    let changes = || off.sh("grep -c 'is being verified' /var/log/evenkeel/agent.log || true");
    let changes_before = changes();
    let scheduler = admin.pid(KubeScheduler);
    off.host.power_off().unwrap();
    expect(admin.try_with("apply", &config), 1, &["n3: skipped", "n4: kube-proxy exited", "rolled back"]);
    assert_ne!(admin.pid(KubeScheduler), scheduler);
    off.host.power_on().unwrap();
    cluster.await_healthy();
    assert_eq!((cluster.await_one_generation(), changes()), (generation, changes_before));
    for node in cluster.controllers() {
        assert_eq!(node.flag(KubeScheduler, "--v"), None);
    }
}

pub fn a_rollout_outlasts_its_terminal_and_its_leader(cluster: &Cluster) {
    let admin = cluster.node(1);
    let generation = cluster.await_one_generation();
    let members = cluster.members();
    // The first node cannot pass its verification, so the leader is sure to go in mid-rollout.
    for node in members.iter() {
        node.block_dns();
    }
    let apply = admin.start_with("apply", &with_flag(admin, KubeScheduler, "--v", "1"));
    await_output(&apply, "changing");
    drop(apply);
    let leader = cluster.leader();
    leader.host.power_off().unwrap();
    for node in members.iter().filter(|node| node.name() != leader.name()) {
        node.unblock();
    }
    let view = cluster.admin().await_rollout("the others to finish", |view| view.generation > generation);
    assert_eq!(count(&view, NodeProgress::Skipped), 1, "{view:#?}");

    leader.host.power_on().unwrap();
    cluster.await_healthy();
    assert_eq!(cluster.await_one_generation(), view.generation);
    for node in cluster.controllers() {
        assert_eq!(node.flag(KubeScheduler, "--v").as_deref(), Some("1"));
    }
    expect(finish_rollout(admin.start("evenkeel rollout undo --yes")), 0, &[]);
}
