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
    #[arg(long = "program", value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::LAB, machine::BENCH])?;
        let binary = dist::binary(self.binary)?;
        let built = Built::by("build", &["--release", "--package", MEASURER])?;
        let bundle = supplies::default_bundle(&binary)?;
        as_root(built.binary(MEASURER)?).arg("measure").args([binary, bundle]).args(self.parts).show()
    }
}
