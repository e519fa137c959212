//! Moves nodes through their phases. Every serving controller runs this, and the one with the lease does the work.

mod chores;
mod lease;
mod lookout;
mod members;
mod shut_out;
mod survey;
mod wishes;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use evenkeel_plan::{
    departure,
    roster::{Member, Phase, Roster},
    status::Progress,
};
use tracing::info;

use self::lease::Lease;
pub use self::wishes::{etcd_members, wish, without_quorum};
use super::Office;
use crate::{
    unix_time,
    worker::{Fault, Report, Task},
};

/// How soon a wait is looked at again, if the roster does not change first.
const RETRY_AFTER: Duration = Duration::from_millis(200);
const IDLE_FOR: Duration = Duration::from_secs(30);

pub struct Steward(pub Office);

impl Task for Steward {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "seeing to the nodes that join or leave";
    /// Each run waits for work by itself.
    const EVERY: Duration = Duration::ZERO;
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, (): &(), report: &Report<'_, ()>) -> Result<(), Fault> {
        let office = &self.0;
        let (roster, me) = (office.roster().await?, office.charter()?.node_id.clone());
        report(Progress::Done(()));
        if !is_called_for(&roster, &me) {
            prune(office, &roster).await?;
            office.newer_than(roster.revision, IDLE_FOR).await;
        } else if let Some(lease) = Lease::take(office, &me).await?.map(Arc::new) {
            tokio::select! {
                () = members::tend(office, &lease) => {}
                () = chores::tend(office) => {}
                () = lease.keep() => {}
                () = until_relieved(office, &me) => {}
            }
        } else {
            office.newer_than(roster.revision, RETRY_AFTER * 2).await;
        }
        Ok(())
    }
}

/// A controller that is leaving would cut the ground from under its own work.
fn is_called_for(roster: &Roster, me: &str) -> bool {
    departure::has_work(roster) && roster.members.get(me).is_some_and(|me| me.phase == Phase::Member)
}

async fn until_relieved(office: &Office, me: &str) {
    loop {
        match office.roster().await {
            Ok(roster) if !is_called_for(&roster, me) => return,
            Ok(roster) => office.newer_than(roster.revision, IDLE_FOR).await,
            // The lease runs out if this lasts.
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
    }
}

async fn prune(office: &Office, roster: &Roster) -> Result<()> {
    let prune = |roster: &mut Roster| departure::prune(roster, unix_time());
    if !prune(&mut roster.clone()).is_empty() {
        for name in change(office, prune).await? {
            info!("forgot the removed node {name}, whose certificates have expired");
        }
    }
    Ok(())
}

async fn change<T>(office: &Office, mut edit: impl FnMut(&mut Roster) -> T) -> Result<T> {
    office.change(|roster| Ok(edit(roster))).await.map_err(|refuse| anyhow::anyhow!(refuse.0.diagnosis.message))
}

/// Records why a node waits, if that is news and the node is still where `member` shows it.
async fn note_wait(office: &Office, member: &Member, waiting: Option<String>) -> Result<()> {
    if member.waiting == waiting {
        return Ok(());
    }
    let is_there = |now: &&mut Member| (now.phase, now.maintenance) == (member.phase, member.maintenance);
    let note = |roster: &mut Roster| {
        roster.members.get_mut(&member.id).filter(is_there).map(|now| now.waiting.clone_from(&waiting))
    };
    if let (Some(()), Some(why)) = (change(office, note).await?, &waiting) {
        info!("{}: {why}", member.identity.name);
    }
    Ok(())
}
