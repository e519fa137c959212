//! The other ends of the overlay, as their Nodes announce them.
//!
//! Each node writes its own annotations, so nothing in them may break the route to another.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use evenkeel_config::IpFamily;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    guard,
    overlay::{Overlay, can_be_a_host},
    probe,
};
use crate::host::mac::Mac;

const PREFIX: &str = "flannel.alpha.coreos.com/";
/// The annotation of a Node that is about to be deleted and registered again, and stays a peer meanwhile.
pub const REREGISTERING: &str = "evenkeel/reregistering";

/// The part of a Node that the overlay, the firewall and the network probe depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Announcement {
    /// In RFC 3339, which sorts as text.
    created: String,
    subnets: Vec<String>,
    /// flannel's annotations, without their prefix.
    annotations: BTreeMap<String, String>,
    internal_ips: Vec<IpAddr>,
    probe: Option<String>,
    underlay_macs: Option<String>,
    pub(super) is_reregistering: bool,
}

/// Every Node, by name.
pub type Announcements = BTreeMap<String, Announcement>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub name: String,
    pub subnet: IpNet,
    /// Absent unless both it and this node have a subnet in the secondary family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_subnet: Option<IpNet>,
    pub mac: Mac,
    /// Its end of the tunnel.
    pub address: IpAddr,
    /// The gateway of a direct route to `secondary_subnet`. Absent if the tunnel ends at another address than its node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_address: Option<IpAddr>,
}

impl Peer {
    pub fn subnets(&self) -> impl Iterator<Item = IpNet> + use<> {
        [self.subnet].into_iter().chain(self.secondary_subnet)
    }

    /// The neighbour on the overlay's device that the route to one of its subnets names.
    ///
    /// For IPv4 that is flannel's. The kernel refuses the same for IPv6 while a wider route, such as one to fd00::/8, leads
    /// to another link.
    pub fn next_hop(&self, subnet: IpNet) -> IpAddr {
        match subnet {
            IpNet::V4(_) => subnet.network(),
            IpNet::V6(_) => self.mac.link_local().into(),
        }
    }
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
    subnets: BTreeMap<IpNet, usize>,
    macs: BTreeMap<Mac, usize>,
}

impl Claims {
    /// Returns true if no other Node claims any of them.
    pub(super) fn add(&mut self, subnets: impl IntoIterator<Item = IpNet>, mac: Mac) -> bool {
        let claim = |count: &mut usize| {
            *count += 1;
            *count == 1
        };
        let mut is_alone = claim(self.macs.entry(mac).or_default());
        for subnet in subnets {
            is_alone &= claim(self.subnets.entry(subnet).or_default());
        }
        is_alone
    }

    /// Returns true if no other Node claimed any of them. If one did, the counts are no longer right.
    pub(super) fn release(&mut self, peer: &Peer) -> bool {
        self.macs.remove(&peer.mac) == Some(1) && peer.subnets().all(|subnet| self.subnets.remove(&subnet) == Some(1))
    }
}

/// The keys of flannel's annotations for a tunnel in this family: that of the address, and that of the MAC.
fn keys(underlay: IpFamily) -> (&'static str, &'static str) {
    match underlay {
        IpFamily::V4 => ("public-ip", "backend-data"),
        IpFamily::V6 => ("public-ipv6", "backend-v6-data"),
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
    /// Keeps only flannel's annotations, and our own.
    pub fn new(
        created: String,
        pod_cidrs: Vec<String>,
        internal_ips: Vec<IpAddr>,
        annotations: &BTreeMap<String, String>,
    ) -> Self {
        let of_flannel =
            annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?.into(), value.clone())));
        Self {
            created,
            subnets: pod_cidrs,
            annotations: of_flannel.collect(),
            internal_ips,
            probe: annotations.get(probe::peers::ANNOTATION).cloned(),
            underlay_macs: annotations.get(guard::nodes::ANNOTATION).cloned(),
            is_reregistering: annotations.contains_key(REREGISTERING),
        }
    }

    pub(super) fn underlay_macs(&self) -> Option<&str> {
        self.underlay_macs.as_deref()
    }

    pub(super) fn probe(&self) -> Option<&str> {
        self.probe.as_deref()
    }

    /// The addresses that its host sends from: its own, and that of its end of the overlay.
    pub fn host_addresses(&self) -> Vec<IpAddr> {
        let internal = IpFamily::ALL.into_iter().filter_map(|family| self.internal_ip(family));
        let tunnel = IpFamily::ALL.into_iter().filter_map(|family| self.public_ip(family));
        internal.chain(tunnel).collect()
    }

    fn internal_ip(&self, family: IpFamily) -> Option<IpAddr> {
        let first = self.internal_ips.iter().copied().find(|address| IpFamily::of(*address) == family);
        first.filter(|address| can_be_a_host(*address))
    }

    fn public_ip(&self, family: IpFamily) -> Option<IpAddr> {
        let address = self.annotations.get(keys(family).0)?.parse().ok()?;
        (IpFamily::of(address) == family && can_be_a_host(address)).then_some(address)
    }

    /// Its subnet in the same range as `own`, and of the same size.
    fn subnet_like(&self, own: IpNet, overlay: &Overlay) -> Option<IpNet> {
        let pods = IpFamily::of_range(own).first_range(&overlay.pods)?;
        let mut subnets = self.subnets.iter().filter_map(|text| text.parse::<IpNet>().ok());
        let found = subnets.find(|subnet| pods.contains(subnet) && subnet.prefix_len() == own.prefix_len())?;
        Some(found.trunc())
    }

    /// The merge patch that makes this Node announce our end, unless it does.
    pub fn patch(&self, overlay: &Overlay, address: IpAddr) -> Option<Value> {
        let (address_key, data_key) = keys(IpFamily::of(address));
        let data = json!(BackendData { vni: Some(overlay.vxlan.vni), mac: overlay.mac });
        let wanted = [
            ("backend-type", "vxlan".into()),
            (data_key, data.to_string()),
            (address_key, address.to_string()),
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

    /// As [`Self::patch`], and with the MAC addresses from which this node sends what it routes directly. They are one
    /// patch, so that no peer has a route to this node and yet drops its packets.
    pub fn patch_with_macs(&self, overlay: &Overlay, address: IpAddr, underlay_macs: &str) -> Option<Value> {
        let mut patch = self.patch(overlay, address);
        if self.underlay_macs() != Some(underlay_macs) {
            patch.get_or_insert_default()["metadata"]["annotations"][guard::nodes::ANNOTATION] = underlay_macs.into();
        }
        patch
    }

    /// A Node that announces nothing yet is only starting.
    pub(super) fn is_starting(&self) -> bool {
        self.annotations.is_empty()
    }

    pub(super) fn peer(&self, name: &str, overlay: &Overlay) -> Result<Peer, String> {
        let get = |key: &str| self.annotations.get(key).map_or("", String::as_str);
        let family = IpFamily::of_range(overlay.subnet);
        let (address_key, data_key) = keys(family);
        let subnet = self.subnet_like(overlay.subnet, overlay).ok_or_else(|| {
            let pods = family.first_range(&overlay.pods).unwrap_or(overlay.subnet);
            format!("its podCIDR is not a /{} of {pods}", overlay.subnet.prefix_len())
        })?;
        if get("backend-type") != "vxlan" {
            return Err("its backend-type is not vxlan".into());
        }
        let data = serde_json::from_str::<BackendData>(get(data_key)).ok().filter(|data| data.mac.is_unicast());
        let data = data.ok_or_else(|| format!("its {data_key} holds no usable VtepMAC"))?;
        // flannel cuts the number that it announces to 16 bits.
        if data.vni.is_some_and(|vni| vni != overlay.vxlan.vni && vni != overlay.vxlan.vni & 0xffff) {
            return Err(format!("its VNI is not {}", overlay.vxlan.vni));
        }
        let is_outside = |address: &IpAddr| !overlay.is_pod_address(*address);
        let address = self.public_ip(family).filter(is_outside);
        let address = address.ok_or_else(|| format!("its {address_key} cannot be a host's"))?;
        let secondary_subnet = overlay.secondary_subnet.and_then(|own| self.subnet_like(own, overlay));
        let mut secondary_address = None;
        if secondary_subnet.is_some() && self.internal_ip(family) == Some(address) {
            secondary_address = self.internal_ip(family.other()).filter(is_outside);
        }
        Ok(Peer { name: name.into(), subnet, secondary_subnet, mac: data.mac, address, secondary_address })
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
    peers.claims.add(overlay.subnets(), overlay.mac);
    for (_, peer) in &candidates {
        peers.claims.add(peer.subnets(), peer.mac);
    }

    // A contested subnet goes to the older Node.
    candidates.sort_by_key(|(created, _)| *created);
    let mut subnet_owners = BTreeMap::from_iter(overlay.subnets().into_iter().map(|own| (own, own_name.to_owned())));
    let mut with_subnet = Vec::new();
    for (_, peer) in candidates {
        if let Some(owner) = peer.subnets().find_map(|subnet| subnet_owners.get(&subnet)) {
            refuse(&peer.name, &format!("its podCIDR is that of {owner}"));
            continue;
        }
        subnet_owners.extend(peer.subnets().map(|subnet| (subnet, peer.name.clone())));
        with_subnet.push(peer);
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
        network::overlay::tests::{dual_stack, ipv6_only, overlay},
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
    fn the_underlays_macs_are_announced_with_the_rest_and_again_when_they_change() {
        let overlay = overlay();
        let patch = |node: &Announcement, macs| node.patch_with_macs(&overlay, overlay.node_address, macs);
        let announced = announcement_of(&patch(&Announcement::default(), "").unwrap());
        assert_eq!(patch(&announced, ""), None);
        let expected = json!({"metadata": {"annotations": {guard::nodes::ANNOTATION: "02:00:00:00:00:01"}}});
        assert_eq!(patch(&announced, "02:00:00:00:00:01"), Some(expected));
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

    fn dual_stack_node(number: u8, secondary: &str) -> Value {
        let mut node = node(number);
        node["spec"]["podCIDRs"] = json!([node["spec"]["podCIDR"], secondary]);
        let internal = [format!("192.0.2.{number}"), format!("2001:db8::{number}")];
        node["status"] = json!({"addresses": internal.map(|ip| json!({"type": "InternalIP", "address": ip}))});
        node
    }

    #[test]
    fn a_second_subnet_counts_only_if_this_node_has_one_too_and_never_costs_the_first_its_route() {
        let secondary = |node: &Value, overlay: &Overlay| {
            let peer = announcement_of(node).peer("b", overlay).unwrap();
            assert_eq!(peer.subnet.to_string(), "10.244.2.0/24");
            (peer.secondary_subnet, peer.secondary_address)
        };
        let both = dual_stack_node(2, "fd00:244:0:2::/64");
        let subnet = "fd00:244:0:2::/64".parse::<IpNet>().ok();
        assert_eq!(secondary(&both, &dual_stack()), (subnet, "2001:db8::2".parse().ok()));
        assert_eq!(secondary(&with(both.clone(), "public-ip", "198.51.100.2"), &dual_stack()), (subnet, None));
        assert_eq!(secondary(&both, &Overlay { secondary_subnet: None, ..dual_stack() }), (None, None));
        for node in [node(2), dual_stack_node(2, "fd00:9::/64"), dual_stack_node(2, "fd00:244::/56")] {
            assert_eq!(secondary(&node, &dual_stack()), (None, None));
        }
    }

    #[test]
    fn a_second_subnet_stays_with_the_older_node() {
        let nodes = [("older", 2), ("younger", 3)]
            .map(|(name, number)| (name.to_owned(), announcement_of(&dual_stack_node(number, "fd00:244:0:2::/64"))));
        let peers = peers(&nodes.into(), "me", &dual_stack());
        assert_eq!(Vec::from_iter(peers.refused), ["no route to the Node younger: its podCIDR is that of older"]);
    }

    #[test]
    fn an_ipv6_underlay_has_flannels_ipv6_annotations() {
        let overlay = ipv6_only();
        let theirs = Overlay { mac: "0a:00:00:00:00:02".parse().unwrap(), ..ipv6_only() };
        let address = "2001:db8::2".parse().unwrap();
        let mut node = Announcement::default().patch(&theirs, address).unwrap();
        let expected = json!({
            "flannel.alpha.coreos.com/backend-type": "vxlan",
            "flannel.alpha.coreos.com/backend-v6-data": r#"{"VNI":1,"VtepMAC":"0a:00:00:00:00:02"}"#,
            "flannel.alpha.coreos.com/public-ipv6": "2001:db8::2",
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        });
        assert_eq!(node["metadata"]["annotations"], expected);
        node["spec"] = json!({"podCIDR": "fd00:244:0:2::/64"});
        assert_eq!(announcement_of(&node).peer("b", &overlay).unwrap().address, address);
        assert_eq!(announcement_of(&node).host_addresses(), [address]);
        for bad in ["192.0.2.2", "fe80::2", "fd00:244::5"] {
            let refused = announcement_of(&with(node.clone(), "public-ipv6", bad)).peer("b", &overlay);
            assert_eq!(refused.unwrap_err(), "its public-ipv6 cannot be a host's", "{bad}");
        }
    }
}
