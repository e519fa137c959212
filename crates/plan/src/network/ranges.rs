//! The cluster's address ranges, and the addresses that follow from them.

use std::net::IpAddr;

use evenkeel_config::{COREDNS, Cluster, IpFamily, Network, Problem, nth_address};
use ipnet::IpNet;

/// The pod or Service range that holds the address.
pub fn range_holding(address: IpAddr, network: &Network) -> Option<IpNet> {
    network.pod_cidrs.iter().chain(&network.service_cidrs).copied().find(|range| range.contains(&address))
}

/// Neither list is empty, and each begins with a range of the primary family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranges {
    /// One for each family.
    pub pods: Vec<PodRange>,
    pub services: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodRange {
    pub range: IpNet,
    pub node_prefix: u8,
}

impl PodRange {
    /// The subnet that the controller manager gives to the first node.
    pub fn first_subnet(self) -> IpNet {
        IpNet::new(self.range.network(), self.node_prefix).unwrap_or(self.range)
    }
}

impl Ranges {
    pub fn of(network: &Network) -> Result<Self, Problem> {
        let sized = network.pod_cidrs.iter().copied().zip(network.node_prefixes());
        let pods: Vec<_> = sized.map(|(range, node_prefix)| PodRange { range, node_prefix }).collect();
        let fits =
            |pods: &PodRange| (pods.range.prefix_len()..=pods.range.max_prefix_len()).contains(&pods.node_prefix);
        let primary = network.primary_family();
        let families = network.families();
        let has_one_of_each = families == [primary] || families == [primary, primary.other()];
        let services_follow = network.service_cidrs.first().is_some_and(|range| IpFamily::of_range(*range) == primary);
        if has_one_of_each && services_follow && pods.iter().all(fits) {
            return Ok(Self { pods, services: network.service_cidrs.clone() });
        }
        let rule = "there must be one pod range for each family, with a mask size that fits it, and the first Service \
                    range must be of the first pod range's family";
        Err(Problem::new("network", rule))
    }

    pub fn primary_family(&self) -> IpFamily {
        IpFamily::of_range(self.pods[0].range)
    }

    /// The families of the pods' addresses, the primary one first.
    pub fn families(&self) -> Vec<IpFamily> {
        self.pods.iter().map(|pods| IpFamily::of_range(pods.range)).collect()
    }

    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.pods.iter().map(|pods| pods.range).collect()
    }

    pub fn pod_range(&self, family: IpFamily) -> Option<IpNet> {
        family.first_range(&self.pod_ranges())
    }

    /// The first node's subnet in each family.
    pub fn first_subnets(&self) -> Vec<IpNet> {
        self.pods.iter().map(|pods| pods.first_subnet()).collect()
    }

    /// The first Service range of each family, which are all that `--service-cluster-ip-range` takes.
    pub fn flag_service_ranges(&self) -> Vec<IpNet> {
        let primary = self.primary_family();
        [primary, primary.other()].into_iter().filter_map(|family| family.first_range(&self.services)).collect()
    }

    /// The other Service ranges, which become ServiceCIDR objects.
    pub fn further_service_ranges(&self) -> Vec<IpNet> {
        let in_flag = self.flag_service_ranges();
        self.services.iter().copied().filter(|range| !in_flag.contains(range)).collect()
    }

    /// The address of the `kubernetes` Service, which has only the primary family.
    pub fn api_service(&self) -> IpAddr {
        nth_address(self.services[0], 1)
    }

    /// The name of that Service that a probe pod must resolve, and the answer that it must get. Without our DNS the
    /// name is the address, which resolves to itself.
    pub fn probed_service(&self, cluster: &Cluster) -> (String, IpAddr) {
        let address = self.api_service();
        let name = if cluster.has_addon(COREDNS) { api_service_name(cluster) } else { address.to_string() };
        (name, address)
    }

    /// The address that pods have as their name server.
    pub fn dns_service(&self) -> IpAddr {
        nth_address(self.services[0], 10)
    }
}

/// The name of the `kubernetes` Service in cluster DNS.
pub fn api_service_name(cluster: &Cluster) -> String {
    format!("kubernetes.default.svc.{}", cluster.network.cluster_domain)
}
