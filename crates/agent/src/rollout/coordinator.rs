//! The leader's rollout loop: it reads the nodes' status, stores the next step, and runs the duty that is due.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_api::{assets::Binary, membership::Membership, node_api::STATUS, rollout::Rollout};
use evenkeel_plan::rollout::{
    advance::{self, Duty, ObservedNode, ObservedNodes},
    phases, view,
};
use futures::future::join_all;
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::sleep,
};
use tracing::{debug, info};

use super::{etcd_version, secrets_rewrite};
use crate::{
    clients::{cluster_store::ClusterStore, node_api::ask_node},
    recovery::scheduled_backups,
    runtime::leader::{IDLE_FOR, RETRY_AFTER},
};

const OBSERVE_EVERY: Duration = Duration::from_secs(1);
const DUTY_AGAIN_AFTER: Duration = Duration::from_secs(2);
const RECORD_DUTY: &str = "record the rollout's progress";

#[derive(Default)]
struct Coordinator {
    /// By node ID.
    silent_since: BTreeMap<String, Instant>,
    running: Option<RunningDuty>,
}

/// A duty runs in a task of its own, so that an abort need not wait for it. Dropping this cancels the task.
struct RunningDuty {
    rollout_id: String,
    duty: Duty,
    task: JoinSet<()>,
}

/// Runs until it is dropped.
pub async fn run(cluster_store: &ClusterStore, me: &str) {
    let mut coordinator = Coordinator::default();
    loop {
        match cluster_store.faults().note("take the rollout's next step", coordinator.round(cluster_store, me).await) {
            Some((revision, timeout)) => cluster_store.newer_than(revision, timeout).await,
            None => sleep(RETRY_AFTER).await,
        }
    }
}

impl Coordinator {
    /// Returns the revision that it has acted on, and how long to wait for a newer one before the next round.
    async fn round(&mut self, cluster_store: &ClusterStore, me: &str) -> Result<(i64, Duration)> {
        let before = cluster_store.snapshot().await?;
        if !advance::has_work(&before.membership) {
            *self = Self::default();
            cluster_store.faults().forget(RECORD_DUTY);
            return Ok((before.membership.revision, IDLE_FOR));
        }
        let nodes = self.observe(cluster_store, &before.membership).await?;
        let mut after = Membership::clone(&before.membership);
        let due = advance::advance(&mut after, &nodes, me, self.running.as_ref().map(|running| running.duty));
        if cluster_store.commit(&before, &after).await? {
            for line in view::news(&before.membership, &after) {
                info!("{line}");
            }
            // A node that returns after it was skipped gets its full timeout again.
            let observed = advance::nodes_to_observe(&after);
            self.silent_since.retain(|id, _| observed.iter().any(|member| member.id == *id));
            self.run_only(cluster_store, after.rollout(), due);
        }
        Ok((before.membership.revision, OBSERVE_EVERY))
    }

    async fn observe(&mut self, cluster_store: &ClusterStore, membership: &Membership) -> Result<ObservedNodes> {
        let context = cluster_store.store_context()?;
        let asked_at = Instant::now();
        let members = advance::nodes_to_observe(membership);
        let requests: Vec<_> = members.iter().map(|member| ask_node(&context.key, member, STATUS)).collect();
        let answers = join_all(requests).await;
        let mut nodes = ObservedNodes::new();
        for (member, answer) in members.into_iter().zip(answers) {
            let observed = match answer {
                Ok(status) => {
                    self.silent_since.remove(&member.id);
                    ObservedNode::of(&status)
                }
                Err(error) => {
                    debug!(node = %member.identity.name, "the rollout cannot read the node's status: {error:#}");
                    let since = self.silent_since.entry(member.id.clone()).or_insert(asked_at);
                    ObservedNode { silence: Some(since.elapsed()), ..ObservedNode::default() }
                }
            };
            nodes.insert(member.id.clone(), observed);
        }
        Ok(nodes)
    }

    /// Keeps a task running for the duty that is due, and cancels any other.
    fn run_only(&mut self, cluster_store: &ClusterStore, rollout: Option<&Rollout>, due: Option<Duty>) {
        let (Some(rollout), Some(duty)) = (rollout, due) else {
            self.running = None;
            cluster_store.faults().forget(RECORD_DUTY);
            return;
        };
        let is_running = self.running.as_mut().is_some_and(|running| {
            running.rollout_id == rollout.id && running.duty == duty && running.task.try_join_next().is_none()
        });
        if !is_running {
            let task = JoinSet::from_iter([perform_and_record(cluster_store.clone(), rollout.id.clone(), duty)]);
            self.running = Some(RunningDuty { rollout_id: rollout.id.clone(), duty, task });
        }
    }
}

async fn perform_and_record(cluster_store: ClusterStore, rollout_id: String, duty: Duty) {
    let outcome = perform(&cluster_store, duty).await.map_err(|error| format!("{error:#}"));
    // Should the write fail, the duty is done again.
    let written =
        cluster_store.update(|membership| advance::report_duty(membership, &rollout_id, duty, outcome.clone())).await;
    cluster_store.faults().note(RECORD_DUTY, written);
    // A round that began before that write must find this task, and start no second one.
    sleep(DUTY_AGAIN_AFTER).await;
}

/// Returns the location of a backup, and an empty text for any other duty.
async fn perform(cluster_store: &ClusterStore, duty: Duty) -> Result<String> {
    let membership = cluster_store.membership().await?;
    let rollout = membership.rollout().context("the rollout has ended")?;
    let target = cluster_store.spec(&membership, rollout.target()).await?;
    match duty {
        Duty::LayOut => {
            let mut base = cluster_store.spec(&membership, rollout.from).await?;
            if base.keys.is_none() && target.keys.is_some() {
                base.keys = Some(cluster_store.store_context()?.secrets.at_rest.clone());
            }
            for (number, spec) in phases::lay_out(&base, &target, &rollout.phases) {
                cluster_store.store_spec(&membership, number, &spec).await?;
            }
            Ok(String::new())
        }
        Duty::BackUp => {
            if rollout.phases.iter().take(rollout.phase).any(|past| past.one_way == Some(Binary::Etcd)) {
                etcd_version::require_raised_cluster_version(&*cluster_store.clients().get()?).await?;
            }
            let layout = cluster_store.layout().clone();
            spawn_blocking(move || scheduled_backups::make_now(&layout)).await?
        }
        Duty::Rewrite => {
            let key = target.keys.context("the generation has no keys")?.active.name;
            secrets_rewrite::rewrite_secrets(&*cluster_store.clients().get()?, &key).await.map(|()| String::new())
        }
    }
}
