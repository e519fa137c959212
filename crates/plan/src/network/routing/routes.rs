//! Our routes in the main table: to the Services, and to the other controllers.

use std::net::IpAddr;

use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{DEFAULT_TABLE, DesiredRouting, Entry, MAIN_TABLE, METRIC, ObservedRouting, RouteKind, TableRoute};
use crate::host::facts::{Interface, Route, Unusable};

pub(super) fn wanted(desired: &DesiredRouting, family: IpFamily, observed: &ObservedRouting) -> Vec<(Entry, String)> {
    let Some(address) = desired.address_in(family) else { return Vec::new() };
    let Some(link) = observed.link_with(address) else { return Vec::new() };
    let route_to = |destination, gateway| {
        Entry::Route(Route {
            destination,
            interface: Some(link.name.clone()),
            gateway,
            source: Some(address),
            metric: METRIC,
            direct: true,
        })
    };
    let mut wanted = Vec::new();
    for services in desired.services_in(family).filter(|range| lacks_route_to(*range, observed)) {
        wanted.push((route_to(services, None), "no other route leads to the Services".into()));
    }
    // etcd refuses a peer that calls from an address which is not in its certificate.
    for controller in desired.controllers_in(family).filter(|_| desired.is_controller) {
        if let Some(TableRoute { route, .. }) = observed.best(MAIN_TABLE, controller.into())
            && let Some(source) = other_source(route, address, link)
        {
            let reason = format!("etcd would call its peer from {source}");
            wanted.push((route_to(controller.into(), route.gateway), reason));
        }
    }
    wanted
}

/// The kernel refuses to connect to an address with no route, before kube-proxy's rules could translate it. Where the
/// route leads does not matter.
fn lacks_route_to(services: IpNet, observed: &ObservedRouting) -> bool {
    let mut found = [MAIN_TABLE, DEFAULT_TABLE].into_iter().filter_map(|table| observed.best(table, services));
    match found.find(|found| found.kind != RouteKind::Throw) {
        None => true,
        Some(found) => found.kind == RouteKind::Reject && found.route.destination != services,
    }
}

/// A source other than `own` that the route's packets can have although they leave by the node's link, such as a
/// floating address.
fn other_source(route: &Route, own: IpAddr, link: &Interface) -> Option<IpAddr> {
    let is_to_one_host = route.destination.prefix_len() == route.destination.max_prefix_len();
    // A route of the operator's to just this peer would win over ours.
    if route.interface.as_ref() != Some(&link.name) || is_to_one_host {
        return None;
    }
    let by_default = match own {
        IpAddr::V4(_) => first_of_subnet(route, own, link)?,
        // The kernel weighs all of the link's addresses, and prefers temporary ones where it has been told to.
        IpAddr::V6(_) => {
            let temporary = link.unusable.iter().filter(|(_, why)| *why == Unusable::Temporary).map(|(it, _)| *it);
            temporary.chain(link.addresses_in(IpFamily::V6).map(IpNet::addr)).find(|it| *it != own).unwrap_or(own)
        }
    };
    Some(route.source.unwrap_or(by_default)).filter(|source| *source != own)
}

/// Absent unless the route leaves by the node's own subnet.
fn first_of_subnet(route: &Route, own: IpAddr, link: &Interface) -> Option<IpAddr> {
    let subnet = link.addresses.iter().find(|address| address.addr() == own)?.trunc();
    let leaves_by_subnet = match route.gateway {
        Some(gateway) => subnet.contains(&gateway),
        None => route.destination == subnet,
    };
    link.addresses.iter().find(|address| leaves_by_subnet && address.trunc() == subnet).map(IpNet::addr)
}
