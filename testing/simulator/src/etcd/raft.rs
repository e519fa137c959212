//! What etcd does by itself: it elects, replicates, and exits.

use std::rc::Rc;

use fastrand::Rng;

use super::{Death, Etcd, Flaw, Server};
use crate::hosts::{Hosts, Seconds};

impl Etcd {
    /// Ends the processes that cannot go on. A garbled page or log goes unnoticed until `is_found_out`.
    pub fn reap(&mut self, hosts: &Hosts, is_found_out: bool) {
        for at in 0..self.servers.len() {
            let server = &self.servers[at];
            let Some(data) = server.data.as_ref().filter(|_| server.runs()) else { continue };
            let knows_of_removal = |other: &Server| {
                let view = other.data.as_ref().filter(|its| its.index >= data.index).map(|its| &its.view);
                other.runs()
                    && hosts.linked(server.host, other.host)
                    && view.is_some_and(|view| view.iter().all(|listed| listed.id != data.id))
            };
            let death = match data.flaw {
                _ if hosts.disk_is_full[server.host] => Death::NoSpace,
                _ if self.listed(data.id).is_none() && self.servers.iter().any(knows_of_removal) => Death::Removed,
                Some(flaw @ (Flaw::GarbledDatabase | Flaw::GarbledLog)) if is_found_out => Death::OnData(flaw),
                Some(Flaw::Forgetful) if self.hears_leader(server, hosts) => Death::OnData(Flaw::Forgetful),
                _ => continue,
            };
            self.servers[at].die(death);
        }
    }

    /// Gives the new leader, if one was needed and could be found. Each candidate goes by its own list of members.
    pub fn elect(&mut self, hosts: &Hosts, rng: &mut Rng) -> Option<usize> {
        if self.working_leader(hosts).is_some() {
            return None;
        }
        let wins = |at: &usize| {
            let candidate = &self.servers[*at];
            let Some(data) = candidate.data.as_ref().filter(|_| candidate.runs()) else { return false };
            let grants = |voter: &Server| {
                voter.runs() && hosts.linked(candidate.host, voter.host) && voter.index() <= data.index
            };
            data.view.iter().any(|listed| listed.id == data.id && listed.votes) && self.majority(&data.view, grants)
        };
        let count = self.servers.len();
        let first = rng.usize(..self.servers.len());
        self.leader = (0..count).map(|turn| (first + turn) % count).find(wins);
        let leader = self.leader?;
        self.lead(leader);
        // The new leader commits what is in its log before it serves anything, and the rest is lost.
        self.proposal = self.proposal.filter(|_| rng.bool()).map(|(change, _)| (change, hosts.now));
        Some(leader)
    }

    fn lead(&mut self, leader: usize) {
        self.leader = Some(leader);
        for server in &mut self.servers {
            server.acknowledged = (0, 0);
            server.data.iter_mut().for_each(|data| _ = data.flaw.take_if(|flaw| *flaw == Flaw::Forgetful));
        }
    }

    pub fn move_leader(&mut self, at: usize, transferee: u64, hosts: &Hosts) -> Result<(), &'static str> {
        let transferee = *self.listed(transferee).filter(|listed| listed.votes).ok_or("bad leader transferee")?;
        if self.leader != Some(at) {
            return Err("not leader");
        }
        self.server_of(&transferee).filter(|server| self.proves_quorum(server, hosts)).ok_or("request timed out")?;
        self.lead(transferee.server);
        Ok(())
    }

    /// Lets time pass for those that are being sent a snapshot, and commits a client's write.
    pub fn replicate(&mut self, hosts: &Hosts, passed: Seconds) {
        let Some(leader) = self.working_leader(hosts).map(|leader| leader.host) else { return };
        for at in 0..self.list.len() {
            let listed = self.list[at];
            let server = &mut self.servers[listed.server];
            if server.id() != Some(listed.id) || !server.runs() || !hosts.linked(server.host, leader) {
                continue;
            }
            server.process.iter_mut().for_each(|it| it.catches_up_in = it.catches_up_in.saturating_sub(passed));
            if !listed.has_started {
                Rc::make_mut(&mut self.list)[at].has_started = true;
            }
        }
        self.write(hosts);
    }

    /// Commits one entry, which every member in the leader's reach then holds.
    pub(super) fn write(&mut self, hosts: &Hosts) {
        let Some(leader) = self.leader.map(|leader| &self.servers[leader]) else { return };
        // A snapshot is a copy of the leader's database, with whatever was altered in it.
        let from = leader.host;
        let inherited = leader.flaw().filter(|flaw| matches!(flaw, Flaw::Altered(_)));
        let before = leader.data.as_ref().map_or_else(|| self.list.clone(), |data| data.view.clone());
        self.commit += 1;
        for server in self.servers.iter_mut().filter(|server| server.runs() && hosts.linked(server.host, from)) {
            let (Some(data), Some(process)) = (&mut server.data, &mut server.process) else { continue };
            let is_member = before.iter().any(|listed| listed.id == data.id);
            if !is_member || process.catches_up_in > 0 || data.flaw == Some(Flaw::Forgetful) {
                continue;
            }
            if data.index == 0 {
                data.flaw = inherited;
            }
            data.index = self.commit;
            data.view = self.list.clone();
            process.is_ready = true;
            server.acknowledged = (data.id, data.index);
        }
    }
}
