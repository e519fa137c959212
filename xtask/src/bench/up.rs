//! One node: `up` against kubeadm, the report of a bad flag, and the idle agent. All is observed from outside.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::Host;

use super::{
    Setup,
    cluster::{UP, fetch_assets, json},
    kubeadm,
    report::{Limit, Row, median},
    start_clock,
};

const COMPONENTS: [&str; 7] =
    ["etcd", "containerd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];
const IDLE_SECONDS: u32 = 60;

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let (runs, mut ours, mut theirs, mut pss_kib) = (setup.runs_or(5), Vec::new(), Vec::new(), 0);
    // In turns, so that whatever else the machine does weighs on both.
    for run in 1..=runs {
        let peer = kubeadm::time_until_dns_answers(&setup.fresh_lab(1)?.host(1)?)?.as_secs_f64();
        let lab = setup.fresh_lab(1)?;
        let own = time_up(&lab.host(1)?)?.as_secs_f64();
        eprintln!("up, run {run}: evenkeel {own:.1} s, kubeadm {peer:.1} s");
        ours.push(own);
        theirs.push(peer);
        if run == runs {
            pss_kib = idle_pss_kib(&lab.host(1)?)?;
        }
    }
    let delays = time_bad_flags(&setup.fresh_lab(1)?.host(1)?)?;
    let (component, delay) = delays.into_iter().max_by_key(|(_, delay)| *delay).unwrap_or_default();
    let slowest = format!("slowest report of a bad flag ({component})");
    Ok(vec![
        Row::median("evenkeel up", &ours, " s"),
        Row::median("kubeadm init, until cluster DNS answers", &theirs, " s"),
        Row::goal("up against kubeadm", median(&ours) / median(&theirs), "", Limit::AtMost(0.6)),
        Row::goal(&slowest, delay.as_secs_f64(), " s", Limit::AtMost(2.0)),
        Row::goal("idle agent's PSS", pss_kib as f64 / 1024.0, " MiB", Limit::Under(25.0)),
    ])
}

fn time_up(host: &Host) -> Result<Duration> {
    fetch_assets(host)?;
    let start = start_clock();
    host.run(UP)?.success()?;
    Ok(start.elapsed())
}

/// The highest reading in the minute after `up`.
fn idle_pss_kib(host: &Host) -> Result<u64> {
    let status = json(host, "evenkeel status -o json")?;
    let pid = status["agent"]["pid"].as_u64().context("`status` names no agent")?;
    let read = |highest: u64, _| {
        thread::sleep(Duration::from_secs(1));
        let rollup = host.read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
        let pss = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse().ok());
        Ok(highest.max(pss.context("the kernel reports no PSS")?))
    };
    (0..IDLE_SECONDS).try_fold(0, read)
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
