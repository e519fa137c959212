//! The command line: parse, call, print.

mod cluster;
mod commands;
mod confirm;
mod content;
mod failure;
mod listing;
mod output;
mod progress;
mod session;
mod site_files;

use std::process::ExitCode;

use clap::Parser;

/// Turns Linux hosts into an upstream Kubernetes cluster and keeps it healthy.
#[derive(Parser)]
#[command(name = "evenkeel", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(failure::Failure::report)
}
