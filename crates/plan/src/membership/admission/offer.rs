//! What a host is offered before it joins: its config, its binaries and the CAs to trust.

use std::{collections::BTreeMap, net::IpAddr};

use evenkeel_api::{
    assets::AssetSet,
    membership::{Membership, Role},
    node_api::{Code, Offer, OfferRequest, Refusal},
    record::generations::{Head, Spec},
};
use evenkeel_config::{Config, Node, Sha256};
use evenkeel_pki::{CertificateAuthority, Secrets};

use super::{config_for, document_for};

/// The generation that a joiner is to run, or why joins wait. `last_good` is that of `head`.
pub fn spec_for_joiners(head: &Head, last_good: Option<Spec>, is_rolling: bool) -> Result<Spec, &'static str> {
    match last_good {
        _ if is_rolling => Err("a rollout is under way; joins wait for its end"),
        Some(spec) if head.is_settled() => Ok(spec),
        Some(_) => Err("a change to the cluster's config is being verified; joins wait for the outcome"),
        None => Err("the cluster's first node has not passed its verification yet"),
    }
}

pub fn assets_for(role: Role, assets: &AssetSet) -> AssetSet {
    if role == Role::Worker { assets.for_worker() } else { assets.clone() }
}

/// The file name of the binary with this digest, if the role runs it.
pub fn binary_named(role: Role, assets: &AssetSet, sha256: Sha256) -> Option<String> {
    assets_for(role, assets).files().find(|(_, asset)| asset.sha256 == sha256).map(|(name, _)| name.into())
}

/// The certificates of the CAs that a node of this role trusts, in PEM.
pub fn trust_for(role: Role, secrets: &Secrets) -> Result<BTreeMap<CertificateAuthority, String>, evenkeel_pki::Error> {
    trusted_by(role).iter().map(|ca| Ok((*ca, secrets.trusted(*ca)?))).collect()
}

pub fn trusted_by(role: Role) -> &'static [CertificateAuthority] {
    match role {
        Role::Controller => &CertificateAuthority::ALL,
        Role::Worker => {
            &[CertificateAuthority::Kubernetes, CertificateAuthority::KubeletServing, CertificateAuthority::NodeApi]
        }
    }
}

/// The cluster's Node document with this name or one of these addresses.
pub(super) fn document_of<'a>(
    config: &'a Config,
    name: &str,
    addresses: &[IpAddr],
) -> Result<Option<&'a Node>, Refusal> {
    let is_meant = |node: &&Node| {
        node.name.as_deref() == Some(name) || node.addresses().iter().any(|address| addresses.contains(address))
    };
    let mut meant = config.nodes.iter().filter(is_meant);
    match (meant.next(), meant.next()) {
        (Some(_), Some(_)) => Err(Code::Conflict
            .because("two of the cluster's Node documents describe this host, by its name or its addresses")
            .hint("give the host a name and addresses that fit only one")),
        (only, _) => Ok(only),
    }
}

/// `caller` is the digest of the key that the host proved in the TLS handshake.
pub fn offer(
    membership: &Membership,
    (role, caller): (Role, Sha256),
    offer_request: &OfferRequest,
    (head, spec): (&Head, &Spec),
    secrets: &Secrets,
    now: i64,
) -> Result<Offer, Refusal> {
    // Anyone can claim a name, so a member's document, which can hold secrets, is shown to that member alone.
    let is_another_members = |node: &Node| {
        let mut others =
            membership.members.values().filter(|member| member.key != caller).map(|member| &member.identity);
        others.any(|other| {
            node.name.as_ref() == Some(&other.name) || other.addresses().iter().any(|it| node.addresses().contains(it))
        })
    };
    let free = spec.config.nodes.iter().filter(|node| !is_another_members(node)).cloned().collect();
    let free = Config { nodes: free, ..Config::default() };
    let document = document_of(&free, &offer_request.name, &offer_request.addresses)?;
    let document = document.map(|node| document_for(role, node));

    let assets = spec.assets.as_ref().ok_or_else(|| Code::Unavailable.because("the cluster has no binaries yet"))?;
    let serving = membership.controllers().into_iter().filter(|member| member.phase.serves());
    Ok(Offer {
        cluster_id: head.id.clone(),
        role,
        time: now,
        epoch: head.epoch,
        generation: head.generation,
        config: Config { cluster: config_for(role, &spec.config.cluster), nodes: document.into_iter().collect() },
        assets: assets_for(role, assets),
        trust: trust_for(role, secrets).map_err(|error| Code::Unavailable.because(error.to_string()))?,
        controllers: serving.map(Into::into).collect(),
        has_managed_firewall: false,
    })
}
