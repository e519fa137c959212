//! This node's part in local volumes: it keeps their images mounted, and does what the controllers ask.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::{Json, Router, extract::State, routing::post};
use evenkeel_api::{
    layout::Layout,
    node_api::{self, Code},
    volumes::{Location, Reply, Request, Stored},
};
use evenkeel_host::{mounts, volumes};
use evenkeel_transport::{Caller, Refuse};
use tokio::{
    sync::{Notify, watch},
    task::spawn_blocking,
    time::sleep,
};
use tracing::warn;

use crate::{
    runtime::reconciler::{Fault, Reconciler, Report},
    server::{
        listener::{self, PublishedStatus},
        routes::Body,
    },
};

/// Long, because an attempt may check a whole file system.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// Short enough to fall between the end of a pod and the start of its successor.
const WHILE_RESIZE_WAITS: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Mounted,
    /// The node has left its cluster.
    Unmounted,
}

pub struct VolumeMounts {
    layout: Layout,
    requested: Arc<Notify>,
    state: MountState,
}

#[derive(Clone, Default)]
struct MountState {
    /// Each with its warning, and the time of the attempt.
    failures: BTreeMap<Location, (String, Instant)>,
    resize_waits: bool,
}

#[derive(Clone)]
struct Routes {
    published_status: watch::Receiver<PublishedStatus>,
    layout: Layout,
    requested: Arc<Notify>,
}

impl VolumeMounts {
    pub fn new(layout: Layout) -> Self {
        Self { layout, requested: Arc::default(), state: MountState::default() }
    }

    pub fn router(&self, published_status: watch::Receiver<PublishedStatus>) -> Router {
        Router::new()
            .route(node_api::VOLUME, post(change))
            .route(node_api::STORED_VOLUMES, post(list))
            .with_state(Routes { published_status, layout: self.layout.clone(), requested: self.requested.clone() })
    }
}

impl Reconciler for VolumeMounts {
    type Input = Wanted;
    /// Warnings for `status`.
    type Output = Vec<String>;
    const DOING: &'static str = "mounting local volumes";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, wanted: &Wanted, _: &Report<'_, Vec<String>>) -> Result<Vec<String>, Fault> {
        if *wanted == Wanted::Unmounted {
            self.state = MountState::default();
            spawn_blocking(volumes::release_all).await??;
            return Ok(Vec::new());
        }
        let layout = self.layout.clone();
        let before = self.state.clone();
        self.state = spawn_blocking(move || maintain(&layout, &before)).await??;
        Ok(self.state.failures.values().map(|(warning, _)| warning.clone()).collect())
    }

    async fn nudged(&mut self) {
        if self.state.resize_waits {
            sleep(WHILE_RESIZE_WAITS).await;
        } else {
            self.requested.notified().await;
        }
    }
}

fn maintain(layout: &Layout, before: &MountState) -> Result<MountState> {
    let mut state = MountState::default();
    let mut images = volumes::list(&volumes::directories(layout));
    images.retain(|stored| stored.is_image);
    if images.is_empty() {
        return Ok(state);
    }
    let table = mounts::list()?;
    for Stored { at, .. } in images {
        let earlier = before.failures.get(&at);
        if let Some(recent) = earlier.filter(|(_, tried)| tried.elapsed() < RETRY_AFTER) {
            state.failures.insert(at, recent.clone());
            continue;
        }
        match volumes::maintain(&at, &table) {
            Ok(reply) => state.resize_waits |= reply == Reply::InUse,
            Err(error) => {
                let warning = format!("the local volume {}: {error:#}", at.name);
                if earlier.is_none_or(|(known, _)| *known != warning) {
                    warn!("{warning}");
                }
                state.failures.insert(at, (warning, Instant::now()));
            }
        }
    }
    Ok(state)
}

async fn change(State(routes): State<Routes>, caller: Caller, body: Body) -> Result<Json<Reply>, Refuse> {
    let Json(()) = listener::read(&routes.published_status, caller, |_| ())?;
    let request: Request = body.read()?;
    if let Request::Create { at, .. } | Request::Expand { at, .. } | Request::Remove { at } = &request
        && !at.is_valid()
    {
        return Err(Code::Invalid.because(format!("{:?} is no place for a volume", at.directory())).into());
    }
    let layout = routes.layout;
    let work = move || match request {
        Request::Create { at, bytes } => volumes::create(&layout, &at, bytes).map(|()| Reply::Done),
        Request::Expand { at, bytes } => volumes::expand(&layout, &at, bytes),
        Request::Remove { at } => volumes::remove(&at).map(|()| Reply::Done),
        Request::Mount { directory } => volumes::remember(&layout, &directory).map(|()| Reply::Done),
    };
    let done = spawn_blocking(work).await.map_err(anyhow::Error::from)?;
    routes.requested.notify_one();
    Ok(Json(done.map_err(|error| Code::Failed.because(format!("{error:#}")))?))
}

async fn list(State(routes): State<Routes>, caller: Caller, body: Body) -> Result<Json<Vec<Stored>>, Refuse> {
    let Json(()) = listener::read(&routes.published_status, caller, |_| ())?;
    let mut directories: BTreeSet<PathBuf> = body.read()?;
    let work = move || {
        directories.extend(volumes::directories(&routes.layout));
        volumes::list(&directories)
    };
    Ok(Json(spawn_blocking(work).await.map_err(anyhow::Error::from)?))
}
