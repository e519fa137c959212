//! Inputs of the reconcilers that keep a cloned node, or one that was reverted to a snapshot, from doing harm.

use std::{net::SocketAddr, time::Instant};

use evenkeel_api::{
    node_state::{NodeState, cluster_view::JoinState},
    status::Progress,
};
use evenkeel_config::Component;
use evenkeel_plan::{
    membership::duplicate::address_to_probe,
    recovery::{
        epoch, handover,
        outdated::Settled,
        safeguards::{self, CONTROLLERS_ANSWER_WITHIN, Evidence, Restriction},
    },
};

use super::Reconcilers;
use crate::{components::supervisor::Supervisor, membership::duplicate, node::local::Local};

pub struct Safeguards {
    evidence: Evidence,
    /// Since when the node awaits the controllers' first answer. Absent once it has one, or has given up.
    asking_since: Option<Instant>,
    /// The epoch that this node was elected to end.
    ending_epoch: Option<u32>,
}

impl Safeguards {
    pub(super) fn new() -> Self {
        Self { evidence: Evidence::default(), asking_since: Some(Instant::now()), ending_epoch: None }
    }

    pub fn restriction(&self, node: &NodeState, component: Component) -> Option<Restriction> {
        safeguards::restriction(node, component, &self.evidence)
    }

    /// A clone must not speak for the node.
    pub(super) fn may_heartbeat(&self) -> bool {
        !self.evidence.looks_for_original
    }

    /// The API server does not start until [`Reconcilers::settled_in_record`] has been called again.
    pub fn forget_record(&mut self) {
        self.evidence.recorded = None;
    }

    fn await_controllers(&mut self, node: &NodeState, heartbeat: &Progress) {
        if node.cluster.is_out() {
            self.asking_since = Some(Instant::now());
        }
        let has_result = !matches!(heartbeat, Progress::Pending | Progress::Working(_));
        self.asking_since.take_if(|since| has_result || since.elapsed() > CONTROLLERS_ANSWER_WITHIN);
        let has_someone_to_ask = node.cluster.join_state == JoinState::Member && !node.is_sole_controller();
        self.evidence.awaits_controllers = has_someone_to_ask && self.asking_since.is_some();
    }
}

impl Reconcilers {
    /// Done once it is known whether the node still runs at its former address, and then that address if it does.
    pub fn original_node(&self) -> Progress<Option<SocketAddr>> {
        self.duplicate_check.progress()
    }

    /// Takes in the last reading of the cluster record. Call it before all that depends on the node's keys.
    pub fn settled_in_record(&mut self) -> Option<Settled> {
        if let Progress::Done(recorded) = self.record_check.progress() {
            self.safeguards.evidence.recorded = Some(recorded);
        }
        self.safeguards.evidence.recorded.as_ref()?.settled.clone()
    }

    /// The node has begun a new epoch, and its new state is on the disk.
    pub fn has_stored_new_epoch(&self) -> bool {
        self.new_epoch.progress() == Progress::Done(())
    }

    pub(super) fn set_safeguard_inputs(&mut self, local: &Local, supervisor: &Supervisor, reaches_etcd: bool) {
        let node = &local.node;
        self.safeguards.evidence.lacks_address = local.address.is_missing();
        self.safeguards.evidence.reaches_etcd = reaches_etcd;
        self.look_for_original(local);
        self.safeguards.await_controllers(node, &self.heartbeat.progress().bare());
        let reads_record = reaches_etcd && safeguards::must_read_record(node);
        self.record_check.set_input(reads_record.then(|| epoch::of(node)));
        self.recover_from_regression(node, supervisor);
    }

    fn look_for_original(&mut self, local: &Local) {
        let node = &local.node;
        let from = local.address.successor().unwrap_or(node.identity.address);
        let place = address_to_probe(node, !local.address.is_missing());
        let input = place.map(|place| duplicate::Input { key: node.key.clone(), place, from });
        let found = self.duplicate_check.set_input(input);
        self.safeguards.evidence.looks_for_original = place.is_some() && found != Progress::Done(None);
    }

    /// When etcd's revision has gone back, the controllers elect one of them to begin a new epoch.
    fn recover_from_regression(&mut self, node: &NodeState, supervisor: &Supervisor) {
        let Safeguards { evidence, ending_epoch, .. } = &mut self.safeguards;
        let epoch = epoch::of(node);
        ending_epoch.take_if(|ending| *ending != epoch);
        let has_regressed = evidence.recorded.as_ref().is_some_and(|recorded| recorded.regression.is_some());
        let is_candidate = has_regressed && evidence.reaches_etcd && ending_epoch.is_none();
        if self.epoch_election.set_input(is_candidate.then_some(epoch)) == Progress::Done(true) {
            *ending_epoch = Some(epoch);
        }
        evidence.is_recovering = ending_epoch.is_some();
        let must_stop_first =
            |component| supervisor.is_running(component) && handover::disturbs(&[Component::Etcd], &[], component);
        let must_wait = supervisor.components().into_iter().any(must_stop_first);
        self.new_epoch.set_input(if must_wait { None } else { *ending_epoch });
    }
}
