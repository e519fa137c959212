//! Subscribes to network changes. An event is only a reason to reconcile again.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Context, Result};
use evenkeel_plan::network::{peer_changes::PeerChange, peers::Peer};
use ipnet::Ipv4Net;
use rtnetlink::{
    packet_core::{NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage as Message,
        neighbour::{NeighbourAddress, NeighbourAttribute},
        route::{RouteAddress, RouteAttribute},
    },
    sys::{
        AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket,
        protocols::{NETLINK_NETFILTER, NETLINK_ROUTE},
    },
};

use super::messages;
use crate::overlay::End;

/// Lets a burst of events end, and limits the cost of fighting another program that undoes our changes.
const SETTLE: Duration = Duration::from_millis(20);
/// Longer, because checking the rules runs `nft`.
const RULES_SETTLE: Duration = Duration::from_millis(200);

/// Changes to links, addresses, routes and neighbours.
pub struct Events(TokioSocket);

impl Events {
    pub fn subscribe() -> Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_NEIGH;
        subscribe(NETLINK_ROUTE, groups).map(Self)
    }

    /// Waits for a change to the overlay's device, to the underlay's link, or to a route into the pod range.
    pub async fn changed(&self, end: &End, pods: Ipv4Net) {
        // An error means that events were lost.
        while self.0.recv_from_full().await.is_ok_and(|(datagram, _)| overlay_event(&datagram, end, pods).is_none()) {}
    }

    pub async fn settle() {
        tokio::time::sleep(SETTLE).await;
    }

    /// Drains the pending events, and returns whether `peer_change` itself caused all that concern the overlay.
    pub fn only_echo(&self, peer_change: &PeerChange, end: &End, pods: Ipv4Net) -> bool {
        let is_echo = |message| peer_change.peers().any(|peer| is_about(&message, peer));
        loop {
            match self.0.socket_ref().recv_from_full() {
                Ok((datagram, _)) if overlay_event(&datagram, end, pods).is_none_or(is_echo) => {}
                Ok(_) => return false,
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
    }

    /// Drains the pending events, before a full reconciliation.
    pub fn forget(&self) {
        while self.0.socket_ref().recv_from_full().is_ok() {}
    }
}

/// The event, if it concerns the overlay.
fn overlay_event(datagram: &[u8], end: &End, pods: Ipv4Net) -> Option<Message> {
    let NetlinkPayload::InnerMessage(message) = NetlinkMessage::<Message>::deserialize(datagram).ok()?.payload else {
        return None;
    };
    let links = [end.device, end.underlay];
    let matters = match &message {
        Message::NewLink(link) | Message::DelLink(link) => links.contains(&link.header.index),
        Message::NewAddress(own) | Message::DelAddress(own) => links.contains(&own.header.index),
        Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => entry.header.ifindex == end.device,
        Message::NewRoute(route) | Message::DelRoute(route) => route.attributes.iter().any(
            |attribute| matches!(attribute, RouteAttribute::Destination(RouteAddress::Inet(to)) if pods.contains(to)),
        ),
        _ => false,
    };
    matters.then_some(message)
}

fn is_about(message: &Message, peer: &Peer) -> bool {
    let gateway = peer.subnet.network();
    match message {
        Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => {
            entry.attributes.contains(&NeighbourAttribute::Destination(NeighbourAddress::Inet(gateway)))
                || entry.attributes.contains(&NeighbourAttribute::LinkLayerAddress(peer.mac.0.into()))
        }
        Message::NewRoute(route) | Message::DelRoute(route) => {
            route.attributes.contains(&RouteAttribute::Destination(RouteAddress::Inet(gateway)))
        }
        _ => false,
    }
}

/// Changes to the nftables ruleset.
pub struct RuleEvents(TokioSocket);

impl RuleEvents {
    pub fn subscribe() -> Result<Self> {
        subscribe(NETLINK_NETFILTER, 1 << (libc::NFNLGRP_NFTABLES - 1)).map(Self)
    }

    /// Waits for a change to any table but kube-proxy's, which changes with every Service.
    pub async fn changed(&self) {
        self.changed_where(touches_rules).await;
        self.settle().await;
    }

    /// Returns at the first change to this table, with the rest of the burst left for [`Self::settle`].
    pub async fn changed_in(&self, table: &str) {
        let name = format!("{table}\0");
        self.changed_where(|message| touches_rules(message) && is_in_table(message, name.as_bytes())).await;
    }

    async fn changed_where(&self, matters: impl Fn(&[u8]) -> bool) {
        while self.0.recv_from_full().await.is_ok_and(|(datagram, _)| !messages(&datagram).any(&matters)) {}
    }

    pub async fn settle(&self) {
        tokio::time::sleep(RULES_SETTLE).await;
        while self.0.socket_ref().recv_from_full().is_ok() {}
    }
}

fn touches_rules(message: &[u8]) -> bool {
    let kind = message.get(4..).and_then(|rest| rest.first_chunk()).map(|kind| u16::from_ne_bytes(*kind) & 0xff);
    kind.is_some_and(|kind| i32::from(kind) <= libc::NFT_MSG_DELRULE) && !is_in_table(message, b"kube-proxy\0")
}

/// After the headers of netlink, netfilter and the first attribute, a table, a chain or a rule names its table.
fn is_in_table(message: &[u8], name: &[u8]) -> bool {
    message.get(24..).is_some_and(|table| table.starts_with(name))
}

fn subscribe(protocol: isize, groups: i32) -> Result<TokioSocket> {
    let open = || {
        let mut socket = TokioSocket::new(protocol)?;
        socket.socket_mut().bind(&SocketAddr::new(0, groups.cast_unsigned())).map(|()| socket)
    };
    open().context("cannot listen for changes to the network")
}
