//! A running cluster gets its second IP family, or a further Service range.

use evenkeel_api::rollout::{
    State,
    view::{NodeProgress, View},
};
use evenkeel_lab::{Families, Host, Init, SWITCH_V6, Spec};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::{BUNDLE, Node, expect},
    released::{self, RELEASED_CONFIG},
    scenario::scenarios,
    wait::{Timeout, eventually, recovers, require},
};

const DUAL_STACK: &str =
    "network: {podCIDRs: [10.244.0.0/16, 'fd00:244::/56'], serviceCIDRs: [10.96.0.0/12, 'fd00:96::/112']}";
const IPV6_ONLY: &str = "network: {podCIDRs: ['fd00:244::/56'], serviceCIDRs: ['fd00:96::/112']}";
const IPV6_FIRST: &str =
    "network: {podCIDRs: ['fd00:244::/56', 10.244.0.0/16], serviceCIDRs: ['fd00:96::/112', 10.96.0.0/12]}";

fn dual_stack_hosts(hosts: u8) -> Spec {
    Spec { hosts, init: Init::Systemd, families: Families::Dual, ..Spec::default() }
}

/// A workload whose pods answer at port 8080. They ignore SIGTERM, and so serve until kube-proxy has dropped them.
fn workload(kind: &str, name: &str) -> Value {
    let labels = json!({"app": name, "serves": "yes"});
    let container = json!({
        "name": "server",
        "image": BUSYBOX,
        "command": ["sh", "-c", "hostname > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    });
    let spec = json!({"terminationGracePeriodSeconds": 4, "containers": [container]});
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    })
}

fn service(name: &str, app: &str) -> Value {
    let spec = json!({"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8080}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

#[track_caller]
fn apply_all(admin: &Node, items: &[Value]) {
    admin.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
}

/// Marks every Node as an operator might, and returns what must outlast its registration.
#[track_caller]
fn mark_nodes(admin: &Node) -> Vec<Value> {
    admin.kubectl("label nodes --all node-role.kubernetes.io/edge=yes");
    admin.kubectl("annotate nodes --all example.com/rack=7");
    admin.kubectl("taint nodes --all example.com/old=yes:PreferNoSchedule");
    marks(admin)
}

#[track_caller]
fn marks(admin: &Node) -> Vec<Value> {
    let nodes: Value = admin.await_json("evenkeel kubectl get nodes -o json");
    let of = |node: &Value| {
        let [metadata, spec] = [&node["metadata"], &node["spec"]];
        let taints = spec["taints"].as_array().into_iter().flatten();
        let own_taints = Vec::from_iter(taints.filter(|taint| taint["key"] == "example.com/old"));
        let rack = &metadata["annotations"]["example.com/rack"];
        json!([metadata["labels"], rack, own_taints, spec["unschedulable"], spec["podCIDR"]])
    };
    nodes["items"].as_array().unwrap().iter().map(of).collect()
}

/// How many subnets each Node has.
#[track_caller]
fn subnet_counts(admin: &Node) -> Vec<usize> {
    let listed = admin.recovers("evenkeel kubectl get nodes -o 'jsonpath={range .items[*]}{.spec.podCIDRs[*]};{end}'");
    listed.split_terminator(';').map(|subnets| subnets.split(' ').count()).collect()
}

/// Waits until every pod of the workloads has two addresses, and each node's `daemon` reaches each pod at its second.
#[track_caller]
fn await_second_family(admin: &Node) {
    recovers("every pod to be reached in the second family", || {
        let pods: Value = admin.await_json("evenkeel kubectl get pods -l serves -o json");
        let pods = pods["items"].as_array().unwrap();
        let mut calls = Vec::new();
        for pod in pods {
            let address =
                pod["status"]["podIPs"][1]["ip"].as_str().ok_or(format!("{} has none", pod["metadata"]["name"]))?;
            let address = std::net::SocketAddr::new(address.parse().unwrap(), 8080);
            calls.push(format!("busybox timeout 5 wget -qO- http://{address}"));
        }
        let callers = Vec::from_iter(pods.iter().filter(|pod| pod["metadata"]["labels"]["app"] == "daemon"));
        require(callers.len() == subnet_counts(admin).len(), "a node has no pod of the DaemonSet".to_owned())?;
        for caller in callers {
            let name = caller["metadata"]["name"].as_str().unwrap();
            let script = format!("evenkeel kubectl exec {name} -- sh -efc '{}'", calls.join("; "));
            admin.run(&script).success().map_err(|error| error.to_string())?;
        }
        Ok::<_, String>(())
    });
}

/// A controller and a worker that the released evenkeel has made, with workloads, and a spare host.
fn released_cluster() -> Cluster {
    let cluster = released::create(dual_stack_hosts(3), BUNDLE);
    let admin = cluster.node(1);
    let mut web = workload("Deployment", "web");
    web["spec"]["replicas"] = 2.into();
    let mut stateful = workload("Deployment", "stateful");
    let spec = &mut stateful["spec"]["template"]["spec"];
    spec["nodeSelector"] = json!({"kubernetes.io/hostname": "n2"});
    spec["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    apply_all(admin, &[web, service("web", "web"), workload("DaemonSet", "daemon"), stateful]);
    admin.recovers("evenkeel kubectl exec deploy/stateful -- cat /data/note");
    released::save_backup(&cluster);
    cluster
}

fn dual_stack_config() -> String {
    format!("{RELEASED_CONFIG}{DUAL_STACK}")
}

#[test]
fn a_released_cluster_is_upgraded_and_gets_ipv6_under_load() {
    scenarios!(
        released_cluster(),
        released::evenkeel_is_upgraded_under_load,
        released::memory_is_reserved_only_once_the_pods_fit,
        released::the_config_the_kubeconfig_and_the_volume_still_work,
        a_host_without_an_ipv6_address_stops_the_rollout,
        ipv6_is_added_with_no_failed_request,
        a_further_service_range_is_added_and_none_is_taken_out,
        released::the_token_still_works,
        long(a_backup_from_before_is_restored),
    );
}

fn a_host_without_an_ipv6_address_stops_the_rollout(cluster: &Cluster) {
    let [admin, worker] = [cluster.node(1), cluster.node(2)];
    let before = cluster.processes();
    let address = format!("{}/64 dev eth0", worker.host.ipv6_address());
    worker.sh(&format!("ip address del {address}"));
    let refusal = admin.try_with("apply", &dual_stack_config());
    worker.sh(&format!("ip address add {address} nodad; ip -6 route replace default via {SWITCH_V6}"));
    expect(refusal, 1, &["error: n2: ", "IPv6", "rolled back"]);
    assert_eq!((before.restarts(), subnet_counts(admin)), ([].into(), vec![1, 1]));
}

fn ipv6_is_added_with_no_failed_request(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = mark_nodes(admin);
    let script = "while true; do
        if busybox timeout 20 wget -qO /dev/null http://web; then echo ok; else echo failed at $(busybox date); fi
        sleep 0.1
    done";
    let clients = ["n1", "n2"].map(|node| {
        let mut client = pod(&format!("client-{node}"), BUSYBOX, script);
        client["spec"]["nodeName"] = node.into();
        client
    });
    admin.until_within(Timeout::Long, "evenkeel kubectl rollout status deploy/web --timeout 10s");
    admin.await_web();
    apply_all(admin, &clients);
    let logs = || ["n1", "n2"].map(|node| admin.until(&format!("evenkeel kubectl logs client-{node} | grep .")));
    logs();

    let plan = ["point of no return", "drained and registered again", "restart kubelet"];
    expect(admin.try_with("diff", &dual_stack_config()), 0, &plan);
    admin.roll_out(&dual_stack_config());
    assert_eq!((marks(admin), subnet_counts(admin)), (before, vec![2, 2]));
    await_second_family(admin);
    // They have no controller, so they have stayed, and have been calling all the time.
    let at_the_end = logs();
    for (index, log) in at_the_end.iter().enumerate() {
        assert_eq!(Vec::from_iter(log.lines().filter(|line| *line != "ok")), [""; 0], "on n{}", index + 1);
        eventually("the client to go on", || require(logs()[index].len() > log.len(), "it has stopped"));
        eprintln!("{} requests from n{}", log.lines().count(), index + 1);
    }
    admin.kubectl("delete pods client-n1 client-n2 --wait=false");

    let mut over_ipv6 = service("web6", "web");
    over_ipv6["spec"]["ipFamilies"] = json!(["IPv6"]);
    admin.apply(&over_ipv6.to_string());
    admin.until("evenkeel kubectl exec ds/daemon -- busybox timeout 5 wget -qO- http://web6");
    assert!(admin.kubectl("exec deploy/stateful -- cat /data/note").starts_with("released"));
    cluster.await_one_generation();
    expect(admin.run("evenkeel rollout undo --yes"), 2, &["network.podCIDRs", "for life"]);
}

fn a_further_service_range_is_added_and_none_is_taken_out(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = cluster.processes();
    admin.roll_out(&dual_stack_config().replace("'fd00:96::/112'", "'fd00:96::/112', 10.112.0.0/24"));
    let mut further = service("further", "web");
    further["spec"]["clusterIP"] = "10.112.0.7".into();
    // The API server learns of the ServiceCIDR through a watch.
    admin.apply_after_fault(&further.to_string());
    admin.until("evenkeel kubectl exec ds/daemon -- busybox timeout 5 wget -qO- http://10.112.0.7");
    assert_eq!(before.restarts(), [].into());
    expect(admin.try_with("apply", &dual_stack_config()), 2, &["Services keep their addresses"]);
}

fn a_backup_from_before_is_restored(cluster: &Cluster) {
    let admin = cluster.node(1);
    released::the_backup_still_works(cluster);
    assert_eq!(subnet_counts(admin), [1, 1]);
    assert_eq!(admin.kubectl("get servicecidrs -o 'jsonpath={..spec.cidrs[*]}'"), "10.96.0.0/12");
    admin.await_web();
    admin.roll_out(&dual_stack_config());
    await_second_family(admin);
}

/// Keeps the leader from creating a Node that it has deleted.
const NO_NEW_NODES: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-new-nodes}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [nodes]}]
  validations: [{expression: 'request.dryRun || !has(object.spec.podCIDRs)'}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-new-nodes}
spec: {policyName: no-new-nodes, validationActions: [Deny]}
";

#[test]
#[ignore = "a long variation: IPv4 is added to an IPv6 cluster, with a power cut at each step and a node that is off"]
fn an_ipv6_cluster_gets_ipv4_through_power_cuts() {
    let cluster = Cluster::create(dual_stack_hosts(3), IPV6_ONLY).grown_to(1, 2);
    let admin = cluster.node(1);
    let mut pinned = workload("Deployment", "pinned");
    pinned["spec"]["template"]["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "n1"});
    apply_all(admin, &[pinned, workload("DaemonSet", "daemon")]);
    admin.recovers("evenkeel kubectl rollout status deploy/pinned --timeout 10s");
    admin.kubectl("create pdb pinned --selector app=pinned --min-available 1");
    admin.apply(NO_NEW_NODES);
    let before = mark_nodes(admin);
    cluster.await_one_generation();
    cluster.node(3).host.power_off().unwrap();

    let cut_power_at = |phase: usize, state: NodeProgress, reason: &str| {
        let is_there = |view: &View| {
            let first = &view.nodes[0];
            view.rollout.as_ref().is_some_and(|rollout| rollout.phase == phase)
                && first.state == state
                && first.reason.as_deref().unwrap_or_default().contains(reason)
        };
        admin.await_rollout(&format!("n1 to be {state}"), is_there);
        for step in [Host::power_off, Host::power_on] {
            step(&admin.host).unwrap();
            step(&cluster.node(2).host).unwrap();
        }
    };
    let _apply = admin.start_with("apply", IPV6_FIRST);
    cut_power_at(0, NodeProgress::Changing, "");
    cut_power_at(1, NodeProgress::Draining, "cannot be evicted");
    admin.recovers("evenkeel kubectl delete pdb pinned --ignore-not-found");
    cut_power_at(1, NodeProgress::Registering, "no-new-nodes");
    assert_eq!(admin.recovers("evenkeel kubectl get node n1 --ignore-not-found"), "");
    admin.recovers("evenkeel kubectl delete validatingadmissionpolicybinding no-new-nodes --ignore-not-found");
    cut_power_at(1, NodeProgress::Changing, "");
    admin.await_rollout("n1 to be done", |view| view.nodes[0].state == NodeProgress::Done);
    admin.await_rollout("the end", |view| view.rollout.as_ref().is_some_and(|rollout| rollout.state == State::Done));
    assert_eq!(subnet_counts(admin), [2, 2, 1]);

    cluster.node(3).host.power_on().unwrap();
    cluster.await_one_generation();
    assert_eq!((marks(admin), subnet_counts(admin)), (before, vec![2, 2, 2]));
    await_second_family(admin);
}

#[test]
#[ignore = "a long variation: `up` adds IPv6 to a cluster of one node"]
fn a_single_node_gets_ipv6_and_keeps_its_pods_and_its_cordon() {
    let cluster = Cluster::create(dual_stack_hosts(1), "");
    let node = cluster.node(1);
    node.deploy_web();
    node.kubectl("cordon n1");
    let before = mark_nodes(node);
    let pods = || node.kubectl("get pods -l app=web -o 'jsonpath={..metadata.uid} {..restartCount} {..phase}'");
    let pods_before = pods();
    expect(node.try_with("up", DUAL_STACK), 0, &["It is not drained"]);
    assert_eq!((marks(node), subnet_counts(node), pods()), (before, vec![2], pods_before));
    node.kubectl("uncordon n1");
    node.apply(&workload("DaemonSet", "daemon").to_string());
    await_second_family(node);
}
