//! `evenkeel balancer`, which the agent runs as a component.

use std::{path::PathBuf, process::ExitCode};

use evenkeel_balancer::{Balancer, Ports};

use crate::failure::Outcome;

/// Forward loopback ports to the cluster's API servers and etcd members
#[derive(clap::Args)]
pub struct Args {
    /// The list of servers, which is followed as it changes
    #[arg(long, value_name = "FILE")]
    backends: PathBuf,
    /// The port that leads to an API server
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    api_port: u16,
    /// The port that leads to an etcd member
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    etcd_port: Option<u16>,
    /// The port that leads to a member of the etcd that holds the events
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    events_port: Option<u16>,
    /// The port that answers GET /healthz
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    health_port: u16,
}

impl Args {
    pub fn run(self) -> Outcome {
        evenkeel_balancer::prepare_process()?;
        let ports =
            Ports { api: self.api_port, etcd: self.etcd_port, events: self.events_port, health: self.health_port };
        Balancer::listen(ports)?.run(&self.backends)?;
        Ok(ExitCode::SUCCESS)
    }
}
