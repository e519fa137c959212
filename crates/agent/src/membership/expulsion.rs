//! Makes Kubernetes refuse an expelled node, and then forget it.

use std::time::Duration;

use anyhow::Result;
use evenkeel_api::membership::{Member, group_of};
use evenkeel_plan::{
    kubernetes::objects::{NAMESPACE, policy},
    membership::departure,
};
use kube::{
    Client,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::{
    clients::{
        Asking,
        cluster_store::ClusterStore,
        kube_api::{api, get, merge, nodes, pods_on},
    },
    kubernetes::objects::ensure_policy,
};

/// An API server takes up a policy within seconds, unless the operator has turned that plugin off.
const IN_FORCE_WITHIN: Duration = Duration::from_secs(30);

/// Gives what it waits for, or nothing once the node is gone.
pub async fn round(
    cluster_store: &ClusterStore,
    client: &Client,
    member: &Member,
    since: Duration,
) -> Result<Option<String>> {
    let name = &member.identity.name;
    ensure_policy(cluster_store, client).await?;
    // Until then its kubelet could register the Node again.
    if !is_refused(client, member).await? {
        if since < IN_FORCE_WITHIN {
            return Ok(Some("shutting it out and deleting its Node".into()));
        }
        warn!("{name}: the API server does not enforce the policy {}, so its certificates still work", policy::NAME);
    }
    let node = get(&nodes(client), name).await?;
    let pods = pods_on(client, name).await?;
    // The name is its own for as long as it has an entry. So what was read before this check is no successor's.
    // Nor is it a predecessor's: admission refuses a name that a Node has.
    if !cluster_store.membership().await?.members.contains_key(&member.id) {
        return Ok(None);
    }
    if let Some(node) = &node {
        merge(client, "Node", node, departure::without_finalizers(node)).await?;
        delete(client, "Node", node).await?;
        if get(&nodes(client), name).await?.is_some_and(|left| left["metadata"]["uid"] == node["metadata"]["uid"]) {
            return Ok(Some("waiting for its Node to go".into()));
        }
        info!("{name}: deleted its Node");
    }
    // Kubernetes would clear these away only after a minute, and a successor of that name would inherit them.
    for pod in &pods {
        delete(client, "Pod", pod).await?;
    }
    Ok(None)
}

/// Tries a write in the node's name, as a dry run.
async fn is_refused(client: &Client, member: &Member) -> Result<bool> {
    let unconfirmed = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "evenkeel-trial-"}});
    let url = kube::core::Request::new(api(client, "v1", "ConfigMap", Some(NAMESPACE)).resource_url());
    let mut request = url.create(&PostParams { dry_run: true, field_manager: None }, unconfirmed.to_string().into())?;
    let headers = request.headers_mut();
    headers.insert("impersonate-user", "evenkeel:trial".parse()?);
    // With this group nothing but admission can refuse it.
    headers.append("impersonate-group", "system:masters".parse()?);
    headers.append("impersonate-group", group_of(&member.id).parse()?);
    let answer = client.request_text(request).await;
    Ok(matches!(answer, Err(kube::Error::Api(status)) if status.message.contains(policy::NAME)))
}

async fn delete(client: &Client, kind: &str, object: &Value) -> Result<()> {
    let field = |field: &str| object["metadata"][field].as_str();
    let this_one = Preconditions { uid: field("uid").map(String::from), resource_version: None };
    let name = field("name").unwrap_or_default();
    let at_once = DeleteParams::default().grace_period(0).preconditions(this_one);
    let url = kube::core::Request::new(api(client, "v1", kind, field("namespace")).resource_url());
    match client.request_text(url.delete(name, &at_once)?).await {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        answer => answer.asking(&format!("delete the {kind} {name}")).map(drop),
    }
}
