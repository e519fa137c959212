//! `cargo xtask bench`: the three speed goals, each measured in fresh lab hosts.

mod evenkeel;
mod image;
mod kubeadm;
mod report;

use std::{
    env, fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::{Host, Init, Lab, Share, Spec};

use crate::{cargo::Built, machine, shell::as_root, supplies};

const BUNDLE_IN_HOST: &str = "/lab/assets.bundle";
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// How often each of evenkeel and kubeadm brings up a cluster
    #[arg(long, value_name = "COUNT", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Measure this evenkeel, and build none
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::LAB, machine::BENCH])?;
        let program = match self.program {
            Some(path) => path.canonicalize().with_context(|| format!("cannot use {}", path.display()))?,
            None => Built::by("build", &["--release", "--package=evenkeel"])?.evenkeel()?,
        };
        let (bundle, busybox) = (supplies::bundle(&program)?, supplies::tools()?.join("busybox"));
        // Both sides run the very same programs: kubeadm's come out of the bundle too.
        let kit = supplies::cache()?.join("kubeadm-kit");
        // An interrupted run leaves it.
        let _ = fs::remove_dir_all(&kit);
        let measure = || {
            fs::create_dir(&kit)?;
            kubeadm::stock(&kit, &bundle, &busybox)?;
            let mut measure = as_root(env::current_exe()?);
            measure.arg("measure").arg(self.runs.to_string()).args([&program, &bundle, &kit]);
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
    runs: u16,
    program: PathBuf,
    bundle: PathBuf,
    kit: PathBuf,
}

impl Setup {
    pub fn measure(&self) -> Result<()> {
        let mut figures = report::Figures::default();
        // In turns, so that whatever else the machine does weighs on both.
        for run in 1..=self.runs {
            let timed = |name: &str, time: fn(&Host) -> Result<Duration>| -> Result<_> {
                let lab = self.fresh_lab()?;
                let taken = time(&lab.host(1)?)?;
                eprintln!("run {run}: {name} {:.1} s", taken.as_secs_f64());
                Ok((taken, lab))
            };
            figures.kubeadm.push(timed("kubeadm", kubeadm::time_until_dns_answers)?.0);
            let (taken, lab) = timed("evenkeel", evenkeel::time_up)?;
            figures.evenkeel.push(taken);
            if run == self.runs {
                figures.idle_pss_kib = evenkeel::idle_pss_kib(&lab.host(1)?)?;
            }
        }
        figures.bad_flags = evenkeel::time_bad_flags(&self.fresh_lab()?.host(1)?)?;
        print!("{}", figures.table());
        ensure!(figures.meet_all_goals(), "a goal was missed");
        Ok(())
    }

    fn fresh_lab(&self) -> Result<Lab> {
        let shares = vec![Share::read_only(&self.bundle, BUNDLE_IN_HOST), Share::read_only(&self.kit, kubeadm::KIT)];
        Lab::temporary(&self.program, &Spec { init: Init::Systemd, shares, ..Spec::default() })
    }
}

/// Starts the clock once the preparations have reached the disk, so that neither side pays for them.
fn start_clock() -> Instant {
    rustix::fs::sync();
    Instant::now()
}
