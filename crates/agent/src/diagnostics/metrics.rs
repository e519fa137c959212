//! Serves the node's metrics, if the config names a port for them.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use evenkeel_api::{
    layout::Layout,
    status::{Progress, Status},
};
use evenkeel_host::netlink::nftables;
use evenkeel_plan::{
    diagnostics::metrics::{self, Drops},
    network::{guard, policy},
};
use tokio::{
    net::TcpListener,
    sync::{Mutex, watch},
    task::spawn_blocking,
};

use crate::{
    diagnostics,
    node::stored,
    runtime::reconciler::{Fault, Reconciler, Report},
    server::listener::PublishedStatus,
};

pub struct Metrics {
    pub published_status: watch::Receiver<PublishedStatus>,
    pub layout: Layout,
}

impl Reconciler for Metrics {
    type Input = SocketAddr;
    type Output = ();
    const DOING: &'static str = "serving metrics";
    const EVERY: Duration = Duration::ZERO;

    /// It serves until the input changes.
    async fn run(&mut self, address: &SocketAddr, report: &Report<'_, ()>) -> Result<(), Fault> {
        let socket = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        // The run does not end, so nothing else would clear an earlier failure.
        report(Progress::Done(()));
        let published_status = self.published_status.clone();
        let layout = self.layout.clone();
        // One page is built at a time. The blocking task holds the lock, because it outlives a caller that hangs up.
        let lock = Arc::new(Mutex::new(()));
        let answer = async move || {
            let guard = lock.lock_owned().await;
            let status = published_status.borrow().as_ref().map(|notice| notice.status.clone());
            let page = spawn_blocking(move || {
                let _guard = guard;
                page(&layout, &status?).ok()
            })
            .await
            .ok()
            .flatten();
            page.map(|page| ([(CONTENT_TYPE, "text/plain; version=0.0.4")], page))
                .ok_or(StatusCode::SERVICE_UNAVAILABLE)
        };
        evenkeel_transport::serve_plain_http(socket, Router::new().route("/metrics", get(answer))).await;
        Ok(())
    }
}

fn page(layout: &Layout, status: &Status) -> Result<String> {
    Ok(metrics::page(status, &diagnostics::dates(layout, &stored::existing_node(layout)?)?, &drops()))
}

/// A table that is absent, or cannot be read, has no counters.
pub fn drops() -> Drops {
    // The guard's constant begins with its family.
    let counters = |table: &str| nftables::counters(table.rsplit(' ').next().unwrap_or(table)).unwrap_or_default();
    Drops { network_policy: counters(policy::TABLE), guard: counters(guard::TABLE) }
}
