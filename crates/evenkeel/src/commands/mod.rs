//! One module for each command.

mod lab;

use clap::Subcommand;

use crate::failure::Outcome;

#[derive(Subcommand)]
pub enum Command {
    /// Run throwaway hosts and clusters on this machine
    Lab(lab::Args),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Self::Lab(args) => args.run(),
        }
    }
}
