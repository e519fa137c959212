//! Running a command inside a host.

use std::{
    env,
    ffi::OsStr,
    fs::File,
    io::{self, ErrorKind, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
};

use anyhow::{Context, Result};
use rustix::{fs::Mode, thread::move_into_link_name_space};

use crate::{cgroups, claim::Process, daemon, sys};

pub fn run(init: &Process, binary: &OsStr, args: &[impl AsRef<OsStr>]) -> Result<u8> {
    let namespace = |kind: &str| File::open(init.proc(&format!("ns/{kind}"))).context("the host has stopped");
    let joined = ["cgroup", "ipc", "uts", "net", "mnt"].into_iter().map(namespace).collect::<Result<_>>()?;
    let mut command = daemon::command(binary);
    command.args(args).env("HOME", "/root").env("USER", "root").env("LANG", "C.UTF-8");
    command.envs(["TERM", "NO_COLOR"].into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    sys::confine(&mut command, cgroups::procs_files(init)?, joined);
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // This process stays outside, so that it survives a power cut and reports it.
    move_into_link_name_space(namespace("pid")?.as_fd(), None).context("cannot enter the host")?;
    match sys::run_relaying_signals(&mut command) {
        Ok(status) => Ok(shell_status(status)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            let _ = writeln!(io::stderr(), "error: cannot run {} in the host: {error}", binary.display());
            Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
        }
        Err(error) => Err(error).with_context(|| format!("cannot run {} in the host", binary.display())),
    }
}

/// The status as a shell reports it.
pub fn shell_status(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(u8::MAX)
}
