//! Commands whose output is collected.

use std::{
    fmt,
    fs::{self, File},
    os::{fd::AsRawFd, unix::process::ExitStatusExt},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create},
    process::{Pid, Signal, kill_process},
};

use crate::{enter::shell_status, sys::RELAYED_KILL};

/// A command that runs in a host. Dropping this kills it, and waits until it is gone.
#[derive(Debug)]
pub struct Running {
    description: String,
    child: Child,
    // Files, because a pipe fills up, and stays open for as long as any process that the command left running.
    stdout: File,
    stderr: File,
}

impl Running {
    pub(crate) fn start(command: &mut Command, description: String) -> Result<Self> {
        let buffer = || -> Result<File> {
            let file = memfd_create("output", MemfdFlags::CLOEXEC)?;
            fcntl_setfl(&file, OFlags::APPEND)?;
            Ok(file.into())
        };
        let stdout = buffer()?;
        let stderr = buffer()?;
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot run {description}"))?;
        Ok(Self { description, child, stdout, stderr })
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    /// Sends HUP, INT, QUIT, TERM, USR1, USR2 or KILL, unless the command has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if !self.has_ended()? {
            kill_process(Pid::from_child(&self.child), if signal == Signal::KILL { RELAYED_KILL } else { signal })?;
        }
        Ok(())
    }

    pub fn wait(mut self) -> Result<Finished> {
        let ended = self.child.wait()?;
        let was_killed_before_its_start = ended.signal() == Some(RELAYED_KILL.as_raw());
        let ended = if was_killed_before_its_start { ExitStatus::from_raw(Signal::KILL.as_raw()) } else { ended };
        let status = shell_status(ended).into();
        Ok(Finished { description: self.description.clone(), status, stdout: self.stdout(), stderr: self.stderr() })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Opens the file anew, because its position is shared with the writer.
fn text(file: &File) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default()).into()
}

/// A command that has ended. It displays as the command, its status and all that it printed.
#[derive(Clone, Debug)]
pub struct Finished {
    description: String,
    /// 128 + N if signal N ended it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The standard output, or an error that tells everything if the status is not 0.
    pub fn success(self) -> Result<String> {
        ensure!(self.status == 0, "{self}");
        Ok(self.stdout)
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ended with status {}", self.description, self.status)?;
        let mut printed = [&self.stdout, &self.stderr].into_iter().filter(|text| !text.is_empty());
        printed.try_for_each(|text| write!(formatter, "\n{}", text.trim_end()))
    }
}
