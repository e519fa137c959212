//! The changes that a running node or cluster does not take.

use std::net::IpAddr;

use evenkeel_api::{
    assets::{AssetSet, Source},
    diagnosis::Diagnosis,
    etcd::local_member::Permission,
    layout::Layout,
    membership::{Identity, Role},
    node_state::{NodeState, generations::Generation, local_etcd::DataVersions},
};
use evenkeel_config::{Cluster, Component, IpFamily, Problem};
use evenkeel_pki::{CertificateAuthority, Details, Secrets, own_signer, service_account_key};

use super::{ranges, skew};
use crate::{
    components::render::{self, ClientEndpoint, preview::Side},
    membership::admission::components_for,
    network::{overlay::can_be_a_host, ranges::range_holding},
};

pub(super) const AFRESH: &str = "put it back, or start afresh with `evenkeel reset`";

/// Refuses the change of a value, if the two differ.
pub(super) fn immutable(path: impl Into<String>, [was, is]: [String; 2], why: &str, hint: &str) -> Option<Problem> {
    if was == is {
        return None;
    }
    Some(Problem::new(path, format!("it is {was}, and cannot become {is}, because {why}")).hint(hint))
}

pub(super) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

/// What cannot change in the Cluster document of a bootstrapped cluster with so many nodes and controllers.
pub fn in_cluster(old: &Cluster, new: &Cluster, nodes: usize, controllers: usize) -> Vec<Problem> {
    type Field = (&'static str, fn(&Cluster) -> String, &'static str);
    let always: [Field; 1] = [(
        "network.clusterDomain",
        |cluster| cluster.network.cluster_domain.clone(),
        "running pods and their tokens have it",
    )];
    let apart = "nodes that have changed could not reach those that have not";
    let among_nodes: [Field; 4] = [
        ("network.provider", |cluster| format!("{:?}", cluster.network.provider).to_lowercase(), apart),
        ("network.vxlan.vni", |cluster| cluster.network.vxlan.vni.to_string(), apart),
        ("network.vxlan.port", |cluster| cluster.network.vxlan.port.to_string(), apart),
        (
            "api.nodeAPIPort",
            |cluster| cluster.api.node_api_port.to_string(),
            "a node that is off could not find the others",
        ),
    ];
    let datastores = |cluster: &Cluster| {
        let events = |name| if cluster.etcd.events_datastore() == Some(name) { " for events" } else { "" };
        let all = cluster.etcd.datastores.iter();
        list(all.map(|(name, store)| format!("{name} at {}/{}{}", store.client_port, store.peer_port, events(*name))))
    };
    let among_controllers: [Field; 1] =
        [("etcd.datastores", datastores, "the controllers must agree on their datastores at every moment")];
    let groups = [
        (&always[..], true, AFRESH),
        (&among_nodes, nodes > 1, "put it back; it can change while the cluster has one node"),
        (&among_controllers, controllers > 1, "put it back; it can change while the cluster has one controller"),
    ];
    let mut problems = ranges::refusals(&old.network, &new.network, nodes);
    for (fields, _, hint) in groups.into_iter().filter(|(_, applies, _)| *applies) {
        for (path, value, why) in fields {
            problems.extend(immutable(*path, [old, new].map(value), why, hint));
        }
    }
    if let (Some(was), Some(is)) = (&old.keys.encryption, &new.keys.encryption)
        && was.expose().trim() != is.expose().trim()
    {
        let problem =
            Problem::new("keys.encryption", "this key counts only at the bootstrap, so another would have no effect");
        problems.push(problem.hint("put it back; `evenkeel secrets rotate-key` replaces the cluster's"));
    }
    if old.etcd.auxiliaries_until.is_none() && new.etcd.auxiliaries_until.is_some() && nodes > 1 {
        let problem = Problem::new("etcd.auxiliariesUntil", "only a cluster of one node gets auxiliary members");
        problems.push(problem.hint("leave it out"));
    }
    problems
}

/// A key for Secrets that a running cluster is given for the first time, and does not have.
pub fn of_new_encryption_key(old: &Cluster, new: &Cluster, secrets: &Secrets) -> Option<Problem> {
    let given = new.keys.encryption.as_ref()?;
    if old.keys.encryption.is_some() || secrets.at_rest.all().any(|key| key.key.expose() == given.expose().trim()) {
        return None;
    }
    let problem =
        Problem::new("keys.encryption", "this key counts only when a cluster is created, so it would have no effect");
    Some(problem.hint("leave it out; `evenkeel secrets rotate-key` replaces the cluster's"))
}

/// A CA can get a new certificate, but never a new key: nothing that it has signed would be accepted. The same
/// holds for the key of service accounts.
pub fn of_cas(cluster: &Cluster, secrets: &Secrets) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, own) in &cluster.certificates.cas {
        let name = CertificateAuthority::from(*name);
        let was = secrets.ca(name).ok().and_then(|ca| Details::of(&ca.active.certificate));
        let is = own_signer(own).ok().and_then(|signer| Details::of(&signer.certificate));
        if let (Some(was), Some(is)) = (was, is)
            && !was.is_same_ca(&is)
        {
            let message = "it has another key or subject than the cluster's, whose certificates it would not accept";
            let problem = Problem::new(format!("certificates.authorities.{name}"), message);
            problems.push(problem.hint("a running cluster takes only a new certificate for the same key and subject"));
        }
    }
    let given = cluster.keys.service_account.as_ref().and_then(|key| service_account_key(key).ok());
    if given.is_some_and(|key| key != secrets.service_account.active) {
        let message = "it is another key than the cluster's, which has signed the pods' tokens";
        let problem = Problem::new("keys.serviceAccount", message);
        problems.push(problem.hint("this key can be given only at the bootstrap; leave it out"));
    }
    problems
}

fn own_path(side: Side, key: &str) -> String {
    side.document.map_or(key.into(), |index| format!("nodes.{index}.{key}"))
}

fn of_directories(old: Side, new: Side) -> Vec<Problem> {
    let [was, is] = [old, new].map(|side| Layout::new(&side.node().map(|node| node.paths.clone()).unwrap_or_default()));
    let mut problems = Vec::new();
    for (key, directories) in [("paths.state", [was.state, is.state]), ("paths.etcd", [was.etcd, is.etcd])] {
        let directories = directories.map(|path| path.display().to_string());
        problems.extend(immutable(own_path(new, key), directories, "the node's data is there", AFRESH));
    }
    problems
}

fn of_peer_address(old: Side, new: Side, identity: &Identity, role: Role) -> Option<Problem> {
    let [was, is] = [old, new].map(|side| {
        let rendered = render::preview(side.config, side.document, identity, role).ok()?;
        Some(rendered.endpoint(ClientEndpoint::EtcdPeer)?.to_string())
    });
    immutable("components.etcd.args.--initial-advertise-peer-urls", [was?, is?], "etcd's membership holds it", AFRESH)
}

/// An address that no node can move to.
fn of_address(new: Side, address: IpAddr) -> Option<Problem> {
    let network = &new.config.cluster.network;
    let fault = if IpFamily::of(address) != network.primary_family() {
        format!("is not an {} address", network.primary_family())
    } else if !can_be_a_host(address) {
        "cannot be reached by pods or other nodes".into()
    } else {
        format!("is inside {}", range_holding(address, network)?)
    };
    let problem = Problem::new(own_path(new, "address"), format!("{address} {fault}"));
    Some(problem.hint("choose an address of the host at which the other nodes reach it"))
}

/// Whether the node runs auxiliary etcd members, which would move with it.
pub fn has_auxiliaries(node: &NodeState) -> bool {
    let mut auxiliaries = Component::AUXILIARIES.iter().filter_map(|member| node.etcd.local_members.get(member));
    auxiliaries.any(|member| member.permission != Permission::Retired)
}

/// Why this node cannot move while its host still has its address.
pub fn of_move(node: &NodeState, new: Side) -> Option<Problem> {
    if !has_auxiliaries(node) {
        return None;
    }
    let has_address = new.node().is_some_and(|document| document.address.is_some());
    let path = own_path(new, if has_address { "address" } else { "interface" });
    let message = "the node's auxiliary etcd members would move too, and etcd needs a quorum to learn of that";
    Some(Problem::new(path, message).hint(format!(
        "wait until they have retired; or take {} off the host, run `evenkeel up -c FILE`, and then `evenkeel etcd recover`",
        node.identity.address
    )))
}

/// A `role` that is newly set, and is not the node's.
fn of_role(old: Side, new: Side, role: Role) -> Option<Problem> {
    let written = new.node()?.role.filter(|written| Some(*written) != old.node().and_then(|node| node.role))?;
    let roles = [role, written.into()].map(|role| format!("a {role}"));
    let hint = "put it back; or run `evenkeel leave` and `evenkeel reset` there, and join with a token for that role";
    immutable(own_path(new, "role"), roles, "a node keeps the role that it has joined with", hint)
}

/// A `role` in the file of `join` that is not the token's.
pub fn of_joiners_role(generation: &Generation, role: Role) -> Option<Problem> {
    let written = generation.node()?.role.map(Role::from).filter(|written| *written != role)?;
    let problem = Problem::new(own_path(Side::of(generation), "role"), format!("the token is for a {role}"));
    Some(problem.hint(format!("correct it, or use a token of `evenkeel token create --role {written}`")))
}

/// New settings in a node's document for components that its role does not run.
pub fn of_unused_components(old: Side, new: Side, role: Role) -> Vec<Problem> {
    let Some(node) = new.node() else { return Vec::new() };
    let used = components_for(role, &node.components);
    let mut problems = Vec::new();
    for (component, overrides) in &node.components {
        let is_new = old.node().and_then(|old| old.components.get(component)) != Some(overrides);
        if is_new && !used.contains_key(component) && *overrides != Default::default() {
            let path = own_path(new, &format!("components.{component}"));
            let problem = Problem::new(path, format!("this node is a {role}, which runs no {component}"));
            problems.push(problem.hint("move the settings to the Cluster document, or to a controller's"));
        }
    }
    problems
}

/// What a member cannot take from a generation of the cluster's.
pub fn on_node(old: Side, new: Side, identity: &Identity, role: Role) -> Vec<Problem> {
    let address = |side: Side| side.node()?.address;
    let moved = address(new).filter(|is| Some(*is) != address(old) && *is != identity.address);
    let mut problems = of_directories(old, new);
    problems.extend(moved.and_then(|is| of_address(new, is)));
    problems.extend(of_role(old, new, role));
    problems.extend(of_peer_address(old, new, identity, role));
    problems
}

/// The changes that `up` cannot make to this node.
pub fn of_local_change(
    node: &NodeState,
    next: &Generation,
    identity: &Identity,
    has_its_address: bool,
) -> Vec<Problem> {
    let old = Side::of(&node.generations.desired);
    let new = Side::of(next);
    let mut problems = of_directories(old, new);
    if node.is_bootstrapped() {
        problems.extend(in_cluster(&old.config.cluster, &new.config.cluster, 1, 1));
        let names = [node.identity.name.clone(), identity.name.clone()];
        problems.extend(immutable(own_path(new, "name"), names, "its Node and its certificates have it", AFRESH));
        if identity.address != node.identity.address {
            problems.extend(of_address(new, identity.address));
            problems.extend(of_move(node, new).filter(|_| has_its_address));
        }
        problems.extend(of_role(old, new, node.role));
        problems.extend(of_unused_components(old, new, node.role));
        if next.request != node.generations.desired.request
            && let (Some(asked), Some(data)) = (next.request.kubernetes, node.etcd.bootstrapped)
            && !data.kubernetes.same_minor(asked.lowest())
        {
            let versions = [data.kubernetes.to_string(), asked.to_string()];
            let why = "that takes an upgrade";
            problems.extend(immutable("kubernetes.version", versions, why, "run `evenkeel upgrade` on a controller"));
        }
        if (&identity.name, identity.address) == (&node.identity.name, node.identity.address) {
            problems.extend(of_peer_address(old, new, identity, node.role));
        }
    }
    if problems.is_empty() {
        problems.extend(refuse_shared_change(node, next));
    }
    if problems.is_empty()
        && node.is_bootstrapped()
        && ranges::adds_any(&old.config.cluster.network, &new.config.cluster.network)
    {
        let problem = Problem::new("network", "only a cluster that works can get another address range");
        problems.push(problem.hint("run `evenkeel up` without the new range, and then `evenkeel apply -c FILE`"));
    }
    problems
}

/// Here `up` acts on one node, and nodes that disagree about the cluster would work against each other.
fn refuse_shared_change(node: &NodeState, next: &Generation) -> Option<Problem> {
    let now = &node.generations.desired;
    // A rollout gives a node its own document only in the last phase, so a fault in that is repaired on the node.
    let may_repair = node.cluster.goal().is_some_and(|goal| goal.is_halted) && !node.cluster.is_alone();
    if node.cluster.is_rolling() && !may_repair && next.serial != now.serial {
        let problem = Problem::new("", "a rollout is under way, and two changes must not overlap");
        return Some(problem.hint("`evenkeel rollout status` on a controller shows it; let it end, or abort it"));
    }
    if node.cluster.is_alone() {
        if next.assets.is_none() && next.request.source == Source::Cluster {
            let problem = Problem::new("assets", "this node took its binaries from other nodes, which have left");
            return Some(problem.hint("name a source with `--source` or `--bundle`"));
        }
    } else if next.config.cluster != now.config.cluster || next.request != now.request {
        let problem = Problem::new("", "this changes the whole cluster, and here only this node can change");
        return Some(
            problem.hint("run `evenkeel apply` on a controller, or put the settings in this node's own document"),
        );
    }
    None
}

/// Refuses binaries that cannot run together, or would change the stored data in a way that a rollback cannot undo.
pub fn refuse_assets(node: &NodeState, next: &AssetSet) -> Option<Diagnosis> {
    let running = node.generations.last_good.as_ref().and_then(|good| good.assets.as_ref());
    of_data_versions(node, next).or_else(|| skew::new_conflicts(running, next).into_iter().next())
}

fn of_data_versions(node: &NodeState, next: &AssetSet) -> Option<Diagnosis> {
    let now = node.etcd.bootstrapped?;
    let next = DataVersions::of(next)?;
    let steps = [("etcd", now.etcd, next.etcd), ("Kubernetes", now.kubernetes, next.kubernetes)];
    let (name, from, to) = steps.into_iter().find(|(_, from, to)| !from.same_minor(*to))?;
    let message = format!("{name} would go from {from} to {to}, and only an upgrade changes a minor version");
    Some(Diagnosis::new(message).hint("use a source or bundle with the same minor version, or `evenkeel upgrade`"))
}
