//! What a node stores about itself in `node.json`. Its parts are stored side by side, as one JSON object.

pub mod addresses;
pub mod cluster_view;
pub mod generations;
pub mod local_etcd;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use evenkeel_config::{Component, Sha256};
use evenkeel_pki::{CertificateAuthority, NodeKey};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use self::{
    addresses::AddressHistory,
    cluster_view::ClusterView,
    generations::{Generation, Generations},
    local_etcd::LocalEtcd,
};
use crate::membership::{Controller, Identity, Role};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeState {
    pub id: String,
    pub cluster_id: String,
    pub identity: Identity,
    /// Where its address was last seen. If that goes, the node takes the interface's next one.
    pub interface: Option<String>,
    #[serde(default, skip_serializing_if = "AddressHistory::is_empty")]
    pub addresses: AddressHistory,
    pub role: Role,
    /// The cluster identifies this node by it, whatever becomes of its certificates.
    pub key: NodeKey,
    /// The certificates of the CAs that it trusts, in PEM.
    pub trust: BTreeMap<CertificateAuthority, String>,
    pub pod_subnet: IpNet,
    /// In a dual-stack cluster, its subnet of the other family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_pod_subnet: Option<IpNet>,
    /// Components that the operator stopped.
    pub held: BTreeSet<Component>,
    /// The environment that downloads need from the shell that `up` ran in, such as its proxy.
    pub fetch_environment: BTreeMap<String, String>,
    /// The certificates that the operator has asked to have issued again, by their digests.
    #[serde(rename = "wornLeaves")]
    pub certificates_to_renew: BTreeSet<Sha256>,
    /// False on a node that once offered its pods all memory, until they fit beside the reservation.
    #[serde(default)]
    pub reserves_memory: bool,
    /// False on a node whose firewall was once the operator's alone, so that their rules still say who may call it.
    #[serde(default)]
    pub opens_apis_to_anyone: bool,
    /// False while the network probe fails, and on an upgraded node until it has passed.
    #[serde(default)]
    pub passes_network_probe: bool,
    #[serde(flatten)]
    pub generations: Generations,
    #[serde(flatten)]
    pub cluster: ClusterView,
    #[serde(flatten)]
    pub etcd: LocalEtcd,
}

impl NodeState {
    /// The first controller of a new cluster.
    pub fn new(credentials: NodeCredentials, identity: Identity, pod_subnet: IpNet, desired: Generation) -> Self {
        let NodeCredentials { id, key, cluster_id, trust } = credentials;
        Self {
            id,
            cluster_id,
            identity,
            interface: None,
            addresses: AddressHistory::default(),
            role: Role::Controller,
            key,
            trust,
            pod_subnet,
            secondary_pod_subnet: None,
            held: BTreeSet::new(),
            fetch_environment: BTreeMap::new(),
            certificates_to_renew: BTreeSet::new(),
            reserves_memory: true,
            opens_apis_to_anyone: true,
            passes_network_probe: true,
            generations: Generations::new(desired),
            cluster: ClusterView::of_first_controller(),
            etcd: LocalEtcd::of_first_controller(),
        }
    }

    /// The primary family's first.
    pub fn pod_subnets(&self) -> Vec<IpNet> {
        [self.pod_subnet].into_iter().chain(self.secondary_pod_subnet).collect()
    }

    pub fn is_bootstrapped(&self) -> bool {
        self.etcd.bootstrapped.is_some() || self.cluster.inherited.is_some()
    }

    /// Whether it runs what the whole cluster has settled on, or makes the generations itself.
    pub fn is_on_settled(&self) -> bool {
        self.publishes() || self.cluster.has_settled_on(self.generations.desired.number)
    }

    pub fn is_sole_controller(&self) -> bool {
        self.role == Role::Controller && self.cluster.is_member() && self.other_controllers().next().is_none()
    }

    /// Whether this node writes the cluster's config to the record, as a cluster of one does outside a rollout.
    pub fn publishes(&self) -> bool {
        let desired = &self.generations.desired;
        self.cluster.is_alone()
            && !self.cluster.is_rolling()
            && (!desired.is_followed || self.cluster.has_settled_on(desired.number))
    }

    /// Whether it is a controller to which other nodes may send requests.
    pub fn serves(&self) -> bool {
        self.role == Role::Controller
            && self.cluster.is_member()
            && self.cluster.membership_view.as_ref().is_none_or(|view| view.me.phase.serves())
    }

    pub fn other_controllers(&self) -> impl Iterator<Item = &Controller> {
        self.cluster
            .membership_view
            .iter()
            .flat_map(|view| &view.controllers)
            .filter(|controller| controller.id != self.id)
    }

    /// The client address of each etcd voter on another controller. Those of departing controllers count too: they
    /// may be the only ones that work, and without them nobody could reach etcd to finish the departure.
    pub fn other_voters(&self) -> Vec<(Component, SocketAddr)> {
        self.other_controllers()
            .flat_map(|controller| &controller.etcd_members)
            .filter(|(_, member)| member.member_state.is_voting())
            .map(|(component, member)| (*component, member.sockets.client))
            .collect()
    }

    pub fn own_node_api(&self) -> SocketAddr {
        let running = self.generations.running_generation();
        (self.identity.address, running.config.cluster.api.node_api_port).into()
    }

    /// The CA pins by which it authenticates a controller's node API.
    pub fn pins(&self) -> Result<Vec<Sha256>, evenkeel_pki::Error> {
        let ca = CertificateAuthority::NodeApi;
        let missing = || evenkeel_pki::Error::Missing(ca.file_stem());
        evenkeel_pki::pins(self.trust.get(&ca).ok_or_else(missing)?)
    }

    /// The node APIs to try, best first. A controller that was still joining may be all that is left after a long stop.
    pub fn contacts(&self) -> Vec<SocketAddr> {
        let (mut serving, rest): (Vec<_>, Vec<_>) = self.other_controllers().partition(|other| other.phase.serves());
        // Each node starts with another controller, which spreads the load.
        let first = self.id.bytes().map(usize::from).sum::<usize>().checked_rem(serving.len());
        serving.rotate_left(first.unwrap_or(0));
        let mut all = Vec::new();
        if self.serves() {
            all.push(self.own_node_api());
        }
        all.extend(serving.into_iter().chain(rest).map(|other| other.endpoints.node_api));
        let mut fallbacks = self.cluster.known_addresses.clone();
        // A joiner may have been promoted, and all other controllers may have left, before it learned of either.
        if self.cluster.is_joining() && self.etcd.local_member(Component::Etcd).added_member.is_some() {
            fallbacks.push(self.own_node_api());
        }
        for address in fallbacks {
            if !all.contains(&address) {
                all.push(address);
            }
        }
        all
    }
}

/// What a node is given once, and keeps for life.
pub struct NodeCredentials {
    pub id: String,
    pub key: NodeKey,
    pub cluster_id: String,
    pub trust: BTreeMap<CertificateAuthority, String>,
}
