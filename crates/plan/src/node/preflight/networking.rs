//! Checks of the node's address and ports.

use std::net::SocketAddr;

use super::Needs;
use crate::host::{
    checks::{Finding, Port},
    facts::Facts,
    resolv_conf::{self, NO_POD_RESOLVER},
};

pub fn address(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let mut findings = Vec::new();
    let address = needs.identity.address;
    if !facts.has_address(address) {
        findings.push(Finding::failure(
            format!("no interface has the node's address, {address}"),
            "give the host that address again, or set another `address` in its Node document",
        ));
    }
    let can_relay = facts.names_resolver && needs.runs_pod_network();
    if resolv_conf::for_pods(&facts.resolvers, &needs.network).is_empty() && !can_relay {
        let family = needs.network.primary_family();
        findings.push(Finding::warning(
            NO_POD_RESOLVER,
            format!("add an {family} nameserver that is not on loopback to /etc/resolv.conf"),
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
