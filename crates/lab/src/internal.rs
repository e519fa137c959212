//! The lab's own processes. The program that a lab is made with must pass `lab internal ROLE` to [`run`].

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use crate::{Host, Spec, daemon, folder::Folder, init, keeper, power};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Role {
    Keeper { folder: PathBuf, spec: Spec, owner: Option<u32>, has_own_scope: bool },
    Power { folder: PathBuf, number: u8 },
    Init { folder: PathBuf, number: u8 },
}

impl Role {
    pub(crate) fn args(&self) -> Result<[OsString; 3]> {
        Ok(["lab".into(), "internal".into(), serde_json::to_string(self)?.into()])
    }

    pub(crate) fn command(&self, program: &Path) -> Result<Command> {
        let mut command = daemon::command(program);
        command.args(self.args()?);
        Ok(command)
    }
}

pub fn run(role: &str) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let host = |folder, number| {
        let folder = Folder(folder);
        folder.record().map(|record| Host { folder, record, number })
    };
    match serde_json::from_str(role).context("this command is for the lab's own use")? {
        Role::Keeper { folder, spec, owner, has_own_scope } => {
            keeper::keep(&Folder(folder), spec, owner, has_own_scope)
        }
        Role::Power { folder, number } => power::supply(&host(folder, number)?),
        Role::Init { folder, number } => init::boot(&host(folder, number)?),
    }
}
