//! Rules and links that something else removes come back, with an Event and a count.

use evenkeel_config::Component::KubeProxy;
use serde_json::Value;

use crate::{
    cluster::Cluster,
    harness::{Node, STATE},
    servers,
    wait::{recovers, require},
};

/// The worker's own call to its server, through the Service.
fn service_call(cluster: &Cluster) -> String {
    let address = cluster.node(1).recovers("evenkeel kubectl get service server-n2 -o 'jsonpath={.spec.clusterIP}'");
    format!("curl -sSf --max-time 1 http://{address}")
}

pub fn repairs(node: &Node, kind: &str) -> u32 {
    let line = node.recovers(&format!("evenkeel metrics | grep -F 'evenkeel_repairs_total{{kind=\"{kind}\"}}'"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[track_caller]
fn await_event(cluster: &Cluster, reason: &str, words: &str) {
    let selector = format!("involvedObject.name=n2,reason={reason}");
    cluster.node(1).recovers(&format!("evenkeel kubectl get events --field-selector {selector} | grep -F '{words}'"));
}

/// Each is repaired, counted, and leaves the worker's Service working.
#[track_caller]
fn is_repaired(cluster: &Cluster, kind: &str, faults: &[&str]) {
    let worker = cluster.node(2);
    let call = service_call(cluster);
    for fault in faults {
        let before = repairs(worker, kind);
        worker.sh(fault);
        recovers(&format!("a repair after `{fault}`"), || require(repairs(worker, kind) > before, "none is counted"));
        worker.recovers(&call);
    }
}

/// Runs the fault, and waits until a new kube-proxy has written its rules.
#[track_caller]
fn restarts_kube_proxy(cluster: &Cluster, fault: &str) {
    let worker = cluster.node(2);
    let before = await_watched_kube_proxy(worker);
    worker.sh(fault);
    await_new_kube_proxy(worker, before);
    worker.recovers(&service_call(cluster));
}

#[track_caller]
fn await_new_kube_proxy(node: &Node, old: u32) {
    node.await_status("a new kube-proxy", |now| now.of(KubeProxy).pid.is_some_and(|new| new != old));
    node.recovers(
        "curl -sf 127.0.0.1:10249/metrics | grep -E '^kubeproxy_sync_proxy_rules_last_timestamp_seconds.* [1-9]'",
    );
    await_watched_kube_proxy(node);
}

/// Until the agent has seen its rules whole, damage passes for its start. Returns its PID.
#[track_caller]
pub fn await_watched_kube_proxy(node: &Node) -> u32 {
    let status = node.await_status("kube-proxy to be healthy", |now| now.of(KubeProxy).healthy);
    let pid = status.of(KubeProxy).pid.unwrap();
    node.recovers(&format!(r#"grep '"pid":{pid},"has_written":true' /run/evenkeel/agent/kube-proxy.json"#));
    pid
}

/// The name of the host's end of the link of the worker's server.
fn servers_link(cluster: &Cluster) -> String {
    let index = cluster.node(1).recovers("evenkeel kubectl exec ds/server-n2 -- cat /sys/class/net/eth0/iflink");
    cluster.node(2).sh(&format!("basename $(dirname $(grep -lx {index} /sys/class/net/*/ifindex))"))
}

pub fn flushed_rules_come_back(cluster: &Cluster) {
    restarts_kube_proxy(cluster, "nft flush ruleset");
    // A sole controller learns in another way that the API answers.
    let controller = cluster.node(1);
    let before = await_watched_kube_proxy(controller);
    controller.sh("nft flush ruleset");
    await_new_kube_proxy(controller, before);
    servers::await_sound(cluster);
    await_event(cluster, "RulesRepaired", "the table ip kube-proxy was deleted");
    await_event(cluster, "RulesRepaired", "table ip evenkeel again");
    assert!(repairs(cluster.node(2), "rules") >= 2);
}

pub fn kube_proxys_table_is_repaired_when_others_change_it_and_only_then(cluster: &Cluster) {
    let worker = cluster.node(2);
    let before = worker.pid(KubeProxy);
    let has_chain = "nft list table ip kube-proxy | grep 'chain service-.*default/passing/'";
    cluster.node(1).kubectl("expose service server-n2 --name passing --port 80 --target-port 8080");
    worker.until(has_chain);
    cluster.node(1).kubectl("delete service passing");
    worker.until("! nft list map ip kube-proxy service-ips | grep default/passing/");
    servers::await_sound(cluster);
    assert_eq!(worker.pid(KubeProxy), before);

    restarts_kube_proxy(cluster, "nft flush chain ip kube-proxy services");
    restarts_kube_proxy(cluster, "nft flush map ip kube-proxy service-ips");
    restarts_kube_proxy(cluster, "(echo flush ruleset; nft list table ip kube-proxy) > saved; nft -f saved");
    await_event(cluster, "RulesRepaired", "the table ip kube-proxy was replaced");
    servers::await_sound(cluster);
}

pub fn rules_that_were_flushed_while_no_agent_ran_come_back(cluster: &Cluster) {
    restarts_kube_proxy(cluster, "systemctl stop evenkeel; nft flush ruleset; systemctl start evenkeel");
    servers::await_sound(cluster);
}

pub fn rules_come_back_while_the_api_is_away(cluster: &Cluster) {
    let (controller, worker) = (cluster.node(1), cluster.node(2));
    let call = service_call(cluster);
    let before = worker.pid(KubeProxy);
    controller.sh("evenkeel stop kube-apiserver");
    // A new agent knows at once that the API is away, and copies the table in its first check.
    worker.sh("systemctl restart evenkeel");
    recovers("the worker to check kube-proxy's rules", || {
        let status: Value = serde_json::from_str(&worker.run("evenkeel status -o json").stdout).unwrap_or_default();
        let conditions = status["conditions"].as_array().cloned().unwrap_or_default();
        require(conditions.iter().any(|it| it["name"] == "kube-proxy-repair" && it["state"] == "done"), status)
    });
    worker.sh("nft flush ruleset");
    worker.recovers(&call);
    worker.recovers(&format!("curl -sSf --max-time 1 http://{}:{}", worker.host.address(), servers::HOST_PORT));
    worker.sh("nft flush table ip kube-proxy");
    worker.recovers(&call);
    worker.sh(&format!("kill -0 {before}"));

    controller.sh("evenkeel start kube-apiserver");
    await_new_kube_proxy(worker, before);
    await_event(cluster, "RulesRepaired", "lost its rules; its last copy serves");
    servers::await_sound(cluster);
}

pub fn running_pods_are_attached_to_a_new_bridge(cluster: &Cluster) {
    let worker = cluster.node(2);
    let container = "get pods -l app=server,node=n2 -o 'jsonpath={..containerID}'";
    let before = cluster.node(1).kubectl(container);
    let mac = worker.sh("cat /sys/class/net/cni0/address");
    let veth = servers_link(cluster);
    worker.sh("ip link add veth0d0c4e70 type veth peer name foreign");
    is_repaired(
        cluster,
        "network",
        &[
            "ip link delete cni0",
            "ip link set cni0 down",
            "ip -4 address flush dev cni0",
            "ip route flush dev cni0",
            &format!("ip link set {veth} nomaster"),
            &format!("ip link set {veth} down"),
            &format!("ip link set {veth} type bridge_slave hairpin off"),
            "echo 0 > /proc/sys/net/ipv4/conf/eth0/forwarding",
            "ip link delete flannel.1",
        ],
    );
    servers::await_sound(cluster);
    assert_eq!(cluster.node(1).kubectl(container), before);
    assert_eq!(worker.sh("cat /sys/class/net/cni0/address"), mac);
    worker.sh("test ! -e /sys/class/net/veth0d0c4e70/master; ip link delete veth0d0c4e70");
    await_event(cluster, "NetworkRepaired", "repaired cni0, and had to create it");
    await_event(cluster, "NetworkRepaired", "repaired the overlay");
}

pub fn a_pod_whose_link_is_deleted_gets_a_new_sandbox(cluster: &Cluster) {
    let pod = servers::pod_on(cluster, 2);
    is_repaired(cluster, "network", &[&format!("ip link delete {}", servers_link(cluster))]);
    servers::await_sound(cluster);
    assert_eq!(servers::pod_on(cluster, 2), pod);
    await_event(cluster, "NetworkRepaired", &format!("the link of the pod default/{pod} was deleted"));
}

pub fn a_damaged_file_is_set_aside_and_a_repeated_repair_is_one_event(cluster: &Cluster) {
    let worker = cluster.node(2);
    let file = format!("{STATE}/config/kube-proxy.kubeconfig");
    for _ in 0..2 {
        worker.sh(&format!("echo damaged > {file}"));
        worker.recovers(&format!("grep clusters {file}"));
    }
    worker.sh(&format!("grep -x damaged {STATE}/evenkeel-set-aside/*/config/kube-proxy.kubeconfig"));
    let events = "evenkeel kubectl get events --field-selector involvedObject.name=n2,reason=FileRepaired";
    let counts = format!("{events} -o custom-columns=COUNT:.count,MESSAGE:.message | grep -F {file}");
    recovers("one Event that counts both", || {
        let found = cluster.node(1).recovers(&counts);
        require(found.lines().count() == 1 && found.starts_with("2 "), found)
    });
}
