//! Makes a backup from this controller's own etcd members, for the schedule and for the command line. It blocks.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    net::SocketAddr,
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_api::{
    layout::Layout,
    node_state::{NodeState, local_etcd::DataVersions},
};
use evenkeel_assets::Store;
use evenkeel_backup::{Contents, FORMAT, Maker, Manifest, Reserve};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_pki::{CertificateAuthority, Secrets};
use evenkeel_plan::{components::render::credentials, etcd::disk_reserve, recovery::backups};
use tokio::runtime::Runtime;

use crate::{
    addons::content,
    clients::{
        EtcdAccess, RequestContext,
        etcd::{
            Etcd,
            api::{AlarmType, StatusResponse},
            snapshot::Snapshot,
        },
    },
    node::{files, stored},
};

/// This node's etcd members, each of which has just shown that it is a voter in a quorum.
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
            let login = files::read_certificate(layout, &credentials::agent_certificate(cluster))?;
            anyhow::Ok((secrets.trusted(CertificateAuthority::of(cluster))?, login))
        };
        let members = node.cluster.membership_view.iter().flat_map(|view| &view.me.etcd_members);
        let addresses: BTreeMap<_, _> =
            members.map(|(component, member)| (*component, member.sockets.client)).collect();
        let any_voter = *addresses.get(&Component::Etcd).context("the cluster has not taken note of etcd yet")?;
        let datastores = backups::clusters(&node).into_iter().filter_map(|cluster| match cluster {
            EtcdCluster::Main => None,
            EtcdCluster::Datastore(name) => Some(login(cluster).map(|login| (name, login))),
        });
        let datastores = datastores.collect::<Result<_>>()?;
        let (trust, login) = login(EtcdCluster::Main)?;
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
        let mut members = BTreeMap::new();
        let mut revisions = BTreeMap::new();
        let mut size = 0u64;
        for cluster in backups::clusters(&node) {
            let member = cluster.component();
            let recorded = node.cluster.membership_view.as_ref().and_then(|view| view.me.etcd_members.get(&member));
            let member_state = recorded.map(|recorded| &recorded.member_state);
            if let Some(unfit_reason) = backups::unfit_reason(node.etcd.local_member(member).permission, member_state) {
                bail!("this node's {member} {unfit_reason}");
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
        let versions =
            node.generations.runnable().and_then(|(_, assets)| DataVersions::of(assets)).or(node.etcd.bootstrapped);
        let etcd = members.get(&Component::Etcd).context("this node has no member of the main etcd")?;
        let mut content = runtime.block_on(content::of_good_releases(etcd, &secrets))?;
        content.extend(evenkeel_plan::addons::content::of_node(&node));
        // A lost file must not cost the backups of etcd. `status` reports it, and so does a restore.
        content.retain(|digest| Store::new(layout.store()).has_content(*digest));
        let manifest = Manifest {
            format: FORMAT,
            created_at: now,
            cluster_id: node.cluster_id.clone(),
            epoch: node.generations.desired.epoch,
            node: Maker { id: node.id.clone(), name: node.identity.name.clone() },
            versions: versions.context("the binaries' versions are not known yet")?,
            revisions,
            content,
        };
        Ok(Self { manifest, secrets, node, members, size, runtime, layout: layout.clone() })
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The free space that etcd needs on its disks.
    pub fn reserve(&self) -> Reserve {
        let beside = self.members.keys().map(|&member| self.layout.etcd_directory(member)).collect();
        Reserve { bytes: disk_reserve::room_for_etcd(self.size), beside }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let content_directory = &Store::new(self.layout.store()).content_directory();
        let contents =
            Contents { manifest: &self.manifest, secrets: &self.secrets, node: &self.node, content_directory };
        contents
            .write(out, |member| Snapshot::of(self.members.get(&member).ok_or(io::ErrorKind::NotFound)?, &self.runtime))
    }
}

/// A full quota is no reason to refuse: the data is sound, and is about to be compacted or repaired.
async fn examine(etcd: &Etcd) -> Result<StatusResponse> {
    etcd.prove_quorum().await?;
    let status = etcd.status().await.failed_to("ask etcd for its status")?;
    ensure!(!status.is_learner, "it is a learner");
    ensure!(!status.has_alarm(AlarmType::Corrupt), "etcd has raised its alarm for corruption");
    Ok(status)
}
