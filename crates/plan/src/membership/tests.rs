use std::net::{Ipv4Addr, SocketAddr};

use evenkeel_config::Sha256;

use super::*;
use crate::{
    identity::Identity,
    roster::{ControlPlane, Endpoints, Maintenance, Profile, TokenEntry},
};

const LONG: Option<Duration> = Some(DEAD_AFTER);

/// A roster and an etcd. Node `nN` has that for its ID too, and a founding voter's etcd ID is N.
#[derive(Clone)]
pub(crate) struct World {
    pub roster: Roster,
    pub etcd: Membership,
    joiners: std::collections::BTreeMap<String, Joiner>,
    last_id: u64,
}

impl World {
    /// n1 leads.
    pub fn with_voters(count: u8) -> Self {
        let (roster, etcd, joiners) = Default::default();
        let mut world = Self { roster, etcd, joiners, last_id: 0xa0 };
        for number in 1..=count {
            let member = world.add(number, Role::Controller, Phase::Member);
            let (name, url) = (member.id.clone(), peer_url(member).unwrap());
            let voter = Peer { name, voter: true, leader: number == 1, silence: None, ..unstarted(number.into(), url) };
            world.etcd.peers.push(voter);
        }
        world
    }

    pub fn add(&mut self, number: u8, role: Role, phase: Phase) -> &mut Member {
        let (id, address) = (format!("n{number}"), Ipv4Addr::new(10, 0, 0, number));
        let at = |port| SocketAddr::from((address, port));
        let control_plane = ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) };
        let control_plane = (role == Role::Controller).then_some(control_plane);
        let endpoints = Endpoints { node_api: at(6442), kubelet: at(10250), control_plane };
        let member = Member {
            id: id.clone(),
            identity: Identity { name: id.clone(), address },
            role,
            key: Sha256([number; 32]),
            phase,
            pod_subnet: format!("10.244.{number}.0/24").parse().unwrap(),
            profile: Profile { endpoints, labels: [].into(), taints: Vec::new(), resolvers: Vec::new() },
            admitted_at: number.into(),
            token: phase.is_joining().then(|| "t".into()),
            seat: None,
            maintenance: Maintenance::Off,
            waiting: None,
        };
        self.joiners.insert(id.clone(), Joiner::default());
        self.roster.members.entry(id).or_insert(member)
    }

    pub fn member(&mut self, id: &str) -> &mut Member {
        self.roster.members.get_mut(id).unwrap()
    }

    pub fn set(&mut self, id: &str, phase: Phase) {
        self.member(id).phase = phase;
    }

    fn peer(&mut self, id: &str) -> &mut Peer {
        let url = peer_url(self.member(id)).unwrap();
        self.etcd.peers.iter_mut().find(|peer| peer.peer_urls.contains(&url)).unwrap()
    }

    fn joiner(&mut self, id: &str) -> &mut Joiner {
        self.joiners.get_mut(id).unwrap()
    }

    pub fn kill(&mut self, id: &str) {
        self.peer(id).silence = LONG;
    }

    fn start(&mut self, id: &str) {
        let peer = self.peer(id);
        (peer.name, peer.silence) = (id.into(), None);
    }

    fn seen(&self) -> Seen {
        Seen { etcd: Some(self.etcd.clone()), joiners: self.joiners.clone() }
    }

    fn reason(&self, id: &str) -> Reason {
        match next_for(&self.roster.members[id], &self.seen(), &self.roster) {
            Decision::Wait(reason) => reason,
            other => panic!("{id} does not wait: {other:?}"),
        }
    }

    /// Takes one step, and checks that it leaves a healthy quorum.
    fn step(&mut self) -> Option<String> {
        let Decision::Take(Step { node, action }) = next_step(&self.seen(), &self.roster) else { return None };
        let peers = &mut self.etcd.peers;
        match &action {
            Action::Roster(entry) => assert!(entry.apply(&self.roster.members[&node].clone(), &mut self.roster)),
            Action::Etcd { at, change } => {
                assert!(peers.iter().any(|peer| peer.id == *at && peer.leader));
                match change {
                    Reconfigure::AddLearner(url) => {
                        assert!(peers.iter().all(|peer| peer.voter && peer.is_healthy()));
                        self.last_id += 1;
                        peers.push(unstarted(self.last_id, url.clone()));
                    }
                    Reconfigure::Promote(id) => peers.iter_mut().for_each(|peer| peer.voter |= peer.id == *id),
                    Reconfigure::MoveLeader(id) => peers.iter_mut().for_each(|peer| peer.leader = peer.id == *id),
                    Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => {
                        assert_ne!(id, at);
                        peers.retain(|peer| peer.id != *id);
                    }
                }
                assert_eq!(self.etcd.can_lose(&[]), Ok(()));
            }
        }
        Some(format!("{node}: {action}"))
    }

    fn settle(&mut self) -> Vec<String> {
        let steps: Vec<_> = std::iter::from_fn(|| self.step()).take(50).collect();
        assert!(steps.len() < 50, "{steps:#?}");
        steps
    }

    /// Adds a prepared controller, and lets it get as far as it can.
    fn seat(&mut self, number: u8) -> Vec<String> {
        self.add(number, Role::Controller, Phase::Prepared);
        self.settle()
    }
}

fn unstarted(id: u64, url: String) -> Peer {
    let (name, silence, known_for) = (String::new(), Some(Duration::ZERO), Duration::ZERO);
    Peer { id, name, peer_urls: vec![url], voter: false, leader: false, silence, known_for }
}

mod departures;
mod joins;
