//! Connections between nodes: which to test, and what a blocked one means.

use std::net::SocketAddr;

use evenkeel_api::{
    inspection::{Contact, PathTest, TunnelTest},
    membership::Role,
};

use super::{DoctorInput, NodeSymptom, Topic, failure, warning};
use crate::{membership::join, network::overlay::OVERHEAD};

/// This bounds the work of each node, while every node is still tested from several others.
const NEXT_WORKERS: usize = 8;

/// The node itself, every controller, and the workers that follow it in a ring. The host that runs `doctor` tests all.
pub fn peers_of(name: &str, all: &[Contact], is_asking: bool) -> Vec<Contact> {
    let (before, rest) = all.split_at(all.iter().position(|contact| contact.name == name).unwrap_or(0));
    let ring = rest.iter().chain(before);
    let mut workers = 0;
    let is_tested = |contact: &&Contact| {
        workers += usize::from(contact.role == Role::Worker && contact.name != name);
        is_asking || contact.role == Role::Controller || workers <= NEXT_WORKERS
    };
    ring.filter(is_tested).cloned().collect()
}

/// The TCP ports of `peer` that a node of this role needs.
pub fn endpoints(role: Role, peer: &Contact, is_itself: bool) -> Vec<(&'static str, SocketAddr)> {
    match role {
        _ if is_itself => peer.endpoints.all(),
        Role::Worker if peer.endpoints.control_plane.is_none() => Vec::new(),
        _ => join::used_by(role, &peer.endpoints),
    }
}

pub(super) fn judge(from: &str, path: &PathTest, input: &DoctorInput) -> Vec<NodeSymptom> {
    let to = &path.to;
    let peer = input.nodes.iter().find(|node| node.name == *to).map(|node| &node.examination);
    let own_view = peer.iter().copied().flatten().flat_map(|found| &found.paths).find(|own| own.to == *to);
    let has_reached =
        path.endpoints.iter().any(|endpoint| endpoint.is_open) || path.tunnel.iter().any(|tunnel| tunnel.host_answers);
    if !has_reached && own_view.is_none() {
        let fix = format!("see that {to} is on, and that nothing between the two blocks it");
        let is_known = peer.is_some() || (path.endpoints.is_empty() && path.tunnel.is_none());
        return if is_known {
            Vec::new()
        } else {
            vec![failure(Topic::Port, format!("nothing on {to} answers it"), fix)]
        };
    }
    // If its own host cannot reach a port either, the component is down and no firewall is to blame.
    let is_served =
        |port| own_view.is_none_or(|own| own.endpoints.iter().any(|test| test.port == port && test.is_open));
    let blocked =
        path.endpoints.iter().filter(|endpoint| !endpoint.is_open && is_served(endpoint.port)).map(|endpoint| {
            let unless = if own_view.is_none() { format!(", if {} runs there", endpoint.of) } else { String::new() };
            failure(
                Topic::Port,
                format!("it cannot reach {} on {to}, at TCP port {}", endpoint.of, endpoint.port),
                format!("allow TCP port {} from {from} to {to} in every firewall between them{unless}", endpoint.port),
            )
        });
    blocked.chain(path.tunnel.as_ref().and_then(|tunnel| judge_tunnel(from, to, tunnel))).collect()
}

fn judge_tunnel(from: &str, to: &str, tunnel: &TunnelTest) -> Option<NodeSymptom> {
    let TunnelTest { port, mtu, largest_answered, host_answers } = *tunnel;
    match largest_answered {
        None if host_answers => Some(failure(
            Topic::Port,
            format!("pod traffic between it and {to} is lost, which travels by UDP port {port}"),
            format!("allow UDP port {port} between {from} and {to}, both ways, in every firewall between them"),
        )),
        None => Some(warning(
            Topic::Port,
            format!("{to} answers no ping, so the tunnel to it is not tested"),
            format!("allow ICMP echo from {from} to {to}"),
        )),
        Some(largest) if largest < mtu => Some(failure(
            Topic::Mtu,
            format!("pod packets of {largest} bytes get to {to} and back, and those of {mtu} vanish without an error"),
            format!("raise the MTU of the path, or set network.vxlan.mtu to {}", largest.saturating_add(OVERHEAD)),
        )),
        Some(_) => None,
    }
}
