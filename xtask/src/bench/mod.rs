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

use crate::{
    cargo::Built,
    machine,
    shell::{Run, as_root},
    supplies,
};

const BUNDLE_IN_HOST: &str = "/lab/assets.bundle";
const PATIENCE: Duration = Duration::from_secs(300);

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
        let kit = supplies::cache()?.join(format!("kubeadm-kit-{}", std::process::id()));
        let measure = || {
            fs::create_dir(&kit)?;
            kubeadm::stock(&kit, &bundle, &busybox)?;
            let mut measure = as_root(env::current_exe()?);
            measure.arg("measure").arg(self.runs.to_string()).args([&program, &bundle, &kit]).show()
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
            let (lab, host) = self.fresh_host()?;
            let ours = evenkeel::time_up(&host)?;
            if run == self.runs {
                figures.idle_pss_kib = evenkeel::idle_pss_kib(&host)?;
            }
            drop(lab);
            let (_lab, host) = self.fresh_host()?;
            let theirs = kubeadm::time_until_dns_answers(&host)?;
            eprintln!("run {run}: evenkeel {:.1} s, kubeadm {:.1} s", ours.as_secs_f64(), theirs.as_secs_f64());
            figures.evenkeel.push(ours);
            figures.kubeadm.push(theirs);
        }
        let (_lab, host) = self.fresh_host()?;
        figures.bad_flags = evenkeel::time_bad_flags(&host)?;
        print!("{}", figures.table());
        ensure!(figures.meet_all_goals(), "a goal was missed");
        Ok(())
    }

    fn fresh_host(&self) -> Result<(Lab, Host)> {
        let shares = vec![Share::read_only(&self.bundle, BUNDLE_IN_HOST), Share::read_only(&self.kit, kubeadm::KIT)];
        let lab = Lab::temporary(&self.program, &Spec { init: Init::Systemd, shares, ..Spec::default() })?;
        let host = lab.host(1)?;
        Ok((lab, host))
    }
}

/// Starts the clock once the preparations have reached the disk, so that neither side pays for them.
fn start_clock() -> Instant {
    rustix::fs::sync();
    Instant::now()
}
