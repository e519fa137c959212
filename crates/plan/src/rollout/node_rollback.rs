//! Rolling back on one node. It needs no controller, because the node stores the generations to return to.
//!
//! | when | the node | in |
//! |---|---|---|
//! | a change fails, or is not verified in time | returns to its last good generation | [`roll_back`] |
//! | a new evenkeel keeps exiting | returns to the one before | [`roll_back_agent`] |
//! | the cluster rolls back while the node's change is unconfirmed | withdraws that change | `drop_obsolete` |
//! | the cluster rolls back after the node has confirmed its change | takes a turn to go back | [`rollback_target`] |
//!
//! The node reports a failure with its heartbeat, and [`super::cluster_rollback`] then decides for the other nodes.

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_state::{NodeState, generations::Generation},
    rollout::progress::Failure,
};

use super::following::missing_generation;

/// Ends the change with this serial as failed, and returns whether it was still unconfirmed. The node returns to its
/// last good generation, unless it has passed a point of no return.
pub fn roll_back(node: &mut NodeState, serial: u64, diagnosis: Diagnosis) -> bool {
    let generations = &mut node.generations;
    if !generations.is_unconfirmed() || generations.desired.serial != serial {
        return false;
    }
    let failed = generations.fail_turn(&diagnosis);
    if failed.is_some_and(|change| change.is_irreversible) {
        generations.last_good = Some(generations.desired.clone());
    } else {
        generations.reject(diagnosis);
        drop_obsolete(node);
    }
    true
}

/// Rolls back an evenkeel that keeps exiting, even if its generation has already been confirmed.
pub fn roll_back_agent(node: &mut NodeState, diagnosis: Diagnosis) {
    let generations = &mut node.generations;
    if generations.following.unconfirmed.is_none()
        && let Some(before) = generations.before_its_agent().cloned()
    {
        let generation = generations.desired.number;
        let attempt = node.cluster.goal().map_or(0, |goal| goal.attempt);
        generations.following.failure = Some(Failure { generation, attempt, diagnosis: diagnosis.clone() });
        generations.last_good = Some(before);
    }
    roll_back(node, node.generations.desired.serial, diagnosis);
}

/// Withdraws a change that the cluster has given up, and forgets a generation that the node cannot need again.
pub(crate) fn drop_obsolete(node: &mut NodeState) {
    let Some(goal) = node.cluster.goal() else { return };
    if let Some(change) = node.generations.following.unconfirmed
        && change.turn.is_void(goal)
        && !change.is_irreversible
    {
        node.generations.withdraw();
    }
    node.generations.forget_baseline_if_unneeded(goal.settled);
}

/// What the node ran before the rollout, if the cluster is returning to that. The node uses this stored copy and asks
/// no controller for one, which restores its own Node document too.
pub fn rollback_target(node: &NodeState) -> Option<&Generation> {
    let missing = missing_generation(node)?;
    node.generations.following.before.as_ref().filter(|before| before.number == missing.generation)
}
