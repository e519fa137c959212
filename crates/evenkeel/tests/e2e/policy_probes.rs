//! Sends packets between pods from the test itself, through sockets in the pods' network namespaces. A round of
//! hundreds of probes takes milliseconds.

use std::{
    collections::BTreeMap,
    fs, mem,
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use evenkeel_api::network_policy::Protocol;
use socket2::{Domain, Socket, Type};

use crate::harness::Node;

const SCTP: i32 = 132;
const SCTP_INIT: u8 = 1;
/// A round ends earlier, once all that is expected has arrived.
const LONGEST_ROUND: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub from: IpAddr,
    pub to: SocketAddr,
    pub protocol: Protocol,
}

/// The sockets at one address of a pod.
struct Station<'a> {
    node: &'a Node,
    namespace: String,
    listeners: Vec<TcpListener>,
    receivers: Vec<UdpSocket>,
    /// It keeps its port, so each round continues the flows that earlier policies allowed.
    sender: UdpSocket,
    /// A raw socket, which needs no SCTP in the kernel.
    sctp: UdpSocket,
}

#[derive(Default)]
pub struct Prober<'a> {
    stations: BTreeMap<IpAddr, Station<'a>>,
    /// Each packet carries a number that no other has had.
    next_number: u32,
}

impl<'a> Prober<'a> {
    /// Listens at the address of a running pod of that node.
    pub fn add(&mut self, node: &'a Node, address: IpAddr, ports: &[u16]) {
        let names = fs::read_dir(node.host.path("/run/netns")).unwrap();
        let mut names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let has_address =
            |name: &String| node.host.on_named_network(name, || UdpSocket::bind((address, 0)).is_ok()).unwrap_or(false);
        let namespace = names.find(has_address).unwrap_or_else(|| panic!("no namespace has {address}"));
        let open = || {
            let local = SocketAddr::new(address, 0);
            let raw = Socket::new(Domain::for_address(local), Type::RAW, Some(SCTP.into())).unwrap();
            raw.bind(&local.into()).unwrap();
            let listeners = Vec::from_iter(ports.iter().map(|port| TcpListener::bind((address, *port)).unwrap()));
            let receivers = Vec::from_iter(ports.iter().map(|port| UdpSocket::bind((address, *port)).unwrap()));
            (listeners, receivers, UdpSocket::bind(local).unwrap(), UdpSocket::from(raw))
        };
        let (listeners, receivers, sender, sctp) = node.host.on_named_network(&namespace, open).unwrap();
        listeners.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        receivers.iter().chain([&sctp]).for_each(|socket| socket.set_nonblocking(true).unwrap());
        self.stations.insert(address, Station { node, namespace, listeners, receivers, sender, sctp });
    }

    /// Sends all probes at once. Returns whether each TCP connection was made, and each other packet arrived.
    pub fn round(&mut self, probes: &[Probe], expected: &[bool]) -> Vec<bool> {
        let first_number = self.next_number + 1;
        self.next_number += probes.len() as u32;
        let mut tcp_sockets = BTreeMap::new();
        for (address, station) in &self.stations {
            let is_own = |index: &usize| probes[*index].from == *address && probes[*index].protocol == Protocol::Tcp;
            let open = |index: usize| (index, tcp_socket(probes[index].to));
            let open_all = || Vec::from_iter((0..probes.len()).filter(is_own).map(open));
            tcp_sockets.extend(station.node.host.on_named_network(&station.namespace, open_all).unwrap());
        }
        for (index, probe) in probes.iter().enumerate() {
            let (station, number) = (&self.stations[&probe.from], first_number + index as u32);
            // What counts is what arrives. A connection is still in progress here.
            let _ = match probe.protocol {
                Protocol::Tcp => tcp_sockets[&index].connect(&probe.to.into()).map(|()| 0),
                Protocol::Udp => station.sender.send_to(&number.to_be_bytes(), probe.to),
                Protocol::Sctp => station.sctp.send_to(&sctp_init(probe.to.port(), number), (probe.to.ip(), 0)),
            };
        }
        let began = Instant::now();
        let mut arrived = vec![false; probes.len()];
        let mut is_last_look = false;
        loop {
            for number in self.stations.values().flat_map(Station::receive) {
                if let Some(index) = number.checked_sub(first_number) {
                    arrived[index as usize] = true;
                }
            }
            for (index, socket) in &tcp_sockets {
                arrived[*index] |= socket.peer_addr().is_ok();
            }
            let is_complete = arrived.iter().zip(expected).all(|(arrived, expected)| *arrived || !expected);
            // One more look, for a forbidden packet that was just behind the last allowed one.
            if mem::replace(&mut is_last_look, is_complete || began.elapsed() > LONGEST_ROUND) {
                return arrived;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Station<'_> {
    /// Empties the sockets, and returns the packets' numbers.
    fn receive(&self) -> Vec<u32> {
        let number = |bytes: &[u8]| u32::from_be_bytes(*bytes.first_chunk().unwrap());
        let mut numbers = Vec::new();
        let mut packet = [0; 1500];
        for listener in &self.listeners {
            while listener.accept().is_ok() {}
        }
        for receiver in &self.receivers {
            while receiver.recv(&mut packet).is_ok() {
                numbers.push(number(&packet));
            }
        }
        while let Ok((_, sender)) = self.sctp.recv_from(&mut packet) {
            // A raw IPv4 socket gets the IP header too.
            let sctp = &packet[if sender.is_ipv4() { 20 } else { 0 }..];
            if sctp[12] == SCTP_INIT {
                numbers.push(number(&sctp[16..]));
            }
        }
        numbers
    }
}

/// It ends with a reset, so nothing of it is left for the next round.
fn tcp_socket(to: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    socket
}

/// The first packet of an association, with `number` as its initiate tag.
fn sctp_init(port: u16, number: u32) -> Vec<u8> {
    let source_port = 10_000 + (number % 50_000) as u16;
    let window_streams_and_sequence = [0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
    let mut packet = [
        &source_port.to_be_bytes()[..],
        &port.to_be_bytes(),
        &[0; 8],
        &[SCTP_INIT, 0, 0, 20],
        &number.to_be_bytes(),
        &window_streams_and_sequence,
    ]
    .concat();
    let checksum = crc32c::crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    packet
}
