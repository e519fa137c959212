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
/// one may still win. After the last has been tried, they have `patience` left.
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

/// How the server is absent, if it is. Its kernel answers this, however busy the server may be.
pub async fn knock(address: SocketAddr) -> Option<Health> {
    // Four tries within a second, so that a lost packet or two is not taken for a death.
    absence(&first(&[address; 4], STAGGER * 2).await.err()?)
}

/// Other errors, such as a lack of files or ports, are this host's own.
pub fn absence(error: &io::Error) -> Option<Health> {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Some(Health::Refused),
        HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut => Some(Health::Gone(error.to_string())),
        _ => None,
    }
}
