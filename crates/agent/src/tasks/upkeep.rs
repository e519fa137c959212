//! Defragments this node's etcd members, and gets them out of a full quota, as `plan::upkeep` says.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_config::Component;
use evenkeel_plan::{
    anchor::Notice,
    layout::Layout,
    upkeep::{self, Look, Memory, Step, Usage},
};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    anchor::{
        Kept, Watched,
        asking::{self, Reply},
    },
    events::Notices,
};
use crate::{
    clients::{Clients, SharedClients},
    etcd::{Etcd, api::AlarmType},
    worker::{Fault, Report, Task},
};

pub struct Upkeep {
    clients: SharedClients,
    layout: Layout,
    watched: watch::Receiver<Option<Watched>>,
    notices: Notices,
    began: Instant,
    memories: BTreeMap<Component, Memory>,
}

impl Task for Upkeep {
    type Input = ();
    type Output = Vec<String>;
    const DOING: &'static str = "looking after etcd's space";
    const EVERY: Duration = Duration::from_secs(4);

    async fn run(&mut self, (): &(), _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let watched = self.watched.borrow().clone();
        let Some((watched, clients)) = watched.zip(self.clients.get().ok()) else { return Ok(Vec::new()) };
        let mut warnings = Vec::new();
        for (&member, kept) in &watched.posts {
            let looked = self.look(&clients, member, kept).await;
            let memory = self.memories.entry(member).or_default();
            let Some((etcd, look)) = looked else {
                memory.rest();
                continue;
            };
            let step = upkeep::next_step(&look, memory);
            warnings.extend(upkeep::warning(member, &look, memory));
            if let Err(error) = take(step, member, &etcd, &look, memory, &self.notices).await {
                warn!("{member}: {error:#}");
            }
        }
        Ok(warnings)
    }
}

impl Upkeep {
    pub fn new(
        clients: SharedClients,
        layout: Layout,
        watched: watch::Receiver<Option<Watched>>,
        notices: Notices,
    ) -> Self {
        Self { clients, layout, watched, notices, began: Instant::now(), memories: BTreeMap::new() }
    }

    /// Absent while it has no quorum. The others are asked only if there can be something to do.
    async fn look(&self, clients: &Clients, member: Component, kept: &Kept) -> Option<(Etcd, Look)> {
        kept.lived.pid.filter(|_| !kept.paused && kept.holding.serves())?;
        let own = asking::ask(clients, kept, kept.client).await.filter(|own| own.serves)?;
        let mut look = Look {
            at: self.began.elapsed(),
            own: usage(&own),
            quota: kept.quota,
            revision: own.status.revision(),
            has_quota_alarm: own.status.has_alarm(AlarmType::Nospace),
            has_corruption_alarm: own.status.has_alarm(AlarmType::Corrupt),
            ..Look::default()
        };
        if look.has_quota_alarm || look.own.pays_to_defragment(look.quota) {
            let listed = asking::in_time(own.etcd.members()).await?.members;
            let replies = asking::ask_others(clients, kept).await;
            let serving = || replies.iter().flatten().filter(|reply| reply.serves).map(usage);
            let others = listed.iter().map(|other| other.id).filter(|id| *id != look.own.id);
            look.others = others.map(|id| (id, serving().find(|usage| usage.id == id))).collect();
            look.free = asking::disk(self.layout.etcd_folder(member)).await.free;
        }
        Some((own.etcd, look))
    }
}

fn usage(reply: &Reply) -> Usage {
    let (status, id) = (&reply.status, reply.status.member_id());
    let (size, in_use) = (status.db_size.unsigned_abs(), status.db_size_in_use.unsigned_abs());
    Usage { id, size, in_use, leads: status.leader == id }
}

async fn take(
    step: Step,
    member: Component,
    etcd: &Etcd,
    look: &Look,
    memory: &mut Memory,
    notices: &Notices,
) -> Result<()> {
    match step {
        Step::Nothing => return Ok(()),
        Step::Defragment => {}
        Step::Reclaim { .. } => {
            info!("{member} has reached its quota; dropping its history before revision {}", look.revision);
            etcd.compact(look.revision).await?;
        }
        Step::LiftAlarm => {
            if etcd.lift_alarms(AlarmType::Nospace).await? {
                let notice = Notice::of_quota_recovery(member, crate::unix_time());
                info!("{}", notice.message);
                notices.add(notice);
            }
        }
    }
    memory.tried(step, look);
    if matches!(step, Step::Defragment | Step::Reclaim { defragments: true }) {
        info!("defragmenting {member}, which takes {} MiB", look.own.size >> 20);
        etcd.defragment().await?;
        info!("defragmented {member}");
    }
    Ok(())
}
