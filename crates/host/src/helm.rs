//! Runs Helm in a private directory, which holds all that it is given and all that it leaves.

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

const LOOK_EVERY: Duration = Duration::from_millis(10);
const PULLS_WITHIN: Duration = Duration::from_secs(180);

/// The directory goes with it.
pub struct Helm<'a> {
    binary: &'a Path,
    directory: PathBuf,
    environment: BTreeMap<String, String>,
    /// Helm is killed once this says so.
    is_cancelled: &'a dyn Fn() -> bool,
}

/// The error is what Helm has said.
pub type Said<T> = Result<T, String>;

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

    /// Gives what it has printed.
    pub fn run(&self, args: &[String], timeout: Duration) -> Result<Said<String>> {
        let log = self.directory.join("output");
        let began = Instant::now();
        let mut child = Child::spawn_with(self.binary, args, &self.environment, &self.directory, &log)?;
        while !child.has_ended()? {
            if began.elapsed() > timeout || (self.is_cancelled)() {
                return Ok(Err(format!("i/o timeout: Helm has not ended within {} s", began.elapsed().as_secs())));
            }
            thread::sleep(LOOK_EVERY);
        }
        let status = child.wait()?;
        let output = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        Ok(match helm::complaint(&output) {
            _ if status.success() => Ok(output),
            nothing if nothing.is_empty() || status.code().is_none() => {
                Err(format!("connection lost: Helm ended with {status}"))
            }
            complaint => Err(complaint),
        })
    }

    /// Gives the chart's archive.
    pub fn pull(&self, pull: &Pull) -> Result<Said<Vec<u8>>> {
        pull.files.iter().try_for_each(|(name, content)| self.write(name, content.as_bytes()))?;
        files::ensure_dir(&self.directory.join(PULLED), 0o700)?;
        for command in &pull.commands {
            if let Err(complaint) = self.run(command, PULLS_WITHIN)? {
                return Ok(Err(complaint));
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
