//! The other controllers, from the node's stored view. That needs no API, so etcd can form behind the rules.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use evenkeel_api::node_state::NodeState;
use evenkeel_config::Sha256;

use super::serves_pods;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Controllers {
    pub keys: BTreeSet<Sha256>,
    pub addresses: BTreeSet<IpAddr>,
    /// Their etcd ports, but for those that serve pods.
    pub(super) etcd_ports: BTreeSet<SocketAddr>,
}

impl Controllers {
    /// They count from their admission on, which is well before a joining one starts etcd. `announcing` is a controller
    /// that has told of a restore or of its new address.
    pub fn of(node: &NodeState, announcing: Option<SocketAddr>) -> Self {
        let cluster = &node.generations.running_generation().config.cluster;
        let mut found = Self::default();
        let mut sockets = node.cluster.known_addresses.clone();
        // One of two controllers that has moved must get to etcd before the membership can have its new address.
        sockets.extend(announcing);
        for controller in node.other_controllers() {
            found.keys.insert(controller.key);
            sockets.push(controller.endpoints.node_api);
            if let Some(plane) = controller.endpoints.control_plane {
                found.etcd_ports.extend([plane.etcd, plane.etcd_peer]);
            }
            for (component, member) in &controller.etcd_members {
                found.etcd_ports.insert(member.sockets.peer);
                if !serves_pods(cluster, *component) {
                    found.etcd_ports.insert(member.sockets.client);
                }
            }
        }
        found.etcd_ports.retain(|port| !port.ip().is_loopback());
        // The operator may have put etcd on a network of its own.
        found.addresses = sockets.iter().chain(&found.etcd_ports).map(SocketAddr::ip).collect();
        found.addresses.remove(&node.identity.address);
        found
    }
}
