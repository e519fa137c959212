//! A node's object in the Kubernetes API.

pub mod marks;
mod registration;

use std::time::Duration;

use evenkeel_api::{
    membership::{Member, Phase},
    node_object::{Readiness, Registered},
};
use evenkeel_config::Taint;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

pub use self::{
    marks::CONTROL_PLANE_LABEL,
    registration::{Registration, is_valid_taint, new_node},
};

/// A healthy kubelet whose Node is missing for longer has had it deleted.
pub const REGISTERS_WITHIN: Duration = Duration::from_secs(30);
/// Only the kubelet's registration sets it.
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

pub fn registered(node: &Value, dns_is_available: bool) -> Registered {
    Registered { readiness: readiness(node), pod_subnet: pod_subnet(node), dns_is_available }
}

pub fn is_registered(node: &Value) -> bool {
    node["metadata"]["labels"][HOSTNAME_LABEL].is_string()
}

/// Whether we still put this Node right. `node` is null if there is none, and a leaving member's stays so.
pub fn is_kept(node: &Value, member: &Member) -> bool {
    if node.is_null() { !member.phase.is_leaving() } else { member.phase <= Phase::Draining }
}

pub fn pod_subnet(node: &Value) -> Option<Ipv4Net> {
    node["spec"]["podCIDR"].as_str()?.parse().ok()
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

pub fn taint(taint: &Taint) -> Value {
    let mut object = json!({"key": taint.key, "effect": taint.effect});
    if let Some(value) = taint.value.as_ref().filter(|value| !value.is_empty()) {
        object["value"] = value.as_str().into();
    }
    object
}

fn taint_id(taint: &Value) -> String {
    format!("{}:{}", taint["key"].as_str().unwrap_or_default(), taint["effect"].as_str().unwrap_or_default())
}

fn readiness(node: &Value) -> Readiness {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let Some(ready) = conditions.find(|condition| condition["type"] == "Ready") else {
        return Readiness::NotReady("the kubelet has not reported yet".into());
    };
    match ready["message"].as_str().unwrap_or_default() {
        _ if ready["status"] == "True" => Readiness::Ready,
        // Several reasons come as a list in brackets.
        message if message.starts_with("container runtime network not ready") => Readiness::AwaitsNetwork,
        message => Readiness::NotReady(message.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_network_is_told_from_other_reasons() {
        let of = |message| {
            readiness(&json!({"status": {"conditions": [{"type": "Ready", "status": "False", "message": message}]}}))
        };
        assert_eq!(of("container runtime network not ready: NetworkReady=false"), Readiness::AwaitsNetwork);
        assert!(matches!(of("[PLEG is not healthy, container runtime network not ready]"), Readiness::NotReady(_)));
        assert!(matches!(readiness(&json!({})), Readiness::NotReady(_)));
    }
}
