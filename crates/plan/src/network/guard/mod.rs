//! Who may send to the tunnel, to pods and Services, and to etcd.
//!
//! A packet must pass every table, so ours only takes away: the host's firewall still has its say.

mod controllers;
pub mod nodes;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use evenkeel_api::{etcd::Sockets, node_state::NodeState};
use evenkeel_config::{Cluster, Component, Sha256};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::controllers::Controllers;
use self::nodes::OtherNodes;
use super::{overlay::Overlay, peers::Announcements};

pub const TABLE: &str = "inet evenkeel-guard";
/// The table's counters of what it has kept from the tunnel, from pods and Services, and from etcd.
pub const COUNTERS: [&str; 3] = ["tunnel", "routed", "etcd"];

/// What a node has to guard, and whom the config lets in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredGuard {
    pub node_name: String,
    /// Absent with another provider, which decides for itself who reaches pods.
    pub overlay: Option<Overlay>,
    pub pod_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    pub allowed_to_pods: Vec<IpNet>,
    /// Empty on a worker.
    pub etcd_ports: Vec<EtcdPort>,
    pub allowed_to_etcd: Vec<IpNet>,
}

/// An address at which one of the node's etcd members listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EtcdPort {
    pub address: SocketAddr,
    pub serves_pods: bool,
}

impl EtcdPort {
    /// `listening` may differ from the advertised `sockets`, where the operator has set etcd's flags.
    pub fn all_of(
        cluster: &Cluster,
        member: Component,
        sockets: Sockets,
        listening: impl IntoIterator<Item = SocketAddr>,
    ) -> Vec<Self> {
        let reachable = listening.into_iter().filter(|address| !address.ip().is_loopback());
        let is_for_pods = |address: SocketAddr| serves_pods(cluster, member) && address.port() == sockets.client.port();
        reachable.map(|address| Self { address, serves_pods: is_for_pods(address) }).collect()
    }
}

/// Whether the member's clients are pods. Those of the other members are API servers and controllers' agents.
pub(super) fn serves_pods(cluster: &Cluster, member: Component) -> bool {
    matches!(member, Component::Datastore(name) if cluster.etcd.events_datastore() != Some(name))
}

/// What a node has learned of the others, beyond its view of the membership. It is stored, so that the same hosts get in
/// after a restart or a boot while the API is away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KnownSources {
    /// Absent on a node that an earlier evenkeel has run, until it has listed the Nodes. They may be sending to it
    /// already, so the rules that need them wait.
    nodes: Option<OtherNodes>,
    /// By their keys, the controllers that call from an address which the membership does not have: one that has moved,
    /// or whose routes choose another of its addresses.
    controllers: BTreeMap<Sha256, IpAddr>,
}

impl KnownSources {
    /// For a node that has stored none.
    pub fn initial(node: &NodeState) -> Self {
        let is_new = node.generations.last_good.is_none();
        Self { nodes: is_new.then(OtherNodes::default), ..Self::default() }
    }

    pub fn follow_nodes(&mut self, desired: &DesiredGuard, nodes: &Announcements) {
        self.nodes = Some(OtherNodes::of(nodes, &desired.node_name, desired.overlay.as_ref()));
    }

    /// `callers` has the address from which each key last called the node API.
    pub fn follow_controllers(&mut self, controllers: &Controllers, callers: &BTreeMap<Sha256, IpAddr>) {
        self.controllers.extend(callers);
        self.controllers
            .retain(|key, address| controllers.keys.contains(key) && !controllers.addresses.contains(address));
    }

    pub fn node_count(&self) -> usize {
        self.nodes.as_ref().map_or(0, |nodes| nodes.addresses.len())
    }

    fn addresses_of(&self, controllers: &Controllers) -> BTreeSet<IpAddr> {
        controllers.addresses.iter().chain(self.controllers.values()).copied().collect()
    }
}

impl DesiredGuard {
    pub fn depends_on_nodes(&self) -> bool {
        self.overlay.is_some() || self.etcd_ports.iter().any(|port| port.serves_pods)
    }
}
