//! `etcd restore` and `etcd recover`, which replace etcd's data while the agent is stopped.
//!
//! Both build the new data beside the old, say what would be lost, and ask. Only then do they store a handover, which
//! is the point of no return. The decisions are in `plan::recovery`. Building the data and finishing a handover are in
//! `agent::recovery`, because a running agent does both when etcd's revision has gone back.

mod recover;
mod restore;
mod restore_target;
mod survey;
mod takeover;
mod volumes;

use evenkeel_api::{diagnosis::Diagnosis, layout::Layout, node_state::NodeState};

pub use crate::{
    recover::{Recovered, Recovery},
    restore::Restore,
};

/// What a restore or a recovery needs from the command that runs it: a terminal, and the steps that `up` also takes.
pub trait Frontend {
    /// The result of checking the host.
    type Prepared;

    /// Shows progress.
    fn note(&self, line: &str);

    fn warn(&self, line: &str);

    /// Shows the consequences, and returns whether the operator agrees to go on.
    fn confirm(&self, consequences: &[String], question: &str) -> bool;

    /// Stores the node that `change` returns, then installs the agent and starts it.
    fn store(
        &self,
        prepared: &Self::Prepared,
        change: impl FnOnce(Option<NodeState>) -> anyhow::Result<NodeState>,
    ) -> anyhow::Result<NodeState>;

    /// Starts the agent, if it is installed and not running.
    fn try_start_agent(&self, layout: &Layout);
}

#[derive(Debug)]
pub enum Error {
    NotANode,
    /// This host or this backup is the wrong one for the command. Nothing was changed.
    BadInput(Diagnosis),
    /// A recovery is needless, unsafe or impossible. Nothing was changed.
    Refused(evenkeel_plan::recovery::lost_quorum::Refusal),
    NotConfirmed,
    Backup(Box<evenkeel_backup::Error>),
    Assets(Box<evenkeel_assets::Error>),
    Other(anyhow::Error),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl From<evenkeel_backup::Error> for Error {
    fn from(error: evenkeel_backup::Error) -> Self {
        Self::Backup(Box::new(error))
    }
}
