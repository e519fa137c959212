//! Carries out what the membership planner decides, one step at a time.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_plan::{
    membership::{self, Action, Decision, Joiner, Membership, Reconfigure, Seen, Step},
    roster::{Phase, Roster},
};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{RETRY_AFTER, change, lease::Lease, lookout::Lookout, note_wait, survey::Survey};
use crate::{cluster::Office, etcd::Etcd};

/// Ends well before the lease that was refreshed for the call.
const RECONFIGURES_WITHIN: Duration = Duration::from_secs(6);

/// Runs until it is dropped.
pub async fn tend(office: &Office, lease: &Arc<Lease>) {
    let (mut memory, mut complaint) = (Memory::default(), String::new());
    loop {
        let problem = pass(office, lease, &mut memory).await.err().map(|error| format!("{error:#}"));
        if let Some(problem) = &problem {
            if *problem != complaint {
                warn!("joins and departures wait: {problem}");
            }
            sleep(RETRY_AFTER).await;
        }
        complaint = problem.unwrap_or_default();
    }
}

async fn pass(office: &Office, lease: &Arc<Lease>, memory: &mut Memory) -> Result<()> {
    let roster = office.roster().await?;
    let mut seen = Seen { etcd: None, joiners: memory.joiners(office, &roster)? };
    // A step that does not depend on etcd's members does not wait for a dead one to be asked.
    let mut survey = None;
    if membership::needs_etcd(&roster) && !matches!(membership::next_step(&seen, &roster), Decision::Take(_)) {
        survey = Some(Survey::proven(office, &roster).await?);
    }
    seen.etcd = survey.as_ref().map(|survey| memory.timed(survey.membership.clone()));
    if let Decision::Take(step) = membership::next_step(&seen, &roster) {
        let member = roster.members.get(&step.node).context("the step is for no node")?;
        match take(office, lease, &step, &roster, survey.as_ref()).await {
            Ok(was_taken) => {
                if was_taken {
                    info!("{}: {}", member.identity.name, step.action);
                }
                return Ok(());
            }
            Err(error) => note_wait(office, member, Some(explain(&format!("{error:#}")))).await?,
        }
    }
    if seen.etcd.is_some() || !membership::needs_etcd(&roster) {
        for member in roster.members.values() {
            if let Decision::Wait(reason) = membership::next_for(member, &seen, &roster) {
                note_wait(office, member, reason.is_news().then(|| reason.to_string())).await?;
            }
        }
    }
    office.newer_than(roster.revision, RETRY_AFTER).await;
    Ok(())
}

/// False: the roster has changed meanwhile, so the step must be planned again.
async fn take(
    office: &Office,
    lease: &Arc<Lease>,
    step: &Step,
    roster: &Roster,
    survey: Option<&Survey>,
) -> Result<bool> {
    let planned = roster.members.get(&step.node).context("the step is for no node")?;
    let (at, change) = match &step.action {
        Action::Roster(entry) => return change(office, |roster| entry.apply(planned, roster)).await,
        Action::Etcd { at, change } => (at, change),
    };
    let etcd = survey.and_then(|survey| survey.answering.get(at)).context("etcd's leader does not answer")?;
    if !membership::plans_alike(roster, &office.roster().await?) {
        return Ok(false);
    }
    lease.confirm().await?;
    // The call outlives a steward that stops, and keeps the lease, so that no successor plans while it is under way.
    let (etcd, change, lease) = (etcd.clone(), change.clone(), lease.clone());
    let call = tokio::spawn(async move {
        let _held = lease;
        timeout(RECONFIGURES_WITHIN, reconfigure(&etcd, change)).await
    });
    call.await?.ok().context("etcd has not confirmed the change to its members")??;
    Ok(true)
}

async fn reconfigure(etcd: &Etcd, change: Reconfigure) -> Result<()> {
    match change {
        Reconfigure::AddLearner(url) => etcd.add_learner(&url).await,
        Reconfigure::Promote(id) => etcd.promote(id).await,
        Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => etcd.remove_member(id).await,
        Reconfigure::MoveLeader(id) => etcd.move_leader(id).await,
    }
}

fn explain(error: &str) -> String {
    membership::Reason::of_refusal(error).map_or_else(|| error.into(), |reason| reason.to_string())
}

/// What this steward has seen over time. A successor starts afresh, and so errs towards patience.
#[derive(Default)]
struct Memory {
    /// By node ID and address.
    lookouts: BTreeMap<(String, std::net::SocketAddr), Lookout>,
    queued: Stopwatches<String>,
    listed: Stopwatches<u64>,
    unhealthy: Stopwatches<u64>,
}

impl Memory {
    fn joiners(&mut self, office: &Office, roster: &Roster) -> Result<BTreeMap<String, Joiner>> {
        let joining = || roster.members.values().filter(|member| member.phase.is_joining());
        let queued = joining().filter(|member| member.phase == Phase::Prepared && member.seat.is_none());
        self.queued.run_only(queued.map(|member| member.id.clone()));
        let (mut earlier, mut joiners) = (std::mem::take(&mut self.lookouts), BTreeMap::new());
        for member in joining() {
            let key = (member.id.clone(), member.profile.endpoints.node_api);
            let lookout = earlier.remove(&key).map_or_else(|| Lookout::post(office, member), Ok)?;
            let queued_for = self.queued.read(&member.id).unwrap_or_default();
            joiners.insert(member.id.clone(), Joiner { silence: lookout.silence(), queued_for });
            self.lookouts.insert(key, lookout);
        }
        Ok(joiners)
    }

    fn timed(&mut self, mut membership: Membership) -> Membership {
        self.listed.run_only(membership.peers.iter().map(|peer| peer.id));
        self.unhealthy.run_only(membership.peers.iter().filter(|peer| !peer.is_healthy()).map(|peer| peer.id));
        for peer in &mut membership.peers {
            peer.known_for = self.listed.read(&peer.id).unwrap_or_default();
            peer.silence = self.unhealthy.read(&peer.id);
        }
        membership
    }
}

/// For how long each of some things has been so, without a break.
#[derive(Default)]
struct Stopwatches<K> {
    started: BTreeMap<K, Instant>,
    /// One moment for all readings, so that those who started together stay equal.
    stopped: Option<Instant>,
}

impl<K: Ord> Stopwatches<K> {
    fn run_only(&mut self, keys: impl Iterator<Item = K>) {
        let now = *self.stopped.insert(Instant::now());
        self.started =
            keys.map(|key| (self.started.get(&key).copied().unwrap_or(now), key)).map(|(at, key)| (key, at)).collect();
    }

    fn read(&self, key: &K) -> Option<Duration> {
        Some(self.stopped? - *self.started.get(key)?)
    }
}
