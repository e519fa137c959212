//! The cluster goes on without any one controller, and returns after all hosts were off.

use evenkeel_config::Component::*;
use evenkeel_lab::Host;
use serde_json::json;

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, CALL_WEB, pod},
    harness::{Node, expect},
    wait::{recovers, require},
};

/// Those of a load balancer outside the cluster.
pub const OUTSIDE_NAME: &str = "k8s.example.test";
pub const OUTSIDE_ADDRESS: &str = "192.0.2.10";

pub fn each_controller_has_a_context_and_the_extra_names(cluster: &Cluster) {
    let node = cluster.node(2);
    let curl = node.curl_as_admin();
    let kubectl = "evenkeel kubectl --kubeconfig admin.yaml";
    let mut servers = Vec::new();
    for context in node.sh(&format!("{kubectl} config get-contexts -o name")).lines() {
        assert_eq!(node.sh(&format!("{kubectl} --context {context} get --raw /version | grep -c gitVersion")), "1");
        servers.push(node.sh(&format!("{kubectl} --context {context} config view --minify -o jsonpath={{..server}}")));
    }
    for number in 1..=3 {
        assert!(servers.contains(&format!("https://10.77.0.{number}:6443")), "{servers:?}");
        node.sh(&format!("{curl} 'https://[fd00:77::{number}]:6443/version'"));
        for name in [OUTSIDE_NAME, OUTSIDE_ADDRESS] {
            node.sh(&format!("{curl} --connect-to ::n{number}: https://{name}:6443/version"));
        }
    }
}

pub fn a_sick_etcd_restarts_no_api_server_and_stops_a_removal(cluster: &Cluster) {
    let sick = cluster.node(2);
    let before = sick.status();
    let curl = sick.curl_as_admin();
    sick.sh("evenkeel stop etcd");
    // Asked directly, because the balancer would turn to another API server.
    let write = r#"-H 'Content-Type: application/json' -d '{"metadata": {"generateName": "sick-"}}'"#;
    sick.recovers(&format!("{curl} {write} https://n2:6443/api/v1/namespaces/default/configmaps"));
    sick.recovers(&format!("{curl} https://n2:6443/readyz"));

    // n1 and n2 would be left, and n2 cannot vote.
    let refusal = cluster.node(1).run("evenkeel node remove n3 --yes --timeout 1m");
    sick.sh("evenkeel start etcd");
    expect(refusal, 1, &["quorum", "n2"]);
    cluster.await_healthy();
    assert_eq!(cluster.voters(), ["n1", "n2", "n3"]);
    assert_eq!(sick.restarted_since(&before), [Etcd]);
}

pub fn the_first_controller_is_powered_off(cluster: &Cluster) {
    work_goes_on_without(cluster, cluster.node(1), POWER_CUT);
}

pub fn etcds_leader_is_partitioned(cluster: &Cluster) {
    work_goes_on_without(cluster, cluster.etcd_leader(), PARTITION);
}

pub fn the_other_controllers_are_lost_in_turn(cluster: &Cluster) {
    for (number, outage) in [(2, POWER_CUT), (3, PARTITION)] {
        work_goes_on_without(cluster, cluster.node(number), outage);
    }
}

/// What begins an outage, and what ends it.
type Outage = [fn(&Host) -> anyhow::Result<()>; 2];
const POWER_CUT: Outage = [Host::power_off, Host::power_on];
const PARTITION: Outage = [Host::partition, Host::heal];

fn work_goes_on_without(cluster: &Cluster, lost: &Node, [begin, end]: Outage) {
    let readiness =
        "get nodes n4 n5 -o 'jsonpath={range ..conditions[?(@.type==\"Ready\")]}{.status} {.lastTransitionTime} {end}'";
    let ready = cluster.admin().kubectl(readiness);
    assert_eq!(ready.matches("True").count(), 2, "{ready}");
    let workers = [4, 5].map(|number| (cluster.node(number), cluster.node(number).status()));

    begin(&lost.host).unwrap();
    let admin = cluster.admin();
    // A worker stays Ready for as long as it renews its lease.
    let lease = |node: &Node| {
        admin.recovers(&format!(
            "evenkeel kubectl -n kube-node-lease get lease {} -o jsonpath={{..renewTime}}",
            node.name()
        ))
    };
    let leases = workers.each_ref().map(|(worker, _)| lease(worker));
    run_a_pod_on_each(admin, &[cluster.node(4), cluster.node(5)], "echo started");
    for ((worker, _), old) in workers.iter().zip(leases) {
        recovers("a worker to renew its lease", || require(lease(worker) != old, &old));
    }
    // Every node has a row, lost or not. The sixth column says whether it is healthy.
    let is_lost =
        |row: &str| row.starts_with(&format!("{} ", lost.name())) && row.split_whitespace().nth(5) == Some("no");
    recovers("`status` to name the lost node", || {
        let status = expect(admin.run("evenkeel status"), 1, &[]);
        require(status.stdout.lines().any(is_lost), status)
    });

    end(&lost.host).unwrap();
    cluster.await_healthy();
    assert_eq!(cluster.voters(), ["n1", "n2", "n3"]);
    assert_eq!(lost.recovers(&format!("evenkeel kubectl {readiness}")), ready);
    for (worker, before) in workers.iter() {
        assert_eq!(worker.restarted_since(before), []);
    }
}

/// Each is a Job's, so it needs the controller manager and the scheduler too.
#[track_caller]
pub fn run_a_pod_on_each(admin: &Node, nodes: &[&Node], script: &str) {
    let batch = format!("batch-{}", fastrand::u32(..));
    let job = |node: &&Node| {
        let mut spec = pod("job", BUSYBOX, script)["spec"].take();
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": node.name()});
        let metadata = json!({"name": format!("{batch}-{}", node.name()), "labels": {"batch": batch}});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": spec}}})
    };
    admin.apply_after_fault(
        &json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(nodes.iter().map(job))}).to_string(),
    );
    admin.recovers(&format!("evenkeel kubectl wait jobs -l batch={batch} --for condition=Complete --timeout 10s"));
    admin.recovers(&format!("evenkeel kubectl delete jobs -l batch={batch} --wait=false"));
}

pub fn all_hosts_are_powered_off_and_start_in_any_order(cluster: &Cluster) {
    let first = cluster.node(1);
    first.kubectl("create secret generic kept --from-literal key=value");
    first.deploy_web_after_fault();
    let identities = |node: &Node| {
        let members = Vec::from_iter(node.etcd_members().into_iter().map(|member| member.id));
        (members, node.recovers("evenkeel kubectl get nodes -o 'jsonpath={..metadata.uid} {..podCIDR}'"))
    };
    let before = identities(first);
    for node in cluster.members() {
        node.host.power_off().unwrap();
    }

    // The worst order: a worker with nobody to ask, a controller with no quorum, and the first host last of all.
    let start = |number, component| {
        cluster.node(number).host.power_on().unwrap();
        cluster.node(number).await_status("a component to start", |now| now.of(component).pid.is_some());
    };
    start(4, Balancer);
    start(3, Etcd);
    start(2, Etcd);
    cluster.node(4).await_status("a worker to reach the API without the first host", |now| now.of(KubeProxy).healthy);
    start(5, Balancer);
    start(1, Etcd);

    cluster.await_healthy();
    assert_eq!(identities(first), before);
    assert_eq!(first.sh("evenkeel kubectl get secret kept -o jsonpath={.data.key} | base64 -d"), "value");
    run_a_pod_on_each(first, &[cluster.node(4), cluster.node(5)], CALL_WEB);
    first.kubectl("delete deployment,service web --wait=false");
}
