//! A model of one etcd cluster. It shares no code with what it tests.
//!
//! There is one log of committed writes, and each data directory holds a part of it from its beginning.

mod raft;
mod reconfigure;
mod server;
mod start;

use std::{net::SocketAddr, rc::Rc};

use evenkeel_config::{Component, EtcdCluster};

pub use self::{
    reconfigure::Change,
    server::{Data, Death, Flaw, Process, Server},
    start::FirstStart,
};
use crate::hosts::{HOSTS, Hosts, Seconds};

pub struct Etcd {
    pub cluster: EtcdCluster,
    /// Host N's permanent member is server N. The auxiliaries come after them.
    pub servers: Vec<Server>,
    /// The committed membership. It is empty until the bootstrap.
    pub list: Rc<Vec<Listed>>,
    pub commit: u64,
    pub leader: Option<usize>,
    /// Clients have been let in, so its writes matter.
    pub is_used: bool,
    /// A change in the leader's log whose caller has stopped waiting, and when it will be committed.
    pub proposal: Option<(Change, Seconds)>,
    /// An operator can turn the strict reconfiguration check off, so our rules must hold without it.
    pub is_strict: bool,
    last_id: u64,
    last_pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    pub id: u64,
    /// Stands for its peer address.
    pub server: usize,
    pub votes: bool,
    pub has_started: bool,
}

impl Etcd {
    pub fn new(cluster: EtcdCluster, is_strict: bool) -> Self {
        let mut servers: Vec<_> = (0..HOSTS).map(|host| Server::new(host, cluster.component())).collect();
        let is_main = cluster == EtcdCluster::Main;
        servers.extend(Component::AUXILIARIES.iter().filter(|_| is_main).map(|component| Server::new(0, *component)));
        let (list, commit, leader, is_used, proposal, last_pid) = Default::default();
        Self {
            cluster,
            servers,
            list,
            commit,
            leader,
            is_used,
            proposal,
            is_strict,
            last_pid,
            last_id: if is_main { 0x100 } else { 0xd00 },
        }
    }

    pub fn listed(&self, id: u64) -> Option<&Listed> {
        self.list.iter().find(|listed| listed.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Listed> {
        self.list.iter().filter(|listed| listed.votes)
    }

    /// Absent: the data at its address is not that member's.
    pub fn server_of(&self, listed: &Listed) -> Option<&Server> {
        Some(&self.servers[listed.server]).filter(|server| server.id() == Some(listed.id))
    }

    /// Whether more than half of the voters in `list` pass the test.
    pub fn majority(&self, list: &[Listed], test: impl Fn(&Server) -> bool) -> bool {
        let voters = || list.iter().filter(|listed| listed.votes);
        voters().filter(|listed| self.server_of(listed).is_some_and(&test)).count() * 2 > voters().count()
    }

    /// The leader, if a majority still follows it.
    pub fn working_leader(&self, hosts: &Hosts) -> Option<&Server> {
        let leader = &self.servers[self.leader?];
        let follows = |server: &Server| server.runs() && hosts.linked(server.host, leader.host);
        let is_member = leader.id().and_then(|id| self.listed(id)).is_some();
        (leader.runs() && is_member && self.majority(&self.list, follows)).then_some(leader)
    }

    pub fn hears_leader(&self, server: &Server, hosts: &Hosts) -> bool {
        server.runs()
            && server.id().and_then(|id| self.listed(id)).is_some()
            && self.working_leader(hosts).is_some_and(|leader| hosts.linked(server.host, leader.host))
    }

    /// Whether it serves a linearizable read.
    pub fn proves_quorum(&self, server: &Server, hosts: &Hosts) -> bool {
        let votes = || server.id().and_then(|id| self.listed(id)).is_some_and(|listed| listed.votes);
        server.answers() && server.index() == self.commit && votes() && self.hears_leader(server, hosts)
    }

    /// The server at this client or peer address.
    pub fn server_at(&self, address: SocketAddr) -> Option<usize> {
        self.servers.iter().position(|server| [server.sockets.client, server.sockets.peer].contains(&address))
    }

    fn acknowledged(&self, listed: &Listed) -> u64 {
        let (id, index) = self.servers[listed.server].acknowledged;
        if id == listed.id { index } else { 0 }
    }
}
