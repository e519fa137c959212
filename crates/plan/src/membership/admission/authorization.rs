//! What a member may ask of the cluster.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{
    membership::{Member, Phase, Role},
    node_api::{Code, NodeRequest, ProbeRequest, Refusal},
};
use evenkeel_pki::Secrets;

use crate::components::render::credentials::worker_certificates;

const HELPER_PREFIX: &str = "localhost/evenkeel/helper:";

fn forbidden(member: &Member, why: &str) -> Refusal {
    Code::Forbidden.because(format!("{} {why}", member.identity.name))
}

/// Past its drain, a node gets nothing that would outlast its removal.
pub fn is_staying(member: &Member) -> Result<(), Refusal> {
    if member.phase > Phase::Draining { Err(forbidden(member, "is leaving the cluster")) } else { Ok(()) }
}

/// A controller that is still joining passes too: it needs the secrets to get any further.
pub fn is_controller(member: &Member) -> Result<(), Refusal> {
    if member.role != Role::Controller {
        return Err(forbidden(member, "is a worker, and only a controller may do this").hint("run it on a controller"));
    }
    is_staying(member)
}

/// Only a serving controller may change the cluster, or read its config and tokens.
pub fn require_serving_controller(member: &Member) -> Result<(), Refusal> {
    is_controller(member)?;
    if !member.phase.serves() {
        return Err(forbidden(member, "has not finished joining").hint("wait for that, or use another controller"));
    }
    Ok(())
}

pub fn may_request(member: &Member, node_request: &NodeRequest) -> Result<(), Refusal> {
    let is_for_itself =
        node_request.node == member.identity.name && node_request.id.as_ref().is_none_or(|id| *id == member.id);
    if is_for_itself { Ok(()) } else { require_serving_controller(member) }
}

/// The probe tolerates every taint and can use the host's network, so it runs nothing but our helper.
pub fn may_probe(member: &Member, order: &ProbeRequest) -> Result<(), Refusal> {
    is_staying(member)?;
    let is_tag = |tag: &str| {
        (1..=128).contains(&tag.len()) && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    match order.image.strip_prefix(HELPER_PREFIX) {
        Some(tag) if is_tag(tag) => Ok(()),
        _ => Err(Code::Invalid.because(format!("a probe runs only an image named {HELPER_PREFIX}TAG"))),
    }
}

/// A kubelet that finds no Node can make one with any pod subnet, so certificates wait until we have made it.
/// `exists` is absent
/// when the API server does not say, which holds up no member's renewal.
pub fn has_node(member: &Member, exists: Option<bool>) -> Result<(), Refusal> {
    let name = &member.identity.name;
    match exists {
        Some(false) => Err(Code::Conflict.because(format!("{name} gets no certificates before its Node is made"))),
        None if member.phase.is_joining() => {
            Err(Code::Unavailable.because(format!("the API server does not say whether {name} has a Node")))
        }
        _ => Ok(()),
    }
}

/// Signs a worker's certificates. It chooses their keys, and nothing else.
pub fn certificates(
    member: &Member,
    public_keys: &BTreeMap<String, String>,
    secrets: &Secrets,
    lifetime: Duration,
    now: i64,
) -> Result<BTreeMap<String, String>, Refusal> {
    is_staying(member)?;
    if member.role != Role::Worker {
        return Err(forbidden(member, "is a controller, and signs its own certificates"));
    }
    let specs = BTreeMap::from_iter(worker_certificates(&member.id, &member.identity, lifetime));
    let mut signed = BTreeMap::new();
    for (name, public_key) in public_keys {
        let Some(spec) = specs.get(name.as_str()) else {
            let names = Vec::from_iter(specs.keys().copied()).join(", ");
            return Err(forbidden(member, &format!("can have certificates only for {names}")));
        };
        let signer = secrets.ca(spec.ca).map_err(|error| Code::Unavailable.because(error.to_string()))?;
        let certificate = spec
            .sign(&signer.active, public_key, now)
            .map_err(|error| Code::Invalid.because(format!("cannot sign {name}: {error}")))?;
        signed.insert(name.clone(), certificate);
    }
    Ok(signed)
}
