//! Finds other nodes' probes, and chooses the few that a round tests.

use std::{
    net::IpAddr,
    ops::Bound::{Excluded, Included, Unbounded},
};

use evenkeel_api::network_probe::ProbeEndpoint;
use evenkeel_config::IpFamily;
use serde_json::{Value, json};

use super::faults::PathVerdict;
use crate::network::{
    overlay::{Overlay, can_be_a_host},
    peers::Announcements,
};

/// Holds a [`ProbeEndpoint`]. A node with an older evenkeel has none.
pub const ANNOTATION: &str = "evenkeel/network-probe";
/// How many nodes are tried at once, when none is known to work. Some may be off.
const TRIED_AT_ONCE: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbedPeer {
    pub name: String,
    pub endpoint: ProbeEndpoint,
    /// Of its probe, in the family that is tested.
    pub address: IpAddr,
    /// Of its VXLAN device, in that family.
    pub overlay_address: IpAddr,
}

/// The cluster's Nodes, as one of them sees them.
pub struct ProbedNodes<'a> {
    pub announcements: &'a Announcements,
    /// Whether Kubernetes has lost contact with the node of that name.
    pub is_off: &'a dyn Fn(&str) -> bool,
    pub own_name: &'a str,
    pub overlay: &'a Overlay,
    /// Each family is tested by itself, among the nodes that have it.
    pub family: IpFamily,
}

impl ProbedNodes<'_> {
    /// Absent unless that is another node, with a probe in the subnet that the overlay routes to it.
    pub fn peer(&self, name: &str) -> Option<ProbedPeer> {
        let node = self.announcements.get(name).filter(|_| name != self.own_name)?;
        let endpoint: ProbeEndpoint = serde_json::from_str(node.probe()?).ok()?;
        let address = endpoint.address_in(self.family)?;
        let peer = node.peer(name, self.overlay).ok()?;
        let overlay_address = peer.subnets().find(|subnet| subnet.contains(&address))?.network();
        can_be_a_host(endpoint.node_api.ip()).then(|| ProbedPeer {
            name: name.into(),
            endpoint,
            address,
            overlay_address,
        })
    }

    /// A few other nodes than `peer`, whose results show whether a fault is with that peer alone.
    pub fn others_than(&self, peer: &str) -> Vec<ProbedPeer> {
        self.after(self.own_name).filter(|other| other.name != peer).take(TRIED_AT_ONCE).collect()
    }

    /// The merge patch that makes this node's Node announce that endpoint or none, unless it does.
    pub fn patch(&self, endpoint: Option<&ProbeEndpoint>) -> Option<Value> {
        let wanted = endpoint.map(|endpoint| json!(endpoint).to_string());
        let found = self.announcements.get(self.own_name)?.probe();
        (found != wanted.as_deref()).then(|| json!({"metadata": {"annotations": {ANNOTATION: wanted}}}))
    }

    /// Once around the names, so that each node begins with another. A node that is known to be off is left out.
    fn after<'s>(&'s self, name: &str) -> impl Iterator<Item = ProbedPeer> + 's {
        let later = self.announcements.range::<str, _>((Excluded(name), Unbounded));
        let earlier = self.announcements.range::<str, _>((Unbounded, Included(name)));
        later.chain(earlier).filter(|(name, _)| !(self.is_off)(name)).filter_map(|(name, _)| self.peer(name))
    }
}

/// Each round tests one peer that has worked, which shows a fault of this node at once, and the next of all the others.
#[derive(Debug, Default)]
pub struct Rotation {
    /// The peer with which this node's own fault showed. It is tested until that is gone.
    failing: Option<String>,
    working: Option<String>,
    last: Option<String>,
}

impl Rotation {
    pub fn next_peers(&mut self, nodes: &ProbedNodes) -> Vec<ProbedPeer> {
        let kept = [&self.failing, &self.working].into_iter().flatten();
        let mut peers: Vec<_> = kept.filter_map(|name| nodes.peer(name)).collect();
        let count = if peers.is_empty() { TRIED_AT_ONCE } else { 1 };
        let candidates = nodes.after(self.last.as_deref().unwrap_or(nodes.own_name));
        let next: Vec<_> = candidates.filter(|peer| !peers.contains(peer)).take(count).collect();
        if let Some(last) = next.last() {
            self.last = Some(last.name.clone());
        }
        peers.extend(next);
        peers
    }

    /// `verdicts` are in the order of `peers`.
    pub fn record(&mut self, peers: &[ProbedPeer], verdicts: &[PathVerdict]) {
        let first = |matches: fn(&PathVerdict) -> bool| {
            peers.iter().zip(verdicts).find(|(_, verdict)| matches(verdict)).map(|(peer, _)| peer.name.clone())
        };
        self.failing = first(|verdict| matches!(verdict, PathVerdict::OwnFault(_)));
        self.working = first(|verdict| *verdict == PathVerdict::Works);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use ipnet::IpNet;

    use super::*;
    use crate::{
        host::mac::Mac,
        network::{
            overlay::tests::{dual_stack, overlay},
            peers::{Announcement, tests::announcement_of},
            probe::faults::PathFault,
        },
    };

    fn endpoint(number: u8) -> ProbeEndpoint {
        let node_api = ([192, 0, 2, number], 6442).into();
        ProbeEndpoint {
            address: [10, 244, number, 254].into(),
            secondary_address: None,
            mtu: 1450,
            node_api,
            key: evenkeel_pki::sha256(b""),
        }
    }

    fn node(number: u8, probe: Option<String>) -> (String, Announcement) {
        let subnet: IpNet = format!("10.244.{number}.0/24").parse().unwrap();
        let theirs = Overlay { subnet, mac: Mac::of("id", subnet), ..overlay() };
        let mut node = Announcement::default().patch(&theirs, [192, 0, 2, number].into()).unwrap();
        node["spec"] = json!({"podCIDR": subnet});
        if let Some(probe) = probe {
            node["metadata"]["annotations"][ANNOTATION] = probe.into();
        }
        (format!("n{number}"), announcement_of(&node))
    }

    fn cluster(size: u8) -> Announcements {
        (1..=size).map(|number| node(number, Some(json!(endpoint(number)).to_string()))).collect()
    }

    fn seen_by_n1<T>(announcements: &Announcements, off: &[&str], look: impl FnOnce(&ProbedNodes) -> T) -> T {
        let is_off = |name: &str| off.contains(&name);
        look(&ProbedNodes { announcements, is_off: &is_off, own_name: "n1", overlay: &overlay(), family: IpFamily::V4 })
    }

    fn round(rotation: &mut Rotation, nodes: &ProbedNodes, verdict: impl Fn(&str) -> PathVerdict) -> Vec<String> {
        let peers = rotation.next_peers(nodes);
        rotation.record(&peers, &Vec::from_iter(peers.iter().map(|peer| verdict(&peer.name))));
        peers.into_iter().map(|peer| peer.name).collect()
    }

    #[test]
    fn two_peers_a_round_cover_a_cluster_of_any_size() {
        seen_by_n1(&cluster(200), &[], |nodes| {
            let mut rotation = Rotation::default();
            let mut tested = BTreeSet::from_iter(round(&mut rotation, nodes, |_| PathVerdict::Works));
            for _ in 0..196 {
                let names = round(&mut rotation, nodes, |_| PathVerdict::Works);
                assert_eq!((names.len(), names[0].as_str()), (2, "n10"));
                tested.extend(names);
            }
            assert_eq!(tested.len(), 199);
        });
    }

    #[test]
    fn a_path_that_fails_stays_in_every_round_and_a_silent_peer_does_not() {
        seen_by_n1(&cluster(9), &[], |nodes| {
            let verdict = |name: &str| match name {
                "n2" => PathVerdict::NoOwnFault,
                "n4" => PathVerdict::OwnFault(PathFault::NoTraffic),
                _ => PathVerdict::Works,
            };
            let mut rotation = Rotation::default();
            assert_eq!(round(&mut rotation, nodes, verdict), ["n2", "n3", "n4"]);
            assert_eq!(round(&mut rotation, nodes, verdict), ["n4", "n3", "n5"]);
            assert_eq!(round(&mut rotation, nodes, verdict), ["n4", "n3", "n6"]);
        });
    }

    #[test]
    fn a_node_that_is_off_or_announces_no_usable_probe_is_not_tested() {
        let mut all = cluster(6);
        all.extend([node(2, None), node(3, Some("{".into())), node(4, Some(json!(endpoint(9)).to_string()))]);
        let tested = seen_by_n1(&all, &["n5"], |nodes| round(&mut Rotation::default(), nodes, |_| PathVerdict::Works));
        assert_eq!(tested, ["n6"]);
        assert!(seen_by_n1(&cluster(1), &[], |nodes| Rotation::default().next_peers(nodes)).is_empty());
    }

    #[test]
    fn a_second_family_is_tested_only_with_the_nodes_that_have_a_probe_in_it() {
        let own = dual_stack();
        let with_ipv6 = |number: u8, has_probe: bool| {
            let subnet: IpNet = format!("10.244.{number}.0/24").parse().unwrap();
            let second = own.pods[1].subnets(64).unwrap().nth(number.into()).unwrap();
            let theirs = Overlay { subnet, secondary_subnet: Some(second), mac: Mac::of("id", subnet), ..dual_stack() };
            let mut node = Announcement::default().patch(&theirs, [192, 0, 2, number].into()).unwrap();
            node["spec"] = json!({"podCIDR": subnet, "podCIDRs": [subnet, second]});
            let probe = ProbeEndpoint { secondary_address: has_probe.then(|| second.broadcast()), ..endpoint(number) };
            node["metadata"]["annotations"][ANNOTATION] = json!(probe).to_string().into();
            (format!("n{number}"), announcement_of(&node))
        };
        let mut all = cluster(2);
        all.extend([with_ipv6(3, false), with_ipv6(4, true)]);
        let tested = |family| {
            let nodes = ProbedNodes { announcements: &all, is_off: &|_| false, own_name: "n1", overlay: &own, family };
            round(&mut Rotation::default(), &nodes, |_| PathVerdict::Works)
        };
        assert_eq!(tested(IpFamily::V4), ["n2", "n3", "n4"]);
        assert_eq!(tested(IpFamily::V6), ["n4"]);
    }

    #[test]
    fn the_node_is_patched_only_if_it_announces_something_else() {
        seen_by_n1(&cluster(1), &[], |nodes| {
            assert_eq!(nodes.patch(Some(&endpoint(1))), None);
            assert!(nodes.patch(Some(&ProbeEndpoint { mtu: 1350, ..endpoint(1) })).is_some());
            assert_eq!(nodes.patch(None), Some(json!({"metadata": {"annotations": {ANNOTATION: null}}})));
        });
    }
}
