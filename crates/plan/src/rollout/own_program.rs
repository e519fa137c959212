//! Which evenkeel is the agent.
//!
//! The installed program stays until the whole cluster has settled on a new one. Up to then it is what systemd starts,
//! and it hands over to the new one in the store. So a new one that keeps ending is given up by the old one.

use evenkeel_config::Sha256;

use crate::{
    assets::{Asset, Program},
    diagnose::Diagnosis,
    node_state::NodeState,
};

const MOST_STARTS: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Stay,
    /// Run this one from the store.
    Try(Asset),
    /// Make the running one the installed one, and run that.
    Install,
    /// Run the installed one, which then decides.
    Return,
    GiveUp(Diagnosis),
}

impl NodeState {
    /// Absent: whichever is installed.
    pub fn agent(&self) -> Option<&Asset> {
        self.runnable()?.1.programs.get(&Program::Evenkeel)
    }
}

/// `own` gives the digest of the running program.
pub fn next(node: &NodeState, is_installed: bool, own: impl FnOnce() -> Option<Sha256>) -> Step {
    let Some(wanted) = node.agent() else { return if is_installed { Step::Stay } else { Step::Return } };
    let Some(own) = own() else { return Step::Stay };
    let is_settled = node.is_on_settled() && !node.is_on_trial() && node.last_good.is_some();
    let keeps_ending = node.following.trial.is_some_and(|trial| trial.agent_starts >= MOST_STARTS);
    match (wanted.sha256 == own, is_installed) {
        (true, false) if is_settled => Step::Install,
        (true, _) => Step::Stay,
        (false, false) => Step::Return,
        (false, true) if keeps_ending => Step::GiveUp(
            Diagnosis::new(format!("evenkeel {} ended {MOST_STARTS} times as the agent", wanted.version))
                .hint("`evenkeel logs agent` on that node may say why"),
        ),
        (false, true) => Step::Try(wanted.clone()),
    }
}
