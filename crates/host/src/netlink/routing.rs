//! Reads the routes of all tables and the routing rules, changes ours, and waits for changes by others.

use std::{io, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use evenkeel_config::IpFamily;
use evenkeel_plan::{
    host::facts::{Interface, Route},
    network::{
        routing::{Entry, Lookup, MAIN_TABLE, ObservedRouting, RouteKind, Rule, TableRoute, anywhere},
        tunnels::DIRECT_ROUTE_PROTOCOL,
    },
};
use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::AddressScope,
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
    },
    sys::protocols::NETLINK_ROUTE,
};

use super::{
    events::{self, Subscription},
    interfaces, request, vxlan,
};

/// Lets a VPN finish its changes, and limits the cost of fighting another program that undoes ours.
const SETTLE: Duration = Duration::from_millis(100);

pub fn observe() -> Result<ObservedRouting> {
    let links = interfaces()?;
    Ok(ObservedRouting { routes: routes(&links)?, rules: rules()?, links })
}

/// Those of both families, without the link-local and multicast routes that IPv6 gives every link.
pub(super) fn routes(links: &[Interface]) -> Result<Vec<TableRoute>> {
    let messages = request(Message::GetRoute(RouteMessage::default()), NLM_F_DUMP).context("cannot list the routes")?;
    // The kernel also lists what it has learned of a path's MTU.
    let is_cached =
        |message: &Message| matches!(message, Message::NewRoute(it) if it.header.flags.contains(RouteFlags::Cloned));
    let routes = messages.into_iter().filter(|message| !is_cached(message)).filter_map(|message| route(message, links));
    Ok(routes.filter(|found| !is_on_every_link(found.route.destination.addr())).collect())
}

fn is_on_every_link(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local() || address.is_multicast())
}

fn ip_family(family: AddressFamily) -> Option<IpFamily> {
    IpFamily::ALL.into_iter().find(|known| address_family(*known) == family)
}

fn address_family(family: IpFamily) -> AddressFamily {
    if family == IpFamily::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

fn route(message: Message, links: &[Interface]) -> Option<TableRoute> {
    let (Message::NewRoute(message) | Message::DelRoute(message)) = message else { return None };
    let RouteMessage { header, attributes, .. } = message;
    let family = ip_family(header.address_family)?;
    let name = |index| links.iter().find(|link| link.index == index).map(|link| link.name.clone());
    let mut table = header.table.into();
    let direct = u8::from(header.protocol) == DIRECT_ROUTE_PROTOCOL;
    let mut route = Route { destination: anywhere(family), direct, ..Route::default() };
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(address) => {
                route.destination = IpNet::new(ip(&address)?, header.destination_prefix_length).ok()?;
            }
            RouteAttribute::Gateway(address) => route.gateway = ip(&address),
            RouteAttribute::PrefSource(address) => route.source = ip(&address),
            RouteAttribute::Priority(metric) => route.metric = metric,
            RouteAttribute::Oif(index) => route.interface = name(index),
            RouteAttribute::MultiPath(hops) => {
                let Some(hop) = hops.first() else { continue };
                route.interface = name(hop.interface_index);
                // IPv6 merges the routes of several routers by itself.
                route.gateway = hop.attributes.iter().find_map(|attribute| match attribute {
                    RouteAttribute::Gateway(address) if family == IpFamily::V6 => ip(address),
                    _ => None,
                });
            }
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
    // IPv6 puts these on loopback.
    if matches!(kind, RouteKind::Reject | RouteKind::Throw) {
        route.interface = None;
    }
    Some(TableRoute { table, kind, route })
}

fn rules() -> Result<Vec<Rule>> {
    match request(Message::GetRule(RuleMessage::default()), NLM_F_DUMP) {
        // A kernel without policy routing.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => Ok(Vec::new()),
        messages => Ok(messages.context("cannot list the routing rules")?.into_iter().filter_map(rule).collect()),
    }
}

fn rule(message: Message) -> Option<Rule> {
    let Message::NewRule(RuleMessage { header, attributes, .. }) = message else { return None };
    let is_inverted = header.flags.contains(RuleFlags::Invert);
    let to = anywhere(ip_family(header.family)?);
    let mut rule = Rule { to, is_inverted, is_selective: header.tos != 0, ..Rule::default() };
    let mut table = header.table.into();
    for attribute in attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = priority,
            RuleAttribute::Destination(to) => rule.to = IpNet::new(to, header.dst_len).ok()?,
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
pub fn route_to(address: IpAddr) -> Result<Option<Lookup>> {
    let mut question = RouteMessage::default();
    question.header.address_family = address_family(IpFamily::of(address));
    question.header.destination_prefix_length = IpNet::from(address).prefix_len();
    question.header.flags = RouteFlags::LookupTable;
    question.attributes.push(RouteAttribute::Destination(address.into()));
    // The last is from a kernel without IPv6.
    let rejections = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL, libc::EOPNOTSUPP];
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
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message
}

fn rule_message(rule: &Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = address_family(IpFamily::of_range(rule.to));
    message.header.dst_len = rule.to.prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(rule.priority),
        RuleAttribute::Destination(rule.to.addr()),
        RuleAttribute::Table(MAIN_TABLE),
        RuleAttribute::Protocol(DIRECT_ROUTE_PROTOCOL.into()),
    ];
    message
        .attributes
        .extend(rule.suppress_prefix_length.map(|length| RuleAttribute::SuppressPrefixLen(length.into())));
    message
}

/// Changes to routes and routing rules, and to the links and addresses with which routes vanish unannounced.
pub struct RoutingEvents(Subscription);

impl RoutingEvents {
    pub fn subscribe() -> Result<Self> {
        let ipv4 = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV4_RULE;
        let ipv6 = libc::RTMGRP_IPV6_IFADDR | libc::RTMGRP_IPV6_ROUTE | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        Subscription::open(NETLINK_ROUTE, libc::RTMGRP_LINK | ipv4 | ipv6).map(Self)
    }

    /// Waits for a change, other than those of pods and nodes that come and go. Of the links, only these count.
    pub async fn changed(&self, links: &[u32], pods: &[IpNet]) {
        let is_routine = |TableRoute { table, route, .. }| {
            let is_to_pods = table == MAIN_TABLE && pods.iter().any(|range| range.contains(&route.destination));
            is_to_pods || is_on_every_link(route.destination.addr())
        };
        let matters = |bytes: &[u8]| match events::route_message(bytes) {
            Some(Message::NewLink(link) | Message::DelLink(link)) => links.contains(&link.header.index),
            Some(Message::NewAddress(own) | Message::DelAddress(own)) => own.header.scope != AddressScope::Link,
            Some(message) => !route(message, &[]).is_some_and(is_routine),
            None => false,
        };
        self.0.first(matters).await;
        tokio::time::sleep(SETTLE).await;
    }

    /// Drains the pending events, before all is read again.
    pub fn forget(&self) {
        self.0.forget();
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
        let found = route_to([127, 0, 0, 1].into()).unwrap().unwrap();
        assert_eq!((found.interface.as_str(), found.is_diverted()), ("lo", false));
    }
}
