//! The other ends of the overlay, as their Nodes announce them.
//!
//! Each node writes its own annotations, so nothing in them may break the route to another.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    overlay::{Overlay, can_be_a_host},
    probe,
};
use crate::host::mac::Mac;

const PREFIX: &str = "flannel.alpha.coreos.com/";

/// The part of a Node that the overlay, the firewall and the network probe depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Announcement {
    /// In RFC 3339, which sorts as text.
    created: String,
    subnet: Option<String>,
    /// flannel's annotations, without their prefix.
    annotations: BTreeMap<String, String>,
    /// The Node's first IPv4 `InternalIP`.
    address: Option<Ipv4Addr>,
    probe: Option<String>,
}

/// Every Node, by name.
pub type Announcements = BTreeMap<String, Announcement>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub subnet: Ipv4Net,
    pub mac: Mac,
    pub address: Ipv4Addr,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Peers {
    pub routable: Vec<Peer>,
    /// For each Node that gets no route, a sentence with the reason.
    pub refused: BTreeSet<String>,
    pub claims: Claims,
}

/// How many Nodes with usable annotations, this one included, claim each subnet and each MAC.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Claims {
    subnets: BTreeMap<Ipv4Net, usize>,
    macs: BTreeMap<Mac, usize>,
}

impl Claims {
    /// Returns true if no other Node claims either.
    pub(super) fn add(&mut self, subnet: Ipv4Net, mac: Mac) -> bool {
        let subnets = self.subnets.entry(subnet).or_default();
        let macs = self.macs.entry(mac).or_default();
        *subnets += 1;
        *macs += 1;
        (*subnets, *macs) == (1, 1)
    }

    /// Returns true if no other Node claimed either. If one did, the counts are no longer right.
    pub(super) fn release(&mut self, peer: &Peer) -> bool {
        (self.subnets.remove(&peer.subnet), self.macs.remove(&peer.mac)) == (Some(1), Some(1))
    }
}

#[derive(Serialize, Deserialize)]
struct BackendData {
    /// Older flannels leave it out.
    #[serde(rename = "VNI")]
    vni: Option<u32>,
    #[serde(rename = "VtepMAC")]
    mac: Mac,
}

impl Announcement {
    /// Keeps only flannel's annotations, and that of the network probe.
    pub fn new(
        created: String,
        pod_cidr: Option<String>,
        address: Option<Ipv4Addr>,
        annotations: &BTreeMap<String, String>,
    ) -> Self {
        let of_flannel =
            annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?.into(), value.clone())));
        let probe = annotations.get(probe::peers::ANNOTATION).cloned();
        Self { created, subnet: pod_cidr, annotations: of_flannel.collect(), address, probe }
    }

    pub(super) fn probe(&self) -> Option<&str> {
        self.probe.as_deref()
    }

    /// The addresses that its host sends from: its own, and that of its end of the overlay.
    pub fn host_addresses(&self) -> Vec<Ipv4Addr> {
        let overlay = self.annotations.get("public-ip").and_then(|text| text.parse().ok());
        self.address.into_iter().chain(overlay).filter(|address| can_be_a_host(*address)).collect()
    }

    /// The merge patch that makes this Node announce our end, unless it does.
    pub fn patch(&self, overlay: &Overlay, address: Ipv4Addr) -> Option<Value> {
        let data = json!(BackendData { vni: Some(overlay.vxlan.vni), mac: overlay.mac });
        let wanted = [
            ("backend-type", "vxlan".into()),
            ("backend-data", data.to_string()),
            ("public-ip", address.to_string()),
            ("kube-subnet-manager", "true".into()),
        ];
        let mut changed = BTreeMap::new();
        for (key, value) in wanted {
            if self.annotations.get(key) != Some(&value) {
                changed.insert(format!("{PREFIX}{key}"), value);
            }
        }
        if changed.is_empty() {
            return None;
        }
        Some(json!({"metadata": {"annotations": changed}}))
    }

    /// A Node that announces nothing yet is only starting.
    pub(super) fn is_starting(&self) -> bool {
        self.annotations.is_empty()
    }

    pub(super) fn peer(&self, name: &str, overlay: &Overlay) -> Result<Peer, String> {
        let get = |key: &str| self.annotations.get(key).map_or("", String::as_str);
        let subnet = self.subnet.as_deref().and_then(|text| text.parse::<Ipv4Net>().ok());
        let is_node_subnet =
            |subnet: &Ipv4Net| overlay.pods.contains(subnet) && subnet.prefix_len() == overlay.subnet.prefix_len();
        let subnet = subnet.filter(is_node_subnet).map(|subnet| subnet.trunc());
        let subnet =
            subnet.ok_or(format!("its podCIDR is not a /{} of {}", overlay.subnet.prefix_len(), overlay.pods))?;
        if get("backend-type") != "vxlan" {
            return Err("its backend-type is not vxlan".into());
        }
        let data = serde_json::from_str::<BackendData>(get("backend-data")).ok().filter(|data| data.mac.is_unicast());
        let data = data.ok_or("its backend-data holds no usable VtepMAC")?;
        // flannel cuts the number that it announces to 16 bits.
        if data.vni.is_some_and(|vni| vni != overlay.vxlan.vni && vni != overlay.vxlan.vni & 0xffff) {
            return Err(format!("its VNI is not {}", overlay.vxlan.vni));
        }
        let is_outside = |address: &Ipv4Addr| can_be_a_host(*address) && !overlay.pods.contains(address);
        let address = get("public-ip").parse().ok().filter(is_outside).ok_or("its public-ip cannot be a host's")?;
        Ok(Peer { name: name.into(), subnet, mac: data.mac, address })
    }
}

pub fn peers(nodes: &Announcements, own_name: &str, overlay: &Overlay) -> Peers {
    let mut peers = Peers::default();
    let mut refuse = |name: &str, why: &str| {
        peers.refused.insert(format!("no route to the Node {name}: {why}"));
    };
    let mut candidates = Vec::new();
    for (name, node) in nodes.iter().filter(|(name, node)| *name != own_name && !node.is_starting()) {
        match node.peer(name, overlay) {
            Ok(peer) => candidates.push((&node.created, peer)),
            Err(why) => refuse(name, &why),
        }
    }
    peers.claims.add(overlay.subnet, overlay.mac);
    for (_, peer) in &candidates {
        peers.claims.add(peer.subnet, peer.mac);
    }

    // A contested subnet goes to the older Node.
    candidates.sort_by_key(|(created, _)| *created);
    let mut subnet_owners = BTreeMap::from([(overlay.subnet, own_name.to_owned())]);
    let mut with_subnet = Vec::new();
    for (_, peer) in candidates {
        let owner = subnet_owners.entry(peer.subnet).or_insert_with(|| peer.name.clone());
        if *owner == peer.name {
            with_subnet.push(peer);
        } else {
            refuse(&peer.name, &format!("its podCIDR is that of {owner}"));
        }
    }

    // A contested MAC goes to the Node whose subnet it encodes, or else to the older.
    with_subnet.sort_by_key(|peer| !peer.mac.belongs_to(peer.subnet));
    let mut mac_owners = BTreeMap::from([(overlay.mac, own_name.to_owned())]);
    for peer in with_subnet {
        let owner = mac_owners.entry(peer.mac).or_insert_with(|| peer.name.clone());
        if *owner == peer.name {
            peers.routable.push(peer);
        } else {
            refuse(&peer.name, &format!("its VtepMAC is that of {owner}"));
        }
    }
    peers.routable.sort_by_key(|peer| peer.subnet);
    peers
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::{
        kubernetes::views::{Node, tests::view},
        network::overlay::tests::overlay,
    };

    pub fn announcement_of(node: &Value) -> Announcement {
        view::<Node>(node).announcement()
    }

    fn node(number: u8) -> Value {
        let subnet = format!("10.244.{number}.0/24").parse().unwrap();
        let theirs = Overlay { subnet, mac: Mac::of(&number.to_string(), subnet), ..overlay() };
        let mut node = Announcement::default().patch(&theirs, [192, 0, 2, number].into()).unwrap();
        node["spec"] = json!({"podCIDR": subnet});
        node["metadata"]["creationTimestamp"] = format!("2026-01-0{number}T00:00:00Z").into();
        node
    }

    fn with(mut node: Value, key: &str, value: &str) -> Value {
        match key {
            "podCIDR" => node["spec"][key] = value.into(),
            _ => node["metadata"]["annotations"][format!("{PREFIX}{key}")] = value.into(),
        }
        node
    }

    fn routable_and_refused(nodes: &[(&str, Value)]) -> (Vec<String>, Vec<String>) {
        let nodes = nodes.iter().map(|(name, node)| ((*name).into(), announcement_of(node))).collect();
        let peers = peers(&nodes, "me", &overlay());
        (peers.routable.into_iter().map(|peer| peer.name).collect(), peers.refused.into_iter().collect())
    }

    #[test]
    fn the_annotations_are_flannels_and_are_written_once() {
        let overlay = Overlay { mac: "0a:00:00:00:00:01".parse().unwrap(), ..overlay() };
        let patch = Announcement::default().patch(&overlay, overlay.node_address).unwrap();
        let expected = json!({
            "flannel.alpha.coreos.com/backend-type": "vxlan",
            "flannel.alpha.coreos.com/backend-data": r#"{"VNI":1,"VtepMAC":"0a:00:00:00:00:01"}"#,
            "flannel.alpha.coreos.com/public-ip": "192.0.2.1",
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        });
        assert_eq!(patch["metadata"]["annotations"], expected);
        assert_eq!(announcement_of(&patch).patch(&overlay, overlay.node_address), None);
    }

    #[test]
    fn this_node_and_one_that_is_starting_are_skipped_silently() {
        let starting = json!({"spec": {"podCIDR": "10.244.3.0/24"}});
        assert_eq!(
            routable_and_refused(&[("me", node(1)), ("b", node(2)), ("c", starting)]),
            (vec!["b".into()], vec![])
        );
    }

    #[test]
    fn a_bad_node_loses_only_its_own_route() {
        let data = |mac: &str| format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#);
        let others = Mac::of("3", "10.244.3.0/24".parse().unwrap());
        for (key, value, reason) in [
            ("podCIDR", "10.9.0.0/24", "not a /24 of"),
            ("podCIDR", "10.244.0.0/16", "not a /24 of"),
            ("podCIDR", "10.244.3.128/25", "not a /24 of"),
            ("podCIDR", "10.244.1.0/24", "podCIDR is that of me"),
            ("backend-type", "udp", "backend-type"),
            ("backend-data", "{", "VtepMAC"),
            ("backend-data", &data("00:00:00:00:00:00"), "VtepMAC"),
            ("backend-data", &data("ff:ff:ff:ff:ff:ff"), "VtepMAC"),
            ("backend-data", &data(&overlay().mac.to_string()), "VtepMAC is that of me"),
            ("backend-data", &data(&others.to_string()), "VtepMAC is that of younger"),
            ("backend-data", r#"{"VNI":2,"VtepMAC":"0a:00:00:00:00:01"}"#, "VNI"),
            ("public-ip", "", "public-ip"),
            ("public-ip", "127.0.0.1", "public-ip"),
            ("public-ip", "224.0.0.1", "public-ip"),
            ("public-ip", "10.244.3.4", "public-ip"),
        ] {
            let (routable, refused) = routable_and_refused(&[("bad", with(node(2), key, value)), ("younger", node(3))]);
            assert_eq!(routable, ["younger"], "{key} {value}");
            assert!(matches!(&refused[..], [only] if only.contains(reason)), "{key} {value}: {refused:?}");
        }
    }

    #[test]
    fn a_subnet_stays_with_the_older_node() {
        let mac = Mac::of("4", "10.244.3.0/24".parse().unwrap());
        let claimant = with(node(4), "podCIDR", "10.244.3.0/24");
        let claimant = with(claimant, "backend-data", &format!(r#"{{"VtepMAC":"{mac}"}}"#));
        assert_eq!(routable_and_refused(&[("a", claimant), ("older", node(3))]).0, ["older"]);
    }
}
