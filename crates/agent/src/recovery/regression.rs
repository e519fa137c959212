//! Begins a new epoch when etcd's revision has gone back, as `etcd recover` does for a lost quorum.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_api::{layout::Layout, membership::Member, node_api, status::Status};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_host::state;
use evenkeel_plan::recovery::{
    epoch,
    regression::{self, Candidate},
};
use tokio::{runtime::Handle, task::spawn_blocking};
use tracing::{debug, info};

use super::{draft::Draft, handover};
use crate::{
    clients::{cluster_store::ClusterStore, node_api::ask_node},
    node::stored,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// Agrees with the other controllers on which of them recovers.
pub struct Election {
    cluster_store: ClusterStore,
    /// When the controller that has claimed the recovery stopped answering.
    silent_since: Option<Instant>,
}

/// Replaces etcd's data. All that uses it must be stopped.
pub struct NewEpoch(pub Layout);

impl Reconciler for Election {
    /// The node's epoch.
    type Input = u32;
    /// Whether this controller is to recover now.
    type Output = bool;
    const DOING: &'static str = "choosing the controller that begins a new epoch";
    const EVERY: Duration = Duration::from_secs(1);
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, _: &u32, _: &Report<'_, bool>) -> Result<bool, Fault> {
        let store_context = self.cluster_store.store_context()?;
        let membership = self.cluster_store.membership().await?;
        let own = &store_context.node_id;
        let mut statuses = BTreeMap::new();
        for controller in membership.controllers() {
            let status = ask_node::<Status>(&store_context.key, controller, node_api::STATUS).await;
            statuses.extend(status.map(|status| (&controller.id, status)));
        }
        // An API server that has stopped accepts no more writes, so the member has them all once it has caught up.
        self.catch_up(membership.members.get(own).context("this node is no member")?).await?;

        let claimant = membership.changes.regression.as_ref().and_then(|regression| regression.recovered_by.as_ref());
        let is_silent = claimant.is_some_and(|id| !statuses.contains_key(id));
        if is_silent {
            self.silent_since.get_or_insert_with(Instant::now);
        } else {
            self.silent_since = None;
        }
        let silence = self.silent_since.map_or(Duration::ZERO, |since| since.elapsed());
        let candidate = Candidate { id: own, generation: store_context.generation, silence };
        let claim = self.cluster_store.update(|now| {
            let may_claim =
                now.changes.regression == membership.changes.regression && regression::may_claim(now, candidate);
            let Some(regression) = now.changes.regression.as_mut() else { return false };
            if may_claim {
                regression.recovered_by = Some(own.clone());
            }
            regression.recovered_by.as_ref() == Some(own)
        });
        let is_own = claim.await?;
        let api_server_runs = statuses.values().any(runs_api_server);
        debug!(claimed = is_own, api_server_runs, "a new epoch begins once it is claimed and no API server runs");
        Ok(is_own && !api_server_runs)
    }
}

impl Election {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster_store, silent_since: None }
    }

    async fn catch_up(&self, me: &Member) -> Result<()> {
        let member = me.etcd_members.get(&Component::Etcd).context("this node has no etcd member")?;
        self.cluster_store.clients().get()?.etcd_at(member.sockets.client)?.prove_quorum().await
    }
}

fn runs_api_server(status: &Status) -> bool {
    status.components.iter().any(|component| component.name == Component::KubeApiserver && component.pid.is_some())
}

impl Reconciler for NewEpoch {
    /// The epoch that ends.
    type Input = u32;
    type Output = ();
    const DOING: &'static str = "beginning a new epoch, because etcd's revision has gone back";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, &ending: &u32, _: &Report<'_, ()>) -> Result<(), Fault> {
        let layout = self.0.clone();
        let runtime = Handle::current();
        // It copies the database, and its scratch etcd ends with the thread that started it.
        Ok(spawn_blocking(move || runtime.block_on(begin(&layout, ending))).await??)
    }
}

async fn begin(layout: &Layout, ending: u32) -> Result<()> {
    let _lock = state::lock_commands()?;
    // An earlier try may have failed after its point of no return.
    handover::finish(layout)?;
    let node = stored::existing_node(layout)?;
    if epoch::of(&node) == ending {
        let secrets = stored::secrets(layout)?.context("this controller lacks the cluster's keys")?;
        let mut draft = Draft::new(layout.clone(), node.clone(), secrets)?;
        draft.load_local_data(EtcdCluster::Main).await?;
        let restore_plan = draft.restore_plan(None, None).await?;
        ensure!(restore_plan.before.changes.regression.is_some(), "this node's etcd member is not up to date");
        if let Some(name) = regression::controller_ahead_of(&node, &restore_plan.before, &restore_plan.node_epochs) {
            bail!("{name} has followed a restore or recovery that is newer than this node's data");
        }
        draft.begin_epoch(&restore_plan).await?.carry_out(layout)?;
        handover::finish(layout)?;
        info!("began epoch {}, so that every client of the API lists afresh", restore_plan.after.epoch);
    }
    handover::mark_verified(layout)
}
