//! Serves a router over plain HTTP without authentication, within limits. It must not serve secrets.

use std::time::Duration;

use axum::{Router, http::Request};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Never ends. Dropping it ends its connections too.
pub async fn serve_plain_http(listener: TcpListener, router: Router) {
    let mut connections = JoinSet::new();
    loop {
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let router = router.clone();
        let service = service_fn(move |request: Request<Incoming>| router.clone().oneshot(request));
        let mut http = http1::Builder::new();
        let connection = http.keep_alive(false).max_buf_size(16 << 10).serve_connection(TokioIo::new(stream), service);
        connections.spawn(timeout(CONNECTION_TIMEOUT, connection));
    }
}
