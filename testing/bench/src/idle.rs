//! What a node takes while nothing happens.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use evenkeel_lab::Host;
use evenkeel_testkit::usage;

use crate::{Setup, cluster, report::Row};

#[derive(Clone, Copy)]
pub struct Timing {
    settling: Duration,
    window: Duration,
}

pub const BRIEFLY: Timing = Timing { settling: Duration::from_secs(5), window: Duration::from_secs(15) };
/// The kernel counts in ticks of 10 ms, and one tick in this window is 0.017% of a core.
const CLOSELY: Timing = Timing { settling: Duration::from_secs(20), window: Duration::from_secs(60) };

/// What all processes of one name take.
pub struct Idling {
    pub pss_mib: f64,
    pub percent_of_a_core: f64,
}

/// It takes two nodes, because a node tests its way to the others.
pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let mut series = BTreeMap::<String, Vec<f64>>::new();
    for run in 1..=setup.runs_or(1) {
        eprintln!("idle, run {run}");
        let lab = setup.fresh_lab(2)?;
        let controller = lab.host(1)?;
        let worker = lab.host(2)?;
        cluster::form(&controller, &[], Some(&worker))?;
        let (of_controller, of_worker) = thread::scope(|scope| {
            let of_worker = scope.spawn(|| watch(&worker, CLOSELY));
            (watch(&controller, CLOSELY), of_worker.join())
        });
        let of_worker = of_worker.map_err(|_| anyhow!("the measurement of the worker panicked"))?;
        for (role, by_name) in [("controller", of_controller?), ("worker", of_worker?)] {
            let total = by_name.values().map(|idling| idling.percent_of_a_core).sum();
            series.entry(format!("idle {role}'s CPU")).or_default().push(total);
            for (name, idling) in by_name {
                series.entry(format!("idle {role}'s CPU: {name}")).or_default().push(idling.percent_of_a_core);
            }
        }
    }
    series.retain(|_, values| values.iter().any(|value| *value > 0.0));
    Ok(series.iter().map(|(name, values)| Row::median(name, values, " %")).collect())
}

/// By process name, the CPU that is used in the window and the memory at its end.
pub fn watch(host: &Host, timing: Timing) -> Result<BTreeMap<String, Idling>> {
    thread::sleep(timing.settling);
    let before = usage::processes(host)?;
    let start = Instant::now();
    thread::sleep(timing.window);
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
