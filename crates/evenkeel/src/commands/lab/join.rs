//! Joins lab hosts to the cluster of the first, with the commands that an operator would type.

use anyhow::Result;
use evenkeel_lab::{Host, Running};

use crate::{failure::Failure, output};

const TOKEN_IN_HOST: &str = "/run/lab.token";

/// Starts all joins at once, and waits for all of them.
pub fn all(first_controller: &Host, controllers: &[Host], workers: &[Host]) -> Result<(), Failure> {
    let mut joins = Vec::new();
    for (role, hosts) in [("controller", controllers), ("worker", workers)] {
        if hosts.is_empty() {
            continue;
        }
        let uses = hosts.len().to_string();
        let token =
            first_controller.run(["evenkeel", "token", "create", "--role", role, "--uses", &uses])?.success()?;
        for host in hosts {
            output::note(format_args!("{} is joining as a {role}", host.name()));
            joins.push((host.name(), start(host, &token)?));
        }
    }
    let mut failed = Vec::new();
    for (name, join) in joins {
        let join = join.wait()?;
        if join.status == 0 {
            output::note(format_args!("{name} has joined"));
        } else {
            output::alert(join.stderr.lines().map(|line| format!("{name}: {line}\n")).collect::<String>().trim_end());
            failed.push(name);
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(Failure::new(format!("{} did not join", failed.join(", ")))) }
}

/// The token stays out of the arguments, which every user of the machine can read.
fn start(host: &Host, token: &str) -> Result<Running> {
    host.write(TOKEN_IN_HOST, token)?;
    host.spawn(["sh", "-ec", &format!("exec <{TOKEN_IN_HOST}; rm {TOKEN_IN_HOST}; exec evenkeel join -")])
}
