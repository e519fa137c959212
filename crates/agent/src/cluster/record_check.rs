//! Reads from the cluster record what a controller must know before its API server may run.

use std::time::Duration;

use anyhow::Result;
use evenkeel_plan::{record, recovery::outdated::Settled, safeguards::Recorded};

use super::Office;
use crate::worker::{Fault, Report, Task};

pub struct RecordCheck {
    office: Office,
    /// A generation can be large, so it is read again only when another has settled.
    settled: Option<Settled>,
    revision: Option<i64>,
}

impl RecordCheck {
    pub fn new(office: Office) -> Self {
        Self { office, settled: None, revision: None }
    }

    async fn read_settled(&self) -> Result<Option<Settled>> {
        match self.office.published().await {
            Ok((head, spec)) => Ok(Some(Settled::of(&head, spec))),
            Err(error) if error.is::<record::Error>() => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Task for RecordCheck {
    /// The node's epoch.
    type Input = u32;
    type Output = Recorded;
    const DOING: &'static str = "reading the cluster record";
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_millis(250);

    async fn run(&mut self, _: &u32, _: &Report<'_, Recorded>) -> Result<Recorded, Fault> {
        self.revision = None;
        let roster = match self.office.roster().await {
            Ok(roster) => Some(roster),
            // One damaged entry makes the members unreadable, and the keys can be checked all the same.
            Err(_) if self.office.is_roster_damaged().await? => None,
            Err(error) => return Err(error.into()),
        };
        let present = roster.as_ref().map(|roster| (roster.epoch, roster.generation));
        let known = self.settled.as_ref().map(|settled| (settled.epoch, settled.generation));
        if known.is_none() || known != present {
            self.settled = self.read_settled().await?;
        }
        self.revision = roster.as_ref().map(|roster| roster.revision);
        let regression = roster.and_then(|roster| Some(roster.changes.regression.as_ref()?.reason(&roster)));
        Ok(Recorded { settled: self.settled.clone(), regression })
    }

    async fn nudged(&mut self) {
        match self.revision {
            Some(revision) => self.office.newer_than(revision, Self::EVERY).await,
            None => tokio::time::sleep(Duration::from_secs(2)).await,
        }
    }
}
