//! `evenkeel etcd restore`: brings the cluster back from a backup, on one of its controllers or on a blank host.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use evenkeel_agent::{node::stored, recovery::Draft};
use evenkeel_api::{
    assets::Source,
    layout::{Layout, RECOVERY},
    membership::Role,
    node_state::{NodeCredentials, NodeState, generations::Proposal},
};
use evenkeel_assets::Store;
use evenkeel_backup::{BackupStore, Opened};
use evenkeel_config::{Cluster, Component, Config, Origins};
use evenkeel_host::{facts, files, state, tree, volumes};
use evenkeel_plan::{
    recovery::{
        backups::{self, Name, timestamp},
        restore_plan, restore_target,
    },
    storage::inventory::{self, LocalVolume},
};

use super::takeover::{self, Flags, OLD_CONTROLLERS};
use crate::{
    cluster::new_runtime,
    commands::{
        assets::{Progress, failure},
        fetch::SourceFlags,
        setup::{self, Prepared},
    },
    failure::{Failure, Outcome},
    output, session,
};
use evenkeel_api::node_state::cluster_view::ClusterView;
use evenkeel_api::node_state::generations::Generations;
use evenkeel_api::node_state::local_etcd::LocalEtcd;
use evenkeel_plan::rollout::refusals;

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

/// The directory that a backup is unpacked into. It holds keys, so it goes as soon as it can.
struct Scratch {
    state: PathBuf,
    made_state: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        session::require_root()?;
        let source = self.source.source()?;
        let given = self.config.as_deref().map(load_node_file).transpose()?;
        self.flags.consent.can_be_had("a restore discards every change since the backup", "etcd restore FILE")?;
        let turn = state::lock_commands()?;
        let located = state::locate()?;
        takeover::finish_earlier(&located)?;
        let known = stored::node(&located)?;
        let scratch = Scratch::make(match given.as_ref().map(|(config, _)| &config.nodes[..]) {
            Some([only]) if known.is_none() => Layout::new(&only.paths),
            _ => located,
        })?;
        let backup = self.open(&scratch.state.join(RECOVERY))?;
        if let Some(why) = known.as_ref().and_then(|node| restore_target::refusal(node, &backup.manifest.cluster_id)) {
            return Err(Failure::from(why).of_bad_input());
        }
        let (prepared, node) = become_restore_target(known.as_ref(), &backup.node, given, source)?;
        let layout = &prepared.needs.layout;
        let runtime = new_runtime()?;

        let present_volumes = present_volumes();
        output::note("checking the backup's data with etcd");
        let mut draft = Draft::new(layout.clone(), node.clone(), backup.secrets.clone())?;
        let handover = runtime.block_on(async {
            let maker = &backup.manifest.node;
            let made_at = timestamp(backup.manifest.created_at);
            let mut lines =
                vec![format!("{} made this backup at {made_at}. Every change since then is lost.", maker.name)];
            for cluster in draft.clusters() {
                let Some(snapshot) = backup.databases.get(&cluster) else {
                    lines.push(format!("The backup has no data of {cluster}, which starts empty."));
                    draft.take_nothing(cluster);
                    continue;
                };
                let taken = draft.take_snapshot(cluster, snapshot).await;
                taken.with_context(|| format!("the backup's {cluster} cannot be restored; nothing was changed"))?;
            }
            let clusters = draft.clusters();
            let kept = node.etcd.local_members.keys().filter_map(|member| member.etcd_cluster());
            for newer in kept.filter(|cluster| !clusters.contains(cluster)) {
                lines.push(format!("{newer} is not in the backup's config, so it ends, and its data is set aside."));
                draft.take_nothing(newer);
            }
            let present = if known.is_some() { draft.asker().membership().await } else { None };
            let decided = draft.restore_plan(restore_target::predecessor(&node, &maker.id), present.as_ref()).await?;
            let members = present.map(|membership| {
                Vec::from_iter(membership.members.into_iter().map(|(id, member)| (id, member.identity.name)))
            });
            lines.extend(restore_plan::consequences(&decided.before, &decided.after, &node.id, members.as_deref()));
            let backed_up = draft.volumes().await?;
            // A host that was reset has forgotten its directories.
            let mut directories = volumes::directories(layout);
            directories.extend(backed_up.values().flatten().map(|at| at.directory.clone()));
            let here = volumes::list(&directories);
            lines.extend(inventory::restore_consequences(&backed_up, present_volumes.as_deref(), &here));
            lines.extend(backups_at_stake(layout, &node));
            self.flags.confirm(&lines, OLD_CONTROLLERS)?;
            Ok::<_, Failure>(draft.begin_epoch(&decided).await?)
        })?;
        drop((backup, scratch));
        takeover::hand_over(&handover, &prepared).inspect_err(|_| drop(session::ensure_agent(layout, false)))?;
        drop((draft, turn));
        self.flags.verify(layout, &handover.node, "The cluster is restored.")
    }

    fn open(&self, into: &Path) -> Result<Opened, Failure> {
        let file = match self.backup.to_str().filter(|text| evenkeel_backup::is_s3(text)) {
            Some(url) => evenkeel_backup::fetch(url, &into.join("download"))?,
            None => self.backup.clone(),
        };
        Ok(evenkeel_backup::open(&file, self.identity.as_deref(), &into.join("backup"))?)
    }
}

/// Absent if the cluster does not answer.
fn present_volumes() -> Option<Vec<LocalVolume>> {
    let mut cluster = crate::cluster::Cluster::as_controller().ok()?;
    Some(crate::volumes::inventory(&mut cluster).ok()?.volumes)
}

/// The restored config's retention applies to the backups that this node has made.
fn backups_at_stake(layout: &Layout, node: &NodeState) -> Vec<String> {
    let settings = &node.generations.desired.config.cluster.etcd.snapshots;
    let backup_store = BackupStore::Directory(backups::directory(layout, settings));
    // Retention deletes nothing in a directory that it cannot read.
    let found = backup_store.names().unwrap_or_default();
    let surplus = backups::surplus(&found, &Name::by(node, evenkeel_agent::unix_time()), settings.keep);
    if !settings.enabled || surplus.is_empty() {
        return Vec::new();
    }
    let keep = settings.keep;
    let mut lines = vec![format!("The backup's config keeps {keep} backups, so the next scheduled one deletes these:")];
    lines.extend(surplus.into_iter().map(|name| format!("  {}", backup_store.location(name))));
    lines
}

fn load_node_file(path: &Path) -> Result<(Config, Origins), Failure> {
    let loaded = crate::commands::config::load_nodes(path)?;
    if loaded.config.cluster != Cluster::default() {
        return Err(Failure::bad_input("a restore takes the Cluster document from the backup; nothing was changed")
            .hint("leave only the Node document in the file"));
    }
    Ok((loaded.config, loaded.origins))
}

/// Checks the host as `up` does, and gets its binaries. Gives the node that it is to be, but for its place in etcd.
fn become_restore_target(
    known: Option<&NodeState>,
    maker: &NodeState,
    given: Option<(Config, Origins)>,
    source: Option<Source>,
) -> Result<(Prepared, NodeState), Failure> {
    let known = known.map(|node| restore_target::rewound(node, maker));
    let (cluster, (nodes, origins)) = match (&known, given.map(|(config, origins)| (config.nodes, origins))) {
        (Some(node), given) => {
            let desired = &node.generations.desired;
            (desired.config.cluster.clone(), given.unwrap_or((desired.config.nodes.clone(), desired.origins.clone())))
        }
        (None, given) => {
            let inherited = restore_target::inherited_document(maker, &facts::gather(&state::locate()?)?);
            let cluster = restore_target::inherited_cluster(maker, source.as_ref());
            (cluster, given.unwrap_or((Vec::from_iter(inherited), Origins::default())))
        }
    };
    let source = match &known {
        Some(_) => source,
        None => {
            let fetched = Store::new(state::locate()?.store()).latest().map(|(request, _)| request.source);
            source.or(fetched).or(restore_target::source_of(maker))
        }
    };
    let proposal = Proposal { config: Config { cluster, nodes }, document: None, origins, source };
    // The whole cluster starts anew from this node, so it may change what only a node that is alone may.
    let alone =
        known.clone().map(|node| NodeState { cluster: ClusterView { membership_view: None, ..node.cluster }, ..node });
    let mut prepared = setup::prepare(proposal, alone.as_ref(), Role::Controller)?;
    // A member that keeps crashing can hold its ports for a moment, and be gone when it is looked for.
    let is_kept = |member: Component| known.as_ref().is_some_and(|node| node.etcd.local_members.contains_key(&member));
    prepared.needs.ports.retain(|port| !port.user.parse::<Component>().is_ok_and(is_kept));
    setup::pass_preflight(&prepared, Vec::new())?;
    let Prepared { generation, needs, .. } = &mut prepared;
    if known.is_none() {
        restore_target::continue_from(generation, &needs.identity, maker);
    }
    let store = Store::new(needs.layout.store());
    // The server of a tool or an image archive may have gone with the cluster, and must not keep that from coming back.
    let extras = if known.is_none() { std::mem::take(&mut generation.request.extras) } else { Vec::new() };
    let mut assets = evenkeel_assets::obtain(&store, &generation.request, generation.assets.as_ref(), &Progress::new())
        .map_err(|error| failure(&error, &generation.origins))?;
    for wanted in extras {
        let Some(extra) = store.known_extra(&wanted) else {
            output::warn(format_args!("{} is left out; `evenkeel apply -c FILE` fetches it", wanted.field()));
            continue;
        };
        assets.extras.insert(generation.request.extras.len(), extra);
        generation.request.extras.push(wanted);
    }
    if let Some(why) = refusals::refuse_assets(maker, &assets) {
        return Err(Failure::from(why).of_bad_input());
    }
    let is_fetched_anew = generation.assets.replace(assets).is_none();
    let mut node = match known {
        // There is no way back to the config that the old data was run with.
        Some(node) => {
            let desired = generation.clone();
            let identity = needs.identity.clone();
            NodeState {
                identity,
                generations: Generations { last_good: Some(desired.clone()), desired, ..node.generations },
                ..node
            }
        }
        None => {
            let (id, key) = setup::new_id_and_key()?;
            let credentials =
                NodeCredentials { id, key, cluster_id: maker.cluster_id.clone(), trust: maker.trust.clone() };
            let node = NodeState::new(credentials, needs.identity.clone(), maker.pod_subnet, generation.clone());
            NodeState {
                etcd: LocalEtcd { bootstrapped: maker.etcd.bootstrapped, local_members: Default::default() },
                ..node
            }
        }
    };
    if is_fetched_anew {
        node.fetch_environment = setup::fetch_environment(&generation.request);
    }
    Ok((prepared, node))
}

impl Scratch {
    fn make(Layout { state, .. }: Layout) -> anyhow::Result<Self> {
        let scratch = Self { made_state: !state.is_dir(), state };
        if scratch.made_state {
            files::ensure_dir(&scratch.state, 0o711)?;
        }
        tree::clear(&scratch.state, |name| name == RECOVERY)?;
        files::ensure_dir(&scratch.state.join(RECOVERY), 0o700)?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = tree::clear(&self.state, |name| name == RECOVERY);
        if self.made_state {
            // It stays if the binaries have been fetched into it.
            let _ = fs::remove_dir(&self.state);
        }
    }
}
