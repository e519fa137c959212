//! `evenkeel node`: the cluster's nodes.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use evenkeel_agent::server::control::{Connection, Request};
use evenkeel_api::{
    membership::{Maintenance, Phase},
    node_api::{Change, NodeInfo, OVERVIEW, Overview},
};

use super::leave;
use crate::{
    cluster::Cluster,
    failure::{Failure, Outcome},
    listing::{Listing, table, yes_or_no},
    output, session,
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the cluster's nodes
    List(Listing),
    /// Take a node out of the cluster, also one that is dead
    Remove {
        #[arg(value_parser = node_name)]
        name: String,
        #[command(flatten)]
        how: leave::Args,
    },
    /// Drain a node and pause its repairs, or put it back into service
    Maintenance {
        state: Switch,
        /// [default: this node]
        #[arg(value_parser = node_name)]
        name: Option<String>,
        /// How long to wait. The work goes on after it
        #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

/// A node's name is its host's name in lower case.
pub fn node_name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase()).filter(|name| !name.is_empty()).ok_or("a node's name cannot be empty")
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::List(listing) => {
                let overview: Overview = Cluster::as_member()?.ask(async |client| client.get(OVERVIEW).await)?;
                overview.warnings.iter().for_each(output::warn);
                listing.print(&overview.nodes, node_table)
            }
            Self::Remove { name, how } => how.remove(&name),
            Self::Maintenance { state, name, timeout } => {
                let mut cluster = Cluster::as_member()?;
                let name = name.unwrap_or_else(|| cluster.node.identity.name.clone());
                if state == Switch::Off {
                    end_maintenance(cluster, &name, timeout)?;
                    output::note(format_args!("{name} is healthy, and back in service."));
                } else {
                    cluster.node_request(&name, Change::Maintenance(true), timeout, |_| ())?;
                    output::note(format_args!(
                        "{name} is drained, and nothing on it is repaired until maintenance is off."
                    ));
                }
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn end_maintenance(mut cluster: Cluster, name: &str, timeout: Duration) -> Result<(), Failure> {
    let began = Instant::now();
    let left = || Duration::from_secs(timeout.saturating_sub(began.elapsed()).as_secs().max(1));
    let is_own = cluster.is_this_node(name);
    if is_own {
        // What is down here may be what the cluster needs in order to accept the request, such as etcd.
        session::start_agent()?;
        resume(timeout)?;
    }
    cluster.node_request(name, Change::Maintenance(false), left(), |_| ())?;
    if is_own { session::ask(&Request::Check, left(), false).map(drop) } else { await_health(cluster, name, left()) }
}

fn resume(timeout: Duration) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        match Connection::open(&Request::Resume) {
            Ok(mut connection) => return session::next_status(&mut connection).map(drop),
            Err(_) if began.elapsed() < timeout => std::thread::sleep(Duration::from_millis(100)),
            Err(_) => return session::watch().map(drop),
        }
    }
}

fn await_health(mut cluster: Cluster, name: &str, timeout: Duration) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        let overview: Overview = cluster.ask(async |client| client.get(OVERVIEW).await)?;
        match overview.nodes.into_iter().find(|node| node.identity.name == name) {
            None => return Err(Failure::new(format!("{name} has left the cluster"))),
            Some(node) if node.healthy => return Ok(()),
            Some(node) if began.elapsed() >= timeout => {
                return Err(Failure::new(format!("maintenance is off, but {name} is not healthy"))
                    .details(node.reason)
                    .hint("`evenkeel status` on it says more"));
            }
            Some(_) => std::thread::sleep(Duration::from_millis(500)),
        }
    }
}

pub fn node_table(nodes: &[NodeInfo]) -> String {
    let row = |node: &NodeInfo| {
        let state = match (node.phase, node.maintenance) {
            (phase, _) if phase.is_joining() => "joining",
            (Phase::Member, Maintenance::Off) => "member",
            (Phase::Member, _) => "maintenance",
            _ => "leaving",
        };
        [
            node.identity.name.clone(),
            node.identity.address.to_string(),
            node.role.to_string(),
            state.into(),
            node.kubernetes.clone().unwrap_or("-".into()),
            yes_or_no(node.healthy),
            node.reason.clone().unwrap_or_default(),
        ]
    };
    table(["NODE", "ADDRESS", "ROLE", "STATE", "KUBERNETES", "HEALTHY", ""], nodes.iter().map(row))
}
