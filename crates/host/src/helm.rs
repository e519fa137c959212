//! Runs Helm in a private folder, which holds all that it is given and all that it leaves.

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

/// The folder goes with it.
pub struct Helm<'a> {
    program: &'a Path,
    folder: PathBuf,
    environment: BTreeMap<String, String>,
    /// Helm is killed once this says so.
    is_cancelled: &'a dyn Fn() -> bool,
}

/// The error is what Helm has said.
pub type Said<T> = Result<T, String>;

impl<'a> Helm<'a> {
    pub fn new(
        program: &'a Path,
        folder: PathBuf,
        mut environment: BTreeMap<String, String>,
        is_cancelled: &'a dyn Fn() -> bool,
    ) -> Result<Self> {
        files::absent_as_none(fs::remove_dir_all(&folder))
            .with_context(|| format!("cannot clear {}", folder.display()))?;
        files::ensure_dir(&folder, 0o700)?;
        environment.insert("HOME".into(), folder.display().to_string());
        Ok(Self { program, folder, environment, is_cancelled })
    }

    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        fs::write(self.folder.join(name), content).with_context(|| format!("cannot write in {}", self.folder.display()))
    }

    /// Gives what it has printed.
    pub fn run(&self, args: &[String], patience: Duration) -> Result<Said<String>> {
        let (log, began) = (self.folder.join("output"), Instant::now());
        let mut child = Child::spawn_with(self.program, args, &self.environment, &self.folder, &log)?;
        while !child.has_ended()? {
            if began.elapsed() > patience || (self.is_cancelled)() {
                return Ok(Err(format!("i/o timeout: Helm has not ended within {} s", began.elapsed().as_secs())));
            }
            thread::sleep(LOOK_EVERY);
        }
        let (status, output) = (child.wait()?, String::from_utf8_lossy(&fs::read(&log)?).into_owned());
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
        files::ensure_dir(&self.folder.join(PULLED), 0o700)?;
        for command in &pull.commands {
            if let Err(complaint) = self.run(command, PULLS_WITHIN)? {
                return Ok(Err(complaint));
            }
        }
        let archive = fs::read_dir(self.folder.join(PULLED))?.next().context("Helm has pulled nothing")??;
        Ok(Ok(fs::read(archive.path())?))
    }
}

impl Drop for Helm<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
