//! Checks that the host can carry the pod and Service ranges.

use evenkeel_api::node_state::NodeState;
use evenkeel_config::{Network, Provider};
use ipnet::IpNet;

use super::{Needs, overlay::check_mtu};
use crate::{
    host::{
        checks::Finding,
        facts::{Facts, Route},
    },
    network::WIDEST_NETWORK,
};

pub fn check(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let is_in_use = |range| needs.claims.as_ref().is_some_and(|claims| claims.has_range(range));
    overlaps(facts, &needs.network, is_in_use)
}

/// What keeps a running node from taking the ranges that `new` adds. Of the facts, it needs the interfaces and the routes.
pub fn of_new_ranges(facts: &Facts, node: &NodeState, new: &Network) -> Vec<Finding> {
    let running = node.generations.running_generation();
    let old = &running.config.cluster.network;
    let mut findings =
        overlaps(facts, new, |range| old.pod_cidrs.contains(&range) || old.service_cidrs.contains(&range));
    findings.retain(|finding| finding.fatal);
    if old.families() != new.families() && new.provider != Provider::None {
        let overlay_interface = running.node().and_then(|document| document.overlay_interface.as_deref());
        findings.extend(check_mtu(facts, new, node.identity.address, overlay_interface));
    }
    findings
}

fn overlaps(facts: &Facts, network: &Network, is_in_use: impl Fn(IpNet) -> bool) -> Vec<Finding> {
    // An address can come without a route: a /32, or one on a link that is down.
    let connected = facts.interfaces.iter().flat_map(|interface| {
        let name = Some(interface.name.clone());
        let route = move |own: &IpNet| Route { destination: own.trunc(), interface: name.clone(), ..Route::default() };
        interface.addresses.iter().map(route)
    });
    let routes: Vec<_> = facts.routes.iter().cloned().chain(connected).collect();
    let named = [("pod", "podCIDRs", &network.pod_cidrs), ("Service", "serviceCIDRs", &network.service_cidrs)];
    let mut findings = Vec::new();
    for (kind, key, ranges) in named {
        for range in ranges.iter().map(IpNet::trunc) {
            // Once the range is in use, routes inside it are the pod network's own, whoever provides that.
            let in_use = is_in_use(range);
            let overlap = routes.iter().find(|route| {
                let inside = range.contains(&route.destination);
                let around = route.destination.contains(&range) && claims_a_network(route);
                if inside { !in_use } else { around }
            });
            let fix = format!("set network.{key} to a range that your networks do not use");
            if let Some(route) = overlap {
                let message = format!("the {kind} range {range} overlaps the route {route}");
                findings.push(Finding::failure(message, fix).fatal_if(!in_use));
            } else if let Some(resolver) = facts.resolvers.iter().find(|ip| range.contains(*ip)) {
                let message = format!("the {kind} range {range} holds the host's resolver, {resolver}");
                findings.push(Finding::failure(message, fix).fatal_if(!in_use));
            }
        }
    }
    findings
}

/// VPNs stand in for the default route with a few very wide ones, such as 0.0.0.0/1 and fd00::/8. And a host that was
/// delegated an IPv6 prefix, which is there to be used, has a route that rejects the rest of it.
fn claims_a_network(route: &Route) -> bool {
    match route.destination {
        IpNet::V4(destination) => destination.prefix_len() >= WIDEST_NETWORK,
        IpNet::V6(destination) => {
            destination.prefix_len() >= 16 && route.interface.as_ref().is_some_and(|name| name != "lo")
        }
    }
}
