//! `cargo xtask scale`.

use anyhow::Result;

use crate::{
    cargo::Built,
    machine,
    shell::{Run, as_root},
    supplies,
};

const MEASURER: &str = "evenkeel-scale";

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: both]
    #[arg(value_parser = ["overlay", "controller"])]
    parts: Vec<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::LAB, machine::BENCH])?;
        let built = Built::by("build", &["--release", "--package=evenkeel", "--package", MEASURER])?;
        let program = built.evenkeel()?;
        let bundle = supplies::bundle(&program)?;
        as_root(built.program(MEASURER)?).arg("measure").args([program, bundle]).args(self.parts).show()
    }
}
