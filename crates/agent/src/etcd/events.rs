//! Tells of each repair of etcd in a Kubernetes Event on the Node, as soon as the API takes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use evenkeel_config::Component;
use evenkeel_plan::etcd::health::RepairEvent;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use tokio::{sync::watch, time::timeout};

use super::health::Watched;
use crate::{
    clients::SharedClients,
    runtime::reconciler::{Fault, Reconciler, Report},
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(15);

/// Those that have yet to be told, by their keys.
#[derive(Clone, Default)]
pub struct Notices(Arc<Mutex<BTreeMap<String, RepairEvent>>>);

pub struct Events {
    clients: SharedClients,
    watched: watch::Receiver<Option<Watched>>,
    pending: Notices,
    told: BTreeSet<String>,
    hangs: BTreeMap<Component, u32>,
    started: i64,
}

impl Notices {
    pub fn add(&self, notice: RepairEvent) {
        self.lock().entry(notice.key.clone()).or_insert(notice);
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, RepairEvent>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Events {
    pub fn new(clients: SharedClients, watched: watch::Receiver<Option<Watched>>, pending: Notices) -> Self {
        Self { clients, watched, pending, told: BTreeSet::new(), hangs: BTreeMap::new(), started: crate::unix_time() }
    }

    fn gather(&mut self, watched: &Watched) {
        let now = crate::unix_time();
        for (&member, kept) in &watched.etcd_members {
            let rebuilds = kept
                .in_membership
                .iter()
                .flat_map(|etcd_member| RepairEvent::of_rebuilds(member, etcd_member, self.started, now));
            rebuilds.filter(|notice| !self.told.contains(&notice.key)).for_each(|notice| self.pending.add(notice));
            if self.hangs.insert(member, kept.lived.hangs).unwrap_or(0) < kept.lived.hangs {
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
        let Some((watched, clients)) = watched.zip(self.clients.get().ok()) else { return Ok(Vec::new()) };
        self.gather(&watched);
        let events = Api::<Event>::namespaced(clients.kube.clone(), "default");
        let options = PostParams::default();
        let pending: Vec<_> = self.pending.lock().values().cloned().collect();
        let mut warnings = Vec::new();
        for notice in pending {
            match timeout(ANSWERS_WITHIN, events.create(&options, &event(&notice, &watched))).await {
                Ok(Ok(_)) => {}
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(kube::Error::Api(status))) if matches!(status.code, 400 | 403 | 422) => {
                    warnings.push(format!("the API refuses the Event \"{}\": {}", notice.message, status.message));
                    continue;
                }
                // That the API is away is said elsewhere.
                _ => break,
            }
            self.pending.lock().remove(&notice.key);
            self.told.insert(notice.key);
        }
        Ok(warnings)
    }
}

fn event(notice: &RepairEvent, watched: &Watched) -> Event {
    let node = Some(watched.node.clone());
    let at = Timestamp::from_second(notice.at).ok().map(Time);
    Event {
        metadata: ObjectMeta { name: Some(format!("{}.{}", notice.key, watched.node_id)), ..ObjectMeta::default() },
        // `kubectl describe node` looks for the name in place of the UID, as the kubelet gives it.
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: node.clone(),
            uid: node.clone(),
            ..ObjectReference::default()
        },
        source: Some(EventSource { component: Some("evenkeel".into()), host: node }),
        reason: Some(notice.reason.into()),
        message: Some(notice.message.clone()),
        type_: Some(if notice.is_warning { "Warning" } else { "Normal" }.into()),
        count: Some(1),
        first_timestamp: at.clone(),
        last_timestamp: at,
        ..Event::default()
    }
}
