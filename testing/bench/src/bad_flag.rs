//! How soon `up` reports a component that exits on a flag that it does not know.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::Host;

use crate::{
    Setup,
    cluster::{UP, fetch_assets},
    report::{Limit, Row},
};

const COMPONENTS: [&str; 7] =
    ["etcd", "containerd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let delays = time_bad_flags(&setup.fresh_lab(1)?.host(1)?)?;
    let (component, delay) = delays.into_iter().max_by_key(|(_, delay)| *delay).unwrap_or_default();
    let slowest = format!("slowest report of a bad flag ({component})");
    Ok(vec![Row::goal(&slowest, delay.as_secs_f64(), " s", Limit::AtMost(2.0))])
}

/// For each component in turn, the time from its exit on a flag that it does not know to the exit of `up`.
fn time_bad_flags(host: &Host) -> Result<Vec<(&'static str, Duration)>> {
    fetch_assets(host)?;
    COMPONENTS.into_iter().map(|component| Ok((component, time_bad_flag(host, component)?))).collect()
}

fn time_bad_flag(host: &Host, component: &str) -> Result<Duration> {
    let flag = format!("--no-such-flag-of-{component}");
    host.write("/root/cluster.yaml", format!("components:\n  {component}:\n    args: {{{flag}: x}}\n"))?;
    let proc = host.path("/proc");
    let mut up = host.spawn([&UP[..], &["-c", "cluster.yaml"]].concat())?;
    // The first process with the flag, and when it was last seen alive. Sampling can only make the delay look longer.
    let mut seen: Option<(PathBuf, Instant)> = None;
    while !up.has_ended()? {
        let now = Instant::now();
        match &mut seen {
            Some((process, alive)) if has_flag(process, &flag) => *alive = now,
            Some(_) => {}
            None => {
                let mut processes = fs::read_dir(&proc)?.flatten().map(|entry| entry.path());
                seen = processes.find(|process| has_flag(process, &flag)).map(|process| (process, now));
            }
        }
        thread::sleep(Duration::from_millis(2));
    }
    let delay = seen.map(|(_, alive)| alive.elapsed());
    let up = up.wait()?;
    ensure!(up.status == 1 && up.stderr.contains(&flag), "`up` did not report the bad flag: {up}");
    let delay = delay.with_context(|| format!("{component} was never seen running: {up}"))?;
    eprintln!("bad flag on {component}: reported {:.2} s after its exit", delay.as_secs_f64());
    Ok(delay)
}

/// A process that has exited has no arguments, reaped or not.
fn has_flag(process: &Path, flag: &str) -> bool {
    let arguments = fs::read(process.join("cmdline")).unwrap_or_default();
    arguments.split(|byte| *byte == 0).any(|argument| argument.starts_with(flag.as_bytes()))
}
