//! Serves a router to callers that have proved a key, within limits.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    extract::FromRequestParts,
    http::{Request, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use evenkeel_api::{diagnosis::Diagnosis, node_api::Code};
use evenkeel_config::Sha256;
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::{
    Refuse, ServerIdentity,
    connection_limiter::{ConnectionLimiter, Permit},
    dial, lock,
    throttle::{Throttle, ThrottleKey},
    tls,
};

const MAX_HEAD_BYTES: usize = 16 << 10;
/// Closing with unread data resets the connection and loses the refusal, so up to this many excess bytes are read and
/// dropped.
const OVERRUN: usize = 32 << 20;
/// Also ends a download that its caller has stopped reading.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub body_bytes: usize,
    /// For a caller with the server's own key: its commands, which send whole configs.
    pub own_body_bytes: usize,
    /// For each of the handshake, the request's head and its body.
    pub step_timeout: Duration,
    pub connections: usize,
    pub connections_per_address: usize,
    /// Requests in flight at once, from all addresses together.
    pub requests_per_key: usize,
    /// How many failed attempts can come at once.
    pub failures: u32,
    /// One failure is forgotten per this interval.
    pub failure_expiry: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        // The agent's own work must never run out of descriptors.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            body_bytes: 64 << 10,
            own_body_bytes: 4 << 20,
            step_timeout: Duration::from_secs(10),
            connections: (descriptors / 2).min(8192) as usize,
            connections_per_address: 32,
            requests_per_key: 32,
            failures: 20,
            failure_expiry: Duration::from_secs(3),
        }
    }
}

/// Who is asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The digest of the public key that it proved in the handshake.
    pub key: Sha256,
    pub address: SocketAddr,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Refuse;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refuse> {
        let caller = parts.extensions.get().copied();
        caller.ok_or_else(|| Refuse::new(Code::Unknown, Diagnosis::new("the caller has proved no key")))
    }
}

/// Never ends. Dropping it ends its connections too.
pub async fn serve(listener: TcpListener, showing: watch::Receiver<ServerIdentity>, router: Router) {
    serve_within(Limits::default(), listener, showing, router).await;
}

pub async fn serve_within(
    limits: Limits,
    listener: TcpListener,
    showing: watch::Receiver<ServerIdentity>,
    router: Router,
) {
    let server = Arc::new(Server { router, limits, throttle: Mutex::default() });
    let connection_limiter = ConnectionLimiter::default();
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            // Such as a lack of descriptors, which would otherwise make this spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let Some((permit, evicted)) = connection_limiter.enter(address.ip(), &limits) else { continue };
        let server = server.clone();
        let shown = showing.borrow().clone();
        connections.spawn(async move {
            tokio::select! {
                _ = evicted => {}
                _ = server.serve_connection(shown, stream, address, &permit) => {}
            }
        });
    }
}

struct Server {
    router: Router,
    limits: Limits,
    throttle: Mutex<Throttle>,
}

impl Server {
    /// A connection that fails is not logged: anyone can make one.
    async fn serve_connection(
        &self,
        shown: ServerIdentity,
        stream: TcpStream,
        address: SocketAddr,
        permit: &Permit,
    ) -> Option<()> {
        dial::set_keepalive(&stream, IDLE_TIMEOUT).ok()?;
        let stream =
            timeout(self.limits.step_timeout, TlsAcceptor::from(shown.config).accept(stream)).await.ok()?.ok()?;
        let caller = Caller { key: tls::key_of(stream.get_ref().1.peer_certificates()?.first()?).ok()?, address };
        let limit = if caller.key == shown.key { self.limits.own_body_bytes } else { self.limits.body_bytes };
        let answer = |request| async move { Ok::<_, Infallible>(self.answer(caller, request, limit, permit).await) };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.limits.step_timeout);
        http.keep_alive(false).max_buf_size(MAX_HEAD_BYTES);
        http.serve_connection(TokioIo::new(stream), service_fn(answer)).await.ok()
    }

    async fn answer(&self, caller: Caller, request: Request<Incoming>, limit: usize, permit: &Permit) -> Response {
        let (mut head, body) = request.into_parts();
        let body = match timeout(self.limits.step_timeout, Self::read(body, limit)).await {
            Ok(Ok(body)) => body,
            Ok(Err((status, why))) => return (status, Refuse::new(Code::Invalid, Diagnosis::new(why))).into_response(),
            Err(_) => {
                let late = Refuse::new(Code::Unavailable, Diagnosis::new("the request took too long to arrive"));
                return (StatusCode::REQUEST_TIMEOUT, late).into_response();
            }
        };
        let throttle_key = ThrottleKey::of(&caller, head.uri.path());
        if !lock(&self.throttle).allows(throttle_key, &self.limits, Instant::now()) {
            let why = Diagnosis::new(format!("too many attempts from {} have failed", caller.address.ip()));
            return Refuse::new(Code::Throttled, why.hint("wait a minute, and try again")).into_response();
        }
        if !permit.begin_request(caller.key, &self.limits) {
            let why = Diagnosis::new("this node has too many requests under way");
            return Refuse::new(Code::Throttled, why.hint("try again when some have ended")).into_response();
        }
        head.extensions.insert(caller);
        let Ok(response) = self.router.clone().oneshot(Request::from_parts(head, Body::from(body))).await;
        let refusal = response.extensions().get().copied().unwrap_or(Code::Invalid);
        let refusal = if response.status().is_success() { None } else { Some(refusal) };
        lock(&self.throttle).record(&caller, throttle_key, refusal, &self.limits, Instant::now());
        response
    }

    async fn read(mut body: Incoming, limit: usize) -> Result<Vec<u8>, (StatusCode, String)> {
        let mut kept = Vec::new();
        let mut size = 0;
        while size <= limit + OVERRUN
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|_| (StatusCode::BAD_REQUEST, "the request is broken off".into()))?;
            let data = frame.into_data().unwrap_or_default();
            size += data.len();
            if size <= limit {
                kept.extend_from_slice(&data);
            }
        }
        if size > limit {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("the request is larger than {limit} bytes")));
        }
        Ok(kept)
    }
}
