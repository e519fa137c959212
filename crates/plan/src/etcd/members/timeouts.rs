//! The timeouts of joins and learners.

use std::time::Duration;

use evenkeel_api::etcd::{EtcdMember, EtcdMemberState, ReportedState};

use super::Peer;

/// After this long without an answer, an agent or an etcd member counts as dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(10);
/// The same for the agent of a controller that has joined, as a large database can keep its host busy.
pub(super) const CONTROLLER_DEAD_AFTER: Duration = Duration::from_secs(60);
/// How long a joining node's agent, or its learner, may stay silent.
pub(super) const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a new learner has to start. No voter is removed meanwhile, as that would outdate its `--initial-cluster`.
pub(super) const STARTS_WITHIN: Duration = Duration::from_secs(15);
/// How long a learner may block the queue. It leaves the next joiner time to finish within `join`'s default wait.
pub(super) const BLOCKS_QUEUE_FOR: Duration = Duration::from_secs(180);
/// The same for a rebuilt member that may be catching up. It answers nothing while it receives a large database.
pub(super) const CATCHES_UP_WITHIN: Duration = Duration::from_secs(1800);

/// When a learner is removed.
pub(super) struct LearnerTimeouts {
    /// While another is queued: once its node's agent has been silent for this long.
    pub agent_silent: Duration,
    /// While another is queued: once it has kept that one waiting for this long.
    pub blocks_queue: Duration,
    /// In any case: once it has started, and then been silent for this long.
    pub etcd_silent: Option<Duration>,
}

impl LearnerTimeouts {
    /// `recorded` is absent until the learner's node has joined. Only from then on does the node report a broken
    /// member itself, so that silence need not be taken for failure.
    pub fn of(learner: &Peer, recorded: Option<&EtcdMember>) -> Self {
        let Some(etcd_member) = recorded else {
            return Self { agent_silent: DEAD_AFTER, blocks_queue: BLOCKS_QUEUE_FOR, etcd_silent: Some(JOIN_TIMEOUT) };
        };
        let may_be_catching_up = matches!(etcd_member.member_state, EtcdMemberState::Learning(_))
            && (!learner.has_started() || learner.silence.unwrap_or_default() < BLOCKS_QUEUE_FOR);
        let blocks_queue = if etcd_member.claim == ReportedState::Unfit {
            DEAD_AFTER
        } else if may_be_catching_up {
            CATCHES_UP_WITHIN
        } else {
            BLOCKS_QUEUE_FOR
        };
        Self { agent_silent: CONTROLLER_DEAD_AFTER, blocks_queue, etcd_silent: None }
    }
}
