//! What the leader has observed of the etcd clusters and of the nodes' agents.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{AddedMember, Member, Membership},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{Action, Reason, Reconfigure, Shortfall};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedMembers {
    /// Each was listed after the membership was read.
    pub etcd: BTreeMap<EtcdCluster, MemberList>,
    /// By node ID. One that is missing has not been asked yet.
    pub agents: BTreeMap<String, Agent>,
    /// How long each etcd member has been queued for a learner, by node ID and component.
    pub queued: BTreeMap<(String, Component), Duration>,
    /// In Unix seconds.
    pub now: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Agent {
    /// For how long it has not answered. Absent: it answers.
    pub silence: Option<Duration>,
    /// The client addresses of the main etcd that its balancer may use. Absent: it has not said.
    pub sends_to: Option<Vec<SocketAddr>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemberList {
    pub cluster: EtcdCluster,
    /// It was listed just now, by a member that had proven a quorum with a linearizable read.
    pub proven: bool,
    pub peers: Vec<Peer>,
    /// For how long its members, their health, its leader and their states in the membership have stayed the same.
    pub steady_for: Duration,
}

/// An entry of etcd's member list.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub voter: bool,
    /// Whether it says that it is etcd's leader.
    pub leader: bool,
    /// For how long it has not been healthy. A healthy voter serves linearizable reads, and a learner knows a leader.
    pub silence: Option<Duration>,
    /// For how long it has been in the list.
    pub known_for: Duration,
}

/// The peer URL of a controller's member of the main etcd.
pub fn peer_url(member: &Member) -> Option<String> {
    member.profile.endpoints.control_plane.map(|endpoints| format!("https://{}", endpoints.etcd_peer))
}

impl ObservedMembers {
    pub(super) fn agent_answers(&self, member: &Member) -> bool {
        self.agents.get(&member.id).is_some_and(|agent| agent.silence.is_none())
    }

    pub(super) fn agent_silence(&self, member: &Member) -> Duration {
        self.agents.get(&member.id).and_then(|agent| agent.silence).unwrap_or_default()
    }

    pub(super) fn queued_for(&self, member: &Member, component: Component) -> Duration {
        self.queued.get(&(member.id.clone(), component)).copied().unwrap_or_default()
    }
}

impl Peer {
    pub fn has_started(&self) -> bool {
        !self.name.is_empty()
    }

    pub fn is_healthy(&self) -> bool {
        self.silence.is_none()
    }

    pub fn hex_id(&self) -> String {
        format!("{:x}", self.id)
    }

    pub fn label(&self) -> String {
        if self.has_started() { self.name.clone() } else { self.hex_id() }
    }
}

impl MemberList {
    pub fn new(cluster: EtcdCluster, proven: bool, peers: Vec<Peer>) -> Self {
        Self { cluster, proven, peers, steady_for: Duration::ZERO }
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| peer.voter)
    }

    pub(super) fn learner(&self) -> Option<&Peer> {
        self.peers.iter().find(|peer| !peer.voter)
    }

    pub(super) fn with_id(&self, hex: &str) -> Option<&Peer> {
        let id = u64::from_str_radix(hex, 16).ok()?;
        self.peers.iter().find(|peer| peer.id == id)
    }

    pub(super) fn at(&self, url: &String) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.peer_urls.contains(url))
    }

    pub(super) fn healthy_leader(&self) -> Result<&Peer, Reason> {
        self.voters().find(|peer| peer.leader && peer.is_healthy()).ok_or(Reason::NoLeader)
    }

    /// The change, addressed to etcd's leader.
    pub(super) fn via_leader(&self, change: Reconfigure) -> Result<Action, Reason> {
        Ok(Action::Etcd { cluster: self.cluster, at: self.healthy_leader()?.id, change })
    }

    /// Healthy, and with nothing known against its data. One that has diverged can still serve reads.
    pub(super) fn is_sound(&self, peer: &Peer, membership: &Membership) -> bool {
        let is_broken = |etcd_member: &EtcdMember| matches!(etcd_member.member_state, EtcdMemberState::Broken { .. });
        peer.is_healthy() && !self.recorded(peer, membership).is_some_and(is_broken)
    }

    /// Whether the other voters would have a sound quorum among themselves.
    pub fn can_lose(&self, ids: &[u64], membership: &Membership) -> Result<(), Shortfall> {
        let (up, down): (Vec<_>, Vec<_>) =
            self.voters().filter(|voter| !ids.contains(&voter.id)).partition(|voter| self.is_sound(voter, membership));
        if up.len() > down.len() {
            Ok(())
        } else if down.is_empty() {
            Err(Shortfall::LastVoter)
        } else {
            Err(Shortfall::NoQuorum { healthy: up.len(), down: down.into_iter().map(Peer::label).collect() })
        }
    }

    /// What the membership records of a listed member. A joining controller's has no such record yet.
    pub(super) fn recorded<'a>(&self, peer: &Peer, membership: &'a Membership) -> Option<&'a EtcdMember> {
        let (owner, component) = self.owner_of(peer, membership)?;
        owner.etcd_members.get(&component)
    }

    pub fn peer_of(&self, member: &Member, component: Component, membership: &Membership) -> Option<&Peer> {
        let is_owner = |(owner, owned): (&Member, Component)| owner.id == member.id && owned == component;
        self.peers.iter().find(|peer| self.owner_of(peer, membership).is_some_and(is_owner))
    }

    /// The node and the component that a listed member belongs to. One that was added by hand may belong to none.
    pub fn owner_of<'a>(&self, peer: &Peer, membership: &'a Membership) -> Option<(&'a Member, Component)> {
        let mut by_address = None;
        for member in membership.members.values().filter(|member| member.profile.endpoints.control_plane.is_some()) {
            let others = member.etcd_members.keys().copied().filter(|component| *component != Component::Etcd);
            for component in others.chain([Component::Etcd]) {
                if component.etcd_cluster() != Some(self.cluster) {
                    continue;
                }
                let id = match member.etcd_members.get(&component) {
                    Some(etcd_member) => etcd_member.member_state.id(),
                    None => member.added_member.as_ref().map(|added_member| added_member.id.as_str()),
                };
                match id.and_then(|id| self.with_id(id)) {
                    Some(own) if own.id == peer.id => return Some((member, component)),
                    None if by_address.is_none() && is_meant_for(peer, member, component) => {
                        by_address = Some((member, component));
                    }
                    _ => {}
                }
            }
        }
        by_address
    }

    /// The member ID and `--initial-cluster` with which `newcomer` must start under this name.
    pub(super) fn added_member(&self, newcomer: &Peer, name: &str) -> Result<AddedMember, Reason> {
        let mut entries = Vec::new();
        for peer in &self.peers {
            if peer.id != newcomer.id && peer.name == name {
                return Err(Reason::NameTaken(peer.hex_id()));
            }
            // etcd compares the addresses alone, but needs a name of its own for each member.
            let name = if peer.id == newcomer.id { name.into() } else { peer.label() };
            entries.extend(peer.peer_urls.iter().map(|url| format!("{name}={url}")));
        }
        entries.sort();
        Ok(AddedMember { id: newcomer.hex_id(), initial_cluster: entries.join(",") })
    }
}

/// Whether a listed member whose ID the membership does not name was added for this component of this node.
fn is_meant_for(peer: &Peer, member: &Member, component: Component) -> bool {
    if let Some(etcd_member) = member.etcd_members.get(&component) {
        return peer.peer_urls.contains(&etcd_member.sockets.peer_url());
    }
    let is_at_its_address = peer_url(member).is_some_and(|url| peer.peer_urls.contains(&url));
    if member.token.is_some() || member.phase.is_joining() {
        // One that has started without this node's knowing has another node's data.
        is_at_its_address && !peer.voter && !peer.has_started()
    } else {
        // The first controller, before its first report.
        is_at_its_address || peer.name == member.identity.name
    }
}
