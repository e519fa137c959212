//! Which evenkeel is the agent.
//!
//! The installed program stays until the whole cluster has settled on a new one. Up to then it is what systemd starts,
//! and it hands over to the new one in the store. So a new one that keeps ending is given up by the old one.

use evenkeel_config::Sha256;

use super::Failure;
use crate::{
    assets::{Asset, Program},
    diagnose::Diagnosis,
    node_state::{Generation, NodeState},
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

    /// What it ran before, if no other program has changed since.
    fn before_its_agent(&self) -> Option<&Generation> {
        let others = |generation: &Generation| generation.assets.clone().map(|set| set.with_agent(None));
        self.following.before.as_ref().filter(|before| others(before) == others(&self.desired))
    }

    /// Goes back from an evenkeel that keeps ending, be it one that has passed its trial.
    pub fn give_up_agent(&mut self, diagnosis: Diagnosis) {
        if self.following.trial.is_none()
            && let Some(before) = self.before_its_agent().cloned()
        {
            let attempt = self.goal().map_or(0, |goal| goal.attempt);
            self.following.failure =
                Some(Failure { generation: self.desired.number, attempt, diagnosis: diagnosis.clone() });
            self.last_good = Some(before);
        }
        self.roll_back(self.desired.serial, diagnosis);
    }
}

/// `own` gives the digest of the running program.
pub fn next(node: &NodeState, is_installed: bool, own: impl FnOnce() -> Option<Sha256>) -> Step {
    let Some(wanted) = node.agent() else { return if is_installed { Step::Stay } else { Step::Return } };
    let Some(own) = own() else { return Step::Stay };
    let is_settled = node.is_on_settled() && !node.is_on_trial() && node.last_good.is_some();
    let can_go_back = node.following.trial.is_some() || node.before_its_agent().is_some();
    let keeps_ending = can_go_back && node.following.agent_starts >= MOST_STARTS;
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
