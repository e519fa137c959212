//! Reports each repair of etcd in a Kubernetes Event on the Node, as soon as the API server accepts it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use evenkeel_config::Component;
use evenkeel_plan::etcd::health::RepairEvent;
use tokio::sync::watch;

use super::health::WatchedMembers;
use crate::{
    clients::SharedClients,
    kubernetes::events::{Delivery, NodeEvents},
    runtime::reconciler::{Fault, Reconciler, Report},
    unix_time,
};

/// The Events that have yet to be sent, by their keys.
#[derive(Clone, Default)]
pub struct PendingEvents(Arc<Mutex<BTreeMap<String, RepairEvent>>>);

pub struct Events {
    clients: SharedClients,
    watched: watch::Receiver<Option<WatchedMembers>>,
    pending: PendingEvents,
    sent: BTreeSet<String>,
    hangs: BTreeMap<Component, u32>,
    started: i64,
}

impl PendingEvents {
    pub fn add(&self, repair: RepairEvent) {
        self.lock().entry(repair.key.clone()).or_insert(repair);
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, RepairEvent>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Events {
    pub fn new(
        clients: SharedClients,
        watched: watch::Receiver<Option<WatchedMembers>>,
        pending: PendingEvents,
    ) -> Self {
        Self { clients, watched, pending, sent: BTreeSet::new(), hangs: BTreeMap::new(), started: unix_time() }
    }

    fn gather(&mut self, watched: &WatchedMembers) {
        let now = unix_time();
        for (&member, watched_member) in &watched.etcd_members {
            if let Some(etcd_member) = &watched_member.in_membership {
                for repair in RepairEvent::of_rebuilds(member, etcd_member, self.started, now) {
                    if !self.sent.contains(&repair.key) {
                        self.pending.add(repair);
                    }
                }
            }
            if self.hangs.insert(member, watched_member.lived.hangs).unwrap_or(0) < watched_member.lived.hangs {
                self.pending.add(RepairEvent::of_hang(member, now));
            }
        }
    }
}

impl Reconciler for Events {
    type Input = ();
    type Output = Vec<String>;
    const DOING: &'static str = "telling of etcd's repairs";
    const EVERY: Duration = Duration::from_secs(2);

    async fn run(&mut self, (): &(), _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let watched = self.watched.borrow().clone();
        let (Some(watched), Ok(clients)) = (watched, self.clients.get()) else { return Ok(Vec::new()) };
        self.gather(&watched);
        let events = NodeEvents { client: &clients.kube, node: &watched.node, node_id: &watched.node_id };
        let pending: Vec<_> = self.pending.lock().values().cloned().collect();
        let mut warnings = Vec::new();
        for repair in pending {
            match events.send(&repair, 1, repair.at).await {
                Delivery::Accepted => {}
                Delivery::Refused(warning) => {
                    warnings.push(warning);
                    continue;
                }
                Delivery::Unanswered => break,
            }
            self.pending.lock().remove(&repair.key);
            self.sent.insert(repair.key);
        }
        Ok(warnings)
    }
}
