//! The agent: the loop that keeps a node converged, its reconcilers, and the way commands talk to it.
//!
//! The loop runs on the main thread and never waits for the network. Whatever can be slow is a reconciler, which gets
//! its input from the loop and leaves its progress for the loop to read. `runtime::reconcilers` lists them all.

mod addons;
mod certificates;
mod clients;
mod components;
pub mod diagnostics;
mod etcd;
pub mod kubernetes;
mod membership;
pub mod network;
pub mod node;
#[doc(hidden)]
pub mod parts;
pub mod recovery;
mod rollout;
mod runtime;
pub mod server;
mod site;
mod storage;

use std::{
    path::Path,
    sync::mpsc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use evenkeel_api::layout;
use evenkeel_config::Config;
use evenkeel_host::{facts, memory, process, state};
use evenkeel_plan::components::priority::CRITICAL_OOM_SCORE;

pub use crate::{
    clients::cluster_client,
    node::{
        fetch::run as fetch,
        files::{ensure_directories, read_certificate},
    },
};
use crate::{
    node::stored,
    runtime::{logging, node_loop::NodeLoop, reconciler::Waker, stall},
    server::control_socket,
};

/// Runs until it is killed. It has no orderly way to end, because it must survive the disorderly ones anyway.
pub fn run() -> Result<()> {
    memory::share_one_heap();
    process::core_dumps::forbid();
    let layout = state::locate()?;
    recovery::finish(&layout)?;
    let node = stored::node(&layout)?.context("this host is not a node; `evenkeel up` makes it one")?;
    // The agent must run on a disk that takes no writes, to report that. The loop tries this again, and says why it fails.
    let _ = ensure_directories(&layout);
    let _only_agent = state::lock_agent()?;
    let recorded = process::record_self(Path::new(layout::AGENT_RECORD));
    logging::start()?;
    match recorded {
        // Without systemd, the record is all that `reset` can find the agent by.
        Err(error) if facts::systemd_is_init() => tracing::warn!("{error:#}"),
        recorded => recorded?,
    }
    logging::choose(node.generations.desired.config.cluster.agent.log_format);
    if let Err(error) = process::priority::set_oom_score(std::process::id(), CRITICAL_OOM_SCORE) {
        tracing::info!("the agent runs without protection from pods: {error:#}");
    }
    clients::set_up_tls();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _in_runtime = runtime.enter();
    let (from_socket, requests) = mpsc::channel();
    control_socket::listen(from_socket)?;
    tracing::info!("agent {} started as process {}", env!("CARGO_PKG_VERSION"), std::process::id());
    let (to_loop, events) = mpsc::channel();
    let node_loop = NodeLoop::new(layout, node, Waker(to_loop.clone()))?;
    stall::relay(requests, to_loop, node_loop.published_status(), node_loop.hung_disk())?;
    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
    node_loop.run(&events)
}

/// The config that this node runs, if it is a node.
pub fn stored_config() -> Result<Option<Config>> {
    Ok(stored::node(&state::locate()?)?.map(|node| node.generations.desired.config))
}

pub fn unix_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs().try_into().unwrap_or(i64::MAX))
}
