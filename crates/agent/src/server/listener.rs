//! Keeps the node API listening, and serves the node's status and document.

use std::{net::SocketAddr, time::Duration};

use anyhow::Context;
use axum::{Json, Router, extract::State, routing::get};
use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::{self, Code},
    status::Status,
};
use evenkeel_config::{Node, Sha256};
use evenkeel_pki::{Credential, NodeKey};
use evenkeel_transport::{Caller, Refuse, ServerIdentity};
use tokio::{net::TcpListener, sync::watch, task::JoinHandle};

use crate::runtime::reconciler::{Fault, Reconciler, Report};

/// What the controllers may read of this node.
pub type PublishedStatus = Option<NodeSnapshot>;

pub struct NodeSnapshot {
    pub status: Status,
    pub document: Node,
    /// The controllers' keys.
    pub readers: Vec<Sha256>,
}

pub struct Listener {
    routes: Router,
    server: Option<Server>,
}

struct Server {
    input: Input,
    showing: watch::Sender<ServerIdentity>,
    task: JoinHandle<()>,
}

#[derive(Clone, PartialEq)]
pub struct Input {
    pub address: SocketAddr,
    pub key: NodeKey,
    /// The node API's CA, on a controller.
    pub signer: Option<Credential>,
}

impl Listener {
    pub fn new(published_status: watch::Receiver<PublishedStatus>, others: Router) -> Self {
        let own = Router::new()
            .route(node_api::STATUS, get(status))
            .route(node_api::DOCUMENT, get(document))
            .with_state(published_status);
        Self { routes: own.merge(others), server: None }
    }

    fn close(&mut self) {
        if let Some(server) = self.server.take() {
            server.task.abort();
        }
    }
}

async fn status(
    State(published_status): State<watch::Receiver<PublishedStatus>>,
    caller: Caller,
) -> Result<Json<Status>, Refuse> {
    read(&published_status, caller, |notice| notice.status.clone())
}

async fn document(
    State(published_status): State<watch::Receiver<PublishedStatus>>,
    caller: Caller,
) -> Result<Json<Node>, Refuse> {
    read(&published_status, caller, |notice| notice.document.clone())
}

pub fn read<T>(
    published_status: &watch::Receiver<PublishedStatus>,
    caller: Caller,
    part: fn(&NodeSnapshot) -> T,
) -> Result<Json<T>, Refuse> {
    match &*published_status.borrow() {
        Some(notice) if notice.readers.contains(&caller.key) => Ok(Json(part(notice))),
        Some(_) => Err(Refuse::new(Code::Forbidden, Diagnosis::new("only a controller may look at a node"))),
        None => Err(Refuse::new(Code::Unavailable, Diagnosis::new("the agent is starting"))),
    }
}

impl Reconciler for Listener {
    /// Absent on a copy of a node, which must not be taken for the original.
    type Input = Option<Input>;
    type Output = ();
    const DOING: &'static str = "opening the node API";
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, input: &Option<Input>, _: &Report<'_, ()>) -> Result<(), Fault> {
        let Some(input) = input else {
            self.close();
            return Ok(());
        };
        if self.server.as_ref().is_some_and(|server| server.input == *input) {
            return Ok(());
        }
        let showing = match &input.signer {
            Some(signer) => ServerIdentity::controller(&input.key, signer)?,
            None => ServerIdentity::own(&input.key)?,
        };
        if let Some(server) = self.server.as_mut().filter(|server| server.input.address == input.address) {
            server.showing.send_replace(showing);
            server.input = input.clone();
            return Ok(());
        }
        // A controller that got an answer at the node's former address would take this node for a copy.
        if self.server.as_ref().is_some_and(|server| server.input.address.ip() != input.address.ip()) {
            self.close();
        }
        let socket =
            TcpListener::bind(input.address).await.with_context(|| format!("cannot listen on {}", input.address))?;
        let showing = watch::Sender::new(showing);
        let routes = self.routes.clone();
        let shown = showing.subscribe();
        let task = tokio::spawn(async move {
            evenkeel_transport::serve(socket, shown, routes).await;
        });
        self.close();
        self.server = Some(Server { input: input.clone(), showing, task });
        Ok(())
    }
}
