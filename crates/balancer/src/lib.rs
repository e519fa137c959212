//! A TCP balancer on loopback, in front of the API servers and etcd. It runs on one thread, and passes TLS through.
//!
//! Its decisions are in [`evenkeel_plan::network::balancing`].

mod check;
mod clock;
mod dial;
mod files;
mod pool;
mod probe;
mod relay;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    rc::Rc,
};

use anyhow::{Context, Result};
use axum::{Router, routing::get};
use evenkeel_plan::network::balancing;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket},
    runtime::Runtime,
    task::{LocalSet, spawn_local},
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt};

use crate::{files::ErrorLog, pool::Pool, probe::Kind};

const BACKLOG: u32 = 4096;

/// Ports on 127.0.0.1. With 0 the kernel chooses.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub api: u16,
    pub etcd: Option<u16>,
    pub events: Option<u16>,
    pub health: u16,
}

pub struct Balancer {
    api: TcpListener,
    etcd: Option<TcpListener>,
    events: Option<TcpListener>,
    health: TcpListener,
    runtime: Runtime,
}

impl Balancer {
    pub fn listen(ports: Ports) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let _in_runtime = runtime.enter();
        let api = listen(ports.api)?;
        let etcd = ports.etcd.map(listen).transpose()?;
        let events = ports.events.map(listen).transpose()?;
        Ok(Self { api, etcd, events, health: listen(ports.health)?, runtime })
    }

    pub fn ports(&self) -> io::Result<Ports> {
        let port = |listener: &TcpListener| listener.local_addr().map(|address| address.port());
        Ok(Ports {
            api: port(&self.api)?,
            etcd: self.etcd.as_ref().map(port).transpose()?,
            events: self.events.as_ref().map(port).transpose()?,
            health: port(&self.health)?,
        })
    }

    /// Serves the servers that `file` lists, until the process is killed.
    pub fn run(self, file: &Path) -> Result<()> {
        LocalSet::new().block_on(&self.runtime, async {
            let api = serve(Kind::Api, self.api)?;
            let etcd = self.etcd.map(|listener| serve(Kind::Etcd, listener)).transpose()?;
            let events = self.events.map(|listener| serve(Kind::Etcd, listener)).transpose()?;
            let health = Router::new().route("/healthz", get(async || "ok\n"));
            spawn_local(axum::serve(self.health, health).into_future());
            let mut error_log = ErrorLog::default();
            // The first pass comes before any of the tasks runs, so no client finds the pools empty.
            loop {
                let read = files::read(file).and_then(|bytes| balancing::parse(&bytes).map_err(anyhow::Error::msg));
                let read = read.with_context(|| format!("keeping the last list, as {} is of no use", file.display()));
                let backends = error_log.ok_or_log(read);
                api.tick(backends.as_ref().map(|backends| &backends.api));
                if let Some(etcd) = &etcd {
                    etcd.tick(backends.as_ref().and_then(|backends| backends.etcd.as_ref()));
                }
                if let Some(events) = &events {
                    events.tick(backends.as_ref().and_then(|backends| backends.events.as_ref()));
                }
                tokio::time::sleep(clock::TICK).await;
            }
        })
    }
}

/// Sets what belongs to the whole process: the log, the limit on open files, and what a panic does.
pub fn prepare_process() -> Result<()> {
    // Reporting a full disk to the log on that disk would be a panic.
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    let ours = Targets::new().with_target("evenkeel", Level::INFO);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(ours))?;
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    // Without one of its tasks the balancer would look healthy and not work. So it exits, and the agent restarts it.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("the balancer ends: {panic}");
        std::process::abort();
    }));
    Ok(())
}

fn listen(port: u16) -> Result<TcpListener> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let bound = TcpSocket::new_v4().and_then(|socket| {
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    });
    bound.with_context(|| format!("cannot listen on {address}"))
}

fn serve(kind: Kind, listener: TcpListener) -> Result<Rc<Pool>> {
    let pool = Rc::new(Pool::new(kind, listener.local_addr()?));
    spawn_local(relay::accept(listener, pool.clone()));
    Ok(pool)
}
