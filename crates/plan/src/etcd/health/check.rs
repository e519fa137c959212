//! What one health check of an etcd member has shown. Member IDs are in hexadecimal.

use std::time::Duration;

use evenkeel_api::etcd::local_member::LocalMember;

use super::{ExitCause, Hashes};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Check {
    /// On a monotonic clock.
    pub at: Duration,
    pub local_member: LocalMember,
    /// The operator has stopped it, or the node is in maintenance or leaving.
    pub paused: bool,
    pub process: Process,
    pub disk: Disk,
    /// Present only if it came from our own process.
    pub answer: Option<Answer>,
    /// The cluster's other voters, as the membership last had them. They need not be asked while this one serves.
    pub others: Vec<Other>,
    /// The members as listed just now by one that proved a quorum. It need not be asked for while this one serves.
    pub listed: Option<Vec<Listed>>,
    /// Taken since the last check, when [`super::HealthHistory::wants_hashes`].
    pub hashes: Option<Hashes>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub pid: Option<u32>,
    pub cpu_ticks: u64,
    /// How often it has exited by itself under its present settings.
    pub exits: u32,
    /// Why it last did so.
    pub exit_cause: Option<ExitCause>,
}

/// A file counts as there unless it is certainly gone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Disk {
    pub has_log: bool,
    pub has_database: bool,
    /// In bytes.
    pub free: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub id: String,
    pub is_learner: bool,
    pub has_leader: bool,
    /// It has just served a linearizable read.
    pub serves: bool,
    /// The index of the last entry that it knows to be committed.
    pub committed: u64,
    /// Of its database, in bytes.
    pub size: u64,
    pub has_corruption_alarm: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Other {
    /// The name of its node.
    pub node: String,
    pub id: String,
    pub is_auxiliary: bool,
    /// The membership has it as broken.
    pub is_broken: bool,
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub id: String,
    pub voter: bool,
}

impl Check {
    pub fn serves(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.serves)
    }

    pub(super) fn is_working(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.has_leader)
    }

    pub(super) fn has_corruption_alarm(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.has_corruption_alarm)
    }

    /// A leader steps down when it loses its quorum, so this shows one even where reads are too slow to.
    pub(super) fn shows_a_leader(&self) -> bool {
        let mut others = self.others.iter().filter_map(|other| other.answer.as_ref());
        self.is_working() || self.listed.is_some() || others.any(|answer| answer.has_leader)
    }
}
