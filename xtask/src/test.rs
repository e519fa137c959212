//! `cargo xtask test` and `cargo xtask env`.

use std::{path::PathBuf, process::Command, thread};

use anyhow::{Result, ensure};

use crate::{
    cargo::{self, Built},
    dist, machine, released,
    shell::{Run, quote, root_prefix},
    supplies::{self, BUNDLE_VARIABLE, OLDER_BUNDLE_VARIABLE, TOOLS_VARIABLE},
};

/// Names the directory with the packages of the binary under test.
const PACKAGES_VARIABLE: &str = "EVENKEEL_TEST_PACKAGES";
/// These test binaries boot lab hosts, so they need root and much of the machine.
const IN_THE_LAB: [&str; 2] = ["lab", "e2e"];
/// Its tests sit out the balancer's grace periods, and use next to no CPU.
const MOSTLY_WAITING: &str = "balancer";
/// Its long run would take six times as long with the planner as it is built for the other tests.
const SIMULATOR: &str = "simulator";
const OPTIMISED_PLANNER: &str = "--config=profile.dev.package.evenkeel-plan.opt-level=2";

#[derive(clap::Args)]
pub struct Args {
    /// Also run the long variations, which are marked #[ignore], and `dist --prove`
    #[arg(long)]
    all: bool,
    /// How many lab tests run at once [default: 2, or 1 on a single core]
    #[arg(long, short, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..))]
    jobs: Option<u8>,
    /// Test upstream's own binaries of this Kubernetes release or minor version; it needs the internet
    #[arg(long, value_name = "VERSION")]
    upstream: Option<String>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

type Environment = Vec<(&'static str, PathBuf)>;

fn prepare() -> Result<(Built, Environment)> {
    machine::install(&[machine::LAB, machine::TESTS, machine::DIST])?;
    let built = Built::by("test", &["--workspace", "--no-run"])?;
    let evenkeel = built.evenkeel()?;
    let packages = cargo::target().join("tmp/packages");
    dist::packages::pack_if_stale(&built, &packages)?;
    let environment = vec![
        (PACKAGES_VARIABLE, packages),
        (BUNDLE_VARIABLE, supplies::bundle(&evenkeel)?),
        (OLDER_BUNDLE_VARIABLE, supplies::older_bundle(&evenkeel)?),
        (supplies::OLDEST_BUNDLE_VARIABLE, supplies::oldest_bundle(&evenkeel)?),
        (TOOLS_VARIABLE, supplies::tools()?),
        (supplies::HELM_3_VARIABLE, supplies::helm_3()?),
        (crate::firewalls::VARIABLE, crate::firewalls::archive()?),
        (released::VARIABLE, released::binary()?),
    ];
    Ok((built, environment))
}

pub fn print_environment() -> Result<()> {
    for (name, value) in prepare()?.1 {
        println!("export {name}={}", quote(value));
    }
    Ok(())
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (built, mut environment) = prepare()?;
        if let Some(version) = &self.upstream {
            crate::upstream::put_under_test(crate::upstream::bundle(&built.evenkeel()?, version)?, &mut environment);
        }
        if let Some(filter) = &self.filter {
            let listed = self.cargo_test(&["--quiet".into()], &environment).arg("--list").read()?;
            ensure!(listed.lines().any(|line| line.ends_with(": test")), "no test has `{filter}` in its name");
        }
        let select = |name: &str| format!("--test={name}");
        let tests = built.integration_tests();
        let mut quick = vec!["--lib".into(), "--bins".into()];
        let is_quick = |name: &&&str| !IN_THE_LAB.contains(name) && ![MOSTLY_WAITING, SIMULATOR].contains(name);
        quick.extend(tests.iter().filter(is_quick).map(|name| select(name)));
        let mut waiting = self.cargo_test(&[select(MOSTLY_WAITING)], &environment);
        waiting.arg("--test-threads=8");
        let mut simulator = vec![select(SIMULATOR)];
        if self.all {
            simulator.push(OPTIMISED_PLANNER.into());
        }
        let mut suites = vec![
            ("unit", self.cargo_test(&quick, &environment)),
            (MOSTLY_WAITING, waiting),
            (SIMULATOR, self.cargo_test(&simulator, &environment)),
            ("documentation", self.cargo_test(&["--doc".into()], &environment)),
        ];

        if self.filter.is_none() {
            let mut actionlint = Command::new(supplies::actionlint()?);
            actionlint.current_dir(cargo::workspace());
            suites.push(("workflow", actionlint));
        }

        let cores = thread::available_parallelism().map_or(1, usize::from);
        let jobs = self.jobs.map_or(cores.min(2), usize::from);
        let prefix = root_prefix(&environment);
        // Only the test binary runs as root, so nothing in target/ comes to belong to root.
        let runner = format!("--config=target.'cfg(unix)'.runner={}", serde_json::to_string(&prefix)?);
        for name in IN_THE_LAB.into_iter().filter(|name| tests.contains(name)) {
            let mut options = vec![select(name)];
            if !prefix.is_empty() {
                options.push(runner.clone());
            }
            let mut command = self.cargo_test(&options, &environment);
            command.arg(format!("--test-threads={jobs}"));
            suites.push((name, command));
        }

        let failed: Vec<_> =
            suites.iter_mut().filter_map(|(name, suite)| suite.show().is_err().then_some(*name)).collect();
        ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
        if self.all && self.filter.is_none() { dist::Args { prove: true }.run() } else { Ok(()) }
    }

    fn cargo_test(&self, options: &[String], environment: &Environment) -> Command {
        let mut command = cargo::command("test");
        command.args(["--workspace", "--no-fail-fast"]).args(options).envs(environment.clone());
        command.arg("--").args(&self.filter).args(self.all.then_some("--include-ignored"));
        command
    }
}
