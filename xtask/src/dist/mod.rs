//! `cargo xtask dist`: the static binary, as a tarball, a Debian package and an RPM.

mod notices;
pub mod packages;
mod proof;
mod rpm_package;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    cargo::{self, Built},
    machine, supplies,
};

#[derive(clap::Args)]
pub struct Args {
    /// Then install each package, and the last commit by `cargo install --git`, on blank lab hosts, and run `up` there
    #[arg(long)]
    pub prove: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::DIST])?;
        let built = release()?;
        let directory = cargo::target().join("dist");
        packages::pack(&built, &directory)?;
        for entry in fs::read_dir(&directory)? {
            println!("{}", entry?.path().display());
        }
        if self.prove {
            let binary = built.evenkeel()?;
            proof::install_each(&binary, &supplies::bundle(&binary)?, &directory)?;
        }
        Ok(())
    }
}

/// Only the last link differs from a plain release build, so the two share all else.
fn release() -> Result<Built> {
    let evenkeel = ["--locked", "--release", "--package=evenkeel", "--bin=evenkeel"];
    Built::by("rustc", &[&evenkeel[..], &["--", "-Ctarget-feature=+crt-static"]].concat())
}

/// The binary to measure or to try: the given one, or else the one that is shipped.
pub fn binary(given: Option<PathBuf>) -> Result<PathBuf> {
    match given {
        Some(path) => path.canonicalize().with_context(|| format!("cannot use {}", path.display())),
        None => release()?.evenkeel(),
    }
}
