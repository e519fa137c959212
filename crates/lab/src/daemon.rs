//! Starting the lab's own processes, and learning whether they got going.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
};

use anyhow::{Context, Result, bail};

use crate::sys;

/// The search path of the lab's processes and of every host. A test holds it equal to the agent's: taking it from
/// `evenkeel-plan` would make `cargo xtask` compile that crate's whole tree a second time.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command that inherits nothing from the caller's environment.
pub fn command(binary: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(binary);
    command.env_clear().env("PATH", PATH);
    command
}

/// Starts a process that outlives its caller, and returns when it has called [`announce`].
pub fn start(mut command: Command, log: &Path) -> Result<()> {
    let output = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
    sys::detach(command.current_dir("/").stderr(output));
    let Some(mut child) = start_and_listen(&mut command)? else {
        let text = fs::read_to_string(log).unwrap_or_default();
        let causes = text.lines().map(|line| line.trim_start_matches("error: ").trim_start_matches("  because: "));
        bail!("{}", causes.collect::<Vec<_>>().join(": "));
    };
    thread::spawn(move || child.wait());
    Ok(())
}

/// `None` if the process ended without calling [`announce`].
pub fn start_and_listen(command: &mut Command) -> Result<Option<Child>> {
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line)?;
    if line.is_empty() {
        child.wait()?;
        return Ok(None);
    }
    Ok(Some(child))
}

/// Tells the starter that this process is ready, and says whether the starter is still there to hear it.
pub fn announce() -> bool {
    io::stdout().write_all(b"ready\n").is_ok()
}
