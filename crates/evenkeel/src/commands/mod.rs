//! One module for each command.

pub mod assets;
pub mod config;
mod lab;
mod reset;

use clap::Subcommand;

use crate::failure::Outcome;

#[derive(Subcommand)]
pub enum Command {
    /// Fetch the programs that a node runs, or pack them into a bundle
    Assets(assets::Args),
    /// Run throwaway hosts and clusters on this machine
    Lab(lab::Args),
    /// Write, check and show config files
    Config(config::Args),
    /// Remove the node and its data from this host
    Reset(reset::Args),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Assets(args) => args.run(),
            Self::Lab(args) => args.run(),
            Self::Config(args) => args.run(),
            Self::Reset(args) => args.run(),
        }
    }
}
