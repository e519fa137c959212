//! The steps that take the kernel from what it has to the overlay's device, neighbours, FDB entries and routes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;

use super::{
    overlay::{Overlay, Underlay, device_name},
    peer_changes::PeerChange,
    peers::Peer,
};
use crate::host::{
    facts::{Interface, Route, Tunnel},
    mac::Mac,
};

/// Marks our direct routes, which share their link with the host's own. The kernel gives the number no meaning.
pub const DIRECT_ROUTE_PROTOCOL: u8 = 75;

/// A neighbour entry, from a peer's gateway to its MAC, or an FDB entry, from that MAC to the peer's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub table: Table,
    pub address: Ipv4Addr,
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
    AddAddress(Ipv4Net),
    DeleteAddress(Ipv4Net),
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
pub fn is_our_direct_route(route: &Route, pod_ranges: &[Ipv4Net]) -> bool {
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
    let own = Ipv4Net::from(overlay.subnet.network());
    let strays = device.addresses.iter().filter(|address| **address != own && overlay.pods.contains(&address.addr()));
    let mut steps: Vec<_> = strays.copied().map(OverlayStep::DeleteAddress).collect();
    if !device.addresses.contains(&own) {
        steps.push(OverlayStep::AddAddress(own));
    }
    if !device.up || device.mtu != mtu || device.mac != Some(mac) {
        steps.push(OverlayStep::SetDeviceUp { mac, mtu });
    }
    steps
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
    for peer in peers.iter().filter(|peer| !is_own(peer.address)) {
        let route = |gateway, interface: &str, direct| Route {
            destination: peer.subnet,
            gateway: Some(gateway),
            interface: Some(interface.into()),
            direct,
            ..Route::default()
        };
        if overlay.vxlan.direct_routing && shares_segment(underlay.link, peer.address) {
            routes.push(route(peer.address, &underlay.link.name, true));
        } else {
            let entry = |table, address| Entry { table, address, mac: peer.mac, permanent: true };
            entries.extend([entry(Table::Neighbours, peer.subnet.network()), entry(Table::Forwarding, peer.address)]);
            routes.push(route(peer.subnet.network(), &device, false));
        }
    }
    (entries, routes)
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
        overlay.pods.contains(&route.destination) && (route.direct || route.interface.as_ref() == Some(&device))
    };
    let ours: Vec<_> = observed.routes.iter().filter(is_ours).collect();
    let subnets: BTreeSet<_> = routes.iter().map(|route| route.destination).collect();
    let stale_routes = ours.iter().filter(|route| route.metric != 0 || !subnets.contains(&route.destination));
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

fn shares_segment(link: &Interface, peer: Ipv4Addr) -> bool {
    let is_host_in = |own: &Ipv4Net| own.prefix_len() >= 31 || (peer != own.broadcast() && peer != own.network());
    link.addresses.iter().any(|own| own.contains(&peer) && is_host_in(own))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        network::overlay::tests::{links, overlay},
        node::preflight::tests::route,
    };

    fn peer(number: u8, address: &str) -> Peer {
        let subnet = format!("10.244.{number}.0/24").parse().unwrap();
        Peer { name: number.to_string(), subnet, mac: Mac([2, 0, 0, 0, 0, number]), address: address.parse().unwrap() }
    }

    /// Simulates the kernel until nothing is left to do, and gives the steps.
    fn converge(overlay: &Overlay, peers: Option<&[Peer]>, observed: &mut ObservedOverlay) -> Vec<String> {
        let links = links();
        let mut done = Vec::new();
        for _ in 0..4 {
            for step in next_steps(overlay, overlay.underlay(&links).unwrap(), peers, observed) {
                done.push(step.to_string());
                apply(step, observed);
            }
        }
        assert_eq!(next_steps(overlay, overlay.underlay(&links).unwrap(), peers, observed), []);
        done
    }

    fn apply(step: OverlayStep, observed: &mut ObservedOverlay) {
        let device = observed.links.last_mut().unwrap();
        match step {
            OverlayStep::DeleteDevice => *observed = ObservedOverlay { links: links(), ..ObservedOverlay::default() },
            OverlayStep::CreateDevice { tunnel, .. } => {
                observed.links.push(Interface {
                    name: "flannel.1".into(),
                    tunnel: Some(tunnel),
                    ..Interface::default()
                });
            }
            OverlayStep::SetDeviceUp { mac, mtu } => (device.up, device.mac, device.mtu) = (true, Some(mac), mtu),
            OverlayStep::AddAddress(address) => device.addresses.push(address),
            OverlayStep::DeleteAddress(address) => device.addresses.retain(|own| *own != address),
            OverlayStep::SetEntry(entry) => drop(observed.entries.insert(entry)),
            OverlayStep::DeleteEntry(entry) => drop(observed.entries.remove(&entry)),
            OverlayStep::SetRoute(route) => {
                observed.routes.retain(|old| old.destination != route.destination);
                observed.routes.push(route);
            }
            OverlayStep::DeleteRoute(route) => observed.routes.retain(|old| *old != route),
        }
    }

    fn converged(peers: &[Peer]) -> ObservedOverlay {
        let mut observed = ObservedOverlay { links: links(), ..ObservedOverlay::default() };
        converge(&overlay(), Some(peers), &mut observed);
        observed
    }

    #[test]
    fn a_peer_gets_its_neighbour_and_fdb_entry_before_its_route() {
        assert_eq!(
            converge(
                &overlay(),
                Some(&[peer(2, "192.0.2.2")]),
                &mut ObservedOverlay { links: links(), ..ObservedOverlay::default() }
            ),
            [
                "create the device on UDP port 8472",
                "add the address 10.244.1.0/32",
                "bring the device up with MTU 1350",
                "set the neighbour 10.244.2.0 at 02:00:00:00:00:02",
                "set the FDB entry from 02:00:00:00:00:02 to 192.0.2.2",
                "set the route 10.244.2.0/24 via 10.244.2.0 dev flannel.1",
            ]
        );
    }

    #[test]
    fn only_a_known_departure_removes_anything_and_only_ours() {
        let mut observed = converged(&[peer(2, "192.0.2.2")]);
        observed.routes.extend([route("10.244.9.0/24", "eth0"), route("172.16.0.0/24", "flannel.1")]);
        assert!(converge(&overlay(), None, &mut observed).is_empty());
        assert_eq!(
            converge(&overlay(), Some(&[]), &mut observed),
            [
                "delete the route 10.244.2.0/24 via 10.244.2.0 dev flannel.1",
                "delete the neighbour 10.244.2.0 at 02:00:00:00:00:02",
                "delete the FDB entry from 02:00:00:00:00:02 to 192.0.2.2",
            ]
        );
    }

    #[test]
    fn a_peer_that_moves_is_replaced_with_no_gap() {
        let steps = converge(&overlay(), Some(&[peer(2, "192.0.2.9")]), &mut converged(&[peer(2, "192.0.2.2")]));
        assert_eq!(steps, ["set the FDB entry from 02:00:00:00:00:02 to 192.0.2.9"]);
    }

    #[test]
    fn only_peers_on_the_segment_are_routed_directly() {
        let peers = [peer(2, "192.0.2.2"), peer(3, "203.0.113.3"), peer(4, "192.0.2.255"), peer(5, "198.51.100.1")];
        let mut overlay = overlay();
        let mut observed = converged(&peers);
        overlay.vxlan.direct_routing = true;
        converge(&overlay, Some(&peers), &mut observed);
        assert_eq!(
            observed.routes.iter().map(Route::to_string).collect::<Vec<_>>(),
            [
                "10.244.3.0/24 via 10.244.3.0 dev flannel.1",
                "10.244.4.0/24 via 10.244.4.0 dev flannel.1",
                "10.244.2.0/24 via 192.0.2.2 dev eth0",
            ]
        );
        converge(&overlay, Some(&[]), &mut observed);
        assert_eq!(observed.routes, []);
    }

    #[test]
    fn a_marked_route_outside_the_pod_range_is_not_ours() {
        let is_ours = |to, direct| is_our_direct_route(&Route { direct, ..route(to, "eth0") }, &[overlay().pods]);
        assert!(is_ours("10.244.2.0/24", true));
        assert!(!is_ours("10.244.2.0/24", false) && !is_ours("172.16.0.0/24", true) && !is_ours("10.0.0.0/8", true));
    }

    #[test]
    fn the_device_is_right_although_a_route_is_missing() {
        let overlay = overlay();
        let links = links();
        let mut observed = converged(&[peer(2, "192.0.2.2")]);
        observed.routes.clear();
        assert!(device_is_configured(&overlay, overlay.underlay(&links).unwrap(), &observed));
        observed.links.last_mut().unwrap().up = false;
        assert!(!device_is_configured(&overlay, overlay.underlay(&links).unwrap(), &observed));
    }

    #[test]
    fn the_tunnel_is_bound_only_to_a_link_that_leads_out() {
        for (name, dummy, bound) in [("eth0", false, Some(7)), ("lo", false, None), ("node0", true, None)] {
            let link = Interface { index: 7, name: name.into(), mtu: 1500, dummy, ..Interface::default() };
            let underlay = Underlay { link: &link, address: overlay().node_address };
            let steps = next_steps(&overlay(), underlay, None, &ObservedOverlay::default());
            assert!(
                matches!(steps[..], [OverlayStep::CreateDevice { tunnel, .. }] if tunnel.link == bound),
                "{steps:?}"
            );
        }
    }

    #[test]
    fn the_device_is_made_again_only_for_what_cannot_be_changed() {
        let mut overlay = overlay();
        let mut observed = converged(&[]);
        overlay.vxlan.mtu = Some(1300);
        assert_eq!(converge(&overlay, None, &mut observed), ["bring the device up with MTU 1250"]);
        overlay.vxlan.port = 4789;
        assert_eq!(converge(&overlay, None, &mut observed)[1], "create the device on UDP port 4789");
    }

    #[test]
    fn a_peer_change_takes_the_steps_that_a_resync_would() {
        let other = peer(7, "192.0.2.7");
        let links = links();
        let states = [(2, "192.0.2.2"), (2, "203.0.113.2"), (3, "192.0.2.2"), (2, "198.51.100.1")];
        let states: Vec<_> = states.iter().map(|(number, at)| Some(peer(*number, at))).chain([None]).collect();
        for direct_routing in [false, true] {
            let overlay = Overlay { vxlan: evenkeel_config::Vxlan { direct_routing, ..overlay().vxlan }, ..overlay() };
            for (before, after) in states.iter().flat_map(|before| states.iter().map(move |after| (before, after))) {
                let all = |one: &Option<Peer>| Vec::from_iter(one.iter().chain([&other]).cloned());
                let mut observed = ObservedOverlay { links: links.clone(), ..ObservedOverlay::default() };
                converge(&overlay, Some(&all(before)), &mut observed);
                let underlay = overlay.underlay(&links).unwrap();
                let peer_change = PeerChange { before: before.clone(), after: after.clone() };
                assert_eq!(
                    peer_change_steps(&overlay, underlay, &observed.links, &peer_change),
                    next_steps(&overlay, underlay, Some(&all(after)), &observed)
                );
            }
        }
    }
}
