//! One host of `site deploy`, at the other end of the operator's own `ssh`.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    path::PathBuf,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use evenkeel_plan::site::{
    script::{self, SEND_BINARY},
    ssh_destination,
};
use serde::de::DeserializeOwned;

use super::{
    Upload,
    dashboard::Row,
    protocol::{GREETING, Request},
};
use crate::{failure::Failure, output::WARNING_TAG, site_files::PASSPHRASE};

/// So that a host cannot fill the memory of the operator's machine.
const LONGEST_LINE: u64 = 16 << 20;
const STDERR_LINES_KEPT: usize = 8;

#[derive(clap::Args)]
pub struct Ssh {
    /// The config file for ssh [default: ssh's own]
    #[arg(long, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// Who to log in as. Anyone but root needs sudo with no password [default: the destination's, or ssh's own]
    #[arg(long, value_name = "NAME")]
    ssh_user: Option<String>,
}

/// One connection serves the whole run, so nothing is asked twice of the operator's SSH agent or jump host.
pub struct Remote {
    pub row: Row,
    ssh: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
    /// Shows the host's stderr once it has greeted, and gives the last lines of it.
    relay: Option<JoinHandle<Vec<String>>>,
}

fn read_line(from: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    match from.take(LONGEST_LINE).read_until(b'\n', &mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(String::from_utf8_lossy(&line).trim_end().into()),
    }
}

impl Ssh {
    pub fn connect(&self, destination: &str, binary: &Upload, row: Row) -> Result<Remote, Failure> {
        let mut command = Command::new("ssh");
        if let Some(file) = &self.ssh_config {
            command.arg("-F").arg(file);
        }
        if let Some(user) = &self.ssh_user
            && !destination.contains('@')
        {
            command.args(["-l", user]);
        }
        let (target, port) = ssh_destination(destination);
        if let Some(port) = port {
            command.args(["-p", port]);
        }
        // Several hosts cannot share the terminal for questions, and one that has lost its power says nothing.
        command.args([
            "-T",
            "-oBatchMode=yes",
            "-oConnectTimeout=20",
            "-oServerAliveInterval=15",
            "-oRemoteCommand=none",
        ]);
        command.args(["--", target.as_str(), &script::over_ssh(binary.payload)]).env_remove(PASSPHRASE);
        let mut ssh =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|error| {
                Failure::new(format!("cannot run ssh: {error}")).hint("install OpenSSH's client on this machine")
            })?;
        let (Some(output), Some(errors)) = (ssh.stdout.take(), ssh.stderr.take()) else {
            return Err(Failure::new("cannot talk to ssh"));
        };
        let has_greeted = Arc::new(AtomicBool::new(false));
        let relay_row = row.clone();
        let is_relaying = has_greeted.clone();
        let relay = thread::spawn(move || {
            let mut errors = BufReader::new(errors);
            let mut last = Vec::new();
            while let Ok(line) = read_line(&mut errors) {
                if is_relaying.load(Ordering::Relaxed) {
                    relay_row.show(&line);
                }
                last.push(line.trim_start_matches(WARNING_TAG).replace(char::is_control, " "));
                last.drain(..last.len().saturating_sub(STDERR_LINES_KEPT));
            }
            last
        });
        let mut remote =
            Remote { row, input: ssh.stdin.take(), ssh, output: BufReader::new(output), relay: Some(relay) };
        let mut machine = None;
        match remote.await_greeting(binary, &mut machine) {
            Ok(line) if line == GREETING => has_greeted.store(true, Ordering::Relaxed),
            Ok(_) => return Err(Failure::bad_input("--program is another version of evenkeel than this one")),
            Err(_) => {
                let (ssh_failed, stderr) = remote.disconnect();
                return Err(match machine {
                    _ if ssh_failed => Failure::new(format!("ssh cannot reach {destination}"))
                        .hint(format!("`ssh {destination} true` must work and ask nothing")),
                    None => Failure::new("cannot run a command as root")
                        .hint("log in as root, or allow sudo with no password"),
                    Some(machine) => Failure::new("evenkeel does not run there").hint(format!(
                        "check the space in /var/lib, or give --program one that is built for that {machine} host"
                    )),
                }
                .details(stderr));
            }
        }
        Ok(remote)
    }
}

impl Remote {
    /// `machine` gets the host's architecture, if it asks for the binary.
    fn await_greeting(&mut self, binary: &Upload, machine: &mut Option<String>) -> io::Result<String> {
        let (any_version, _) = GREETING.rsplit_once(' ').unwrap_or_default();
        loop {
            let line = read_line(&mut self.output)?;
            if let Some(named) = line.strip_prefix(SEND_BINARY)
                && machine.is_none()
            {
                *machine = Some(named.trim().escape_debug().to_string());
                self.row.show("sending evenkeel");
                binary.copy_to(self.input.as_mut().ok_or(io::ErrorKind::BrokenPipe)?)?;
            } else if line.starts_with(any_version) {
                return Ok(line);
            }
        }
    }

    /// Ends the connection. Returns whether ssh itself has failed, and the last lines of stderr.
    fn disconnect(&mut self) -> (bool, Vec<String>) {
        const SSH_HAS_FAILED: i32 = 255;
        drop(self.input.take());
        let status = self.ssh.wait().ok().and_then(|status| status.code());
        (status == Some(SSH_HAS_FAILED), self.relay.take().and_then(|relay| relay.join().ok()).unwrap_or_default())
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Failure> {
        self.ask_with(request, None)
    }

    pub fn ask_with<T: DeserializeOwned>(&mut self, request: &Request, upload: Option<&Upload>) -> Result<T, Failure> {
        let mut exchange = || {
            let input = self.input.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
            input.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
            if let Some(upload) = upload {
                upload.copy_to(input)?;
            }
            read_line(&mut self.output)
        };
        let row = self.row.clone();
        row.set_busy(true);
        let answer = exchange();
        row.set_busy(false);
        let answer = answer.map_err(|error| {
            let stderr = self.disconnect().1;
            Failure::new(format!("the connection has ended: {error}")).details(stderr).hint("run the command again")
        })?;
        serde_json::from_str(&answer).unwrap_or_else(|_| Err(Failure::new("its answer cannot be understood")))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // Waiting for a host that has gone would take as long as its keepalives.
        drop(self.input.take());
        let _ = self.ssh.kill().and_then(|()| self.ssh.wait());
    }
}
