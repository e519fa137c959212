//! Makes a backup from this controller's own etcd members, for the schedule and for the command line. It blocks.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    net::SocketAddr,
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_backup::{Contents, FORMAT, Maker, Manifest, Reserve};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_pki::{Authority, Secrets};
use evenkeel_plan::{
    layout::Layout,
    node_state::{DataVersions, NodeState},
    render::credentials,
    snapshots,
};
use tokio::runtime::Runtime;

use crate::{
    clients::{Asking, EtcdAccess},
    disk,
    etcd::{
        Etcd,
        api::{AlarmType, StatusResponse},
        snapshot::Snapshot,
    },
    stored,
};

/// Members that have just shown that each is a voter in a quorum.
pub struct Source {
    manifest: Manifest,
    secrets: Secrets,
    node: NodeState,
    members: BTreeMap<Component, Etcd>,
    /// The size of all the databases.
    size: u64,
    /// With connections of its own, so that no health check waits behind a snapshot.
    runtime: Runtime,
    layout: Layout,
}

impl Source {
    /// For a command, which has only what the agent has stored.
    pub fn as_stored(layout: &Layout, node: NodeState) -> Result<Self> {
        let secrets = stored::secrets(layout)?.context("this controller does not have the cluster's keys yet")?;
        let login = |cluster| {
            let login = disk::read_leaf(layout, &credentials::agent_leaf(cluster))?;
            anyhow::Ok((secrets.trusted(Authority::of(cluster))?, login))
        };
        let posts = node.share.iter().flat_map(|share| &share.me.posts);
        let addresses: BTreeMap<_, _> = posts.map(|(member, post)| (*member, post.sockets.client)).collect();
        let any_voter = *addresses.get(&Component::Etcd).context("the cluster has not taken note of etcd yet")?;
        let datastores = snapshots::clusters(&node).into_iter().filter_map(|cluster| match cluster {
            EtcdCluster::Main => None,
            EtcdCluster::Datastore(name) => Some(login(cluster).map(|login| (name, login))),
        });
        let (datastores, (trust, login)) = (datastores.collect::<Result<_>>()?, login(EtcdCluster::Main)?);
        Self::new(layout, node, &EtcdAccess { any_voter, trust, login, datastores }, &addresses, crate::unix_time())
    }

    pub(crate) fn new(
        layout: &Layout,
        node: NodeState,
        access: &EtcdAccess,
        addresses: &BTreeMap<Component, SocketAddr>,
        now: i64,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (mut members, mut revisions, mut size) = (BTreeMap::new(), BTreeMap::new(), 0u64);
        for cluster in snapshots::clusters(&node) {
            let member = cluster.component();
            let tenure = node.share.as_ref().and_then(|share| share.me.posts.get(&member)).map(|post| &post.tenure);
            if let Some(doubt) = snapshots::doubt(node.holding(member).right, tenure) {
                bail!("this node's {member} {doubt}");
            }
            let address = *addresses.get(&member).with_context(|| format!("{member} has not been started yet"))?;
            let examined = runtime.block_on(async {
                let etcd = access.connect(cluster, address)?;
                examine(&etcd).await.map(|status| (etcd, status))
            });
            let (etcd, status) = examined.with_context(|| format!("this node's {member} is no healthy voter"))?;
            size = size.saturating_add(status.db_size.try_into().unwrap_or(0));
            revisions.insert(member, status.revision());
            members.insert(member, etcd);
        }
        let secrets = stored::secrets(layout)?.context("the cluster's keys are gone")?;
        let versions = node.runnable().and_then(|(_, assets)| DataVersions::of(assets)).or(node.founded);
        let manifest = Manifest {
            format: FORMAT,
            created_at: now,
            cluster_id: node.cluster_id.clone(),
            epoch: node.desired.epoch,
            node: Maker { id: node.id.clone(), name: node.identity.name.clone() },
            versions: versions.context("the programs' versions are not known yet")?,
            revisions,
        };
        Ok(Self { manifest, secrets, node, members, size, runtime, layout: layout.clone() })
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The room that etcd needs on its disks.
    pub fn reserve(&self) -> Reserve {
        let beside = self.members.keys().map(|&member| self.layout.etcd_folder(member)).collect();
        Reserve { bytes: snapshots::room_for_etcd(self.size), beside }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let contents = Contents { manifest: &self.manifest, secrets: &self.secrets, node: &self.node };
        contents
            .write(out, |member| Snapshot::of(self.members.get(&member).ok_or(io::ErrorKind::NotFound)?, &self.runtime))
    }
}

/// A full quota is no reason to refuse: the data is sound, and about to be worked on.
async fn examine(etcd: &Etcd) -> Result<StatusResponse> {
    etcd.prove_quorum().await?;
    let status = etcd.status().await.asking("ask etcd for its status")?;
    ensure!(!status.is_learner, "it is a learner");
    ensure!(!status.has_alarm(AlarmType::Corrupt), "etcd has raised its alarm for corruption");
    Ok(status)
}
