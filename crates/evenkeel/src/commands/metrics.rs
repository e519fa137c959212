//! `evenkeel metrics`.

use std::process::ExitCode;

use evenkeel_agent::diagnostics;
use evenkeel_plan::diagnostics::metrics;

use crate::{failure::Outcome, output, session};

#[derive(clap::Args)]
pub struct Args {
    /// Print alerting rules for Prometheus instead
    #[arg(long)]
    rules: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        if self.rules {
            output::data(include_str!("alerts.yaml"))?;
        } else {
            let (layout, node) = session::this_node()?;
            let status = session::next_status(&mut session::watch()?)?;
            output::data(metrics::page(&status, &diagnostics::dates(&layout, &node)?, &diagnostics::metrics::drops()))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
