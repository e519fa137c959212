//! The node that a host becomes by a restore or a recovery.

use evenkeel_api::{
    assets::Source,
    diagnosis::Diagnosis,
    membership::{Identity, MembershipView, Phase, Role},
    node_state::{
        NodeState,
        cluster_view::JoinState,
        generations::{Following, Generation},
    },
};
use evenkeel_config::{Cluster, Config, Node};

use crate::host::facts::{Facts, host_name};
use crate::rollout::following;
use evenkeel_api::node_state::generations::Generations;
use evenkeel_api::node_state::local_etcd::LocalEtcd;

pub(super) const ELSEWHERE: &str = "use a controller of that cluster, or restore on a blank host; `evenkeel reset` makes \
    one, but first copy the backups out of the state directory, as it removes them";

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
    let is_upgraded =
        node.etcd.bootstrapped.zip(maker.etcd.bootstrapped).is_some_and(|(now, then)| !now.same_minors(then));
    let (binaries, bootstrapped) =
        if is_upgraded { (made, maker.etcd.bootstrapped) } else { (own, node.etcd.bootstrapped) };
    let Cluster { kubernetes, assets, .. } = binaries.config.cluster.clone();
    let cluster = Cluster { kubernetes, assets, ..made.config.cluster.clone() };
    let config = Config { cluster, nodes: own.config.nodes.clone() };
    let request = binaries.request.clone();
    // The evenkeel that the backup names may be long gone, and the present one reads all that it stored.
    let assets = binaries.assets.clone().map(|set| set.with_agent(node.generations.agent()));
    let desired = Generation { config, request, assets, keys: None, ..own.clone() };
    let following = Following { before: None, unconfirmed: None, failure: None, ..node.generations.following.clone() };
    NodeState {
        generations: Generations { desired, rejected: None, following, ..node.generations.clone() },
        etcd: LocalEtcd { bootstrapped, ..node.etcd.clone() },
        ..node.clone()
    }
}

/// The Node document of a blank host that is given none: the maker's if it has the maker's name, less what ties that
/// to the old host's network.
pub fn inherited_document(maker: &NodeState, facts: &Facts) -> Option<Node> {
    let document = generation_of(maker).node().filter(|_| host_name(facts) == maker.identity.name)?.clone();
    let is_here = |name: &String| facts.interface(name).is_some();
    Some(Node {
        address: document.address.filter(|address| facts.has_address(*address)),
        interface: document.interface.clone().filter(is_here),
        overlay_interface: document.overlay_interface.clone().filter(is_here),
        ..document
    })
}

/// The Cluster document of a blank host. A bundle takes the place of the config's own downloads too, as their server
/// may have gone with the cluster.
pub fn inherited_cluster(maker: &NodeState, source: Option<&Source>) -> Cluster {
    let mut cluster = generation_of(maker).config.cluster.clone();
    if matches!(source, Some(Source::Bundle { .. })) {
        cluster.assets.binaries.clear();
    }
    cluster
}

/// Where the maker had its binaries from, unless that was the cluster itself.
pub fn source_of(maker: &NodeState) -> Option<Source> {
    Some(generation_of(maker).request.source.clone()).filter(|source| *source != Source::Cluster)
}

/// Makes a blank host's first generation continue the maker's, with the Node documents of hosts that may still join.
pub fn continue_from(generation: &mut Generation, identity: &Identity, maker: &NodeState) {
    let made = generation_of(maker);
    generation.number = made.number;
    if !matches!(generation.request.source, Source::Bundle { .. }) {
        generation.request.kubernetes = made.assets.as_ref().map(|assets| assets.kubernetes);
    }
    let own = Node { name: Some(identity.name.clone()), ..generation.node().cloned().unwrap_or_default() };
    let is_anothers = |(index, node): &(usize, &Node)| {
        Some(*index) != made.document && node.name != own.name && node.address != Some(identity.address.into())
    };
    let others = made.config.nodes.iter().enumerate().filter(is_anothers).map(|(_, node)| node.clone());
    let nodes = std::iter::once(own.clone()).chain(others).collect();
    generation.config = Config { nodes, cluster: generation.config.cluster.clone() };
    generation.document = Some(0);
}

/// The member whose place a host takes if the backup does not know that host: the maker, unless that is still with us.
pub fn predecessor<'a>(node: &NodeState, maker_id: &'a str) -> Option<&'a str> {
    let mut controllers = node.cluster.membership_view.iter().flat_map(|membership_view| &membership_view.controllers);
    (!controllers.any(|other| other.id == maker_id && other.phase < Phase::Departing)).then_some(maker_id)
}

/// Makes the node a member that has heard `share`, and runs everything.
pub fn take_up(node: &mut NodeState, membership_view: MembershipView) {
    for generation in std::iter::once(&mut node.generations.desired).chain(&mut node.generations.last_good) {
        generation.epoch = membership_view.epoch;
    }
    node.cluster.join_state = JoinState::Member;
    node.pod_subnet = membership_view.me.pod_subnet;
    node.cluster.membership_view = Some(membership_view);
    node.cluster.known_addresses.clear();
    following::drop_obsolete(node);
    node.held.clear();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{membership::join_state::tests::membership_view, rollout::generation::tests::running};
    use evenkeel_api::node_state::cluster_view::ClusterView;
    use evenkeel_api::node_state::generations::Generations;

    #[test]
    fn only_a_controller_of_that_cluster_carries_it_on() {
        let message = |node: NodeState, id| refusal(&node, id).map(|why| why.message);
        assert_eq!(message(running(), "cluster"), None);
        assert!(message(running(), "other").unwrap().contains("another cluster"));
        assert!(message(NodeState { role: Role::Worker, ..running() }, "cluster").unwrap().contains("worker"));
        assert!(
            message(
                NodeState { cluster: ClusterView { join_state: JoinState::Removed, ..running().cluster }, ..running() },
                "cluster"
            )
            .is_some()
        );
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
    fn a_blank_host_keeps_the_documents_of_others_and_the_version() {
        let named = |name: &str| Node { name: Some(name.into()), ..Node::default() };
        let mut maker =
            NodeState { generations: Generations { last_good: None, ..running().generations }, ..running() };
        maker.generations.desired.config.nodes = ["n1", "n2", "new"].map(named).into();
        maker.generations.desired.document = Some(0);
        let mut generation = running().generations.desired;
        continue_from(&mut generation, &Identity { name: "new".into(), address: [192, 0, 2, 9].into() }, &maker);
        assert_eq!(generation.config.nodes, ["new", "n2"].map(named));
        assert_eq!(generation.request.kubernetes, maker.etcd.bootstrapped.map(|versions| versions.kubernetes));
    }

    #[test]
    fn a_maker_that_is_still_a_controller_is_not_replaced() {
        let mut node = running();
        assert_eq!(predecessor(&node, "maker"), Some("maker"));
        node.cluster.membership_view = Some(membership_view(&node, Phase::Member));
        assert_eq!(predecessor(&node, &node.cluster.membership_view.as_ref().unwrap().controllers[0].id), None);
    }
}
