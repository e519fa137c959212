//! `evenkeel agent`.

use std::process::ExitCode;

use crate::{failure::Outcome, session};

#[derive(clap::Args)]
pub struct Args {
    /// Fetch assets for the agent that started this process
    #[arg(long, hide = true)]
    fetch: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        if self.fetch { evenkeel_agent::fetch() } else { evenkeel_agent::run() }?;
        Ok(ExitCode::SUCCESS)
    }
}
