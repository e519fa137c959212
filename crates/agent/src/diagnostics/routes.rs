//! The routes by which a controller inspects this node.

use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    routing::{get, post},
};
use evenkeel_api::{
    inspection::{Contact, Examination, LogPage, LogRequest},
    layout::Layout,
    node_api,
    status::Status,
};
use evenkeel_transport::{Caller, Refuse};
use tokio::{sync::watch, task::spawn_blocking};

use super::Evidence;
use crate::{
    node::stored,
    server::{
        listener::{self, PublishedStatus},
        routes::Body,
    },
};

#[derive(Clone)]
struct RouterState {
    published_status: watch::Receiver<PublishedStatus>,
    layout: Layout,
}

pub fn router(published_status: watch::Receiver<PublishedStatus>, layout: Layout) -> Router {
    Router::new()
        .route(node_api::EXAMINATION, post(examination))
        .route(node_api::EVIDENCE, get(evidence))
        .route(node_api::LOG, post(log))
        .with_state(RouterState { published_status, layout })
}

impl RouterState {
    /// Refuses whoever may not read the status.
    fn status_for(&self, caller: Caller) -> Result<Status, Refuse> {
        listener::read(&self.published_status, caller, |notice| notice.status.clone()).map(|Json(status)| status)
    }
}

async fn examination(
    State(state): State<RouterState>,
    caller: Caller,
    body: Body,
) -> Result<Json<Examination>, Refuse> {
    let status = state.status_for(caller)?;
    let peers: Vec<Contact> = body.read()?;
    let layout = state.layout.clone();
    let Json(node) = blocking(move || stored::existing_node(&layout)).await?;
    Ok(Json(super::examine(state.layout, Some(node), peers, Some(status)).await))
}

async fn evidence(State(state): State<RouterState>, caller: Caller) -> Result<Json<Evidence>, Refuse> {
    let status = state.status_for(caller)?;
    blocking(move || super::evidence(&state.layout, &stored::existing_node(&state.layout)?, Some(&status))).await
}

async fn log(State(state): State<RouterState>, caller: Caller, body: Body) -> Result<Json<Option<LogPage>>, Refuse> {
    state.status_for(caller)?;
    let order: LogRequest = body.read()?;
    blocking(move || super::read_log(&order)).await
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Json<T>, Refuse> {
    Ok(Json(spawn_blocking(work).await.map_err(anyhow::Error::from)??))
}
