//! Reads the routes of all tables and the routing rules, changes ours, and waits for changes by others.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use evenkeel_plan::{
    host::facts::{Interface, Route},
    network::{
        routing::{Entry, Lookup, MAIN_TABLE, ObservedRouting, RouteKind, Rule, TableRoute},
        tunnels::DIRECT_ROUTE_PROTOCOL,
    },
};
use ipnet::Ipv4Net;
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
    },
    sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_ROUTE},
};

use super::{events::subscribe, interfaces, request, vxlan};

/// Lets a VPN finish its changes, and limits the cost of fighting another program that undoes ours.
const SETTLE: Duration = Duration::from_millis(100);

pub fn observe() -> Result<ObservedRouting> {
    let links = interfaces()?;
    Ok(ObservedRouting { routes: routes(&links)?, rules: rules()?, links })
}

pub(super) fn routes(links: &[Interface]) -> Result<Vec<TableRoute>> {
    let mut ipv4 = RouteMessage::default();
    ipv4.header.address_family = AddressFamily::Inet;
    let messages = request(Message::GetRoute(ipv4), NLM_F_DUMP).context("cannot list the routes")?;
    Ok(messages.into_iter().filter_map(|message| route(message, links)).collect())
}

fn route(message: Message, links: &[Interface]) -> Option<TableRoute> {
    let (Message::NewRoute(message) | Message::DelRoute(message)) = message else { return None };
    let RouteMessage { header, attributes, .. } = message;
    let name = |index| links.iter().find(|link| link.index == index).map(|link| link.name.clone());
    let mut table = header.table.into();
    let mut route = Route { direct: u8::from(header.protocol) == DIRECT_ROUTE_PROTOCOL, ..Route::default() };
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(address)) => {
                route.destination = Ipv4Net::new(address, header.destination_prefix_length).ok()?;
            }
            RouteAttribute::Gateway(RouteAddress::Inet(address)) => route.gateway = Some(address),
            RouteAttribute::PrefSource(RouteAddress::Inet(address)) => route.source = Some(address),
            RouteAttribute::Priority(metric) => route.metric = metric,
            RouteAttribute::Oif(index) => route.interface = name(index),
            RouteAttribute::MultiPath(hops) => route.interface = hops.first().and_then(|hop| name(hop.interface_index)),
            RouteAttribute::Table(number) => table = number,
            _ => {}
        }
    }
    let kind = match header.kind {
        RouteType::Unicast => RouteKind::Unicast,
        RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit => RouteKind::Reject,
        RouteType::Throw => RouteKind::Throw,
        _ => RouteKind::Other,
    };
    Some(TableRoute { table, kind, route })
}

fn rules() -> Result<Vec<Rule>> {
    let mut ipv4 = RuleMessage::default();
    ipv4.header.family = AddressFamily::Inet;
    match request(Message::GetRule(ipv4), NLM_F_DUMP) {
        // A kernel without policy routing.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => Ok(Vec::new()),
        messages => Ok(messages.context("cannot list the routing rules")?.into_iter().filter_map(rule).collect()),
    }
}

fn rule(message: Message) -> Option<Rule> {
    let Message::NewRule(RuleMessage { header, attributes, .. }) = message else { return None };
    let is_inverted = header.flags.contains(RuleFlags::Invert);
    let mut rule = Rule { is_inverted, is_selective: header.tos != 0, ..Rule::default() };
    let mut table = header.table.into();
    for attribute in attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = priority,
            RuleAttribute::Destination(IpAddr::V4(to)) => rule.to = Ipv4Net::new(to, header.dst_len).ok()?,
            RuleAttribute::Table(number) => table = number,
            // The kernel sends -1 for none.
            RuleAttribute::SuppressPrefixLen(length) => rule.suppress_prefix_length = length.try_into().ok(),
            RuleAttribute::Protocol(protocol) => rule.has_our_protocol = u8::from(protocol) == DIRECT_ROUTE_PROTOCOL,
            RuleAttribute::SuppressIfGroup(_) | RuleAttribute::Realm(_) => {}
            // A mask with no mark selects the packets that are not marked.
            RuleAttribute::FwMask(_) => {}
            _ => rule.is_selective = true,
        }
    }
    rule.table = match header.action {
        RuleAction::ToTable => Some(table),
        RuleAction::Blackhole | RuleAction::Unreachable | RuleAction::Prohibit => None,
        _ => return None,
    };
    Some(rule)
}

/// The kernel's own lookup. Absent if no route leads to the address, or the one that does rejects it.
pub fn route_to(address: Ipv4Addr) -> Result<Option<Lookup>> {
    let mut question = RouteMessage::default();
    question.header.address_family = AddressFamily::Inet;
    question.header.destination_prefix_length = 32;
    question.header.flags = RouteFlags::LookupTable;
    question.attributes.push(RouteAttribute::Destination(RouteAddress::Inet(address)));
    let rejections = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];
    let answers = match request(Message::GetRoute(question), NLM_F_ACK) {
        Err(error) if error.raw_os_error().is_some_and(|code| rejections.contains(&code)) => return Ok(None),
        answers => answers.with_context(|| format!("cannot look up the route to {address}"))?,
    };
    let links = interfaces()?;
    let found = answers.into_iter().find_map(|answer| route(answer, &links));
    Ok(found.and_then(|TableRoute { table, route, .. }| {
        Some(Lookup { interface: route.interface?, table, source: route.source })
    }))
}

pub fn add(entry: &Entry, links: &[Interface]) -> Result<()> {
    let message = match entry {
        Entry::Route(route) => Message::NewRoute(route_message(route, links)),
        Entry::Rule(rule) => Message::NewRule(rule_message(rule)),
    };
    let added = request(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL);
    added.map(drop).with_context(|| format!("cannot add {entry}"))
}

/// It may be gone already.
pub fn delete(entry: &Entry, links: &[Interface]) -> Result<()> {
    let message = match entry {
        Entry::Route(route) => Message::DelRoute(route_message(route, links)),
        Entry::Rule(rule) => Message::DelRule(rule_message(rule)),
    };
    let is_gone = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH));
    match request(message, NLM_F_ACK) {
        Err(error) if is_gone(&error) => Ok(()),
        deleted => deleted.map(drop).with_context(|| format!("cannot delete {entry}")),
    }
}

pub fn delete_ours() -> Result<()> {
    let observed = observe()?;
    observed.ours().iter().try_for_each(|entry| delete(entry, &observed.links))
}

fn route_message(route: &Route, links: &[Interface]) -> RouteMessage {
    let link = links.iter().find(|link| Some(&link.name) == route.interface.as_ref());
    let mut message = vxlan::route(link.map(|link| link.index), route);
    message.header.kind = RouteType::Unicast;
    message.header.scope = if route.gateway.is_some() { RouteScope::Universe } else { RouteScope::Link };
    message.header.protocol = DIRECT_ROUTE_PROTOCOL.into();
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(RouteAddress::Inet(source))));
    message
}

fn rule_message(rule: &Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.dst_len = rule.to.prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(rule.priority),
        RuleAttribute::Destination(rule.to.addr().into()),
        RuleAttribute::Table(MAIN_TABLE),
        RuleAttribute::Protocol(DIRECT_ROUTE_PROTOCOL.into()),
    ];
    message
        .attributes
        .extend(rule.suppress_prefix_length.map(|length| RuleAttribute::SuppressPrefixLen(length.into())));
    message
}

/// Changes to routes and routing rules, and to the links and addresses with which routes vanish unannounced.
pub struct RoutingEvents(TokioSocket);

impl RoutingEvents {
    pub fn subscribe() -> Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV4_RULE;
        subscribe(NETLINK_ROUTE, groups).map(Self)
    }

    /// Waits for a change, other than those of pods and nodes that come and go. Of the links, only these count.
    pub async fn changed(&self, links: &[u32], pods: Ipv4Net) {
        let is_to_pods = |found: TableRoute| found.table == MAIN_TABLE && pods.contains(&found.route.destination);
        let matters = |datagram: &[u8]| match NetlinkMessage::deserialize(datagram).map(|message| message.payload) {
            Ok(NetlinkPayload::InnerMessage(Message::NewLink(link) | Message::DelLink(link))) => {
                links.contains(&link.header.index)
            }
            Ok(NetlinkPayload::InnerMessage(message)) => !route(message, &[]).is_some_and(is_to_pods),
            _ => false,
        };
        // An error means that events were lost.
        while self.0.recv_from_full().await.is_ok_and(|(datagram, _)| !matters(&datagram)) {}
        tokio::time::sleep(SETTLE).await;
    }

    /// Drains the pending events, before all is read again.
    pub fn forget(&self) {
        while self.0.socket_ref().recv_from_full().is_ok() {}
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_plan::network::routing::LOCAL_TABLE;

    use super::*;

    #[test]
    fn the_kernels_own_rules_and_its_route_to_loopback_are_read() {
        let rules = observe().unwrap().rules;
        assert!(rules.contains(&Rule { table: Some(LOCAL_TABLE), ..Rule::default() }), "{rules:?}");
        assert!(rules.contains(&Rule { priority: 32766, table: Some(MAIN_TABLE), ..Rule::default() }), "{rules:?}");
        let found = route_to(Ipv4Addr::LOCALHOST).unwrap().unwrap();
        assert_eq!((found.interface.as_str(), found.is_diverted()), ("lo", false));
    }
}
