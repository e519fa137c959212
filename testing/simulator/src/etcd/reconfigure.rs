//! Changes to the members, and etcd's reasons for refusing them.

use std::rc::Rc;

use super::{Etcd, Listed};
use crate::hosts::{Hosts, Seconds};

/// How long the strict check wants a peer to have been connected. A frozen peer's connection lasts as long.
const HEALTH_INTERVAL: Seconds = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// At this server's peer address.
    AddLearner(usize),
    Promote(u64),
    Remove(u64),
}

impl Etcd {
    /// What the server `at` says before it proposes a change.
    pub fn check(&self, at: usize, change: Change, hosts: &Hosts) -> Result<(), &'static str> {
        let connected_for = |listed: &Listed| self.connected_for(at, listed, hosts);
        let is_settled =
            |listed: &&Listed| listed.server == at || connected_for(listed).is_some_and(|time| time >= HEALTH_INTERVAL);
        let voters = self.voters().count();
        let settled = if self.is_strict { self.voters().filter(is_settled).count() } else { voters };
        let find = |id| self.listed(id).ok_or("member not found");
        match change {
            Change::AddLearner(_) if settled < voters => Err("unhealthy cluster"),
            Change::AddLearner(server) if self.list.iter().any(|listed| listed.server == server) => {
                Err("Peer URLs already exists")
            }
            Change::AddLearner(_) if voters < self.list.len() => Err("too many learner members in cluster"),
            Change::AddLearner(_) => Ok(()),
            Change::Promote(id) => match find(id)? {
                listed if listed.votes => Err("can only promote a learner member"),
                // The leader goes by what was last acknowledged, and a tenth of the log may be missing.
                listed if self.acknowledged(listed) * 10 < self.commit * 9 => {
                    Err("can only promote a learner member which is in sync with leader")
                }
                _ => Ok(()),
            },
            Change::Remove(id) => match find(id)? {
                listed if !listed.votes => Ok(()),
                _ if voters == 1 => Err("re-configuration failed due to not enough started members"),
                listed if listed.server != at && connected_for(listed).is_none() => Ok(()),
                _ if self.is_strict && settled < 2 + (voters - 1) / 2 => Err("unhealthy cluster"),
                _ => Ok(()),
            },
        }
    }

    fn connected_for(&self, at: usize, listed: &Listed, hosts: &Hosts) -> Option<Seconds> {
        let own = &self.servers[at];
        let peer = self.server_of(listed)?;
        let process = peer.process.filter(|_| hosts.linked(own.host, peer.host))?;
        let since = process.since.max(own.process?.since).max(hosts.linked_since(own.host, peer.host));
        process.frozen_since.is_none_or(|since| hosts.now < since + HEALTH_INTERVAL).then_some(hosts.now - since)
    }

    /// Commits a change. One that the members have outgrown since it was proposed does nothing.
    pub fn apply(&mut self, change: Change, hosts: &Hosts) {
        let has_room = |server| self.list.iter().all(|listed| listed.votes && listed.server != server);
        let mut list = Vec::clone(&self.list);
        match change {
            Change::AddLearner(server) if has_room(server) => {
                self.last_id += 1;
                list.push(Listed { id: self.last_id, server, votes: false, has_started: false });
            }
            Change::AddLearner(_) => {}
            Change::Promote(id) => list.iter_mut().for_each(|listed| listed.votes |= listed.id == id),
            Change::Remove(id) => list.retain(|listed| listed.id != id),
        }
        self.list = Rc::new(list);
        self.write(hosts);
    }
}
