//! The changes that a running node or cluster does not take.

use evenkeel_api::{
    assets::{AssetSet, Source},
    diagnosis::Diagnosis,
    layout::Layout,
    membership::{Identity, Role},
    node_state::{NodeState, generations::Generation, local_etcd::DataVersions},
};
use evenkeel_config::{CaName, Cluster, Problem};
use evenkeel_pki::{CertificateAuthority, Details, Secrets, own_signer, service_account_key};

use crate::{
    components::render::{self, ClientEndpoint, preview::Side},
    membership::admission::components_for,
};

const AFRESH: &str = "put it back, or start afresh with `evenkeel reset`";

/// A problem, if the two values differ.
fn fixed(path: impl Into<String>, [was, is]: [String; 2], why: &str, hint: &str) -> Option<Problem> {
    (was != is).then(|| Problem::new(path, format!("it is {was}, and cannot become {is}, because {why}")).hint(hint))
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

/// What cannot change in the Cluster document of a bootstrapped cluster with so many nodes and controllers.
pub fn in_cluster(old: &Cluster, new: &Cluster, nodes: usize, controllers: usize) -> Vec<Problem> {
    type Field = (&'static str, fn(&Cluster) -> String, &'static str);
    let always: [Field; 4] = [
        ("network.podCIDRs", |it| list(&it.network.pod_cidrs), "each Node keeps its share of it for life"),
        ("network.serviceCIDRs", |it| list(&it.network.service_cidrs), "Services keep their addresses"),
        ("network.nodeCIDRMaskSizes", |it| list(&it.network.node_cidr_mask_sizes), "each Node keeps its subnet"),
        ("network.clusterDomain", |it| it.network.cluster_domain.clone(), "running pods and their tokens have it"),
    ];
    let apart = "nodes that have changed could not reach those that have not";
    let among_nodes: [Field; 4] = [
        ("network.provider", |it| format!("{:?}", it.network.provider).to_lowercase(), apart),
        ("network.vxlan.vni", |it| it.network.vxlan.vni.to_string(), apart),
        ("network.vxlan.port", |it| it.network.vxlan.port.to_string(), apart),
        ("api.nodeAPIPort", |it| it.api.node_api_port.to_string(), "a node that is off could not find the others"),
    ];
    let datastores = |it: &Cluster| {
        let events = |name| if it.etcd.events_datastore() == Some(name) { " for events" } else { "" };
        let all = it.etcd.datastores.iter();
        list(all.map(|(name, store)| format!("{name} at {}/{}{}", store.client_port, store.peer_port, events(*name))))
    };
    let among_controllers: [Field; 1] =
        [("etcd.datastores", datastores, "the controllers must agree on their datastores at every moment")];
    let groups = [
        (&always[..], true, AFRESH),
        (&among_nodes, nodes > 1, "put it back; it can change while the cluster has one node"),
        (&among_controllers, controllers > 1, "put it back; it can change while the cluster has one controller"),
    ];
    let groups = groups.into_iter().filter(|(_, applies, _)| *applies);
    let fields = groups.flat_map(|(fields, _, hint)| fields.iter().map(move |field| (field, hint)));
    let keys = old.keys.encryption.as_ref().zip(new.keys.encryption.as_ref());
    let other_key = keys.filter(|(old, new)| old.expose().trim() != new.expose().trim()).map(|_| {
        Problem::new("keys.encryption", "this key counts only at the bootstrap, so another would have no effect")
            .hint("put it back; `evenkeel secrets rotate-key` replaces the cluster's")
    });
    let is_newly_set = old.etcd.auxiliaries_until.is_none() && new.etcd.auxiliaries_until.is_some();
    let late_auxiliaries = (is_newly_set && nodes > 1).then(|| {
        Problem::new("etcd.auxiliariesUntil", "only a cluster of one node gets auxiliary members").hint("leave it out")
    });
    fields
        .filter_map(|((path, value, why), hint)| fixed(*path, [old, new].map(value), why, hint))
        .chain(other_key)
        .chain(late_auxiliaries)
        .collect()
}

/// A key for Secrets that a running cluster is given for the first time, and does not have.
pub fn of_new_encryption_key(old: &Cluster, new: &Cluster, secrets: &Secrets) -> Option<Problem> {
    let given = new.keys.encryption.as_ref().filter(|_| old.keys.encryption.is_none())?;
    if secrets.at_rest.all().any(|key| key.key.expose() == given.expose().trim()) {
        return None;
    }
    let problem =
        Problem::new("keys.encryption", "this key counts only when a cluster is created, so it would have no effect");
    Some(problem.hint("leave it out; `evenkeel secrets rotate-key` replaces the cluster's"))
}

/// A CA can be certified again, and never replaced: nothing that it has signed would be accepted. The same
/// holds for the key of service accounts.
pub fn of_cas(cluster: &Cluster, secrets: &Secrets) -> Vec<Problem> {
    let refusal = |(name, own): (&CaName, _)| {
        let name = CertificateAuthority::from(*name);
        let was = Details::of(&secrets.ca(name).ok()?.active.certificate)?;
        let is = Details::of(&own_signer(own).ok()?.certificate)?;
        (!was.is_same_ca(&is)).then(|| {
            let message = "it has another key or subject than the cluster's, whose certificates it would not accept";
            Problem::new(format!("certificates.authorities.{name}"), message)
                .hint("a running cluster takes only a new certificate for the same key and subject")
        })
    };
    let given = cluster.keys.service_account.as_ref().and_then(|key| service_account_key(key).ok());
    let other_key = given.filter(|key| *key != secrets.service_account.active).map(|_| {
        Problem::new("keys.serviceAccount", "it is another key than the cluster's, which has signed the pods' tokens")
            .hint("this key can be given only at the bootstrap; leave it out")
    });
    cluster.certificates.cas.iter().filter_map(refusal).chain(other_key).collect()
}

fn own_path(side: Side, key: &str) -> String {
    side.document.map_or(key.into(), |index| format!("nodes.{index}.{key}"))
}

fn of_directories(old: Side, new: Side) -> Vec<Problem> {
    let layouts = [old, new].map(|side| Layout::new(&side.node().map(|node| node.paths.clone()).unwrap_or_default()));
    let directories = [("paths.state", layouts.clone().map(|it| it.state)), ("paths.etcd", layouts.map(|it| it.etcd))];
    let refuse = |(key, both): (&str, [std::path::PathBuf; 2])| {
        fixed(own_path(new, key), both.map(|path| path.display().to_string()), "the node's data is there", AFRESH)
    };
    directories.into_iter().filter_map(refuse).collect()
}

fn of_peer_address(old: Side, new: Side, identity: &Identity, role: Role) -> Option<Problem> {
    let [was, is] = [old, new].map(|side| {
        Some(
            render::preview(side.config, side.document, identity, role)
                .ok()?
                .endpoint(ClientEndpoint::EtcdPeer)?
                .to_string(),
        )
    });
    fixed("components.etcd.args.--initial-advertise-peer-urls", [was?, is?], "etcd's membership holds it", AFRESH)
}

/// A move cannot be rolled back, so it is only for a node that has no choice.
fn of_address(new: Side, was: &Identity, is: impl ToString) -> Option<Problem> {
    let why = "a node moves only when its host loses the address";
    fixed(own_path(new, "address"), [was.address.to_string(), is.to_string()], why, "put it back, or leave it out")
}

/// A `role` that is written anew, and is not the node's.
fn of_role(old: Side, new: Side, role: Role) -> Option<Problem> {
    let written = new.node()?.role.filter(|written| Some(*written) != old.node().and_then(|node| node.role))?;
    let roles = [role, written.into()].map(|role| format!("a {role}"));
    let hint = "put it back; or run `evenkeel leave` and `evenkeel reset` there, and join with a token for that role";
    fixed(own_path(new, "role"), roles, "a node keeps the role that it has joined with", hint)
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
    let moved = address(new).filter(|new| Some(*new) != address(old)).and_then(|is| of_address(new, identity, is));
    let mut problems = of_directories(old, new);
    problems.extend(moved);
    problems.extend(of_role(old, new, role));
    problems.extend(of_peer_address(old, new, identity, role));
    problems
}

/// An `interface` that is written anew, and is not the one with the node's address. Only the node knows that.
pub fn refuse_interface(node: &NodeState, old: Side, new: Side) -> Option<Problem> {
    let written = new.node()?.interface.clone();
    if written == old.node().and_then(|document| document.interface.clone()) {
        return None;
    }
    let why = "a node moves only when its host loses the address";
    fixed(own_path(new, "interface"), [node.interface.clone()?, written?], why, "put it back, or leave it out")
}

/// What `up` cannot make of this node.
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
        problems.extend(fixed(own_path(new, "name"), names, "its Node and its certificates have it", AFRESH));
        problems.extend(of_address(new, &node.identity, identity.address).filter(|_| has_its_address));
        problems.extend(of_role(old, new, node.role));
        problems.extend(of_unused_components(old, new, node.role));
        let asked = next.request.kubernetes.filter(|_| next.request != node.generations.desired.request);
        if let Some((asked, data)) =
            asked.zip(node.etcd.bootstrapped).filter(|(asked, it)| !it.kubernetes.same_minor(*asked))
        {
            let versions = [data.kubernetes, asked].map(|it| it.to_string());
            let why = "that takes an upgrade";
            problems.extend(fixed("kubernetes.version", versions, why, "run `evenkeel upgrade` on a controller"));
        }
        problems.extend(of_peer_address(old, new, identity, node.role).filter(|_| *identity == node.identity));
    }
    if problems.is_empty() {
        problems.extend(refuse_shared_change(node, next));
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
        let problem = Problem::new("assets", "this node took its binaries from other nodes, which have left");
        return (next.assets.is_none() && next.request.source == Source::Cluster)
            .then(|| problem.hint("name a source with `--source` or `--bundle`"));
    }
    let problem = Problem::new("", "this changes the whole cluster, and here only this node can change");
    (next.config.cluster != now.config.cluster || next.request != now.request)
        .then(|| problem.hint("run `evenkeel apply` on a controller, or put the settings in this node's own document"))
}

/// Refuses binaries that would change the stored data in a way that a rollback cannot undo.
pub fn refuse_assets(node: &NodeState, next: &AssetSet) -> Option<Diagnosis> {
    let now = node.etcd.bootstrapped?;
    let next = DataVersions::of(next)?;
    let steps = [("etcd", now.etcd, next.etcd), ("Kubernetes", now.kubernetes, next.kubernetes)];
    let (name, from, to) = steps.into_iter().find(|(_, from, to)| !from.same_minor(*to))?;
    let message = format!("{name} would go from {from} to {to}, and only an upgrade changes a minor version");
    Some(Diagnosis::new(message).hint("use a source or bundle with the same minor version, or `evenkeel upgrade`"))
}
