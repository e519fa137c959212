//! A controller: what it stores, and what its agent knows only until it is killed.

use std::{net::SocketAddr, sync::LazyLock};

use evenkeel_api::{
    etcd::local_member::LocalMember,
    membership::{ControlPlane, Endpoints, Identity, Maintenance, Member, Phase, Profile, Role},
    node_api::{Heartbeat, TokenSecret},
    node_state::{
        NodeCredentials, NodeState,
        cluster_view::JoinState,
        generations::{Generation, Proposal},
    },
};
use evenkeel_config::{Component, Config, Secret, Sha256};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{
    components::render,
    etcd::{
        health::{self, ExitCause},
        local_members::{self, Findings},
    },
};

use crate::{
    harm::Harm,
    hosts::{self, Seconds},
    world::{MAIN, World, note},
};

pub struct Node {
    pub host: usize,
    pub key: Sha256,
    pub state: NodeState,
    /// Its balancer's backends, which outlive the agent.
    pub pool: Vec<SocketAddr>,
    pub supervised: Vec<Supervised>,
    pub findings: Findings,
    /// Its agent does not run before then.
    pub agent_back_at: Seconds,
    /// Its agent runs, and gets through to no controller before then.
    pub mute_until: Seconds,
    /// The last heartbeat that a controller has received from this agent.
    pub last_heartbeat: Option<Heartbeat>,
}

/// What the agent knows of one of its etcd members.
pub struct Supervised {
    pub component: Component,
    /// The member ID that its process was started with. This alone outlives the agent.
    pub started_with: Option<String>,
    pub exits: u32,
    pub exit_cause: Option<ExitCause>,
    pub starts_at: Seconds,
    pub history: health::HealthHistory,
}

/// Nothing here proves a key, so one does for all.
static KEY: LazyLock<NodeKey> = LazyLock::new(|| NodeKey::generate().unwrap());

impl Supervised {
    pub fn new(component: Component, started_with: Option<String>) -> Self {
        Self { component, started_with, exits: 0, exit_cause: None, starts_at: 0, history: Default::default() }
    }
}

impl Node {
    fn new(host: usize, number: u8, config: &Config) -> Self {
        let id = format!("n{number}");
        let identity = Identity::new(hosts::name(host), hosts::address(host));
        let credentials = NodeCredentials { id, key: KEY.clone(), cluster_id: String::new(), trust: [].into() };
        let proposal = Proposal { config: config.clone(), document: None, origins: Default::default(), source: None };
        let mut state = NodeState::new(credentials, identity, Default::default(), Generation::first(proposal, None));
        // With this, a member's first answer is all that a bootstrap needs.
        state.cluster.inherited = Some(1);
        let datastores = config.cluster.etcd.datastores.keys().map(|name| Component::Datastore(*name));
        let supervised =
            [Component::Etcd].into_iter().chain(datastores).map(|component| Supervised::new(component, None)).collect();
        Self {
            host,
            key: Sha256([number; 32]),
            state,
            pool: Vec::new(),
            supervised,
            findings: Findings::new(),
            agent_back_at: 0,
            mute_until: 0,
            last_heartbeat: None,
        }
    }

    fn entry(&self, phase: Phase, admitted_at: i64) -> Member {
        let etcd = hosts::sockets(self.host, Component::Etcd);
        let at = |port| (hosts::address(self.host), port).into();
        let control_plane = Some(ControlPlane { api: at(6443), etcd: etcd.client, etcd_peer: etcd.peer });
        let endpoints = Endpoints { node_api: at(6442), kubelet: at(10250), control_plane };
        Member {
            id: self.state.id.clone(),
            identity: self.state.identity.clone(),
            role: Role::Controller,
            key: self.key,
            phase,
            pod_subnet: self.state.pod_subnet,
            secondary_pod_subnet: None,
            profile: Profile { endpoints, labels: [].into(), taints: Vec::new(), resolvers: Vec::new() },
            admitted_at,
            token: phase.is_joining().then(String::new),
            added_member: None,
            etcd_members: [].into(),
            maintenance: Maintenance::Off,
            waiting: None,
            has_lost_address: false,
            is_behind: false,
            rollout_progress: Default::default(),
        }
    }

    pub fn local_member_mut(&mut self, component: Component) -> &mut LocalMember {
        self.state.etcd.local_members.entry(component).or_default()
    }

    pub fn kill_agent(&mut self, back_at: Seconds) {
        self.agent_back_at = back_at;
        self.last_heartbeat = None;
        self.findings.clear();
        for supervised in &mut self.supervised {
            *supervised = Supervised::new(supervised.component, supervised.started_with.take());
        }
    }

    pub fn render_pool(&mut self) {
        let place = render::place(&self.state);
        let own = place.local_members.iter().filter(|(_, local_member)| place.votes && local_member.serves());
        let own = own.map(|(component, _)| (*component, hosts::sockets(self.host, *component).client));
        let of_main = own.chain(place.voters).filter(|(component, _)| !matches!(component, Component::Datastore(_)));
        self.pool = of_main.map(|(_, address)| address).collect();
    }
}

impl World {
    pub fn bootstrap(&mut self) -> Result<(), Harm> {
        let mut node = Node::new(0, 0, &self.config);
        if local_members::lacks_auxiliaries(&node.state) {
            node.state
                .etcd
                .local_members
                .extend(Component::AUXILIARIES.map(|component| (component, LocalMember::default())));
            node.supervised.extend(Component::AUXILIARIES.map(|component| Supervised::new(component, None)));
        }
        self.enrol(node, Phase::Member)
    }

    /// The host has been reset, if it held another node before.
    pub fn join(&mut self, host: usize) -> Result<(), Harm> {
        self.servers_on(host)
            .for_each(|server| (server.process, server.data, server.death, server.is_unlinked) = Default::default());
        let number = self.membership.members.len() + self.membership.removed.len();
        let mut node = Node::new(host, number as u8, &self.config);
        node.state.cluster.join_state =
            JoinState::Joining { token_secret: TokenSecret { id: String::new(), secret: Secret::new("") } };
        node.state.etcd.local_members.clear();
        note!(self, "{} joins", hosts::name(host));
        self.enrol(node, Phase::Admitted)
    }

    fn enrol(&mut self, node: Node, phase: Phase) -> Result<(), Harm> {
        let mut membership = (*self.membership).clone();
        membership.members.insert(node.state.id.clone(), node.entry(phase, self.hosts.unix_time()));
        let host = node.host;
        self.nodes[host] = Some(Box::new(node));
        self.write_membership(membership)
    }

    pub fn agent_runs(&self, node: &Node) -> bool {
        !self.hosts.is_off[node.host] && node.agent_back_at <= self.hosts.now
    }

    pub fn reaches_membership(&self, node: &Node) -> bool {
        let main = &self.etcds[MAIN];
        let mut servers = node.pool.iter().filter_map(|address| main.server_at(*address)).map(|at| &main.servers[at]);
        servers.any(|server| self.hosts.linked(node.host, server.host) && main.proves_quorum(server, &self.hosts))
    }

    pub fn run_agent(&mut self, node: &mut Node) -> Result<(), Harm> {
        if node.state.cluster.is_out() {
            self.servers_on(node.host).for_each(|server| server.stop());
            return Ok(());
        }
        for at in 0..node.supervised.len() {
            let is_rendered = at == 0 || !node.state.cluster.is_joining();
            if is_rendered && self.agent_runs(node) {
                self.supervise(node, at)?;
            }
            if is_rendered && self.agent_runs(node) {
                self.check_health(node, at);
            }
        }
        if self.agent_runs(node) && node.mute_until <= self.hosts.now { self.heartbeat(node) } else { Ok(()) }
    }

    /// Marks a point between two steps of an agent, at which it may be killed.
    pub fn is_killed_here(&mut self, node: &mut Node) -> bool {
        let is_killed = self.faults.strikes(&mut self.rng);
        if is_killed {
            note!(self, "! the agent of {} is killed", hosts::name(node.host));
            node.kill_agent(self.hosts.now + self.rng.u32(1..14));
            self.terms[node.host] = None;
        }
        is_killed
    }
}
