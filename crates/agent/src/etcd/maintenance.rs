//! Defragments this node's etcd members, and gets them out of a full quota, as `plan::etcd_maintenance` says.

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
    events::Notices,
    health::{
        Kept, Watched,
        probes::{self, Reply},
    },
};
use crate::{
    clients::{
        Clients, SharedClients,
        etcd::{Etcd, api::AlarmType},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct EtcdMaintenance {
    clients: SharedClients,
    layout: Layout,
    watched: watch::Receiver<Option<Watched>>,
    notices: Notices,
    began: Instant,
    memories: BTreeMap<Component, MaintenanceHistory>,
}

impl Reconciler for EtcdMaintenance {
    type Input = ();
    type Output = Vec<String>;
    const DOING: &'static str = "looking after etcd's space";
    const EVERY: Duration = Duration::from_secs(4);

    async fn run(&mut self, (): &(), _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let watched = self.watched.borrow().clone();
        let Some((watched, clients)) = watched.zip(self.clients.get().ok()) else { return Ok(Vec::new()) };
        let mut warnings = Vec::new();
        for (&member, kept) in &watched.etcd_members {
            let looked = self.look(&clients, member, kept).await;
            let memory = self.memories.entry(member).or_default();
            let Some((etcd, look)) = looked else {
                memory.rest();
                continue;
            };
            let step = maintenance::next_step(&look, memory);
            warnings.extend(maintenance::warning(member, &look, memory));
            if let Err(error) = take(step, member, &etcd, &look, memory, &self.notices).await {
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
        watched: watch::Receiver<Option<Watched>>,
        notices: Notices,
    ) -> Self {
        Self { clients, layout, watched, notices, began: Instant::now(), memories: BTreeMap::new() }
    }

    /// Absent while it has no quorum. The others are asked only if there can be something to do.
    async fn look(&self, clients: &Clients, member: Component, kept: &Kept) -> Option<(Etcd, ObservedUsage)> {
        kept.lived.pid.filter(|_| !kept.paused && kept.local_member.serves())?;
        let own = probes::ask(clients, kept, kept.client).await.filter(|own| own.serves)?;
        let mut look = ObservedUsage {
            at: self.began.elapsed(),
            own: usage(&own),
            quota: kept.quota,
            revision: own.status.revision(),
            has_quota_alarm: own.status.has_alarm(AlarmType::Nospace),
            has_corruption_alarm: own.status.has_alarm(AlarmType::Corrupt),
            ..ObservedUsage::default()
        };
        if look.has_quota_alarm || look.own.pays_to_defragment(look.quota) {
            let listed = probes::in_time(own.etcd.members()).await?.members;
            let replies = probes::ask_others(clients, kept).await;
            let serving = || replies.iter().flatten().filter(|reply| reply.serves).map(usage);
            let others = listed.iter().map(|other| other.id).filter(|id| *id != look.own.id);
            look.others = others.map(|id| (id, serving().find(|usage| usage.id == id))).collect();
            look.free = probes::disk(self.layout.etcd_directory(member)).await.free;
        }
        Some((own.etcd, look))
    }
}

fn usage(reply: &Reply) -> Usage {
    let status = &reply.status;
    let id = reply.status.member_id();
    let size = status.db_size.unsigned_abs();
    let in_use = status.db_size_in_use.unsigned_abs();
    Usage { id, size, in_use, known_addresses: status.leader == id }
}

async fn take(
    step: MaintenanceStep,
    member: Component,
    etcd: &Etcd,
    look: &ObservedUsage,
    memory: &mut MaintenanceHistory,
    notices: &Notices,
) -> Result<()> {
    match step {
        MaintenanceStep::Nothing => return Ok(()),
        MaintenanceStep::Defragment => {}
        MaintenanceStep::Reclaim { .. } => {
            info!("{member} has reached its quota; dropping its history before revision {}", look.revision);
            etcd.compact(look.revision).await?;
        }
        MaintenanceStep::LiftAlarm => {
            if etcd.lift_alarms(AlarmType::Nospace).await? {
                let notice = RepairEvent::of_quota_recovery(member, crate::unix_time());
                info!("{}", notice.message);
                notices.add(notice);
            }
        }
    }
    memory.tried(step, look);
    if matches!(step, MaintenanceStep::Defragment | MaintenanceStep::Reclaim { defragments: true }) {
        info!("defragmenting {member}, which takes {} MiB", look.own.size >> 20);
        etcd.defragment().await?;
        info!("defragmented {member}");
    }
    Ok(())
}
