//! Hosts that boot from a snapshot of their disk, or from a clone of another's.

use std::{path::Path, process::Command};

use evenkeel_config::Component::{Balancer, Containerd, Etcd, KubeApiserver, Kubelet};
use evenkeel_lab::{Init, SWITCH, Spec};
use tempfile::TempDir;

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::{BUNDLE, Node, expect, scenarios},
    rolling::finish_rollout,
};

/// All of a host that a node writes to.
const DIRECTORIES: [&str; 3] = ["etc", "opt", "var"];
const SECRETS: &str = "/api/v1/namespaces/default/secrets";

/// A copy of a host's disk.
struct Snapshot(TempDir);

impl Snapshot {
    /// The host reboots for it.
    fn of(node: &Node) -> Self {
        let snapshot = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        node.host.power_off().unwrap();
        copy_disk(&node.host.path("/"), snapshot.0.path());
        node.host.power_on().unwrap();
        snapshot
    }

    fn boot_on(&self, node: &Node) {
        node.host.power_off().unwrap();
        copy_disk(self.0.path(), &node.host.path("/"));
        node.host.power_on().unwrap();
    }
}

fn copy_disk(from: &Path, to: &Path) {
    for directory in DIRECTORIES {
        if to.join(directory).exists() {
            std::fs::remove_dir_all(to.join(directory)).unwrap();
        }
        assert!(Command::new("cp").arg("-a").arg(from.join(directory)).arg(to).status().unwrap().success());
    }
}

/// n1 is the controller, n2 the worker, and n3 boots their clones.
#[test]
fn clones_stay_out_and_a_sole_controller_comes_back_from_an_older_disk() {
    scenarios!(
        Cluster::create(Spec { hosts: 3, init: Init::Systemd, ..Spec::default() }, "").grown_to(1, 1),
        a_watch_of_nodes_that_begins_to_fail_is_reported,
        long(a_node_whose_address_comes_and_goes_is_no_clone),
        a_cloned_worker_stays_out,
        long(a_clone_takes_over_on_request_and_the_original_then_stays_out),
        |cluster| a_cloned_controller_stays_out(cluster, cluster.node(1)),
        |cluster| a_revision_that_went_back_begins_an_epoch(cluster, 1),
    );
}

/// Waits until `status` fails, and says why in words that match the pattern.
#[track_caller]
fn await_fault(node: &Node, pattern: &str) {
    node.recovers(&format!("evenkeel status > said 2>&1 && exit 1; cat said; grep -q '{pattern}' said"));
}

#[test]
#[ignore = "a long variation: a snapshot from before the other controllers joined"]
fn the_first_controller_boots_from_when_it_was_alone() {
    let cluster = Cluster::create(Spec { hosts: 3, init: Init::Systemd, ..Spec::default() }, "");
    let snapshot = Snapshot::of(cluster.node(1));
    let cluster = cluster.grown_to(3, 0);
    let first = cluster.node(1);
    let second = cluster.node(2);
    second.kubectl("create configmap after-the-snapshot");
    let before = epoch(second);

    snapshot.boot_on(first);
    first.recovers("evenkeel kubectl get configmap after-the-snapshot");
    cluster.await_healthy();
    assert_eq!((epoch(first), cluster.voters().len()), (before, 3));
}

fn a_watch_of_nodes_that_begins_to_fail_is_reported(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    admin.kubectl("delete clusterrolebinding system:node-proxier");
    // A watch that is open is not asked for its rights again.
    worker.kill(worker.pid(Balancer));
    await_fault(worker, "routes to other nodes may be out of date.*forbidden");
    admin.kubectl(
        "create clusterrolebinding system:node-proxier --clusterrole system:node-proxier --user system:kube-proxy",
    );
    worker.await_recovery();
}

#[track_caller]
fn start_pod_on(admin: &Node, name: &str, node: &str) {
    let mut pod = pod(name, BUSYBOX, &format!("while sleep 1; do : pod-{name}; done"));
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["restartPolicy"] = "Always".into();
    admin.apply_after_fault(&pod.to_string());
}

/// A script that succeeds while the pod's process runs on the host.
fn runs(pod: &str) -> String {
    format!("pgrep -f 'do : [p]od-{pod};'")
}

#[track_caller]
fn address_of(admin: &Node, name: &str) -> String {
    admin.recovers(&format!(
        r#"evenkeel kubectl get node {name} -o jsonpath='{{.status.addresses[?(@.type=="InternalIP")].address}}'"#
    ))
}

/// The clone says why, and has not started what would act as the node.
#[track_caller]
fn assert_stays_out(clone: &Node, name: &str, original: &Node) {
    let reason = format!("a copy of the node {name}, which runs at {}", original.host.address());
    await_fault(clone, &reason);
    let status = clone.status();
    assert!(status.components.iter().all(|component| component.pid.is_none() || component.name == Containerd));
    let since_boot = clone.sh("tac /var/log/evenkeel/agent.log | sed '/agent .* started as process/,$d'");
    for component in [Etcd, KubeApiserver, Kubelet] {
        assert!(!since_boot.contains(&format!("started {component},")), "{since_boot}");
    }
}

/// It looks for the original at its own address, and must not find itself when that comes back.
fn a_node_whose_address_comes_and_goes_is_no_clone(cluster: &Cluster) {
    let worker = cluster.node(2);
    let before = cluster.node(2).status();
    let address = worker.host.address();
    for _ in 0..4 {
        worker.sh(&format!("ip address del {address}/24 dev eth0"));
        expect(worker.run("evenkeel check"), 1, &[]);
        worker.sh(&format!("ip address add {address}/24 dev eth0; ip route add default via {SWITCH}"));
        worker.await_recovery();
    }
    assert_eq!(worker.restarted_since(&before), []);
}

fn a_cloned_worker_stays_out(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let clone = cluster.outside();
    start_pod_on(admin, "once", "n2");
    worker.recovers(&runs("once"));
    let snapshot = Snapshot::of(worker);
    worker.await_recovery();
    snapshot.boot_on(clone);
    assert_stays_out(clone, "n2", worker);

    // Neither a careless command on it nor the original's reboot lets it in.
    expect(clone.run("evenkeel up"), 1, &["a copy of the node n2", "evenkeel reset"]);
    expect(clone.run("evenkeel leave --yes"), 1, &["a copy of the node n2"]);
    worker.host.power_off().unwrap();
    clone.host.power_off().unwrap();
    clone.host.power_on().unwrap();
    assert_stays_out(clone, "n2", worker);
    worker.host.power_on().unwrap();
    worker.await_recovery();
    assert_eq!(address_of(admin, "n2"), worker.host.address().to_string());
    expect(clone.run(&runs("once")), 1, &[]);
}

fn a_clone_takes_over_on_request_and_the_original_then_stays_out(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let clone = cluster.outside();
    for (leaving, coming) in [(worker, clone), (clone, worker)] {
        leaving.host.power_off().unwrap();
        coming.sh("evenkeel up");
        coming.recovers(&runs("once"));
        assert_eq!(address_of(admin, "n2"), coming.host.address().to_string());
        leaving.host.power_on().unwrap();
        assert_stays_out(leaving, "n2", coming);
    }
    admin.kubectl("delete pod once");
}

pub fn a_cloned_controller_stays_out(cluster: &Cluster, controller: &Node) {
    let clone = cluster.outside();
    let voters = cluster.voters();
    let snapshot = Snapshot::of(controller);
    controller.await_recovery();
    snapshot.boot_on(clone);
    assert_stays_out(clone, &controller.name(), controller);
    clone.sh(&format!("hostname {}; evenkeel reset --yes", clone.name()));
    cluster.await_healthy();
    assert_eq!(cluster.voters(), voters);
    assert_eq!(address_of(controller, &controller.name()), controller.host.address().to_string());
}

#[track_caller]
fn epoch(admin: &Node) -> u64 {
    let head: serde_json::Value =
        admin.await_json(&format!("{} get /evenkeel/cluster --print-value-only", admin.etcdctl()));
    head["epoch"].as_u64().unwrap()
}

/// Every controller boots from the same older disks, `times` in a row, while the worker runs on.
pub fn a_revision_that_went_back_begins_an_epoch(cluster: &Cluster, times: usize) {
    let admin = cluster.node(1);
    let controllers = cluster.controllers();
    let worker = *cluster.members().last().unwrap();
    admin.kubectl("create configmap before-the-snapshot");
    let mut before = epoch(admin);
    for node in controllers.iter() {
        node.host.power_off().unwrap();
    }
    let snapshots: Vec<_> = controllers.iter().map(|node| Snapshot::of(node)).collect();
    cluster.await_healthy();
    assert_eq!(epoch(admin), before, "a plain reboot is no regression");

    for round in 0..times {
        let lost = format!("lost-{round}");
        let new = format!("new-{round}");
        start_pod_on(admin, &lost, &worker.name());
        worker.recovers(&runs(&lost));
        for node in controllers.iter() {
            node.host.power_off().unwrap();
        }
        for (node, snapshot) in controllers.iter().zip(&snapshots) {
            snapshot.boot_on(node);
        }

        worker.recovers(&format!("! {}", runs(&lost)));
        cluster.await_healthy();
        start_pod_on(admin, &new, &worker.name());
        worker.recovers(&runs(&new));
        admin.kubectl("get configmap before-the-snapshot");
        admin.sh("ls /var/lib/evenkeel/etcd/set-aside/*/wal");
        let after = epoch(admin);
        assert!(after > before);
        before = after;
    }
}

/// Leaves the third controller in maintenance, booted from a disk that was copied before `change`.
fn boot_the_third_from_before(cluster: &Cluster, change: &str) {
    let admin = cluster.node(1);
    let third = cluster.node(3);
    let snapshot = Snapshot::of(third);
    cluster.await_one_generation();
    cluster.await_healthy();
    expect(finish_rollout(admin.start(change)), 0, &[]);
    admin.sh("evenkeel node maintenance on n3");
    snapshot.boot_on(third);
}

fn end_the_maintenance(cluster: &Cluster) {
    cluster.node(1).sh("evenkeel node maintenance off n3");
    cluster.await_one_generation();
    cluster.await_healthy();
}

pub fn no_secret_is_written_with_a_retired_key(cluster: &Cluster) {
    let third = cluster.node(3);
    cluster.node(1).kubectl("create secret generic before-the-rotation");
    let curl = third.curl_as_admin();
    boot_the_third_from_before(cluster, "evenkeel secrets rotate-key");

    let secret = r#"-H 'Content-Type: application/json' -d '{"metadata": {"generateName": "through-n3-"}}'"#;
    third.recovers(&format!("{curl} {secret} https://n3:6443{SECRETS}"));
    for node in cluster.controllers() {
        let listed = node.recovers(&format!("{} https://{}:6443/api/v1/secrets", node.curl_as_admin(), node.name()));
        assert!(listed.contains("through-n3-") && listed.contains("before-the-rotation"));
    }
    end_the_maintenance(cluster);
}

/// The cluster has the Kubernetes before the default one.
pub fn no_api_server_of_a_version_that_was_left_behind_serves(cluster: &Cluster) {
    let third = cluster.node(3);
    boot_the_third_from_before(cluster, &format!("evenkeel upgrade --no-drain --bundle {BUNDLE}"));
    await_fault(third, "data is of 1.34.*maintenance off");
    assert_eq!(third.status().of(KubeApiserver).restarts, 0);
    assert_eq!(third.status().of(KubeApiserver).pid, None);
    end_the_maintenance(cluster);
}
