//! What containerd sets up only at its start, and when a restart must bring that back.

use std::time::SystemTime;

use evenkeel_api::layout::{CNI_CONFIG_DIR, CONTAINERD_SOCKET};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StartupFiles {
    pub has_socket: bool,
    /// containerd 1.6 goes on watching this directory when it has been deleted, and never sees the next one.
    pub cni_configs: Option<DirectoryId>,
}

/// A new directory often gets the inode of the one that was just deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectoryId {
    pub inode: u64,
    pub created: Option<SystemTime>,
}

impl StartupFiles {
    /// The path of what only a restart brings back. What a process never had is no reason for one.
    pub fn lost_since(&self, first: &Self) -> Option<&'static str> {
        if first.has_socket && !self.has_socket {
            Some(CONTAINERD_SOCKET)
        } else if first.cni_configs.is_some() && self.cni_configs != first.cni_configs {
            Some(CNI_CONFIG_DIR)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containerd_is_restarted_only_for_what_it_has_had_and_lost() {
        let whole = StartupFiles { has_socket: true, cni_configs: Some(DirectoryId { inode: 7, created: None }) };
        let bare = StartupFiles { has_socket: false, cni_configs: None };
        assert_eq!([whole.lost_since(&whole), bare.lost_since(&bare), whole.lost_since(&bare)], [None; 3]);
        assert_eq!(StartupFiles { has_socket: false, ..whole }.lost_since(&whole), Some(CONTAINERD_SOCKET));
        for cni_configs in [None, Some(DirectoryId { inode: 7, created: Some(SystemTime::UNIX_EPOCH) })] {
            assert_eq!(StartupFiles { cni_configs, ..whole }.lost_since(&whole), Some(CNI_CONFIG_DIR));
        }
    }
}
