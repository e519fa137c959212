//! Which evenkeel is the agent.
//!
//! The installed binary stays until the whole cluster has settled on a new one. Up to then it is what systemd starts,
//! and it hands over to the new one in the store. So a new one that keeps ending is given up by the old one.

use evenkeel_api::{assets::Asset, diagnosis::Diagnosis, node_state::NodeState, rollout::progress::Failure};
use evenkeel_config::Sha256;

use super::following;

const MOST_STARTS: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AgentStep {
    Stay,
    /// Run this one from the store.
    Try(Asset),
    /// Make the running one the installed one, and run that.
    Install,
    /// Run the installed one, which then decides.
    Return,
    GiveUp(Diagnosis),
}

/// Goes back from an evenkeel that keeps ending, be it one that has passed its trial.
pub fn give_up_agent(node: &mut NodeState, diagnosis: Diagnosis) {
    if node.generations.following.unconfirmed.is_none()
        && let Some(before) = node.generations.before_its_agent().cloned()
    {
        let attempt = node.cluster.goal().map_or(0, |goal| goal.attempt);
        node.generations.following.failure =
            Some(Failure { generation: node.generations.desired.number, attempt, diagnosis: diagnosis.clone() });
        node.generations.last_good = Some(before);
    }
    following::roll_back(node, node.generations.desired.serial, diagnosis);
}

/// `own` gives the digest of the running binary.
pub fn next(node: &NodeState, is_installed: bool, own: impl FnOnce() -> Option<Sha256>) -> AgentStep {
    let Some(wanted) = node.generations.agent() else {
        return if is_installed { AgentStep::Stay } else { AgentStep::Return };
    };
    let Some(own) = own() else { return AgentStep::Stay };
    let is_settled = node.is_on_settled() && !node.generations.is_unconfirmed() && node.generations.last_good.is_some();
    let can_go_back = node.generations.following.unconfirmed.is_some() || node.generations.before_its_agent().is_some();
    let keeps_ending = can_go_back && node.generations.following.agent_starts >= MOST_STARTS;
    match (wanted.sha256 == own, is_installed) {
        (true, false) if is_settled => AgentStep::Install,
        (true, _) => AgentStep::Stay,
        (false, false) => AgentStep::Return,
        (false, true) if keeps_ending => AgentStep::GiveUp(
            Diagnosis::new(format!("evenkeel {} ended {MOST_STARTS} times as the agent", wanted.version))
                .hint("`evenkeel logs agent` on that node may say why"),
        ),
        (false, true) => AgentStep::Try(wanted.clone()),
    }
}
