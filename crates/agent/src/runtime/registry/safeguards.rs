//! Directs the tasks that keep a copy of a node, or a node from the past, from doing harm.

use std::{net::SocketAddr, time::Instant};

use evenkeel_api::{
    node_state::{NodeState, cluster_view::JoinState},
    status::Progress,
};
use evenkeel_config::Component;
use evenkeel_plan::recovery::{
    epoch, handover,
    outdated::Settled,
    safeguards::{self, CONTROLLERS_ANSWER_WITHIN, Evidence, Restriction},
};

use crate::{
    clients::cluster_store::ClusterStore,
    components::supervisor::Supervisor,
    membership::duplicate::{self, FindOriginal},
    node::local::Local,
    recovery::{
        record_check::RecordCheck,
        regression::{Election, NewEpoch},
    },
    runtime::reconciler::{Handle, Waker},
};

pub struct Safeguards {
    original: Handle<FindOriginal>,
    record: Handle<RecordCheck>,
    election: Handle<Election>,
    new_epoch: Handle<NewEpoch>,
    evidence: Evidence,
    /// Since when it awaits the controllers' first answer. Absent once it has one, or has given up.
    asking_since: Option<Instant>,
    /// The epoch that this node is ending.
    ending: Option<u32>,
}

impl Safeguards {
    pub fn new(cluster_store: &ClusterStore, local: &Local, waker: &Waker) -> Self {
        Self {
            original: Handle::spawn(FindOriginal, waker),
            record: Handle::spawn(RecordCheck::new(cluster_store.clone()), waker),
            election: Handle::spawn(Election::new(cluster_store.clone()), waker),
            new_epoch: Handle::spawn(NewEpoch(local.layout.clone()), waker),
            evidence: Evidence::default(),
            asking_since: Some(Instant::now()),
            ending: None,
        }
    }

    pub fn restriction(&self, node: &NodeState, component: Component) -> Option<Restriction> {
        safeguards::restriction(node, component, &self.evidence)
    }

    /// A copy must not speak for the node.
    pub fn may_heartbeat(&self) -> bool {
        !self.evidence.looks_for_original
    }

    /// Done once it is known whether the node runs at its former address, and then that address if it does.
    pub fn original(&self) -> Progress<Option<SocketAddr>> {
        self.original.progress()
    }

    /// Takes in what the record was last found to say. Call it before all that depends on the node's keys.
    pub fn settled(&mut self) -> Option<Settled> {
        if let Progress::Done(recorded) = self.record.progress() {
            self.evidence.recorded = Some(recorded);
        }
        self.evidence.recorded.as_ref()?.settled.clone()
    }

    /// The API server does not start until `settled` has been called again.
    pub fn forget_record(&mut self) {
        self.evidence.recorded = None;
    }

    /// Pending unless the node is beginning a new epoch. Done once its new state is on the disk.
    pub fn new_epoch(&self) -> Progress {
        self.new_epoch.progress()
    }

    /// `talk` is how talking to the controllers goes.
    pub fn direct(&mut self, local: &Local, supervisor: &Supervisor, reaches_etcd: bool, heartbeat: &Progress) {
        let node = &local.node;
        self.evidence.lacks_address = local.address.is_missing();
        self.evidence.reaches_etcd = reaches_etcd;
        self.look_for_original(local);
        self.await_controllers(node, heartbeat);
        let reads = reaches_etcd && safeguards::must_read_record(node);
        self.record.direct(reads.then(|| epoch::of(node)));
        self.recover(node, supervisor);
    }

    fn look_for_original(&mut self, local: &Local) {
        let node = &local.node;
        let from = local.address.successor().unwrap_or(node.identity.address);
        let place = evenkeel_plan::membership::duplicate::address_to_probe(node, !local.address.is_missing());
        let found = self.original.direct(place.map(|place| duplicate::Input { key: node.key.clone(), place, from }));
        self.evidence.looks_for_original = place.is_some() && found != Progress::Done(None);
    }

    fn await_controllers(&mut self, node: &NodeState, heartbeat: &Progress) {
        if node.cluster.is_out() {
            self.asking_since = Some(Instant::now());
        }
        let has_ended = !matches!(heartbeat, Progress::Pending | Progress::Working(_));
        self.asking_since.take_if(|since| has_ended || since.elapsed() > CONTROLLERS_ANSWER_WITHIN);
        let has_someone_to_ask = node.cluster.join_state == JoinState::Member && !node.is_sole_controller();
        self.evidence.awaits_controllers = has_someone_to_ask && self.asking_since.is_some();
    }

    fn recover(&mut self, node: &NodeState, supervisor: &Supervisor) {
        let epoch = epoch::of(node);
        self.ending.take_if(|ending| *ending != epoch);
        let recorded = self.evidence.recorded.as_ref();
        let has_regressed = recorded.is_some_and(|recorded| recorded.regression.is_some());
        let elects = has_regressed && self.evidence.reaches_etcd && self.ending.is_none();
        if self.election.direct(elects.then_some(epoch)) == Progress::Done(true) {
            self.ending = Some(epoch);
        }
        self.evidence.is_recovering = self.ending.is_some();
        let is_in_the_way =
            |component| supervisor.is_running(component) && handover::disturbs(&[Component::Etcd], &[], component);
        let is_clear = !supervisor.components().into_iter().any(is_in_the_way);
        self.new_epoch.direct(self.ending.filter(|_| is_clear));
    }
}
