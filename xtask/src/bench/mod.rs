//! `cargo xtask bench`: the speed goals, each measured in fresh lab hosts.

mod answers;
mod bad_flag;
mod client;
mod cluster;
mod failover;
mod floor;
mod formation;
mod idle;
mod join;
mod kubeadm;
mod load;
mod readings;
mod reboot;
mod render;
mod repair;
mod report;
mod side;
mod throughput;
mod up;
mod upgrade;

use std::{
    env, fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use evenkeel_lab::{Init, Lab, Share, Spec};

use crate::{dist, machine, shell::as_root, supplies};

const BUNDLE_IN_HOST: &str = "/lab/assets.bundle";
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// One node against kubeadm's: its start, idle memory and CPU, API latency, the balancer, and a reboot
    Up,
    /// Three controllers and two workers from nothing, against kubeadm
    Cluster,
    /// How soon `up` reports a bad flag
    BadFlag,
    /// A controller's join against kubeadm's
    Join,
    /// The time until the API works again after a controller loses power
    Failover,
    /// Pod-to-pod TCP against a hand-made VXLAN link
    Throughput,
    /// From the corruption of an etcd member to three healthy voters
    Repair,
    /// The longest time for which the API is away during an upgrade of three controllers
    Upgrade,
    /// `site render` of 1,000 and of 10,000 documents
    Render,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    benchmarks: Vec<Benchmark>,
    /// How often each measurement is taken [default: 5 for up and cluster, 3 for join, 2 for failover, 9 for
    /// throughput, 2 for repair, 1 for upgrade, 5 for render]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    runs: Option<u16>,
    /// Measure this evenkeel, and build none
    #[arg(long = "program", value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Add the runs of up and cluster to those in this file, and judge them all
    #[arg(long, value_name = "FILE")]
    readings: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::LAB, machine::BENCH])?;
        let binary = dist::binary(self.binary)?;
        let bundle = supplies::default_bundle(&binary)?;
        let tools = supplies::tools()?;
        // Both sides run the very same binaries: kubeadm's come out of the bundle too.
        let kit = supplies::cache()?.join("kubeadm-kit");
        // An interrupted run leaves it.
        let _ = fs::remove_dir_all(&kit);
        let measure = || {
            fs::create_dir(&kit)?;
            kubeadm::stock(&kit, &bundle, &tools.join("busybox"))?;
            reboot::stock(&kit, &tools.join("busybox"))?;
            if self.benchmarks.is_empty() || self.benchmarks.contains(&Benchmark::Upgrade) {
                upgrade::stock(&kit, &supplies::older_bundle(&binary)?, &tools)?;
            }
            let mut measure = as_root(env::current_exe()?);
            measure.arg("measure").args([&binary, &bundle, &kit]).args(self.runs.map(|runs| format!("--runs={runs}")));
            measure.args(self.readings.iter().flat_map(|file| [Path::new("--readings"), file]));
            let chosen = self.benchmarks.iter().filter_map(Benchmark::to_possible_value);
            measure.args(chosen.map(|value| value.get_name().to_owned()));
            ensure!(measure.status().context("cannot run sudo")?.success(), "the benchmark did not pass");
            Ok(())
        };
        let measured = measure();
        let _ = fs::remove_dir_all(&kit);
        measured
    }
}

#[derive(clap::Args)]
pub struct Setup {
    binary: PathBuf,
    bundle: PathBuf,
    kit: PathBuf,
    benchmarks: Vec<Benchmark>,
    #[arg(long)]
    runs: Option<u16>,
    #[arg(long)]
    readings: Option<PathBuf>,
}

impl Setup {
    pub fn measure(&self) -> Result<()> {
        let mut all_met = true;
        for benchmark in if self.benchmarks.is_empty() { Benchmark::value_variants() } else { &self.benchmarks } {
            let rows = match benchmark {
                Benchmark::Up => up::measure(self),
                Benchmark::Cluster => formation::measure(self),
                Benchmark::BadFlag => bad_flag::measure(self),
                Benchmark::Join => join::measure(self),
                Benchmark::Failover => failover::measure(self),
                Benchmark::Throughput => throughput::measure(self),
                Benchmark::Repair => repair::measure(self),
                Benchmark::Upgrade => upgrade::measure(self),
                Benchmark::Render => render::measure(self),
            }?;
            rows.iter().for_each(|row| println!("{row}"));
            all_met &= rows.iter().all(|row| row.is_met);
        }
        ensure!(all_met, "a goal was missed");
        Ok(())
    }

    fn runs_or(&self, default: u16) -> u16 {
        self.runs.unwrap_or(default)
    }

    fn fresh_lab(&self, hosts: u8) -> Result<Lab> {
        let shares = vec![Share::read_only(&self.bundle, BUNDLE_IN_HOST), Share::read_only(&self.kit, kubeadm::KIT)];
        Lab::temporary(&self.binary, &Spec { hosts, init: Init::Systemd, shares, ..Spec::default() })
    }
}

/// Tries until it succeeds. On a clock, its pause counts against the side that needs it.
fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < TIMEOUT => thread::sleep(Duration::from_millis(100)),
            result => return result.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

/// Starts the clock once the preparations have reached the disk, so that neither side pays for them.
fn start_clock() -> Instant {
    rustix::fs::sync();
    Instant::now()
}
