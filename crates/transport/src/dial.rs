//! A verified connection to the first of several addresses that gives one.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use evenkeel_config::Sha256;
use evenkeel_pki::NodeKey;
use futures::{StreamExt, stream::FuturesUnordered};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{Error, tls};

/// How long one address is tried alone before the next is tried in parallel.
const HEAD_START: Duration = Duration::from_millis(300);
/// The peer's kernel answers this, however busy its agent is. It leaves room for two lost packets.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// A peer whose kernel has said nothing for this long has lost its power or its link.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(6);

/// Removes from `remaining` each address that fails, and the one that works. Those that only lost the race stay.
pub(crate) async fn first_of(
    tls: &TlsConnector,
    remaining: &mut Vec<SocketAddr>,
    errors: &mut Vec<Error>,
) -> Option<(SocketAddr, TlsStream<TcpStream>)> {
    let mut waiting = remaining.clone().into_iter();
    let mut racing = FuturesUnordered::new();
    loop {
        racing.extend(waiting.next().map(|address| async move { (address, dial(tls, address).await) }));
        let (address, outcome) = tokio::select! {
            biased;
            ended = racing.next() => ended?,
            () = sleep(HEAD_START), if waiting.len() > 0 => continue,
        };
        remaining.retain(|other| *other != address);
        match outcome {
            Ok(stream) => return Some((address, stream)),
            Err(error) => errors.push(error),
        }
    }
}

/// The digest of the key that another host proves at `address`.
pub async fn key_at(own: &NodeKey, address: SocketAddr) -> anyhow::Result<Sha256> {
    let stream = dial(&Arc::new(tls::client_config(own, tls::Peer::Anyone)?).into(), address).await?;
    let own_address = stream.get_ref().0.local_addr()?.ip();
    anyhow::ensure!(own_address.is_loopback() || own_address != address.ip(), "the address is this host's own");
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    Ok(tls::key_of(shown.context("it shows no certificate")?)?)
}

pub(crate) async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.unwrap_or_else(|_| Err(io::Error::other("no reply")))
}

/// Makes a connection fail once the peer has been gone for `silence`, whether or not there is anything to send.
pub(crate) fn set_keepalive(stream: &TcpStream, silence: Duration) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(silence / 2).with_interval(Duration::from_secs(1)))?;
    socket.set_tcp_user_timeout(Some(silence))?;
    stream.set_nodelay(true)
}

async fn dial(tls: &TlsConnector, address: SocketAddr) -> Result<TlsStream<TcpStream>, Error> {
    let unreachable = |why: &str| Error::Unreachable(format!("{address}: {why}"));
    let stream = connect(address).await.and_then(|stream| set_keepalive(&stream, DEAD_PEER_TIMEOUT).map(|()| stream));
    let stream = stream.map_err(|error| unreachable(&error.to_string()))?;
    let handshake = timeout(HANDSHAKE_TIMEOUT, tls.connect(address.ip().into(), stream)).await;
    handshake.map_err(|_| unreachable("it takes connections, but does not answer"))?.map_err(|error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(why)) if *why == tls::OTHER_CLUSTER => Error::OtherCluster(address),
            Some(rustls::Error::InvalidCertificate(why)) if *why == tls::NO_CONTROLLER => {
                unreachable("it is not a controller")
            }
            Some(rustls::Error::InvalidCertificate(why)) if *why == tls::OTHER_NODE => {
                unreachable("a different node answers there")
            }
            _ => unreachable(&format!("the TLS handshake failed: {error}")),
        }
    })
}
