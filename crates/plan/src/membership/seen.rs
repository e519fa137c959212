//! What the planner is told of etcd and of the joining nodes.

use std::{collections::BTreeMap, time::Duration};

use super::{Reason, Shortfall};
use crate::roster::{Member, Role, Roster, Seat};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    /// Present only if it was listed just now, by a member that had proven a quorum with a linearizable read.
    pub etcd: Option<Membership>,
    /// By node ID. One that is missing has not been asked yet.
    pub joiners: BTreeMap<String, Joiner>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Joiner {
    /// For how long its agent has not answered. Absent: it answers.
    pub silence: Option<Duration>,
    /// For how long it has been prepared and without a seat.
    pub queued_for: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Membership {
    pub peers: Vec<Peer>,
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

pub fn peer_url(member: &Member) -> Option<String> {
    member.profile.endpoints.control_plane.map(|endpoints| format!("https://{}", endpoints.etcd_peer))
}

impl Seen {
    pub(super) fn answers(&self, member: &Member) -> bool {
        self.joiners.get(&member.id).is_some_and(|joiner| joiner.silence.is_none())
    }

    pub(super) fn silence_of(&self, member: &Member) -> Duration {
        self.joiners.get(&member.id).and_then(|joiner| joiner.silence).unwrap_or_default()
    }

    pub(super) fn queued_for(&self, member: &Member) -> Duration {
        self.joiners.get(&member.id).map_or(Duration::ZERO, |joiner| joiner.queued_for)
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

impl Membership {
    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| peer.voter)
    }

    pub(super) fn learner(&self) -> Option<&Peer> {
        self.peers.iter().find(|peer| !peer.voter)
    }

    pub(super) fn healthy_leader(&self) -> Result<&Peer, Reason> {
        self.voters().find(|peer| peer.leader && peer.is_healthy()).ok_or(Reason::NoLeader)
    }

    /// Whether the other voters would have a healthy quorum among themselves.
    pub fn can_lose(&self, ids: &[u64]) -> Result<(), Shortfall> {
        let (up, down): (Vec<_>, Vec<_>) =
            self.voters().filter(|voter| !ids.contains(&voter.id)).partition(|voter| voter.is_healthy());
        if up.len() > down.len() {
            Ok(())
        } else if down.is_empty() {
            Err(Shortfall::LastVoter)
        } else {
            Err(Shortfall::NoQuorum { healthy: up.len(), down: down.into_iter().map(Peer::label).collect() })
        }
    }

    pub(super) fn seat_of(&self, member: &Member) -> Option<&Peer> {
        self.peers.iter().find(|peer| sits_in(member, peer))
    }

    pub fn peer_of(&self, member: &Member, roster: &Roster) -> Option<&Peer> {
        self.peers.iter().find(|peer| self.owner_of(peer, roster).is_some_and(|owner| owner.id == member.id))
    }

    /// The node that an etcd member belongs to. A stray belongs to none.
    pub fn owner_of<'a>(&self, peer: &Peer, roster: &'a Roster) -> Option<&'a Member> {
        let controllers = || roster.members.values().filter(|member| member.role == Role::Controller);
        let claims = |member: &&Member| {
            let is_at_its_address = peer_url(member).is_some_and(|url| peer.peer_urls.contains(&url));
            if member.token.is_some() || member.phase.is_joining() {
                // One that has started without this node's knowing has another node's data.
                is_at_its_address && !peer.voter && !peer.has_started()
            } else {
                // The founder has no seat, and a member can be added again by hand.
                is_at_its_address || peer.name == member.identity.name
            }
        };
        let seated = controllers().find(|member| sits_in(member, peer));
        seated.or_else(|| controllers().filter(|member| self.seat_of(member).is_none()).find(claims))
    }

    /// What `member` must start etcd with, to be `learner`.
    pub(super) fn seat(&self, learner: &Peer, member: &Member) -> Result<Seat, Reason> {
        let mut entries = Vec::new();
        for peer in &self.peers {
            if peer.id != learner.id && peer.name == member.identity.name {
                return Err(Reason::NameTaken(peer.hex_id()));
            }
            // etcd compares the addresses alone, but needs a name of its own for each member.
            let name = if peer.id == learner.id { member.identity.name.clone() } else { peer.label() };
            entries.extend(peer.peer_urls.iter().map(|url| format!("{name}={url}")));
        }
        entries.sort();
        Ok(Seat { id: learner.hex_id(), initial_cluster: entries.join(",") })
    }
}

fn sits_in(member: &Member, peer: &Peer) -> bool {
    member.seat.as_ref().is_some_and(|seat| seat.id == peer.hex_id())
}
