//! Building the workspace.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::Run;

pub fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

pub fn target() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn command(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` sets these for xtask. Some build scripts watch them, and would run again after a plain `cargo`.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command.current_dir(workspace()).arg(subcommand);
    command
}

/// What one cargo command built.
pub struct Built(Vec<Value>);

impl Built {
    pub fn by(subcommand: &str, args: &[&str]) -> Result<Self> {
        let messages = command(subcommand).arg("--message-format=json-render-diagnostics").args(args).read()?;
        let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        Ok(Self(messages.filter(|message| message["reason"] == "compiler-artifact").collect()))
    }

    pub fn evenkeel(&self) -> Result<PathBuf> {
        self.binary("evenkeel")
    }

    pub fn binary(&self, name: &str) -> Result<PathBuf> {
        let is_it = |built: &&Value| built["target"]["name"] == name && built["profile"]["test"] == false;
        let path = self.0.iter().filter(is_it).find_map(|built| built["executable"].as_str());
        path.map(PathBuf::from).with_context(|| format!("cargo did not build {name}"))
    }

    /// Where the source of each crate is.
    pub fn package_directories(&self) -> BTreeSet<&Path> {
        self.0.iter().filter_map(|built| Path::new(built["manifest_path"].as_str()?).parent()).collect()
    }

    /// The names that `cargo test --test` takes.
    pub fn integration_tests(&self) -> Vec<&str> {
        let targets = self.0.iter().map(|built| &built["target"]).filter(|target| target["kind"][0] == "test");
        let mut names: Vec<_> = targets.filter_map(|target| target["name"].as_str()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}
