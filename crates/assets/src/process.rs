//! Runs another program to its end, a time limit or a cancellation.

use std::{
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::{
    error::{Cannot, Result},
    job::Job,
    store::Intake,
};

const POLL: Duration = Duration::from_millis(5);
const KEPT_OUTPUT: u64 = 16 * 1024;

pub(crate) enum Outcome {
    /// With what it printed.
    Succeeded(String),
    Failed(ExitStatus, String),
    NotStarted(io::Error),
    TimedOut,
}

pub(crate) fn run(job: &Job, intake: &Intake, command: &mut Command, limit: Duration) -> Result<Outcome> {
    // A file, because a pipe stays open for as long as any child of the command lives.
    let (mut log, path) = intake.scratch_file()?.into_parts();
    let handle = || log.try_clone().cannot("open", &path);
    command.stdin(Stdio::null()).stdout(handle()?).stderr(handle()?).env_remove("NOTIFY_SOCKET");
    let started = Instant::now();
    let mut child = loop {
        match command.spawn() {
            Ok(child) => break KilledOnDrop(child),
            // A process forked while we wrote the binary holds it open until its own exec.
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy && started.elapsed() < limit => {
                job.sleep(POLL)?;
            }
            Err(error) => return Ok(Outcome::NotStarted(error)),
        }
    };
    let status = loop {
        match child.0.try_wait().cannot("wait for", command.get_program().as_ref())? {
            Some(status) => break status,
            None if started.elapsed() > limit => return Ok(Outcome::TimedOut),
            None => job.check_cancelled()?,
        }
        thread::sleep(POLL);
    };
    let mut output = Vec::new();
    let end = log.stream_position().cannot("read", &path)?;
    log.seek(SeekFrom::Start(end.saturating_sub(KEPT_OUTPUT))).cannot("read", &path)?;
    log.take(KEPT_OUTPUT).read_to_end(&mut output).cannot("read", &path)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    Ok(if status.success() { Outcome::Succeeded(output) } else { Outcome::Failed(status, output) })
}

/// The end of a command's output on one line, without control characters or the user and password of any URL.
pub(crate) fn output_tail(output: &str) -> String {
    let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
    let words = lines[lines.len().saturating_sub(4)..].iter().flat_map(|line| line.split_whitespace());
    let clean = |word: &str| match word.split_once("://") {
        Some((scheme, rest)) => format!("{scheme}://{}", rest.rsplit('@').next().unwrap_or_default()),
        None => word.to_owned(),
    };
    words.map(clean).collect::<Vec<_>>().join(" ").replace(char::is_control, "")
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        // Both do nothing to a child that has been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_holds_no_password_and_nothing_that_steers_a_terminal() {
        let output = "first\n1\n\n2\n3\x07\nat \x1b[1mhttps://me:s3cret@host.test/a\x1b[0m\n";
        assert_eq!(output_tail(output), "1 2 3 at [1mhttps://host.test/a[0m");
    }
}
