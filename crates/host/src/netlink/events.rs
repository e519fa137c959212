//! Subscribes to network changes. An event is only a reason to reconcile again.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Context, Result};
use evenkeel_plan::{
    components::kube_proxy_repair,
    network::{peer_changes::PeerChange, peers::Peer},
};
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

use super::{
    messages,
    nftables::{chain_of, message_type, table_of},
};
use crate::overlay::End;

/// Lets a burst of events end, and limits the cost of fighting another program that undoes our changes.
const SETTLE: Duration = Duration::from_millis(20);
/// Longer, because checking the rules runs `nft`.
const RULES_SETTLE: Duration = Duration::from_millis(200);
/// Longer still, because every pod's start is a burst.
const BRIDGE_SETTLE: Duration = Duration::from_millis(500);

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

/// Changes that can cut pods off from their bridge, or from what lies beyond it.
pub struct BridgeEvents(TokioSocket);

impl BridgeEvents {
    pub fn subscribe() -> Result<Self> {
        let settings = 1 << (libc::RTNLGRP_IPV4_NETCONF - 1);
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | settings;
        subscribe(NETLINK_ROUTE, groups).map(Self)
    }

    /// Returns at the first change, with the rest of the burst left for [`Self::settle`].
    pub async fn first_change(&self, subnet: Ipv4Net) {
        let destination = RouteAttribute::Destination(RouteAddress::Inet(subnet.network()));
        let matters = |message: &[u8]| match message_type(message) {
            Some(libc::RTM_NEWROUTE | libc::RTM_NEWADDR) => false,
            Some(libc::RTM_DELROUTE) => match NetlinkMessage::<Message>::deserialize(message).map(|it| it.payload) {
                Ok(NetlinkPayload::InnerMessage(Message::DelRoute(route))) => route.attributes.contains(&destination),
                _ => false,
            },
            _ => true,
        };
        first_message(&self.0, matters).await;
    }

    pub async fn settle(&self) {
        drain_after(&self.0, BRIDGE_SETTLE).await;
    }
}

/// Changes to the nftables ruleset.
pub struct RuleEvents(TokioSocket);

impl RuleEvents {
    pub fn subscribe() -> Result<Self> {
        subscribe(NETLINK_NETFILTER, 1 << (libc::NFNLGRP_NFTABLES - 1)).map(Self)
    }

    /// Waits for a change to any rules but kube-proxy's, which change with every Service.
    pub async fn changed(&self) {
        self.first_change().await;
        self.settle().await;
    }

    /// As [`Self::changed`], with the rest of the burst left for [`Self::settle`].
    pub async fn first_change(&self) {
        first_message(&self.0, touches_rules).await;
    }

    /// Returns at the first change to this table's rules.
    pub async fn changed_in(&self, table: &str) {
        first_message(&self.0, |message| touches_rules(message) && table_of(message) == table).await;
    }

    /// Returns at the first change to one of these tables, also to its sets or by kube-proxy.
    pub async fn anything_changed_in(&self, tables: &[&str]) {
        first_message(&self.0, |message| tables.contains(&table_of(message))).await;
    }

    pub async fn settle(&self) {
        drain_after(&self.0, RULES_SETTLE).await;
    }
}

fn touches_rules(message: &[u8]) -> bool {
    let is_kube_proxys = table_of(message) == kube_proxy_repair::TABLE || chain_of(message).starts_with("KUBE-");
    message_type(message).is_some_and(|kind| i32::from(kind & 0xff) <= libc::NFT_MSG_DELRULE) && !is_kube_proxys
}

/// It also returns at an error, which means that events were lost.
async fn first_message(socket: &TokioSocket, matters: impl Fn(&[u8]) -> bool) {
    while socket.recv_from_full().await.is_ok_and(|(datagram, _)| !messages(&datagram).any(&matters)) {}
}

async fn drain_after(socket: &TokioSocket, pause: Duration) {
    tokio::time::sleep(pause).await;
    while socket.socket_ref().recv_from_full().is_ok() {}
}

pub(super) fn subscribe(protocol: isize, groups: i32) -> Result<TokioSocket> {
    let open = || {
        let mut socket = TokioSocket::new(protocol)?;
        socket.socket_mut().bind(&SocketAddr::new(0, groups.cast_unsigned())).map(|()| socket)
    };
    open().context("cannot listen for changes to the network")
}
