//! Reads whether CoreDNS is up, and which NetworkPolicies limit its traffic.

use anyhow::Result;
use evenkeel_api::{network_policy::PolicySpec, network_probe::DnsPolicies};
use evenkeel_config::{COREDNS, Cluster, Provider};
use evenkeel_plan::{
    kubernetes::{
        objects::{DNS_DEPLOYMENT, NAMESPACE},
        views::{Deployment, Metadata},
    },
    network::probe::dns_policies::{self, SystemPolicies},
};
use kube::{Client, api::ListParams};
use serde::Deserialize;
use tokio::try_join;

use crate::clients::{
    RequestContext,
    kube_api::{api, get_as, list_page},
};

#[derive(Clone, Default)]
pub struct ClusterDns {
    /// It has a ready pod. Whether that is the wanted CoreDNS is for its add-on to say.
    pub is_available: bool,
    pub policies: DnsPolicies,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkPolicy {
    metadata: Metadata,
    spec: PolicySpec,
}

pub async fn read(client: &Client, cluster: &Cluster) -> Result<ClusterDns> {
    let deployments = api(client, "apps/v1", "Deployment", Some(NAMESPACE));
    // Every node asks every few seconds, so the API server's cache must do.
    let cached = ListParams::default().match_any();
    let (deployment, policies) =
        try_join!(get_as::<Deployment>(&deployments, DNS_DEPLOYMENT), policies(client, cluster, &cached))?;
    let is_available = deployment.is_some_and(|deployment| deployment.status.ready_replicas > 0);
    Ok(ClusterDns { is_available, policies })
}

pub async fn policies(client: &Client, cluster: &Cluster, params: &ListParams) -> Result<DnsPolicies> {
    // Another CNI may enforce them.
    let are_enforced = cluster.network.provider == Provider::None || cluster.network.enforces_policy();
    if !are_enforced || !cluster.has_addon(COREDNS) {
        return Ok(DnsPolicies::default());
    }
    Ok(dns_policies::of(&system_policies(client, params).await?))
}

pub async fn system_policies(client: &Client, params: &ListParams) -> Result<SystemPolicies> {
    let policies = api(client, "networking.k8s.io/v1", "NetworkPolicy", Some(NAMESPACE));
    let listed = match list_page::<NetworkPolicy>(&policies, params).await {
        // The API server's `--runtime-config` can turn the group off.
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(SystemPolicies::new()),
        listed => listed.failed_to(&format!("list the NetworkPolicies of {NAMESPACE}"))?,
    };
    Ok(listed.items.into_iter().map(|policy| (policy.metadata.name, policy.spec)).collect())
}
