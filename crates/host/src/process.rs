//! Processes that outlive whoever started them. Their identity is verified before they are signalled.

pub mod core_dumps;
pub mod priority;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::{fs::MetadataExt, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use evenkeel_plan::components::supervise::Exit;
use rustix::{
    fs::{MemfdFlags, Mode, OFlags},
    io::Errno,
    process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions},
};
use serde::{Deserialize, Serialize};

use crate::{files, logs, procfs};

/// How long a killed process may take to go. Only one that is stuck in the kernel takes longer.
const KILL_WAIT: Duration = Duration::from_secs(30);

/// The first line of a record. The second is the process's own `/proc/self/stat`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    format: u32,
    boot_id: String,
    fingerprint: String,
    log_offset: u64,
}

pub struct Launch<'a> {
    pub binary: &'a Path,
    pub args: &'a [String],
    /// The whole environment: nothing is inherited.
    pub env: &'a BTreeMap<String, String>,
    pub umask: u32,
    /// Pods inherit its limits, so it keeps the right to dump core.
    pub starts_pods: bool,
    /// Files in memory, which the process alone holds open.
    pub own_files: &'a [String],
    pub log: &'a Path,
    pub record: Option<&'a Path>,
    /// Tells whoever adopts the process what it was started with.
    pub fingerprint: &'a str,
}

#[derive(Debug)]
pub struct Process {
    pid: Pid,
    pidfd: OwnedFd,
    header: Header,
}

/// Shows whether a process that does not answer is still making progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity {
    pub cpu_ticks: u64,
    pub stopped: bool,
}

/// Starts a process in a session of its own, with its output appended to the log.
#[allow(unsafe_code)]
pub fn spawn(launch: &Launch) -> Result<Process> {
    let log = open_log(launch.log)?;
    let header = Header::new(launch.fingerprint, fs::metadata(launch.log).map_or(0, |found| found.len()))?;
    let record = launch.record.map(|path| header.begin_record(path)).transpose()?;
    let umask = Mode::from_raw_mode(launch.umask);
    let limit_core_dumps = if launch.starts_pods { core_dumps::allow } else { core_dumps::forbid };
    let mut own_files = Vec::new();
    for (index, content) in launch.own_files.iter().enumerate() {
        own_files.push(own_file(index, content)?);
    }
    let mut command = Command::new(launch.binary);
    command.args(launch.args).env_clear().envs(launch.env).current_dir("/");
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    priority::drop_oom_protection(&mut command);
    // The child completes its own record, so that no moment exists at which it runs and nobody knows.
    // SAFETY: the closure makes only raw system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            rustix::process::setsid()?;
            rustix::process::umask(umask);
            limit_core_dumps();
            // First, as one of those descriptors may be the record's.
            record.as_ref().map_or(Ok(()), append_own_stat)?;
            for (file, number) in &own_files {
                if libc::dup2(file.as_raw_fd(), *number) < 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            Ok(())
        });
    }
    let child = command.spawn().with_context(|| format!("cannot run {}", launch.binary.display()))?;
    let pid = Pid::from_child(&child);
    Ok(Process { pid, pidfd: rustix::process::pidfd_open(pid, PidfdFlags::empty())?, header })
}

/// Returns a file in memory, and the descriptor that it gets in the child. Until then its descriptor is above all of
/// those, so that none overwrites another.
fn own_file(index: usize, content: &str) -> Result<(OwnedFd, RawFd)> {
    let mut file = File::from(rustix::fs::memfd_create("evenkeel", MemfdFlags::CLOEXEC)?);
    rustix::fs::fchmod(&file, Mode::from_raw_mode(0o600))?;
    file.write_all(content.as_bytes())?;
    let number = RawFd::try_from(evenkeel_plan::components::render::own_file(index))?;
    Ok((rustix::io::fcntl_dupfd_cloexec(file, number + 100)?, number))
}

/// A process runs without its log if the disk takes no writes, as it would go on running if that happened later.
fn open_log(path: &Path) -> Result<File> {
    let opened = logs::open(path).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::ROFS | Errno::NOSPC | Errno::DQUOT | Errno::IO) => File::options().write(true).open("/dev/null"),
        _ => Err(error),
    });
    opened.with_context(|| format!("cannot open {}", path.display()))
}

/// Writes the record of the calling process.
pub fn record_self(path: &Path) -> Result<()> {
    let line = serde_json::to_string(&Header::new("", 0)?)?;
    // In one step: whoever started this process may be watching the record, and takes half of one for an exit.
    files::replace(path, 0o600, |file| writeln!(file, "{line}").and_then(|()| append_own_stat(file)))
}

fn append_own_stat(record: &File) -> io::Result<()> {
    let stat = rustix::fs::open(c"/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let mut buffer = [0; 2048];
    let length = rustix::io::read(&stat, &mut buffer)?;
    rustix::io::write(record, &buffer[..length])?;
    Ok(())
}

/// The process that the record describes, if that very process still runs.
pub fn recorded(path: &Path) -> Result<Option<Process>> {
    let Some(bytes) = files::read_if_present(path)? else { return Ok(None) };
    let text = String::from_utf8_lossy(&bytes);
    let Some((header, stat)) = text.split_once('\n') else { return Ok(None) };
    let (Ok(header), Some(then)) = (serde_json::from_str::<Header>(header), Stat::parse(stat)) else { return Ok(None) };
    if header.boot_id != boot_id()? {
        return Ok(None);
    }
    // The pidfd is opened before the start time is compared, so that the comparison is about the process behind the
    // pidfd.
    let pidfd = match rustix::process::pidfd_open(then.pid, PidfdFlags::empty()) {
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
        opened => opened.context("cannot open a handle on a process; Linux 5.4 or later is needed")?,
    };
    let process = Process { pid: then.pid, pidfd, header };
    let same = Stat::of(then.pid).is_some_and(|now| now.start_ticks == then.start_ticks);
    Ok((same && process.is_running()).then_some(process))
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    pub fn fingerprint(&self) -> &str {
        &self.header.fingerprint
    }

    /// Where this process's lines begin in its log.
    pub fn log_offset(&self) -> u64 {
        self.header.log_offset
    }

    pub fn is_running(&self) -> bool {
        !self.exits_within(Duration::ZERO)
    }

    /// Whether its binary is this very file, and not one that the file has replaced.
    pub fn runs(&self, binary: &Path) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        identity(format!("/proc/{}/exe", self.pid()).as_ref()) == identity(binary)
    }

    pub fn activity(&self) -> Option<Activity> {
        Stat::of(self.pid).map(|stat| stat.activity)
    }

    pub fn exits_within(&self, limit: Duration) -> bool {
        procfs::exits_within(&self.pidfd, limit)
    }

    /// Asks the process to end, and kills it once the grace has passed.
    pub fn stop(&self, grace: Duration) -> Result<()> {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        if !self.exits_within(grace) {
            self.signal(Signal::KILL);
        }
        if !self.exits_within(KILL_WAIT) {
            bail!("process {} does not end although it was killed; `dmesg` may show a stuck disk", self.pid());
        }
        Ok(())
    }

    /// A process group's ID cannot be reused while its group leader lives, and the group holds a wrapper script's
    /// children.
    fn signal(&self, signal: Signal) {
        if self.is_running() && rustix::process::kill_process_group(self.pid, signal).is_err() {
            let _ = rustix::process::pidfd_send_signal(&self.pidfd, signal);
        }
    }

    /// Call as soon as the process has exited. It also ends what the process left in its group.
    pub fn collect(&self) -> Exit {
        let wait = |options| rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        // An adopted process gives no status, and its number may already be another's.
        let Ok(Some(status)) = wait(options | WaitIdOptions::NOWAIT) else { return Exit::Unknown };
        let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        let _ = wait(options);
        status
            .exit_status()
            .map(Exit::Status)
            .or(status.terminating_signal().map(Exit::Signal))
            .unwrap_or(Exit::Unknown)
    }
}

impl Header {
    fn new(fingerprint: &str, log_offset: u64) -> Result<Self> {
        Ok(Self { format: 1, boot_id: boot_id()?, fingerprint: fingerprint.into(), log_offset })
    }

    fn begin_record(&self, path: &Path) -> Result<File> {
        let line = serde_json::to_string(self)?;
        files::replace(path, 0o600, |file| writeln!(file, "{line}"))?;
        open_log(path)
    }
}

fn boot_id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?.trim().into())
}

struct Stat {
    pid: Pid,
    start_ticks: u64,
    activity: Activity,
}

impl Stat {
    fn of(pid: Pid) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?))
    }

    /// The name in brackets can hold anything, so fields are counted from the last bracket. See proc_pid_stat(5).
    fn parse(text: &str) -> Option<Self> {
        let pid = text.split_once(' ')?.0.parse().ok().filter(|pid| *pid > 1).and_then(Pid::from_raw)?;
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let stopped = matches!(*fields.first()?, "T" | "t");
        let activity = Activity { cpu_ticks: number(14)?.saturating_add(number(15)?), stopped };
        Some(Self { pid, start_ticks: number(22)?, activity })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn shell(dir: &Path, script: &str) -> Process {
        spawn(&Launch {
            binary: Path::new("/bin/sh"),
            args: &["-c".into(), script.into()],
            env: &BTreeMap::from([("PATH".into(), "/usr/bin:/bin".into())]),
            umask: 0o022,
            starts_pods: false,
            own_files: &[],
            log: &dir.join("log"),
            record: Some(&dir.join("record")),
            fingerprint: "abc",
        })
        .unwrap()
    }

    #[test]
    fn a_running_process_is_found_again_and_a_stopped_one_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let started = shell(dir.path(), "exec sleep 60");
        let found = recorded(&dir.path().join("record")).unwrap().unwrap();
        assert_eq!((found.pid(), found.fingerprint()), (started.pid(), "abc"));
        found.stop(LONG).unwrap();
        assert!(recorded(&dir.path().join("record")).unwrap().is_none());
        assert_eq!(started.collect(), Exit::Signal(15));
    }

    #[test]
    fn output_and_status_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("log"), "old\n").unwrap();
        let process = shell(dir.path(), "echo out; umask >&2; ulimit -c; exit 3");
        assert!(process.exits_within(LONG));
        assert_eq!((process.collect(), process.log_offset()), (Exit::Status(3), 4));
        assert_eq!(fs::read_to_string(dir.path().join("log")).unwrap(), "old\nout\n0022\n0\n");
    }

    #[test]
    fn another_process_with_the_same_number_or_a_damaged_record_is_not_ours() {
        let dir = tempfile::tempdir().unwrap();
        let process = shell(dir.path(), "exec sleep 60");
        let path = dir.path().join("record");
        let record = fs::read_to_string(&path).unwrap();
        let start = Stat::of(process.pid).unwrap().start_ticks;
        let other_start = record.replace(&format!(" {start} "), " 1 ");
        let other_boot = record.replace(&boot_id().unwrap(), "earlier");
        for text in [&other_start, &other_boot, &record[..record.find('\n').unwrap() + 9], "", "\n"] {
            fs::write(&path, text).unwrap();
            assert!(recorded(&path).unwrap().is_none(), "{text}");
        }
        process.stop(Duration::ZERO).unwrap();
    }
}
