//! Evicts a CoreDNS replica that shares its node with another while some node has none.

use std::{collections::BTreeMap, future::pending, time::Duration};

use anyhow::{Result, anyhow};
use evenkeel_plan::{
    kubernetes::{
        objects::{
            DNS_DEPLOYMENT, NAMESPACE,
            dns::rebalance::{self, Placement, RebalanceStep},
        },
        views::Deployment,
    },
    node::repairs::Repair,
};
use kube::{Api, api::DynamicObject};
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    clients::{
        RequestContext,
        cluster_store::ClusterStore,
        kube_api::{api, dns_pods, get_as, patch_as},
        node_list,
    },
    membership::actions::evict,
    node::repairs,
    runtime::reconciler::{Fault, Reconciler, Report},
    unix_time,
};

/// After an eviction the runs come sooner, so that a try that has worked is forgotten before the next drain.
const FOLLOW_EVERY: Duration = Duration::from_secs(1);
const FOLLOW_FOR: Duration = Duration::from_secs(60);

pub struct DnsRebalance {
    cluster_store: ClusterStore,
    evicted_at: Option<Instant>,
}

impl DnsRebalance {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster_store, evicted_at: None }
    }
}

impl Reconciler for DnsRebalance {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "spreading CoreDNS over the nodes";
    const EVERY: Duration = Duration::from_secs(20);

    async fn run(&mut self, (): &(), _: &Report<'_, ()>) -> Result<(), Fault> {
        let client = self.cluster_store.clients().get()?.kube.clone();
        let deployments = api(&client, "apps/v1", "Deployment", Some(NAMESPACE));
        let Some(deployment) = get_as::<Deployment>(&deployments, DNS_DEPLOYMENT).await? else { return Ok(()) };
        let membership = self.cluster_store.membership().await?;
        if !rebalance::may_rebalance(&deployment, &membership) {
            return Ok(());
        }
        let pods = dns_pods(&client).await?;
        let mut nodes = BTreeMap::new();
        if rebalance::are_crowded(&pods, &membership) {
            nodes = node_list::by_name(&client, Placement::of).await?;
        }
        match rebalance::next_step(&deployment, &pods, &nodes, unix_time()) {
            RebalanceStep::Wait => {}
            RebalanceStep::ForgetTries(patch) => {
                if note(&deployments, patch).await? {
                    self.evicted_at = None;
                }
            }
            RebalanceStep::Evict(pod, patch) => {
                if !note(&deployments, patch).await? {
                    return Ok(());
                }
                if let Some(refusal) = evict(&client, &pod.metadata).await {
                    return Err(anyhow!(refusal).into());
                }
                self.evicted_at = Some(Instant::now());
                let (name, node) = (pod.metadata.full_name(), &pod.spec.node_name);
                let message = format!("CoreDNS had several replicas on {node}: evicted {name}, to spread them");
                repairs::report(Repair::Addon, message);
            }
        }
        Ok(())
    }

    async fn nudged(&mut self) {
        let is_following = self.evicted_at.is_some_and(|at| at.elapsed() < FOLLOW_FOR);
        if is_following { sleep(FOLLOW_EVERY).await } else { pending().await }
    }
}

/// Returns false if the Deployment has changed since it was read.
async fn note(deployments: &Api<DynamicObject>, patch: Value) -> Result<bool> {
    match patch_as::<IgnoredAny>(deployments, DNS_DEPLOYMENT, patch).await {
        Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
        patched => patched.map(|_| true).failed_to("annotate CoreDNS's Deployment"),
    }
}
