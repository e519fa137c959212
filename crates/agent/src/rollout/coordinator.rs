//! Looks at the nodes, takes the rollout's next steps, and does its duties.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_api::{
    membership::{Member, Membership},
    node_api::STATUS,
};
use evenkeel_plan::rollout::{
    advance::{self, Duty, ObservedNode, ObservedNodes},
    phases, view,
};
use futures::future::join_all;
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::sleep,
};
use tracing::info;

use super::secrets_rewrite;
use crate::{
    clients::{cluster_store::ClusterStore, node_api::ask_node},
    recovery::scheduled_backups,
    runtime::leader::{IDLE_FOR, RETRY_AFTER, change},
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const DUTY_AGAIN_AFTER: Duration = Duration::from_secs(2);
const RECORD_DUTY: &str = "record the rollout's progress";

#[derive(Default)]
struct Coordinator {
    silent_since: BTreeMap<String, Instant>,
    /// A duty goes on beside the rounds, so that an abort need not wait for it.
    duty: Option<((String, Duty), JoinSet<()>)>,
}

/// Runs until it is dropped.
pub async fn tend(cluster_store: &ClusterStore, me: &str) {
    let mut coordinator = Coordinator::default();
    loop {
        match cluster_store.faults().note("take the rollout's next step", coordinator.round(cluster_store, me).await) {
            Some((revision, timeout)) => cluster_store.newer_than(revision, timeout).await,
            None => sleep(RETRY_AFTER).await,
        }
    }
}

impl Coordinator {
    /// Gives the revision that it has gone by, and how long that may stand without another look.
    async fn round(&mut self, cluster_store: &ClusterStore, me: &str) -> Result<(i64, Duration)> {
        let before = cluster_store.snapshot().await?;
        if !advance::has_work(&before.membership) {
            *self = Self::default();
            cluster_store.faults().forget(RECORD_DUTY);
            return Ok((before.membership.revision, IDLE_FOR));
        }
        let seen = self.look(cluster_store, &before.membership).await?;
        let mut after = Membership::clone(&before.membership);
        let due = advance::advance(&mut after, &seen, me);
        if cluster_store.commit(&before, &after).await? {
            view::news(&before.membership, &after).iter().for_each(|news| info!("{news}"));
            // A node that has spoken up since it was passed over gets its whole time again.
            let watched = advance::to_look_at(&after);
            self.silent_since.retain(|id, _| watched.iter().any(|member| member.id == *id));
            self.keep_at(cluster_store, after.rollout().map(|rollout| rollout.id.clone()).zip(due));
        }
        Ok((before.membership.revision, LOOK_EVERY))
    }

    async fn look(&mut self, cluster_store: &ClusterStore, membership: &Membership) -> Result<ObservedNodes> {
        let store_context = cluster_store.store_context()?;
        let asked = Instant::now();
        let ask = async |member: &Member| (member.id.clone(), ask_node(&store_context.key, member, STATUS).await);
        let answers = join_all(advance::to_look_at(membership).into_iter().map(ask).collect::<Vec<_>>()).await;
        let mut seen = ObservedNodes::new();
        for (id, status) in answers {
            let sighting = match status {
                Ok(status) => {
                    self.silent_since.remove(&id);
                    ObservedNode::of(&status)
                }
                Err(_) => {
                    let since = self.silent_since.entry(id.clone()).or_insert(asked);
                    ObservedNode { silence: Some(since.elapsed()), ..ObservedNode::default() }
                }
            };
            seen.insert(id, sighting);
        }
        Ok(seen)
    }

    /// Has a task at work on the duty that is due, and on no other.
    fn keep_at(&mut self, cluster_store: &ClusterStore, due: Option<(String, Duty)>) {
        if due.is_none() {
            cluster_store.faults().forget(RECORD_DUTY);
        }
        self.duty.take_if(|(doing, task)| Some(&*doing) != due.as_ref() || task.try_join_next().is_some());
        if let Some((id, duty)) = due.filter(|_| self.duty.is_none()) {
            self.duty = Some(((id.clone(), duty), JoinSet::from_iter([attend(cluster_store.clone(), id, duty)])));
        }
    }
}

async fn attend(cluster_store: ClusterStore, id: String, duty: Duty) {
    let outcome = perform(&cluster_store, duty).await.map_err(|error| format!("{error:#}"));
    // Should the write fail, the duty is done again.
    let written =
        change(&cluster_store, |membership| advance::report_duty(membership, &id, duty, outcome.clone())).await;
    cluster_store.faults().note(RECORD_DUTY, written);
    // A round that began before that write must find this task, and start no second one.
    sleep(DUTY_AGAIN_AFTER).await;
}

async fn perform(cluster_store: &ClusterStore, duty: Duty) -> Result<String> {
    let membership = cluster_store.membership().await?;
    let rollout = membership.rollout().context("the rollout has ended")?;
    let target = cluster_store.spec(&membership, rollout.target()).await?;
    match duty {
        Duty::LayOut => {
            let mut base = cluster_store.spec(&membership, rollout.from).await?;
            let store_context = cluster_store.store_context()?;
            base.keys = base.keys.or(target.keys.as_ref().map(|_| store_context.secrets.at_rest.clone()));
            for phase in rollout.phases.iter().filter(|phase| phase.generation != rollout.target()) {
                cluster_store
                    .store_spec(
                        &membership,
                        phase.generation,
                        &phases::mix(&base, &target, phase.part, phase.generation),
                    )
                    .await?;
            }
            Ok(String::new())
        }
        Duty::BackUp => {
            let layout = cluster_store.layout().clone();
            spawn_blocking(move || scheduled_backups::make_now(&layout)).await?
        }
        Duty::Rewrite => {
            let key = target.keys.context("the generation has no keys")?.active.name;
            secrets_rewrite::rewrite_secrets(&*cluster_store.clients().get()?, &key).await.map(|()| String::new())
        }
    }
}
