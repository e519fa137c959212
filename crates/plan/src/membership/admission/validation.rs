//! What a node may claim to be. Its name and addresses go into its certificates, so none may be anyone else's.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{ControlPlane, Identity, JOINING_TAINT, Member, Profile, Role},
};
use evenkeel_config::{Config, IpFamily, is_host_name, is_label_key, is_label_value};

use super::{AdmissionContext, offer::document_of};
use crate::{
    kubernetes::node_object::{CONTROL_PLANE_LABEL, is_in_domain, is_valid_taint},
    network::{overlay::can_be_a_host, ranges::range_holding},
};

/// In bytes of JSON. Every controller reads every profile.
const LARGEST_PROFILE: usize = 16 << 10;

/// Shortens and escapes untrusted text for a message.
fn shown(text: &str) -> String {
    format!("`{}`", text.chars().take(80).collect::<String>().escape_debug())
}

pub fn identity(id: &str, identity: &Identity, role: Role, context: &AdmissionContext) -> Vec<Diagnosis> {
    let mut found = Vec::new();
    if id.len() != 32 || !id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        found.push(Diagnosis::new(format!("{} is not a node's ID", shown(id))).hint("run `evenkeel reset` here"));
    }
    if let Some(fault) = name_fault(&identity.name, &context.config) {
        let message = format!("the name {} {fault}", shown(&identity.name));
        found.push(Diagnosis::new(message).hint("set another `name` in a Node document"));
    }
    found.extend(address(identity.address, &context.config));
    match (identity.secondary_address, context.config.cluster.network.secondary_family()) {
        (Some(address), Some(_)) => found.extend(secondary_address(address, role, &context.config)),
        (None, None) => {}
        _ => {
            let message = "the node must have one address in each of the cluster's families, and no other";
            found.push(Diagnosis::new(message).hint("join it with the cluster's release of evenkeel"));
        }
    }
    found
}

pub fn address(address: IpAddr, config: &Config) -> Option<Diagnosis> {
    let fault = address_fault(address, config.cluster.network.primary_family(), config);
    let fault = fault.or_else(|| extra_name_fault(address, config))?;
    Some(Diagnosis::new(format!("the address {address} {fault}")).hint("set another `address` in a Node document"))
}

/// The config need not have the second family yet, because in a rollout another node may be the first to get it.
pub fn secondary_address(address: IpAddr, role: Role, config: &Config) -> Option<Diagnosis> {
    let mut fault = address_fault(address, config.cluster.network.primary_family().other(), config);
    // Before a cluster has the second family, a controller is reached in it only by an extra name.
    if role == Role::Worker {
        fault = fault.or_else(|| extra_name_fault(address, config));
    }
    let message = format!("the address {address} {}", fault?);
    Some(Diagnosis::new(message).hint("set another `secondaryAddress` in a Node document"))
}

fn name_fault(name: &str, config: &Config) -> Option<&'static str> {
    let covers = |pattern: &String| match pattern.to_ascii_lowercase().strip_prefix("*.") {
        Some(domain) => name.split_once('.').is_some_and(|(_, rest)| rest == domain),
        None => pattern.eq_ignore_ascii_case(name),
    };
    let in_cluster_dns = is_in_domain(name, &format!("svc.{}", config.cluster.network.cluster_domain));
    if name.len() > 63 || !is_host_name(name) {
        Some("is not a host name of up to 63 lower-case letters, digits, dots and inner dashes")
    } else if is_in_domain(name, "localhost")
        || name == "kubernetes"
        || name.starts_with("kubernetes.")
        || in_cluster_dns
    {
        Some("is reserved")
    } else if config.cluster.api.extra_names.iter().any(covers) {
        Some("is the API server's, by api.extraNames")
    } else {
        None
    }
}

fn address_fault(address: IpAddr, family: IpFamily, config: &Config) -> Option<String> {
    if IpFamily::of(address) != family {
        return Some(format!("is not an {family} address"));
    }
    if !can_be_a_host(address) {
        return Some("cannot be reached by other nodes".into());
    }
    let network = &config.cluster.network;
    let range = range_holding(address, network)?;
    let of = if network.pod_cidrs.contains(&range) { "pods" } else { "Services" };
    Some(format!("is inside {range}, the cluster's range for {of}"))
}

fn extra_name_fault(address: IpAddr, config: &Config) -> Option<String> {
    let is_this = |name: &String| name.parse::<IpAddr>().is_ok_and(|extra| extra.to_canonical() == address);
    config.cluster.api.extra_names.iter().any(is_this).then(|| "is the API server's, by api.extraNames".into())
}

/// The rules for a profile that other nodes are to rely on.
pub fn profile(role: Role, identity: &Identity, profile: &Profile, config: &Config) -> Vec<Diagnosis> {
    let mut found = endpoints(role, identity, profile);
    found.extend(labels_and_taints(role, identity, profile, config));
    found
}

fn endpoints(role: Role, identity: &Identity, profile: &Profile) -> Vec<Diagnosis> {
    let mut found = Vec::new();
    if profile.endpoints.control_plane.is_some() != (role == Role::Controller) {
        let has = if role == Role::Controller { "must have" } else { "cannot have" };
        found.push(Diagnosis::new(format!("a {role} {has} a control plane")).hint("use a token for the other role"));
    }
    let elsewhere = profile.endpoints.all().into_iter().filter(|(_, at)| at.ip() != identity.address || at.port() == 0);
    found.extend(elsewhere.map(|(what, at)| {
        Diagnosis::new(format!("{what} would be at {at}, and other nodes look for it at {}", identity.address))
            .hint("remove the setting that moves it to another address")
    }));
    found
}

pub fn labels_and_taints(role: Role, identity: &Identity, profile: &Profile, config: &Config) -> Vec<Diagnosis> {
    if serde_json::to_vec(profile).is_ok_and(|json| json.len() > LARGEST_PROFILE) {
        let message = format!("the node's labels, taints and resolvers take more than {} KiB", LARGEST_PROFILE >> 10);
        return vec![Diagnosis::new(message).hint("set some of them with kubectl")];
    }
    let document = document_of(config, &identity.name, &identity.addresses()).ok().flatten();
    let mut found = Vec::new();
    for (key, value) in &profile.labels {
        let is_granted = role == Role::Controller || document.is_some_and(|node| node.labels.get(key) == Some(value));
        if !is_label_key(key) || !is_label_value(value) {
            found.push(Diagnosis::new(format!("{} is not a label", shown(&format!("{key}={value}")))));
        } else if is_privileged(key) && !is_granted {
            let hint = "remove it from this node's document, and set it with `kubectl label node`";
            found.push(Diagnosis::new(format!("a worker cannot give itself the label {key}")).hint(hint));
        }
    }
    let mut seen = BTreeSet::new();
    for taint in &profile.taints {
        if !is_valid_taint(taint) || taint.key == JOINING_TAINT || !seen.insert((&taint.key, taint.effect as u8)) {
            let message = format!("the taint {} is malformed, repeated or reserved", shown(&taint.key));
            found.push(Diagnosis::new(message).hint("remove it from this node's document"));
        }
    }
    found
}

/// Labels by which trusted workloads are steered to a node.
fn is_privileged(key: &str) -> bool {
    [CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master"].contains(&key)
        || key.split_once('/').is_some_and(|(domain, _)| is_in_domain(domain, "node-restriction.kubernetes.io"))
}

/// The endpoints of a controller that a joiner needs, and that are on loopback, as a cluster of one allows.
pub fn unreachable_endpoints(controller: &Member, joiner: Role) -> Vec<Diagnosis> {
    let Some(ControlPlane { api, etcd, etcd_peer }) = controller.profile.endpoints.control_plane else {
        return Vec::new();
    };
    let mut needed = vec![("API server", api)];
    if joiner == Role::Controller {
        needed.extend([("etcd", etcd), ("etcd peer port", etcd_peer)]);
    }
    let name = &controller.identity.name;
    let unreachable = |(what, at): (&str, SocketAddr)| {
        let hint = if at == etcd_peer {
            "a peer address cannot change, so this cluster can take workers only".into()
        } else {
            format!("remove that setting from the config, and run `evenkeel up -c FILE` on {name}")
        };
        Diagnosis::new(format!("the {what} of {name} is at {at}, a loopback address that no other node can reach"))
            .hint(hint)
    };
    needed.into_iter().filter(|(_, at)| at.ip().is_loopback()).map(unreachable).collect()
}
