//! Asks before something is destroyed.

use std::io::{self, IsTerminal};

use crate::{failure::Failure, output};

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    pub fn is_given(&self) -> bool {
        self.yes
    }

    /// Fails if there is neither a `--yes` nor anyone to ask.
    pub fn ensure_possible(&self, danger: &str, command: &str) -> Result<(), Failure> {
        if self.yes || (io::stdin().is_terminal() && io::stderr().is_terminal()) {
            return Ok(());
        }
        Err(Failure::bad_input(format!("{danger}, and there is no terminal to ask on"))
            .hint(format!("run `evenkeel {command} --yes`")))
    }

    pub fn ask(&self, consequences: &str) -> Result<(), Failure> {
        if self.agrees(consequences) { Ok(()) } else { Err(not_confirmed()) }
    }

    pub fn agrees(&self, consequences: &str) -> bool {
        if self.yes {
            return true;
        }
        output::alert(format_args!("{consequences}\nType `yes` to go on:"));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).is_ok() && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
    }
}

pub fn not_confirmed() -> Failure {
    Failure::bad_input("not confirmed; nothing was changed")
}
