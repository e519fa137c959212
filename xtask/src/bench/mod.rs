//! `cargo xtask bench`: prepares what the benchmarks in `testing/bench` need, and runs them as root.

#[path = "../../../testing/bench/src/interface.rs"]
mod interface;
mod kit;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::interface::Benchmark;
use crate::{cargo::Built, dist, machine, shell::as_root, supplies};

const PACKAGE: &str = "evenkeel-bench";

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    benchmarks: Vec<Benchmark>,
    /// How often each measurement is taken [default: 5 for up and cluster, 3 for join, 2 for failover, 9 for
    /// throughput, 2 for repair, 1 for idle and upgrade, 5 for render]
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
        let bench = Built::by("build", &["--package", PACKAGE])?.binary(PACKAGE)?;
        let bundle = supplies::default_bundle(&binary)?;
        let tools = supplies::tools()?;
        // Both sides run the very same binaries: kubeadm's come out of the bundle too.
        let kit = supplies::cache()?.join("kubeadm-kit");
        // An interrupted run leaves it.
        let _ = fs::remove_dir_all(&kit);
        let measure = || {
            fs::create_dir(&kit)?;
            if self.benchmarks != [Benchmark::Idle] {
                kit::add_kubeadm(&kit, &bundle, &tools.join("busybox"))?;
                kit::add_web_image(&kit, &tools.join("busybox"))?;
            }
            if self.benchmarks.is_empty() || self.benchmarks.contains(&Benchmark::Upgrade) {
                kit::add_upgrade(&kit, &supplies::older_bundle(&binary)?, &tools)?;
            }
            let mut measure = as_root(&bench);
            measure.args([&binary, &bundle, &kit]).args(self.runs.map(|runs| format!("--runs={runs}")));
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
