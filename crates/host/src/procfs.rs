//! What /proc says of the host's processes and settings.

use std::{
    fs,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_plan::{host::facts::Holder, node::reset::Running};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

/// The content of a small file without its final newline, or nothing if it cannot be read.
pub fn text(path: impl AsRef<Path>) -> String {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned()).unwrap_or_default()
}

pub fn pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub struct Stat {
    pub holder: Holder,
    pub parent: u32,
    /// In clock ticks since boot. With the pid, it names one process for good.
    pub started: u64,
    /// It has begun to exit, and may hold its files until its memory is freed.
    pub ending: bool,
}

/// Absent once the process has ended, even if nobody has waited for it.
pub fn stat(pid: u32) -> Option<Stat> {
    const PF_EXITING: u32 = 4;
    let line = text(format!("/proc/{pid}/stat"));
    // The name may itself hold spaces and brackets.
    let (name, rest) = line.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<_> = rest.split(' ').collect();
    let holder = Holder { pid, session: fields.get(3)?.parse().ok()?, name: name.into() };
    let ending = fields.get(6)?.parse::<u32>().ok()? & PF_EXITING != 0;
    let stat = Stat { holder, parent: fields.get(1)?.parse().ok()?, started: fields.get(19)?.parse().ok()?, ending };
    // A first thread that has ended reads as a zombie while the others run.
    (fields[0] != "Z" || fields[17] != "1").then_some(stat)
}

/// What a process runs. Absent once it has begun to end.
pub fn running(pid: u32) -> Option<Running> {
    let args = text(format!("/proc/{pid}/cmdline")).split_terminator('\0').map(String::from).collect();
    // Read last, so that the arguments were not those of a process that had ended.
    let binary = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    Some(Running { binary: binary.to_string_lossy().trim_end_matches(" (deleted)").into(), args })
}

/// The process is the host's own, and not one of a container or a lab host, which may have the same paths.
pub fn is_native(pid: u32) -> bool {
    ["pid", "net"].iter().all(|kind| {
        let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/{kind}")).ok();
        namespace(&pid.to_string()).is_some_and(|theirs| Some(theirs) == namespace("self"))
    })
}

pub fn exits_within(pidfd: &OwnedFd, timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        match poll(&mut [PollFd::new(pidfd, PollFlags::IN)], left.as_ref()) {
            Err(Errno::INTR) => {}
            ready => return ready == Ok(1),
        }
    }
}

/// One value of a file such as /proc/meminfo or /proc/self/status.
pub fn field(path: &str, name: &str) -> Option<String> {
    text(path).lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

fn sysctl_path(key: &str) -> PathBuf {
    Path::new("/proc/sys").join(key.replace('.', "/"))
}

pub fn sysctl(key: &str) -> Option<String> {
    Some(text(sysctl_path(key))).filter(|value| !value.is_empty())
}

pub fn set_sysctl(key: &str, value: &str) -> Result<()> {
    fs::write(sysctl_path(key), format!("{value}\n")).with_context(|| format!("cannot set {key} to {value}"))
}
