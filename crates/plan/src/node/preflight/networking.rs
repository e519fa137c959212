//! Checks of the node's address, ports and ranges.

use std::net::SocketAddr;

use ipnet::Ipv4Net;

use super::Needs;
use crate::{
    host::{
        checks::{Finding, Port},
        facts::{Facts, Route},
        resolv_conf::NO_POD_RESOLVER,
    },
    network::{WIDEST_NETWORK, ipv4_ranges},
};

pub fn address(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let mut findings = Vec::new();
    let address = needs.identity.address;
    if !facts.has_address(address.into()) {
        findings.push(Finding::failure(
            format!("no interface has the node's address, {address}"),
            "give the host that address again, or set another `address` in its Node document",
        ));
    }
    let can_relay = facts.names_resolver && needs.runs_pod_network();
    if facts.resolvers.is_empty() && !can_relay {
        findings.push(Finding::warning(
            NO_POD_RESOLVER,
            "add an IPv4 nameserver that is not on loopback to /etc/resolv.conf",
        ));
    }
    findings
}

pub fn ports(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let or_move = |port: &Port| port.setting.as_ref().map(|path| format!(", or set {path}")).unwrap_or_default();
    let mut findings = Vec::new();
    for (index, port) in needs.ports.iter().enumerate() {
        let component = port.user.as_str();
        let number = port.address.port();
        let earlier = needs.ports[..index].iter().filter(|other| other.address.port() == number);
        if let Some(other) =
            earlier.clone().find(|other| other.user != component && collide(other.address, port.address))
        {
            let settings: Vec<_> = [port, other].into_iter().filter_map(|port| port.setting.as_deref()).collect();
            findings.push(Finding::failure(
                format!("{} and {component} would both listen on port {number}", other.user),
                format!("give each its own port with {}", settings.join(" or ")),
            ));
            continue;
        }
        let taken = facts.listeners.iter().find(|listener| {
            collide(listener.address, port.address)
                && !listener.holder.as_ref().is_some_and(|holder| holder.is_among(&needs.own_pids))
                // One finding is enough for a port that a component opens on two addresses.
                && !earlier.clone().any(|other| collide(listener.address, other.address))
        });
        if let Some(listener) = taken {
            let holder = listener.holder.as_ref().map_or("a process in another container".into(), ToString::to_string);
            findings.push(Finding::failure(
                format!("port {number}, which {component} needs, is held by {holder} at {}", listener.address),
                format!("stop that process{}", or_move(port)),
            ));
        }
    }
    findings
}

fn collide(one: SocketAddr, other: SocketAddr) -> bool {
    let a = one.ip().to_canonical();
    let b = other.ip().to_canonical();
    one.port() == other.port() && (a == b || a.is_unspecified() || b.is_unspecified())
}

pub fn ranges(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    // An address can come without a route: a /32, or one on a link that is down.
    let connected = facts.interfaces.iter().flat_map(|interface| {
        let name = Some(interface.name.clone());
        let route =
            move |own: &Ipv4Net| Route { destination: own.trunc(), interface: name.clone(), ..Route::default() };
        interface.addresses.iter().map(route)
    });
    let routes: Vec<_> = facts.routes.iter().cloned().chain(connected).collect();
    let network = &needs.network;
    let named = [("pod", "podCIDRs", &network.pod_cidrs), ("Service", "serviceCIDRs", &network.service_cidrs)];
    let mut findings = Vec::new();
    for (kind, key, ranges) in named {
        for range in ipv4_ranges(ranges) {
            // Once the range is in use, routes inside it are the pod network's own, whoever provides that.
            let in_use = needs.claims.as_ref().is_some_and(|claims| claims.has_range(range));
            let overlap = routes.iter().find(|route| {
                let inside = range.contains(&route.destination);
                let around = route.destination.contains(&range) && route.destination.prefix_len() >= WIDEST_NETWORK;
                if inside { !in_use } else { around }
            });
            let fix = format!("set network.{key} to a range that your networks do not use");
            if let Some(route) = overlap {
                let message = format!("the {kind} range {range} overlaps the route {route}");
                findings.push(Finding::failure(message, fix).fatal_if(!in_use));
            } else if let Some(resolver) = facts.resolvers.iter().find(|ip| ipnet::IpNet::V4(range).contains(*ip)) {
                let message = format!("the {kind} range {range} holds the host's resolver, {resolver}");
                findings.push(Finding::failure(message, fix).fatal_if(!in_use));
            }
        }
    }
    findings
}
