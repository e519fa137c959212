//! `etcd restore`: brings the cluster back from a backup, on one of its controllers or on a blank host.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use evenkeel_agent::{
    node::stored,
    recovery::{
        draft::{Draft, RestorePlan},
        handover::Handover,
    },
    unix_time,
};
use evenkeel_api::{
    layout::{Layout, RECOVERY},
    node_state::NodeState,
};
use evenkeel_assets::Store;
use evenkeel_backup::{BackupStore, Opened};
use evenkeel_host::{
    files,
    state::{self, CommandLock},
    tree,
};
use evenkeel_plan::{
    recovery::{
        backups::{self, Name},
        restore_plan,
        restore_target::{self, NodeFile},
    },
    storage::inventory::{self, LocalVolume},
};

use crate::{Error, Frontend, survey::Survey, takeover, volumes};

/// A backup that has been unpacked and checked. [`Restore::proposal`] and [`Restore::target_node`] say which node this
/// host becomes, and [`Restore::run`] makes it that node.
pub struct Restore {
    pub(crate) backup: Opened,
    /// This host's node, with the backup's config. Absent on a blank host.
    pub(crate) existing: Option<NodeState>,
    pub(crate) node_file: Option<NodeFile>,
    unpacked: UnpackDirectory,
    lock: CommandLock,
}

impl Restore {
    /// Takes the command lock, and unpacks the backup at `location`, which is a path or an S3 URL. `identity` is the
    /// age identity that decrypts it.
    pub fn begin(
        frontend: &impl Frontend,
        location: &Path,
        identity: Option<&Path>,
        node_file: Option<NodeFile>,
    ) -> Result<Self, Error> {
        let lock = state::lock_commands()?;
        let layout = state::locate()?;
        takeover::finish_interrupted(frontend, &layout)?;
        let existing = stored::node(&layout)?;
        let layout = match node_file.as_ref().map(|file| &file.nodes[..]) {
            Some([only]) if existing.is_none() => Layout::new(&only.paths),
            _ => layout,
        };
        let unpacked = UnpackDirectory::create(layout.state)?;
        let backup = unpacked.open_backup(location, identity)?;
        if let Some(node) = &existing
            && let Some(why) = restore_target::refusal(node, &backup.manifest.cluster_id)
        {
            return Err(Error::BadInput(why));
        }
        let existing = existing.map(|node| restore_target::rewound(&node, &backup.node));
        Ok(Self { backup, existing, node_file, unpacked, lock })
    }

    /// Builds the new data, asks the operator, hands over and releases the command lock. Returns the stored node, which
    /// the caller still has to verify. `present_volumes` is absent if the cluster does not answer.
    pub fn run<F: Frontend>(
        self,
        frontend: &F,
        prepared: &F::Prepared,
        layout: &Layout,
        node: NodeState,
        present_volumes: Option<&[LocalVolume]>,
    ) -> Result<NodeState, Error> {
        let runtime = takeover::new_runtime()?;
        frontend.note("checking the backup's data with etcd");
        let mut draft = Draft::new(layout.clone(), node, self.backup.secrets.clone())?;
        let handover: Handover = runtime.block_on(async {
            let mut consequences = self.load_snapshots(&mut draft).await?;
            let plan = self.plan_membership(&draft, &mut consequences).await?;
            consequences.extend(volume_consequences(&draft, layout, present_volumes).await?);
            consequences.extend(retention_consequences(layout, &draft.node));
            consequences.extend(self.content_consequences(layout, &draft.node));
            if !frontend.confirm(&consequences, restore_plan::OLD_CONTROLLERS_MUST_BE_OFF) {
                return Err(Error::NotConfirmed);
            }
            Ok(draft.begin_epoch(&plan).await?)
        })?;
        self.store_content(layout)?;
        drop((self.backup, self.unpacked));
        if let Err(error) = takeover::hand_over(frontend, prepared, layout, &handover) {
            frontend.try_start_agent(layout);
            return Err(error.into());
        }
        drop((draft, self.lock));
        Ok(handover.node)
    }

    fn content_consequences(&self, layout: &Layout, node: &NodeState) -> Vec<String> {
        let store = Store::new(layout.store());
        let is_lost = |digest| !self.backup.content.contains_key(&digest) && !store.has_content(digest);
        let addons = node.generations.desired.config.cluster.addons.iter();
        let lost = addons.filter(|(_, addon)| addon.stored_content().is_some_and(is_lost));
        let fix = "The node is not healthy until you run `evenkeel up -c FILE` with its files.";
        lost.map(|(name, _)| format!("The backup lacks the content of the add-on {name}. {fix}")).collect()
    }

    /// The other controllers fetch the add-ons' content from this one.
    fn store_content(&self, layout: &Layout) -> anyhow::Result<()> {
        let store = Store::new(layout.store());
        for (digest, path) in &self.backup.content {
            let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            store.add_content(*digest, &bytes).context("cannot store an add-on's content; nothing was changed")?;
        }
        Ok(())
    }

    /// Gives each etcd cluster the backup's data, or none. Returns the consequences.
    async fn load_snapshots(&self, draft: &mut Draft) -> anyhow::Result<Vec<String>> {
        let maker = &self.backup.manifest.node.name;
        let made_at = backups::timestamp(self.backup.manifest.created_at);
        let mut consequences = vec![format!("{maker} made this backup at {made_at}. Every change since then is lost.")];
        let clusters = draft.clusters();
        for &cluster in &clusters {
            if let Some(snapshot) = self.backup.databases.get(&cluster) {
                let loaded = draft.load_snapshot(cluster, snapshot).await;
                loaded.with_context(|| format!("the backup's {cluster} cannot be restored; nothing was changed"))?;
            } else {
                consequences.push(format!("The backup has no data of {cluster}, which starts empty."));
                draft.start_empty(cluster);
            }
        }
        for newer in restore_target::datastores_outside(&draft.node, &clusters) {
            consequences.push(format!("{newer} is not in the backup's config, so it ends, and its data is set aside."));
            draft.start_empty(newer);
        }
        Ok(consequences)
    }

    async fn plan_membership(&self, draft: &Draft, consequences: &mut Vec<String>) -> anyhow::Result<RestorePlan> {
        let present = if self.existing.is_some() { Survey(draft).membership().await } else { None };
        let predecessor = restore_target::predecessor(&draft.node, &self.backup.manifest.node.id);
        let plan = draft.restore_plan(predecessor, present.as_ref()).await?;
        consequences.extend(restore_plan::consequences(&plan.before, &plan.after, &draft.node.id, present.as_ref()));
        Ok(plan)
    }
}

async fn volume_consequences(
    draft: &Draft,
    layout: &Layout,
    present: Option<&[LocalVolume]>,
) -> anyhow::Result<Vec<String>> {
    let backed_up = volumes::read(draft.main_etcd()?).await?;
    // A host that was reset has forgotten its volume directories, so those in the backup are searched too.
    let mut directories = evenkeel_host::volumes::directories(layout);
    directories.extend(backed_up.values().flatten().map(|location| location.directory.clone()));
    Ok(inventory::restore_consequences(&backed_up, present, &evenkeel_host::volumes::list(&directories)))
}

/// The restored config's retention applies to the backups that this node has made.
fn retention_consequences(layout: &Layout, node: &NodeState) -> Vec<String> {
    let settings = &node.generations.desired.config.cluster.etcd.snapshots;
    let store = BackupStore::Directory(backups::directory(layout, settings));
    // Retention deletes nothing in a directory that it cannot read.
    let found = store.names().unwrap_or_default();
    backups::restore_consequences(settings, &found, &Name::by(node, unix_time()), |name| store.location(name))
}

/// The directory that a backup is unpacked into. It holds keys, so it is removed as early as possible.
struct UnpackDirectory {
    state: PathBuf,
    created_state: bool,
}

impl UnpackDirectory {
    fn create(state: PathBuf) -> anyhow::Result<Self> {
        let directory = Self { created_state: !state.is_dir(), state };
        if directory.created_state {
            files::ensure_dir(&directory.state, 0o711)?;
        }
        tree::clear(&directory.state, |name| name == RECOVERY)?;
        files::ensure_dir(&directory.state.join(RECOVERY), 0o700)?;
        Ok(directory)
    }

    fn open_backup(&self, location: &Path, identity: Option<&Path>) -> Result<Opened, evenkeel_backup::Error> {
        let directory = self.state.join(RECOVERY);
        let file = match location.to_str() {
            Some(url) if evenkeel_backup::is_s3(url) => evenkeel_backup::fetch(url, &directory.join("download"))?,
            _ => location.to_owned(),
        };
        evenkeel_backup::open(&file, identity, &directory.join("backup"))
    }
}

impl Drop for UnpackDirectory {
    fn drop(&mut self) {
        let _ = tree::clear(&self.state, |name| name == RECOVERY);
        if self.created_state {
            // This fails, as it should, once the binaries have been fetched into it.
            let _ = fs::remove_dir(&self.state);
        }
    }
}
