//! The lab's own processes. The binary that a lab is made with must pass `lab internal ROLE` to [`run`].

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use crate::{Host, Spec, daemon, directory::Directory, init, keeper, power};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Role {
    Keeper {
        #[serde(rename = "folder")]
        directory: PathBuf,
        spec: Spec,
        owner: Option<u32>,
        has_own_scope: bool,
    },
    Power {
        #[serde(rename = "folder")]
        directory: PathBuf,
        number: u8,
    },
    Init {
        #[serde(rename = "folder")]
        directory: PathBuf,
        number: u8,
    },
}

impl Role {
    pub(crate) fn args(&self) -> Result<[OsString; 3]> {
        Ok(["lab".into(), "internal".into(), serde_json::to_string(self)?.into()])
    }

    pub(crate) fn command(&self, binary: &Path) -> Result<Command> {
        let mut command = daemon::command(binary);
        command.args(self.args()?);
        Ok(command)
    }
}

pub fn run(role: &str) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let host = |directory, number| {
        let directory = Directory(directory);
        directory.record().map(|record| Host { directory, record, number })
    };
    match serde_json::from_str(role).context("this command is for the lab's own use")? {
        Role::Keeper { directory, spec, owner, has_own_scope } => {
            keeper::keep(&Directory(directory), spec, owner, has_own_scope)
        }
        Role::Power { directory, number } => power::supply(&host(directory, number)?),
        Role::Init { directory, number } => init::boot(&host(directory, number)?),
    }
}
