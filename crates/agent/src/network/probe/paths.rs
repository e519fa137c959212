//! Tests the paths between this node's probe and those of other nodes, and answers their tests.
//!
//! A sound path costs a few packets between the two probes. Only if those fail do both nodes measure it in detail,
//! and they compare their results over the node API, which does not depend on the pod network.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{Json, Router, extract::State, routing::post};
use evenkeel_api::{
    network_probe::{Flows, PathMeasurement, PathRequest, ProbeEndpoint},
    node_api,
};
use evenkeel_config::{IpFamily, Sha256};
use evenkeel_host::{ping, probe::Attachment};
use evenkeel_plan::network::probe::{
    DNS_PORT, PORT,
    faults::{PathVerdict, PeerReport, ProbeFault, judge_path, of_own_pods},
    peers::{ProbedNodes, ProbedPeer},
};
use evenkeel_transport::{Caller, Client, Error, Refuse};
use futures::future::join_all;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::{
    join,
    net::{TcpListener, UdpSocket},
    sync::watch,
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
    try_join,
};

use super::{
    Identity,
    flows::{ANSWERS_WITHIN, Origin, connects, is_answered},
};
use crate::{clients::node_watch::NodeCache, server::routes::Body};

/// The peer needs [`ANSWERS_WITHIN`] of it to measure.
const PEER_REPORTS_WITHIN: Duration = Duration::from_millis(4500);
/// Begins a datagram that is to be sent back as it is. Any other holds a [`Call`].
const ECHO: u8 = 0;
const SMALL_PING: u16 = 100;
const CALLS_AT_ONCE: usize = 64;
const BACKLOG: u32 = 128;
/// After an error such as a lack of descriptors, which would otherwise make a loop spin.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Asks a probe to open flows to that of `target`. It replies only if they are answered.
#[derive(Serialize, Deserialize)]
struct Call {
    caller: String,
    target: String,
}

/// The probe in one family.
pub struct Probe {
    /// With the prefix length of the node's subnet.
    pub address: IpNet,
    pub identity: Identity,
    pub attachment: Arc<Attachment>,
    pub endpoint: ProbeEndpoint,
    pub nodes: watch::Receiver<Result<NodeCache, String>>,
}

/// The node's probe in each of its families, while it has one.
pub type PublishedProbe = watch::Receiver<Vec<Arc<Probe>>>;

fn for_peer_at(address: IpAddr, published: &PublishedProbe) -> Option<Arc<Probe>> {
    published.borrow().iter().find(|probe| probe.family() == IpFamily::of(address)).cloned()
}

impl Probe {
    pub fn family(&self) -> IpFamily {
        IpFamily::of_range(self.address)
    }

    pub async fn fault_from_host(&self) -> Option<ProbeFault> {
        of_own_pods(&connects(Origin::Host(None), (self.address.addr(), PORT).into()).await)
    }

    pub fn pod(&self) -> Origin<'_> {
        Origin::Pod(&self.attachment)
    }

    pub fn look<T>(&self, look: impl FnOnce(&ProbedNodes) -> T) -> Option<T> {
        self.identity.look(&self.nodes, self.family(), look)
    }

    /// The largest packet that the pods of both nodes send to each other.
    pub fn mtu_with(&self, peer: &ProbedPeer) -> u16 {
        self.endpoint.mtu.min(peer.endpoint.mtu)
    }

    pub async fn test(&self, peer: &ProbedPeer) -> PathVerdict {
        if self.works_with(peer).await {
            return PathVerdict::Works;
        }
        let (own, report) = join!(self.measure(peer), self.report_of(peer));
        judge_path(&own, &report)
    }

    /// In both directions.
    async fn works_with(&self, peer: &ProbedPeer) -> bool {
        let to = socket_of(peer);
        let echo = self.full_size_echo(peer);
        let (tcp, udp, calls_back) =
            join!(connects(self.pod(), to), is_answered(self.pod(), to, &echo), self.calls(peer, &self.identity.name));
        tcp.is_right() && udp && calls_back
    }

    /// Whether the probe of `peer` reaches that of `target`.
    async fn calls(&self, peer: &ProbedPeer, target: &str) -> bool {
        let call = Call { caller: self.identity.name.clone(), target: target.into() };
        is_answered(self.pod(), dns_socket_of(peer), &serde_json::to_vec(&call).unwrap_or_default()).await
    }

    async fn measure(&self, peer: &ProbedPeer) -> PathMeasurement {
        // With this source a filter on the way takes the host's packets for a pod's.
        let host = Origin::Host(Some(self.address.network()));
        let overlay_address = peer.overlay_address;
        let others = self.others_than(peer);
        let (from_pod, from_host, pinged, others) = join!(
            self.flows(self.pod(), peer),
            self.flows(host, peer),
            spawn_blocking(move || ping::largest_answered(overlay_address, &[SMALL_PING])),
            join_all(others.iter().map(|other| self.works_with(other))),
        );
        let overlay_answers = matches!(pinged, Ok(Ok(Some(_))));
        PathMeasurement { from_pod, from_host, overlay_answers, reaches_others: others.contains(&true) }
    }

    async fn flows(&self, origin: Origin<'_>, peer: &ProbedPeer) -> Flows {
        let to = socket_of(peer);
        let echo = self.full_size_echo(peer);
        let (tcp, udp, dns, full_size) = join!(
            connects(origin, to),
            is_answered(origin, to, &[ECHO]),
            is_answered(origin, dns_socket_of(peer), &[ECHO]),
            is_answered(origin, to, &echo),
        );
        Flows { tcp: tcp.is_right(), udp, dns, full_size }
    }

    async fn report_of(&self, peer: &ProbedPeer) -> PeerReport {
        let ProbeEndpoint { node_api, key, .. } = peer.endpoint;
        let Ok(client) = Client::to_node(&self.identity.key, key, node_api) else { return PeerReport::Declined };
        let request = PathRequest { caller: self.identity.name.clone(), from: self.address.addr(), to: peer.address };
        let others = self.others_than(peer);
        let (answer, others) = join!(
            timeout(PEER_REPORTS_WITHIN, client.post(node_api::PATH, &request)),
            join_all(others.iter().map(|other| self.calls(other, &peer.name))),
        );
        match answer {
            Ok(Ok(Some(measured))) => PeerReport::Measured(measured),
            Ok(Ok(None) | Err(Error::Refused(_))) => PeerReport::Declined,
            _ => PeerReport::Silent { others_reach_it: others.contains(&true) },
        }
    }

    fn others_than(&self, peer: &ProbedPeer) -> Vec<ProbedPeer> {
        self.look(|nodes| nodes.others_than(&peer.name)).unwrap_or_default()
    }

    fn peer(&self, name: &str) -> Option<ProbedPeer> {
        self.look(|nodes| nodes.peer(name))?
    }

    fn full_size_echo(&self, peer: &ProbedPeer) -> Vec<u8> {
        let ip_and_udp_headers = if peer.address.is_ipv4() { 28 } else { 48 };
        vec![ECHO; usize::from(self.mtu_with(peer)).saturating_sub(ip_and_udp_headers).max(1)]
    }

    /// Any pod can send a [`Call`], so only one from a probe to a probe is followed.
    fn target_of(&self, datagram: &[u8], sender: SocketAddr) -> Option<ProbedPeer> {
        let call: Call = serde_json::from_slice(datagram).ok()?;
        self.peer(&call.caller).filter(|caller| sender.ip() == caller.address)?;
        self.peer(&call.target)
    }

    fn requester(&self, request: &PathRequest, key: Sha256) -> Option<ProbedPeer> {
        let peer = self.peer(&request.caller)?;
        let is_current = peer.address == request.from && self.address.addr() == request.to;
        (is_current && peer.endpoint.key == key).then_some(peer)
    }
}

fn socket_of(peer: &ProbedPeer) -> SocketAddr {
    (peer.address, PORT).into()
}

fn dns_socket_of(peer: &ProbedPeer) -> SocketAddr {
    (peer.address, DNS_PORT).into()
}

/// The probe's listening sockets. They last as long as its namespace, so that no peer ever finds them closed.
pub struct Responder(#[expect(dead_code, reason = "dropping it ends the tasks")] JoinSet<()>);

impl Responder {
    pub fn start(attachment: &Attachment, probe: PublishedProbe) -> io::Result<Self> {
        let pod = Origin::Pod(attachment);
        let mut tasks = JoinSet::new();
        for address in attachment.addresses.iter().map(IpNet::addr) {
            let tcp = pod.tcp_socket(address)?;
            tcp.bind((address, PORT).into())?;
            tasks.spawn(accept(tcp.listen(BACKLOG)?));
            for port in [PORT, DNS_PORT] {
                tasks.spawn(answer(Arc::new(pod.bind_udp((address, port).into())?), probe.clone()));
            }
        }
        Ok(Self(tasks))
    }
}

async fn accept(listener: TcpListener) {
    loop {
        if listener.accept().await.is_err() {
            sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}

async fn answer(socket: Arc<UdpSocket>, published: PublishedProbe) {
    let mut buffer = vec![0; u16::MAX.into()];
    let mut calls = JoinSet::new();
    loop {
        let Ok((length, sender)) = socket.recv_from(&mut buffer).await else {
            sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        let datagram = &buffer[..length];
        // An echo to another probe's port would come back for ever.
        if datagram.first() == Some(&ECHO) && ![PORT, DNS_PORT].contains(&sender.port()) {
            let _ = socket.send_to(datagram, sender).await;
            continue;
        }
        while calls.try_join_next().is_some() {}
        if let Some(probe) = for_peer_at(sender.ip(), &published)
            && calls.len() < CALLS_AT_ONCE
            && let Some(target) = probe.target_of(datagram, sender)
        {
            calls.spawn(follow_call(probe, target, socket.clone(), sender));
        }
    }
}

/// It tries once, because the caller repeats its call.
async fn follow_call(probe: Arc<Probe>, target: ProbedPeer, socket: Arc<UdpSocket>, caller: SocketAddr) {
    let pod = probe.pod();
    let to = socket_of(&target);
    let flows =
        async { try_join!(pod.connect(to), pod.exchange(to, &[ECHO]), pod.exchange(dns_socket_of(&target), &[ECHO])) };
    if let Ok(Ok(_)) = timeout(ANSWERS_WITHIN, flows).await {
        let _ = socket.send_to(b"ok", caller).await;
    }
}

pub fn router(probe: PublishedProbe) -> Router {
    Router::new().route(node_api::PATH, post(measure_for_peer)).with_state(probe)
}

async fn measure_for_peer(
    State(published): State<PublishedProbe>,
    caller: Caller,
    body: Body,
) -> Result<Json<Option<PathMeasurement>>, Refuse> {
    let request: PathRequest = body.read()?;
    let Some(probe) = for_peer_at(request.from, &published) else { return Ok(Json(None)) };
    let Some(peer) = probe.requester(&request, caller.key) else { return Ok(Json(None)) };
    Ok(Json(Some(probe.measure(&peer).await)))
}
