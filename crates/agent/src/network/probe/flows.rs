//! Opens the probe's flows. Each try has a new socket, so that connection tracking takes it for a new connection.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use evenkeel_config::IpFamily;
use evenkeel_host::probe::Attachment;
use evenkeel_plan::network::probe::faults::Answer;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::{TcpSocket, TcpStream, UdpSocket},
    time::{sleep, timeout},
};

pub const ANSWERS_WITHIN: Duration = Duration::from_secs(2);
/// When each try begins, in ms. There are several because a packet can be lost, and a Service can have a dead endpoint.
const TRIES: [u64; 6] = [0, 100, 200, 400, 600, 900];
const LONGEST_REPLY: usize = 1024;

/// Where a flow begins.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Pod(&'a Attachment),
    /// From this address of the host, or from the one that its routes choose.
    Host(Option<IpAddr>),
}

impl Origin<'_> {
    pub async fn connect(self, to: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.tcp_socket(to.ip())?;
        if let Self::Host(Some(address)) = self {
            socket.bind((address, 0).into())?;
        }
        socket.connect(to).await
    }

    /// Sends a datagram, and returns the beginning of the reply.
    pub async fn exchange(self, to: SocketAddr, request: &[u8]) -> io::Result<Vec<u8>> {
        let from = if let Self::Host(Some(address)) = self { address } else { IpFamily::of(to.ip()).unspecified() };
        let socket = self.bind_udp((from, 0).into())?;
        socket.connect(to).await?;
        socket.send(request).await?;
        let mut reply = vec![0; LONGEST_REPLY];
        let length = socket.recv(&mut reply).await?;
        reply.truncate(length);
        Ok(reply)
    }

    /// In the family of that address.
    pub fn tcp_socket(self, address: IpAddr) -> io::Result<TcpSocket> {
        self.open(if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 })
    }

    pub fn bind_udp(self, address: SocketAddr) -> io::Result<UdpSocket> {
        let socket = self.open(|| std::net::UdpSocket::bind(address))?;
        socket.set_nonblocking(true)?;
        UdpSocket::from_std(socket)
    }

    fn open<T>(self, socket: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match self {
            Self::Pod(attachment) => attachment.enter(socket)?,
            Self::Host(_) => socket(),
        }
    }
}

/// The best outcome of overlapping tries. It ends at the first that is right, so a sound network sees only one.
pub async fn best_answer<F: Future<Output = io::Result<Answer>>>(attempt: impl Fn() -> F) -> Answer {
    let mut tries: FuturesUnordered<_> = TRIES.into_iter().map(|delay| after(delay, attempt())).collect();
    let mut best = Answer::Silent;
    let collect = async {
        while !best.is_right()
            && let Some(outcome) = tries.next().await
        {
            let answer = match outcome {
                Ok(answer) => answer,
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Answer::Refused,
                Err(_) => Answer::Silent,
            };
            best = answer.min(best.clone());
        }
    };
    let _ = timeout(ANSWERS_WITHIN, collect).await;
    best
}

async fn after<F: Future>(delay_ms: u64, attempt: F) -> F::Output {
    if delay_ms > 0 {
        sleep(Duration::from_millis(delay_ms)).await;
    }
    attempt.await
}

pub async fn connects(origin: Origin<'_>, to: SocketAddr) -> Answer {
    best_answer(|| async move { origin.connect(to).await.map(|_| Answer::Right) }).await
}

pub async fn is_answered(origin: Origin<'_>, to: SocketAddr, request: &[u8]) -> bool {
    best_answer(|| async move { origin.exchange(to, request).await.map(|_| Answer::Right) }).await.is_right()
}

#[cfg(test)]
mod tests {
    use std::{
        future::pending,
        sync::atomic::{AtomicUsize, Ordering},
    };

    use super::*;

    /// The answer and the number of tries that began, when they have these outcomes and all others hang.
    async fn tried(outcomes: &[Option<Answer>]) -> (Answer, usize) {
        let count = &AtomicUsize::new(0);
        let attempt = || async move {
            match outcomes.get(count.fetch_add(1, Ordering::Relaxed)) {
                Some(Some(answer)) => Ok(answer.clone()),
                _ => pending().await,
            }
        };
        (best_answer(attempt).await, count.load(Ordering::Relaxed))
    }

    #[tokio::test(start_paused = true)]
    async fn tries_go_on_until_one_is_right() {
        assert_eq!(tried(&[Some(Answer::Right)]).await, (Answer::Right, 1));
        assert_eq!(tried(&[None, Some(Answer::Refused), Some(Answer::Right)]).await, (Answer::Right, 3));
        assert_eq!(tried(&[None, Some(Answer::Refused)]).await, (Answer::Refused, TRIES.len()));
        assert_eq!(tried(&[]).await, (Answer::Silent, TRIES.len()));
    }
}
