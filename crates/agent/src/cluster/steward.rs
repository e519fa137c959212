//! Moves nodes through their phases and through rollouts, and keeps their posts filled.
//!
//! Every serving controller runs this, and the one with the lease does the work.

mod chores;
pub(super) mod faults;
mod lease;
mod lookout;
mod members;
mod rewriting;
mod rollouts;
mod shut_out;
mod survey;
mod vouching;
mod wishes;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use evenkeel_plan::{
    departure,
    rollout::advance,
    roster::{Member, Phase, Roster},
    seating::{self, Policy},
    status::Progress,
};
use tracing::info;

pub(super) use self::lease::Lease;
use self::survey::in_time;
pub use self::wishes::{etcd_members, wish, without_quorum};
use super::Office;
use crate::{
    unix_time,
    worker::{Fault, Report, Task},
};

/// How soon a wait is looked at again, if the roster does not change first.
const RETRY_AFTER: Duration = Duration::from_millis(200);
const IDLE_FOR: Duration = Duration::from_secs(30);
/// How often the host of the auxiliary members asks whether one of them leads.
const ASK_AUXILIARIES_EVERY: Duration = Duration::from_secs(2);

pub struct Steward(pub Office);

impl Task for Steward {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "seeing to the cluster's members";
    /// Each run waits for work by itself.
    const EVERY: Duration = Duration::ZERO;
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, (): &(), report: &Report<'_, ()>) -> Result<(), Fault> {
        let office = &self.0;
        let (roster, me) = (office.roster().await?, office.charter()?.node_id.clone());
        report(Progress::Done(()));
        if !is_called_for(office, &roster).await? {
            office.faults().forget_all();
            prune(office, &roster).await?;
            office.newer_than(roster.revision, rest_for(&roster, &me)).await;
        } else if let Some(lease) = take_lease(office, &me).await?.map(Arc::new) {
            tokio::select! {
                () = members::tend(office, &lease) => {}
                () = chores::tend(office) => {}
                () = rollouts::tend(office, &me) => {}
                () = lease.keep() => {}
                () = until_relieved(office, &me) => {}
            }
        } else {
            office.newer_than(roster.revision, RETRY_AFTER * 2).await;
        }
        Ok(())
    }
}

async fn take_lease(office: &Office, me: &str) -> Result<Option<Lease>> {
    let taken = Lease::take(office, me).await;
    match &taken {
        // What is left is from an earlier time as the leader.
        Ok(_) => office.faults().forget_all(),
        Err(error) => office.faults().set("take the leader's lease", error),
    }
    taken
}

async fn is_called_for(office: &Office, roster: &Roster) -> Result<bool> {
    let charter = office.charter()?;
    // A controller that is leaving would cut the ground from under its own work. One that has yet to follow a
    // recovery can read the new roster, and still has the old etcd.
    if roster.epoch != charter.epoch || roster.members.get(&charter.node_id).is_none_or(|me| me.phase != Phase::Member)
    {
        return Ok(false);
    }
    if departure::has_work(roster)
        || advance::has_work(roster)
        || seating::has_work(roster, &Policy::of(&charter.cluster))
    {
        return Ok(true);
    }
    for address in own_auxiliaries(roster, &charter.node_id) {
        let etcd = office.clients().get()?.etcd_at(address)?;
        let status = in_time(async { Ok(etcd.status().await?) }).await;
        if status.is_ok_and(|status| status.header.is_some_and(|header| header.member_id == status.leader)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn own_auxiliaries(roster: &Roster, me: &str) -> Vec<SocketAddr> {
    let own = seating::voting_auxiliaries(roster).filter(|(member, ..)| member.id == me);
    own.map(|(.., post)| post.sockets.client).collect()
}

/// An election leaves no trace in the roster.
fn rest_for(roster: &Roster, me: &str) -> Duration {
    if own_auxiliaries(roster, me).is_empty() { IDLE_FOR } else { ASK_AUXILIARIES_EVERY }
}

async fn until_relieved(office: &Office, me: &str) {
    loop {
        match office.roster().await {
            Ok(roster) if !is_called_for(office, &roster).await.unwrap_or(false) => return,
            Ok(roster) => office.newer_than(roster.revision, rest_for(&roster, me)).await,
            // The lease runs out if this lasts.
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
    }
}

async fn prune(office: &Office, roster: &Roster) -> Result<()> {
    let prune = |roster: &mut Roster| departure::prune(roster, unix_time());
    if roster.epoch == office.charter()?.epoch && !prune(&mut roster.clone()).is_empty() {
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
