//! A node API client, for whichever controller can answer or for one particular node.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::Bytes,
    http::{Method, Request, Response, StatusCode, header},
};
use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::{self, Code},
};
use evenkeel_config::Sha256;
use evenkeel_pki::NodeKey;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    Error, Refuse, dial, lock,
    tls::{Peer, client_config},
};

const TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_ANSWER: usize = 32 << 20;
/// A controller asks many nodes at once, and trusts no worker.
const LARGEST_ANSWER_OF_NODE: usize = 256 << 10;

/// It keeps no connection, so it works on any runtime. A request that is cut off goes to the next address, so every
/// request must be safe to repeat.
#[derive(Clone)]
pub struct Client {
    tls: TlsConnector,
    /// In the order in which they are tried. Clones share it.
    addresses: Arc<Mutex<Vec<SocketAddr>>>,
    timeout: Duration,
    largest_answer: usize,
    no_answer: &'static str,
}

/// A file that is being downloaded.
pub struct Download {
    /// Where in the file it begins.
    pub start: u64,
    from: SocketAddr,
    body: Incoming,
    client: Client,
}

struct Call<'a> {
    method: Method,
    path: &'a str,
    body: Bytes,
    /// Asks for a file from this byte on.
    offset: Option<u64>,
}

enum Answer {
    Body(Bytes),
    Stream(Response<Incoming>),
}

impl Client {
    pub fn to_controllers(key: &NodeKey, pins: Vec<Sha256>, addresses: Vec<SocketAddr>) -> anyhow::Result<Self> {
        Self::new(key, Peer::Controller { pins }, addresses, "no controller answers")
    }

    pub fn to_node(key: &NodeKey, their_key: Sha256, address: SocketAddr) -> anyhow::Result<Self> {
        let client = Self::new(key, Peer::Node { key: their_key }, vec![address], "its agent does not answer")?;
        Ok(Self { largest_answer: LARGEST_ANSWER_OF_NODE, ..client })
    }

    /// A client for only the address that last answered, for a series of requests that another could not continue.
    pub fn to_last_answering(&self) -> Self {
        let first = Vec::from_iter(lock(&self.addresses).first().copied());
        Self { addresses: Arc::new(Mutex::new(first)), ..self.clone() }
    }

    fn new(key: &NodeKey, peer: Peer, addresses: Vec<SocketAddr>, no_answer: &'static str) -> anyhow::Result<Self> {
        let tls = Arc::new(client_config(key, peer)?).into();
        Ok(Self {
            tls,
            addresses: Arc::new(Mutex::new(addresses)),
            timeout: TIMEOUT,
            largest_answer: LARGEST_ANSWER,
            no_answer,
        })
    }

    /// Sets how long a connected server may take to answer. A dead host is still noticed sooner.
    pub fn with_answer_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Accepts an answer of up to this many bytes.
    pub fn taking(self, largest_answer: usize) -> Self {
        Self { largest_answer, ..self }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.json(Method::GET, path, Bytes::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, Error> {
        let body = serde_json::to_vec(body).map_err(|error| invalid(format!("cannot write the request: {error}")))?;
        self.json(Method::POST, path, body.into()).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.json(Method::DELETE, path, Bytes::new()).await
    }

    /// Gets what [`crate::send_file`] sends. A controller that lacks the file is passed over.
    pub async fn download(&self, path: &str, offset: u64) -> Result<Download, Error> {
        let call = Call { method: Method::GET, path, body: Bytes::new(), offset: Some(offset) };
        let (from, Answer::Stream(response)) = self.ask(&call).await? else {
            return Err(invalid(format!("the answer to {path} is not a file")));
        };
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok(Download { start, from, body: response.into_body(), client: self.clone() })
    }

    async fn json<T: DeserializeOwned>(&self, method: Method, path: &str, body: Bytes) -> Result<T, Error> {
        let (from, Answer::Body(body)) = self.ask(&Call { method, path, body, offset: None }).await? else {
            return Err(invalid(format!("the answer to {path} is a file")));
        };
        serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).map_err(|error| {
            // What serde quotes may be a secret.
            let error = error.to_string();
            let why = error.split('"').next().unwrap_or_default();
            invalid(format!("cannot understand the answer of {from} to {path}: {why}"))
        })
    }

    async fn ask(&self, call: &Call<'_>) -> Result<(SocketAddr, Answer), Error> {
        let mut remaining = lock(&self.addresses).clone();
        let mut errors = Vec::new();
        while let Some((address, stream)) = dial::first_of(&self.tls, &mut remaining, &mut errors).await {
            match self
                .with_timeout(address, exchange(address, stream, call, self.largest_answer))
                .await
                .and_then(|answer| answer)
            {
                Err(error) if call.another_may_answer(&error) => {
                    self.try_last(address);
                    errors.push(error);
                }
                outcome => {
                    lock(&self.addresses).sort_by_key(|other| *other != address);
                    return outcome.map(|answer| (address, answer));
                }
            }
        }
        Err(self.most_informative(errors))
    }

    async fn with_timeout<T>(
        &self,
        address: SocketAddr,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, Error> {
        let why = match timeout(self.timeout, work).await {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(error)) => format!("the connection broke: {}", error.root_cause()),
            Err(_) => format!("no answer within {:.0} s", self.timeout.as_secs_f64()),
        };
        Err(Error::Unreachable(format!("{address}: {why}")))
    }

    fn try_last(&self, address: SocketAddr) {
        lock(&self.addresses).sort_by_key(|other| *other == address);
    }

    fn most_informative(&self, mut errors: Vec<Error>) -> Error {
        // Sorted, so that the same errors give the same message in whichever order they came.
        errors.sort_by_key(|error| {
            let rank = match error {
                Error::Refused(refusal) if refusal.code == Code::Unavailable => 0,
                Error::Refused(_) => 1,
                Error::OtherCluster(_) => 2,
                Error::Unreachable(_) => 3,
            };
            (rank, error.to_string())
        });
        let all = errors.iter().map(Error::to_string).collect::<Vec<_>>().join("; ");
        match errors.into_iter().next() {
            Some(Error::Unreachable(_)) => Error::Unreachable(format!("{}: {all}", self.no_answer)),
            Some(error) => error,
            None => Error::Unreachable("no controller's address is known".into()),
        }
    }
}

impl Call<'_> {
    fn another_may_answer(&self, error: &Error) -> bool {
        match error.code() {
            None | Some(Code::Unavailable) => true,
            // A controller that runs an earlier evenkeel lacks this route.
            Some(Code::NotFound) if self.path == node_api::NETWORK_POLICIES => true,
            Some(code) => code == Code::NotFound && self.offset.is_some(),
        }
    }
}

impl Download {
    /// `None` at the end of the file.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let next = async { Ok(self.body.frame().await.transpose()?) };
        let frame = self.client.with_timeout(self.from, next).await.inspect_err(|_| self.client.try_last(self.from))?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    /// Makes the client prefer any other controller, because what this one sent was wrong.
    pub fn distrust(self) -> SocketAddr {
        self.client.try_last(self.from);
        self.from
    }
}

/// The outer error is the connection's, and the inner one the server's.
async fn exchange(
    address: SocketAddr,
    stream: TlsStream<TcpStream>,
    call: &Call<'_>,
    largest_answer: usize,
) -> anyhow::Result<Result<Answer, Error>> {
    let mut request = Request::builder().method(&call.method).uri(call.path);
    request = request.header(header::HOST, address.to_string()).header(header::CONTENT_TYPE, "application/json");
    if let Some(offset @ 1..) = call.offset {
        request = request.header(header::RANGE, format!("bytes={offset}-"));
    }
    let Ok(request) = request.body(Full::new(call.body.clone())) else {
        return Ok(Err(invalid("the request's path has a character that no path can have".into())));
    };
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // It ends when the response has been read or dropped.
    tokio::spawn(connection);
    let response = sender.send_request(request).await?;
    let status = response.status();
    if status.is_success() && call.offset.is_some() {
        return Ok(Ok(Answer::Stream(response)));
    }
    let body = Limited::new(response.into_body(), largest_answer).collect().await;
    let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    Ok(if status.is_success() { Ok(Answer::Body(body)) } else { Err(Error::Refused(Refuse::read(status, &body).0)) })
}

fn invalid(message: String) -> Error {
    Error::Refused(Refuse::new(Code::Invalid, Diagnosis::new(message)).0)
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, extract::Path, routing::get};
    use tokio::{net::TcpListener, sync::watch};

    use super::*;
    use crate::ServerIdentity;

    #[tokio::test]
    async fn a_node_may_answer_with_256_kib_and_no_more() {
        let key = NodeKey::generate().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::to_node(&key, key.digest().unwrap(), listener.local_addr().unwrap()).unwrap();
        let router = Router::new().route("/{size}", get(async |Path(size): Path<usize>| Json("x".repeat(size - 2))));
        tokio::spawn(crate::serve(listener, watch::channel(ServerIdentity::own(&key).unwrap()).1, router));
        client.get::<String>("/262144").await.unwrap();
        let error = client.get::<String>("/262145").await.unwrap_err();
        assert!(error.to_string().contains("length limit"), "{error}");
    }
}
