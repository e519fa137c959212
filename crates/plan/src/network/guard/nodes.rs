//! How the packets of the other nodes are recognized.
//!
//! A directly routed packet has a pod's address as its source, which any host can claim. Only the frame around it is
//! the node's, so each node announces the MACs that it sends from.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    host::{facts::Interface, mac::Mac},
    network::{overlay::Overlay, peers::Announcements},
};

pub const ANNOTATION: &str = "evenkeel/underlay-macs";
/// Each node writes its own annotation, and must not be able to fill the others' tables.
const MOST_MACS: usize = 16;

/// The value of [`ANNOTATION`] for the link with this index. It is empty for a link that is not Ethernet.
pub fn underlay_macs(underlay: u32, links: &[Interface]) -> String {
    let own = links.iter().find(|link| link.index == underlay).and_then(|link| link.mac);
    let Some(own) = own.filter(|mac| mac.is_unicast()) else { return String::new() };
    // A bond that balances its load sends from its ports' MACs, also below a VLAN or a bridge.
    let ports = links.iter().filter(|link| link.bridge.is_some() && !link.veth && !link.routes_for_others);
    let others: BTreeSet<_> = ports.filter_map(|port| port.mac).filter(|mac| *mac != own).collect();
    Vec::from_iter([own].into_iter().chain(others).take(MOST_MACS).map(|mac| mac.to_string())).join(",")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct OtherNodes {
    pub addresses: BTreeSet<IpAddr>,
    pub macs: BTreeSet<Mac>,
    /// The pod subnets and addresses of the nodes whose link has no MAC, such as WireGuard's.
    pub without_ethernet: BTreeSet<IpNet>,
    /// The same of those that do not say: a real flannel, or an earlier evenkeel.
    pub without_annotation: BTreeSet<IpNet>,
}

impl OtherNodes {
    pub fn of(nodes: &Announcements, own_name: &str, overlay: Option<&Overlay>) -> Self {
        let mut found = Self::default();
        for (name, node) in nodes.iter().filter(|(name, _)| *name != own_name) {
            let addresses = node.host_addresses();
            found.addresses.extend(&addresses);
            let Some(overlay) = overlay else { continue };
            let by_address = match node.underlay_macs() {
                None => &mut found.without_annotation,
                Some("") => &mut found.without_ethernet,
                Some(list) => {
                    let macs = list.split(',').take(MOST_MACS).filter_map(|text| text.parse::<Mac>().ok());
                    found.macs.extend(macs.filter(|mac| mac.is_unicast()));
                    continue;
                }
            };
            if let Ok(peer) = node.peer(name, overlay) {
                by_address.extend(peer.subnets());
                by_address.extend(addresses.into_iter().map(IpNet::from));
            }
        }
        found
    }
}
