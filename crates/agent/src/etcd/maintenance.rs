//! Defragments this node's etcd members, and gets them out of a full quota, as `plan::etcd::maintenance` says.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::layout::Layout;
use evenkeel_config::Component;
use evenkeel_plan::etcd::{
    health::RepairEvent,
    maintenance::{self, MaintenanceHistory, MaintenanceStep, ObservedUsage, Usage},
};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    events::PendingEvents,
    health::{
        WatchedMember, WatchedMembers,
        probes::{self, Reply},
    },
};
use crate::{
    clients::{
        Clients, SharedClients,
        etcd::{Etcd, api::AlarmType},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
    unix_time,
};

pub struct EtcdMaintenance {
    clients: SharedClients,
    layout: Layout,
    watched: watch::Receiver<Option<WatchedMembers>>,
    pending_events: PendingEvents,
    began: Instant,
    histories: BTreeMap<Component, MaintenanceHistory>,
}

impl Reconciler for EtcdMaintenance {
    type Input = ();
    type Output = Vec<String>;
    const DOING: &'static str = "looking after etcd's space";
    const EVERY: Duration = Duration::from_secs(4);

    async fn run(&mut self, (): &(), _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let watched = self.watched.borrow().clone();
        let (Some(watched), Ok(clients)) = (watched, self.clients.get()) else { return Ok(Vec::new()) };
        let mut warnings = Vec::new();
        for (&member, watched_member) in &watched.etcd_members {
            let observation = self.observe(&clients, member, watched_member).await;
            let history = self.histories.entry(member).or_default();
            let Some((etcd, observed)) = observation else {
                history.end_turn();
                continue;
            };
            let step = maintenance::next_step(&observed, history);
            warnings.extend(maintenance::warning(member, &observed, history));
            if let Err(error) = take_step(step, member, &etcd, &observed, history, &self.pending_events).await {
                warn!("{member}: {error:#}");
            }
        }
        Ok(warnings)
    }
}

impl EtcdMaintenance {
    pub fn new(
        clients: SharedClients,
        layout: Layout,
        watched: watch::Receiver<Option<WatchedMembers>>,
        pending_events: PendingEvents,
    ) -> Self {
        Self { clients, layout, watched, pending_events, began: Instant::now(), histories: BTreeMap::new() }
    }

    /// Absent while it has no quorum. The others are asked only if there can be something to do.
    async fn observe(
        &self,
        clients: &Clients,
        member: Component,
        watched_member: &WatchedMember,
    ) -> Option<(Etcd, ObservedUsage)> {
        if watched_member.lived.pid.is_none() || watched_member.paused || !watched_member.local_member.serves() {
            return None;
        }
        let own = probes::probe_at(clients, watched_member, watched_member.client).await.filter(|own| own.serves)?;
        let mut observed = ObservedUsage {
            at: self.began.elapsed(),
            own: usage(&own),
            quota: watched_member.quota,
            revision: own.status.revision(),
            has_quota_alarm: own.status.has_alarm(AlarmType::Nospace),
            has_corruption_alarm: own.status.has_alarm(AlarmType::Corrupt),
            ..ObservedUsage::default()
        };
        if observed.has_quota_alarm || observed.own.pays_to_defragment(observed.quota) {
            let listed = probes::in_time(own.etcd.members()).await?.members;
            let replies = probes::probe_others(clients, watched_member).await;
            let serving = || replies.iter().flatten().filter(|reply| reply.serves).map(usage);
            let others = listed.iter().map(|other| other.id).filter(|id| *id != observed.own.id);
            observed.others = others.map(|id| (id, serving().find(|usage| usage.id == id))).collect();
            observed.free = probes::disk(self.layout.etcd_directory(member)).await.free;
        }
        Some((own.etcd, observed))
    }
}

fn usage(reply: &Reply) -> Usage {
    let status = &reply.status;
    let id = reply.status.member_id();
    let size = status.db_size.unsigned_abs();
    let in_use = status.db_size_in_use.unsigned_abs();
    Usage { id, size, in_use, is_leader: status.leader == id }
}

async fn take_step(
    step: MaintenanceStep,
    member: Component,
    etcd: &Etcd,
    observed: &ObservedUsage,
    history: &mut MaintenanceHistory,
    pending_events: &PendingEvents,
) -> Result<()> {
    match step {
        MaintenanceStep::Nothing => return Ok(()),
        MaintenanceStep::Defragment => {}
        MaintenanceStep::Reclaim { .. } => {
            info!("{member} has reached its quota; dropping its history before revision {}", observed.revision);
            etcd.compact(observed.revision).await?;
        }
        MaintenanceStep::LiftAlarm => {
            if etcd.lift_alarms(AlarmType::Nospace).await? {
                let event = RepairEvent::of_quota_recovery(member, unix_time());
                info!("{}", event.message);
                pending_events.add(event);
            }
        }
    }
    history.tried(step, observed);
    if matches!(step, MaintenanceStep::Defragment | MaintenanceStep::Reclaim { defragments: true }) {
        info!("defragmenting {member}, which takes {} MiB", observed.own.size >> 20);
        etcd.defragment().await?;
        info!("defragmented {member}");
    }
    Ok(())
}
