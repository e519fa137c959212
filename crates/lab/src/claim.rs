//! Process ID files that count only while they are locked, so a stale or reused ID is never signalled.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Read, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{Errno, retry_on_intr},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

/// Vouches for a process until it is dropped: the holder itself, or a child that it has not reaped.
pub struct Claim(#[expect(dead_code, reason = "holds the lock")] File);

impl Claim {
    pub fn new(path: &Path, pid: u32) -> Result<Self> {
        let write = || -> std::io::Result<File> {
            let draft = path.with_extension("new");
            let mut file = File::create(&draft)?;
            file.lock()?;
            write!(file, "{pid}")?;
            fs::rename(draft, path)?;
            Ok(file)
        };
        write().map(Self).with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn is_held(path: &Path) -> Result<bool> {
    open(path)?.map_or(Ok(false), |file| is_locked(&file))
}

/// The ID that the file vouches for, if it still does.
pub fn pid(path: &Path) -> Result<Option<u32>> {
    let Some(mut file) = open(path)? else { return Ok(None) };
    if !is_locked(&file)? {
        return Ok(None);
    }
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    text.parse().map(Some).with_context(|| format!("{} is damaged", path.display()))
}

pub fn holder(path: &Path) -> Result<Option<Process>> {
    let Some(id) = pid(path)? else { return Ok(None) };
    let process = Process::open(id)?;
    // Still vouched for: the ID was not reused before it was opened.
    Ok(if pid(path)? == Some(id) { process } else { None })
}

fn open(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn is_locked(file: &File) -> Result<bool> {
    match file.try_lock_shared() {
        Ok(()) => Ok(file.unlock().map(|()| false)?),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

pub struct Process {
    pub pid: u32,
    handle: OwnedFd,
}

impl Process {
    pub fn open(pid: u32) -> Result<Option<Self>> {
        let Some(id) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return Ok(None) };
        match pidfd_open(id, PidfdFlags::empty()) {
            Ok(handle) => Ok(Some(Self { pid, handle })),
            Err(Errno::SRCH | Errno::INVAL) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot watch process {pid}")),
        }
    }

    pub fn proc(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.pid).into()
    }

    pub fn kill(&self) -> Result<()> {
        match pidfd_send_signal(&self.handle, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot kill process {}", self.pid)),
        }
    }
}

/// Blocks until one of the processes has ended.
pub fn wait_for_any(processes: &[&Process]) -> Result<()> {
    let mut handles: Vec<_> = processes.iter().map(|process| PollFd::new(&process.handle, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut handles, None))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_living_process_is_not_vouched_for_once_the_claim_is_gone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("keeper.pid");
        assert!(holder(&path).unwrap().is_none());
        let claim = Claim::new(&path, std::process::id()).unwrap();
        assert_eq!(holder(&path).unwrap().unwrap().pid, std::process::id());
        drop(claim);
        assert!(holder(&path).unwrap().is_none());
    }
}
