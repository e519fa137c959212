//! The steps that take the kernel from what it has to the overlay's device, neighbours, FDB entries and routes.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
};

use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{
    overlay::{IPV6_MIN_MTU, Overlay, Underlay, device_name},
    peer_changes::PeerChange,
    peers::Peer,
};
use crate::host::{
    facts::{Interface, Route, Tunnel},
    mac::Mac,
};

/// Marks our direct routes, which share their link with the host's own. The kernel gives the number no meaning.
pub const DIRECT_ROUTE_PROTOCOL: u8 = 75;

/// A neighbour entry, from a peer's next hop to its MAC, or an FDB entry, from that MAC to the peer's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub table: Table,
    pub address: IpAddr,
    pub mac: Mac,
    pub permanent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Neighbours,
    Forwarding,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedOverlay {
    pub links: Vec<Interface>,
    pub routes: Vec<Route>,
    /// The device's neighbour and FDB entries.
    pub entries: BTreeSet<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OverlayStep {
    DeleteDevice,
    /// The MAC is given at once, or udev would choose another.
    CreateDevice {
        tunnel: Tunnel,
        mac: Mac,
        mtu: u32,
    },
    SetDeviceUp {
        mac: Mac,
        mtu: u32,
    },
    AddAddress(IpNet),
    DeleteAddress(IpNet),
    SetEntry(Entry),
    DeleteEntry(Entry),
    SetRoute(Route),
    DeleteRoute(Route),
}

impl fmt::Display for OverlayStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |Entry { table, address, mac, .. }: &Entry| match table {
            Table::Neighbours => format!("the neighbour {address} at {mac}"),
            Table::Forwarding => format!("the FDB entry from {mac} to {address}"),
        };
        match self {
            Self::DeleteDevice => write!(f, "delete the device, whose settings are not ours"),
            Self::CreateDevice { tunnel, .. } => write!(f, "create the device on UDP port {}", tunnel.port),
            Self::SetDeviceUp { mtu, .. } => write!(f, "bring the device up with MTU {mtu}"),
            Self::AddAddress(address) => write!(f, "add the address {address}"),
            Self::DeleteAddress(address) => write!(f, "delete the address {address}"),
            Self::SetEntry(set) => write!(f, "set {}", entry(set)),
            Self::DeleteEntry(stale) => write!(f, "delete {}", entry(stale)),
            Self::SetRoute(route) => write!(f, "set the route {route}"),
            Self::DeleteRoute(route) => write!(f, "delete the route {route}"),
        }
    }
}

/// What to do next. A change to the device can flush the rest, which is therefore planned only once it is right.
///
/// While the peers are not known, whatever leads to them stays as it is.
pub fn next_steps(
    overlay: &Overlay,
    underlay: Underlay,
    peers: Option<&[Peer]>,
    observed: &ObservedOverlay,
) -> Vec<OverlayStep> {
    let steps = device_steps(overlay, underlay, observed);
    match peers {
        Some(peers) if steps.is_empty() => peer_steps(overlay, underlay, peers, observed),
        _ => steps,
    }
}

/// The steps for one changed peer. They assume that the kernel has these links, and was up to date before the change.
pub fn peer_change_steps(
    overlay: &Overlay,
    underlay: Underlay,
    links: &[Interface],
    peer_change: &PeerChange,
) -> Vec<OverlayStep> {
    let (entries, routes) = entries_and_routes(overlay, underlay, peer_change.before.as_slice(), links);
    peer_steps(
        overlay,
        underlay,
        peer_change.after.as_slice(),
        &ObservedOverlay { links: links.into(), routes, entries },
    )
}

/// Peers can send to a device that is right, even while a route to them is not.
pub fn device_is_configured(overlay: &Overlay, underlay: Underlay, observed: &ObservedOverlay) -> bool {
    device_steps(overlay, underlay, observed).is_empty()
}

/// Another program may mark its routes with the same number, but not within our pod ranges.
pub fn is_our_direct_route(route: &Route, pod_ranges: &[IpNet]) -> bool {
    route.direct && pod_ranges.iter().any(|pods| pods.contains(&route.destination))
}

fn device_steps(overlay: &Overlay, underlay: Underlay, observed: &ObservedOverlay) -> Vec<OverlayStep> {
    let mac = overlay.mac;
    let mtu = overlay.mtu(underlay);
    let tunnel = Tunnel {
        vni: overlay.vxlan.vni,
        port: overlay.vxlan.port,
        local: Some(underlay.address),
        // Packets that are bound to loopback or a dummy link would never leave the host.
        link: (underlay.link.name != "lo" && !underlay.link.dummy).then_some(underlay.link.index),
        learning: false,
    };
    let create = OverlayStep::CreateDevice { tunnel, mac, mtu };
    let name = device_name(&overlay.vxlan);
    let device = match observed.links.iter().find(|link| link.name == name) {
        None => return vec![create],
        Some(device) if device.tunnel != Some(tunnel) => return vec![OverlayStep::DeleteDevice, create],
        Some(device) => device,
    };
    let mut steps = Vec::new();
    // This comes first, because a device whose MTU someone has set too low takes no IPv6 address.
    if !device.up || device.mtu != mtu || device.mac != Some(mac) {
        steps.push(OverlayStep::SetDeviceUp { mac, mtu });
    }
    let own: Vec<_> = usable_subnets(overlay, underlay).map(|subnet| IpNet::from(subnet.network())).collect();
    // A /128 outside the pod ranges is left from a family that was rolled back.
    let is_ours = |address: &&IpNet| overlay.is_pod_address(address.addr()) || address.prefix_len() == 128;
    let strays = device.addresses.iter().filter(is_ours).filter(|address| !own.contains(address));
    steps.extend(strays.copied().map(OverlayStep::DeleteAddress));
    steps.extend(own.into_iter().filter(|address| !device.addresses.contains(address)).map(OverlayStep::AddAddress));
    steps
}

/// An underlay that is too narrow for IPv6 must not cost the pods IPv4 as well.
fn usable_subnets(overlay: &Overlay, underlay: Underlay) -> impl Iterator<Item = IpNet> + use<> {
    let carries_ipv6 = overlay.mtu(underlay) >= IPV6_MIN_MTU;
    overlay.subnets().into_iter().filter(move |subnet| carries_ipv6 || subnet.addr().is_ipv4())
}

/// What keeps pods apart although no step is left to take. It is the operator's to fix.
pub fn obstacle(overlay: &Overlay, underlay: Underlay, peers: &[Peer], routes: &[Route]) -> Option<String> {
    if usable_subnets(overlay, underlay).count() < overlay.subnets().len() {
        return Some(too_narrow_for_ipv6(&underlay.link.name, overlay.mtu(underlay)));
    }
    // The kernel lists an IPv6 blackhole as a route through loopback.
    let blackholes = routes.iter().filter(|route| route.interface.as_deref().is_none_or(|link| link == "lo"));
    for route in blackholes.filter(|route| overlay.is_pod_address(route.destination.addr())) {
        let destination = route.destination;
        let hides = |subnet: IpNet| {
            if subnet == destination { route.metric < route_metric(subnet) } else { subnet.contains(&destination) }
        };
        let pods = match peers.iter().find(|peer| peer.subnets().any(hides)) {
            Some(peer) => format!("pods on {}", peer.name),
            None if overlay.subnets().into_iter().any(|own| own != destination && hides(own)) => {
                "pods on this node".into()
            }
            None => continue,
        };
        return Some(format!(
            "a blackhole route to {destination} cuts off {pods}; run `ip route delete {destination}`"
        ));
    }
    None
}

pub fn too_narrow_for_ipv6(link: &str, pod_mtu: u32) -> String {
    format!("the overlay on {link} leaves pods an MTU of {pod_mtu}, and IPv6 needs {IPV6_MIN_MTU}")
}

/// That which the kernel gives to a route that names none.
fn route_metric(destination: IpNet) -> u32 {
    match destination {
        IpNet::V4(_) => 0,
        IpNet::V6(_) => 1024,
    }
}

/// With `directRouting`, a peer on our own network segment is routed to directly. Every other goes through the tunnel.
fn entries_and_routes(
    overlay: &Overlay,
    underlay: Underlay,
    peers: &[Peer],
    links: &[Interface],
) -> (BTreeSet<Entry>, Vec<Route>) {
    let device = device_name(&overlay.vxlan);
    let mut entries = BTreeSet::new();
    let mut routes = Vec::new();
    // A tunnel to one of our own addresses would loop.
    let is_own = |address| links.iter().flat_map(|link| &link.addresses).any(|own| own.addr() == address);
    let families: Vec<_> = usable_subnets(overlay, underlay).map(IpFamily::of_range).collect();
    for peer in peers.iter().filter(|peer| !is_own(peer.address)) {
        for subnet in peer.subnets().filter(|subnet| families.contains(&IpFamily::of_range(*subnet))) {
            let route = |gateway, interface: &str, direct| Route {
                destination: subnet,
                gateway: Some(gateway),
                interface: Some(interface.into()),
                metric: route_metric(subnet),
                direct,
                ..Route::default()
            };
            if let Some(gateway) = direct_gateway(overlay, underlay, peer, subnet).filter(|gateway| !is_own(*gateway)) {
                routes.push(route(gateway, &underlay.link.name, true));
            } else {
                let next_hop = peer.next_hop(subnet);
                let entry = |table, address| Entry { table, address, mac: peer.mac, permanent: true };
                entries.extend([entry(Table::Neighbours, next_hop), entry(Table::Forwarding, peer.address)]);
                routes.push(route(next_hop, &device, false));
            }
        }
    }
    (entries, routes)
}

/// Both ends must choose alike, or a strict reverse path filter drops the replies. A peer knows our secondary address only
/// as that of the Node, so it serves only where both tunnels end at the nodes' own addresses.
fn direct_gateway(overlay: &Overlay, underlay: Underlay, peer: &Peer, subnet: IpNet) -> Option<IpAddr> {
    if !overlay.vxlan.direct_routing || !shares_segment(underlay.link, peer.address) {
        return None;
    }
    if subnet == peer.subnet {
        return Some(peer.address);
    }
    let gateway = peer.secondary_address?;
    (underlay.address == overlay.node_address && shares_segment(underlay.link, gateway)).then_some(gateway)
}

fn peer_steps(overlay: &Overlay, underlay: Underlay, peers: &[Peer], observed: &ObservedOverlay) -> Vec<OverlayStep> {
    let device = device_name(&overlay.vxlan);
    let (entries, routes) = entries_and_routes(overlay, underlay, peers, &observed.links);
    // Setting replaces what has the same key, with no gap. A route is set after its entries, and deleted before them.
    let key = |entry: &Entry| match entry.table {
        Table::Neighbours => (Some(entry.address), None),
        Table::Forwarding => (None, Some(entry.mac)),
    };
    let keys: BTreeSet<_> = entries.iter().map(key).collect();
    let stale_entries = observed.entries.iter().filter(|entry| entry.permanent && !keys.contains(&key(entry)));
    let is_ours = |route: &&Route| {
        let is_tunnelled = route.interface.as_ref() == Some(&device);
        let is_to_pods = overlay.pods.iter().any(|pods| pods.contains(&route.destination));
        // This also holds for a route that is left from a family that was rolled back.
        let has_our_next_hop = matches!(route.gateway, Some(IpAddr::V6(hop)) if hop.is_unicast_link_local());
        (is_to_pods && (route.direct || is_tunnelled)) || (is_tunnelled && has_our_next_hop)
    };
    let ours: Vec<_> = observed.routes.iter().filter(is_ours).collect();
    let subnets: BTreeSet<_> = routes.iter().map(|route| route.destination).collect();
    let stale_routes = ours
        .iter()
        .filter(|route| route.metric != route_metric(route.destination) || !subnets.contains(&route.destination));
    let mut ours_to = BTreeMap::<_, Vec<_>>::new();
    for route in &ours {
        ours_to.entry(route.destination).or_default().push(*route);
    }
    let is_missing = |route: &Route| !ours_to.get(&route.destination).is_some_and(|found| found.contains(&route));
    let set_entries = entries.difference(&observed.entries).copied().map(OverlayStep::SetEntry);
    set_entries
        .chain(routes.into_iter().filter(is_missing).map(OverlayStep::SetRoute))
        .chain(stale_routes.map(|route| OverlayStep::DeleteRoute((*route).clone())))
        .chain(stale_entries.copied().map(OverlayStep::DeleteEntry))
        .collect()
}

fn shares_segment(link: &Interface, peer: IpAddr) -> bool {
    let is_host_in = |own: &IpNet| {
        let is_reserved = peer == own.network() || (peer.is_ipv4() && peer == own.broadcast());
        own.prefix_len() + 1 >= own.max_prefix_len() || !is_reserved
    };
    link.addresses.iter().any(|own| own.contains(&peer) && is_host_in(own))
}
