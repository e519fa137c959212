//! What the planner is told of the etcd clusters and of the nodes' agents.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use evenkeel_api::{
    etcd::EtcdMemberState,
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
    /// For how long each has waited for a seat, by node ID and etcd member.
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
    /// For how long its members, their health, its leader and its etcd members' tenures have stayed the same.
    pub steady_for: Duration,
}

/// A member of etcd.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub voter: bool,
    /// By its own word.
    pub leader: bool,
    /// For how long it has not been healthy. A healthy voter serves linearizable reads, and a learner knows a leader.
    pub silence: Option<Duration>,
    /// For how long it has been in the list.
    pub known_for: Duration,
}

/// That of a controller's member of the main etcd.
pub fn peer_url(member: &Member) -> Option<String> {
    member.profile.endpoints.control_plane.map(|endpoints| format!("https://{}", endpoints.etcd_peer))
}

impl ObservedMembers {
    pub(crate) fn answers(&self, member: &Member) -> bool {
        self.agents.get(&member.id).is_some_and(|agent| agent.silence.is_none())
    }

    pub(crate) fn silence_of(&self, member: &Member) -> Duration {
        self.agents.get(&member.id).and_then(|agent| agent.silence).unwrap_or_default()
    }

    pub(super) fn queued_for(&self, member: &Member, etcd_member: Component) -> Duration {
        self.queued.get(&(member.id.clone(), etcd_member)).copied().unwrap_or_default()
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

    pub(crate) fn with_id(&self, hex: &str) -> Option<&Peer> {
        let id = u64::from_str_radix(hex, 16).ok()?;
        self.peers.iter().find(|peer| peer.id == id)
    }

    pub(crate) fn at(&self, url: &String) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.peer_urls.contains(url))
    }

    pub(super) fn healthy_leader(&self) -> Result<&Peer, Reason> {
        self.voters().find(|peer| peer.leader && peer.is_healthy()).ok_or(Reason::NoLeader)
    }

    pub(crate) fn order(&self, change: Reconfigure) -> Result<Action, Reason> {
        Ok(Action::Etcd { cluster: self.cluster, at: self.healthy_leader()?.id, change })
    }

    /// Healthy, and with nothing known against its data. One that has diverged can still serve reads.
    pub(crate) fn is_sound(&self, peer: &Peer, membership: &Membership) -> bool {
        let etcd_member =
            || self.owner_of(peer, membership).and_then(|(owner, component)| owner.etcd_members.get(&component));
        peer.is_healthy()
            && !etcd_member()
                .is_some_and(|etcd_member| matches!(etcd_member.member_state, EtcdMemberState::Broken { .. }))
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

    /// The member that a joining controller was given.
    pub(super) fn added_member_of(&self, member: &Member) -> Option<&Peer> {
        self.with_id(&member.added_member.as_ref()?.id)
    }

    pub fn peer_of(&self, member: &Member, component: Component, membership: &Membership) -> Option<&Peer> {
        let is_it = |(owner, etcd_member): (&Member, Component)| owner.id == member.id && etcd_member == component;
        self.peers.iter().find(|peer| self.owner_of(peer, membership).is_some_and(is_it))
    }

    /// The node and the etcd member that an etcd member belongs to. A stray belongs to none.
    pub fn owner_of<'a>(&self, peer: &Peer, membership: &'a Membership) -> Option<(&'a Member, Component)> {
        let mut by_address = None;
        for member in membership.members.values().filter(|member| member.profile.endpoints.control_plane.is_some()) {
            let etcd_members = member.etcd_members.keys().copied().filter(|component| *component != Component::Etcd);
            for component in etcd_members.chain([Component::Etcd]).filter(|it| it.etcd_cluster() == Some(self.cluster))
            {
                let id = match member.etcd_members.get(&component) {
                    Some(etcd_member) => etcd_member.member_state.id(),
                    None => member.added_member.as_ref().map(|added_member| added_member.id.as_str()),
                };
                match id.and_then(|id| self.with_id(id)) {
                    Some(own) if own.id == peer.id => return Some((member, component)),
                    None if by_address.is_none() && is_in_the_place_of(peer, member, component) => {
                        by_address = Some((member, component));
                    }
                    _ => {}
                }
            }
        }
        by_address
    }

    /// What a member of this name must start with, to be `newcomer`.
    pub(crate) fn added_member(&self, newcomer: &Peer, name: &str) -> Result<AddedMember, Reason> {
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

/// Whether a member that the membership does not name is meant for this etcd member.
fn is_in_the_place_of(peer: &Peer, member: &Member, component: Component) -> bool {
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
