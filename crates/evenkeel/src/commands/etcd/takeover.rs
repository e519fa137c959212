//! What `etcd restore` and `etcd recover` share: the question before the point of no return, and all that follows it.

use std::{process::ExitCode, time::Duration};

use evenkeel_agent::{
    recovery::{self, Handover},
    server::control::Request,
};
use evenkeel_api::{layout::Layout, node_state::NodeState};

use crate::{
    commands::setup::{self, Prepared},
    confirm::Consent,
    failure::{Failure, Outcome},
    output, session,
};

pub const OLD_CONTROLLERS: &str = "The other controllers must be off, or at least out of their clients' reach: \
    whatever they still accept is lost.";

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub consent: Consent,
    /// How long to wait for the node to work again. The work goes on after it
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// Completes what a run that was killed had decided on, and says whether there was one. Call it with the lock on
/// commands.
pub fn finish_earlier(layout: &Layout) -> anyhow::Result<bool> {
    if !recovery::is_unfinished(layout) {
        return Ok(false);
    }
    recovery::stop(|_| false)?;
    recovery::finish(layout)?;
    // The node must run even if this command goes no further. On a blank host the agent may not be installed yet.
    let _ = session::ensure_agent(layout, false);
    Ok(true)
}

/// Makes the change, and starts the agent on it.
pub fn hand_over(handover: &Handover, prepared: &Prepared) -> anyhow::Result<()> {
    recovery::stop(|component| handover.disturbs(component))?;
    setup::store(prepared, |_| {
        for place in handover.carry_out(&prepared.needs.layout)? {
            output::note(format_args!("The old data is set aside in {}.", place.display()));
        }
        Ok(handover.node.clone())
    })
    .map(drop)
}

impl Flags {
    /// The consequences are said with `--yes` too.
    pub fn confirm(&self, consequences: &[String], question: &str) -> Result<(), Failure> {
        consequences.iter().for_each(output::alert);
        self.consent.ask(question)
    }

    pub fn verify(&self, layout: &Layout, node: &NodeState, done: &str) -> Outcome {
        session::ask(&Request::Up(node.generations.desired.serial), self.timeout, true)?;
        recovery::note_verified(layout)?;
        output::note(format_args!("{done} Every component of {} is healthy.", node.identity.name));
        if !node.cluster.is_alone() {
            output::note(
                "`evenkeel node list` shows who has followed. Remove any other with `evenkeel node remove NAME`.",
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}
