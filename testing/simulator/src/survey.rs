//! What a controller learns when it asks etcd for its members.

use std::{net::SocketAddr, time::Duration};

use evenkeel_api::membership::Member;
use evenkeel_config::EtcdCluster;
use evenkeel_plan::{
    etcd::members::{self, MemberList, Peer},
    membership::departure,
};

use crate::{
    etcd::Listed,
    world::{World, place_of},
};

impl World {
    /// Where no list can be proven, the planner is offered one that may be stale, and has to refuse it.
    pub fn survey(
        &mut self,
        host: usize,
        cluster: EtcdCluster,
        endpoints: Vec<(SocketAddr, Option<String>)>,
    ) -> Option<MemberList> {
        let at = place_of(cluster);
        let etcd = &self.etcds[at];
        let old_lists = &self.old_lists[at];
        let reachable = endpoints.into_iter().filter_map(|(address, id)| {
            let server = &etcd.servers[etcd.server_at(address)?];
            let is_named = id.is_none_or(|id| u64::from_str_radix(&id, 16).ok() == server.id());
            (is_named && server.answers() && self.hosts.linked(host, server.host)).then_some(server)
        });
        let asked = reachable.max_by_key(|server| etcd.proves_quorum(server, &self.hosts))?;
        let (list, proven) = if self.faults.reads_are_stale && !old_lists.is_empty() {
            (&old_lists[self.rng.usize(..old_lists.len())], false)
        } else {
            (&asked.data.as_ref()?.view, etcd.proves_quorum(asked, &self.hosts))
        };
        let peer = |listed: &Listed| {
            let is_healthy = etcd.server_of(listed).is_some_and(|server| {
                let knows_leader = server.answers() && etcd.hears_leader(server, &self.hosts);
                let works = if listed.votes { etcd.proves_quorum(server, &self.hosts) } else { knows_leader };
                works && self.hosts.linked(host, server.host)
            });
            let server = &etcd.servers[listed.server];
            Peer {
                id: listed.id,
                name: if listed.has_started { server.name.clone() } else { String::new() },
                peer_urls: vec![server.peer_url.clone()],
                voter: listed.votes,
                leader: is_healthy && etcd.leader == Some(listed.server),
                silence: (!is_healthy).then_some(Duration::ZERO),
                known_for: Duration::ZERO,
            }
        };
        Some(MemberList::new(cluster, proven, list.iter().map(peer).collect()))
    }

    pub fn surveys_for(&mut self, host: usize, leaver: &Member) -> Vec<MemberList> {
        let survey = |cluster| self.survey(host, cluster, members::list_endpoints(&self.membership, cluster));
        departure::clusters_of(leaver).filter_map(survey).collect()
    }
}
