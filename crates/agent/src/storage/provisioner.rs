//! The reconciler that provisions, expands, deletes and recycles volumes. It runs on every controller.

use std::{
    collections::BTreeSet,
    mem,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use evenkeel_api::{
    diagnosis::printable,
    node_api::{self, Code},
    volumes::{Reply, Request},
};
use evenkeel_plan::{
    kubernetes::json_view::read_all,
    storage::{
        self, HELPER_POD_LABEL, ObservedVolumes, VolumeAction, Work,
        local::{self, DiskOperation},
        objects::{Claim, Pod, StorageClass, Volume},
        warnings::Warned,
    },
};
use futures::{StreamExt, stream};
use kube::{Client, runtime::watcher};
use tokio::time::sleep;
use tracing::debug;

use super::{actions, list, watches::Watches};
use crate::{
    clients::{Clients, RequestContext, cluster_store::ClusterStore, node_api::post_to_node, node_list},
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// The age at which a recycler pod or a released volume counts as left alone by the controller manager.
const A_WHILE: Duration = Duration::from_secs(15);
const RESYNC_WHILE_IDLE: Duration = Duration::from_secs(45);
/// Some steps of recycling are due by the clock, and no watch tells when a node can do what it has refused.
const RESYNC_WHILE_BUSY: Duration = Duration::from_secs(5);
const RECONNECT_AFTER: Duration = Duration::from_secs(1);
/// The node carries on after this timeout, and the next request finds the work done.
const NODE_TIMEOUT: Duration = Duration::from_secs(20);
const OPERATIONS_AT_ONCE: usize = 8;

pub struct VolumeProvisioner {
    cluster_store: ClusterStore,
    /// With the clients that they use. `run` and `nudged` take them out and put them back only on success, so a failure
    /// or a pause closes them, and the next ones start from a new list.
    watches: Option<(Arc<Clients>, Watches)>,
    /// Why the watches have ended since the last run.
    watch_error: Option<watcher::Error>,
    previous_watch_failed: bool,
    has_pending_work: bool,
    warned: Warned,
    /// The volume directories that nodes have been told to mount, each with the node's ID.
    announced: BTreeSet<(String, PathBuf)>,
}

impl VolumeProvisioner {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self {
            cluster_store,
            watches: None,
            watch_error: None,
            previous_watch_failed: false,
            has_pending_work: false,
            warned: Warned::default(),
            announced: BTreeSet::new(),
        }
    }

    async fn reconcile(&mut self, client: &Client) -> Result<()> {
        // The order matters: see `ObservedVolumes::pods`.
        let pods = list::<Pod>(client, "v1", HELPER_POD_LABEL).await?;
        let (claims, volumes) = tokio::try_join!(list::<Claim>(client, "v1", ""), list::<Volume>(client, "v1", ""))?;
        self.has_pending_work = storage::has_pending_work(&claims, &volumes);
        if self.has_pending_work || !pods.is_empty() {
            let (classes, nodes) =
                tokio::try_join!(list::<StorageClass>(client, "storage.k8s.io/v1", ""), node_list::all(client))?;
            let membership = self.cluster_store.membership().await?;
            let mut work = storage::work(&ObservedVolumes {
                claims: &claims,
                volumes: &volumes,
                classes: &classes,
                pods: &pods,
                nodes: &read_all(&nodes),
                recycler: &self.cluster_store.store_context()?.cluster.recycler,
                has_one_host: membership.members.len() == 1 && membership.removed.is_empty(),
                a_while_ago: &humantime::format_rfc3339_seconds(SystemTime::now() - A_WHILE).to_string(),
            });
            let phase = membership.rollout().and_then(|rollout| Some(rollout.present()?.part));
            work.operations.retain(|operation| operation.is_allowed(phase));
            self.execute(client, work).await?;
        } else {
            self.warned = Warned::default();
        }
        self.announce_directories(&volumes).await
    }

    /// Tries all of the work, and returns the first error.
    async fn execute(&mut self, client: &Client, work: Work) -> Result<()> {
        let mut warned = self.warned.next_round();
        let mut outcome = Ok(());
        let cluster_store = &self.cluster_store;
        let requests: Vec<_> = work.operations.iter().map(|operation| run_on_node(cluster_store, operation)).collect();
        let follow_ups = stream::iter(requests).buffer_unordered(OPERATIONS_AT_ONCE);
        let mut batches = stream::iter([work.actions]).chain(follow_ups);
        while let Some(batch) = batches.next().await {
            for action in batch {
                let applied = if warned.is_due(&action) { actions::apply(client, &action).await } else { Ok(()) };
                if applied.is_ok() {
                    warned.record(&action);
                }
                outcome = outcome.and(applied);
            }
        }
        self.warned = warned;
        outcome
    }

    /// A node that does not answer is told in a later run.
    async fn announce_directories(&mut self, volumes: &[Volume]) -> Result<()> {
        for (node, directory) in local::other_directories(volumes) {
            let membership = self.cluster_store.membership().await?;
            let Some(member) = membership.members.values().find(|member| member.identity.name == node) else {
                continue;
            };
            let entry = (member.id.clone(), directory.clone());
            if !self.announced.contains(&entry)
                && send(&self.cluster_store, node, &Request::Mount { directory }).await.is_ok()
            {
                self.announced.insert(entry);
            }
        }
        Ok(())
    }
}

impl Reconciler for VolumeProvisioner {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "reconciling volumes";
    /// Longer than [`RESYNC_WHILE_IDLE`], so that `nudged` ends by itself and keeps its watches.
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(5);

    async fn run(&mut self, (): &(), _: &Report<'_, ()>) -> Result<(), Fault> {
        let earlier_watches = self.watches.take();
        let watch_error = self.watch_error.take();
        let has_failed_before = mem::replace(&mut self.previous_watch_failed, watch_error.is_some());
        let clients = self.cluster_store.clients().get()?;
        self.reconcile(&clients.kube).await?;

        let watches = match earlier_watches {
            // The clients are replaced when their credentials are.
            Some((used, watches)) if Arc::ptr_eq(&used, &clients) => watches,
            _ => Watches::new(&clients.kube),
        };
        self.watches = Some((clients, watches));
        match watch_error {
            // One broken watch is routine, as when an API server restarts.
            Some(error) if has_failed_before => Ok(Err(error).failed_to("watch claims and volumes")?),
            _ => Ok(()),
        }
    }

    async fn nudged(&mut self) {
        let Some((clients, mut watches)) = self.watches.take() else { return std::future::pending().await };
        let resync = if self.has_pending_work { RESYNC_WHILE_BUSY } else { RESYNC_WHILE_IDLE };
        match watches.changed(resync).await {
            Ok(()) => self.watches = Some((clients, watches)),
            Err(error) => {
                debug!(%error, "a watch of claims or volumes has failed");
                self.watch_error = Some(error);
                sleep(RECONNECT_AFTER).await;
            }
        }
    }
}

/// Has the node do its part, and returns what is left to do in the API.
async fn run_on_node(cluster_store: &ClusterStore, operation: &DiskOperation) -> Vec<VolumeAction> {
    let reply = send(cluster_store, &operation.node, &operation.request).await;
    operation.follow_up(reply.map_err(|error| printable(&format!("{error:#}"))), &actions::now())
}

async fn send(cluster_store: &ClusterStore, node: &str, request: &Request) -> Result<Reply> {
    let membership = cluster_store.membership().await?;
    let member = membership.members.values().find(|member| member.identity.name == node);
    let member = member.context("it is no member of the cluster")?;
    let key = &cluster_store.store_context()?.key;
    match post_to_node(key, member, node_api::VOLUME, request, NODE_TIMEOUT).await {
        Err(error) if error.downcast_ref().and_then(evenkeel_transport::Error::code) == Some(Code::NotFound) => {
            bail!("its evenkeel is too old for this; finish or run `evenkeel upgrade --evenkeel FILE`")
        }
        reply => reply,
    }
}
