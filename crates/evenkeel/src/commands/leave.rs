//! `evenkeel leave` and `evenkeel node remove`: a node goes out of the cluster.

use std::{
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use evenkeel_agent::server::control::Reply;
use evenkeel_api::{membership::Role, node_api::Change, status::Status};

use crate::{
    cluster::Cluster,
    confirm::Consent,
    failure::{Failure, Outcome},
    output, session, volumes,
};

/// However little of `--timeout` is left, the components get this long to stop.
const STOP_TIME: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    consent: Consent,
    /// Do not evict its pods first, whatever their disruption budgets say. The quorum is still protected
    #[arg(long)]
    force: bool,
    /// Cancel a removal that is still evicting pods
    #[arg(long, conflicts_with = "force")]
    cancel: bool,
    /// How long to wait. The work goes on after it
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Args {
    pub fn leave(self) -> Outcome {
        let cluster = Cluster::of_this_node()?;
        if let Some(why) = cluster.node.cluster.why_out()
            && cluster.node.cluster.is_duplicate()
        {
            return Err(why.into());
        }
        let name = cluster.node.identity.name.clone();
        self.run(cluster, &name, "leave")
    }

    pub fn remove(self, name: &str) -> Outcome {
        self.run(Cluster::as_member()?, name, &format!("node remove {name}"))
    }

    fn run(self, mut cluster: Cluster, name: &str, command: &str) -> Outcome {
        if self.cancel {
            cluster.node_request(name, Change::Stay, self.timeout, |_| ())?;
            output::note(format_args!("{name} stays in the cluster."));
            return Ok(ExitCode::SUCCESS);
        }
        let began = Instant::now();
        let mut role = None;
        let mut outcome = Ok(());
        if !cluster.node.cluster.is_out() {
            warn_of_stranded_volumes(&mut cluster, name);
            self.get_consent(name, command)?;
            let change = Change::Leave { drain: !self.force };
            outcome = cluster.node_request(name, change, self.timeout, |granted| role = Some(granted.role));
        }
        if role.is_none() && outcome.is_ok() && cluster.is_this_node(name) {
            role = Some(cluster.node.role);
        }
        // Also after a timeout, because the removal then ends with nobody watching.
        if role == Some(Role::Controller) {
            output::warn(format_args!(
                "a removed controller still holds the CA keys, so whoever has the disk of {name} can act as the \
                 cluster's administrator; once it is out, run `evenkeel reset --delete-backups` on it, or destroy \
                 the disk"
            ));
        }
        outcome?;
        if cluster.node.generations.desired.config.cluster.keys.hosts.is_some() {
            output::warn(format_args!(
                "a file from `site build` admits {name} for as long as the cluster has its Node document; to end \
                 that, apply one that has only its name"
            ));
        }
        if !cluster.is_this_node(name) {
            output::note(format_args!("{name} is removed from the cluster. `evenkeel reset` on it wipes the host."));
            return Ok(ExitCode::SUCCESS);
        }
        await_stop(self.timeout.saturating_sub(began.elapsed()).max(STOP_TIME))?;
        output::note(format_args!(
            "{name} has left the cluster, and its components are stopped. `evenkeel reset` wipes the host."
        ));
        Ok(ExitCode::SUCCESS)
    }

    fn get_consent(&self, name: &str, command: &str) -> Result<(), Failure> {
        let (flag, pods) = if self.force {
            (" --force", "Its pods are not evicted first, and no disruption budget protects them.")
        } else {
            ("", "Its pods are evicted first.")
        };
        let danger = format!("this takes {name} out of the cluster for good");
        self.consent.ensure_possible(&danger, &format!("{command}{flag}"))?;
        self.consent.ask(&format!("This takes {name} out of the cluster; to return, it must be wiped. {pods}"))
    }
}

/// This is printed with `--yes` too.
fn warn_of_stranded_volumes(cluster: &mut Cluster, name: &str) {
    let stranded = match volumes::inventory(cluster) {
        Ok(inventory) => inventory.on(name).volumes,
        Err(error) => {
            return output::warn(format_args!(
                "cannot list the local volumes on {name} ({error}); no pod can reach them once it is out"
            ));
        }
    };
    if !stranded.is_empty() {
        output::alert(format_args!(
            "These local volumes stay on {name}, and the pods that use them cannot run on any other node:"
        ));
        for volume in stranded {
            output::alert(volume.line());
        }
    }
}

/// The agent learns of the removal by itself, and stops all components.
fn await_stop(limit: Duration) -> Result<(), Failure> {
    session::start_agent()?;
    let began = Instant::now();
    let mut connection = None;
    let mut running = None;
    while began.elapsed() < limit {
        connection = connection.or_else(|| session::watch().ok());
        match connection.as_mut().map(|open| open.next(Duration::from_secs(1))) {
            Some(Ok(Some(Reply::Status(status)))) if still_running(&status).is_empty() => return Ok(()),
            Some(Ok(Some(Reply::Status(status)))) => running = Some(still_running(&status).join(", ")),
            Some(Ok(_)) => {}
            Some(Err(_)) | None => {
                connection = None;
                thread::sleep(Duration::from_millis(100));
            }
        }
    }
    Err(Failure::new("this node has left the cluster, but its components have not stopped")
        .details([running.map_or("the agent does not answer".into(), |names| format!("still running: {names}"))])
        .hint("`evenkeel reset` stops them, and wipes the host"))
}

fn still_running(status: &Status) -> Vec<&'static str> {
    let running = status.components.iter().filter(|component| component.pid.is_some());
    running.map(|component| component.name.name()).collect()
}
