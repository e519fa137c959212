//! Runs the cluster's duties on one controller at a time: the leader. This is not etcd's Raft leader.
//!
//! Every serving controller runs this loop. It takes the lease only while a duty has work.

mod cluster;
mod duties;
pub mod faults;
pub mod lease;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use evenkeel_api::{
    membership::{Member, Membership},
    status::Progress,
};
use futures::future::select_all;
use tokio::time::sleep;
use tracing::{debug, info};

pub use self::lease::Lease;
use self::{
    cluster::{Cluster, own_auxiliaries},
    duties::{Duty, Term},
};
use super::reconciler::{Fault, Reconciler, Report};
use crate::clients::cluster_store::ClusterStore;

/// How soon a step that waits is tried again, if the membership does not change first.
pub const RETRY_AFTER: Duration = Duration::from_millis(200);
pub const IDLE_FOR: Duration = Duration::from_secs(30);
/// How often the node with the auxiliary members asks whether one of them is etcd's leader.
const ASK_AUXILIARIES_EVERY: Duration = Duration::from_secs(2);

pub struct Leader<C: Cluster = ClusterStore> {
    cluster: C,
    duties: Vec<Duty<C>>,
}

impl Leader {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster: cluster_store, duties: duties::all() }
    }
}

impl<C: Cluster> Reconciler for Leader<C> {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "managing the cluster's members";
    /// Each run waits for work by itself.
    const EVERY: Duration = Duration::ZERO;
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, (): &(), report: &Report<'_, ()>) -> Result<(), Fault> {
        let cluster = &self.cluster;
        let membership = cluster.membership().await?;
        let node_id = cluster.node_id()?;
        report(Progress::Done(()));
        if !self.has_work(&membership).await? {
            cluster.faults().forget_all();
            cluster.prune(&membership).await?;
            cluster.newer_than(membership.revision, recheck_after(&membership, &node_id)).await;
        } else if let Some(lease) = self.take_lease(&node_id).await? {
            self.lead(Term { cluster, node_id: &node_id, lease: Arc::new(lease) }).await;
        } else {
            cluster.newer_than(membership.revision, RETRY_AFTER * 2).await;
        }
        Ok(())
    }
}

impl<C: Cluster> Leader<C> {
    async fn has_work(&self, membership: &Membership) -> Result<bool> {
        if !self.cluster.may_lead(membership)? {
            return Ok(false);
        }
        for duty in &self.duties {
            if (duty.has_work)(&self.cluster, membership).await? {
                debug!(duty = duty.name, "the leader has work");
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn take_lease(&self, node_id: &str) -> Result<Option<C::Lease>> {
        let taken = self.cluster.take_lease(node_id).await;
        match &taken {
            // What is left is from an earlier term.
            Ok(_) => self.cluster.faults().forget_all(),
            Err(error) => self.cluster.faults().set("take the leader's lease", error),
        }
        taken
    }

    /// The duties are dropped before the lease is given up.
    async fn lead(&self, term: Term<'_, C>) {
        let duties: Vec<_> = self.duties.iter().map(|duty| (duty.run)(&term)).collect();
        tokio::select! {
            _ = select_all(duties) => {}
            () = self.cluster.keep_lease(&term.lease) => debug!("the leader's lease is lost"),
            () = self.until_idle(term.node_id) => debug!("the leader has no more work"),
        }
    }

    async fn until_idle(&self, node_id: &str) {
        loop {
            let Ok(membership) = self.cluster.membership().await else {
                // The lease runs out if this lasts.
                sleep(RETRY_AFTER).await;
                continue;
            };
            if !self.has_work(&membership).await.unwrap_or(false) {
                return;
            }
            self.cluster.newer_than(membership.revision, recheck_after(&membership, node_id)).await;
        }
    }
}

/// An election in etcd leaves no trace in the membership, so it must be polled for.
fn recheck_after(membership: &Membership, node_id: &str) -> Duration {
    if own_auxiliaries(membership, node_id).is_empty() { IDLE_FOR } else { ASK_AUXILIARIES_EVERY }
}

/// Records why a node waits, if that has changed and the node is still in the phase in which `member` shows it.
pub async fn note_wait(cluster_store: &ClusterStore, member: &Member, waiting: Option<String>) -> Result<()> {
    if member.waiting == waiting {
        return Ok(());
    }
    let note = |membership: &mut Membership| match membership.members.get_mut(&member.id) {
        Some(now) if now.phase == member.phase && now.maintenance == member.maintenance => {
            now.waiting.clone_from(&waiting);
            true
        }
        _ => false,
    };
    if cluster_store.update(note).await?
        && let Some(reason) = &waiting
    {
        info!("{}: {reason}", member.identity.name);
    }
    Ok(())
}

#[cfg(test)]
mod tests;
