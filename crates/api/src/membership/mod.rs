//! Who belongs to the cluster, and how far each node has come on its way in or out.

pub mod tokens;

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

use evenkeel_config::{Component, IpFamily, NodeRole, Sha256, Taint};
use evenkeel_pki::Sealed;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use self::tokens::TokenEntry;
use crate::{
    etcd::EtcdMember,
    inspection::Contact,
    node_object::Marks,
    rollout::{self, Changes, Goal, Keys, Rollout, RolloutPhase, State, progress::RolloutProgress},
};

/// Keeps workloads off a node until its join is verified.
pub const JOINING_TAINT: &str = "evenkeel/joining";
/// The hint for a join that has failed and was undone.
pub const JOIN_AGAIN: &str = "remove the cause and run `evenkeel join` again; no reset is needed";
/// How many entries one change prunes at most. etcd takes 128 writes in one transaction.
pub const MOST_PRUNED: usize = 100;

/// The part of the cluster record that says who belongs. It changes as a whole, by compare-and-swap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Membership {
    /// Raised by each restore or recovery.
    pub epoch: u32,
    /// etcd's revision at its last change.
    pub revision: i64,
    /// Each by its ID.
    pub members: BTreeMap<String, Member>,
    pub removed: BTreeMap<String, Removed>,
    pub tokens: BTreeMap<String, TokenEntry>,
    /// The labels and taints that we put on each member's Node. They are stored with the member, and go with it.
    pub marks: BTreeMap<String, Marks>,
    /// The datastores that a node has been allowed to bootstrap, by name.
    pub bootstrapped: BTreeMap<String, Bootstrapped>,
    /// The newest generation that has passed on the whole cluster, or 0.
    pub generation: u64,
    pub changes: Changes,
}

impl Membership {
    pub fn named(&self, name: &str) -> Option<&Member> {
        self.members.values().find(|member| member.identity.name == name)
    }

    pub fn marks_of(&self, id: &str) -> Marks {
        self.marks.get(id).cloned().unwrap_or_default()
    }

    /// The longest-serving first.
    pub fn controllers(&self) -> Vec<&Member> {
        let mut controllers: Vec<_> = self.members.values().filter(|member| member.role == Role::Controller).collect();
        controllers.sort_by_key(|member| (member.admitted_at, &member.id));
        controllers
    }

    /// Every etcd member, those of the longest-serving controller first.
    pub fn etcd_members(&self) -> impl Iterator<Item = (&Member, Component, &EtcdMember)> {
        let controllers = self.controllers().into_iter();
        controllers.flat_map(|member| {
            member.etcd_members.iter().map(move |(component, etcd_member)| (member, *component, etcd_member))
        })
    }

    pub fn may_renew(&self, member: &Member) -> bool {
        self.changes.renewal.as_ref().is_some_and(|turn| turn.node == member.id)
    }

    pub fn view_of(&self, me: &Member) -> MembershipView {
        MembershipView {
            epoch: self.epoch,
            revision: self.revision,
            me: me.clone(),
            controllers: self.controllers().into_iter().map(Into::into).collect(),
            nodes: self.members.len(),
            goal: self.goal(),
            may_renew: self.may_renew(me),
            keys: None,
            receipt: None,
        }
    }

    /// The rollout, unless it has ended.
    pub fn rollout(&self) -> Option<&Rollout> {
        self.changes.rollout.as_ref().filter(|rollout| !rollout.state.has_ended())
    }

    pub fn rollout_mut(&mut self) -> Option<&mut Rollout> {
        self.changes.rollout.as_mut().filter(|rollout| !rollout.state.has_ended())
    }

    /// The phase that nodes are moving to, or were until the rollout halted.
    pub fn phase(&self) -> Option<&RolloutPhase> {
        self.rollout().filter(|rollout| rollout.is_laid_out && rollout.state != State::RollingBack)?.present()
    }

    pub fn goal(&self) -> Goal {
        Goal {
            generation: self.phase().map_or(self.generation, |phase| phase.generation),
            attempt: self.changes.attempt,
            settled: self.generation,
            newest: self.changes.newest.max(self.generation),
            is_rolling: self.rollout().is_some(),
            is_halted: self.halted_part().is_some(),
        }
    }

    /// The generation whose binaries every node must have before the first one changes.
    pub fn destination(&self) -> u64 {
        match self.rollout() {
            Some(rollout) if self.phase().is_some() => rollout.target(),
            _ => self.generation,
        }
    }

    pub fn halted_part(&self) -> Option<rollout::Part> {
        let halted = self.rollout().filter(|rollout| rollout.state == State::Halted)?;
        Some(halted.present()?.part)
    }

    /// The generation that a new rollout starts from. A halted phase cannot be rolled back, so it is the start then.
    pub fn basis(&self) -> u64 {
        let is_halted = self.rollout().is_some_and(|rollout| rollout.state == State::Halted);
        if is_halted { self.goal().generation } else { self.generation }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub id: String,
    #[serde(flatten)]
    pub identity: Identity,
    pub role: Role,
    /// The digest of its public key, by which the node API knows it.
    pub key: Sha256,
    pub phase: Phase,
    pub pod_subnet: IpNet,
    /// In a dual-stack cluster, its subnet of the other family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_pod_subnet: Option<IpNet>,
    pub profile: Profile,
    /// In Unix seconds.
    pub admitted_at: i64,
    /// The ID of the token of which it holds one use. Absent once the join is complete and that use is spent.
    pub token: Option<String>,
    /// Only while it joins.
    #[serde(rename = "seat")]
    pub added_member: Option<AddedMember>,
    /// The etcd members that run on it. The main one is here from the end of its join.
    #[serde(rename = "posts")]
    pub etcd_members: BTreeMap<Component, EtcdMember>,
    pub maintenance: Maintenance,
    /// Why its join, removal or drain makes no progress.
    pub waiting: Option<String>,
    /// Its host has lost its address, and the new one has been refused so far.
    #[serde(rename = "isAdrift")]
    pub has_lost_address: bool,
    /// It has yet to adopt the present epoch, so its API server may still serve the cluster as it was.
    pub is_behind: bool,
    #[serde(rename = "course")]
    pub rollout_progress: RolloutProgress,
}

impl Member {
    /// The primary family's first.
    pub fn pod_subnets(&self) -> Vec<IpNet> {
        [self.pod_subnet].into_iter().chain(self.secondary_pod_subnet).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub name: String,
    /// Of the cluster's primary family. etcd, the node API, the balancer and the tunnels use no other.
    pub address: IpAddr,
    /// In a dual-stack cluster, its address of the other family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_address: Option<IpAddr>,
}

impl Identity {
    /// A node with one address.
    pub fn new(name: impl Into<String>, address: impl Into<IpAddr>) -> Self {
        Self { name: name.into(), address: address.into(), secondary_address: None }
    }

    /// The primary family's first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        [self.address].into_iter().chain(self.secondary_address).collect()
    }

    /// The addresses as messages and tables show them.
    pub fn addresses_text(&self) -> String {
        Vec::from_iter(self.addresses().iter().map(IpAddr::to_string)).join(", ")
    }

    pub fn address_in(&self, family: IpFamily) -> Option<IpAddr> {
        self.addresses().into_iter().find(|address| IpFamily::of(*address) == family)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Controller,
    Worker,
}

impl Role {
    /// Whether a setting that the config may limit to one role applies to this role.
    pub fn is(self, only: Option<NodeRole>) -> bool {
        only.is_none_or(|only| Self::from(only) == self)
    }
}

impl From<NodeRole> for Role {
    fn from(role: NodeRole) -> Self {
        if role == NodeRole::Worker { Self::Worker } else { Self::Controller }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Controller { "controller" } else { "worker" })
    }
}

/// In the order in which a node passes through them. A join that is given up goes straight to `Departing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Its name, address and subnet are reserved, and so is one use of its token.
    Admitted,
    /// A controller that can start etcd as soon as its member is added.
    Prepared,
    /// Everything on it works. A controller's etcd is still a learner.
    Verified,
    Member,
    /// It is to leave, and its pods are being evicted. Up to here the removal can be cancelled.
    Draining,
    /// It serves nobody any more, and its etcd member is being removed.
    Departing,
    /// It is out of etcd. Its certificates are being denied and its Node deleted.
    Expelled,
}

impl Phase {
    pub fn is_joining(self) -> bool {
        self < Self::Member
    }

    pub fn is_leaving(self) -> bool {
        self > Self::Member
    }

    /// Whether others may send their requests to a controller in this phase.
    pub fn serves(self) -> bool {
        matches!(self, Self::Member | Self::Draining)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Maintenance {
    #[default]
    Off,
    Draining,
    On,
    /// The node is being uncordoned.
    Ending,
}

impl Maintenance {
    /// Repairs are paused from the start of the drain, and resume as soon as the end is asked for.
    pub fn pauses_repairs(self) -> bool {
        matches!(self, Self::Draining | Self::On)
    }
}

/// What a node reports about itself. It follows from the node's own document and host, so it can change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub endpoints: Endpoints,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The resolvers that its pods can reach.
    pub resolvers: Vec<IpAddr>,
}

/// Where other nodes reach a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoints {
    pub node_api: SocketAddr,
    pub kubelet: SocketAddr,
    /// Absent on a worker.
    pub control_plane: Option<ControlPlane>,
}

impl Endpoints {
    /// Each with the name by which messages call it.
    pub fn all(&self) -> Vec<(&'static str, SocketAddr)> {
        let mut all = vec![("the node API", self.node_api), ("the kubelet", self.kubelet)];
        if let Some(ControlPlane { api, etcd, etcd_peer }) = self.control_plane {
            all.extend([("the API server", api), ("etcd", etcd), ("etcd's peer port", etcd_peer)]);
        }
        all
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlane {
    pub api: SocketAddr,
    pub etcd: SocketAddr,
    pub etcd_peer: SocketAddr,
}

/// An etcd member that was added for a controller, which may not have started it yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddedMember {
    /// etcd's member ID, in hexadecimal. Data that was written under another must never be used with it.
    pub id: String,
    /// etcd's `--initial-cluster`, which must match etcd's member list when the member first starts.
    pub initial_cluster: String,
}

/// A node that is no longer accepted, although its certificates are still valid.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Removed {
    pub id: String,
    #[serde(flatten)]
    pub identity: Identity,
    pub role: Role,
    pub key: Sha256,
    /// Both in Unix seconds.
    pub at: i64,
    /// When its last certificate has expired. It is fixed at removal, as the lifetime may be shortened later.
    pub keep_until: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bootstrapped {
    /// The node's ID.
    pub by: String,
    /// In Unix seconds.
    pub at: i64,
}

/// What one node is told of the membership.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MembershipView {
    /// Views are ordered by epoch first, and then by revision.
    pub epoch: u32,
    pub revision: i64,
    pub me: Member,
    /// Every controller in any phase, the longest-serving first.
    pub controllers: Vec<Controller>,
    /// How many nodes there are in any phase.
    pub nodes: usize,
    pub goal: Goal,
    /// It is this node's turn to restart components for renewed certificates.
    pub may_renew: bool,
    /// For a controller from an earlier epoch: the restored data may be encrypted with other keys than its own.
    pub keys: Option<Keys>,
    /// A sealed `Receipt`, which the node sends back with its next heartbeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Sealed>,
}

impl MembershipView {
    /// The keys that may read this node's status.
    pub fn status_readers(&self) -> impl Iterator<Item = Sha256> {
        self.controllers
            .iter()
            .filter(|controller| controller.phase < Phase::Departing)
            .map(|controller| controller.key)
    }

    /// The node itself, and the controllers.
    pub fn contacts(&self) -> Vec<Contact> {
        let others = self.controllers.iter().filter(|controller| controller.id != self.me.id);
        [Contact::from(&self.me)].into_iter().chain(others.map(Contact::from)).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Controller {
    pub id: String,
    pub name: String,
    pub key: Sha256,
    pub phase: Phase,
    pub endpoints: Endpoints,
    #[serde(rename = "posts")]
    pub etcd_members: BTreeMap<Component, EtcdMember>,
    pub is_behind: bool,
}

impl From<&Member> for Controller {
    fn from(member: &Member) -> Self {
        Self {
            id: member.id.clone(),
            name: member.identity.name.clone(),
            key: member.key,
            phase: member.phase,
            endpoints: member.profile.endpoints,
            is_behind: member.is_behind,
            etcd_members: member.etcd_members.clone(),
        }
    }
}

/// The group in each certificate that a node shows to the API server. Admission control denies a removed node by
/// this group, even after another has taken its name.
pub fn group_of(node_id: &str) -> String {
    format!("evenkeel:node:{node_id}")
}
