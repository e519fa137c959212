//! Connections between nodes: which to test, and what a blocked one means.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use evenkeel_api::{
    inspection::{Contact, PathTest, PodRoute, TunnelTest},
    membership::Role,
};

use super::{DoctorInput, Kind, NodeSymptom, Topic, failure, warning};
use crate::{
    membership::join,
    network::{overlay::overhead, routing::Lookup},
};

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

/// Judges the kernel's lookups of a peer's end of the overlay and of its host. `is_direct`: we route it with no tunnel.
pub fn pod_route(
    device: &str,
    is_direct: bool,
    (end, to_end): (IpAddr, Option<Lookup>),
    (host, to_host): (IpAddr, Option<Lookup>),
) -> PodRoute {
    let (Some(to_end), Some(to_host)) = (to_end, to_host) else { return PodRoute::Missing };
    let diverted = |address, Lookup { interface, table, .. }| {
        PodRoute::Diverted(format!("routing table {table} sends packets for {address} out of {interface}"))
    };
    if to_end.is_diverted() && to_end.interface != device {
        diverted(end, to_end)
    } else if is_direct {
        PodRoute::Direct
    } else if to_end.interface != device {
        PodRoute::Missing
    } else if to_host.is_diverted() {
        diverted(host, to_host)
    } else {
        PodRoute::Tunnel
    }
}

fn has_reached(path: &PathTest) -> bool {
    path.endpoints.iter().any(|endpoint| endpoint.is_open) || path.tunnel.iter().any(|tunnel| tunnel.host_answers)
}

fn path_between<'a>(from: &str, to: &str, input: &'a DoctorInput) -> Option<&'a PathTest> {
    let (_, found) = input.examined().find(|(node, _)| node.name == from)?;
    found.paths.iter().find(|path| path.to == to)
}

/// When several nodes are silent and none answers, this host is as likely to be cut off as they are to be down.
pub(super) fn isolation(input: &DoctorInput) -> Option<NodeSymptom> {
    let others = input.nodes.get(1..)?;
    if others.len() < 2 || others.iter().any(|node| node.examination.is_ok()) {
        return None;
    }
    let cause = format!("none of the {} other nodes answers it", others.len());
    let fix =
        "see that this host's network works and that they are on; `evenkeel node remove` takes out one that is gone";
    Some(failure(Topic::Agent, cause, fix).of(Kind::Isolated))
}

/// For a node whose agent could not be asked.
pub(super) fn no_answer(name: &str, why: &str, input: &DoctorInput) -> NodeSymptom {
    let paths: Vec<_> = input.examined().flat_map(|(_, found)| &found.paths).filter(|path| path.to == name).collect();
    let (cause, fix) = if paths.iter().any(|path| has_reached(path)) {
        let fix = format!("run `evenkeel doctor` on {name}; if its agent runs, open the way to its node API");
        (format!("its host is up, but its agent does not answer: {why}"), fix)
    } else {
        (why.into(), format!("run `evenkeel doctor` on {name}; if it is gone, `evenkeel node remove {name}`"))
    };
    let is_voter = input.etcd.iter().any(|member| member.voter && member.name == name);
    failure(Topic::Agent, cause, fix).of(Kind::NoAnswer { is_voter })
}

pub(super) fn judge(from: &str, path: &PathTest, input: &DoctorInput) -> Vec<NodeSymptom> {
    let to = &path.to;
    let own_view = path_between(to, to, input);
    let kind = |ports: BTreeSet<u16>| Kind::Path {
        spared: usize::MAX - ports.len(),
        from: from.into(),
        peer: to.clone(),
        ports,
    };
    let misrouted = path.tunnel.as_ref().and_then(|tunnel| judge_route(to, tunnel));
    if !has_reached(path) && own_view.is_none() {
        let is_known = input.nodes.iter().any(|node| node.name == *to);
        if is_known || (path.endpoints.is_empty() && path.tunnel.is_none()) {
            return Vec::new();
        }
        let fix = format!("see that {to} is on, and that nothing between the two blocks it");
        let silent = failure(Topic::Port, format!("nothing on {to} answers it"), fix);
        return vec![silent.of(kind(path.endpoints.iter().map(|endpoint| endpoint.port).collect()))];
    }
    // If its own host cannot reach a port either, the component is down and no firewall is to blame.
    let is_served =
        |port| own_view.is_none_or(|own| own.endpoints.iter().any(|test| test.port == port && test.is_open));
    let closed: Vec<_> =
        path.endpoints.iter().filter(|endpoint| !endpoint.is_open && is_served(endpoint.port)).collect();
    let mut ports: BTreeSet<_> = closed.iter().map(|endpoint| endpoint.port).collect();
    let mut causes = Vec::new();
    let mut fixes = Vec::new();
    if !closed.is_empty() {
        let components = Vec::from_iter(closed.iter().map(|endpoint| endpoint.of.as_str())).join(", ");
        let numbers = Vec::from_iter(closed.iter().map(|endpoint| endpoint.port.to_string())).join(", ");
        let first = if own_view.is_none() { format!("see that it runs on {to}; if it does, ") } else { String::new() };
        causes.push(format!("it cannot reach {components} on {to}, at TCP port {numbers}"));
        fixes.push(format!("{first}allow TCP port {numbers} from {from} to {to} in every firewall between them"));
    }
    let mut symptoms = Vec::new();
    match &path.tunnel {
        _ if misrouted.is_some() => symptoms.extend(misrouted),
        Some(tunnel) if tunnel.largest_answered.is_some() => {
            symptoms.extend(judge_mtu(to, tunnel));
            symptoms.extend(path.secondary_tunnel.as_ref().and_then(|secondary| judge_second_family(to, secondary)));
        }
        Some(TunnelTest { host_answers: false, .. }) if closed.is_empty() => {
            let cause = format!("{to} answers no ping, so the tunnel to it is not tested");
            symptoms
                .push(warning(Topic::Port, cause, format!("allow ICMP echo from {from} to {to}")).of(kind([].into())));
        }
        Some(tunnel @ TunnelTest { host_answers: true, port, .. }) if may_blame_the_way(from, to, input) => {
            ports.insert(*port);
            if tunnel.route == Some(PodRoute::Direct) {
                causes.push(format!("pod traffic between it and {to} is lost, which is routed with no tunnel"));
                fixes.push(format!("let packets with pods' addresses pass between {from} and {to}, both ways"));
            } else {
                causes.push(format!("pod traffic between it and {to} is lost, which travels by UDP port {port}"));
                fixes.push(format!(
                    "allow UDP port {port} between {from} and {to}, both ways, in every firewall between them"
                ));
            }
        }
        _ => {}
    }
    if !causes.is_empty() {
        symptoms.push(failure(Topic::Port, causes.join("; "), fixes.join("; ")).of(kind(ports)));
    }
    symptoms
}

/// While the first family passes. Lost pings are only a warning: a host may filter them, and its probe tests the pods.
fn judge_second_family(to: &str, tunnel: &TunnelTest) -> Option<NodeSymptom> {
    let family = tunnel.family;
    if let Some(misrouted) = judge_route(to, tunnel) {
        return Some(NodeSymptom { cause: format!("in {family}, {}", misrouted.cause), ..misrouted });
    }
    let cause =
        format!("{to} answers no {family} ping at its end of the overlay, although it does in {}", family.other());
    let fix = format!("look at the rules and routes for {family} on both nodes");
    tunnel.largest_answered.is_none().then(|| warning(Topic::Network, cause, fix).of(Kind::Background))
}

/// Not if the peer has no end of the tunnel, or sends its answers astray. It reports either by itself.
fn may_blame_the_way(from: &str, to: &str, input: &DoctorInput) -> bool {
    path_between(to, from, input)
        .is_none_or(|back| back.tunnel.as_ref().is_some_and(|tunnel| judge_route(from, tunnel).is_none()))
}

/// A route that is not ours is no fault while packets get through, as between nodes on a VPN.
fn judge_route(to: &str, tunnel: &TunnelTest) -> Option<NodeSymptom> {
    let (cause, fix) = match tunnel.route.as_ref().filter(|_| tunnel.largest_answered.is_none())? {
        PodRoute::Tunnel | PodRoute::Direct => return None,
        PodRoute::Diverted(route) => (
            format!("pod traffic to {to} is lost, and {route}"),
            "`ip rule` and `ip route show table all` show whose route that is; exempt the address there, or put \
             `ip rule add to ADDRESS lookup main` ahead of its rule",
        ),
        PodRoute::Missing => (
            format!("it has no route to the pods on {to}"),
            "`ip rule` and `ip route show table all` show what is in the way; the agent adds its own routes by itself",
        ),
    };
    Some(failure(Topic::Network, cause, fix).of(Kind::Route { peer: to.into() }))
}

/// For the primary family, which is also that of the tunnel's own packets.
fn judge_mtu(to: &str, &TunnelTest { family, mtu, largest_answered, .. }: &TunnelTest) -> Option<NodeSymptom> {
    let largest = largest_answered.filter(|largest| *largest < mtu)?;
    let cause =
        format!("pod packets of {largest} bytes get to {to} and back, and those of {mtu} vanish without an error");
    let fix =
        format!("raise the MTU of the path, or set network.vxlan.mtu to {}", largest.saturating_add(overhead(family)));
    Some(failure(Topic::Mtu, cause, fix).of(Kind::Mtu))
}
