//! What slow, large and failing requests can cost.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::routing::any;
use evenkeel_api::node_api::{Code, OFFER, SYNC};
use evenkeel_transport::{Client, Limits};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpSocket, TcpStream},
    sync::Notify,
};

use crate::fixture::{Cluster, key, lenient, listen, refusal, refuses, says, serve};

async fn connect_from(host: u8, to: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    socket.connect(to).await.unwrap()
}

/// Waits until the server ends the connection.
async fn ends(mut stream: impl AsyncRead + Unpin) {
    let _ = stream.read_to_end(&mut Vec::new()).await;
}

/// Passes one connection on from another address. Of what the client sends, only the first `bytes` get through.
async fn relay(host: u8, to: SocketAddr, bytes: u64) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        let (from_client, to_client) = listener.accept().await.unwrap().0.into_split();
        let (stall, _kept_open) = tokio::io::duplex(1);
        let mut client = tokio::io::join(from_client.take(bytes).chain(stall), to_client);
        let _ = copy_bidirectional(&mut client, &mut connect_from(host, to).await).await;
    });
    address
}

async fn code(client: &Client, path: &str) -> Option<Code> {
    client.get::<String>(path).await.map_or_else(|error| Some(error.code().unwrap()), |_| None)
}

#[tokio::test]
async fn a_large_body_or_head_is_refused() {
    let cluster = Cluster::new();
    let client = cluster.client(&[cluster.controller(says("fine")).await]);
    let limit = lenient().body_bytes;
    assert_eq!(client.post::<String>("/", &"x".repeat(limit - 2)).await.unwrap(), "fine");
    for size in [limit - 1, 2 << 20] {
        let error = client.post::<String>("/", &"x".repeat(size)).await.unwrap_err();
        assert_eq!(error.to_string(), "the request is larger than 65536 bytes");
    }
    assert!(client.get::<String>(&format!("/?{}", "x".repeat(40_000))).await.is_err());
    assert_eq!(client.get::<String>(&format!("/?{}", "x".repeat(4_000))).await.unwrap(), "fine");
}

#[tokio::test]
async fn a_client_that_stalls_at_any_step_is_dropped() {
    let cluster = Cluster::new();
    let limits = Limits { step_timeout: Duration::from_millis(500), ..lenient() };
    let address = serve(cluster.showing(&key()), limits, says("fine")).await;
    // The handshake takes about a kilobyte, and the head here twelve more.
    let path = format!("/?{}", "x".repeat(12_000));
    let body = "x".repeat(50_000);
    for bytes in [0, 100, 5_000, 40_000] {
        let client = cluster.client(&[relay(1, address, bytes).await]);
        let error = client.post::<String>(&path, &body).await.unwrap_err();
        let was_own_timeout = ["no answer within", "does not answer"].iter().any(|own| error.to_string().contains(own));
        assert!(error.is_transient() && !was_own_timeout, "{bytes}: {error}");
    }
}

#[tokio::test]
async fn silent_connections_hold_nobody_up_and_end_no_long_poll() {
    let cluster = Cluster::new();
    let asked = Arc::new(Notify::new());
    let released = Arc::new(Notify::new());
    let has_asked = asked.clone();
    let release = released.clone();
    let poll = async move || {
        has_asked.notify_one();
        release.notified().await;
    };
    let limits = Limits { connections: 8, connections_per_address: 4, ..lenient() };
    let address = serve(cluster.showing(&key()), limits, says("fine").route(SYNC, any(poll))).await;
    let client = cluster.client(&[address]);
    let poller = client.with_answer_timeout(crate::fixture::NEVER);
    let polling = tokio::spawn(async move { poller.get::<()>(SYNC).await });
    asked.notified().await;

    let mut silent = Vec::new();
    for host in (0..30).map(|number| 1 + number % 3) {
        let mut stream = connect_from(host, address).await;
        stream.write_all(&[22]).await.unwrap();
        silent.push(stream);
    }
    assert_eq!(client.get::<String>("/").await.unwrap(), "fine");
    ends(silent.remove(0)).await;
    released.notify_one();
    assert_eq!(polling.await.unwrap(), Ok(()));
}

#[tokio::test]
async fn failed_tokens_throttle_joins_from_that_address_and_nothing_else() {
    let cluster = Cluster::new();
    let address = cluster.controller(says("fine").route(OFFER, any(async || refusal(Code::Token)))).await;
    for _ in 0..lenient().failures {
        assert_eq!(code(&cluster.client(&[address]), OFFER).await, Some(Code::Token));
    }
    let client = cluster.client(&[address]);
    assert_eq!(code(&client, "/").await, None);
    assert_eq!(code(&client, OFFER).await, Some(Code::Throttled));
    assert_eq!(code(&cluster.client(&[relay(2, address, u64::MAX).await]), OFFER).await, Some(Code::Token));
}

#[tokio::test]
async fn an_unknown_key_is_throttled_until_it_has_joined() {
    let cluster = Cluster::new();
    let router = refuses(Code::Unknown).route(OFFER, any(async || axum::Json("welcome")));
    let address = serve(cluster.showing(&key()), Limits { failures: 2, ..lenient() }, router).await;
    let client = cluster.client(&[address]);
    for wanted in [Code::Unknown, Code::Unknown, Code::Throttled] {
        assert_eq!(code(&client, SYNC).await, Some(wanted));
    }
    assert_eq!(code(&cluster.client(&[address]), SYNC).await, Some(Code::Unknown));
    assert_eq!([code(&client, OFFER).await, code(&client, SYNC).await], [None, Some(Code::Unknown)]);
}
