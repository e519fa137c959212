//! `evenkeel etcd restore`.

use std::path::{Path, PathBuf};

use evenkeel_api::membership::Role;
use evenkeel_plan::{recovery::restore_target::NodeFile, storage::inventory::LocalVolume};
use evenkeel_recovery::Restore;

use super::frontend::{self, Flags};
use crate::{
    cluster::Cluster,
    commands::{assets::Progress, config, fetch::SourceFlags, setup},
    failure::{Failure, Outcome},
    session, volumes,
};

#[derive(clap::Args)]
pub struct Args {
    /// The backup: a file, or s3://BUCKET/KEY
    #[arg(value_name = "FILE")]
    backup: PathBuf,
    /// The age identity that decrypts the backup
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// This host's Node document. The Cluster document is the backup's
    #[arg(short, long, value_name = "NODE_FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    flags: Flags,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let source = self.source.source()?;
        let node_file = self.config.as_deref().map(load_node_file).transpose()?;
        self.flags.consent.ensure_possible("a restore discards every change since the backup", "etcd restore FILE")?;
        let restore = Restore::begin(&self.flags, &self.backup, self.identity.as_deref(), node_file)?;

        // The host is checked as `up` checks it.
        let existing = restore.existing_as_single_node();
        let mut prepared = setup::prepare(restore.proposal(source)?, existing.as_ref(), Role::Controller)?;
        restore.exempt_own_ports(&mut prepared.needs);
        setup::pass_preflight(&prepared, Vec::new())?;

        let will_fetch = prepared.generation.assets.is_none();
        let mut node = restore
            .target_node(&self.flags, &mut prepared.generation, &prepared.needs, &Progress::new())
            .map_err(|error| frontend::failure(error, &prepared.generation.origins))?;
        if will_fetch {
            node.fetch_environment = setup::fetch_environment(&prepared.generation.request);
        }
        let layout = &prepared.needs.layout;
        let node = restore.run(&self.flags, &prepared, layout, node, present_volumes().as_deref())?;
        self.flags.verify(layout, &node, "The cluster is restored.")
    }
}

fn load_node_file(path: &Path) -> Result<NodeFile, Failure> {
    let loaded = config::load_nodes(path)?;
    if loaded.config.cluster != evenkeel_config::Cluster::default() {
        return Err(Failure::bad_input("a restore takes the Cluster document from the backup; nothing was changed")
            .hint("leave only the Node document in the file"));
    }
    Ok(NodeFile { nodes: loaded.config.nodes, origins: loaded.origins })
}

/// Absent if the cluster does not answer.
fn present_volumes() -> Option<Vec<LocalVolume>> {
    let mut cluster = Cluster::as_controller().ok()?;
    Some(volumes::inventory(&mut cluster).ok()?.volumes)
}
