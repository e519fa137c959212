//! Admitting a node. [`admit`] decides it, and [`obstacles`] lists every reason for which it refuses.
//!
//! Before that, the controller has checked the join token with [`super::tokens::judge`], which gives the role.
//!
//! | module | decides |
//! |---|---|
//! | `validation` | which names, addresses, labels and taints a node may claim |
//! | [`offer`](mod@offer), `role_config` | which config, binaries and CAs it is given |
//! | `progress` | how its heartbeats move it from admitted to member |
//! | [`authorization`], `rate_limit` | what it may ask of the cluster afterwards, and how often |

pub mod authorization;
pub mod offer;
mod progress;
mod rate_limit;
mod role_config;
#[cfg(test)]
pub mod tests;
mod validation;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{Maintenance, Member, Membership, Phase, Role},
    node_api::{Application, Code, Refusal},
};
use evenkeel_config::{Config, Sha256};
use ipnet::Ipv4Net;

pub use self::{
    offer::{assets_for, binary_named, offer, spec_for_joiners, trust_for, trusted_by},
    progress::{catches_up, has_lost_address, sync},
    rate_limit::RateLimit,
    role_config::{components_for, config_for, document_for},
};
use crate::network::ranges::Ranges;

/// What admission must know of the cluster, apart from its membership.
pub struct AdmissionContext {
    pub generation: u64,
    pub config: Config,
    pub ranges: Ranges,
    /// Every Node object by its name, with its pod subnet.
    pub node_objects: Arc<BTreeMap<String, Option<Ipv4Net>>>,
}

/// A node that asks to join. Its token gave the role, and it proved the key.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    pub application: &'a Application,
    pub role: Role,
    pub key: Sha256,
}

/// Enters the applicant in the membership, where it holds its name, its address, a subnet and one use of its token.
pub fn admit(
    membership: &mut Membership,
    applicant: Applicant,
    context: &AdmissionContext,
    now: i64,
) -> Result<(), Refusal> {
    refuse(obstacles(membership, applicant, context)?)?;
    let Applicant { application, role, key } = applicant;
    let member = Member {
        id: application.id.clone(),
        identity: application.identity.clone(),
        role,
        key,
        phase: Phase::Admitted,
        pod_subnet: free_subnet(membership, context)
            .map_err(|diagnosis| Refusal { code: Code::Conflict, diagnosis })?,
        profile: application.profile.clone(),
        admitted_at: now,
        token: Some(application.token_secret.id.clone()),
        added_member: None,
        etcd_members: Default::default(),
        maintenance: Maintenance::Off,
        waiting: None,
        has_lost_address: false,
        is_behind: false,
        rollout_progress: Default::default(),
    };
    membership.members.insert(member.id.clone(), member);
    Ok(())
}

/// Every reason for which the applicant cannot be admitted now.
pub fn obstacles(
    membership: &Membership,
    applicant: Applicant,
    context: &AdmissionContext,
) -> Result<Vec<Diagnosis>, Refusal> {
    let Applicant { application: Application { id, identity, profile, generation, .. }, role, .. } = applicant;
    if let Some(removed) = membership.removed.get(id) {
        return Err(was_removed(&removed.identity.name));
    }
    if generation.is_some_and(|taken| taken != context.generation) {
        let outdated = Diagnosis::new("the cluster's config has changed since this host fetched it");
        return Ok(vec![outdated.hint("run `evenkeel join` again; the token is still usable")]);
    }
    let mut found = validation::identity(id, identity, context);
    found.extend(validation::profile(role, identity, profile, &context.config));
    found.extend(duplicates(membership, applicant.application, context));
    for controller in membership.controllers() {
        found.extend(validation::unreachable_endpoints(controller, role));
    }
    found.extend(free_subnet(membership, context).err());
    Ok(found)
}

/// The member that has this key, if any. A key that was removed is refused while its tombstone lasts.
pub fn holder_of(membership: &Membership, key: Sha256) -> Result<Option<&Member>, Refusal> {
    match membership.removed.values().find(|removed| removed.key == key) {
        Some(removed) => Err(was_removed(&removed.identity.name)),
        None => Ok(membership.members.values().find(|member| member.key == key)),
    }
}

pub fn member_with(membership: &Membership, key: Sha256) -> Result<&Member, Refusal> {
    let hint = "`evenkeel reset` wipes this host, and it can then join with a new token";
    holder_of(membership, key)?.ok_or_else(|| Code::Unknown.because("the cluster does not know this node").hint(hint))
}

fn was_removed(name: &str) -> Refusal {
    Code::Removed
        .because(format!("{name} has been removed from the cluster"))
        .hint("`evenkeel reset` wipes this host, and it can then join as a new node")
}

/// The member that an earlier try of the same join made, if any.
pub fn admitted_before<'a>(
    membership: &'a Membership,
    application: &Application,
    key: Sha256,
) -> Result<Option<&'a Member>, Refusal> {
    match holder_of(membership, key)? {
        Some(member) if (&member.id, &member.identity) != (&application.id, &application.identity) => {
            let message = format!("this node's key already belongs to {}", member.identity.name);
            Err(Code::Conflict.because(message).hint("never copy a node's state; `evenkeel reset` wipes it"))
        }
        member => Ok(member),
    }
}

/// The first obstacle, with the others as its details.
fn refuse(obstacles: Vec<Diagnosis>) -> Result<(), Refusal> {
    let mut obstacles = obstacles.into_iter();
    let Some(mut diagnosis) = obstacles.next() else { return Ok(()) };
    diagnosis.details.extend(obstacles.map(|other| format!("also, {}", other.message)));
    Err(Refusal { code: Code::Conflict, diagnosis })
}

fn duplicates(membership: &Membership, application: &Application, context: &AdmissionContext) -> Vec<Diagnosis> {
    let name = &application.identity.name;
    let address = application.identity.address;
    let mut found = Vec::new();
    for member in membership.members.values() {
        let other = &member.identity.name;
        let mut taken = |message: String, otherwise: &str| {
            let hint = if member.phase.is_leaving() {
                format!("{other} is leaving; try again once `evenkeel node list` no longer shows it")
            } else {
                format!("if that node is gone, run `evenkeel node remove {other}` on a controller; {otherwise}")
            };
            found.push(Diagnosis::new(message).hint(hint));
        };
        if other == name {
            taken(format!("the cluster already has a node named {name}"), "otherwise set `name` in a Node document");
        }
        if member.identity.address == address {
            let message = format!("the node {other} already has the address {address}");
            taken(message, "otherwise set `address` in a Node document");
        }
        if member.id == application.id {
            taken(format!("the node {other} already has this node's ID"), "otherwise run `evenkeel reset` here");
        }
    }
    if context.node_objects.contains_key(name) && membership.named(name).is_none() {
        let hint = format!("if it is a leftover, run `kubectl delete node {name}`; otherwise choose another name");
        found
            .push(Diagnosis::new(format!("Kubernetes already has a Node named {name}, which is no member")).hint(hint));
    }
    found
}

fn free_subnet(membership: &Membership, context: &AdmissionContext) -> Result<Ipv4Net, Diagnosis> {
    let Ranges { pods, node_prefix, .. } = context.ranges;
    let of_members = membership.members.values().map(|member| member.pod_subnet);
    let taken = of_members.chain(context.node_objects.values().flatten().copied());
    let taken: BTreeSet<_> = taken.map(|subnet| (subnet.network(), subnet.broadcast())).collect();
    // Both are in order, so one pass does: `reach` is the last address of all that begin before the candidate ends.
    let mut taken = taken.into_iter().peekable();
    let mut reach = None;
    let is_free = |subnet: &Ipv4Net| {
        while let Some((_, last)) = taken.next_if(|(first, _)| *first <= subnet.broadcast()) {
            reach = reach.max(Some(last));
        }
        reach < Some(subnet.network())
    };
    pods.subnets(node_prefix).into_iter().flatten().find(is_free).ok_or_else(|| {
        Diagnosis::new(format!("no pod subnet is free: every /{node_prefix} of {pods} belongs to a node"))
            .hint("remove a node; network.podCIDRs and network.nodeCIDRMaskSizes cannot change in a running cluster")
    })
}

fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// Adopts the pod subnet of a Node that its kubelet created before we could, because a Node's subnet is immutable.
pub fn adopt_subnet(
    membership: &mut Membership,
    member_id: &str,
    subnet: Ipv4Net,
    ranges: &Ranges,
) -> Result<(), Refusal> {
    let is_taken = membership.members.values().any(|other| other.id != member_id && overlap(other.pod_subnet, subnet));
    let Some(member) = membership.members.get_mut(member_id) else { return Ok(()) };
    if is_taken || !ranges.pods.contains(&subnet) || subnet.prefix_len() != ranges.node_prefix {
        let name = &member.identity.name;
        let message = format!("the Node {name} has the pod subnet {subnet}, which is not free for it");
        return Err(Code::Conflict.because(message).hint(format!("`kubectl delete node {name}` has it made again")));
    }
    member.pod_subnet = subnet;
    Ok(())
}
