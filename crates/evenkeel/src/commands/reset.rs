//! `evenkeel reset`: takes the node off this host.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use evenkeel_host::{
    reset::{Event, Installation},
    state,
};

use crate::{
    failure::{Failure, Outcome},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Keep the fetched programs, so that the next `up` need not fetch them again
    #[arg(long)]
    keep_assets: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        let can_ask = io::stdin().is_terminal() && io::stderr().is_terminal();
        if !self.yes && !can_ask {
            return Err(Failure::bad_input("reset destroys this node's data, and there is no terminal to ask on")
                .hint("run `evenkeel reset --yes`"));
        }
        if !rustix::process::geteuid().is_root() {
            return Err(Failure::bad_input("reset needs root; nothing was changed").hint("run it with sudo"));
        }
        let Some(node) = Installation::find(self.keep_assets)? else { return Ok(nothing_to_do()) };
        if !self.yes && !confirmed(&node) {
            return Err(Failure::bad_input("not confirmed; nothing was changed"));
        }

        let _turn = state::lock_commands()?;
        // Another command may have changed the node while we waited.
        let Some(node) = Installation::find(self.keep_assets)? else { return Ok(nothing_to_do()) };
        let failures = node.remove(&mut |event| match event {
            Event::Step(step) => output::note(step),
            Event::Spared(what) => output::note(format_args!("  kept {what}")),
        });
        if !failures.is_empty() {
            return Err(Failure::new("the reset is not complete")
                .details(failures.iter().map(|failure| format!("{failure:#}")))
                .hint("remove the cause and run `evenkeel reset` again; it carries on where it stopped"));
        }
        output::note("This host is no longer a node.");
        Ok(ExitCode::SUCCESS)
    }
}

fn nothing_to_do() -> ExitCode {
    output::note("This host is not a node, so there is nothing to reset.");
    ExitCode::SUCCESS
}

fn confirmed(node: &Installation) -> bool {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    output::note(format_args!("This stops every pod on {host}, and deletes the cluster's keys and data from:"));
    for folder in node.data_folders() {
        output::note(format_args!("  {}", folder.display()));
    }
    output::note("Persistent volumes are kept. Type `yes` to go on:");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok() && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}
