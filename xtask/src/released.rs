//! The released evenkeel, which the tests upgrade from.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{
    cargo,
    shell::Run,
    supplies::{cached, given},
};

pub const VARIABLE: &str = "EVENKEEL_TEST_RELEASED";
const COMMIT: &str = "0be4f15";

/// Built once from the repository's history, and then kept in the cache.
pub fn binary() -> Result<PathBuf> {
    if let Some(binary) = given(VARIABLE)? {
        return Ok(binary);
    }
    cached(&format!("evenkeel-{COMMIT}"), |scratch| {
        let archive = scratch.join("source.tar");
        let mut git = Command::new("git");
        git.args(["archive", COMMIT, "--output"]).arg(&archive).current_dir(cargo::workspace());
        git.run().with_context(|| {
            format!("this clone lacks the released commit {COMMIT}; run `git fetch --unshallow`, or set {VARIABLE}")
        })?;
        Command::new("tar").arg("-xf").arg(&archive).current_dir(scratch).run()?;

        // Not our own target directory: cargo would take each tree's crates for the other's.
        let target = scratch.join("target");
        let mut build = cargo::command("build");
        build.args(["--locked", "--package", "evenkeel", "--target-dir"]).arg(&target);
        build.env("CARGO_INCREMENTAL", "0").current_dir(scratch).run()?;
        let binary = scratch.join("evenkeel");
        fs::copy(target.join("debug/evenkeel"), &binary)?;
        Ok(binary)
    })
}
