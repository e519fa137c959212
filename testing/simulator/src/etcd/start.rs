//! What a process makes of its flags and its directory.

use std::rc::Rc;

use super::{Data, Death, Etcd, Flaw, Listed, Process, Server};
use crate::{
    harm::Harm,
    hosts::{Hosts, Seconds},
};

/// The flags that count only without a log.
#[derive(Clone, Copy)]
pub enum FirstStart<'a> {
    New,
    Existing { initial_cluster: &'a str },
}

impl Etcd {
    /// `snapshot_takes` is how long it needs to catch up, if it has nothing yet.
    pub fn start(&mut self, at: usize, flags: FirstStart, snapshot_takes: Seconds, hosts: &Hosts) -> Result<(), Harm> {
        let server = &self.servers[at];
        let early_death = match (server.flaw(), flags) {
            _ if hosts.is_misconfigured[server.host] => Some(Death::PortTaken),
            _ if hosts.disk_is_full[server.host] => Some(Death::NoSpace),
            (Some(flaw @ (Flaw::GarbledDatabase | Flaw::GarbledLog)), _) => Some(Death::OnData(flaw)),
            _ if server.data.is_some() => None,
            (_, FirstStart::New) if self.is_used => return Err(Harm::SecondBootstrap),
            (_, FirstStart::New) => {
                self.found(at);
                None
            }
            (_, FirstStart::Existing { initial_cluster }) => match self.enter(at, initial_cluster, hosts) {
                Ok(listed) if listed.votes => return Err(Harm::VoterForgot),
                entered => entered.err(),
            },
        };
        self.last_pid += 1;
        let server = &mut self.servers[at];
        let catches_up_in = if server.index() == 0 { snapshot_takes } else { 0 };
        server.process =
            Some(Process { pid: self.last_pid, since: hosts.now, frozen_since: None, catches_up_in, is_ready: false });
        if let Some(death) = early_death {
            server.die(death);
        }
        Ok(())
    }

    /// The first controller's ID follows from its address, so a bootstrap that starts over gives the same one.
    fn found(&mut self, at: usize) {
        let id = self.list.first().map_or(self.last_id, |first_controller| first_controller.id);
        self.list = Rc::new(vec![Listed { id, server: at, votes: true, has_started: true }]);
        self.commit = 100;
        self.servers[at].data = Some(Data { id, index: self.commit, view: self.list.clone(), flaw: None });
    }

    /// It asks a peer for the members, and takes the ID of the one at its own address.
    fn enter(&mut self, at: usize, initial_cluster: &str, hosts: &Hosts) -> Result<Listed, Death> {
        let host = self.servers[at].host;
        let is_named = |server: &Server| initial_cluster.contains(&server.peer_url);
        let peer = self.servers.iter().find(|peer| peer.runs() && hosts.linked(host, peer.host) && is_named(peer));
        let view = peer.and_then(|peer| peer.data.as_ref()).ok_or(Death::NoPeerAnswers)?.view.clone();
        let are_alike = view.len() == initial_cluster.split(',').count()
            && view.iter().all(|listed| is_named(&self.servers[listed.server]));
        let own = *view.iter().find(|listed| listed.server == at && are_alike).ok_or(Death::OtherMembers)?;
        let flaw = (self.acknowledged(&own) > 0).then_some(Flaw::Forgetful);
        self.servers[at].data = Some(Data { id: own.id, index: 0, view, flaw });
        Ok(own)
    }
}
