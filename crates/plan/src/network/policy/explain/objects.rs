//! What `network explain` reads of a cluster.

use std::{collections::BTreeMap, net::IpAddr};

use evenkeel_api::network_policy::{Labels, NamespacedName, Protocol};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::network::{
    policy::reference::Cluster,
    policy_feed::objects::{FeedObject, NamespaceObject, PodObject, PolicyObject},
};

/// Each with its API version.
pub const KINDS: [(&str, &str); 6] = [
    ("networking.k8s.io/v1", "NetworkPolicy"),
    ("v1", "Namespace"),
    ("v1", "Pod"),
    ("v1", "Node"),
    ("v1", "Service"),
    ("discovery.k8s.io/v1", "EndpointSlice"),
];

#[derive(Debug, Default)]
pub struct Objects {
    pub cluster: Cluster,
    /// Of all pods, also those that policies do not know.
    pub(super) placements: BTreeMap<NamespacedName, Placement>,
    pub(super) nodes: BTreeMap<String, Node>,
    pub(super) services: BTreeMap<NamespacedName, Service>,
    /// By their Service.
    pub(super) slices: BTreeMap<NamespacedName, Vec<EndpointSlice>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    namespace: String,
    labels: Labels,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Placement {
    pub node_name: String,
    pub host_network: bool,
}

#[derive(Debug)]
pub(super) struct Node {
    pub addresses: Vec<IpAddr>,
    pub subnets: Vec<IpNet>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Service {
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    pub ports: Vec<ServicePort>,
}

/// Of a Service or an EndpointSlice. The name leads from one to the other.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Debug, Deserialize)]
pub(super) struct EndpointSlice {
    ports: Option<Vec<ServicePort>>,
    endpoints: Option<Vec<Value>>,
}

impl EndpointSlice {
    /// The address and the port of each ready endpoint.
    pub fn endpoints(&self, port_name: &str) -> Vec<(IpAddr, u16)> {
        let Some(port) = self.ports.iter().flatten().find(|port| port.name == port_name) else { return Vec::new() };
        let ready = self.endpoints.iter().flatten().filter(|endpoint| endpoint["conditions"]["ready"] != false);
        ready.filter_map(|endpoint| Some((endpoint["addresses"][0].as_str()?.parse().ok()?, port.port))).collect()
    }
}

impl Objects {
    /// Takes an object of one of the [`KINDS`].
    pub fn add(&mut self, kind: &str, object: &Value) -> serde_json::Result<()> {
        let Metadata { name, namespace, mut labels } = Metadata::deserialize(&object["metadata"])?;
        let name = NamespacedName { namespace, name };
        match kind {
            "NetworkPolicy" => self.cluster.apply(PolicyObject::deserialize(object)?.into_change()),
            "Namespace" => self.cluster.apply(NamespaceObject::deserialize(object)?.into_change()),
            "Pod" => {
                self.cluster.apply(PodObject::deserialize(object)?.into_change());
                self.placements.insert(name, Placement::deserialize(&object["spec"])?);
            }
            "Node" => {
                let addresses = object["status"]["addresses"].as_array().into_iter().flatten();
                let subnets = object["spec"]["podCIDRs"].as_array().into_iter().flatten();
                let node = Node {
                    addresses: addresses.filter_map(|entry| entry["address"].as_str()?.parse().ok()).collect(),
                    subnets: subnets.filter_map(|subnet| subnet.as_str()?.parse().ok()).collect(),
                };
                self.nodes.insert(name.name, node);
            }
            "Service" => drop(self.services.insert(name, Service::deserialize(&object["spec"])?)),
            "EndpointSlice" => {
                if let Some(service) = labels.remove("kubernetes.io/service-name") {
                    let service = NamespacedName { name: service, ..name };
                    self.slices.entry(service).or_default().push(EndpointSlice::deserialize(object)?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The node that has the address, on a link of its own, on its bridge or on its end of the overlay.
    pub(super) fn node_at(&self, address: IpAddr) -> Option<(&String, &Node)> {
        let is_own = |subnet: &IpNet| [subnet.network(), crate::network::overlay::gateway(*subnet)].contains(&address);
        self.nodes.iter().find(|(_, node)| node.addresses.contains(&address) || node.subnets.iter().any(is_own))
    }
}
