//! What may be done with etcd's data directory before etcd starts.

use evenkeel_api::etcd::local_member::DataHistory;

#[derive(Clone, Copy, Debug)]
pub struct ObservedDataDirectory {
    pub member_directory: bool,
    /// Without a write-ahead log, etcd bootstraps a new and empty cluster.
    pub log: bool,
    pub unfinished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preparation {
    None,
    /// Move the data of an unfinished first start out of the way.
    SetAside,
    /// Move an earlier member's data to the copies that are kept.
    Archive,
    /// Delete it. What was first set aside stays. Later tries were ours, and no client ever reached them.
    Discard,
    Refuse,
}

pub fn prepare(history: DataHistory, observed: ObservedDataDirectory) -> Preparation {
    match (history, observed) {
        (DataHistory::Voting, ObservedDataDirectory { log: false, .. }) => Preparation::Refuse,
        // etcd's leader counts on a learner to keep what it has acknowledged.
        (DataHistory::Voting | DataHistory::Learning, ObservedDataDirectory { log: true, .. }) => Preparation::None,
        (_, ObservedDataDirectory { member_directory: false, .. }) => Preparation::None,
        (DataHistory::Superseded, _) => Preparation::Archive,
        // A first start that was cut short can leave a directory on which etcd never starts again.
        (_, ObservedDataDirectory { unfinished: false, .. }) => Preparation::SetAside,
        (_, ObservedDataDirectory { unfinished: true, .. }) => Preparation::Discard,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bootstrapped_cluster_is_never_bootstrapped_again_and_its_data_is_never_moved() {
        for bits in 0..8 {
            let observed =
                ObservedDataDirectory { member_directory: bits & 1 > 0, log: bits & 2 > 0, unfinished: bits & 4 > 0 };
            assert_eq!(
                prepare(DataHistory::Voting, observed),
                if observed.log { Preparation::None } else { Preparation::Refuse }
            );
        }
    }

    #[test]
    fn a_learner_keeps_its_log_and_starts_over_without_one() {
        let observed = |log| ObservedDataDirectory { member_directory: true, log, unfinished: false };
        assert_eq!(
            [true, false].map(|log| prepare(DataHistory::Learning, observed(log))),
            [Preparation::None, Preparation::SetAside]
        );
    }

    #[test]
    fn an_interrupted_bootstrap_starts_over() {
        let observed = |member_directory, unfinished| ObservedDataDirectory {
            member_directory,
            log: member_directory,
            unfinished,
        };
        let all = [observed(false, false), observed(true, false), observed(true, true)]
            .map(|observed| prepare(DataHistory::None, observed));
        assert_eq!(all, [Preparation::None, Preparation::SetAside, Preparation::Discard]);
    }
}
