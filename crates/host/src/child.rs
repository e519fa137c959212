//! A process that ends with the thread that started it, however that ends.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result};
use rustix::process::{self, Signal};

pub struct Child(std::process::Child);

impl Child {
    /// It runs in `directory` with no environment, makes only private files, and its output replaces `log`.
    pub fn spawn(binary: &Path, args: &[String], directory: &Path, log: &Path) -> Result<Self> {
        Self::spawn_with(binary, args, &BTreeMap::new(), directory, log)
    }

    #[allow(unsafe_code)]
    pub fn spawn_with(
        binary: &Path,
        args: &[String],
        env: &BTreeMap<String, String>,
        directory: &Path,
        log: &Path,
    ) -> Result<Self> {
        let log = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
        let mut command = Command::new(binary);
        command
            .args(args)
            .env_clear()
            .envs(env)
            .current_dir(directory)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        crate::process::priority::drop_oom_protection(&mut command);
        end_with_this_thread(&mut command);
        // SAFETY: the closure makes only a raw system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                process::umask(rustix::fs::Mode::from_raw_mode(0o077));
                Ok(())
            });
        }
        Ok(Self(command.spawn().with_context(|| format!("cannot run {}", binary.display()))?))
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.0.try_wait()?.is_some())
    }

    pub fn wait(mut self) -> Result<ExitStatus> {
        Ok(self.0.wait()?)
    }
}

/// Has the kernel kill the command's process when the thread that spawns it ends.
#[allow(unsafe_code)]
pub fn end_with_this_thread(command: &mut Command) {
    let parent = process::getpid();
    // SAFETY: the closure makes only raw system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died before the line above.
            if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        });
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
