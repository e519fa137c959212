//! What may be done with etcd's data folder before etcd starts.

/// Where the remains of an interrupted founding are kept, in the data folder.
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
    /// What was first set aside stays. Later tries were ours, and no client ever reached them.
    Discard,
    Refuse,
}

pub fn prepare(founded: bool, found: Found) -> Preparation {
    match found {
        Found { log: false, .. } if founded => Preparation::Refuse,
        _ if founded || !found.member_folder => Preparation::None,
        // A founding that was cut short can leave a folder on which etcd never starts again.
        Found { unfinished: false, .. } => Preparation::SetAside,
        Found { unfinished: true, .. } => Preparation::Discard,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_founded_cluster_is_never_founded_again_and_its_data_is_never_moved() {
        for bits in 0..8 {
            let found = Found { member_folder: bits & 1 > 0, log: bits & 2 > 0, unfinished: bits & 4 > 0 };
            assert_eq!(prepare(true, found), if found.log { Preparation::None } else { Preparation::Refuse });
        }
    }

    #[test]
    fn an_interrupted_founding_starts_over() {
        let found = |member_folder, unfinished| Found { member_folder, log: member_folder, unfinished };
        let all = [found(false, false), found(true, false), found(true, true)].map(|found| prepare(false, found));
        assert_eq!(all, [Preparation::None, Preparation::SetAside, Preparation::Discard]);
    }
}
