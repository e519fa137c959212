//! The leader's work for a node that gets its second pod subnet: replacing its Node, and its pods.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, anyhow};
use evenkeel_api::membership::Member;
use evenkeel_plan::{
    kubernetes::{
        drain::replicas,
        node_object::{
            self,
            replacement::{self, ReplacementStep},
        },
        views::{Metadata, Pod},
    },
    rollout::registration,
};
use kube::{
    Api, Client,
    api::{DeleteParams, DynamicObject, ListParams, PostParams, Preconditions},
    core::Request,
};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{
    clients::{
        RequestContext,
        cluster_store::ClusterStore,
        kube_api::{self, api, get, list_as, patch_as, pods_on_as},
        node_list,
    },
    membership::actions::evict,
};

/// Four are enough, unless others write to the Node in between.
const MOST_STEPS: usize = 20;

/// Returns what it waits for, or nothing once the member has its new Node.
///
/// The steps follow each other with no pause, because Kubernetes deletes the pods of a Node that is gone for 40 s.
pub async fn register_again(cluster_store: &ClusterStore, client: &Client, id: &str) -> Result<Option<String>> {
    let nodes = kube_api::nodes(client);
    let Some(name) = cluster_store.membership().await?.members.get(id).map(|member| member.identity.name.clone())
    else {
        return Ok(None);
    };
    for _ in 0..MOST_STEPS {
        // Read in this order, a Node that a later leader has finished is never taken for one to replace.
        let found = get(&nodes, &name).await?;
        let membership = cluster_store.membership().await?;
        let Some(member) = membership.members.get(id).filter(|member| member.rollout_progress.is_registering()) else {
            return Ok(None);
        };
        match replacement::next_step(member, found.as_ref()) {
            ReplacementStep::Save(copy) => save(cluster_store, client, member, copy).await?,
            ReplacementStep::Prepare(patch) => {
                let patched = patch_as::<IgnoredAny>(&nodes, &name, patch).await;
                unless_changed(patched).failed_to(&format!("annotate the Node {name}"))?;
            }
            ReplacementStep::Delete(new) => {
                // Admission comes before the check of the name, so a conflict means that nothing else is in the way.
                create(&nodes, new, true).await?;
                delete(&nodes, &Metadata::of(&found.unwrap_or_default())).await?;
            }
            ReplacementStep::Create(new) => {
                if create(&nodes, new, false).await? {
                    return Ok(None);
                }
            }
            ReplacementStep::Done => return Ok(None),
        }
    }
    Ok(Some("others keep changing its Node".into()))
}

async fn save(cluster_store: &ClusterStore, client: &Client, member: &Member, copy: Option<Value>) -> Result<()> {
    let mut taken = Vec::new();
    if member.secondary_pod_subnet.is_none() {
        taken.extend(node_list::by_name(client, node_object::pod_subnets).await?.into_values().flatten());
    }
    let context = cluster_store.store_context()?;
    let saved = cluster_store
        .update(|membership| registration::save(membership, member, copy.clone(), &context.cluster, &taken))
        .await?;
    saved.map_err(|why| anyhow!(why.message))
}

/// Absent: the Node is not as it was read, and the next step starts from what is there.
fn unless_changed<T>(answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
        answer => answer.map(Some),
    }
}

/// Returns false if there is a Node of that name.
async fn create(nodes: &Api<DynamicObject>, node: Value, dry_run: bool) -> Result<bool> {
    let params = PostParams { dry_run, field_manager: None };
    let request = Request::new(nodes.resource_url()).create(&params, node.to_string().into())?;
    let answer = nodes.clone().into_client().request_text(request).await;
    Ok(unless_changed(answer).failed_to("create its new Node")?.is_some())
}

async fn delete(nodes: &Api<DynamicObject>, node: &Metadata) -> Result<()> {
    let as_read = Preconditions { uid: Some(node.uid.clone()), resource_version: Some(node.resource_version.clone()) };
    let params = DeleteParams::background().preconditions(as_read);
    let request = Request::new(nodes.resource_url()).delete(&node.name, &params)?;
    let answer = nodes.clone().into_client().request_text(request).await;
    unless_changed(answer).failed_to(&format!("delete the Node {}", node.name)).map(drop)
}

/// Takes out of a drain's `pods` those that stay for now, if the drain is for a new subnet. Returns what they wait for.
pub async fn spare_pods(
    client: &Client,
    member: &Member,
    pods: &mut Vec<Pod>,
    elapsed: Duration,
) -> Result<Option<String>> {
    if !registration::is_drained_for_subnet(member) {
        return Ok(None);
    }
    pods.retain(replicas::is_drained);
    spare_last_replicas(client, pods, elapsed).await
}

async fn spare_last_replicas(client: &Client, pods: &mut Vec<Pod>, elapsed: Duration) -> Result<Option<String>> {
    let queries: BTreeSet<_> = pods.iter().filter_map(replicas::query_for_replicas).collect();
    let mut found = Vec::new();
    for (namespace, selector) in queries {
        let in_namespace = api(client, "v1", "Pod", Some(&namespace));
        found.extend(list_as::<Pod>(&in_namespace, &ListParams::default().labels(&selector)).await?);
    }
    Ok(replicas::spare_last_replicas(pods, &found, elapsed))
}

/// Evicts the pods that have stayed on a node which was registered again, and so lack an address of the new family.
/// Returns what it waits for.
pub async fn replace_pods(
    client: &Client,
    member: &Member,
    initial_pods: &mut Option<Vec<Pod>>,
    elapsed: Duration,
) -> Result<Option<String>> {
    if !registration::replaces_pods(member) {
        return Ok(None);
    }
    let pods: Vec<Pod> = pods_on_as(client, &member.identity.name).await?;
    let initial_pods = initial_pods.get_or_insert_with(|| pods.clone());
    let mut replaced: Vec<_> = pods.iter().filter(|pod| replicas::is_replaced(pod, initial_pods)).cloned().collect();
    let spared = spare_last_replicas(client, &mut replaced, elapsed).await?;
    let mut refusal = None;
    for pod in &replaced {
        refusal = refusal.or(evict(client, &pod.metadata).await);
    }
    if !replaced.is_empty() {
        return Ok(refusal.or(Some("replacing the pods that have only one address".into())));
    }
    Ok(spared.or_else(|| replicas::awaited(&pods, initial_pods, elapsed)))
}
