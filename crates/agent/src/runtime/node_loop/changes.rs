//! The loop's part in a change: taking a generation up, judging it, and telling the cluster how that went.

use std::{collections::BTreeMap, time::Instant};

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_state::cluster_view::JoinState,
    rollout::progress::RolloutReport,
    status::{CONFIRM_TIMEOUT, Progress, Status},
};
use evenkeel_config::Component;
use evenkeel_plan::{
    components::{failure, supervise::ObservedComponent},
    node::stages::Work,
    rollout::following::Candidate,
};
use tracing::{info, warn};

use super::NodeLoop;
use crate::node::assets::Fetched;
use evenkeel_plan::rollout::{following, node_rollback};

impl NodeLoop {
    /// Takes the cluster's goal up in this node's turn. Gives how ready the node is for it.
    pub(super) fn follow(&mut self) -> Progress<Candidate> {
        let readiness = self.registry.follower.prepare(&self.local);
        if let Some((turn, candidate)) = following::turn_to_take(&self.local.node).zip(readiness.done())
            && self.store(|node| following::follow(node, candidate, turn))
        {
            let how = if candidate.effect.is_some() { "is on trial" } else { "changes nothing here" };
            info!("generation {} {how}", candidate.generation.number);
        }
        match self.own_binary.follow(&mut self.local) {
            Ok(false) => {}
            Ok(true) => self.refreshed = None,
            Err(error) => self.local.progress = Progress::Retrying(format!("{error:#}")),
        }
        readiness
    }

    /// Keeps count of the binaries in the store, so that each is removed once nothing needs it.
    pub(super) fn note_binaries(&mut self, fetched: &Progress<Fetched>, readiness: &Progress<Candidate>) {
        let removed = self.registry.follower.collect(&self.local, fetched.done().and_then(|it| it.images.as_ref()));
        let node = &self.local.node;
        let staged = readiness.done().into_iter().flat_map(|it| &it.binaries);
        let mut binaries = &node.generations.following.binaries - &removed;
        binaries.extend(node.generations.desired.assets.iter().chain(staged).flat_map(|set| set.digests()));
        if binaries != node.generations.following.binaries {
            self.store(|node| node.generations.following.binaries = binaries);
        }
    }

    pub(super) fn note_crossing(&mut self, work: &Work) {
        let one_way = self
            .local
            .node
            .generations
            .following
            .unconfirmed
            .filter(|it| !it.is_irreversible)
            .and_then(|it| it.turn.one_way);
        let Some(binary) = one_way.filter(|_| self.local.is_current()) else { return };
        if self.seen(work).iter().any(|(component, seen)| component.name() == binary.name() && seen.is_settled()) {
            self.store(following::pass_point_of_no_return)
                .then(|| info!("the new {} has answered: there is no way back", binary.name()));
        }
    }

    /// A change has its chance only once its binaries are there, and while the operator has stopped nothing.
    pub(super) fn overdue_change(&mut self, status: &Status) -> Option<Diagnosis> {
        let node = &self.local.node;
        let is_running =
            node.generations.is_unconfirmed() && node.generations.desired.assets.is_some() && node.held.is_empty();
        let carried_on = self.unconfirmed.filter(|(serial, _)| *serial == node.generations.desired.serial);
        self.unconfirmed = is_running.then(|| carried_on.unwrap_or((node.generations.desired.serial, Instant::now())));
        self.unconfirmed.filter(|(_, since)| since.elapsed() > CONFIRM_TIMEOUT).map(|_| failure::overdue_change(status))
    }

    /// Keeps a generation that works, and rolls back one that does not.
    pub(super) fn conclude(&mut self, status: &mut Status, failure: Option<&Diagnosis>) {
        let desired = self.local.node.generations.desired.clone();
        let number = desired.number;
        let serial = desired.serial;
        if let Some(failure) =
            failure.filter(|_| matches!(self.local.node.cluster.join_state, JoinState::Joining { .. }))
        {
            self.store(|node| node.cluster.give_up(failure.clone()))
                .then(|| warn!("the join is given up: {}", failure.message));
        } else if let Some(failure) = failure.filter(|_| self.local.node.generations.is_unconfirmed()) {
            if self.store(|node| _ = node_rollback::roll_back(node, serial, failure.clone())) {
                let node = &self.local.node;
                let outcome =
                    if node.generations.desired.serial == serial { "has failed for good" } else { "is rolled back" };
                warn!("generation {number} {outcome}: {}", failure.message);
                status.generation = node.generations.desired.number;
                status.serial = node.generations.desired.serial;
                status.rejected = node.generations.rejected.clone();
            }
        } else if (status.healthy || status.awaits_cni)
            && self.local.node.generations.last_good.as_ref() != Some(&desired)
        {
            let is_news = self.local.node.generations.last_good.as_ref().is_none_or(|good| good.serial != serial);
            if self.store(|node| following::confirm(node, desired)) && is_news {
                info!("generation {number} works");
            }
        }
    }

    pub(super) fn rollout_progress(
        &mut self,
        readiness: &Progress<Candidate>,
        status: &Status,
        seen: &BTreeMap<Component, ObservedComponent>,
    ) -> Option<RolloutReport> {
        let node = &self.local.node;
        if self.changed.0 != node.generations.desired.serial {
            self.changed = (node.generations.desired.serial, Instant::now());
        }
        let is_settled = self.local.is_current() && seen.values().all(ObservedComponent::is_settled);
        // A node that stays broken on its way back must not hold the others up for ever.
        let is_at_rest = is_settled || self.changed.1.elapsed() > CONFIRM_TIMEOUT;
        following::report(
            node,
            readiness,
            is_at_rest,
            status.renewing || (node.cluster.has_renewal_turn() && !is_settled),
        )
    }
}
