//! Whether two generations differ in anything that runs.
//!
//! The structs are taken apart without `..`, so a new field does not compile until it is either compared or ignored.
//! A section that is compared as a whole takes its new fields with it.

use evenkeel_api::{assets::AssetSet, node_state::generations::Generation, record::generations::Spec};
use evenkeel_config::{Assets, Cluster, Kubernetes, Node};

#[derive(Clone, Copy)]
enum Scope {
    /// One node, which add-ons do not affect.
    Node,
    /// The whole cluster, where the binaries count and their source does not.
    Cluster,
}

/// Whether a node can go from one generation to the other with nothing to verify.
pub(super) fn same_on_node(one: &Generation, other: &Generation) -> bool {
    let Generation {
        config,
        assets,
        keys,
        document: _,
        epoch: _,
        number: _,
        serial: _,
        is_followed: _,
        origins: _,
        request: _,
    } = one;
    // The documents of other nodes make no difference.
    let blank = Node::default();
    same_cluster(&config.cluster, &other.config.cluster, Scope::Node)
        && same_document(one.node().unwrap_or(&blank), other.node().unwrap_or(&blank))
        && *assets == other.assets
        && *keys == other.keys
}

/// Whether a phase of an upgrade would change nothing on any node, and can be left out.
pub(super) fn same_in_cluster(one: &Spec, other: &Spec) -> bool {
    // The keys change only in a rotation, whose phases are fixed.
    let Spec { config, assets, given, keys: _, request: _, origins: _, replaced: _, steps: _, made: _ } = one;
    same_cluster(&config.cluster, &other.config.cluster, Scope::Cluster)
        && by_name(&config.nodes) == by_name(&other.config.nodes)
        && same_binaries(assets.as_ref(), other.assets.as_ref())
        && *given == other.given
}

fn same_cluster(one: &Cluster, other: &Cluster, scope: Scope) -> bool {
    let Cluster {
        name,
        api,
        network,
        components,
        etcd,
        certificates,
        keys,
        registries,
        host,
        tools,
        recycler,
        agent,
        addons,
        // `Scope::Cluster` ignores these two, which only say where the binaries come from.
        kubernetes: kubernetes @ Kubernetes { version: _ },
        assets: assets @ Assets { source: _, mirror: _, binaries: _, images: _ },
    } = one;
    let is_same_in_scope = match scope {
        Scope::Node => *kubernetes == other.kubernetes && *assets == other.assets,
        Scope::Cluster => *addons == other.addons,
    };
    is_same_in_scope
        && *name == other.name
        && *api == other.api
        && *network == other.network
        && *components == other.components
        && *etcd == other.etcd
        && *certificates == other.certificates
        && *keys == other.keys
        && *registries == other.registries
        && *host == other.host
        && *tools == other.tools
        && *recycler == other.recycler
        && *agent == other.agent
}

/// The name is ignored: a node's own document may leave it out, and gets it in a rollout.
fn same_document(one: &Node, other: &Node) -> bool {
    let Node {
        name: _,
        role,
        ssh,
        address,
        secondary_address,
        interface,
        overlay_interface,
        labels,
        taints,
        components,
        host,
        paths,
    } = one;
    *role == other.role
        && *ssh == other.ssh
        && *address == other.address
        && *secondary_address == other.secondary_address
        && *interface == other.interface
        && *overlay_interface == other.overlay_interface
        && *labels == other.labels
        && *taints == other.taints
        && *components == other.components
        && *host == other.host
        && *paths == other.paths
}

fn same_binaries(one: Option<&AssetSet>, other: Option<&AssetSet>) -> bool {
    match (one, other) {
        (Some(AssetSet { binaries, cni_plugins, extras, releases: _, arch: _, kubernetes: _ }), Some(other)) => {
            *binaries == other.binaries && *cni_plugins == other.cni_plugins && *extras == other.extras
        }
        (one, other) => one.is_none() && other.is_none(),
    }
}

fn by_name(documents: &[Node]) -> Vec<&Node> {
    let mut sorted = Vec::from_iter(documents);
    sorted.sort_by(|one, other| one.name.cmp(&other.name));
    sorted
}
