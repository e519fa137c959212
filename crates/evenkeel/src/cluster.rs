//! Talking to the cluster through the node API, as this node.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use evenkeel_agent::{cluster_client, node::stored};
use evenkeel_api::{
    layout::Layout,
    membership::Role,
    node_api::{self, Change, Code, NodeRequest},
    node_state::NodeState,
};
use evenkeel_transport::{Client, Error};
use tokio::runtime::Runtime;

use crate::{failure::Failure, output, session};

/// Long enough for an election, or for a killed agent to return.
const RETRY_FOR: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(45);
/// Even the shortest `--timeout` leaves time for one request.
const SHORTEST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(200);

pub struct Cluster {
    pub layout: Layout,
    pub node: NodeState,
    client: Client,
    pub runtime: Runtime,
}

pub fn new_runtime() -> anyhow::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")
}

impl Cluster {
    pub fn of_this_node() -> Result<Self, Failure> {
        let (layout, node) = session::this_node()?;
        Ok(Self { client: cluster_client(&node)?, layout, node, runtime: new_runtime()? })
    }

    /// Fails on a node that has left.
    pub fn as_member() -> Result<Self, Failure> {
        let cluster = Self::of_this_node()?;
        match cluster.node.cluster.why_out() {
            Some(why) => Err(why.into()),
            None => Ok(cluster),
        }
    }

    /// For what only a controller may ask.
    pub fn as_controller() -> Result<Self, Failure> {
        let cluster = Self::as_member()?;
        if cluster.node.role == Role::Controller {
            return Ok(cluster);
        }
        Err(Failure::new("this node is a worker, and cannot change the cluster")
            .hint("run the command on a controller"))
    }

    pub fn is_this_node(&self, name: &str) -> bool {
        self.node.identity.name == name
    }

    /// Tries each controller once, within `limit`.
    pub fn ask_once<T>(
        &mut self,
        limit: Duration,
        call: impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.reload_controllers();
        let answer = self.runtime.block_on(async { tokio::time::timeout(limit, call(&self.client)).await });
        let late = || Error::Unreachable(format!("no controller has answered within {} s", limit.as_secs()));
        answer.unwrap_or_else(|_| Err(late()))
    }

    /// Retries a transient error for a short time.
    pub fn ask<T>(&mut self, call: impl AsyncFn(&Client) -> Result<T, Error>) -> Result<T, Failure> {
        let began = Instant::now();
        loop {
            match self.ask_once(REQUEST_TIMEOUT, &call) {
                Err(error) if error.is_transient() && began.elapsed() < RETRY_FOR => {
                    output::detail(format_args!("trying again: {error}"));
                    thread::sleep(POLL_EVERY);
                }
                answer => return Ok(answer?),
            }
        }
    }

    /// Repeats a request until the cluster has carried it out. `granted` is called once, when the cluster accepts it.
    pub fn node_request(
        &mut self,
        name: &str,
        change: Change,
        timeout: Duration,
        granted: impl FnOnce(&node_api::Outcome),
    ) -> Result<(), Failure> {
        let ends_in_refusal = self.is_this_node(name) && matches!(change, Change::Leave { .. });
        let mut node_request = NodeRequest { node: name.into(), id: None, change };
        let began = Instant::now();
        let mut granted = Some(granted);
        let mut shown = String::new();
        loop {
            let limit = timeout.saturating_sub(began.elapsed()).max(SHORTEST_REQUEST_TIMEOUT);
            let pending =
                match self.ask_once(limit, async |client| client.post(node_api::NODE_REQUEST, &node_request).await) {
                    Ok(outcome) => {
                        if let Some(granted) = granted.take() {
                            granted(&outcome);
                        }
                        node_request.id = Some(outcome.id);
                        outcome.pending
                    }
                    Err(error) if ends_in_refusal && error.code() == Some(Code::Removed) => None,
                    Err(error) if error.is_transient() => Some(error.to_string()),
                    Err(error) => return Err(error.into()),
                };
            let Some(pending) = pending else { return Ok(()) };
            if began.elapsed() >= timeout {
                return Err(timed_out(&node_request, timeout, pending, granted.is_none()));
            }
            if pending != shown {
                output::note(format_args!("{name}: {pending}"));
                shown = pending;
            }
            thread::sleep(POLL_EVERY);
        }
    }

    /// The controllers can change while a command waits, and the agent stores them as they do.
    fn reload_controllers(&mut self) {
        let Ok(Some(node)) = stored::node(&self.layout) else { return };
        if node.id == self.node.id
            && node.contacts() != self.node.contacts()
            && let Ok(client) = cluster_client(&node)
        {
            self.node = node;
            self.client = client;
        }
    }
}

fn timed_out(node_request: &NodeRequest, timeout: Duration, pending: String, was_granted: bool) -> Failure {
    let hint = match node_request.change {
        _ if !was_granted => "no controller has confirmed it; run the command again once the cluster answers",
        Change::Leave { drain: true } => {
            "the cluster carries on; run the command again to wait, with --force to skip the drain, or with --cancel"
        }
        Change::Maintenance(true) => "the cluster carries on; run the command again to wait, or turn maintenance off",
        _ => "the cluster carries on; run the command again to wait",
    };
    Failure::new(format!("timed out after {}", humantime::format_duration(timeout)))
        .details([format!("{}: {pending}", node_request.node)])
        .hint(hint)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        error.diagnosis().into()
    }
}
