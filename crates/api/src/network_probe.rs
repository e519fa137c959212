//! What nodes tell each other about their continuous test of the pod network.

use std::net::{Ipv4Addr, SocketAddr};

use evenkeel_config::Sha256;
use serde::{Deserialize, Serialize};

/// Where other nodes find a node's probe. It is an annotation of the Node, because a worker knows no other worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeEndpoint {
    pub address: Ipv4Addr,
    pub mtu: u16,
    pub node_api: SocketAddr,
    /// The key that the node shows at its node API, and calls others with.
    pub key: Sha256,
}

/// Asks a node to measure the path to the caller. With the addresses it can tell if either has an outdated Node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathRequest {
    pub caller: String,
    pub from: Ipv4Addr,
    pub to: Ipv4Addr,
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
