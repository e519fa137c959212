//! Looks at the nodes, takes the rollout's next steps, and does its duties.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_plan::{
    node_api::STATUS,
    rollout::{
        advance::{self, Duty, Sighting, Sightings},
        legs, view,
    },
    roster::{Member, Roster},
};
use futures::future::join_all;
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::sleep,
};
use tracing::info;

use super::{IDLE_FOR, RETRY_AFTER, change, rewriting};
use crate::{
    cluster::{Office, ask_node},
    tasks::snapshots,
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
pub async fn tend(office: &Office, me: &str) {
    let mut coordinator = Coordinator::default();
    loop {
        match office.faults().note("take the rollout's next step", coordinator.round(office, me).await) {
            Some((revision, patience)) => office.newer_than(revision, patience).await,
            None => sleep(RETRY_AFTER).await,
        }
    }
}

impl Coordinator {
    /// Gives the revision that it has gone by, and how long that may stand without another look.
    async fn round(&mut self, office: &Office, me: &str) -> Result<(i64, Duration)> {
        let before = office.snapshot().await?;
        if !advance::has_work(&before.roster) {
            *self = Self::default();
            office.faults().forget(RECORD_DUTY);
            return Ok((before.roster.revision, IDLE_FOR));
        }
        let (seen, mut after) = (self.look(office, &before.roster).await?, Roster::clone(&before.roster));
        let due = advance::advance(&mut after, &seen, me);
        if office.commit(&before, &after).await? {
            view::news(&before.roster, &after).iter().for_each(|news| info!("{news}"));
            // A node that has spoken up since it was passed over gets its whole time again.
            let watched = advance::to_look_at(&after);
            self.silent_since.retain(|id, _| watched.iter().any(|member| member.id == *id));
            self.keep_at(office, after.rollout().map(|rollout| rollout.id.clone()).zip(due));
        }
        Ok((before.roster.revision, LOOK_EVERY))
    }

    async fn look(&mut self, office: &Office, roster: &Roster) -> Result<Sightings> {
        let (charter, asked) = (office.charter()?, Instant::now());
        let ask = async |member: &Member| (member.id.clone(), ask_node(&charter.key, member, STATUS).await);
        let answers = join_all(advance::to_look_at(roster).into_iter().map(ask).collect::<Vec<_>>()).await;
        let mut seen = Sightings::new();
        for (id, status) in answers {
            let sighting = match status {
                Ok(status) => {
                    self.silent_since.remove(&id);
                    Sighting::of(&status)
                }
                Err(_) => {
                    let since = self.silent_since.entry(id.clone()).or_insert(asked);
                    Sighting { silence: Some(since.elapsed()), ..Sighting::default() }
                }
            };
            seen.insert(id, sighting);
        }
        Ok(seen)
    }

    /// Has a task at work on the duty that is due, and on no other.
    fn keep_at(&mut self, office: &Office, due: Option<(String, Duty)>) {
        if due.is_none() {
            office.faults().forget(RECORD_DUTY);
        }
        self.duty.take_if(|(doing, task)| Some(&*doing) != due.as_ref() || task.try_join_next().is_some());
        if let Some((id, duty)) = due.filter(|_| self.duty.is_none()) {
            self.duty = Some(((id.clone(), duty), JoinSet::from_iter([attend(office.clone(), id, duty)])));
        }
    }
}

async fn attend(office: Office, id: String, duty: Duty) {
    let outcome = perform(&office, duty).await.map_err(|error| format!("{error:#}"));
    // Should the write fail, the duty is done again.
    let written = change(&office, |roster| advance::report_duty(roster, &id, duty, outcome.clone())).await;
    office.faults().note(RECORD_DUTY, written);
    // A round that began before that write must find this task, and start no second one.
    sleep(DUTY_AGAIN_AFTER).await;
}

async fn perform(office: &Office, duty: Duty) -> Result<String> {
    let roster = office.roster().await?;
    let rollout = roster.rollout().context("the rollout has ended")?;
    let target = office.spec(&roster, rollout.target()).await?;
    match duty {
        Duty::LayOut => {
            let (mut base, charter) = (office.spec(&roster, rollout.from).await?, office.charter()?);
            base.keys = base.keys.or(target.keys.as_ref().map(|_| charter.secrets.at_rest.clone()));
            for leg in rollout.legs.iter().filter(|leg| leg.generation != rollout.target()) {
                office
                    .store_spec(&roster, leg.generation, &legs::mix(&base, &target, leg.part, leg.generation))
                    .await?;
            }
            Ok(String::new())
        }
        Duty::BackUp => {
            let layout = office.layout().clone();
            spawn_blocking(move || snapshots::make_now(&layout)).await?
        }
        Duty::Rewrite => {
            let key = target.keys.context("the generation has no keys")?.active.name;
            rewriting::rewrite_secrets(&*office.clients().get()?, &key).await.map(|()| String::new())
        }
    }
}
