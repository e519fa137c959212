//! Turns single observations into durations. A new leader starts from zero, and so waits too long rather than too little.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{etcd::EtcdMemberState, membership::Membership};
use evenkeel_config::{Component, EtcdCluster};

use super::{Agent, MemberList, ObservedMembers, Policy, SafetyRules, queue};

/// Each `clock` is a reading of a monotonic clock.
#[derive(Clone, Debug, Default)]
pub struct MemberTimers {
    queued: Stopwatches<(String, Component)>,
    clusters: BTreeMap<EtcdCluster, ClusterTimers>,
}

#[derive(Clone, Debug, Default)]
struct ClusterTimers {
    listed: Stopwatches<u64>,
    unhealthy: Stopwatches<u64>,
    steady_since: Option<(Duration, ClusterState)>,
}

/// Each member's ID and whether it votes, leads and is healthy, and each member's state in the membership.
type ClusterState = (Vec<(u64, [bool; 3])>, Vec<EtcdMemberState>);

impl MemberTimers {
    /// Begins an observation, as yet without member lists. `now` is in Unix seconds.
    pub fn begin(
        &mut self,
        membership: &Membership,
        policy: &Policy<impl SafetyRules>,
        agents: BTreeMap<String, Agent>,
        clock: Duration,
        now: i64,
    ) -> ObservedMembers {
        let waiting = queue::waiting(membership, policy, now)
            .into_iter()
            .map(|(member, component)| (member.id.clone(), component));
        ObservedMembers { etcd: BTreeMap::new(), agents, queued: self.queued.run_only(waiting, clock), now }
    }

    /// Fills in the durations of a list that was made after `membership` was read, and adds it to `observed`.
    pub fn add_list(
        &mut self,
        observed: &mut ObservedMembers,
        mut etcd: MemberList,
        membership: &Membership,
        clock: Duration,
    ) {
        let timers = self.clusters.entry(etcd.cluster).or_default();
        let listed = timers.listed.run_only(etcd.peers.iter().map(|peer| peer.id), clock);
        let unhealthy = etcd.peers.iter().filter(|peer| !peer.is_healthy()).map(|peer| peer.id);
        let unhealthy = timers.unhealthy.run_only(unhealthy, clock);
        for peer in &mut etcd.peers {
            peer.known_for = listed.get(&peer.id).copied().unwrap_or_default();
            peer.silence = unhealthy.get(&peer.id).copied();
        }
        let mut peers: Vec<_> =
            etcd.peers.iter().map(|peer| (peer.id, [peer.voter, peer.leader, peer.is_healthy()])).collect();
        peers.sort_unstable();
        let etcd_members =
            membership.etcd_members().filter(|(_, component, _)| component.etcd_cluster() == Some(etcd.cluster));
        let state = (peers, etcd_members.map(|(.., etcd_member)| etcd_member.member_state.clone()).collect());
        timers.steady_since.take_if(|(_, earlier)| *earlier != state);
        etcd.steady_for = clock.saturating_sub(timers.steady_since.get_or_insert((clock, state)).0);
        observed.etcd.insert(etcd.cluster, etcd);
    }

    pub fn list_failed(&mut self, cluster: EtcdCluster) {
        self.clusters.entry(cluster).or_default().steady_since = None;
    }
}

/// Since when a condition has held for each key, without a break.
#[derive(Clone, Debug)]
struct Stopwatches<K>(BTreeMap<K, Duration>);

impl<K> Default for Stopwatches<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone> Stopwatches<K> {
    /// Starts those of `keys` that are new, drops all others, and returns the elapsed times.
    fn run_only(&mut self, keys: impl Iterator<Item = K>, clock: Duration) -> BTreeMap<K, Duration> {
        self.0 = keys.map(|key| (key.clone(), self.0.get(&key).copied().unwrap_or(clock))).collect();
        self.0.iter().map(|(key, since)| (key.clone(), clock.saturating_sub(*since))).collect()
    }
}
