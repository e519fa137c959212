//! Builds the data of new etcd clusters beside the present data. Dropping a draft leaves no trace.

mod revision;
mod scratch_etcd;
mod wal;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::{
    assets::Binary,
    diagnosis::Diagnosis,
    etcd::{Sockets, local_member::LocalMember},
    layout::{Layout, RECOVERY},
    membership::Membership,
    node_api::EPOCH,
    node_state::NodeState,
    record::{
        Entries, PREFIX, Write,
        generations::{self, Head},
        membership,
    },
};
use evenkeel_config::{Component, EtcdCluster, Sha256, Version};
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
};
use evenkeel_transport::Client;
use futures::{StreamExt, stream};
use tokio::time::timeout;

pub(super) use self::scratch_etcd::{NEW_MEMBER_DIRECTORY, remove_directory};
pub use self::scratch_etcd::{ScratchEtcd, ScratchMember};
use self::wal::Wal;
use super::handover::{self, Handover};
pub use crate::clients::etcd::Etcd;
use crate::{clients::set_up_tls, unix_time};

/// The keys of evenkeel's leader election. The old leader's lease would hold up the first repair.
const LEADER_PREFIX: &str = "/evenkeel/steward/";
/// etcd takes 128 in one transaction.
const WRITES_AT_ONCE: usize = 100;
const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(2);
const NODES_AT_ONCE: usize = 128;

pub struct Draft {
    pub node: NodeState,
    pub secrets: Secrets,
    layout: Layout,
    /// Where this node's permanent members listen.
    sockets: BTreeMap<EtcdCluster, Sockets>,
    /// The clusters that have new data, each with its one running member.
    rebuilt: BTreeMap<EtcdCluster, ScratchMember>,
    /// Datastores whose data is set aside with nothing in its place.
    emptied: BTreeSet<EtcdCluster>,
}

/// The change to the membership, decided and not yet written.
pub struct RestorePlan {
    pub before: Membership,
    pub after: Membership,
    /// The name and epoch of each node that answered.
    pub node_epochs: Vec<(String, u32)>,
    entries: Entries,
}

/// Why each of this node's members of an etcd cluster cannot be recovered from.
#[derive(Debug, thiserror::Error)]
#[error("{}", Vec::from_iter(.0.iter().map(|(member, error)| format!("{member}: {error:#}"))).join("; "))]
struct UnusableData(Vec<(Component, anyhow::Error)>);

/// Why this node cannot carry the cluster on.
#[derive(Debug, thiserror::Error)]
#[error("{}; {}", .0.message, .0.hint.as_deref().unwrap_or_default())]
struct UnfitSuccessor(Diagnosis);

impl Draft {
    /// The binaries of `node` must be in the store.
    pub fn new(layout: Layout, node: NodeState, secrets: Secrets) -> Result<Self> {
        set_up_tls();
        let (generation, _) = node.generations.runnable().context("this node has no binaries yet")?;
        let rendered = render::preview(&generation.config, generation.document, &node.identity, node.role)
            .map_err(|problems| anyhow::Error::msg(Vec::from_iter(problems.iter().map(ToString::to_string)).join("; ")))
            .context("the stored config cannot be rendered")?;
        let sockets = rendered
            .etcd_members
            .into_iter()
            .filter(|(component, _)| !matches!(component, Component::Auxiliary(_)))
            .filter_map(|(component, sockets)| Some((component.etcd_cluster()?, sockets)))
            .collect();
        Ok(Self { layout, node, secrets, sockets, rebuilt: BTreeMap::new(), emptied: BTreeSet::new() })
    }

    /// The etcd clusters in the node's config, the main one first.
    pub fn clusters(&self) -> Vec<EtcdCluster> {
        self.sockets.keys().copied().collect()
    }

    /// Where this node's permanent member of the cluster listens.
    pub fn sockets(&self, cluster: EtcdCluster) -> Result<Sockets> {
        self.sockets.get(&cluster).copied().with_context(|| format!("this node has no {cluster}"))
    }

    /// A client of the new main etcd.
    pub fn main_etcd(&self) -> Result<&Etcd> {
        Ok(&self.rebuilt.get(&EtcdCluster::Main).context("there is no data for the main etcd")?.etcd)
    }

    /// Fails if the record is another cluster's.
    pub fn membership_in(&self, entries: &Entries) -> Result<Membership> {
        Head::read(entries, &self.node.cluster_id)?;
        Ok(membership::read(entries)?)
    }

    /// Builds the cluster from a snapshot.
    pub async fn load_snapshot(&mut self, cluster: EtcdCluster, snapshot: &Path) -> Result<()> {
        let peer_url = self.sockets(cluster)?.peer_url();
        let member = self.scratch_etcd(cluster)?.rebuild(snapshot, &self.node.identity.name, &peer_url).await?;
        self.rebuilt.insert(cluster, member);
        Ok(())
    }

    /// Builds the cluster from this host's stopped member, or from the most advanced one if the host has auxiliary
    /// members too. Returns the index of that member's last log entry.
    pub async fn load_local_data(&mut self, cluster: EtcdCluster) -> Result<u64> {
        let survivors = quorum::survivors(&self.node, cluster);
        ensure!(
            !survivors.is_empty(),
            "this node's member of {cluster} is no voter, or its data differs from the others'"
        );
        let mut readable = Vec::new();
        let mut faults = Vec::new();
        for component in survivors {
            let directory = self.layout.etcd_directory(component).join("member");
            match Wal::read(&directory) {
                Ok(wal) => readable.push((Reverse(wal.last_entry()), component, directory)),
                Err(error) => faults.push((component, error)),
            }
        }
        readable.sort();
        for (Reverse((_, last_index)), component, directory) in readable {
            match self.scratch_etcd(cluster)?.salvage(&directory).await {
                Ok(snapshot) => {
                    self.load_snapshot(cluster, &snapshot).await?;
                    return Ok(last_index);
                }
                Err(error) => faults.push((component, error)),
            }
        }
        Err(UnusableData(faults).into())
    }

    /// Leaves a datastore with no data, so that it is bootstrapped again. A backup may be older than the datastore.
    pub fn start_empty(&mut self, cluster: EtcdCluster) {
        self.emptied.insert(cluster);
    }

    /// Plans the new epoch and membership, from the record in the new main etcd. `present` is the running cluster's
    /// membership, if that can be read.
    pub async fn restore_plan(&self, predecessor: Option<&str>, present: Option<&Membership>) -> Result<RestorePlan> {
        let entries = self.main_etcd()?.list(PREFIX).await?;
        let before = self.membership_in(&entries)?;
        let memberships = Vec::from_iter(present.into_iter().chain([&before]));
        let node_epochs = self.ask_epochs(&memberships).await;
        let highest_stored =
            memberships.iter().map(|membership| membership.epoch).fold(epoch::of(&self.node), u32::max);
        let cluster = &self.node.generations.desired.config.cluster;
        let profile = join_state::first_profile(&self.node).context("the stored config cannot be rendered")?;
        let successor = Successor {
            member: join_state::bootstrap_member(&self.node, profile)?,
            predecessor,
            ranges: Ranges::of(&cluster.network).map_err(anyhow::Error::msg)?,
            certificate_lifetime: cluster.certificates.lifetime.0,
        };
        let now = unix_time();
        let new_epoch = epoch::next(highest_stored, node_epochs.iter().map(|(_, epoch)| *epoch), now);
        let mut after = before.clone();
        restore_plan::begin(&mut after, new_epoch, successor, now).map_err(UnfitSuccessor)?;
        self.record_new_members(&mut after);
        Ok(RestorePlan { before, after, node_epochs, entries })
    }

    /// Writes the plan to the new main etcd, which has no other client yet.
    pub async fn begin_epoch(&mut self, plan: &RestorePlan) -> Result<Handover> {
        let etcd = self.main_etcd()?.clone();
        let generation = restore_target::generation_of(&self.node);
        let mut writes = generations::begin_epoch(&plan.entries, plan.after.epoch, generation, &self.secrets)?;
        writes.extend(membership::change(&plan.entries, &plan.before, &plan.after)?);
        // The lease may expire at any moment, so its key is deleted in a transaction of its own, which may fail.
        for (key, entry) in plan.entries.iter().filter(|(key, _)| key.starts_with(LEADER_PREFIX)) {
            etcd.commit(vec![Write { key: key.clone(), seen_revision: entry.revision, value: None }]).await?;
        }
        for batch in writes.chunks(WRITES_AT_ONCE) {
            ensure!(etcd.commit(batch.to_vec()).await?, "the record has changed in a copy that nobody else can reach");
        }
        self.handover(&etcd.list(PREFIX).await?)
    }

    /// For a recovery of datastores alone: records their new members in the running main etcd, whose epoch goes on.
    pub async fn record_datastores(&mut self, main_etcd: &Etcd) -> Result<Handover> {
        loop {
            let entries = main_etcd.list(PREFIX).await?;
            let before = self.membership_in(&entries)?;
            ensure!(before.epoch == epoch::of(&self.node), "the cluster has been restored meanwhile");
            let mut after = before.clone();
            self.record_new_members(&mut after);
            let writes = membership::change(&entries, &before, &after)?;
            if writes.is_empty() {
                return self.handover(&entries);
            }
            main_etcd.commit(writes).await?;
        }
    }

    /// The name and epoch of each node that answers, among these members and the controllers that this node knows.
    async fn ask_epochs(&self, memberships: &[&Membership]) -> Vec<(String, u32)> {
        let mut nodes = Vec::new();
        for member in memberships.iter().flat_map(|membership| membership.members.values()) {
            nodes.push((&member.identity.name, member.key, member.profile.endpoints.node_api));
        }
        for controller in self.node.cluster.membership_view.iter().flat_map(|view| &view.controllers) {
            nodes.push((&controller.name, controller.key, controller.endpoints.node_api));
        }
        let ask = async |(name, key, address): (&String, Sha256, SocketAddr)| {
            let client = Client::to_node(&self.node.key, key, address).ok()?;
            let epoch = timeout(NODE_ANSWERS_WITHIN, client.get::<u32>(EPOCH)).await.ok()?.ok()?;
            Some((name.clone(), epoch))
        };
        let answers: Vec<_> = stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await;
        answers.into_iter().flatten().collect()
    }

    fn record_new_members(&self, membership: &mut Membership) {
        for (cluster, sockets) in &self.sockets {
            if let Some(member) = self.rebuilt.get(cluster) {
                restore_plan::make_sole_member(membership, &self.node.id, *cluster, *sockets, &member.member_id);
            }
        }
        for cluster in &self.emptied {
            restore_plan::forget(membership, *cluster);
        }
    }

    /// Also stops the new members, so that their data can be moved.
    fn handover(&mut self, entries: &Entries) -> Result<Handover> {
        let membership = self.membership_in(entries)?;
        let me = membership.members.get(&self.node.id).context("this node is no member of the cluster any more")?;
        let mut node = self.node.clone();
        let begins_anew = |cluster| self.rebuilt.contains_key(&cluster) || self.emptied.contains(&cluster);
        give_up_members(&mut node.etcd.local_members, begins_anew);
        let mut replaced = Vec::new();
        for (cluster, member) in std::mem::take(&mut self.rebuilt) {
            node.etcd.local_members.insert(cluster.component(), LocalMember::restored(member.member_id.clone()));
            replaced.push(cluster.component());
        }
        restore_target::become_member(&mut node, membership.view_of(me));
        let emptied = self.emptied.iter().map(|cluster| cluster.component()).collect();
        Ok(Handover { node, secrets: self.secrets.clone(), replaced, emptied })
    }

    fn scratch_etcd(&self, cluster: EtcdCluster) -> Result<ScratchEtcd> {
        let (_, assets) = self.node.generations.runnable().context("this node has no binaries")?;
        let find = |wanted: &str| {
            let (name, asset) = assets.files().find(|(name, _)| *name == wanted)?;
            Some(self.layout.asset(asset.sha256, name))
        };
        let etcdctl_restores =
            assets.version_of(Binary::Etcdctl).is_some_and(|etcdctl| etcdctl < Version::new(3, 6, 0));
        let restorer = match find(Binary::Etcdutl.name()) {
            None if etcdctl_restores => find(Binary::Etcdctl.name()),
            etcdutl => etcdutl,
        };
        let restorer = restorer.context("this node has no etcdutl, and from 3.6 on etcdctl cannot restore")?;
        let directory = self.layout.etcd_directory(cluster.component());
        if !directory.is_dir() {
            evenkeel_host::files::ensure_dir(&directory, 0o700)?;
        }
        Ok(ScratchEtcd {
            directory: self.work_directory(cluster),
            etcd: find(Binary::Etcd.name()).context("this node has no etcd")?,
            restorer,
        })
    }

    fn work_directory(&self, cluster: EtcdCluster) -> PathBuf {
        self.layout.etcd_directory(cluster.component()).join(RECOVERY)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.rebuilt.clear();
        if handover::is_unfinished(&self.layout) {
            return;
        }
        for cluster in self.clusters() {
            // The next run clears whatever this leaves.
            let _ = remove_directory(&self.work_directory(cluster));
            if !self.layout.node_file().exists() {
                let _ = fs::remove_dir(self.layout.etcd_directory(cluster.component()));
            }
        }
    }
}
