//! Which node a host becomes by a restore or a recovery. The "maker" is the node that made the backup.

use evenkeel_api::{
    assets::Source,
    diagnosis::Diagnosis,
    membership::{Identity, MembershipView, Phase, Role},
    node_state::{
        NodeCredentials, NodeState,
        cluster_view::JoinState,
        generations::{Generation, Proposal},
    },
};
use evenkeel_config::{Cluster, Config, EtcdCluster, Node, Origins};
use evenkeel_pki::NodeKey;

use crate::{
    host::facts::{Facts, host_name},
    rollout::node_rollback,
};

pub(super) const ELSEWHERE: &str = "use a controller of that cluster, or restore on a blank host; `evenkeel reset` makes \
    one, but first copy the backups out of the state directory, as it removes them";

/// The Node documents that the operator gives to `etcd restore`.
#[derive(Clone, Debug, Default)]
pub struct NodeFile {
    pub nodes: Vec<Node>,
    pub origins: Origins,
}

/// Why a host that is a node cannot carry the cluster with this ID on.
pub fn refusal(node: &NodeState, cluster_id: &str) -> Option<Diagnosis> {
    let why = match node.role {
        _ if node.cluster_id != cluster_id => "this host is a node of another cluster than the backup's",
        _ if node.cluster.is_duplicate() => "this host is a copy of a node that runs on another",
        _ if node.cluster.is_out() => "this node has been removed from its cluster",
        _ if node.cluster.is_joining() => "this node has not finished joining",
        Role::Worker => "this node is a worker, and has no etcd",
        Role::Controller => return None,
    };
    Some(Diagnosis::new(why).hint(ELSEWHERE))
}

/// The generation that the backup's maker is known to have worked with.
pub fn generation_of(maker: &NodeState) -> &Generation {
    maker.generations.last_good.as_ref().unwrap_or(&maker.generations.desired)
}

/// A node of the cluster, as it is with the backup's Cluster document and keys. It keeps its own Node document, and its
/// own binaries unless the data is from other minor versions.
pub fn rewound(node: &NodeState, maker: &NodeState) -> NodeState {
    let own = generation_of(node);
    let made = generation_of(maker);
    let is_upgraded = match (node.etcd.bootstrapped, maker.etcd.bootstrapped) {
        (Some(now), Some(then)) => !now.same_minors(then),
        _ => false,
    };
    let binaries = if is_upgraded { made } else { own };
    let Cluster { kubernetes, assets, .. } = binaries.config.cluster.clone();
    let cluster = Cluster { kubernetes, assets, ..made.config.cluster.clone() };

    let mut nodes = own.config.nodes.clone();
    // The backup may be from before the cluster got its second family.
    if cluster.network.secondary_family().is_none() {
        for document in &mut nodes {
            document.secondary_address = None;
        }
    }

    let mut rewound = node.clone();
    rewound.generations.desired = Generation {
        config: Config { cluster, nodes },
        request: binaries.request.clone(),
        // The evenkeel that the backup names may be long gone, and the present one reads all that it stored.
        assets: binaries.assets.clone().map(|set| set.with_agent(node.generations.agent())),
        keys: None,
        ..own.clone()
    };
    rewound.generations.rejected = None;
    rewound.generations.following.before = None;
    rewound.generations.following.unconfirmed = None;
    rewound.generations.following.failure = None;
    if is_upgraded {
        rewound.etcd.bootstrapped = maker.etcd.bootstrapped;
    }
    rewound
}

/// The config of a host that is a node already. `node` has been [`rewound`].
pub fn proposal_for_node(node: &NodeState, node_file: Option<NodeFile>, source: Option<Source>) -> Proposal {
    let desired = &node.generations.desired;
    let stored = || NodeFile { nodes: desired.config.nodes.clone(), origins: desired.origins.clone() };
    let NodeFile { nodes, origins } = node_file.unwrap_or_else(stored);
    Proposal { config: Config { cluster: desired.config.cluster.clone(), nodes }, document: None, origins, source }
}

/// The config of a blank host. Its binaries come from `source`, which the operator names, or else from the source that
/// the host last fetched from, or else from the maker's.
pub fn proposal_for_blank_host(
    maker: &NodeState,
    facts: &Facts,
    node_file: Option<NodeFile>,
    source: Option<Source>,
    last_source: Option<Source>,
) -> Proposal {
    let made = generation_of(maker);
    let mut cluster = made.config.cluster.clone();
    // A bundle replaces the config's own downloads too, as their server may have been lost with the cluster.
    if matches!(source, Some(Source::Bundle { .. })) {
        cluster.assets.binaries.clear();
    }
    let inherited = || NodeFile { nodes: Vec::from_iter(inherited_document(maker, facts)), ..NodeFile::default() };
    let NodeFile { nodes, origins } = node_file.unwrap_or_else(inherited);
    let makers_source = match &made.request.source {
        Source::Cluster => None,
        outside => Some(outside.clone()),
    };
    let source = source.or(last_source).or(makers_source);
    Proposal { config: Config { cluster, nodes }, document: None, origins, source }
}

/// The maker's Node document, if the host has the maker's name. What ties it to the old host's network is left out.
fn inherited_document(maker: &NodeState, facts: &Facts) -> Option<Node> {
    if host_name(facts) != maker.identity.name {
        return None;
    }
    let document = generation_of(maker).node()?.clone();
    let is_here = |name: &String| facts.interface(name).is_some();
    Some(Node {
        address: document.address.filter(|address| facts.has_address(*address)),
        secondary_address: document.secondary_address.filter(|address| facts.has_address(*address)),
        interface: document.interface.clone().filter(is_here),
        overlay_interface: document.overlay_interface.clone().filter(is_here),
        ..document
    })
}

/// Makes a blank host's first generation continue the maker's, with the Node documents of hosts that may still join.
pub fn continue_from(generation: &mut Generation, identity: &Identity, maker: &NodeState) {
    let made = generation_of(maker);
    generation.number = made.number;
    if !matches!(generation.request.source, Source::Bundle { .. }) {
        generation.request.kubernetes = made.assets.as_ref().map(|assets| assets.kubernetes.into());
    }
    if let Some(assets) = &made.assets {
        generation.request = generation.request.clone().keeping(&made.request, assets);
    }
    let own = Node { name: Some(identity.name.clone()), ..generation.node().cloned().unwrap_or_default() };
    let is_for_another_host = |(index, node): &(usize, &Node)| {
        Some(*index) != made.document && node.name != own.name && node.address != Some(identity.address)
    };
    let others = made.config.nodes.iter().enumerate().filter(is_for_another_host).map(|(_, node)| node.clone());
    let nodes = std::iter::once(own.clone()).chain(others).collect();
    generation.config = Config { nodes, cluster: generation.config.cluster.clone() };
    generation.document = Some(0);
}

/// A [`rewound`] node on its restored generation. It cannot roll back to the config that its old data ran with.
pub fn existing_node(mut node: NodeState, identity: Identity, generation: Generation) -> NodeState {
    node.identity = identity;
    node.generations.last_good = Some(generation.clone());
    node.generations.desired = generation;
    node
}

/// A blank host as a node of the maker's cluster, with no etcd member yet.
pub fn new_node(maker: &NodeState, id: String, key: NodeKey, identity: Identity, generation: Generation) -> NodeState {
    let credentials = NodeCredentials { id, key, cluster_id: maker.cluster_id.clone(), trust: maker.trust.clone() };
    let mut node = NodeState::new(credentials, identity, maker.pod_subnet, generation);
    node.secondary_pod_subnet = maker.secondary_pod_subnet;
    node.etcd.bootstrapped = maker.etcd.bootstrapped;
    node.etcd.local_members.clear();
    node
}

/// The datastores that the node has members of, and that are not among the `restored` clusters.
pub fn datastores_outside(node: &NodeState, restored: &[EtcdCluster]) -> Vec<EtcdCluster> {
    let own = node.etcd.local_members.keys().filter_map(|member| member.etcd_cluster());
    own.filter(|cluster| !restored.contains(cluster)).collect()
}

/// The member that a host replaces if the backup does not know that host: the maker, unless it is still a controller.
pub fn predecessor<'a>(node: &NodeState, maker_id: &'a str) -> Option<&'a str> {
    let mut controllers = node.cluster.membership_view.iter().flat_map(|view| &view.controllers);
    let maker_remains = controllers.any(|other| other.id == maker_id && other.phase < Phase::Departing);
    if maker_remains { None } else { Some(maker_id) }
}

/// Makes the node a member with this view of the membership, and with no component stopped.
pub fn become_member(node: &mut NodeState, membership_view: MembershipView) {
    for generation in std::iter::once(&mut node.generations.desired).chain(&mut node.generations.last_good) {
        generation.epoch = membership_view.epoch;
    }
    node.cluster.join_state = JoinState::Member;
    node.pod_subnet = membership_view.me.pod_subnet;
    node.secondary_pod_subnet = membership_view.me.secondary_pod_subnet;
    node.cluster.membership_view = Some(membership_view);
    node.cluster.known_addresses.clear();
    // etcd now has the present address.
    node.addresses.lost.clear();
    node_rollback::drop_obsolete(node);
    node.held.clear();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};

    #[test]
    fn a_recovered_node_forgets_the_addresses_that_it_has_lost() {
        let mut node = running();
        let address = [192, 0, 2, 9].into();
        node.addresses.lost.push(evenkeel_api::node_state::addresses::LostAddress {
            address,
            at: 0,
            was_extra_name: false,
        });
        let view = membership_view(&node, Phase::Member);
        become_member(&mut node, view);
        assert_eq!(node.addresses.lost, []);
    }

    #[test]
    fn only_a_controller_of_that_cluster_carries_it_on() {
        let message = |node: NodeState, id| refusal(&node, id).map(|why| why.message);
        assert_eq!(message(running(), "cluster"), None);
        assert!(message(running(), "other").unwrap().contains("another cluster"));
        assert!(message(NodeState { role: Role::Worker, ..running() }, "cluster").unwrap().contains("worker"));
        let mut removed = running();
        removed.cluster.join_state = JoinState::Removed;
        assert!(message(removed, "cluster").unwrap().contains("removed"));
    }

    #[test]
    fn a_node_goes_back_to_the_backups_config_and_keeps_its_binaries() {
        let mut node = running();
        let maker = running();
        node.generations.desired.config.cluster.name = "later".into();
        node.generations.desired.config.cluster.assets.mirror = "http://m.test".parse().ok();
        node.generations.last_good = Some(node.generations.desired.clone());
        let cluster = rewound(&node, &maker).generations.desired.config.cluster;
        assert_eq!(
            (cluster.name, cluster.assets),
            (maker.generations.desired.config.cluster.name, node.generations.desired.config.cluster.assets)
        );
    }

    #[test]
    fn a_backup_with_one_family_takes_the_secondary_address_out_of_the_document() {
        let mut node = running();
        let document = Node { secondary_address: "2001:db8::1".parse().ok(), ..Node::default() };
        node.generations.desired.config.nodes = vec![document];
        node.generations.last_good = Some(node.generations.desired.clone());
        assert_eq!(rewound(&node, &running()).generations.desired.config.nodes, [Node::default()]);
    }

    #[test]
    fn a_blank_host_keeps_the_documents_of_others_and_the_version() {
        let named = |name: &str| Node { name: Some(name.into()), ..Node::default() };
        let mut maker = running();
        maker.generations.last_good = None;
        maker.generations.desired.config.nodes = ["n1", "n2", "new"].map(named).into();
        maker.generations.desired.document = Some(0);
        let mut generation = running().generations.desired;
        continue_from(&mut generation, &Identity::new("new", [192, 0, 2, 9]), &maker);
        assert_eq!(generation.config.nodes, ["new", "n2"].map(named));
        assert_eq!(generation.request.kubernetes, maker.etcd.bootstrapped.map(|data| data.kubernetes.into()));
    }

    #[test]
    fn a_blank_host_joins_the_makers_cluster_with_its_versions_and_no_etcd_member() {
        let maker = running();
        let generation = maker.generations.desired.clone();
        let node = new_node(&maker, "new".into(), NodeKey::generate().unwrap(), maker.identity.clone(), generation);
        assert_eq!((&node.cluster_id, node.etcd.bootstrapped), (&maker.cluster_id, maker.etcd.bootstrapped));
        assert!(node.etcd.local_members.is_empty());
    }

    #[test]
    fn a_maker_that_is_still_a_controller_is_not_replaced() {
        let mut node = running();
        assert_eq!(predecessor(&node, "maker"), Some("maker"));
        node.cluster.membership_view = Some(membership_view(&node, Phase::Member));
        assert_eq!(predecessor(&node, &node.cluster.membership_view.as_ref().unwrap().controllers[0].id), None);
    }
}
