//! The cluster as it is to be, made beside the present one. Dropping it leaves no trace.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_pki::Secrets;
use evenkeel_plan::{
    assets::Program,
    handover::give_up_members,
    holding::Holding,
    layout::Layout,
    node_state::NodeState,
    post::Sockets,
    ranges::Ranges,
    record::{self, Entries, PREFIX, Write, generations},
    recovery::{
        FOLDER, epoch, heir, quorum,
        succession::{self, Successor},
    },
    render,
    roster::Roster,
    standing,
    volumes::inventory::BackedUp,
};

use super::{Asker, Handover, Private, Workshop, asking::roster_in, handover, log::Log};
use crate::{clients::set_up_tls, unix_time};

/// The old steward's lease would hold up the first repair.
const STEWARD: &str = "/evenkeel/steward/";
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
pub struct Succession {
    pub before: Roster,
    pub after: Roster,
    /// The epoch of each node that answered, with its name.
    pub heard: Vec<(String, u32)>,
    found: Entries,
}

impl Draft {
    /// `node` has its programs in the store.
    pub fn new(layout: Layout, node: NodeState, secrets: Secrets) -> Result<Self> {
        set_up_tls();
        let (generation, _) = node.runnable().context("this node has no programs yet")?;
        let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role);
        let posts = rendered.map_err(|_| anyhow!("the stored config cannot be rendered"))?.posts.into_iter();
        let permanent = posts.filter(|(component, _)| !matches!(component, Component::Auxiliary(_)));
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
        let private = self.workshop(cluster)?.rebuild(snapshot, &self.node.identity.name, &peer_url).await?;
        self.made.insert(cluster, private);
        Ok(())
    }

    /// Has a datastore founded again, as a backup from before its founding calls for.
    pub fn take_nothing(&mut self, cluster: EtcdCluster) {
        self.emptied.insert(cluster);
    }

    /// Takes the data of this host's stopped member, or of the best one if it has auxiliaries too. Gives the index at
    /// which that one's log ends.
    pub async fn take_survivor(&mut self, cluster: EtcdCluster) -> Result<u64> {
        let (mut readable, mut faults) = (Vec::new(), Vec::new());
        for component in quorum::survivors(&self.node, cluster) {
            let member = self.layout.etcd_folder(component).join("member");
            match Log::read(&member) {
                Ok(log) => readable.push((Reverse(log.reach()), component, member)),
                Err(error) => faults.push(format!("{component}: {error:#}")),
            }
        }
        readable.sort();
        for (Reverse((_, index)), component, member) in readable {
            match self.workshop(cluster)?.salvage(&member).await {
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

    /// Decides on the new epoch and roster, from the record in the new main etcd. `present` is the roster of today.
    pub async fn succession(&self, predecessor: Option<&str>, present: Option<&Roster>) -> Result<Succession> {
        let found = self.main()?.etcd.list(PREFIX).await?;
        let before = roster_in(&found, &self.node)?;
        let heard = self.asker().epochs(&Vec::from_iter(present.into_iter().chain([&before]))).await;
        let known = present.iter().map(|roster| roster.epoch).fold(before.epoch.max(epoch::of(&self.node)), u32::max);
        let cluster = &self.node.desired.config.cluster;
        let profile = standing::first_profile(&self.node).context("the stored config cannot be rendered")?;
        let successor = Successor {
            member: standing::founding_member(&self.node, profile)?,
            predecessor,
            ranges: Ranges::of(&cluster.network).map_err(|problem| anyhow!(problem.message))?,
            certificate_lifetime: cluster.certificates.lifetime.0,
        };
        let (mut after, now) = (before.clone(), unix_time());
        succession::begin(&mut after, epoch::next(known, heard.iter().map(|(_, epoch)| *epoch), now), successor, now)
            .map_err(|why| anyhow!("{}; {}", why.message, why.hint.unwrap_or_default()))?;
        self.seat(&mut after);
        Ok(Succession { before, after, heard, found })
    }

    /// Writes the succession to the new main etcd, which nobody is served by yet.
    pub async fn begin_epoch(&mut self, Succession { before, after, found, .. }: &Succession) -> Result<Handover> {
        let (etcd, own) = (self.main()?.etcd.clone(), heir::generation_of(&self.node));
        let mut writes = generations::begin_epoch(found, after.epoch, own, &self.secrets)?;
        writes.extend(record::roster::change(found, before, after)?);
        // Its lease may run out at any moment, so the key's removal stands alone and need not succeed.
        for (key, entry) in found.iter().filter(|(key, _)| key.starts_with(STEWARD)) {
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
            let before = roster_in(&found, &self.node)?;
            ensure!(before.epoch == epoch::of(&self.node), "the cluster has been restored meanwhile");
            let mut after = before.clone();
            self.seat(&mut after);
            let writes = record::roster::change(&found, &before, &after)?;
            if writes.is_empty() {
                return self.handover(&found);
            }
            etcd.commit(writes).await?;
        }
    }

    fn seat(&self, roster: &mut Roster) {
        for (cluster, sockets) in &self.sockets {
            if let Some(private) = self.made.get(cluster) {
                succession::seat_alone(roster, &self.node.id, *cluster, *sockets, &private.member_id);
            }
        }
        self.emptied.iter().for_each(|cluster| succession::forget(roster, *cluster));
    }

    /// Stops the new members, so that their data can be moved.
    fn handover(&mut self, found: &Entries) -> Result<Handover> {
        let roster = roster_in(found, &self.node)?;
        let me = roster.members.get(&self.node.id).context("this node is no member of the cluster any more")?;
        let mut node = self.node.clone();
        let anew = |cluster| self.made.contains_key(&cluster) || self.emptied.contains(&cluster);
        give_up_members(&mut node.holdings, anew);
        let made = std::mem::take(&mut self.made);
        let restored = made.iter().map(|(cluster, it)| (cluster.component(), Holding::restored(it.member_id.clone())));
        node.holdings.extend(restored);
        heir::take_up(&mut node, roster.share_of(me));
        let components = |clusters: Vec<&EtcdCluster>| clusters.into_iter().map(|it| it.component()).collect();
        let (replaced, emptied) = (components(made.keys().collect()), components(self.emptied.iter().collect()));
        Ok(Handover { node, secrets: self.secrets.clone(), replaced, emptied })
    }

    fn main(&self) -> Result<&Private> {
        self.made.get(&EtcdCluster::Main).context("there is no data for the main etcd")
    }

    fn workshop(&self, cluster: EtcdCluster) -> Result<Workshop> {
        let (_, assets) = self.node.runnable().context("this node has no programs")?;
        let find = |wanted: &str| {
            let found = assets.files().find(|(name, _)| *name == wanted);
            found.map(|(name, asset)| self.layout.asset(asset.sha256, name))
        };
        let folder = self.layout.etcd_folder(cluster.component());
        if !folder.is_dir() {
            evenkeel_host::files::ensure_dir(&folder, 0o700)?;
        }
        Ok(Workshop {
            folder: self.work_folder(cluster),
            etcd: find(Program::Etcd.name()).context("this node has no etcd")?,
            restorer: find("etcdutl").or(find(Program::Etcdctl.name())).context("this node has no etcdctl")?,
        })
    }

    fn work_folder(&self, cluster: EtcdCluster) -> PathBuf {
        self.layout.etcd_folder(cluster.component()).join(FOLDER)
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
            let _ = super::workshop::remove(&self.work_folder(cluster));
            if !self.layout.node_file().exists() {
                let _ = fs::remove_dir(self.layout.etcd_folder(cluster.component()));
            }
        }
    }
}
