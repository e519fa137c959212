//! A process's OOM score and I/O priority.

use std::{fs, io, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};

use crate::procfs;

/// See ioprio_set(2).
const IOPRIO_WHO_PROCESS: libc::c_int = 1;
const IOPRIO_WHO_PGRP: libc::c_int = 2;
/// The lowest level of the real-time class. Unlike a level, a class also counts between cgroups.
const REAL_TIME_IO: libc::c_int = (1 << 13) | 7;
const IDLE_IO: libc::c_int = 3 << 13;

/// Lowering a score needs `CAP_SYS_RESOURCE`, which root lacks in many containers.
pub fn set_oom_score(pid: u32, score: i32) -> Result<()> {
    let path = format!("/proc/{pid}/oom_score_adj");
    let score = score.to_string();
    if procfs::text(&path) == score {
        return Ok(());
    }
    fs::write(&path, &score).with_context(|| format!("cannot set the OOM score {score}"))
}

/// Keeps the command's process from inheriting a protective OOM score.
#[allow(unsafe_code)]
pub fn drop_oom_protection(command: &mut Command) -> &mut Command {
    if !procfs::text("/proc/self/oom_score_adj").starts_with('-') {
        return command;
    }
    // SAFETY: the closure makes only raw system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| {
            let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
            // A process that keeps its protection is better than one that does not start.
            let _ = score.and_then(|score| rustix::io::write(score, b"0"));
            Ok(())
        })
    }
}

/// For every thread in the process group that `leader` leads. Later threads inherit it.
#[allow(unsafe_code)]
pub fn raise_io_priority(leader: u32) -> Result<()> {
    // SAFETY: the call takes only integers.
    let present = unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, leader) };
    if present == libc::c_long::from(REAL_TIME_IO) {
        return Ok(());
    }
    // SAFETY: the call takes only integers.
    let result = unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PGRP, leader, REAL_TIME_IO) };
    if result < 0 {
        return Err(io::Error::last_os_error()).context("cannot raise the I/O priority");
    }
    Ok(())
}

/// Does the work with the disk's leftover time, where its scheduler knows priorities.
#[allow(unsafe_code)]
pub fn with_idle_io<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the call takes only integers. 0 means the calling thread.
    let before = unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0) };
    // SAFETY: as above.
    let set = |priority: libc::c_long| unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, priority) };
    set(IDLE_IO.into());
    let result = work();
    // Some kernels report a default that they do not take back.
    if set(before) < 0 {
        set(0);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[allow(unsafe_code)]
    fn the_idle_priority_ends_with_the_work() {
        // SAFETY: the call takes only integers.
        let priority = || unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0) };
        let before = priority();
        assert_eq!(with_idle_io(priority), libc::c_long::from(IDLE_IO));
        assert_eq!(priority() == libc::c_long::from(IDLE_IO), before == libc::c_long::from(IDLE_IO));
    }
}
