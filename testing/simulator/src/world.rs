//! All that exists in one history, and the order in which its parts take their turns.

use std::{rc::Rc, sync::Arc};

use evenkeel_api::membership::{Member, Membership};
use evenkeel_config::{Component, Config, EtcdCluster};
use evenkeel_plan::etcd::members::Policy;
use fastrand::Rng;

use crate::{
    checker::Checker,
    etcd::{Etcd, Listed, Server},
    faults::Faults,
    harm::{AllRulesBut, Harm, Safeguard},
    heartbeat::LateMessage,
    hosts::{self, HOSTS, Hosts, Seconds},
    leader::{Lease, Term},
    node::Node,
};

/// The main cluster's place in `World::etcds`. A datastore comes after it.
pub const MAIN: usize = 0;

pub fn place_of(cluster: EtcdCluster) -> usize {
    if cluster == EtcdCluster::Main { MAIN } else { MAIN + 1 }
}

pub struct World {
    pub rng: Rng,
    pub hosts: Hosts,
    pub etcds: Vec<Etcd>,
    /// It is stored in the main etcd, so it is read and written only through a member with a quorum.
    pub membership: Arc<Membership>,
    pub lease: Option<Lease>,
    pub config: Rc<Config>,
    pub policy: Policy<AllRulesBut>,
    pub nodes: [Option<Box<Node>>; HOSTS],
    pub terms: [Option<Box<Term>>; HOSTS],
    /// Messages that are late.
    pub late_messages: Vec<LateMessage>,
    /// Every list of members that each cluster has had.
    pub old_lists: [Vec<Rc<Vec<Listed>>>; 2],
    pub faults: Faults,
    pub checker: Checker,
    pub left_out: Option<Safeguard>,
    /// Counts what has happened, so that a lull can be skipped over.
    pub events: u32,
    /// Kept only when a history is replayed.
    pub trace: Option<Vec<String>>,
}

/// One server of one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub cluster: usize,
    pub server: usize,
}

macro_rules! note {
    ($world:expr, $($text:tt)*) => {{
        $world.events += 1;
        if $world.trace.is_some() {
            let line = format!("{:>5} s  {}", $world.hosts.now, format_args!($($text)*));
            $world.trace.iter_mut().for_each(|trace| trace.push(line.clone()));
        }
    }};
}
pub(crate) use note;

impl World {
    pub fn new(rng: Rng, config: Config, is_strict: bool, left_out: Option<Safeguard>) -> Self {
        let datastores = config.cluster.etcd.datastores.keys().map(|name| EtcdCluster::Datastore(*name));
        let etcds =
            [EtcdCluster::Main].into_iter().chain(datastores).map(|cluster| Etcd::new(cluster, is_strict)).collect();
        let Policy { rebuild, auxiliaries_until, datastores, .. } = Policy::of(&config.cluster);
        let policy = Policy { rebuild, auxiliaries_until, datastores, rules: AllRulesBut(left_out) };
        let membership = Arc::new(Membership { epoch: 1, ..Membership::default() });
        let config = Rc::new(config);
        Self {
            rng,
            hosts: Default::default(),
            etcds,
            membership,
            lease: None,
            config,
            policy,
            nodes: Default::default(),
            terms: Default::default(),
            late_messages: Default::default(),
            old_lists: Default::default(),
            faults: Default::default(),
            checker: Default::default(),
            left_out,
            events: 0,
            trace: None,
        }
    }

    pub fn tick(&mut self, seconds: Seconds) -> Result<(), Harm> {
        self.hosts.now += seconds;
        self.advance_faults();
        self.run_etcds(seconds)?;
        self.deliver_late_messages()?;
        let first = self.rng.usize(..HOSTS);
        for host in (0..HOSTS).map(|turn| (first + turn) % HOSTS) {
            if let Some(mut node) = self.nodes[host].take() {
                let outcome = self.run_agent(&mut node);
                self.nodes[host] = Some(node);
                outcome?;
            }
        }
        self.expire_lease();
        (0..HOSTS).try_for_each(|turn| self.run_leader((first + turn) % HOSTS))
    }

    pub fn run_etcds(&mut self, seconds: Seconds) -> Result<(), Harm> {
        for cluster in 0..self.etcds.len() {
            let etcd = &mut self.etcds[cluster];
            let running = |etcd: &Etcd| etcd.servers.iter().filter(|server| server.runs()).count();
            let before = running(etcd);
            etcd.reap(&self.hosts, self.faults.is_calm() || self.rng.u8(..4) == 0);
            self.checker.upsets += u32::from(running(etcd) < before);
            if let Some(server) = etcd.elect(&self.hosts, &mut self.rng) {
                if etcd.servers[server].index() < etcd.commit {
                    return Err(Harm::WritesLost);
                }
                note!(self, "{} leads", self.label(Spot { cluster, server }));
            }
            self.etcds[cluster].replicate(&self.hosts, seconds);
            if self.etcds[cluster].proposal.is_some_and(|(_, due)| due <= self.hosts.now) {
                self.commit_proposal(cluster)?;
            }
        }
        Ok(())
    }

    /// The log is committed in order, so a change that was proposed earlier comes first.
    pub fn write_membership(&mut self, mut membership: Membership) -> Result<(), Harm> {
        self.commit_proposal(MAIN)?;
        membership.revision += 1;
        self.membership = Arc::new(membership);
        Ok(())
    }

    pub fn keeps(&self, safeguard: Safeguard) -> bool {
        self.left_out != Some(safeguard)
    }

    pub fn server(&self, spot: Spot) -> &Server {
        &self.etcds[spot.cluster].servers[spot.server]
    }

    pub fn server_mut(&mut self, spot: Spot) -> &mut Server {
        &mut self.etcds[spot.cluster].servers[spot.server]
    }

    pub fn spot(&self, host: usize, component: Component) -> Spot {
        match component {
            Component::Auxiliary(number) => Spot { cluster: MAIN, server: HOSTS + usize::from(number) - 1 },
            Component::Datastore(_) => Spot { cluster: MAIN + 1, server: host },
            _ => Spot { cluster: MAIN, server: host },
        }
    }

    pub fn servers_on(&mut self, host: usize) -> impl Iterator<Item = &mut Server> {
        self.etcds.iter_mut().flat_map(|etcd| &mut etcd.servers).filter(move |server| server.host == host)
    }

    pub fn member_on(&self, host: usize) -> Option<&Member> {
        self.membership.members.values().find(|member| hosts::of(member) == host)
    }

    pub fn label(&self, spot: Spot) -> String {
        let server = self.server(spot);
        let id = server.id().map(|id| format!(" ({id:x})")).unwrap_or_default();
        format!("{} on {}{id}", server.component, hosts::name(server.host))
    }
}
