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
use evenkeel_config::{Config, IpFamily, Sha256, ranges_overlap};
use ipnet::IpNet;

pub use self::{
    offer::{assets_for, binary_named, offer, spec_for_joiners, trust_for, trusted_by},
    progress::{catches_up, has_lost_address, has_new_secondary_address, sync},
    rate_limit::RateLimit,
    role_config::{components_for, config_for, document_for},
};
use crate::network::ranges::{PodRange, Ranges};

/// What admission must know of the cluster, apart from its membership.
pub struct AdmissionContext {
    pub generation: u64,
    pub config: Config,
    pub ranges: Ranges,
    /// Every Node object by its name, with its pod subnets.
    pub node_objects: Arc<BTreeMap<String, Vec<IpNet>>>,
}

/// A node that asks to join. Its token gave the role, and it proved the key.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    pub application: &'a Application,
    pub role: Role,
    pub key: Sha256,
}

/// Enters the applicant in the membership, where it holds its name, its addresses, a subnet of each family and one
/// use of its token.
pub fn admit(
    membership: &mut Membership,
    applicant: Applicant,
    context: &AdmissionContext,
    now: i64,
) -> Result<(), Refusal> {
    refuse(obstacles(membership, applicant, context)?)?;
    let Applicant { application, role, key } = applicant;
    let (pod_subnet, secondary_pod_subnet) =
        free_subnets(membership, context).map_err(|diagnosis| Refusal { code: Code::Conflict, diagnosis })?;
    let member = Member {
        id: application.id.clone(),
        identity: application.identity.clone(),
        role,
        key,
        phase: Phase::Admitted,
        pod_subnet,
        secondary_pod_subnet,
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
    let mut found = validation::identity(id, identity, role, context);
    found.extend(validation::profile(role, identity, profile, &context.config));
    found.extend(duplicates(membership, applicant.application, context));
    for controller in membership.controllers() {
        found.extend(validation::unreachable_endpoints(controller, role));
    }
    found.extend(free_subnets(membership, context).err());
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
    // The secondary address may have changed between two tries, and a heartbeat brings that up to date.
    let is_same_node = |Member { id, identity, .. }: &Member| {
        *id == application.id
            && identity.name == application.identity.name
            && identity.address == application.identity.address
    };
    match holder_of(membership, key)? {
        Some(member) if !is_same_node(member) => {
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
        if let Some(address) = application.identity.secondary_address
            && member.identity.secondary_address == Some(address)
        {
            let message = format!("the node {other} already has the address {address}");
            taken(message, "otherwise set `secondaryAddress` in a Node document");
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

/// A joiner's subnet of the primary family, and of the secondary one if the cluster has that.
fn free_subnets(membership: &Membership, context: &AdmissionContext) -> Result<(IpNet, Option<IpNet>), Diagnosis> {
    let free = |pods: &PodRange| free_subnet(membership, context.node_objects.values().flatten().copied(), *pods);
    let pods = &context.ranges.pods;
    Ok((free(&pods[0])?, pods.get(1).map(free).transpose()?))
}

/// The first subnet of a pod range that overlaps none of a member, and none of those that Node objects have.
pub fn free_subnet(
    membership: &Membership,
    of_node_objects: impl IntoIterator<Item = IpNet>,
    PodRange { range: pods, node_prefix }: PodRange,
) -> Result<IpNet, Diagnosis> {
    let taken = membership.members.values().flat_map(Member::pod_subnets).chain(of_node_objects);
    let taken: BTreeSet<_> = taken.map(|subnet| (subnet.network(), subnet.broadcast())).collect();
    // Both are in order, so one pass does: `reach` is the last address of all that begin before the candidate ends.
    // All of IPv4 sorts before IPv6, so the other family's subnets are in nobody's way.
    let mut taken = taken.into_iter().peekable();
    let mut reach = None;
    let is_free = |subnet: &IpNet| {
        while let Some((_, last)) = taken.next_if(|(first, _)| *first <= subnet.broadcast()) {
            reach = reach.max(Some(last));
        }
        reach < Some(subnet.network())
    };
    pods.subnets(node_prefix).into_iter().flatten().find(is_free).ok_or_else(|| {
        Diagnosis::new(format!("no pod subnet is free: every /{node_prefix} of {pods} belongs to a node"))
            .hint("remove a node; a pod range and its mask size cannot change in a running cluster")
    })
}

/// Adopts the pod subnets of a Node that its kubelet created before we could, because a Node's subnets are immutable.
/// Each replaces the member's subnet of its family.
pub fn adopt_subnets(
    membership: &mut Membership,
    member_id: &str,
    subnets: &[IpNet],
    ranges: &Ranges,
) -> Result<(), Refusal> {
    let Some(mut member) = membership.members.get(member_id).cloned() else { return Ok(()) };
    let own = member.pod_subnets();
    for subnet in subnets.iter().copied().filter(|subnet| !own.contains(subnet)) {
        let others = membership.members.values().filter(|other| other.id != member_id);
        let is_taken = others.flat_map(Member::pod_subnets).any(|other| ranges_overlap(other, subnet));
        let fits = |pods: &PodRange| pods.range.contains(&subnet) && subnet.prefix_len() == pods.node_prefix;
        if is_taken || !ranges.pods.iter().any(fits) {
            let name = &member.identity.name;
            let message = format!("the Node {name} has the pod subnet {subnet}, which is not free for it");
            return Err(Code::Conflict
                .because(message)
                .hint(format!("`kubectl delete node {name}` has it made again")));
        }
        if IpFamily::of_range(subnet) == ranges.primary_family() {
            member.pod_subnet = subnet;
        } else {
            member.secondary_pod_subnet = Some(subnet);
        }
    }
    membership.members.insert(member_id.into(), member);
    Ok(())
}
