//! Compares the voters' hashes before a learner is promoted. The learner is a copy of etcd's leader, so if that
//! leader's data was altered, it would help to outvote the members that are right.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_config::EtcdCluster;

use super::{ClusterIo, MemberList};

/// Hashing holds up a member's writes, so the pause before the next try is this many times as long as the last try.
const PAUSE_FACTOR: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HashCheck {
    /// By member ID. A learner that answers has its copy, so one agreement counts for as long as it catches up.
    passed: BTreeSet<u64>,
    next_try: BTreeMap<EtcdCluster, Duration>,
}

impl HashCheck {
    pub async fn allows(&mut self, io: &mut impl ClusterIo, learner: u64, etcd: &MemberList) -> bool {
        if self.passed.contains(&learner) || etcd.voters().count() == 1 {
            return true;
        }
        let began = io.clock();
        if self.next_try.get(&etcd.cluster).is_some_and(|at| began < *at) {
            return false;
        }
        if io.hash_voters(etcd).await.voters_agree() {
            self.passed.insert(learner);
            return true;
        }
        let ended = io.clock();
        self.next_try.insert(etcd.cluster, ended + SHORTEST_PAUSE.max(ended.saturating_sub(began) * PAUSE_FACTOR));
        false
    }
}
