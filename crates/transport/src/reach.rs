//! Finds out, before a join, whether two hosts reach each other on the ports that they will need.
//!
//! The joining host answers with an `echo` string that it has given the controller. That distinguishes it from another
//! host with the same address, and from a firewall that accepts connections on its behalf.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    thread::JoinHandle,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::dial;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
const RESEND: Duration = Duration::from_millis(250);

/// The ports are free again when dropping this returns.
pub struct Listening {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Answers on a thread of its own, so that neither answering nor closing depends on the caller's runtime.
pub async fn listen(tcp: &[SocketAddr], udp: Option<SocketAddr>, echo: &str) -> Result<Listening> {
    let tcp = tcp.to_vec();
    let echo = echo.to_owned();
    let (stop, stopped) = oneshot::channel();
    let (bound, is_bound) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => drop(bound.send(Err(error.into()))),
            Ok(runtime) => runtime.block_on(async {
                let _ = bound.send(start(&tcp, udp, &echo).await);
                let _ = stopped.await;
            }),
        }
    })?;
    let listening = Listening { stop: Some(stop), thread: Some(thread) };
    is_bound.await?.map(|()| listening)
}

async fn start(tcp: &[SocketAddr], udp: Option<SocketAddr>, echo: &str) -> Result<()> {
    for address in tcp {
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on TCP {address}"))?;
        tokio::spawn(answer_tcp(listener, echo.into()));
    }
    if let Some(address) = udp {
        let socket = UdpSocket::bind(address).await.with_context(|| format!("cannot listen on UDP {address}"))?;
        tokio::spawn(answer_udp(socket, echo.into()));
    }
    Ok(())
}

async fn answer_tcp(listener: TcpListener, echo: String) {
    loop {
        match listener.accept().await {
            Ok((mut stream, _)) => drop(stream.write_all(echo.as_bytes()).await),
            Err(_) => sleep(RESEND).await,
        }
    }
}

/// Answers only senders that know the echo, so that it cannot be used to reflect traffic.
async fn answer_udp(socket: UdpSocket, echo: String) {
    let mut received = vec![0; echo.len() + 1];
    while let Ok((length, from)) = socket.recv_from(&mut received).await {
        if &received[..length] == echo.as_bytes() {
            let _ = socket.send_to(echo.as_bytes(), from).await;
        }
    }
}

pub async fn connects(address: SocketAddr) -> Result<()> {
    dial::connect(address).await.map(drop).with_context(|| format!("cannot connect to TCP {address}"))
}

pub async fn expect_echo(address: SocketAddr, echo: &str) -> Result<()> {
    let mut stream = dial::connect(address).await.with_context(|| format!("cannot connect to TCP {address}"))?;
    let mut received = vec![0; echo.len()];
    let is_read = matches!(timeout(ANSWER_TIMEOUT, stream.read_exact(&mut received)).await, Ok(Ok(_)));
    ensure!(is_read && received == echo.as_bytes(), "something other than the joining host answers at TCP {address}");
    Ok(())
}

pub async fn expect_udp_echo(address: SocketAddr, echo: &str) -> Result<()> {
    let ask = async {
        let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(address).await?;
        let mut received = vec![0; echo.len() + 1];
        loop {
            socket.send(echo.as_bytes()).await?;
            if let Ok(length) = timeout(RESEND, socket.recv(&mut received)).await {
                ensure!(&received[..length?] == echo.as_bytes(), "something other than the joining host answers");
                return Ok(());
            }
        }
    };
    let outcome = timeout(ANSWER_TIMEOUT, ask).await.unwrap_or_else(|_| Err(anyhow!("no reply")));
    outcome.with_context(|| format!("cannot reach UDP {address}"))
}
