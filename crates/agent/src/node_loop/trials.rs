//! The loop's part in a change: taking a generation up, judging it, and telling the cluster how that went.

use std::{collections::BTreeMap, time::Instant};

use evenkeel_config::Component;
use evenkeel_plan::{
    diagnose::{self, Diagnosis},
    node_state::NodeState,
    rollout::{Report, following::Candidate},
    stages::Work,
    standing::Standing,
    status::{Progress, Status, TRIAL_LIMIT},
    supervise::Seen,
};
use tracing::{info, warn};

use super::NodeLoop;
use crate::tasks::assets::Fetched;

impl NodeLoop {
    /// Takes the cluster's goal up in this node's turn. Gives how ready the node is for it.
    pub(super) fn follow(&mut self) -> Progress<Candidate> {
        let readiness = self.crew.follower.prepare(&self.local);
        if let Some((turn, candidate)) = self.local.node.turn_to_take().zip(readiness.done())
            && self.store(|node| node.follow(candidate, turn))
        {
            let how = if candidate.effect.is_some() { "is on trial" } else { "changes nothing here" };
            info!("generation {} {how}", candidate.generation.number);
        }
        match self.own_program.follow(&mut self.local) {
            Ok(false) => {}
            Ok(true) => self.refreshed = None,
            Err(error) => self.local.progress = Progress::Retrying(format!("{error:#}")),
        }
        readiness
    }

    /// Keeps count of the programs in the store, so that each is removed once nothing needs it.
    pub(super) fn note_programs(&mut self, fetched: &Progress<Fetched>, readiness: &Progress<Candidate>) {
        let removed = self.crew.follower.collect(&self.local, fetched.done().and_then(|it| it.images.as_ref()));
        let (node, staged) = (&self.local.node, readiness.done().into_iter().flat_map(|it| &it.programs));
        let mut programs = &node.following.programs - &removed;
        programs.extend(node.desired.assets.iter().chain(staged).flat_map(|set| set.digests()));
        if programs != node.following.programs {
            self.store(|node| node.following.programs = programs);
        }
    }

    pub(super) fn note_crossing(&mut self, work: &Work) {
        let one_way = self.local.node.following.trial.filter(|it| !it.is_crossed).and_then(|it| it.turn.one_way);
        let Some(program) = one_way.filter(|_| self.local.is_current()) else { return };
        if self.seen(work).iter().any(|(component, seen)| component.name() == program.name() && seen.is_settled()) {
            self.store(NodeState::cross)
                .then(|| info!("the new {} has answered: there is no way back", program.name()));
        }
    }

    /// A change has its chance only once its programs are there, and while the operator has stopped nothing.
    pub(super) fn overdue_trial(&mut self, status: &Status) -> Option<Diagnosis> {
        let node = &self.local.node;
        let is_running = node.is_on_trial() && node.desired.assets.is_some() && node.held.is_empty();
        let carried_on = self.trial.filter(|(serial, _)| *serial == node.desired.serial);
        self.trial = is_running.then(|| carried_on.unwrap_or((node.desired.serial, Instant::now())));
        self.trial.filter(|(_, since)| since.elapsed() > TRIAL_LIMIT).map(|_| diagnose::overdue_change(status))
    }

    /// Keeps a generation that works, and rolls back one that does not.
    pub(super) fn conclude(&mut self, status: &mut Status, failure: Option<&Diagnosis>) {
        let desired = self.local.node.desired.clone();
        let (number, serial) = (desired.number, desired.serial);
        if let Some(failure) = failure.filter(|_| matches!(self.local.node.standing, Standing::Joining { .. })) {
            self.store(|node| node.give_up(failure.clone()))
                .then(|| warn!("the join is given up: {}", failure.message));
        } else if let Some(failure) = failure.filter(|_| self.local.node.is_on_trial()) {
            if self.store(|node| _ = node.roll_back(serial, failure.clone())) {
                let node = &self.local.node;
                let outcome = if node.desired.serial == serial { "has failed for good" } else { "is rolled back" };
                warn!("generation {number} {outcome}: {}", failure.message);
                (status.generation, status.serial) = (node.desired.number, node.desired.serial);
                status.rejected = node.rejected.clone();
            }
        } else if (status.healthy || status.awaits_cni) && self.local.node.last_good.as_ref() != Some(&desired) {
            let is_news = self.local.node.last_good.as_ref().is_none_or(|good| good.serial != serial);
            if self.store(|node| node.keep(desired)) && is_news {
                info!("generation {number} works");
            }
        }
    }

    pub(super) fn course(
        &mut self,
        readiness: &Progress<Candidate>,
        status: &Status,
        seen: &BTreeMap<Component, Seen>,
    ) -> Option<Report> {
        let node = &self.local.node;
        if self.changed.0 != node.desired.serial {
            self.changed = (node.desired.serial, Instant::now());
        }
        let is_settled = self.local.is_current() && seen.values().all(Seen::is_settled);
        // A node that stays broken on its way back must not hold the others up for ever.
        let is_at_rest = is_settled || self.changed.1.elapsed() > TRIAL_LIMIT;
        node.report(readiness, is_at_rest, status.renewing || (node.has_renewal_turn() && !is_settled))
    }
}
