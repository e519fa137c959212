//! What a cluster says of itself, and that it says nothing while nothing happens.

use std::{collections::BTreeSet, thread, time::Duration};

use evenkeel_config::Component::*;
use evenkeel_plan::roster::Role::{Controller, Worker};

use crate::{cluster::Cluster, converging::Stillness, harness::expect};

pub fn every_node_reports_the_whole_cluster(cluster: &Cluster) {
    let (controller, worker) = (cluster.node(2), cluster.node(5));
    for node in [controller, worker] {
        let listed = node.node_list();
        let roles = Vec::from_iter(listed.iter().map(|info| (&*info.identity.name, info.role)));
        assert_eq!(roles, [("n1", Controller), ("n2", Controller), ("n3", Controller), ("n4", Worker), ("n5", Worker)]);
        assert_eq!(BTreeSet::from_iter(listed.iter().map(|info| info.pod_subnet)).len(), 5);
        for command in ["evenkeel status", "evenkeel node list"] {
            let table = node.until(command);
            assert!((1..=5).all(|number| table.contains(&format!("10.77.0.{number}"))), "{table}");
        }
    }
    let components = BTreeSet::from_iter(worker.status().components.iter().map(|component| component.name));
    assert_eq!(components, [Containerd, Balancer, Kubelet, KubeProxy].into());
    assert_eq!(controller.kubectl("get nodes -o jsonpath={..taints}"), "");
    assert_eq!(controller.etcd_members().iter().filter(|member| member.leader).count(), 1);
    worker.sh("evenkeel check");

    worker.sh("evenkeel stop kube-proxy");
    let (whole, local) = (controller.run("evenkeel status"), controller.run("evenkeel status --local"));
    worker.sh("evenkeel start kube-proxy");
    assert!(expect(whole, 1, &[]).stdout.lines().any(|line| line.contains("n5") && line.contains("kube-proxy")));
    expect(local, 0, &[]);
    cluster.await_healthy();
}

pub fn a_converged_cluster_is_quiet(cluster: &Cluster) {
    let admin = cluster.admin();
    let versions = format!(
        "{} get --prefix /evenkeel/ -w fields | grep ModRevision
        evenkeel kubectl -n kube-system get deployment/coredns configmap/coredns -o 'jsonpath={{.items[*].metadata.resourceVersion}}'",
        admin.etcdctl()
    );
    admin.kubectl("-n kube-system rollout status deployment/coredns --timeout 4m");
    let (before, still) = (admin.sh(&versions), Vec::from_iter(cluster.members().into_iter().map(Stillness::of)));
    // The quiet is the claim itself. It outlasts the long polls, and the steward's idle round.
    thread::sleep(Duration::from_secs(32));
    still.iter().for_each(|node| node.assert_after("a quiet while"));
    assert_eq!(admin.sh(&versions), before);
}

pub fn two_voters_are_warned_of(cluster: &Cluster) {
    assert_eq!(cluster.voters().len(), 2);
    cluster.node(1).until("evenkeel status 2>&1 | grep -i 'warning.* two .*quorum'");
}
