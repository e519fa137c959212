//! The terminal's side of `etcd restore` and `etcd recover`.

use std::{process::ExitCode, time::Duration};

use evenkeel_agent::{recovery::handover, server::control::Request};
use evenkeel_api::{diagnosis::Diagnosis, layout::Layout, node_state::NodeState};
use evenkeel_config::Origins;
use evenkeel_recovery::{Error, Frontend};

use crate::{
    commands::{
        assets,
        setup::{self, Prepared},
    },
    confirm::{self, Consent},
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub consent: Consent,
    /// How long to wait for the node to work again. The work goes on after it
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Flags {
    /// Waits until the node works on its new data.
    pub fn verify(&self, layout: &Layout, node: &NodeState, done: &str) -> Outcome {
        session::ask(&Request::Up(node.generations.desired.serial), self.timeout, true)?;
        handover::mark_verified(layout)?;
        output::note(format_args!("{done} Every component of {} is healthy.", node.identity.name));
        if !node.cluster.is_alone() {
            output::note(
                "`evenkeel node list` shows who has followed. Remove any other with `evenkeel node remove NAME`.",
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Frontend for Flags {
    type Prepared = Prepared;

    fn note(&self, line: &str) {
        output::note(line);
    }

    fn warn(&self, line: &str) {
        output::warn(line);
    }

    /// The consequences are printed with `--yes` too.
    fn confirm(&self, consequences: &[String], question: &str) -> bool {
        consequences.iter().for_each(output::alert);
        self.consent.agrees(question)
    }

    fn store(
        &self,
        prepared: &Prepared,
        change: impl FnOnce(Option<NodeState>) -> anyhow::Result<NodeState>,
    ) -> anyhow::Result<NodeState> {
        setup::store(prepared, change)
    }

    fn try_start_agent(&self, layout: &Layout) {
        // On a blank host the agent may not be installed yet.
        let _ = session::ensure_agent(layout, false);
    }
}

/// `origins` lead from a failed download to the line of the config that asked for it.
pub fn failure(error: Error, origins: &Origins) -> Failure {
    match error {
        Error::NotANode => session::not_a_node(),
        Error::BadInput(why) => Failure::from(why).into_bad_input(),
        Error::Refused(refusal) => Diagnosis::from(refusal).into(),
        Error::NotConfirmed => confirm::not_confirmed(),
        Error::Backup(error) => (*error).into(),
        Error::Assets(error) => assets::failure(&error, origins),
        Error::Other(error) => error.into(),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        failure(error, &Origins::default())
    }
}
