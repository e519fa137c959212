//! `evenkeel metrics`.

use std::process::ExitCode;

use evenkeel_agent::inspection;
use evenkeel_plan::metrics;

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
            output::data(metrics::page(&status, &inspection::dates(&layout, &node)?))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
