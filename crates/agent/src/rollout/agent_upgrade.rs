//! Hands the agent's process over to another evenkeel. The components run on, and are adopted.

use std::{
    cell::OnceCell,
    fs::{self, File},
    io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    process::Command,
    sync::OnceLock,
};

use anyhow::{Context, Result};
use evenkeel_api::{assets::Binary, layout::Layout};
use evenkeel_config::Sha256;
use evenkeel_host::{binaries, files};
use evenkeel_plan::rollout::{
    agent_upgrade::{self, AgentStep},
    node_rollback,
};
use tracing::{info, warn};

use crate::node::local::Local;

const RUNNING: &str = "/proc/self/exe";

pub struct OwnBinary {
    /// The agent was started from the store, and not from where it is installed.
    is_from_store: bool,
    digest: OnceCell<Option<Sha256>>,
}

impl OwnBinary {
    pub fn new(layout: &Layout) -> Self {
        let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let started_as = std::env::args_os().next().unwrap_or_default();
        let is_from_store = Path::new(&started_as).starts_with(layout.store())
            && identity(RUNNING.as_ref()) != identity(&layout.agent_binary());
        Self { is_from_store, digest: OnceCell::new() }
    }

    /// Returns only if this binary is to go on. Says whether it has changed the node's state.
    pub fn follow(&self, local: &mut Local) -> Result<bool> {
        let own = || *self.digest.get_or_init(|| evenkeel_assets::sha256_of_file(RUNNING.as_ref()).ok());
        let installed = local.layout.agent_binary();
        match agent_upgrade::next(&local.node, !self.is_from_store, own) {
            AgentStep::Stay => Ok(false),
            // A node that joins has yet to fetch it.
            AgentStep::Try(_) if !local.has(Binary::Evenkeel) => Ok(false),
            AgentStep::Try(asset) => {
                local.update(|node| node.generations.following.agent_starts += 1)?;
                become_agent(&local.layout.asset(asset.sha256, Binary::Evenkeel.name()))
            }
            AgentStep::Install => install(&installed).and_then(|()| become_agent(&installed)),
            AgentStep::Return => become_agent(&installed),
            AgentStep::GiveUp(diagnosis) => {
                warn!("generation {} is rolled back: {}", local.node.generations.desired.number, diagnosis.message);
                local.update(|node| node_rollback::roll_back_agent(node, diagnosis))
            }
        }
    }
}

/// Whether this agent is on trial, and a rollback would hand over to an evenkeel of the node API's version 1. That one
/// would neither update nor remove the nftables tables that came later, so they wait until this binary is installed.
pub fn can_return_to_first_release(layout: &Layout) -> bool {
    // Installing starts a new process.
    static ANSWER: OnceLock<bool> = OnceLock::new();
    let versions = || binaries::run(&layout.agent_binary().to_string_lossy(), &["agent", "--node-api"]);
    *ANSWER.get_or_init(|| OwnBinary::new(layout).is_from_store && versions().is_ok_and(|it| it.trim() == "1 1"))
}

/// Copies the running binary to `place`.
pub fn install(place: &Path) -> Result<()> {
    files::replace(place, 0o700, |file| io::copy(&mut File::open(RUNNING)?, file).map(drop))
}

fn become_agent(binary: &Path) -> Result<bool> {
    info!("the agent hands over to {}", binary.display());
    Err(Command::new(binary).arg("agent").exec()).with_context(|| format!("cannot run {}", binary.display()))
}
