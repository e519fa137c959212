//! What nodes report and store about a Node object.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::network_probe::DnsPolicies;

/// The labels and taints on a Node that we manage. They are recorded in the membership, because a kubelet can edit its
/// Node's annotations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    pub labels: BTreeSet<String>,
    /// Each as `KEY:EFFECT`.
    pub taints: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Readiness {
    Ready,
    /// All that is missing is a CNI config.
    AwaitsNetwork,
    NotReady(String),
}

/// How the cluster sees this node, and its DNS.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registered {
    pub readiness: Readiness,
    pub pod_subnet: Option<IpNet>,
    /// In a dual-stack cluster, its subnet of the other family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_pod_subnet: Option<IpNet>,
    /// Also true if the cluster has no DNS of ours.
    pub dns_is_available: bool,
    /// The CoreDNS add-on is enabled, which a worker's config does not say. An older controller does not say it either.
    #[serde(default)]
    pub has_cluster_dns: bool,
    /// What the kubelet is short of, and which new pods it refuses for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pressure: Option<String>,
    /// The NetworkPolicies that limit CoreDNS's traffic.
    #[serde(default, skip_serializing_if = "DnsPolicies::is_empty")]
    pub dns_policies: DnsPolicies,
}

impl Registered {
    /// The primary family's first.
    pub fn pod_subnets(&self) -> Vec<IpNet> {
        self.pod_subnet.into_iter().chain(self.secondary_pod_subnet).collect()
    }
}
