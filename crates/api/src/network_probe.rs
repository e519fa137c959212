//! What nodes tell each other about their continuous test of the pod network.

use std::net::{IpAddr, SocketAddr};

use evenkeel_config::{IpFamily, Sha256};
use serde::{Deserialize, Serialize};

/// Where other nodes find a node's probe. It is an annotation of the Node, because a worker knows no other worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeEndpoint {
    pub address: IpAddr,
    /// On a node with a pod subnet of each family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_address: Option<IpAddr>,
    pub mtu: u16,
    pub node_api: SocketAddr,
    /// The key that the node shows at its node API, and calls others with.
    pub key: Sha256,
}

impl ProbeEndpoint {
    pub fn address_in(&self, family: IpFamily) -> Option<IpAddr> {
        [self.address].into_iter().chain(self.secondary_address).find(|address| IpFamily::of(*address) == family)
    }
}

/// The NetworkPolicies that select CoreDNS and limit its traffic, each as `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DnsPolicies {
    /// Empty if they let everyone ask it.
    pub ingress: Vec<String>,
    /// They let no pod ask it.
    pub admits_none: bool,
    pub egress: Vec<String>,
}

impl DnsPolicies {
    pub fn is_empty(&self) -> bool {
        self.ingress.is_empty() && self.egress.is_empty()
    }
}

/// Asks a node to measure the path to the caller. With the addresses it can tell if either has an outdated Node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathRequest {
    pub caller: String,
    pub from: IpAddr,
    pub to: IpAddr,
}

/// What one node has measured of the path to another's probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathMeasurement {
    pub from_pod: Flows,
    /// These take the same route, but the sending node does not forward them.
    pub from_host: Flows,
    /// The other node's end of the overlay answers a ping, which neither node forwards.
    pub overlay_answers: bool,
    /// Pod traffic works in both directions with a third node.
    pub reaches_others: bool,
}

/// Which kinds of new flow were answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flows {
    pub tcp: bool,
    pub udp: bool,
    /// UDP to port 53.
    pub dns: bool,
    /// UDP, in packets as large as the pods' MTU.
    pub full_size: bool,
}
