//! Passes CoreDNS's questions on to resolvers that only the host can reach. It serves the pod range and nobody else.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Context;
use evenkeel_api::{membership::Role, status::Progress};
use evenkeel_config::IpFamily;
use evenkeel_host::resolver;
use evenkeel_plan::{host::resolv_conf::ResolvConf, network::dns_relay};
use futures::{StreamExt, stream::FuturesUnordered};
use ipnet::IpNet;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    select,
    time::{sleep, timeout},
};

use crate::{
    node::local::Local,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// These also end a loop, in which the host's resolver asks cluster DNS.
const QUESTIONS_AT_ONCE: usize = 256;
const CONNECTIONS_AT_ONCE: usize = 32;
/// CoreDNS gives up after 2 s, and by then the third resolver must have been asked.
const NEXT_RESOLVER_AFTER: Duration = Duration::from_millis(700);
const ANSWERS_WITHIN: Duration = Duration::from_secs(5);
const IDLE_CONNECTION: Duration = Duration::from_secs(15);
/// The largest size that clients announce with EDNS.
const LARGEST_DATAGRAM: usize = 4096;

pub struct DnsRelay;

#[derive(Clone, PartialEq)]
pub struct Input {
    address: SocketAddr,
    pods: IpNet,
    cluster_dns: IpAddr,
    settings: ResolvConf,
}

impl Input {
    /// Absent on a node that has nothing to relay.
    pub fn of(local: &Local) -> Option<Self> {
        let applied = local.applied_in_cluster().filter(|_| local.node.role == Role::Controller)?;
        let cluster = &applied.generation.config.cluster;
        let cluster_dns = applied.ranges.dns_service();
        let address = dns_relay::address(cluster, &applied.platform.resolvers, cluster_dns, local.node.pod_subnet)?;
        let pods = applied.ranges.pod_range(IpFamily::of(address.ip()))?;
        Some(Self { address, pods, cluster_dns, settings: applied.platform.dns_settings.clone() })
    }
}

impl Reconciler for DnsRelay {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "relaying DNS to the host's resolvers";
    const EVERY: Duration = Duration::ZERO;
    const RETRIES_WITHIN: Duration = Duration::from_secs(5);

    /// It serves until the input changes.
    async fn run(&mut self, input: &Input, report: &Report<'_, ()>) -> Result<(), Fault> {
        let address = input.address;
        let (udp, tcp) = listen(address).with_context(|| format!("cannot relay DNS at {address}"))?;
        report(Progress::Done(()));
        let upstreams = dns_relay::upstreams(resolver::addresses_in(&input.settings), input.cluster_dns);
        Ok(serve(&udp, &tcp, input.pods, &upstreams).await.context("the DNS relay has stopped")?)
    }
}

/// The bridge gets its address only with the first pod, and loses it while it is made again.
fn listen(address: SocketAddr) -> io::Result<(UdpSocket, TcpListener)> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let bind = |kind| {
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        // It counts for an IPv6 socket too.
        sockopt::set_ip_freebind(&socket, true)?;
        sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        net::bind(&socket, &address)?;
        io::Result::Ok(socket)
    };
    let stream = bind(SocketType::STREAM)?;
    net::listen(&stream, 128)?;
    Ok((UdpSocket::from_std(bind(SocketType::DGRAM)?.into())?, TcpListener::from_std(stream.into())?))
}

async fn serve(udp: &UdpSocket, tcp: &TcpListener, clients: IpNet, upstreams: &[SocketAddr]) -> io::Result<()> {
    // A neighbour can route to the pod range, so the address alone keeps nobody out.
    let is_client = |from: SocketAddr| clients.contains(&from.ip());
    let mut questions = FuturesUnordered::new();
    let mut connections = FuturesUnordered::new();
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    loop {
        select! {
            received = udp.recv_from(&mut buffer) => {
                let (length, from) = received?;
                if is_client(from) && dns_relay::is_query(&buffer[..length]) {
                    // With no resolver to ask, the answer is a failure at once.
                    let upstreams = if questions.len() < QUESTIONS_AT_ONCE { upstreams } else { &[] };
                    questions.push(answer_datagram(udp, from, buffer[..length].to_vec(), upstreams));
                }
            }
            accepted = tcp.accept() => {
                let (stream, from) = accepted?;
                if is_client(from) && connections.len() < CONNECTIONS_AT_ONCE {
                    connections.push(answer_connection(stream, upstreams));
                }
            }
            // An error there concerns one client alone.
            Some(_) = questions.next() => {}
            Some(_) = connections.next() => {}
        }
    }
}

async fn answer_datagram(
    udp: &UdpSocket,
    to: SocketAddr,
    query: Vec<u8>,
    upstreams: &[SocketAddr],
) -> io::Result<usize> {
    udp.send_to(&resolve(&query, upstreams, Transport::Udp).await, to).await
}

async fn answer_connection(mut stream: TcpStream, upstreams: &[SocketAddr]) -> io::Result<()> {
    loop {
        let query = timeout(IDLE_CONNECTION, read_message(&mut stream)).await??;
        if !dns_relay::is_query(&query) {
            return Ok(());
        }
        let reply = resolve(&query, upstreams, Transport::Tcp).await;
        timeout(IDLE_CONNECTION, write_message(&mut stream, &reply)).await??;
    }
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

/// Asks the resolvers in their order. The next is asked when one has failed, or is slow.
async fn resolve(query: &[u8], upstreams: &[SocketAddr], transport: Transport) -> Vec<u8> {
    let mut unasked = upstreams.iter();
    let mut asked = FuturesUnordered::new();
    let mut last_reply = None;
    loop {
        if let Some(upstream) = unasked.next() {
            asked.push(timeout(ANSWERS_WITHIN, exchange(query, *upstream, transport)));
        }
        select! {
            outcome = asked.next() => match outcome {
                Some(Ok(Ok(reply))) if dns_relay::is_final(&reply) => return reply,
                Some(Ok(Ok(reply))) => last_reply = Some(reply),
                Some(_) => {}
                None => return last_reply.unwrap_or_else(|| dns_relay::server_failure(query)),
            },
            () = sleep(NEXT_RESOLVER_AFTER), if unasked.len() > 0 => {}
        }
    }
}

async fn exchange(query: &[u8], upstream: SocketAddr, transport: Transport) -> io::Result<Vec<u8>> {
    if let Transport::Tcp = transport {
        let mut stream = TcpStream::connect(upstream).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream).await;
    }
    // Each question has its own port, so that a reply is hard to forge.
    let socket = UdpSocket::bind((IpFamily::of(upstream.ip()).unspecified(), 0)).await?;
    socket.connect(upstream).await?;
    socket.send(query).await?;
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if dns_relay::is_reply_to(query, &buffer[..length]) {
            buffer.truncate(length);
            return Ok(buffer);
        }
    }
}

/// Over TCP, each message follows its length.
pub(super) async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use evenkeel_plan::network::dns;

    use super::*;

    const NO_SUCH_NAME: u8 = 3;
    const REFUSED: u8 = 5;

    fn question(name: &str) -> Option<Vec<u8>> {
        dns::question(name, IpFamily::V4)
    }

    fn reply_with(code: u8, query: &[u8]) -> Vec<u8> {
        let mut reply = dns_relay::server_failure(query);
        reply[3] = code;
        reply
    }

    async fn udp_resolver(code: u8) -> SocketAddr {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(async move {
            let mut buffer = [0; 512];
            while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
                socket.send_to(&reply_with(code, &buffer[..length]), from).await.unwrap();
            }
        });
        address
    }

    /// Its UDP and its TCP address. It serves 127.0.0.1 alone.
    fn relay(upstreams: Vec<SocketAddr>) -> (SocketAddr, SocketAddr) {
        let (udp, tcp) = listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let addresses = (udp.local_addr().unwrap(), tcp.local_addr().unwrap());
        tokio::spawn(async move { serve(&udp, &tcp, "127.0.0.1/32".parse().unwrap(), &upstreams).await });
        addresses
    }

    #[tokio::test]
    async fn a_silent_and_a_refusing_resolver_are_passed_over() {
        let silent = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let upstreams =
            vec![silent.local_addr().unwrap(), udp_resolver(REFUSED).await, udp_resolver(NO_SUCH_NAME).await];
        let query = question("a.test").unwrap();
        assert_eq!(
            exchange(&query, relay(upstreams).0, Transport::Udp).await.unwrap(),
            reply_with(NO_SUCH_NAME, &query)
        );
        assert_eq!(
            exchange(&query, relay(Vec::new()).0, Transport::Udp).await.unwrap(),
            dns_relay::server_failure(&query)
        );
    }

    #[tokio::test]
    async fn an_ipv6_pod_gets_the_answer_of_an_ipv4_resolver() {
        let upstreams = [udp_resolver(NO_SUCH_NAME).await];
        let (udp, tcp) = listen("[::1]:0".parse().unwrap()).unwrap();
        let address = udp.local_addr().unwrap();
        tokio::spawn(async move { serve(&udp, &tcp, "::1/128".parse().unwrap(), &upstreams).await });
        let query = question("a.test").unwrap();
        assert_eq!(exchange(&query, address, Transport::Udp).await.unwrap(), reply_with(NO_SUCH_NAME, &query));
    }

    #[tokio::test]
    async fn a_question_over_tcp_goes_on_over_tcp() {
        let resolver = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (_, address) = relay(vec![resolver.local_addr().unwrap()]);
        tokio::spawn(async move {
            let (mut stream, _) = resolver.accept().await.unwrap();
            let query = read_message(&mut stream).await.unwrap();
            write_message(&mut stream, &reply_with(NO_SUCH_NAME, &query)).await.unwrap();
        });
        let query = question("a.test").unwrap();
        assert_eq!(exchange(&query, address, Transport::Tcp).await.unwrap(), reply_with(NO_SUCH_NAME, &query));
    }

    #[tokio::test]
    async fn nobody_outside_the_pod_range_is_served() {
        let resolver = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let (udp, tcp) = relay(vec![resolver.local_addr().unwrap()]);
        let of_pod = question("pod.test").unwrap();
        for (from, query) in [("127.0.0.2:0", &question("stranger.test").unwrap()), ("127.0.0.1:0", &of_pod)] {
            UdpSocket::bind(from).await.unwrap().send_to(query, udp).await.unwrap();
        }
        let mut first = [0; 512];
        let length = resolver.recv(&mut first).await.unwrap();
        assert_eq!(first[..length], of_pod);

        let stranger = tokio::net::TcpSocket::new_v4().unwrap();
        stranger.bind("127.0.0.2:0".parse().unwrap()).unwrap();
        let mut stream = stranger.connect(tcp).await.unwrap();
        let _ = write_message(&mut stream, &of_pod).await;
        assert!(read_message(&mut stream).await.is_err());
    }
}
