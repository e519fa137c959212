//! What a cluster says of itself, and that it says nothing while nothing happens.

use std::{collections::BTreeSet, thread, time::Duration};

use evenkeel_api::{
    membership::Role::{Controller, Worker},
    node_api::SYNC,
};
use evenkeel_config::Component::*;
use serde_json::Value;

use crate::{
    caller::{Caller, NODE_FILE},
    cluster::Cluster,
    confinement::PLAIN_SYNC,
    converging::Baseline,
    harness::expect,
    wait::{Timeout, eventually_within, recovers, require},
};

pub fn every_node_reports_the_whole_cluster(cluster: &Cluster) {
    let controller = cluster.node(2);
    let worker = cluster.node(5);
    for node in [controller, worker] {
        let listed = node.node_list();
        let roles = Vec::from_iter(listed.iter().map(|info| (&*info.identity.name, info.role)));
        assert_eq!(roles, [("n1", Controller), ("n2", Controller), ("n3", Controller), ("n4", Worker), ("n5", Worker)]);
        assert_eq!(BTreeSet::from_iter(listed.iter().map(|info| info.pod_subnet)).len(), 5);
        assert_eq!(BTreeSet::from_iter(listed.iter().filter_map(|info| info.secondary_pod_subnet)).len(), 5);
        for (info, number) in listed.iter().zip(1..) {
            assert_eq!(info.identity.addresses(), cluster.node(number).host.addresses());
        }
        for command in ["evenkeel status", "evenkeel node list"] {
            let table = node.until(command);
            assert!((1..=5).all(|number| table.contains(&format!("10.77.0.{number}"))), "{table}");
        }
    }
    let components = BTreeSet::from_iter(worker.status().components.iter().map(|component| component.name));
    assert_eq!(components, [Containerd, Balancer, Kubelet, KubeProxy].into());
    controller.await_taints("");
    eventually_within(Timeout::Long, "one leader", || {
        match controller.etcd_members().iter().filter(|member| member.leader).count() {
            1 => Ok(()),
            count => Err(count),
        }
    });
    // Four nodes have just joined at once, and CoreDNS may still be moving to one of them.
    worker.until_within(Timeout::Long, "evenkeel check");

    worker.sh("evenkeel stop kube-proxy");
    // A node that is slow to answer is shown without its reason.
    recovers("`status` to name the fault", || {
        let whole = expect(controller.run("evenkeel status"), 1, &[]);
        require(whole.stdout.lines().any(|line| line.contains("n5") && line.contains("kube-proxy")), whole)
    });
    controller.recovers("evenkeel status --local");
    worker.sh("evenkeel start kube-proxy");
    cluster.await_healthy();
}

pub fn a_converged_cluster_is_quiet(cluster: &Cluster) {
    let admin = cluster.admin();
    let versions = format!(
        "{} get --prefix /evenkeel/ -w fields | grep ModRevision
        evenkeel kubectl -n kube-system get deployment/coredns configmap/coredns \
            -o 'jsonpath={{.items[*].metadata.resourceVersion}}'",
        admin.etcdctl()
    );
    await_convergence(cluster);
    let before = admin.sh(&versions);
    let baselines = Vec::from_iter(cluster.members().into_iter().map(Baseline::of));
    // The quiet is the claim itself. It outlasts the long polls, and the leader's idle round.
    thread::sleep(Duration::from_secs(32));
    for baseline in baselines.iter() {
        baseline.assert_after("a quiet while");
    }
    assert_eq!(admin.sh(&versions), before);
}

/// A cluster is healthy before CoreDNS is spread, and before each node has stored the last change of membership.
fn await_convergence(cluster: &Cluster) {
    let admin = cluster.admin();
    admin.until_within(
        Timeout::Long,
        "system='evenkeel kubectl -n kube-system'
        $system get deployment/coredns -o jsonpath={.status.availableReplicas} | grep -x 2
        $system rollout status deployment/coredns --timeout 10s
        $system get pods -o name | grep -c /coredns- | grep -x 2
        $system get pods -l k8s-app=kube-dns -o 'jsonpath={..nodeName}' | xargs -n 1 | sort -u | wc -l | grep -x 2
        ! $system get deployment/coredns -o jsonpath={.metadata.annotations} | grep evenkeel/rebalance",
    );
    for node in cluster.members() {
        let caller = Caller::member(node);
        eventually_within(Timeout::Long, "a node to store its membership view", || {
            let mut view: Value = caller.post(admin, SYNC, &PLAIN_SYNC).parsed();
            let stored: Value = serde_json::from_slice(&node.host.read(NODE_FILE).unwrap()).unwrap();
            // Each answer has a new receipt, which is stored apart from the view.
            view.as_object_mut().unwrap().remove("receipt");
            if stored["role"] == "worker" {
                // These change with the other nodes, and a worker stores nothing for that.
                for field in ["revision", "nodes"] {
                    view[field] = stored["share"][field].clone();
                }
            }
            require(stored["share"] == view, format!("{} is not {view}", stored["share"]))
        });
        // The agent answers from its loop, so the pass that stored it has written its log too.
        node.await_status("the node to be healthy", |now| now.healthy);
    }
}

pub fn two_voters_are_warned_of(cluster: &Cluster) {
    assert_eq!(cluster.voters().len(), 2);
    cluster.node(1).recovers("evenkeel status 2>&1 | grep -i 'warning.* two .*quorum'");
}
