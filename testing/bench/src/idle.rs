//! What a node takes while nothing happens.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_lab::Host;
use evenkeel_testkit::usage;

const SETTLING: Duration = Duration::from_secs(5);
const WINDOW: Duration = Duration::from_secs(15);

/// What all processes of one name take.
pub struct Idling {
    pub pss_mib: f64,
    pub percent_of_a_core: f64,
}

/// By process name, the CPU that is used in the window and the memory at its end.
pub fn watch(host: &Host) -> Result<BTreeMap<String, Idling>> {
    thread::sleep(SETTLING);
    let before = usage::processes(host)?;
    let start = Instant::now();
    thread::sleep(WINDOW);
    let mut after = usage::processes(host)?;
    let window = start.elapsed();
    for (pid, process) in &mut after {
        let earlier = before.get(pid).map(|earlier| earlier.usage.cpu).unwrap_or_default();
        process.usage.cpu = process.usage.cpu.saturating_sub(earlier);
    }
    let idling = usage::by_name(after.into_values()).into_iter().map(|(name, usage)| {
        (name, Idling { pss_mib: usage.pss_mib, percent_of_a_core: 100.0 * usage.cpu.div_duration_f64(window) })
    });
    Ok(idling.collect())
}
