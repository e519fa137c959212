//! Which evenkeel is the agent.
//!
//! The installed binary stays until the whole cluster has settled on a new one. Up to then it is what systemd starts,
//! and it hands over to the new one in the store. So a new one that keeps exiting is rolled back by the old one.

use evenkeel_api::{assets::Asset, diagnosis::Diagnosis, node_state::NodeState};
use evenkeel_config::Sha256;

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
    /// The new one keeps exiting, so its generation is rolled back.
    GiveUp(Diagnosis),
}

/// `own` gives the digest of the running binary.
pub fn next(node: &NodeState, is_installed: bool, own: impl FnOnce() -> Option<Sha256>) -> AgentStep {
    let Some(wanted) = node.generations.agent() else {
        return if is_installed { AgentStep::Stay } else { AgentStep::Return };
    };
    let Some(own) = own() else { return AgentStep::Stay };
    let is_settled = node.is_on_settled() && !node.generations.is_unconfirmed() && node.generations.last_good.is_some();
    let can_roll_back =
        node.generations.following.unconfirmed.is_some() || node.generations.before_its_agent().is_some();
    let keeps_exiting = can_roll_back && node.generations.following.agent_starts >= MOST_STARTS;
    match (wanted.sha256 == own, is_installed) {
        (true, false) if is_settled => AgentStep::Install,
        (true, _) => AgentStep::Stay,
        (false, false) => AgentStep::Return,
        (false, true) if keeps_exiting => AgentStep::GiveUp(
            Diagnosis::new(format!("evenkeel {} ended {MOST_STARTS} times as the agent", wanted.version))
                .hint("`evenkeel logs agent` on that node may say why"),
        ),
        (false, true) => AgentStep::Try(wanted.clone()),
    }
}
