//! Nodes that pause, leave or are removed.

use std::{thread, time::Duration};

use evenkeel_api::{
    membership::{Maintenance, Phase},
    node_api::{CERTIFICATES, Code, NodeInfo, SECRETS, SYNC},
};
use evenkeel_config::Component::*;
use serde_json::json;

use crate::{
    caller::{Caller, NODE_FILE},
    cluster::{Cluster, TIMEOUT},
    confinement::PLAIN_SYNC,
    fixtures::{BUSYBOX, pod},
    harness::{Node, STATE, await_file, await_output, expect, finish},
    overview::two_voters_are_warned_of,
    wait::{recovers, require},
};

#[track_caller]
fn entry(admin: &Node, name: &str) -> Option<NodeInfo> {
    admin.node_list().into_iter().find(|info| info.identity.name == name)
}

fn is_cordoned(admin: &Node, name: &str) -> bool {
    admin.kubectl(&format!("get node {name} -o jsonpath={{.spec.unschedulable}}")) == "true"
}

/// A Deployment of one pod, which starts on that node and can run on any.
fn start_deployment_on(admin: &Node, name: &str, node: &str) {
    let mut spec = pod(name, BUSYBOX, "exec sleep 100000")["spec"].take();
    spec["restartPolicy"] = "Always".into();
    let here = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let preferred = json!([{"weight": 100, "preference": here}]);
    spec["affinity"] = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}});
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template}});
    admin.await_taints("");
    admin.apply_after_fault(&deployment.to_string());
    assert_eq!(node_of(admin, name), node);
}

/// The node of a Deployment's pod, once there is just one and it runs.
fn node_of(admin: &Node, deployment: &str) -> String {
    admin.recovers(&format!(
        "evenkeel kubectl get pods -l app={deployment} -o 'jsonpath={{..status.phase}} {{..spec.nodeName}}' |
        grep -oP '^Running \\Kn.$'"
    ))
}

pub fn maintenance_drains_a_node_and_pauses_its_repairs(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(4);
    start_deployment_on(admin, "moved", "n4");
    worker.sh(&format!("evenkeel node maintenance on {TIMEOUT}"));
    assert_eq!(admin.kubectl("get pods -A --field-selector spec.nodeName=n4,status.phase=Running -o name"), "");
    assert_ne!(node_of(admin, "moved"), "n4");
    assert!(is_cordoned(admin, "n4"));
    assert_eq!(entry(admin, "n4").unwrap().maintenance, Maintenance::On);

    worker.recovers("grep 'repairs are paused' /var/log/evenkeel/agent.log");
    let before = worker.status();
    worker.sh(&format!("kill -9 {}; rm {STATE}/config/kube-proxy.kubeconfig", worker.pid(KubeProxy)));
    worker.await_status("the agent to see the death", |now| now.of(KubeProxy).pid.is_none());
    // That nothing happens is the claim. This is longer than a pass of the agent's loop, and than its first pause.
    thread::sleep(Duration::from_secs(7));
    assert_eq!(worker.status().of(KubeProxy).pid, None);
    worker.sh(&format!("test ! -e {STATE}/config/kube-proxy.kubeconfig"));
    admin.recovers("evenkeel status");

    admin.sh(&format!("evenkeel node maintenance off n4 {TIMEOUT}"));
    assert!(!is_cordoned(admin, "n4"));
    cluster.await_healthy();
    assert_eq!(worker.restarted_since(&before), [KubeProxy]);
    admin.kubectl("delete deployment moved --wait=false");
}

pub fn a_budget_holds_up_a_leave_which_can_be_called_off(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(5);
    start_deployment_on(admin, "guarded", "n5");
    admin.kubectl("create poddisruptionbudget guard --selector app=guarded --min-available 1");
    admin.recovers("evenkeel kubectl get pdb guard -o jsonpath={.status.currentHealthy} | grep -x 1");

    expect(worker.run("evenkeel leave"), 2, &["--yes"]);
    let leave = worker.start(&format!("evenkeel leave --yes {TIMEOUT}"));
    await_output(&leave, "budget");
    drop(leave);
    assert_eq!(entry(admin, "n5").unwrap().phase, Phase::Draining);
    assert!(is_cordoned(admin, "n5"));

    worker.sh(&format!("evenkeel leave --cancel {TIMEOUT}"));
    recovers("the node to be uncordoned", || require(!is_cordoned(admin, "n5"), "it is not"));
    assert_eq!(entry(admin, "n5").unwrap().phase, Phase::Member);
    assert_eq!(node_of(admin, "guarded"), "n5");
    admin.kubectl("delete pdb guard");
    admin.kubectl("delete deployment guarded --wait=false");
}

pub fn a_worker_that_has_left_is_refused(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(5);
    start_deployment_on(admin, "evicted", "n5");
    let caller = Caller::member(worker);
    worker.sh(&format!("cp -r {STATE}/pki old-pki; evenkeel leave --yes {TIMEOUT}"));
    assert_eq!(entry(admin, "n5"), None);
    assert_ne!(node_of(admin, "evicted"), "n5");
    worker.recovers("! pgrep -l 'kubelet|kube-proxy'");

    assert_eq!(caller.post(admin, SYNC, &PLAIN_SYNC).refusal(), Code::Removed);
    assert_eq!(caller.post(admin, CERTIFICATES, &json!({})).refusal(), Code::Removed);
    assert_cannot_register(worker, "n5", admin);
    assert_eq!(admin.kubectl("get nodes n5 --ignore-not-found"), "");
    admin.kubectl("delete deployment evicted --wait=false");
}

/// The kubelet's certificate in `old-pki` is still valid, so only admission can refuse it.
#[track_caller]
fn assert_cannot_register(host: &Node, name: &str, server: &Node) {
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}});
    let curl = "curl -sS --fail-with-body --cacert old-pki/ca.crt --cert old-pki/kubelet.crt --key old-pki/kubelet.key";
    let url = format!("https://{}:6443/api/v1/nodes", server.host.address());
    expect(host.run(&format!("{curl} -H 'Content-Type: application/json' -d '{node}' {url}")), 22, &["removed"]);
}

pub fn a_dead_controller_is_removed_and_stays_out(cluster: &Cluster) {
    let admin = cluster.node(1);
    let dead = cluster.node(3);
    start_deployment_on(admin, "stranded", "n3");
    dead.sh(&format!("cp -r {STATE}/pki old-pki"));
    expect(admin.run("evenkeel node remove n9 --yes"), 1, &["n9"]);
    dead.host.power_off().unwrap();
    expect(admin.run(&format!("evenkeel node remove n3 --yes {TIMEOUT}")), 0, &["CA", "keys"]);
    assert_eq!((cluster.voters(), admin.etcd_members().len()), (vec!["n1".into(), "n2".into()], 2));
    assert_eq!(entry(admin, "n3"), None);
    two_voters_are_warned_of(cluster);

    dead.host.power_on().unwrap();
    assert_eq!(Caller::member(dead).ask("GET", admin, SECRETS).refusal(), Code::Removed);
    assert_cannot_register(dead, "n3", admin);
    dead.recovers("{ evenkeel status || true; } 2>&1 | grep removed; ! pgrep -l 'kube|etcd'");
    dead.sh(&format!("test -d {STATE}/etcd/member"));
    assert_eq!(admin.kubectl("get nodes n3 --ignore-not-found"), "");
    cluster.await_healthy();
}

pub fn the_last_controller_cannot_leave(cluster: &Cluster) {
    let only = cluster.node(1);
    for command in ["leave --yes", "node remove n1 --yes --force"] {
        expect(only.run(&format!("evenkeel {command}")), 1, &["last controller"]);
    }
    assert!(!is_cordoned(only, "n1"));
    assert_eq!(entry(only, "n1").unwrap().phase, Phase::Member);
}

pub fn the_first_host_leaves_during_a_join_and_joins_again(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let joiner = cluster.node(3);
    first.kubectl("create configmap from-the-first-host");
    first.sh(&format!("cp -r {STATE}/pki old-pki"));
    let mut join = joiner.start_join(&first.sh("evenkeel token create --role controller"));
    await_file(joiner, &mut join, NODE_FILE);
    expect(first.run(&format!("evenkeel leave --yes {TIMEOUT}")), 0, &["CA", "keys"]);
    expect(finish(join), 0, &[]);
    assert_eq!(cluster.voters(), ["n2", "n3"]);
    assert_eq!(second.kubectl("get nodes -o name"), "node/n2\nnode/n3");

    first.sh("evenkeel reset --yes");
    first.join(&second.sh("evenkeel token create --role controller"));
    assert_eq!(cluster.voters(), ["n1", "n2", "n3"]);
    first.kubectl("get configmap from-the-first-host");
    cluster.await_healthy();
    recovers("no warning", || match first.overview()?.warnings {
        warnings if warnings.is_empty() => Ok(()),
        warnings => Err(warnings.join("\n")),
    });
    // The name is in use again, and the old certificate is still shut out.
    assert_cannot_register(first, "n1", second);
}
