//! Subscribes to network changes. An event is only a reason to reconcile again.

use std::{io::ErrorKind, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use evenkeel_plan::{
    components::kube_proxy_repair,
    network::{has_own_reconciler, peer_changes::PeerChange, peers::Peer},
};
use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage as Message,
        neighbour::NeighbourAttribute,
        route::{RouteAddress, RouteAttribute, RouteMessage},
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

/// The groups of the links, and of the addresses and routes of both families.
pub(super) const LINKS_ADDRESSES_AND_ROUTES: i32 = libc::RTMGRP_LINK
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV6_ROUTE;

/// A socket on which the kernel announces changes.
pub(super) struct Subscription(TokioSocket);

impl Subscription {
    pub fn open(protocol: isize, groups: i32) -> Result<Self> {
        subscribe(protocol, groups).map(Self)
    }

    /// Returns at the first message that matters, and at an error, which means that events were lost.
    pub async fn first(&self, matters: impl Fn(&[u8]) -> bool) {
        while self.0.recv_from_full().await.is_ok_and(|(datagram, _)| !messages(&datagram).any(&matters)) {}
    }

    /// Drains the pending events, and returns whether they all pass the test and none was lost.
    fn drain_all(&self, passes: impl Fn(&[u8]) -> bool) -> bool {
        loop {
            match self.0.socket_ref().recv_from_full() {
                Ok((datagram, _)) if messages(&datagram).all(&passes) => {}
                Ok(_) => return false,
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
    }

    /// Drains the pending events, before all is read again.
    pub fn forget(&self) {
        self.drain_all(|_| true);
    }

    /// Lets a burst of events end, and forgets them.
    pub async fn settle(&self, pause: Duration) {
        tokio::time::sleep(pause).await;
        self.forget();
    }
}

/// Reads an event of `NETLINK_ROUTE`.
pub(super) fn route_message(message: &[u8]) -> Option<Message> {
    match NetlinkMessage::<Message>::deserialize(message).ok()?.payload {
        NetlinkPayload::InnerMessage(message) => Some(message),
        _ => None,
    }
}

/// Changes to links, addresses, routes and neighbours.
pub struct Events(Subscription);

impl Events {
    pub fn subscribe() -> Result<Self> {
        Subscription::open(NETLINK_ROUTE, LINKS_ADDRESSES_AND_ROUTES | libc::RTMGRP_NEIGH).map(Self)
    }

    /// Waits for a change to the overlay's device, to the underlay's link, or to a route into a pod range.
    pub async fn changed(&self, end: &End, pods: &[IpNet]) {
        self.0.first(|message| overlay_event(message, end, pods).is_some()).await;
    }

    pub async fn settle() {
        tokio::time::sleep(SETTLE).await;
    }

    /// Drains the pending events, and returns whether `peer_change` itself caused all that concern the overlay.
    pub fn only_echo(&self, peer_change: &PeerChange, end: &End, pods: &[IpNet]) -> bool {
        let is_echo = |message| peer_change.peers().any(|peer| is_about(&message, peer));
        self.0.drain_all(|message| overlay_event(message, end, pods).is_none_or(is_echo))
    }

    /// Drains the pending events, before a full reconciliation.
    pub fn forget(&self) {
        self.0.forget();
    }
}

/// The event, if it concerns the overlay.
fn overlay_event(message: &[u8], end: &End, pods: &[IpNet]) -> Option<Message> {
    let message = route_message(message)?;
    let links = [end.device, end.underlay];
    let matters = match &message {
        Message::NewLink(link) | Message::DelLink(link) => links.contains(&link.header.index),
        Message::NewAddress(own) | Message::DelAddress(own) => links.contains(&own.header.index),
        Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => entry.header.ifindex == end.device,
        Message::NewRoute(route) | Message::DelRoute(route) => {
            destination(route).is_some_and(|to| pods.iter().any(|range| range.contains(&to)))
        }
        _ => false,
    };
    matters.then_some(message)
}

fn destination(route: &RouteMessage) -> Option<IpNet> {
    let address = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(to)) => Some(IpAddr::from(*to)),
        RouteAttribute::Destination(RouteAddress::Inet6(to)) => Some(IpAddr::from(*to)),
        _ => None,
    })?;
    IpNet::new(address, route.header.destination_prefix_length).ok()
}

fn is_about(message: &Message, peer: &Peer) -> bool {
    match message {
        Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => {
            let next_hops = peer.subnets().map(|subnet| NeighbourAttribute::Destination(peer.next_hop(subnet).into()));
            let mac = NeighbourAttribute::LinkLayerAddress(peer.mac.0.into());
            next_hops.chain([mac]).any(|attribute| entry.attributes.contains(&attribute))
        }
        Message::NewRoute(route) | Message::DelRoute(route) => {
            peer.subnets().any(|subnet| destination(route) == Some(subnet))
        }
        _ => false,
    }
}

/// Changes that can cut pods off from their bridge, or from what lies beyond it.
pub struct BridgeEvents(Subscription);

impl BridgeEvents {
    pub fn subscribe() -> Result<Self> {
        let settings = 1 << (libc::RTNLGRP_IPV4_NETCONF - 1) | 1 << (libc::RTNLGRP_IPV6_NETCONF - 1);
        Subscription::open(NETLINK_ROUTE, LINKS_ADDRESSES_AND_ROUTES | settings).map(Self)
    }

    /// Returns at the first change, with the rest of the burst left for [`Self::settle`].
    pub async fn first_change(&self, subnets: &[IpNet]) {
        let matters = |message: &[u8]| match message_type(message) {
            Some(libc::RTM_NEWROUTE | libc::RTM_NEWADDR) => false,
            Some(libc::RTM_DELROUTE) => match route_message(message) {
                Some(Message::DelRoute(route)) => destination(&route).is_some_and(|to| subnets.contains(&to)),
                _ => false,
            },
            _ => true,
        };
        self.0.first(matters).await;
    }

    pub async fn settle(&self) {
        self.0.settle(BRIDGE_SETTLE).await;
    }
}

/// Changes to the nftables ruleset.
pub struct RuleEvents(Subscription);

impl RuleEvents {
    pub fn subscribe() -> Result<Self> {
        Subscription::open(NETLINK_NETFILTER, 1 << (libc::NFNLGRP_NFTABLES - 1)).map(Self)
    }

    /// Waits for a change to any rules but kube-proxy's and those of our tables that change with the pods and the nodes.
    pub async fn changed(&self) {
        self.first_change().await;
        self.settle().await;
    }

    /// As [`Self::changed`], with the rest of the burst left for [`Self::settle`].
    pub async fn first_change(&self) {
        self.0.first(touches_rules).await;
    }

    /// Returns at the first change to this table's rules.
    pub async fn changed_in(&self, table: &str) {
        self.0.first(|message| touches_rules(message) && table_of(message) == table).await;
    }

    /// Returns at the first change to one of these tables, also to its sets or by kube-proxy.
    pub async fn anything_changed_in(&self, tables: &[&str]) {
        self.0.first(|message| tables.contains(&table_of(message))).await;
    }

    pub async fn settle(&self) {
        self.0.settle(RULES_SETTLE).await;
    }

    /// Drains the pending events.
    pub fn forget(&self) {
        self.0.forget();
    }
}

fn touches_rules(message: &[u8]) -> bool {
    let is_kube_proxys = table_of(message) == kube_proxy_repair::TABLE || chain_of(message).starts_with("KUBE-");
    let is_about_rules = message_type(message).is_some_and(|kind| i32::from(kind & 0xff) <= libc::NFT_MSG_DELRULE);
    is_about_rules && !is_kube_proxys && !has_own_reconciler(table_of(message))
}

pub(super) fn subscribe(protocol: isize, groups: i32) -> Result<TokioSocket> {
    let open = || {
        let mut socket = TokioSocket::new(protocol)?;
        socket.socket_mut().bind(&SocketAddr::new(0, groups.cast_unsigned())).map(|()| socket)
    };
    open().context("cannot listen for changes to the network")
}
