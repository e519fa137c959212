//! `cargo xtask scale`.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    cargo::Built,
    dist, machine,
    shell::{Run, as_root},
    supplies,
};

const MEASURER: &str = "evenkeel-scale";

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: both]
    #[arg(value_parser = ["overlay", "controller"])]
    parts: Vec<String>,
    /// Measure this evenkeel, and build none
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::LAB, machine::BENCH])?;
        let program = dist::program(self.program)?;
        let built = Built::by("build", &["--release", "--package", MEASURER])?;
        let bundle = supplies::default_bundle(&program)?;
        as_root(built.program(MEASURER)?).arg("measure").args([program, bundle]).args(self.parts).show()
    }
}
