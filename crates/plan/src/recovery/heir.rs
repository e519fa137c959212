//! The node that a host becomes by a restore or a recovery.

use evenkeel_config::{Cluster, Config, Node};

use crate::{
    assets::Source,
    diagnose::Diagnosis,
    identity::{Identity, host_name},
    node_state::{Generation, NodeState},
    preflight::Facts,
    rollout::following::Following,
    roster::{Phase, Role, Share},
    standing::Standing,
};

pub(super) const ELSEWHERE: &str = "use a controller of that cluster, or restore on a blank host; `evenkeel reset` makes \
    one, but first copy the backups out of the state folder, as it removes them";

/// Why a host that is a node cannot carry the cluster with this ID on.
pub fn refusal(node: &NodeState, cluster_id: &str) -> Option<Diagnosis> {
    let why = match node.role {
        _ if node.cluster_id != cluster_id => "this host is a node of another cluster than the backup's",
        _ if node.is_duplicate() => "this host is a copy of a node that runs on another",
        _ if node.is_out() => "this node has been removed from its cluster",
        _ if node.is_joining() => "this node has not finished joining",
        Role::Worker => "this node is a worker, and has no etcd",
        Role::Controller => return None,
    };
    Some(Diagnosis::new(why).hint(ELSEWHERE))
}

/// The generation that the backup's maker is known to have worked with.
pub fn generation_of(maker: &NodeState) -> &Generation {
    maker.last_good.as_ref().unwrap_or(&maker.desired)
}

/// A node of the cluster, as it is with the backup's Cluster document and keys. It keeps its own Node document, and its
/// own programs unless the data is from other minor versions.
pub fn rewound(node: &NodeState, maker: &NodeState) -> NodeState {
    let (own, made) = (generation_of(node), generation_of(maker));
    let is_upgraded = node.founded.zip(maker.founded).is_some_and(|(now, then)| !now.same_minors(then));
    let (programs, founded) = if is_upgraded { (made, maker.founded) } else { (own, node.founded) };
    let Cluster { kubernetes, assets, .. } = programs.config.cluster.clone();
    let cluster = Cluster { kubernetes, assets, ..made.config.cluster.clone() };
    let (config, request) = (Config { cluster, nodes: own.config.nodes.clone() }, programs.request.clone());
    // The evenkeel that the backup names may be long gone, and the present one reads all that it stored.
    let assets = programs.assets.clone().map(|set| set.with_agent(node.agent()));
    let desired = Generation { config, request, assets, keys: None, ..own.clone() };
    let following = Following { before: None, trial: None, failure: None, ..node.following.clone() };
    NodeState { desired, rejected: None, founded, following, ..node.clone() }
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
        cluster.assets.programs.clear();
    }
    cluster
}

/// Where the maker had its programs from, unless that was the cluster itself.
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
    let mut controllers = node.share.iter().flat_map(|share| &share.controllers);
    (!controllers.any(|other| other.id == maker_id && other.phase < Phase::Departing)).then_some(maker_id)
}

/// Makes the node a member that has heard `share`, and runs everything.
pub fn take_up(node: &mut NodeState, share: Share) {
    for generation in std::iter::once(&mut node.desired).chain(&mut node.last_good) {
        generation.epoch = share.epoch;
    }
    (node.standing, node.pod_subnet) = (Standing::Member, share.me.pod_subnet);
    node.share = Some(share);
    node.leads.clear();
    node.tidy();
    node.held.clear();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{node_state::tests::running, standing::tests::share};

    #[test]
    fn only_a_controller_of_that_cluster_carries_it_on() {
        let message = |node: NodeState, id| refusal(&node, id).map(|why| why.message);
        assert_eq!(message(running(), "cluster"), None);
        assert!(message(running(), "other").unwrap().contains("another cluster"));
        assert!(message(NodeState { role: Role::Worker, ..running() }, "cluster").unwrap().contains("worker"));
        assert!(message(NodeState { standing: Standing::Removed, ..running() }, "cluster").is_some());
    }

    #[test]
    fn a_node_goes_back_to_the_backups_config_and_keeps_its_programs() {
        let (mut node, maker) = (running(), running());
        node.desired.config.cluster.name = "later".into();
        node.desired.config.cluster.assets.mirror = "http://m.test".parse().ok();
        node.last_good = Some(node.desired.clone());
        let cluster = rewound(&node, &maker).desired.config.cluster;
        assert_eq!(
            (cluster.name, cluster.assets),
            (maker.desired.config.cluster.name, node.desired.config.cluster.assets)
        );
    }

    #[test]
    fn a_blank_host_keeps_the_documents_of_others_and_the_version() {
        let named = |name: &str| Node { name: Some(name.into()), ..Node::default() };
        let mut maker = NodeState { last_good: None, ..running() };
        (maker.desired.config.nodes, maker.desired.document) = (["n1", "n2", "new"].map(named).into(), Some(0));
        let mut generation = running().desired;
        continue_from(&mut generation, &Identity { name: "new".into(), address: [192, 0, 2, 9].into() }, &maker);
        assert_eq!(generation.config.nodes, ["new", "n2"].map(named));
        assert_eq!(generation.request.kubernetes, maker.founded.map(|versions| versions.kubernetes));
    }

    #[test]
    fn a_maker_that_is_still_a_controller_is_not_replaced() {
        let mut node = running();
        assert_eq!(predecessor(&node, "maker"), Some("maker"));
        node.share = Some(share(&node, Phase::Member));
        assert_eq!(predecessor(&node, &node.share.as_ref().unwrap().controllers[0].id), None);
    }
}
