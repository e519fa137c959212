//! Makes TCP connections without waiting long on a host that is silent.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

use evenkeel_plan::network::balancing::Health;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::net::TcpStream;

use crate::clock;

const STAGGER: Duration = Duration::from_millis(200);

/// Connects to the first of `addresses` that answers. The next is tried when one fails or is overdue, and the overdue
/// one may still win. After the last has been tried, they have `timeout` left.
pub async fn first(addresses: &[SocketAddr], timeout: Duration) -> io::Result<(SocketAddr, TcpStream)> {
    let mut untried = addresses.iter().copied();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::other("no server is listed");
    loop {
        attempts.extend(untried.next().map(async |address| Ok((address, TcpStream::connect(address).await?))));
        let is_last = untried.len() == 0;
        match clock::within(if is_last { timeout } else { STAGGER }, attempts.next()).await {
            Some(Some(Ok(connected))) => return Ok(connected),
            Some(Some(Err(error))) => failure = error,
            Some(None) => return Err(failure),
            None if is_last => return Err(io::Error::new(ErrorKind::TimedOut, "its host does not answer")),
            None => {}
        }
    }
}

/// Tries a TCP connection, which the server's kernel accepts however busy the server is. `None` unless the server is
/// down.
pub async fn check_host(address: SocketAddr) -> Option<Health> {
    // Four tries within a second, so that a lost packet or two is not taken for a death.
    health_from_error(&first(&[address; 4], STAGGER * 2).await.err()?)
}

/// `None` for an error that is local to this host, such as a lack of file descriptors or ports.
pub fn health_from_error(error: &io::Error) -> Option<Health> {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Some(Health::Refused),
        HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut => Some(Health::Gone(error.to_string())),
        _ => None,
    }
}
