//! Reads from the cluster record what a controller must know before its API server may run.

use std::time::Duration;

use anyhow::Result;
use evenkeel_api::record;
use evenkeel_plan::recovery::{outdated::Settled, safeguards::Recorded};

use crate::{
    clients::cluster_store::ClusterStore,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct RecordCheck {
    cluster_store: ClusterStore,
    /// A generation can be large, so it is read again only when another has settled.
    settled: Option<Settled>,
    revision: Option<i64>,
}

impl RecordCheck {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster_store, settled: None, revision: None }
    }

    async fn read_settled(&self) -> Result<Option<Settled>> {
        match self.cluster_store.published().await {
            Ok((head, spec)) => Ok(Some(Settled::of(&head, spec))),
            Err(error) if error.is::<record::Error>() => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Reconciler for RecordCheck {
    /// The node's epoch.
    type Input = u32;
    type Output = Recorded;
    const DOING: &'static str = "reading the cluster record";
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_millis(250);

    async fn run(&mut self, _: &u32, _: &Report<'_, Recorded>) -> Result<Recorded, Fault> {
        self.revision = None;
        let membership = match self.cluster_store.membership().await {
            Ok(membership) => Some(membership),
            // One damaged entry makes the members unreadable, and the keys can be checked all the same.
            Err(_) if self.cluster_store.is_membership_damaged().await? => None,
            Err(error) => return Err(error.into()),
        };
        let present = membership.as_ref().map(|membership| (membership.epoch, membership.generation));
        let known = self.settled.as_ref().map(|settled| (settled.epoch, settled.generation));
        if known.is_none() || known != present {
            self.settled = self.read_settled().await?;
        }
        self.revision = membership.as_ref().map(|membership| membership.revision);
        let regression =
            membership.and_then(|membership| Some(membership.changes.regression.as_ref()?.reason(&membership)));
        Ok(Recorded { settled: self.settled.clone(), regression })
    }

    async fn nudged(&mut self) {
        match self.revision {
            Some(revision) => self.cluster_store.newer_than(revision, Self::EVERY).await,
            None => tokio::time::sleep(Duration::from_secs(2)).await,
        }
    }
}
