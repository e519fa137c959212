//! Hands the agent's process over to another evenkeel. The components run on, and are adopted.

use std::{
    cell::OnceCell,
    fs::{self, File},
    io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use evenkeel_config::Sha256;
use evenkeel_host::files;
use evenkeel_plan::{
    assets::Program,
    layout::Layout,
    rollout::own_program::{self, Step},
};
use tracing::{info, warn};

use crate::local::Local;

const RUNNING: &str = "/proc/self/exe";

pub struct OwnProgram {
    /// The agent was started from the store, and not from where it is installed.
    is_from_store: bool,
    digest: OnceCell<Option<Sha256>>,
}

impl OwnProgram {
    pub fn new(layout: &Layout) -> Self {
        let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let started_as = std::env::args_os().next().unwrap_or_default();
        let is_from_store = Path::new(&started_as).starts_with(layout.store())
            && identity(RUNNING.as_ref()) != identity(&layout.agent_program());
        Self { is_from_store, digest: OnceCell::new() }
    }

    /// Returns only if this program is to go on. Says whether it has changed the node's state.
    pub fn follow(&self, local: &mut Local) -> Result<bool> {
        let own = || *self.digest.get_or_init(|| evenkeel_assets::sha256_of_file(RUNNING.as_ref()).ok());
        let installed = local.layout.agent_program();
        match own_program::next(&local.node, !self.is_from_store, own) {
            Step::Stay => Ok(false),
            // A node that joins has yet to fetch it.
            Step::Try(_) if !local.has(Program::Evenkeel) => Ok(false),
            Step::Try(asset) => {
                local.update(|node| node.following.agent_starts += 1)?;
                become_agent(&local.layout.asset(asset.sha256, Program::Evenkeel.name()))
            }
            Step::Install => install(&installed).and_then(|()| become_agent(&installed)),
            Step::Return => become_agent(&installed),
            Step::GiveUp(diagnosis) => {
                warn!("generation {} is rolled back: {}", local.node.desired.number, diagnosis.message);
                local.update(|node| node.give_up_agent(diagnosis))
            }
        }
    }
}

/// Copies the running program to `place`.
pub fn install(place: &Path) -> Result<()> {
    files::replace(place, 0o700, |file| io::copy(&mut File::open(RUNNING)?, file).map(drop))
}

fn become_agent(program: &Path) -> Result<bool> {
    info!("the agent hands over to {}", program.display());
    Err(Command::new(program).arg("agent").exec()).with_context(|| format!("cannot run {}", program.display()))
}
