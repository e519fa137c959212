//! What may be done with etcd's data folder before etcd starts.

/// Where the remains of an interrupted founding or join are kept, in the data folder.
pub const UNFINISHED: &str = "unfinished";

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub member_folder: bool,
    /// Without a write-ahead log, etcd founds a new and empty cluster.
    pub log: bool,
    pub unfinished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preparation {
    None,
    SetAside,
    /// The data of an earlier member joins the copies that are kept.
    Shelve,
    /// What was first set aside stays. Later tries were ours, and no client ever reached them.
    Discard,
    Refuse,
}

/// How a member came by its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Past {
    /// The folder is from a founding that never answered, or an earlier learner's.
    None,
    /// It begins anew, and the folder is an earlier member's.
    Superseded,
    /// It is joining, and the folder is that of its seat.
    Learning,
    /// It votes, so what it has stored may matter.
    Voting,
}

pub fn prepare(past: Past, found: Found) -> Preparation {
    match (past, found) {
        (Past::Voting, Found { log: false, .. }) => Preparation::Refuse,
        // The leader counts on a learner to keep what it has acknowledged.
        (Past::Voting | Past::Learning, Found { log: true, .. }) => Preparation::None,
        (_, Found { member_folder: false, .. }) => Preparation::None,
        (Past::Superseded, _) => Preparation::Shelve,
        // A first start that was cut short can leave a folder on which etcd never starts again.
        (_, Found { unfinished: false, .. }) => Preparation::SetAside,
        (_, Found { unfinished: true, .. }) => Preparation::Discard,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_founded_cluster_is_never_founded_again_and_its_data_is_never_moved() {
        for bits in 0..8 {
            let found = Found { member_folder: bits & 1 > 0, log: bits & 2 > 0, unfinished: bits & 4 > 0 };
            assert_eq!(prepare(Past::Voting, found), if found.log { Preparation::None } else { Preparation::Refuse });
        }
    }

    #[test]
    fn a_learner_keeps_its_log_and_starts_over_without_one() {
        let found = |log| Found { member_folder: true, log, unfinished: false };
        assert_eq!(
            [true, false].map(|log| prepare(Past::Learning, found(log))),
            [Preparation::None, Preparation::SetAside]
        );
    }

    #[test]
    fn an_interrupted_founding_starts_over() {
        let found = |member_folder, unfinished| Found { member_folder, log: member_folder, unfinished };
        let all = [found(false, false), found(true, false), found(true, true)].map(|found| prepare(Past::None, found));
        assert_eq!(all, [Preparation::None, Preparation::SetAside, Preparation::Discard]);
    }
}
