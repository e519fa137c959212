//! What a node stores about itself in `node.json`. Its parts are stored side by side, as one JSON object.

pub mod cluster_view;
pub mod generations;
pub mod local_etcd;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use evenkeel_config::{Component, Sha256};
use evenkeel_pki::{CertificateAuthority, NodeKey};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use self::{
    cluster_view::{ClusterView, JoinState},
    generations::{Following, Generation, Generations},
    local_etcd::LocalEtcd,
};
use crate::{
    etcd::local_member::LocalMember,
    membership::{Controller, Identity, Role},
    rollout::Goal,
};

impl NodeState {
    /// The client address of each voter that another controller keeps. Those of departing controllers count too: all
    /// that works may be theirs, and nobody could then reach the membership to finish their departure.
    pub fn other_voters(&self) -> Vec<(Component, SocketAddr)> {
        let voters = self
            .other_controllers()
            .flat_map(|owner| &owner.etcd_members)
            .filter(|(_, it)| it.member_state.is_voting());
        voters.map(|(member, etcd_member)| (*member, etcd_member.sockets.client)).collect()
    }

    /// A node that is to found a cluster.
    pub fn new(credentials: NodeCredentials, identity: Identity, pod_subnet: Ipv4Net, desired: Generation) -> Self {
        let NodeCredentials { id, key, cluster_id, trust } = credentials;
        Self {
            id,
            cluster_id,
            identity,
            interface: None,
            role: Role::Controller,
            key,
            trust,
            pod_subnet,
            held: BTreeSet::new(),
            fetch_environment: BTreeMap::new(),
            certificates_to_renew: BTreeSet::new(),
            reserves_memory: true,
            generations: Generations {
                desired,
                last_good: None,
                rejected: None,
                following: Following::default(),
                rejected_secrets: Vec::new(),
            },
            cluster: ClusterView {
                join_state: JoinState::Member,
                membership_view: None,
                known_addresses: Vec::new(),
                inherited: None,
                receipt: None,
            },
            etcd: LocalEtcd { local_members: [(Component::Etcd, LocalMember::bootstrap())].into(), bootstrapped: None },
        }
    }

    pub fn is_bootstrapped(&self) -> bool {
        self.etcd.bootstrapped.is_some() || self.cluster.inherited.is_some()
    }

    /// Whether it runs what the whole cluster has settled on, or makes the generations itself.
    pub fn is_on_settled(&self) -> bool {
        self.publishes() || self.cluster.goal().is_some_and(|goal| goal.settled == self.generations.desired.number)
    }

    pub fn is_sole_controller(&self) -> bool {
        self.role == Role::Controller
            && self.cluster.join_state == JoinState::Member
            && self.other_controllers().next().is_none()
    }

    /// Whether the cluster's config is this node's to write.
    pub fn publishes(&self) -> bool {
        let is_settled = |goal: Goal| goal.settled == self.generations.desired.number;
        self.cluster.is_alone()
            && !self.cluster.is_rolling()
            && (!self.generations.desired.is_followed || self.cluster.goal().is_some_and(is_settled))
    }

    /// It is a controller that others may turn to.
    pub fn serves(&self) -> bool {
        self.role == Role::Controller
            && self.cluster.join_state == JoinState::Member
            && self.cluster.membership_view.as_ref().is_none_or(|membership_view| membership_view.me.phase.serves())
    }

    pub fn other_controllers(&self) -> impl Iterator<Item = &Controller> {
        self.cluster
            .membership_view
            .iter()
            .flat_map(|membership_view| &membership_view.controllers)
            .filter(|controller| controller.id != self.id)
    }

    pub fn own_node_api(&self) -> SocketAddr {
        let running = self.generations.running_generation();
        (self.identity.address, running.config.cluster.api.node_api_port).into()
    }

    /// By these it knows a controller's node API.
    pub fn pins(&self) -> Result<Vec<evenkeel_config::Sha256>, evenkeel_pki::Error> {
        let ca = evenkeel_pki::CertificateAuthority::NodeApi;
        let missing = || evenkeel_pki::Error::Missing(ca.file_stem());
        evenkeel_pki::pins(self.trust.get(&ca).ok_or_else(missing)?)
    }

    /// The node APIs to try, best first. A controller that was still joining may be all that is left after a long stop.
    pub fn contacts(&self) -> Vec<SocketAddr> {
        let (mut serving, rest): (Vec<_>, Vec<_>) = self.other_controllers().partition(|other| other.phase.serves());
        // Each node begins elsewhere, so that no controller has them all.
        let turn = self.id.bytes().map(usize::from).sum::<usize>().checked_rem(serving.len());
        serving.rotate_left(turn.unwrap_or(0));
        let mut all = Vec::from_iter(self.serves().then(|| self.own_node_api()));
        all.extend(serving.into_iter().chain(rest).map(|other| other.endpoints.node_api));
        // It may have been promoted, and all others have left, before it heard of either.
        let promoted = (self.cluster.is_joining() && self.etcd.local_member(Component::Etcd).added_member.is_some())
            .then(|| self.own_node_api());
        for lead in self.cluster.known_addresses.iter().copied().chain(promoted) {
            if !all.contains(&lead) {
                all.push(lead);
            }
        }
        all
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeState {
    pub id: String,
    pub cluster_id: String,
    pub identity: Identity,
    /// Where its address was last seen. If that goes, the node takes the interface's next one.
    pub interface: Option<String>,
    pub role: Role,
    /// By it the cluster knows this node, whatever becomes of its certificates.
    pub key: NodeKey,
    /// The certificates of the CAs that it trusts, in PEM.
    pub trust: BTreeMap<CertificateAuthority, String>,
    pub pod_subnet: Ipv4Net,
    /// Components that the operator stopped.
    pub held: BTreeSet<Component>,
    /// What downloads need from the shell that `up` ran in, such as its proxy.
    pub fetch_environment: BTreeMap<String, String>,
    /// The certificates that the operator has asked to have issued again, by their digests.
    #[serde(rename = "wornLeaves")]
    pub certificates_to_renew: BTreeSet<Sha256>,
    /// False on a node that once offered its pods all memory, until they fit beside the reservation.
    #[serde(default)]
    pub reserves_memory: bool,
    #[serde(flatten)]
    pub generations: Generations,
    #[serde(flatten)]
    pub cluster: ClusterView,
    #[serde(flatten)]
    pub etcd: LocalEtcd,
}

/// What a node is given once, and keeps for life.
pub struct NodeCredentials {
    pub id: String,
    pub key: NodeKey,
    pub cluster_id: String,
    pub trust: BTreeMap<CertificateAuthority, String>,
}
