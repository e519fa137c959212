//! Runs Helm in a private directory, which holds all of its input and output.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_plan::addons::helm::{self, PULLED, Pull};

use crate::{child::Child, files};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const PULL_TIMEOUT: Duration = Duration::from_secs(180);

/// Dropping it removes the directory.
pub struct Helm<'a> {
    binary: &'a Path,
    directory: PathBuf,
    environment: BTreeMap<String, String>,
    /// Helm is killed once this returns true.
    is_cancelled: &'a dyn Fn() -> bool,
}

#[derive(Debug, thiserror::Error)]
pub enum HelmError {
    /// Helm's own error message.
    #[error("{0}")]
    Reported(String),
    /// Helm timed out, was cancelled or died without a message, which says nothing about the chart.
    #[error("{0}")]
    Interrupted(String),
}

/// The outcome of a Helm command that could be started.
pub type HelmResult<T> = Result<T, HelmError>;

impl<'a> Helm<'a> {
    pub fn new(
        binary: &'a Path,
        directory: PathBuf,
        mut environment: BTreeMap<String, String>,
        is_cancelled: &'a dyn Fn() -> bool,
    ) -> Result<Self> {
        files::absent_as_none(fs::remove_dir_all(&directory))
            .with_context(|| format!("cannot clear {}", directory.display()))?;
        files::ensure_dir(&directory, 0o700)?;
        environment.insert("HOME".into(), directory.display().to_string());
        Ok(Self { binary, directory, environment, is_cancelled })
    }

    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        fs::write(self.directory.join(name), content)
            .with_context(|| format!("cannot write in {}", self.directory.display()))
    }

    /// Returns Helm's output.
    pub fn run(&self, args: &[String], timeout: Duration) -> Result<HelmResult<String>> {
        let log = self.directory.join("output");
        let began = Instant::now();
        let mut child = Child::spawn_with(self.binary, args, &self.environment, &self.directory, &log)?;
        while !child.has_ended()? {
            if began.elapsed() > timeout || (self.is_cancelled)() {
                let message = format!("i/o timeout: Helm has not ended within {} s", began.elapsed().as_secs());
                return Ok(Err(HelmError::Interrupted(message)));
            }
            thread::sleep(POLL_INTERVAL);
        }
        let status = child.wait()?;
        let output = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        if status.success() {
            return Ok(Ok(output));
        }
        let message = helm::complaint(&output);
        if message.is_empty() || status.code().is_none() {
            return Ok(Err(HelmError::Interrupted(format!("connection lost: Helm ended with {status}"))));
        }
        Ok(Err(HelmError::Reported(message)))
    }

    /// Returns the chart's archive.
    pub fn pull(&self, pull: &Pull) -> Result<HelmResult<Vec<u8>>> {
        for (name, content) in &pull.files {
            self.write(name, content.as_bytes())?;
        }
        files::ensure_dir(&self.directory.join(PULLED), 0o700)?;
        for command in &pull.commands {
            match self.run(command, PULL_TIMEOUT)? {
                Ok(output) if helm::has_failed_to_update(&output) => {
                    return Ok(Err(HelmError::Reported(helm::complaint(&output))));
                }
                Ok(_) => {}
                Err(error) => return Ok(Err(error)),
            }
        }
        let archive = fs::read_dir(self.directory.join(PULLED))?.next().context("Helm has pulled nothing")??;
        Ok(Ok(fs::read(archive.path())?))
    }
}

impl Drop for Helm<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}
