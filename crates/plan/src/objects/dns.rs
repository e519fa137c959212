//! CoreDNS: its objects, where it may run, and when it gets a second replica.

use std::net::{IpAddr, Ipv4Addr};

use evenkeel_config::{Cluster, Component, Taint};
use serde_json::{Value, json};

use super::{DNS_DEPLOYMENT, NAMESPACE, binding, named, unprivileged};
use crate::{
    drain::{is_cordoned, is_ready},
    ranges::Ranges,
    roster::{JOINING_TAINT, Phase, Roster},
};

/// On each of its pods.
pub const LABEL: (&str, &str) = ("k8s-app", "kube-dns");
/// On the Deployment, once it has been given its second replica.
const SPREAD: &str = "evenkeel/spread";
/// By this label a ReplicaSet knows its pods.
const TEMPLATE_HASH: &str = "pod-template-hash";
/// Holds that label's value on a pod that a drain has taken from its ReplicaSet.
const RELEASED: &str = "evenkeel/released-from";
const NOT_READY: &str = "node.kubernetes.io/not-ready";
/// Kubernetes' limit for a pod.
const MOST_RESOLVERS: usize = 3;

pub(super) struct Dns<'a> {
    image: &'a str,
    address: Ipv4Addr,
    domain: &'a str,
    /// With none, forwarding would loop back to CoreDNS.
    resolvers: &'a [IpAddr],
    /// The operator has told every kubelet where the resolvers are listed.
    uses_kubelets_resolvers: bool,
    /// A cluster whose only node is tainted still needs DNS.
    taints: &'a [Taint],
}

impl<'a> Dns<'a> {
    /// It follows the longest-serving controller, so that other nodes come and go without a rollout.
    pub(super) fn of(roster: &'a Roster, cluster: &'a Cluster, image: &'a str) -> Option<Self> {
        let profile = &roster.controllers().into_iter().find(|member| member.phase.serves())?.profile;
        let kubelet = cluster.components.get(&Component::Kubelet);
        Some(Self {
            image,
            address: Ranges::of(&cluster.network).ok()?.dns_service(),
            domain: &cluster.network.cluster_domain,
            resolvers: &profile.resolvers,
            uses_kubelets_resolvers: kubelet.is_some_and(|kubelet| {
                kubelet.config.contains_key("resolvConf") || kubelet.args.contains_key("--resolv-conf")
            }),
            taints: &profile.taints,
        })
    }
}

fn tolerations(taints: &[Taint]) -> Vec<Value> {
    let for_a_while =
        |key, seconds| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    let mut tolerations = vec![
        // So that it is already placed when the first node becomes ready.
        json!({"key": NOT_READY, "operator": "Exists", "effect": "NoSchedule"}),
        json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}),
        json!({"key": "CriticalAddonsOnly", "operator": "Exists"}),
        for_a_while(NOT_READY, 30),
        // The node has by then been silent for the controller manager's whole grace period.
        for_a_while("node.kubernetes.io/unreachable", 5),
    ];
    let own = taints.iter().filter(|taint| ![JOINING_TAINT, "node.kubernetes.io/unschedulable"].contains(&&*taint.key));
    tolerations.extend(own.map(|taint| json!({"key": taint.key, "operator": "Exists", "effect": taint.effect})));
    tolerations
}

/// It uses only what every CoreDNS from 1.8 on accepts.
fn corefile(dns: &Dns) -> String {
    let zones = format!("kubernetes {} in-addr.arpa ip6.arpa", dns.domain);
    let mut lines = vec!["errors", "health {", "    lameduck 5s", "}", "ready", "prometheus :9153"];
    let opening = format!("{zones} {{");
    lines.extend([&opening, "    pods insecure", "    ttl 30"]);
    if !dns.resolvers.is_empty() {
        lines.extend(["    fallthrough in-addr.arpa ip6.arpa", "}", "forward . /etc/resolv.conf", "loop"]);
    } else {
        lines.push("}");
    }
    lines.extend(["cache 30", "reload", "loadbalance"]);
    format!(".:53 {{\n    {}\n}}\n", lines.join("\n    "))
}

pub(super) fn objects(dns: &Dns) -> Vec<Value> {
    let labels = json!({LABEL.0: LABEL.1});
    let labelled = |name| json!({"name": name, "namespace": NAMESPACE, "labels": labels});
    let ports = [("dns", 53, "UDP"), ("dns-tcp", 53, "TCP"), ("metrics", 9153, "TCP")];
    let ports =
        |field: &str| ports.map(|(name, port, protocol)| json!({"name": name, field: port, "protocol": protocol}));
    let container = json!({
        "name": "coredns",
        "image": dns.image,
        "imagePullPolicy": "Never",
        "args": ["-conf", "/etc/coredns/Corefile"],
        "ports": ports("containerPort"),
        "resources": {"requests": {"cpu": "100m", "memory": "70Mi"}},
        "securityContext": unprivileged(),
        "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns", "readOnly": true}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 10},
        "livenessProbe": {"httpGet": {"path": "/health", "port": 8080}, "initialDelaySeconds": 60, "timeoutSeconds": 5, "failureThreshold": 5},
    });
    let apart = json!({
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": labels},
        "matchLabelKeys": [TEMPLATE_HASH],
    });
    let mut pod = json!({
        "serviceAccountName": "coredns",
        "priorityClassName": "system-cluster-critical",
        "dnsPolicy": "Default",
        "tolerations": tolerations(dns.taints),
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}},
        "securityContext": {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "53"}]},
        "containers": [container],
        "volumes": [{"name": "config", "configMap": {"name": "coredns"}}],
    });
    if !dns.resolvers.is_empty() && !dns.uses_kubelets_resolvers {
        // The node that it lands on may have none that a pod can reach.
        pod["dnsPolicy"] = "None".into();
        pod["dnsConfig"] = json!({"nameservers": dns.resolvers.iter().take(MOST_RESOLVERS).collect::<Vec<_>>()});
    }
    let watch = ["list", "watch"];
    vec![
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": named("coredns")}),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": {"name": "system:coredns"},
            "rules": [
                {"apiGroups": [""], "resources": ["endpoints", "namespaces", "pods", "services"], "verbs": watch},
                {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": watch},
            ],
        }),
        binding(
            "system:coredns",
            "system:coredns",
            json!({"kind": "ServiceAccount", "name": "coredns", "namespace": NAMESPACE}),
        ),
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": named("coredns"), "data": {"Corefile": corefile(dns)}}),
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": labelled("kube-dns"),
            "spec": {"clusterIP": dns.address, "selector": labels, "ports": ports("port")},
        }),
        // It names no count of replicas, so that the operator can scale it.
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": labelled(DNS_DEPLOYMENT),
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        }),
    ]
}

/// Whether a new DNS pod with this spec could start on the Node.
pub fn can_run_on(node: &Value, pod_spec: &Value) -> bool {
    let is_tolerated = |taint: &Value| {
        let covers = |toleration: &Value| {
            ["key", "effect"].iter().all(|field| toleration[field].is_null() || toleration[field] == taint[field])
        };
        taint["effect"] == "PreferNoSchedule" || pod_spec["tolerations"].as_array().into_iter().flatten().any(covers)
    };
    is_ready(node) && !is_cordoned(node) && node["spec"]["taints"].as_array().into_iter().flatten().all(is_tolerated)
}

#[derive(Debug, PartialEq)]
pub enum Spread {
    /// A merge patch for the Deployment.
    Now(Value),
    /// A new member is about to lose its joining taint. Until then both replicas would land on one node.
    Soon,
    No,
}

/// Whether it has yet to be given a second replica. That happens once: from then on the count is the operator's.
pub fn may_spread(deployment: &Value, roster: &Roster) -> bool {
    deployment["metadata"]["annotations"][SPREAD].is_null()
        && roster.members.values().filter(|member| member.phase == Phase::Member).count() > 1
}

pub fn spread(deployment: &Value, roster: &Roster, nodes: &[Value]) -> Spread {
    let is_member = |node: &&Value| {
        let member = node["metadata"]["name"].as_str().and_then(|name| roster.named(name));
        member.is_some_and(|member| member.phase == Phase::Member)
    };
    let is_joining = |node: &Value| {
        node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == JOINING_TAINT)
    };
    let places =
        nodes.iter().filter(is_member).filter(|node| can_run_on(node, &deployment["spec"]["template"]["spec"]));
    if !may_spread(deployment, roster) {
        Spread::No
    } else if places.count() > 1 {
        let replicas = &deployment["spec"]["replicas"];
        Spread::Now(json!({
            "metadata": {"resourceVersion": deployment["metadata"]["resourceVersion"], "annotations": {SPREAD: "true"}},
            "spec": {"replicas": if *replicas == 1 { json!(2) } else { replicas.clone() }},
        }))
    } else if nodes.iter().filter(is_member).any(is_joining) {
        Spread::Soon
    } else {
        Spread::No
    }
}

/// The merge patch that takes a pod from its ReplicaSet, and leaves it in the Service.
pub fn release(pod: &Value) -> Option<Value> {
    move_label(pod, TEMPLATE_HASH, RELEASED)
}

/// The merge patch that gives a released pod back. The ReplicaSet then ends the one that it has too many.
pub fn give_back(pod: &Value) -> Option<Value> {
    move_label(pod, RELEASED, TEMPLATE_HASH)
}

fn move_label(pod: &Value, from: &str, to: &str) -> Option<Value> {
    pod["metadata"]["labels"][from].as_str().map(|value| json!({"metadata": {"labels": {from: null, to: value}}}))
}

#[cfg(test)]
mod tests;
