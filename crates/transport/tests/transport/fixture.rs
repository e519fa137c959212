//! A cluster's CA, and servers that show it.

use std::{net::SocketAddr, time::Duration};

use axum::{Json, Router, routing::any};
use evenkeel_api::{diagnosis::Diagnosis, node_api::Code};
use evenkeel_pki::{CertificateAuthority, Credential, NodeKey, Secrets};
use evenkeel_transport::{Client, Limits, Refuse, ServerIdentity, serve_within};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::watch,
};

/// Longer than any test, so that whatever happens is not the work of a timeout.
pub const NEVER: Duration = Duration::from_secs(3600);

pub struct Cluster(Credential);

impl Cluster {
    pub fn new() -> Self {
        Self(Secrets::generate(0).unwrap().ca(CertificateAuthority::NodeApi).unwrap().active.clone())
    }

    pub fn showing(&self, key: &NodeKey) -> ServerIdentity {
        ServerIdentity::controller(key, &self.0).unwrap()
    }

    pub async fn controller(&self, router: Router) -> SocketAddr {
        serve(self.showing(&key()), lenient(), router).await
    }

    pub fn client(&self, addresses: &[SocketAddr]) -> Client {
        self.client_with(&key(), addresses)
    }

    pub fn client_with(&self, key: &NodeKey, addresses: &[SocketAddr]) -> Client {
        Client::to_controllers(key, evenkeel_pki::pins(&self.0.certificate).unwrap(), addresses.into()).unwrap()
    }
}

pub fn key() -> NodeKey {
    NodeKey::generate().unwrap()
}

pub fn lenient() -> Limits {
    Limits { step_timeout: NEVER, failure_expiry: NEVER, ..Limits::default() }
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Refuses connections, and keeps other tests from taking the port.
pub fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub async fn serve(showing: ServerIdentity, limits: Limits, router: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(serve_within(limits, listener, watch::channel(showing).1, router));
    address
}

pub fn says(word: &'static str) -> Router {
    Router::new().route("/", any(async move || Json(word)))
}

pub fn refusal(code: Code) -> Refuse {
    Refuse::new(code, Diagnosis::new("no").hint("ask nicely"))
}

pub fn refuses(code: Code) -> Router {
    Router::new().fallback(async move || refusal(code))
}
