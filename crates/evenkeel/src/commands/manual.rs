//! `evenkeel completions` and `evenkeel manual`: what is generated from the grammar and the config's schema.

mod commands;
mod fields;

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap_complete::Shell;

use crate::{cli, failure::Outcome, output};

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that is to load them
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Outcome {
        // The generator panics on a closed pipe, so it is not given the real output.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli::grammar(), "evenkeel", &mut script);
        output::data(script)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Write a man page for each command
    Man {
        /// It is made if need be
        #[arg(value_name = "FOLDER")]
        directory: PathBuf,
    },
    /// Print the reference of all commands, as Markdown
    Commands,
    /// Print the reference of the config's fields, as Markdown
    Fields,
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::Man { directory } => fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(cli::grammar(), &directory))
                .with_context(|| format!("cannot write to {}", directory.display()))?,
            Self::Commands => output::data(commands::reference())?,
            Self::Fields => output::data(fields::reference(&evenkeel_config::schema()))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Text that is safe in a cell of a Markdown table.
fn cell(text: &str) -> String {
    text.replace('|', "\\|").replace('\n', " ")
}
