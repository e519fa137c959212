//! `evenkeel agent`.

use std::process::ExitCode;

use evenkeel_api::node_api;

use crate::{failure::Outcome, output, session};

#[derive(clap::Args)]
pub struct Args {
    /// Fetch assets for the agent that started this process
    #[arg(long, hide = true)]
    fetch: bool,
    /// Print the oldest and the newest version of the node API that this binary speaks
    #[arg(long, hide = true)]
    node_api: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        if self.node_api {
            output::data(format!("{} {}\n", node_api::OLDEST_VERSION, node_api::VERSION))?;
            return Ok(ExitCode::SUCCESS);
        }
        session::require_root()?;
        if self.fetch { evenkeel_agent::fetch() } else { evenkeel_agent::run() }?;
        Ok(ExitCode::SUCCESS)
    }
}
