//! Compares the voters' hashes before a learner, which is a copy of the leader, gets a vote.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use evenkeel_config::EtcdCluster;
use evenkeel_plan::etcd::{
    members::{self, MemberList, Peer},
    repair::Policy,
};
use futures::future::join_all;

use crate::{clients::etcd::Etcd, etcd::health::probes};

/// Hashing holds up a member's writes, so the pause before the next try is this many times as long as the last one.
const PAUSE_FACTOR: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HashCheck {
    /// A learner that answers has its copy, so one agreement counts for as long as it catches up.
    passed: BTreeSet<u64>,
    next_try: BTreeMap<EtcdCluster, Instant>,
}

impl HashCheck {
    pub async fn allows(
        &mut self,
        learner: u64,
        etcd: &MemberList,
        answering: &BTreeMap<(EtcdCluster, u64), Etcd>,
        policy: &Policy,
    ) -> bool {
        if self.passed.contains(&learner) || etcd.voters().count() == 1 {
            return true;
        }
        let began = Instant::now();
        if self.next_try.get(&etcd.cluster).is_some_and(|at| began < *at) {
            return false;
        }
        let clients = etcd.voters().filter_map(|voter| answering.get(&(etcd.cluster, voter.id)));
        let questions: Vec<_> = clients.cloned().map(probes::question).collect();
        let replies: Vec<_> = join_all(questions).await.into_iter().flatten().collect();
        let revision = replies.iter().map(|reply| reply.status.revision()).max().unwrap_or(0);
        let hashes = probes::compare(etcd.voters().map(Peer::hex_id).collect(), replies, revision).await;
        if members::may_promote(&hashes, policy) {
            self.passed.insert(learner);
        } else {
            self.next_try.insert(etcd.cluster, Instant::now() + SHORTEST_PAUSE.max(began.elapsed() * PAUSE_FACTOR));
        }
        self.passed.contains(&learner)
    }
}
