//! Runs the host's own programs, such as `nft` and `systemctl`.

use std::{
    env,
    fs::File,
    io::{Read, Seek, Write},
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use evenkeel_api::layout::SYSTEM_PATH;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, PidfdFlags, pidfd_open},
};

use crate::{process::priority, procfs, selinux};

/// Longer than systemd waits for a unit, so that its own verdict comes first.
const TIMEOUT: Duration = Duration::from_secs(120);

pub fn find(name: &str) -> Option<PathBuf> {
    let own = env::var_os("PATH").unwrap_or_default();
    // `su` and cron leave the system's directories out of PATH.
    let directories = env::split_paths(&own).chain(env::split_paths(SYSTEM_PATH));
    directories
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// Returns the program's stdout. An error holds the command and its stderr.
pub fn run(name: &str, args: &[&str]) -> Result<String> {
    feed(name, args, "")
}

pub fn feed(name: &str, args: &[&str], input: &str) -> Result<String> {
    let output = attempt(name, args, input, TIMEOUT);
    output.and_then(Output::success).with_context(|| format!("`{name} {}` failed", args.join(" ")))
}

pub struct Output {
    pub status: std::process::ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn success(self) -> Result<String> {
        match self.stderr.trim() {
            _ if self.status.success() => Ok(self.stdout),
            "" => bail!("it ended with {}", self.status),
            stderr => bail!("{stderr}"),
        }
    }
}

/// Runs the program, and kills it if it takes longer than `timeout`.
pub fn attempt(name: &str, args: &[&str], input: &str, timeout: Duration) -> Result<Output> {
    let mut stdin = buffer(name)?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    attempt_with(name, args, stdin, timeout)
}

/// Files in memory, unlike pipes, never fill up and need no threads to drain them.
fn buffer(name: &str) -> Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// As [`attempt`], with this file as the standard input.
pub fn attempt_with(name: &str, args: &[&str], stdin: File, timeout: Duration) -> Result<Output> {
    let path = find(name).context("it is not installed")?;
    let stdout = buffer(name)?;
    let stderr = buffer(name)?;
    let mut child = selinux::keep_domain(priority::drop_oom_protection(&mut Command::new(&path)))
        .args(args)
        .env("LC_ALL", "C")
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::from(stdin))
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run {}", path.display()))?;
    // A kernel without pidfds gets no timeout. Preflight reports that it is too old.
    if let Ok(pidfd) = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
        && !procfs::exits_within(&pidfd, timeout)
    {
        child.kill()?;
        child.wait()?;
        bail!("it did not finish in {} s", timeout.as_secs());
    }
    Ok(Output { status: child.wait()?, stdout: text_of(stdout)?, stderr: text_of(stderr)? })
}

fn text_of(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_comes_back_and_a_failure_says_why() {
        assert_eq!(feed("cat", &[], "text").unwrap(), "text");
        let error = run("sh", &["-c", "echo broken >&2; exit 3"]).unwrap_err();
        assert!(format!("{error:#}").ends_with("failed: broken"));
    }

    #[test]
    fn a_binary_that_hangs_is_killed() {
        let error = attempt("sleep", &["60"], "", Duration::ZERO).err().unwrap();
        assert_eq!(error.to_string(), "it did not finish in 0 s");
    }
}
