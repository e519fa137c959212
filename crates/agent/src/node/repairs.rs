//! Counts this agent's repairs, which happen in many reconcilers and threads.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use evenkeel_plan::node::repairs::Repair;
use tracing::warn;

static COUNTS: [AtomicU32; Repair::ALL.len()] = [const { AtomicU32::new(0) }; Repair::ALL.len()];

pub fn count(repair: Repair) {
    COUNTS[repair as usize].fetch_add(1, Relaxed);
}

/// Logs and counts a repair. The message says what was damaged and what was done.
pub fn report(repair: Repair, message: String) {
    warn!("{message}");
    count(repair);
}

pub fn counts() -> BTreeMap<String, u32> {
    Repair::ALL.into_iter().map(|repair| (repair.to_string(), COUNTS[repair as usize].load(Relaxed))).collect()
}
