mod departures;
mod joins;
mod lifecycle;

use std::{collections::BTreeMap, net::Ipv4Addr, time::Duration};

use evenkeel_api::{
    etcd::{EtcdMember, Sockets},
    membership::{ControlPlane, Endpoints, Identity, Maintenance, Profile, Role},
};
use evenkeel_config::{Cluster, Sha256};

use super::*;

pub(crate) const LONG: Option<Duration> = Some(DEAD_AFTER);

#[derive(Debug, PartialEq)]
enum Decision {
    /// With the ID of the node for which it is taken.
    Take(String, Action),
    Wait(Reason),
    Rest,
}

/// A membership and its etcd clusters. Node `nN` has that for its ID too, and an initial voter's etcd ID is N.
#[derive(Clone)]
pub(crate) struct World {
    pub membership: Membership,
    pub policy: Policy,
    pub etcd: MemberList,
    pub datastores: Vec<MemberList>,
    pub agents: BTreeMap<String, Agent>,
    pub queued: BTreeMap<(String, Component), Duration>,
    pub now: i64,
    last_id: u64,
}

impl World {
    /// n1 leads.
    pub fn with_voters(count: u8) -> Self {
        let mut world = Self {
            membership: Membership::default(),
            policy: Policy::of(&Cluster::default()),
            etcd: MemberList::new(EtcdCluster::Main, true, Vec::new()),
            datastores: Vec::new(),
            agents: BTreeMap::new(),
            queued: BTreeMap::new(),
            now: 0,
            last_id: 0xa0,
        };
        for number in 1..=count {
            let member = world.add(number, Role::Controller, Phase::Member);
            let at = member.profile.endpoints.control_plane.unwrap();
            let sockets = Sockets { client: at.etcd, peer: at.etcd_peer };
            member
                .etcd_members
                .insert(Component::Etcd, EtcdMember::new(sockets, EtcdMemberState::Voting { id: number.to_string() }));
            let name = member.id.clone();
            let url = sockets.peer_url();
            let voter = Peer { name, voter: true, leader: number == 1, silence: None, ..unstarted(number.into(), url) };
            world.etcd.peers.push(voter);
        }
        world
    }

    pub fn add(&mut self, number: u8, role: Role, phase: Phase) -> &mut Member {
        let id = format!("n{number}");
        let address = Ipv4Addr::new(10, 0, 0, number);
        let at = |port| SocketAddr::from((address, port));
        let control_plane = ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) };
        let control_plane = (role == Role::Controller).then_some(control_plane);
        let endpoints = Endpoints { node_api: at(6442), kubelet: at(10250), control_plane };
        let member = Member {
            id: id.clone(),
            identity: Identity::new(id.clone(), address),
            role,
            key: Sha256([number; 32]),
            phase,
            pod_subnet: format!("10.244.{number}.0/24").parse().unwrap(),
            secondary_pod_subnet: None,
            profile: Profile { endpoints, labels: [].into(), taints: Vec::new(), resolvers: Vec::new() },
            admitted_at: number.into(),
            token: phase.is_joining().then(|| "t".into()),
            added_member: None,
            etcd_members: Default::default(),
            maintenance: Maintenance::Off,
            waiting: None,
            has_lost_address: false,
            is_behind: false,
            rollout_progress: Default::default(),
        };
        self.agents.insert(id.clone(), Agent::default());
        self.membership.members.entry(id).or_insert(member)
    }

    pub fn member(&mut self, id: &str) -> &mut Member {
        self.membership.members.get_mut(id).unwrap()
    }

    pub fn set(&mut self, id: &str, phase: Phase) {
        self.member(id).phase = phase;
    }

    pub fn peer(&mut self, id: &str) -> &mut Peer {
        let url = peer_url(self.member(id)).unwrap();
        self.etcd.peers.iter_mut().find(|peer| peer.peer_urls.contains(&url)).unwrap()
    }

    pub fn agent(&mut self, id: &str) -> &mut Agent {
        self.agents.get_mut(id).unwrap()
    }

    pub fn queue(&mut self, id: &str, waited: Duration) {
        self.queued.insert((id.into(), Component::Etcd), waited);
    }

    pub fn kill(&mut self, id: &str) {
        self.peer(id).silence = LONG;
    }

    pub fn start(&mut self, id: &str) {
        let peer = self.peer(id);
        peer.name = id.into();
        peer.silence = None;
    }

    fn observed(&self) -> ObservedMembers {
        let etcd = self.datastores.iter().chain([&self.etcd]).map(|etcd| (etcd.cluster, etcd.clone())).collect();
        ObservedMembers { etcd, agents: self.agents.clone(), queued: self.queued.clone(), now: self.now }
    }

    /// The most urgent step, or else the first reason for waiting.
    fn decision(&self) -> Decision {
        match needs(&self.observed(), &self.membership, &self.policy).into_iter().next() {
            Some(Need { member, next: Ok(action), .. }) => Decision::Take(member.id.clone(), action),
            Some(Need { next: Err(reason), .. }) => Decision::Wait(reason),
            None => Decision::Rest,
        }
    }

    pub fn reason(&self, id: &str) -> Reason {
        match needs(&self.observed(), &self.membership, &self.policy).into_iter().find(|need| need.member.id == id) {
            Some(Need { next: Err(reason), .. }) => reason,
            other => panic!("{id} does not wait: {other:?}"),
        }
    }

    /// Takes one step, and checks that it leaves a healthy quorum.
    pub fn step(&mut self) -> Option<String> {
        let Decision::Take(node, action) = self.decision() else { return None };
        match &action {
            Action::Membership(change) => {
                let planned = self.membership.members[&node].clone();
                assert!(change.apply(&planned, self.membership.epoch, &mut self.membership))
            }
            Action::Etcd { cluster, at, change } => {
                let etcd = self.datastores.iter_mut().find(|etcd| etcd.cluster == *cluster).unwrap_or(&mut self.etcd);
                let peers = &mut etcd.peers;
                assert!(peers.iter().any(|peer| peer.id == *at && peer.leader));
                match change {
                    Reconfigure::AddLearner(url) => {
                        assert!(peers.iter().all(|peer| peer.voter && peer.is_healthy()));
                        self.last_id += 1;
                        peers.push(unstarted(self.last_id, url.clone()));
                    }
                    Reconfigure::Promote(id) => peers.iter_mut().for_each(|peer| peer.voter |= peer.id == *id),
                    Reconfigure::MoveLeader(id) => peers.iter_mut().for_each(|peer| peer.leader = peer.id == *id),
                    Reconfigure::Update { id, peer_url } => {
                        peers.iter_mut().find(|peer| peer.id == *id).unwrap().peer_urls = vec![peer_url.clone()];
                    }
                    Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => {
                        assert_ne!(id, at);
                        peers.retain(|peer| peer.id != *id);
                    }
                }
                assert_eq!(etcd.can_lose(&[], &Membership::default()), Ok(()));
            }
        }
        Some(format!("{node}: {action}"))
    }

    pub fn settle(&mut self) -> Vec<String> {
        let steps: Vec<_> = std::iter::from_fn(|| self.step()).take(50).collect();
        assert!(steps.len() < 50, "{steps:#?}");
        steps
    }

    /// Adds a prepared controller, and lets it get as far as it can.
    pub fn prepare_joiner(&mut self, number: u8) -> Vec<String> {
        self.add(number, Role::Controller, Phase::Prepared);
        self.settle()
    }
}

pub(crate) fn unstarted(id: u64, url: String) -> Peer {
    let name = String::new();
    let silence = Some(Duration::ZERO);
    let known_for = Duration::ZERO;
    Peer { id, name, peer_urls: vec![url], voter: false, leader: false, silence, known_for }
}
