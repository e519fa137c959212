//! What `cargo xtask bench` runs as root: the speed goals, each measured on fresh lab hosts.

mod answers;
mod bad_flag;
mod cluster;
mod failover;
mod floor;
mod formation;
mod idle;
mod interface;
mod join;
mod kubeadm;
mod load;
mod network_policy;
mod policy_load;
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
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use evenkeel_lab::{Init, Lab, Share, Spec};
use evenkeel_testkit::wait;

use crate::interface::Benchmark;

const BUNDLE_IN_HOST: &str = "/lab/assets.bundle";
/// Where a host sees the kit.
const KIT: &str = "/kit";
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Parser)]
struct Setup {
    binary: PathBuf,
    bundle: PathBuf,
    kit: PathBuf,
    benchmarks: Vec<Benchmark>,
    #[arg(long)]
    runs: Option<u16>,
    #[arg(long)]
    readings: Option<PathBuf>,
}

fn main() -> ExitCode {
    if let Err(error) = Setup::parse().measure() {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

impl Setup {
    fn measure(&self) -> Result<()> {
        let mut all_met = true;
        for benchmark in if self.benchmarks.is_empty() { Benchmark::value_variants() } else { &self.benchmarks } {
            let rows = match benchmark {
                Benchmark::Up => up::measure(self),
                Benchmark::Idle => idle::measure(self),
                Benchmark::Cluster => formation::measure(self),
                Benchmark::BadFlag => bad_flag::measure(self),
                Benchmark::Join => join::measure(self),
                Benchmark::Failover => failover::measure(self),
                Benchmark::Throughput => throughput::measure(self),
                Benchmark::NetworkPolicy => network_policy::measure(self),
                Benchmark::Repair => repair::measure(self),
                Benchmark::Upgrade => upgrade::measure(self),
                Benchmark::Render => render::measure(self),
            }?;
            for row in rows.iter() {
                println!("{row}");
            }
            all_met &= rows.iter().all(|row| row.is_met);
        }
        ensure!(all_met, "a goal was missed");
        Ok(())
    }

    fn runs_or(&self, default: u16) -> u16 {
        self.runs.unwrap_or(default)
    }

    fn fresh_lab(&self, hosts: u8) -> Result<Lab> {
        let shares = vec![Share::read_only(&self.bundle, BUNDLE_IN_HOST), Share::read_only(&self.kit, KIT)];
        Lab::temporary(&self.binary, &Spec { hosts, init: Init::Systemd, shares, ..Spec::default() })
    }
}

fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    wait::retry(what, TIMEOUT, attempt)
}

/// Starts the clock once the preparations have reached the disk, so that neither side pays for them.
fn start_clock() -> Instant {
    rustix::fs::sync();
    Instant::now()
}
