//! The routes by which a controller looks at this node.

use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    routing::{get, post},
};
use evenkeel_api::{
    inspection::{Contact, Examination, LogOrder, LogPage},
    layout::Layout,
    node_api,
    node_state::NodeState,
    status::Status,
};
use evenkeel_transport::{Caller, Refuse};
use tokio::{sync::watch, task::spawn_blocking};

use super::Evidence;
use crate::{
    node::stored,
    server::{
        listener::{self, Bulletin},
        routes::Body,
    },
};

#[derive(Clone)]
struct Subject {
    bulletin: watch::Receiver<Bulletin>,
    layout: Layout,
}

pub fn router(bulletin: watch::Receiver<Bulletin>, layout: Layout) -> Router {
    Router::new()
        .route(node_api::EXAMINATION, post(examination))
        .route(node_api::EVIDENCE, get(evidence))
        .route(node_api::LOG, post(log))
        .with_state(Subject { bulletin, layout })
}

impl Subject {
    /// Refuses whoever may not read the status.
    fn status_for(&self, caller: Caller) -> Result<Status, Refuse> {
        listener::read(&self.bulletin, caller, |notice| notice.status.clone()).map(|Json(status)| status)
    }

    fn node(&self) -> Result<NodeState> {
        stored::existing_node(&self.layout)
    }
}

async fn examination(State(subject): State<Subject>, caller: Caller, body: Body) -> Result<Json<Examination>, Refuse> {
    let status = subject.status_for(caller)?;
    let peers: Vec<Contact> = body.read()?;
    let node = subject.node()?;
    Ok(Json(super::examine(subject.layout, Some(node), peers, Some(status)).await))
}

async fn evidence(State(subject): State<Subject>, caller: Caller) -> Result<Json<Evidence>, Refuse> {
    let status = subject.status_for(caller)?;
    aside(move || super::evidence(&subject.layout, &subject.node()?, Some(&status))).await
}

async fn log(State(subject): State<Subject>, caller: Caller, body: Body) -> Result<Json<Option<LogPage>>, Refuse> {
    subject.status_for(caller)?;
    let order: LogOrder = body.read()?;
    aside(move || super::read_log(&order)).await
}

async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Json<T>, Refuse> {
    Ok(Json(spawn_blocking(work).await.map_err(anyhow::Error::from)??))
}
