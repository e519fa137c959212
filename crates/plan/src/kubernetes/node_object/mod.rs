//! A node's object in the Kubernetes API.

pub mod marks;
mod registration;
pub mod replacement;

use std::time::Duration;

use evenkeel_api::{
    membership::{Member, Phase},
    network_probe::DnsPolicies,
    node_object::{Readiness, Registered},
};
use evenkeel_config::Taint;
use ipnet::IpNet;
use serde_json::{Value, json};

pub use self::{
    marks::CONTROL_PLANE_LABEL,
    registration::{Registration, is_valid_taint, new_node},
};
use super::views::{self, Node};

/// A healthy kubelet whose Node is missing for longer has had it deleted.
pub const REGISTERS_WITHIN: Duration = Duration::from_secs(30);
/// Only the kubelet's registration sets it.
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

pub fn registered(node: &Node, has_cluster_dns: bool, dns_is_available: bool, dns_policies: DnsPolicies) -> Registered {
    let subnets = pod_subnets(node);
    Registered {
        readiness: readiness(node),
        pod_subnet: subnets.first().copied(),
        secondary_pod_subnet: subnets.get(1).copied(),
        dns_policies,
        dns_is_available,
        has_cluster_dns,
        pressure: pressure(node),
    }
}

/// Whether Kubernetes has lost contact with the node's kubelet.
pub fn is_unreachable(node: &views::Schedulability) -> bool {
    node.taints.iter().any(|taint| taint.key == "node.kubernetes.io/unreachable")
}

pub fn is_registered(node: &Node) -> bool {
    node.metadata.labels.contains_key(HOSTNAME_LABEL)
}

/// Whether we still create or repair this member's Node. That of a leaving member is not created again.
pub fn is_managed(node: Option<&Node>, member: &Member) -> bool {
    match node {
        Some(_) => member.phase <= Phase::Draining,
        None => !member.phase.is_leaving(),
    }
}

pub fn pod_subnets(node: &Node) -> Vec<IpNet> {
    node.spec.subnets().iter().filter_map(|subnet| subnet.parse().ok()).collect()
}

/// The `InternalIP`s of a member's Node. Its kubelet announces only those of the families in which it has a subnet.
fn internal_ips(member: &Member) -> Vec<Value> {
    let addresses = member.identity.addresses().into_iter().take(member.pod_subnets().len());
    addresses.map(|address| json!({"type": "InternalIP", "address": address})).collect()
}

pub(crate) fn is_in_domain(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether the NodeRestriction admission plugin lets a kubelet set this label on its own Node.
fn kubelet_may_set(key: &str) -> bool {
    const WELL_KNOWN: [&str; 10] = [
        HOSTNAME_LABEL,
        "kubernetes.io/arch",
        "kubernetes.io/os",
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/zone",
        "beta.kubernetes.io/arch",
        "beta.kubernetes.io/instance-type",
        "beta.kubernetes.io/os",
        "failure-domain.beta.kubernetes.io/region",
        "failure-domain.beta.kubernetes.io/zone",
    ];
    let is_in = |domains: [&str; 2]| {
        key.split_once('/').is_some_and(|(prefix, _)| domains.iter().any(|domain| is_in_domain(prefix, domain)))
    };
    !is_in(["kubernetes.io", "k8s.io"])
        || is_in(["kubelet.kubernetes.io", "node.kubernetes.io"])
        || WELL_KNOWN.contains(&key)
}

/// A configured taint, as Kubernetes writes it.
pub fn taint(taint: &Taint) -> Value {
    json!(views::Taint::from(taint))
}

/// The kubelet refuses pods for as long as it reports the condition, which is a little longer than the shortage lasts.
fn pressure(node: &Node) -> Option<String> {
    let kinds = [
        ("DiskPressure", "disk space or inodes", "all but critical pods"),
        ("PIDPressure", "process IDs", "all but critical pods"),
        ("MemoryPressure", "memory", "BestEffort pods"),
    ];
    let holds = |kind: &str| node.status.conditions.iter().any(|found| found.kind == kind && found.status == "True");
    let (kind, resource, refused) = kinds.into_iter().find(|(kind, ..)| holds(kind))?;
    Some(format!("the node has {kind}: it is short of {resource}, so the kubelet evicts pods, and refuses {refused}"))
}

fn readiness(node: &Node) -> Readiness {
    let Some(ready) = node.status.conditions.iter().find(|condition| condition.kind == "Ready") else {
        return Readiness::NotReady("the kubelet has not reported yet".into());
    };
    if ready.status == "True" {
        return Readiness::Ready;
    }
    match ready.message.as_deref().unwrap_or_default() {
        // Several reasons come as a list in brackets.
        message if message.starts_with("container runtime network not ready") => Readiness::AwaitsNetwork,
        message => Readiness::NotReady(message.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::views::tests::view;

    #[test]
    fn each_kind_of_pressure_counts_while_the_kubelet_reports_it() {
        for kind in ["DiskPressure", "MemoryPressure", "PIDPressure"] {
            let of = |status| {
                let conditions = json!([{"type": "Ready", "status": "True"}, {"type": kind, "status": status}]);
                registered(&view(&json!({"status": {"conditions": conditions}})), true, true, DnsPolicies::default())
                    .pressure
            };
            assert!(of("True").unwrap().contains(kind));
            assert_eq!([of("False"), of("Unknown")], [None, None]);
        }
    }

    #[test]
    fn a_missing_network_is_told_from_other_reasons() {
        let of = |message| {
            let ready = json!({"type": "Ready", "status": "False", "message": message});
            readiness(&view(&json!({"status": {"conditions": [ready]}})))
        };
        assert_eq!(of("container runtime network not ready: NetworkReady=false"), Readiness::AwaitsNetwork);
        assert!(matches!(of("[PLEG is not healthy, container runtime network not ready]"), Readiness::NotReady(_)));
        assert!(matches!(readiness(&Node::default()), Readiness::NotReady(_)));
    }
}
