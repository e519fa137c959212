//! Turns single looks into durations. A new leader starts afresh, and so errs towards patience.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{etcd::EtcdMemberState, membership::Membership};
use evenkeel_config::{Component, EtcdCluster};

use super::{Agent, MemberList, ObservedMembers, queue};
use crate::etcd::repair::Policy;

/// Each `clock` is a reading of one that never goes back.
#[derive(Clone, Debug, Default)]
pub struct MemberTimers {
    queued: Stopwatches<(String, Component)>,
    clusters: BTreeMap<EtcdCluster, Watched>,
}

#[derive(Clone, Debug, Default)]
struct Watched {
    listed: Stopwatches<u64>,
    unhealthy: Stopwatches<u64>,
    steady_since: Option<(Duration, Shape)>,
}

/// Each member's ID and whether it votes, leads and is healthy, and each etcd member's member state.
type Shape = (Vec<(u64, [bool; 3])>, Vec<EtcdMemberState>);

impl MemberTimers {
    /// Begins a look, as yet without any etcd. `now` is in Unix seconds.
    pub fn look(
        &mut self,
        membership: &Membership,
        policy: &Policy,
        agents: BTreeMap<String, Agent>,
        clock: Duration,
        now: i64,
    ) -> ObservedMembers {
        let waiting = queue::waiting(membership, policy, now)
            .into_iter()
            .map(|(member, etcd_member)| (member.id.clone(), etcd_member));
        ObservedMembers { etcd: BTreeMap::new(), agents, queued: self.queued.run_only(waiting, clock), now }
    }

    /// Fills in the durations of a list that was made after `roster` was read, and adds it to the look.
    pub fn add(&mut self, seen: &mut ObservedMembers, mut etcd: MemberList, membership: &Membership, clock: Duration) {
        let watched = self.clusters.entry(etcd.cluster).or_default();
        let listed = watched.listed.run_only(etcd.peers.iter().map(|peer| peer.id), clock);
        let unhealthy = etcd.peers.iter().filter(|peer| !peer.is_healthy()).map(|peer| peer.id);
        let unhealthy = watched.unhealthy.run_only(unhealthy, clock);
        for peer in &mut etcd.peers {
            peer.known_for = listed.get(&peer.id).copied().unwrap_or_default();
            peer.silence = unhealthy.get(&peer.id).copied();
        }
        let mut peers: Vec<_> = etcd.peers.iter().map(|it| (it.id, [it.voter, it.leader, it.is_healthy()])).collect();
        peers.sort_unstable();
        let etcd_members =
            membership.etcd_members().filter(|(_, component, _)| component.etcd_cluster() == Some(etcd.cluster));
        let shape = (peers, etcd_members.map(|(.., etcd_member)| etcd_member.member_state.clone()).collect());
        watched.steady_since.take_if(|(_, earlier)| *earlier != shape);
        etcd.steady_for = clock.saturating_sub(watched.steady_since.get_or_insert((clock, shape)).0);
        seen.etcd.insert(etcd.cluster, etcd);
    }

    /// That cluster's members could not be listed.
    pub fn miss(&mut self, cluster: EtcdCluster) {
        self.clusters.entry(cluster).or_default().steady_since = None;
    }
}

/// Since when each of some things has been so, without a break.
#[derive(Clone, Debug)]
struct Stopwatches<K>(BTreeMap<K, Duration>);

impl<K> Default for Stopwatches<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone> Stopwatches<K> {
    fn run_only(&mut self, keys: impl Iterator<Item = K>, clock: Duration) -> BTreeMap<K, Duration> {
        self.0 = keys.map(|key| (key.clone(), self.0.get(&key).copied().unwrap_or(clock))).collect();
        self.0.iter().map(|(key, since)| (key.clone(), clock.saturating_sub(*since))).collect()
    }
}
