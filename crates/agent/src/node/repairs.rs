//! Logs and counts this agent's repairs, which happen in many reconcilers and threads, and sends their Events.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use evenkeel_host::{set_aside, state};
use evenkeel_plan::node::{repair_events::RecentRepairs, repairs::Repair};
use tokio::{sync::Notify, time::sleep};
use tracing::{debug, warn};

use crate::{
    clients::SharedClients,
    kubernetes::events::{Delivery, NodeEvents},
    runtime::reconciler::{Fault, Reconciler, Report},
    unix_time,
};

const RESEND_INTERVAL: Duration = Duration::from_secs(2);

static COUNTS: [AtomicU32; Repair::ALL.len()] = [const { AtomicU32::new(0) }; Repair::ALL.len()];
static RECENT: LazyLock<Mutex<RecentRepairs>> = LazyLock::new(Mutex::default);
static REPORTED: Notify = Notify::const_new();

/// Logs and counts a repair, and queues its Event. The message says what was damaged and what was done.
pub fn report(repair: Repair, message: String) {
    warn!("{message}");
    COUNTS[repair as usize].fetch_add(1, Relaxed);
    recent().add(repair, message, unix_time());
    REPORTED.notify_one();
}

/// Keeps a copy of a file that is about to be written again. A lost file has none, and a full disk must not hold up
/// the repair.
pub fn keep_copy(path: &Path) {
    if path.is_file()
        && let Err(error) = state::locate().and_then(|layout| set_aside::keep_copy(&layout, path))
    {
        debug!("{error:#}");
    }
}

pub fn counts() -> BTreeMap<String, u32> {
    Repair::ALL.into_iter().map(|repair| (repair.to_string(), COUNTS[repair as usize].load(Relaxed))).collect()
}

fn recent() -> MutexGuard<'static, RecentRepairs> {
    RECENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct RepairEvents(pub SharedClients);

impl Reconciler for RepairEvents {
    /// The node's name and ID.
    type Input = (String, String);
    /// Warnings.
    type Output = Vec<String>;
    const DOING: &'static str = "sending the Events of repairs";
    const EVERY: Duration = Duration::from_secs(300);

    async fn run(&mut self, (node, node_id): &Self::Input, _: &Report<'_, Vec<String>>) -> Result<Vec<String>, Fault> {
        let Ok(clients) = self.0.get() else { return Ok(Vec::new()) };
        let events = NodeEvents { client: &clients.kube, node, node_id };
        let due = recent().due(unix_time());
        let mut warnings = Vec::new();
        for series in due {
            match events.send(&series.event, series.count, series.last_at).await {
                Delivery::Accepted => {}
                // It is not sent again, because a refusal can last for ever.
                Delivery::Refused(warning) => warnings = vec![warning],
                Delivery::Unanswered => break,
            }
            recent().mark_sent(&series, unix_time());
        }
        Ok(warnings)
    }

    async fn nudged(&mut self) {
        let has_unsent = recent().has_unsent();
        if has_unsent { sleep(RESEND_INTERVAL).await } else { REPORTED.notified().await }
    }
}
