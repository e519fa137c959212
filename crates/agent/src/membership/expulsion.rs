//! Makes Kubernetes refuse an expelled node, and then forget it.

use std::time::Duration;

use anyhow::Result;
use evenkeel_api::membership::{Member, group_of};
use evenkeel_plan::{
    kubernetes::{
        objects::{NAMESPACE, policy},
        views::{Metadata, Node, Object},
    },
    membership::departure,
};
use kube::{
    Client,
    api::{DeleteParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::json;
use tracing::{info, warn};

use crate::{
    clients::{
        RequestContext,
        cluster_store::ClusterStore,
        kube_api::{api, get_as, merge, nodes, pods_on_as},
    },
    kubernetes::objects::ensure_policy,
};

/// An API server starts to enforce a policy within seconds, unless the operator has turned that plugin off.
const IN_FORCE_WITHIN: Duration = Duration::from_secs(30);

/// Returns what it waits for, or nothing once the node is gone.
pub async fn round(
    cluster_store: &ClusterStore,
    client: &Client,
    member: &Member,
    elapsed: Duration,
) -> Result<Option<String>> {
    let name = &member.identity.name;
    ensure_policy(cluster_store, client).await?;
    // Until then its kubelet could register the Node again.
    if !is_refused(client, member).await? {
        if elapsed < IN_FORCE_WITHIN {
            return Ok(Some("shutting it out and deleting its Node".into()));
        }
        warn!("{name}: the API server does not enforce the policy {}, so its certificates still work", policy::NAME);
    }
    let node = get_as::<Node>(&nodes(client), name).await?;
    let pods = pods_on_as::<Object>(client, name).await?;
    // No other node can take the name while this one is a member, so what was read before this check is not a later
    // node's. Nor is it an earlier node's: admission refuses a name that a Node has.
    if !cluster_store.membership().await?.members.contains_key(&member.id) {
        return Ok(None);
    }
    if let Some(node) = &node {
        merge(client, "Node", &node.metadata, departure::without_finalizers(node)).await?;
        delete(client, "Node", &node.metadata).await?;
        let remaining = get_as::<Object>(&nodes(client), name).await?;
        if remaining.is_some_and(|remaining| remaining.metadata.uid == node.metadata.uid) {
            return Ok(Some("waiting for its Node to go".into()));
        }
        info!("{name}: deleted its Node");
    }
    // Kubernetes would garbage-collect these only after a minute, and a successor of that name would inherit them.
    for pod in &pods {
        delete(client, "Pod", &pod.metadata).await?;
    }
    Ok(None)
}

/// Tries a write in the node's name, as a dry run.
async fn is_refused(client: &Client, member: &Member) -> Result<bool> {
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "evenkeel-trial-"}});
    let url = Request::new(api(client, "v1", "ConfigMap", Some(NAMESPACE)).resource_url());
    let mut request = url.create(&PostParams { dry_run: true, field_manager: None }, config_map.to_string().into())?;
    let headers = request.headers_mut();
    headers.insert("impersonate-user", "evenkeel:trial".parse()?);
    // With this group nothing but admission can refuse it.
    headers.append("impersonate-group", "system:masters".parse()?);
    headers.append("impersonate-group", group_of(&member.id).parse()?);
    let answer = client.request_text(request).await;
    // The API server names the policy only in its message. Code, reason and details are the same when another policy,
    // a webhook or a quota refuses the ConfigMap, and none of those would keep a kubelet from registering.
    Ok(matches!(answer, Err(kube::Error::Api(status)) if status.message.contains(policy::NAME)))
}

async fn delete(client: &Client, kind: &str, object: &Metadata) -> Result<()> {
    let same_uid = Preconditions { uid: Some(object.uid.clone()), resource_version: None };
    let at_once = DeleteParams::default().grace_period(0).preconditions(same_uid);
    let url = Request::new(api(client, "v1", kind, object.namespace.as_deref()).resource_url());
    match client.request_text(url.delete(&object.name, &at_once)?).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        answer => answer.failed_to(&format!("delete the {kind} {}", object.name)).map(drop),
    }
}
