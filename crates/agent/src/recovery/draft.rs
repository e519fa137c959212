//! The cluster as it is to be, made beside the present one. Dropping it leaves no trace.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_api::{
    assets::Binary,
    etcd::{Sockets, local_member::LocalMember},
    layout::{Layout, RECOVERY},
    membership::Membership,
    node_state::NodeState,
    record::{Entries, PREFIX, Write, generations, membership},
};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_pki::Secrets;
use evenkeel_plan::{
    components::render,
    membership::join_state,
    network::ranges::Ranges,
    recovery::{
        epoch,
        handover::give_up_members,
        quorum,
        restore_plan::{self, Successor},
        restore_target,
    },
    storage::inventory::BackedUp,
};

use super::{Asker, Handover, Private, ScratchEtcd, handover, log::Log, survey::membership_in};
use crate::{clients::set_up_tls, unix_time};

/// The old leader's lease would hold up the first repair.
const LEADER: &str = "/evenkeel/steward/";
/// etcd takes 128 in one transaction.
const WRITES_AT_ONCE: usize = 100;

pub struct Draft {
    layout: Layout,
    node: NodeState,
    secrets: Secrets,
    sockets: BTreeMap<EtcdCluster, Sockets>,
    made: BTreeMap<EtcdCluster, Private>,
    /// Datastores whose data is set aside with nothing in its place.
    emptied: BTreeSet<EtcdCluster>,
}

/// The change to the record, decided and not yet written.
pub struct RestorePlan {
    pub before: Membership,
    pub after: Membership,
    /// The epoch of each node that answered, with its name.
    pub heard: Vec<(String, u32)>,
    found: Entries,
}

impl Draft {
    /// `node` has its binaries in the store.
    pub fn new(layout: Layout, node: NodeState, secrets: Secrets) -> Result<Self> {
        set_up_tls();
        let (generation, _) = node.generations.runnable().context("this node has no binaries yet")?;
        let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role);
        let etcd_members =
            rendered.map_err(|_| anyhow!("the stored config cannot be rendered"))?.etcd_members.into_iter();
        let permanent = etcd_members.filter(|(component, _)| !matches!(component, Component::Auxiliary(_)));
        let sockets = permanent.filter_map(|(component, sockets)| Some((component.etcd_cluster()?, sockets))).collect();
        Ok(Self { layout, node, secrets, sockets, made: BTreeMap::new(), emptied: BTreeSet::new() })
    }

    /// The main one first.
    pub fn clusters(&self) -> Vec<EtcdCluster> {
        self.sockets.keys().copied().collect()
    }

    pub fn asker(&self) -> Asker<'_> {
        Asker { node: &self.node, secrets: &self.secrets, sockets: &self.sockets }
    }

    pub async fn take_snapshot(&mut self, cluster: EtcdCluster, snapshot: &Path) -> Result<()> {
        let peer_url = self.sockets.get(&cluster).with_context(|| format!("this node has no {cluster}"))?.peer_url();
        let private = self.scratch_etcd(cluster)?.rebuild(snapshot, &self.node.identity.name, &peer_url).await?;
        self.made.insert(cluster, private);
        Ok(())
    }

    /// Has a datastore bootstrapped again, as a backup from before its bootstrap calls for.
    pub fn take_nothing(&mut self, cluster: EtcdCluster) {
        self.emptied.insert(cluster);
    }

    /// Takes the data of this host's stopped member, or of the best one if it has auxiliaries too. Gives the index at
    /// which that one's log ends.
    pub async fn take_survivor(&mut self, cluster: EtcdCluster) -> Result<u64> {
        let mut readable = Vec::new();
        let mut faults = Vec::new();
        for component in quorum::survivors(&self.node, cluster) {
            let member = self.layout.etcd_directory(component).join("member");
            match Log::read(&member) {
                Ok(log) => readable.push((Reverse(log.reach()), component, member)),
                Err(error) => faults.push(format!("{component}: {error:#}")),
            }
        }
        readable.sort();
        for (Reverse((_, index)), component, member) in readable {
            match self.scratch_etcd(cluster)?.salvage(&member).await {
                Ok(snapshot) => return self.take_snapshot(cluster, &snapshot).await.map(|()| index),
                Err(error) => faults.push(format!("{component}: {error:#}")),
            }
        }
        ensure!(
            !faults.is_empty(),
            "this node's member of {cluster} is no voter, or its data differs from the others'"
        );
        Err(anyhow!(faults.join("; ")))
    }

    /// The PersistentVolumes in the new main etcd.
    pub async fn volumes(&self) -> Result<BackedUp> {
        super::volumes::read(&self.main()?.etcd).await
    }

    /// Decides on the new epoch and membership, from the record in the new main etcd. `present` is the membership of today.
    pub async fn restore_plan(&self, predecessor: Option<&str>, present: Option<&Membership>) -> Result<RestorePlan> {
        let found = self.main()?.etcd.list(PREFIX).await?;
        let before = membership_in(&found, &self.node)?;
        let heard = self.asker().epochs(&Vec::from_iter(present.into_iter().chain([&before]))).await;
        let known =
            present.iter().map(|membership| membership.epoch).fold(before.epoch.max(epoch::of(&self.node)), u32::max);
        let cluster = &self.node.generations.desired.config.cluster;
        let profile = join_state::first_profile(&self.node).context("the stored config cannot be rendered")?;
        let successor = Successor {
            member: join_state::bootstrap_member(&self.node, profile)?,
            predecessor,
            ranges: Ranges::of(&cluster.network).map_err(|problem| anyhow!(problem.message))?,
            certificate_lifetime: cluster.certificates.lifetime.0,
        };
        let mut after = before.clone();
        let now = unix_time();
        restore_plan::begin(&mut after, epoch::next(known, heard.iter().map(|(_, epoch)| *epoch), now), successor, now)
            .map_err(|why| anyhow!("{}; {}", why.message, why.hint.unwrap_or_default()))?;
        self.added_member(&mut after);
        Ok(RestorePlan { before, after, heard, found })
    }

    /// Writes the succession to the new main etcd, which nobody is served by yet.
    pub async fn begin_epoch(&mut self, RestorePlan { before, after, found, .. }: &RestorePlan) -> Result<Handover> {
        let etcd = self.main()?.etcd.clone();
        let own = restore_target::generation_of(&self.node);
        let mut writes = generations::begin_epoch(found, after.epoch, own, &self.secrets)?;
        writes.extend(membership::change(found, before, after)?);
        // Its lease may run out at any moment, so the key's removal stands alone and need not succeed.
        for (key, entry) in found.iter().filter(|(key, _)| key.starts_with(LEADER)) {
            etcd.commit(vec![Write { key: key.clone(), seen_revision: entry.revision, value: None }]).await?;
        }
        for some in writes.chunks(WRITES_AT_ONCE) {
            ensure!(etcd.commit(some.to_vec()).await?, "the record has changed in a copy that nobody else can reach");
        }
        self.handover(&etcd.list(PREFIX).await?)
    }

    /// Names the new members of datastores in the record of the main etcd, which lives on in its epoch.
    pub async fn enter_datastores(&mut self) -> Result<Handover> {
        let etcd = self.asker().main_etcd().await?;
        loop {
            let found = etcd.list(PREFIX).await?;
            let before = membership_in(&found, &self.node)?;
            ensure!(before.epoch == epoch::of(&self.node), "the cluster has been restored meanwhile");
            let mut after = before.clone();
            self.added_member(&mut after);
            let writes = membership::change(&found, &before, &after)?;
            if writes.is_empty() {
                return self.handover(&found);
            }
            etcd.commit(writes).await?;
        }
    }

    fn added_member(&self, membership: &mut Membership) {
        for (cluster, sockets) in &self.sockets {
            if let Some(private) = self.made.get(cluster) {
                restore_plan::make_sole_member(membership, &self.node.id, *cluster, *sockets, &private.member_id);
            }
        }
        self.emptied.iter().for_each(|cluster| restore_plan::forget(membership, *cluster));
    }

    /// Stops the new members, so that their data can be moved.
    fn handover(&mut self, found: &Entries) -> Result<Handover> {
        let membership = membership_in(found, &self.node)?;
        let me = membership.members.get(&self.node.id).context("this node is no member of the cluster any more")?;
        let mut node = self.node.clone();
        let anew = |cluster| self.made.contains_key(&cluster) || self.emptied.contains(&cluster);
        give_up_members(&mut node.etcd.local_members, anew);
        let made = std::mem::take(&mut self.made);
        let restored =
            made.iter().map(|(cluster, it)| (cluster.component(), LocalMember::restored(it.member_id.clone())));
        node.etcd.local_members.extend(restored);
        restore_target::take_up(&mut node, membership.view_of(me));
        let components = |clusters: Vec<&EtcdCluster>| clusters.into_iter().map(|it| it.component()).collect();
        let replaced = components(made.keys().collect());
        let emptied = components(self.emptied.iter().collect());
        Ok(Handover { node, secrets: self.secrets.clone(), replaced, emptied })
    }

    fn main(&self) -> Result<&Private> {
        self.made.get(&EtcdCluster::Main).context("there is no data for the main etcd")
    }

    fn scratch_etcd(&self, cluster: EtcdCluster) -> Result<ScratchEtcd> {
        let (_, assets) = self.node.generations.runnable().context("this node has no binaries")?;
        let find = |wanted: &str| {
            let found = assets.files().find(|(name, _)| *name == wanted);
            found.map(|(name, asset)| self.layout.asset(asset.sha256, name))
        };
        let directory = self.layout.etcd_directory(cluster.component());
        if !directory.is_dir() {
            evenkeel_host::files::ensure_dir(&directory, 0o700)?;
        }
        Ok(ScratchEtcd {
            directory: self.work_directory(cluster),
            etcd: find(Binary::Etcd.name()).context("this node has no etcd")?,
            restorer: find("etcdutl").or(find(Binary::Etcdctl.name())).context("this node has no etcdctl")?,
        })
    }

    fn work_directory(&self, cluster: EtcdCluster) -> PathBuf {
        self.layout.etcd_directory(cluster.component()).join(RECOVERY)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.made.clear();
        if handover::is_unfinished(&self.layout) {
            return;
        }
        for cluster in self.clusters() {
            // The next run clears whatever this leaves.
            let _ = super::scratch_etcd::remove(&self.work_directory(cluster));
            if !self.layout.node_file().exists() {
                let _ = fs::remove_dir(self.layout.etcd_directory(cluster.component()));
            }
        }
    }
}
