//! `evenkeel lab`: throwaway hosts on this machine.

mod chaos;
mod join;
mod up;

use std::{ffi::OsString, net::IpAddr, process::ExitCode};

use clap::Subcommand;
use evenkeel_lab::{Host, Lab, Name};

use crate::{
    failure::{Failure, Outcome},
    listing::{Listing, table},
    output, session,
};

const DEFAULT_NAME: &str = "default";

#[derive(clap::Args)]
pub struct Args {
    /// The lab, when there is more than one
    #[arg(long, global = true, env = "EVENKEEL_LAB", default_value = DEFAULT_NAME)]
    name: Name,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Boot the hosts n1, n2, ... and make a cluster of them
    Up(up::Args),
    /// Run a command in a host, or a shell
    Exec {
        host: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Cut a host's power; its disk is kept
    Stop { host: String },
    /// Boot a stopped host from its disk
    Start { host: String },
    /// Lose every packet between a host and the rest of the lab
    Partition { host: String },
    /// End a host's partition
    Heal { host: String },
    /// Inject faults into the lab's cluster under load, and check that it loses nothing and recovers by itself
    Chaos(chaos::Args),
    /// Print an administrator's kubeconfig that works from this machine
    Kubeconfig,
    /// List the hosts of every lab
    List(Listing),
    /// Remove the lab with its hosts and their disks
    Down,
    #[command(hide = true)]
    Internal { role: String },
}

impl Args {
    pub fn run(self) -> Outcome {
        let name = &self.name;
        session::require_root()?;
        match self.action {
            Action::Up(args) => return args.run(name),
            Action::Chaos(args) => return args.run(name),
            Action::Exec { host, command } => {
                let shell = OsString::from("bash");
                let (program, args) = command.split_first().unwrap_or((&shell, &[]));
                return Ok(running_host(name, &host)?.exec(program, args)?.into());
            }
            Action::Stop { host } => act(name, &host, Host::power_off, "is off")?,
            Action::Start { host } => act(name, &host, Host::power_on, "is on")?,
            Action::Partition { host } => act(name, &host, Host::partition, "is partitioned")?,
            Action::Heal { host } => act(name, &host, Host::heal, "is connected")?,
            Action::Kubeconfig => output::data(kubeconfig(name)?)?,
            Action::List(listing) => return list(&listing),
            Action::Down => down(name)?,
            Action::Internal { role } => evenkeel_lab::internal::run(&role)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// How to type a `lab` command for this lab.
fn invocation(name: &Name, action: &str) -> String {
    match name.as_str() {
        DEFAULT_NAME => format!("evenkeel lab {action}"),
        _ => format!("evenkeel lab --name {name} {action}"),
    }
}

fn open(name: &Name) -> Result<Lab, Failure> {
    Lab::open(name)?.ok_or_else(|| {
        Failure::bad_input(format!("the lab {name} is not up"))
            .hint(format!("`{}` makes it, and `evenkeel lab list` shows the others", invocation(name, "up")))
    })
}

fn find_host(name: &Name, host: &str) -> Result<Host, Failure> {
    open(name)?.host_named(host).map_err(|error| Failure::bad_input(format!("{error:#}")))
}

fn running_host(name: &Name, host: &str) -> Result<Host, Failure> {
    let found = find_host(name, host)?;
    if !found.is_on()? {
        let start = invocation(name, &format!("start {host}"));
        return Err(Failure::new(format!("{host} is off")).hint(format!("boot it with `{start}`")));
    }
    Ok(found)
}

fn act(name: &Name, host: &str, action: fn(&Host) -> anyhow::Result<()>, result: &str) -> Result<(), Failure> {
    action(&find_host(name, host)?)?;
    output::note(format_args!("{host} {result}"));
    Ok(())
}

fn kubeconfig(name: &Name) -> Result<String, Failure> {
    let lab = open(name)?;
    let mut refusals = Vec::new();
    for host in lab.hosts().into_iter().filter(Host::is_reachable) {
        // The config can move the API server's port, so the node is asked where it is.
        let own = host.run(["evenkeel", "kubeconfig"])?;
        if own.status != 0 {
            refusals.push(format!("{}: {}", host.name(), own.stderr.lines().next().unwrap_or_default()));
            continue;
        }
        if let Some(port) = server_port(&own.stdout) {
            lab.forward_api_to(port)?;
        }
        let server = format!("https://{}", lab.api_address());
        return Ok(host.run(["evenkeel", "kubeconfig", "--server", &server])?.success()?);
    }
    Err(Failure::new(format!("the lab {name} has no controller that is on and connected"))
        .details(refusals)
        .hint("`evenkeel lab list` shows the hosts; `start` and `heal` bring them back"))
}

fn server_port(kubeconfig: &str) -> Option<u16> {
    let server = kubeconfig.split_once("https://")?.1.split(['"', '\'', '\n', '/']).next()?;
    server.rsplit_once(':')?.1.parse().ok()
}

#[derive(serde::Serialize)]
struct Listed {
    lab: String,
    host: String,
    address: IpAddr,
    #[serde(rename = "secondaryAddress", skip_serializing_if = "Option::is_none")]
    secondary_address: Option<IpAddr>,
    init: &'static str,
    on: bool,
    partitioned: bool,
}

fn list(listing: &Listing) -> Outcome {
    let mut hosts = Vec::new();
    for lab in Lab::list()? {
        for host in lab.hosts() {
            let init = lab.spec().init.name();
            let on = host.is_on()?;
            let partitioned = host.is_partitioned();
            let lab = lab.name().to_string();
            let address = host.address();
            let secondary_address = host.addresses().get(1).copied();
            hosts.push(Listed { lab, host: host.name(), address, secondary_address, init, on, partitioned });
        }
    }
    listing.print(&hosts, as_table)
}

fn as_table(hosts: &[Listed]) -> String {
    let row = |host: &Listed| {
        let power = if host.on { "on" } else { "off" };
        let state = if host.partitioned { format!("{power}, partitioned") } else { power.into() };
        let second = host.secondary_address.map(|address| format!(",{address}")).unwrap_or_default();
        [host.lab.clone(), host.host.clone(), format!("{}{second}", host.address), host.init.into(), state]
    };
    table(["LAB", "HOST", "ADDRESS", "INIT", "STATE"], hosts.iter().map(row))
}

fn down(name: &Name) -> Result<(), Failure> {
    let result = if Lab::remove(name)? { "is removed" } else { "is not up; there is nothing to remove" };
    output::note(format_args!("the lab {name} {result}"));
    if let Err(error) = Lab::sweep() {
        output::warn(format_args!("a dead lab could not be removed: {error:#}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_found_in_yaml_and_in_json() {
        assert_eq!(server_port("    server: https://10.77.0.1:7443\n  name: a"), Some(7443));
        assert_eq!(server_port(r#"{"server":"https://10.77.0.1:6443/","a":"b:1"}"#), Some(6443));
        assert_eq!(server_port("server: https://[fd00:77::1]:7443\n"), Some(7443));
        assert_eq!(server_port("server: https://example\nport: 1"), None);
    }
}
