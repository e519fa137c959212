//! The cluster's address ranges, and the addresses that follow from them.

use std::net::{IpAddr, Ipv4Addr};

use evenkeel_config::{COREDNS, Cluster, Network, Problem};
use ipnet::{IpAdd, IpNet, Ipv4Net};

/// The pod or Service range that holds the address.
pub fn range_holding(address: Ipv4Addr, network: &Network) -> Option<IpNet> {
    network.pod_cidrs.iter().chain(&network.service_cidrs).copied().find(|range| range.contains(&IpAddr::V4(address)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranges {
    pub pods: Ipv4Net,
    pub node_prefix: u8,
    pub services: Ipv4Net,
}

impl Ranges {
    pub fn of(network: &Network) -> Result<Self, Problem> {
        match (&network.pod_cidrs[..], &network.node_cidr_mask_sizes[..], &network.service_cidrs[..]) {
            ([IpNet::V4(pods)], [node_prefix], [IpNet::V4(services)])
                if (pods.prefix_len()..=32).contains(node_prefix) =>
            {
                Ok(Self { pods: *pods, node_prefix: *node_prefix, services: *services })
            }
            _ => Err(Problem::new(
                "network",
                "there must be one IPv4 range for pods, one for Services, and one mask size",
            )),
        }
    }

    /// The subnet that the controller manager gives to the first node.
    pub fn first_subnet(&self) -> Ipv4Net {
        Ipv4Net::new(self.pods.network(), self.node_prefix).unwrap_or(self.pods)
    }

    /// The address of the `kubernetes` Service.
    pub fn api_service(&self) -> Ipv4Addr {
        self.services.network().saturating_add(1)
    }

    /// The name of that Service that a probe pod must resolve, and the answer that it must get. Without our DNS the
    /// name is the address, which resolves to itself.
    pub fn probed_service(&self, cluster: &Cluster) -> (String, Ipv4Addr) {
        let address = self.api_service();
        let name = if cluster.has_addon(COREDNS) { api_service_name(cluster) } else { address.to_string() };
        (name, address)
    }

    pub fn dns_service(&self) -> Ipv4Addr {
        self.services.network().saturating_add(10)
    }
}

/// The name of the `kubernetes` Service in cluster DNS.
pub fn api_service_name(cluster: &Cluster) -> String {
    format!("kubernetes.default.svc.{}", cluster.network.cluster_domain)
}
