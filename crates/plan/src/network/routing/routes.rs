//! Our routes in the main table: to the Services, and to the other controllers.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::{DEFAULT_TABLE, DesiredRouting, Entry, MAIN_TABLE, METRIC, ObservedRouting, RouteKind, TableRoute};
use crate::host::facts::{Interface, Route};

pub(super) fn wanted(desired: &DesiredRouting, observed: &ObservedRouting) -> Vec<(Entry, String)> {
    let Some(link) = observed.link_with(desired.address) else { return Vec::new() };
    let route_to = |destination, gateway| {
        Entry::Route(Route {
            destination,
            interface: Some(link.name.clone()),
            gateway,
            source: Some(desired.address),
            metric: METRIC,
            direct: true,
        })
    };
    let mut wanted = Vec::new();
    if lacks_route_to(desired.services, observed) {
        wanted.push((route_to(desired.services, None), "no other route leads to the Services".into()));
    }
    // etcd refuses a peer that calls from an address which is not in its certificate.
    for controller in desired.other_controllers.iter().filter(|_| desired.is_controller) {
        if let Some(TableRoute { route, .. }) = observed.best(MAIN_TABLE, (*controller).into())
            && let Some(source) = other_source(route, desired.address, link)
        {
            let reason = format!("etcd would call its peer from {source}");
            wanted.push((route_to((*controller).into(), route.gateway), reason));
        }
    }
    wanted
}

/// The kernel refuses to connect to an address with no route, before kube-proxy's rules could translate it. Where the
/// route leads does not matter.
fn lacks_route_to(services: Ipv4Net, observed: &ObservedRouting) -> bool {
    let mut found = [MAIN_TABLE, DEFAULT_TABLE].into_iter().filter_map(|table| observed.best(table, services));
    match found.find(|found| found.kind != RouteKind::Throw) {
        None => true,
        Some(found) => found.kind == RouteKind::Reject && found.route.destination != services,
    }
}

/// The source of the route's packets, if they leave by the node's own subnet and yet with another address, such as a
/// floating one.
fn other_source(route: &Route, own: Ipv4Addr, link: &Interface) -> Option<Ipv4Addr> {
    let subnet = link.addresses.iter().find(|address| address.addr() == own)?.trunc();
    let leaves_by_subnet = match route.gateway {
        Some(gateway) => subnet.contains(&gateway),
        None => route.destination == subnet,
    };
    // A route of the operator's to just this peer would win over ours.
    if !leaves_by_subnet || route.interface.as_ref() != Some(&link.name) || route.destination.prefix_len() == 32 {
        return None;
    }
    let first = link.addresses.iter().find(|address| address.trunc() == subnet)?.addr();
    Some(route.source.unwrap_or(first)).filter(|source| *source != own)
}
