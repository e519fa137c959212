//! The loop's part in a change: applying a generation, confirming it or rolling it back, and reporting that.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_state::cluster_view::JoinState,
    rollout::progress::RolloutReport,
    status::{CONFIRM_TIMEOUT, Progress, Status},
};
use evenkeel_config::Component;
use evenkeel_host::{facts, resolver};
use evenkeel_plan::{
    components::{failure, supervise::ObservedComponent},
    diagnostics::planned_restarts,
    host::facts::Facts,
    node::{new_ranges, stages::NodeProgress},
    rollout::{
        following::{self, Candidate},
        ranges, registration,
    },
};
use tokio::time::Instant;
use tracing::{info, warn};

use super::NodeLoop;
use crate::node::assets::Fetched;

/// How long after a boot an address from a router or from DHCP may still be on its way.
const ADDRESSES_ARRIVE_WITHIN: Duration = Duration::from_secs(30);

impl NodeLoop {
    /// Stores the cluster's next generation when it is this node's turn. Returns how ready the node is for it.
    pub(super) fn follow_rollout(&mut self) -> Progress<Candidate> {
        let readiness = self.reconcilers.prepare_next_generation(&self.local);
        let readiness = readiness.and_then(|candidate| self.check_new_ranges(candidate));
        if let Some(turn) = following::turn_to_take(&self.local.node)
            && let Some(candidate) = readiness.done()
            && self.store(|node| following::follow(node, candidate, turn))
        {
            let how = if candidate.effect.is_some() { "is being verified" } else { "changes nothing here" };
            info!("generation {} {how}", candidate.generation.number);
        }
        match self.own_binary.follow(&mut self.local) {
            Ok(false) => {}
            Ok(true) => self.schedule.request_refresh(),
            Err(error) => self.local.note_error(&error),
        }
        readiness
    }

    /// A node is ready for a generation with another address range only if its host suits that.
    fn check_new_ranges(&self, candidate: &Candidate) -> Progress<Candidate> {
        let node = &self.local.node;
        let [old, new] = [&node.generations.desired, &candidate.generation].map(|it| &it.config.cluster.network);
        if !ranges::adds_any(old, new) {
            return Progress::Done(candidate.clone());
        }
        let has_just_booted = self.booted_at.is_some_and(|at| at.elapsed() < ADDRESSES_ARRIVE_WITHIN);
        let facts = facts::addresses().map(|facts| Facts { resolvers: resolver::pod_resolver_candidates(), ..facts });
        match facts.map(|facts| new_ranges::obstacle(node, &candidate.generation, &facts)) {
            Ok(None) => Progress::Done(candidate.clone()),
            Ok(Some(obstacle)) if has_just_booted => Progress::Working(obstacle.message),
            Ok(Some(obstacle)) => Progress::Failed(obstacle),
            Err(error) => Progress::Retrying(format!("{error:#}")),
        }
    }

    /// Fails the node's turn if it does not work in time after its Node was registered again.
    pub(super) fn note_overdue_registration(&mut self, status: &Status, is_verified: bool) {
        let node = &self.local.node;
        let is_timed = node.held.is_empty() && !registration::has_passed(node, is_verified);
        let Some(turn) = registration::turn_to_verify(node).filter(|_| is_timed) else {
            self.registered_again = None;
            return;
        };
        self.registered_again.take_if(|(id, _)| *id != turn.id);
        let (_, since) = self.registered_again.get_or_insert((turn.id, Instant::now()));
        if since.elapsed() > CONFIRM_TIMEOUT {
            let failure = failure::overdue_change(status);
            if self.store(|node| registration::fail(node, failure.clone())) {
                warn!("the node does not work with its new pod subnet: {}", failure.message);
            }
        }
    }

    /// Keeps track of the binaries in the store, so that each is removed once nothing needs it.
    pub(super) fn note_binaries(&mut self, fetched: &Progress<Fetched>, readiness: &Progress<Candidate>) {
        let images = fetched.done().and_then(|fetched| fetched.images.as_ref());
        let removed = self.reconcilers.remove_unused_binaries(&self.local, images);
        let node = &self.local.node;
        let staged = readiness.done().into_iter().flat_map(|candidate| &candidate.binaries);
        let mut binaries = &node.generations.following.binaries - &removed;
        binaries.extend(node.generations.desired.assets.iter().chain(staged).flat_map(|set| set.digests()));
        if binaries != node.generations.following.binaries {
            self.store(|node| node.generations.following.binaries = binaries);
        }
    }

    /// Some upgrades cannot be rolled back once the new version of one component has run.
    pub(super) fn note_point_of_no_return(&mut self, progress: &NodeProgress) {
        let Some(unconfirmed) = self.local.node.generations.following.unconfirmed else { return };
        let Some(binary) = unconfirmed.turn.one_way else { return };
        if unconfirmed.is_irreversible || !self.local.is_current() {
            return;
        }
        let observed = self.observe_components(progress);
        let has_answered =
            observed.iter().any(|(component, observed)| component.name() == binary.name() && observed.is_settled());
        if has_answered && self.store(following::pass_point_of_no_return) {
            info!("the new {} has answered: there is no way back", binary.name());
        }
    }

    /// A node that is cut off never learns that its turn has ended, so a turn counts only as long as a change may take.
    pub(super) fn is_changing(&self) -> bool {
        let node = &self.local.node;
        let has_turn = node.cluster.membership_view.as_ref().is_some_and(|view| planned_restarts::has_turn(&view.me));
        let is_restarting = self.restarting_since.is_some_and(|since| since.elapsed() < CONFIRM_TIMEOUT);
        node.generations.is_unconfirmed()
            || is_restarting
            || self.registered_again.is_some()
            || (has_turn && self.desired.1.elapsed() < CONFIRM_TIMEOUT)
    }

    /// A change's time runs only once its binaries are there, and while the operator has stopped nothing.
    pub(super) fn overdue_change(&mut self, status: &Status) -> Option<Diagnosis> {
        let node = &self.local.node;
        let desired = &node.generations.desired;
        if !node.generations.is_unconfirmed() || desired.assets.is_none() || !node.held.is_empty() {
            self.unconfirmed = None;
            return None;
        }
        self.unconfirmed.take_if(|(serial, _)| *serial != desired.serial);
        let (_, since) = self.unconfirmed.get_or_insert((desired.serial, Instant::now()));
        (since.elapsed() > CONFIRM_TIMEOUT).then(|| failure::overdue_change(status))
    }

    pub(super) fn confirm_or_roll_back(&mut self, status: &mut Status, works: bool, failure: Option<&Diagnosis>) {
        let desired = self.local.node.generations.desired.clone();
        let number = desired.number;
        let serial = desired.serial;
        if let Some(failure) = failure
            && matches!(self.local.node.cluster.join_state, JoinState::Joining { .. })
        {
            if self.store(|node| node.cluster.give_up(failure.clone())) {
                warn!("the join is given up: {}", failure.message);
            }
        } else if let Some(failure) = failure
            && self.local.node.generations.is_unconfirmed()
        {
            if self.store(|node| _ = evenkeel_plan::rollout::node_rollback::roll_back(node, serial, failure.clone())) {
                let node = &self.local.node;
                let outcome =
                    if node.generations.desired.serial == serial { "has failed for good" } else { "is rolled back" };
                warn!("generation {number} {outcome}: {}", failure.message);
                status.generation = node.generations.desired.number;
                status.serial = node.generations.desired.serial;
                status.rejected = node.generations.rejected.clone();
            }
        } else if works && self.local.node.generations.last_good.as_ref() != Some(&desired) {
            let is_new = self.local.node.generations.last_good.as_ref().is_none_or(|good| good.serial != serial);
            if self.store(|node| following::confirm(node, desired)) && is_new {
                info!("generation {number} works");
            }
        }
    }

    pub(super) fn rollout_report(
        &mut self,
        readiness: &Progress<Candidate>,
        status: &Status,
        observed: &BTreeMap<Component, ObservedComponent>,
        is_verified: bool,
    ) -> Option<RolloutReport> {
        let node = &self.local.node;
        if self.desired.0 != node.generations.desired.serial {
            self.desired = (node.generations.desired.serial, Instant::now());
        }
        let is_settled = self.local.is_current() && observed.values().all(ObservedComponent::is_settled);
        // A node that stays broken after a rollback must not hold the others up for ever.
        let is_at_rest = is_settled || self.desired.1.elapsed() > CONFIRM_TIMEOUT;
        following::report(
            node,
            readiness,
            is_at_rest,
            is_verified,
            status.renewing || (node.cluster.has_renewal_turn() && !is_settled),
        )
    }
}
