use super::*;
use crate::{
    network::overlay::tests::{dual_stack, ipv6_only, links, overlay},
    node::preflight::tests::route,
};

fn peer(number: u8, address: &str) -> Peer {
    let subnet = format!("10.244.{number}.0/24").parse().unwrap();
    let mac = Mac([2, 0, 0, 0, 0, number]);
    let address = address.parse().unwrap();
    Peer { name: number.to_string(), subnet, secondary_subnet: None, mac, address, secondary_address: None }
}

fn dual_stack_peer(number: u8) -> Peer {
    Peer {
        secondary_subnet: format!("fd00:244:0:{number}::/64").parse().ok(),
        secondary_address: format!("2001:db8::{number}").parse().ok(),
        ..peer(number, &format!("192.0.2.{number}"))
    }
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
            observed.links.push(Interface { name: "flannel.1".into(), tunnel: Some(tunnel), ..Interface::default() });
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
            "bring the device up with MTU 1350",
            "add the address 10.244.1.0/32",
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
    let is_ours = |to, direct| is_our_direct_route(&Route { direct, ..route(to, "eth0") }, &overlay().pods);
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
        assert!(matches!(steps[..], [OverlayStep::CreateDevice { tunnel, .. }] if tunnel.link == bound), "{steps:?}");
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
    let states = [states, vec![Some(dual_stack_peer(2)), Some(dual_stack_peer(3))]].concat();
    for direct_routing in [false, true] {
        let overlay = Overlay { vxlan: evenkeel_config::Vxlan { direct_routing, ..overlay().vxlan }, ..dual_stack() };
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

#[test]
fn gaining_and_losing_a_family_leaves_all_of_the_first_alone() {
    let mut observed = converged(&[peer(2, "192.0.2.2")]);
    assert_eq!(
        converge(&dual_stack(), Some(&[peer(2, "192.0.2.2")]), &mut observed),
        ["add the address fd00:244:0:1::/128"]
    );
    assert_eq!(
        converge(&dual_stack(), Some(&[dual_stack_peer(2)]), &mut observed),
        [
            "set the neighbour fe80::ff:fe00:2 at 02:00:00:00:00:02",
            "set the route fd00:244:0:2::/64 via fe80::ff:fe00:2 dev flannel.1",
        ]
    );
    // The peer is as it was recorded before the rollback.
    assert_eq!(
        converge(&overlay(), Some(&[dual_stack_peer(2)]), &mut observed),
        [
            "delete the address fd00:244:0:1::/128",
            "delete the route fd00:244:0:2::/64 via fe80::ff:fe00:2 dev flannel.1",
            "delete the neighbour fe80::ff:fe00:2 at 02:00:00:00:00:02",
        ]
    );
}

#[test]
fn an_ipv6_underlay_takes_seventy_bytes() {
    let peer = Peer { subnet: "fd00:244:0:2::/64".parse().unwrap(), ..peer(2, "2001:db8::2") };
    let mut observed = ObservedOverlay { links: links(), ..ObservedOverlay::default() };
    assert_eq!(
        converge(&ipv6_only(), Some(&[peer]), &mut observed),
        [
            "create the device on UDP port 8472",
            "bring the device up with MTU 1330",
            "add the address fd00:244:0:1::/128",
            "set the neighbour fe80::ff:fe00:2 at 02:00:00:00:00:02",
            "set the FDB entry from 02:00:00:00:00:02 to 2001:db8::2",
            "set the route fd00:244:0:2::/64 via fe80::ff:fe00:2 dev flannel.1",
        ]
    );
}

#[test]
fn the_second_family_is_routed_directly_only_to_an_address_on_the_segment() {
    let mut overlay = dual_stack();
    overlay.vxlan.direct_routing = true;
    let elsewhere = Peer { secondary_address: "2001:db8:1::3".parse().ok(), ..dual_stack_peer(3) };
    let mut observed = converged(&[]);
    converge(&overlay, Some(&[dual_stack_peer(2), elsewhere]), &mut observed);
    assert_eq!(
        observed.routes.iter().map(Route::to_string).collect::<Vec<_>>(),
        [
            "10.244.2.0/24 via 192.0.2.2 dev eth0",
            "fd00:244:0:2::/64 via 2001:db8::2 dev eth0",
            "10.244.3.0/24 via 192.0.2.3 dev eth0",
            "fd00:244:0:3::/64 via fe80::ff:fe00:3 dev flannel.1",
        ]
    );
}

#[test]
fn an_underlay_too_narrow_for_ipv6_is_an_obstacle_and_still_carries_ipv4() {
    let mut overlay = dual_stack();
    overlay.vxlan.mtu = Some(1329);
    let peers = [dual_stack_peer(2)];
    let mut observed = converged(&[]);
    converge(&overlay, Some(&peers), &mut observed);
    assert_eq!(Vec::from_iter(observed.routes.iter().map(|route| route.destination)), [peers[0].subnet]);
    let found = obstacle(&overlay, overlay.underlay(&observed.links).unwrap(), &peers, &[]);
    assert_eq!(found.unwrap(), "the overlay on eth0 leaves pods an MTU of 1279, and IPv6 needs 1280");
}

#[test]
fn a_blackhole_is_an_obstacle_only_where_it_wins_over_a_route_to_pods() {
    let overlay = dual_stack();
    let links = links();
    let found = |to: &str, metric| {
        let interface = to.contains(':').then(|| "lo".into());
        let blackhole = Route { destination: to.parse().unwrap(), interface, metric, ..Route::default() };
        obstacle(&overlay, overlay.underlay(&links).unwrap(), &[dual_stack_peer(2)], &[blackhole])
    };
    assert_eq!(
        found("10.244.2.0/25", 0).unwrap(),
        "a blackhole route to 10.244.2.0/25 cuts off pods on 2; run `ip route delete 10.244.2.0/25`"
    );
    assert!(found("10.244.1.64/26", 0).unwrap().contains("pods on this node"));
    assert!(found("fd00:244:0:2::5/128", 1024).is_some() && found("fd00:244:0:2::/64", 1).is_some());
    for (to, metric) in [("10.244.0.0/16", 0), ("10.244.2.0/24", 5), ("10.244.9.0/25", 0), ("fd00:244::/56", 1024)] {
        assert_eq!(found(to, metric), None, "{to}");
    }
}
