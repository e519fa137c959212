//! The route that creates or repairs a member's Node, and reports whether it is Ready and cluster DNS is up.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use axum::{Json, extract::State};
use evenkeel_api::{
    membership::{Member, Phase},
    node_object::Registered,
};
use evenkeel_config::COREDNS;
use evenkeel_plan::{
    kubernetes::{
        node_object::{self, Registration, marks},
        views::Node,
    },
    membership::admission,
};
use evenkeel_transport::Refuse;
use kube::{
    Api,
    api::{DeleteParams, DynamicObject, PostParams, Preconditions},
};
use serde_json::Value;
use tracing::info;

use super::cluster_dns::{self, ClusterDns};
use crate::{
    clients::{
        RequestContext,
        kube_api::{self, get_as, patch_as},
    },
    server::routes::{Answer, Authenticated, Body, RouteState},
};

/// A kubelet and the controller manager write to a new Node several times in a row.
const MAX_TRIES: usize = 10;

pub async fn repair(
    State(state): State<Arc<RouteState>>,
    request: Authenticated,
    body: Body,
) -> Answer<Option<Registered>> {
    request.member()?;
    let registration = body.read::<Option<Registration>>()?.unwrap_or_default();
    let nodes = kube_api::nodes(&request.cluster_store.clients().get()?.kube);
    let (node, request) = converge(request, &nodes, &registration).await?;
    let Some(node) = node.filter(node_object::is_registered) else { return Ok(Json(None)) };
    let has_cluster_dns = request.store_context.cluster.has_addon(COREDNS);
    let dns = if has_cluster_dns {
        let client = request.cluster_store.clients().get()?.kube.clone();
        state.dns.get(|_| cluster_dns::read(&client, &request.store_context.cluster)).await?
    } else {
        ClusterDns::default()
    };
    Ok(Json(Some(node_object::registered(&node, has_cluster_dns, !has_cluster_dns || dns.is_available, dns.policies))))
}

/// Returns the Node, if there is one. Each try takes one step, and then starts again from what is there.
async fn converge(
    mut request: Authenticated,
    nodes: &Api<DynamicObject>,
    registration: &Registration,
) -> Result<(Option<Node>, Authenticated), Refuse> {
    let mut is_counted = false;
    for _ in 0..MAX_TRIES {
        let member = request.member()?;
        // What is there meanwhile may be the old Node, none, or one that its kubelet has made.
        if member.rollout_progress.is_registering() {
            return Err(anyhow!("the Node is being registered again").into());
        }
        let node = get_as::<Node>(nodes, &member.identity.name).await?;
        if !node_object::is_managed(node.as_ref(), member) {
            return Ok((node, request));
        }
        let marks = request.membership().marks_of(&member.id);
        let claimed = marks::claim(node.as_ref(), member, &marks);
        let subnets = node.as_ref().map(node_object::pod_subnets).unwrap_or_default();
        let has_other_subnets = subnets.iter().any(|subnet| !member.pod_subnets().contains(subnet));
        if claimed != marks || has_other_subnets {
            if !is_counted {
                request.cluster_store.count_change(member)?;
                is_counted = true;
            }
            let ranges = request.ranges()?;
            // Only a change to this member outdates the claim. The next try sees it.
            let store = request.cluster_store.change(|membership| {
                if membership.members.get(&member.id) != Some(member) || membership.marks_of(&member.id) != marks {
                    return Ok(());
                }
                membership.marks.insert(member.id.clone(), claimed.clone());
                if has_other_subnets {
                    admission::adopt_subnets(membership, &member.id, &subnets, &ranges)
                } else {
                    Ok(())
                }
            });
            store.await?;
        } else if let Some(node) = node {
            let Some(patch) = marks::patch(&node, member, &marks) else { return Ok((Some(node), request)) };
            if let Some(patched) = apply(nodes, &member.identity.name, patch).await? {
                return Ok((Some(patched), request));
            }
        } else {
            create(&request, nodes, member, registration).await?;
        }
        request = request.again().await?;
    }
    Err(anyhow!("others keep changing the Node or the membership").into())
}

async fn create(
    request: &Authenticated,
    nodes: &Api<DynamicObject>,
    member: &Member,
    registration: &Registration,
) -> Result<()> {
    let name = &member.identity.name;
    let node = serde_json::from_value(node_object::new_node(member, registration))?;
    let created = match nodes.create(&PostParams::default(), &node).await {
        Err(kube::Error::Api(status)) if status.code == 409 => return Ok(()),
        created => created.failed_to(&format!("create the Node {name}"))?,
    };
    info!("created the Node {name}, with the pod subnet {}", member.pod_subnet);
    // The leader may have expelled the member meanwhile, and found no Node to delete.
    let membership = request.cluster_store.membership().await?;
    if membership.members.get(&member.id).is_none_or(|member| member.phase == Phase::Expelled) {
        let same_uid = Preconditions { uid: created.metadata.uid, resource_version: None };
        let deleted = nodes.delete(name, &DeleteParams::default().preconditions(same_uid)).await;
        deleted.failed_to(&format!("delete the Node {name}"))?;
    }
    Ok(())
}

/// Returns nothing if the Node has changed since it was read.
async fn apply(nodes: &Api<DynamicObject>, name: &str, patch: Value) -> Result<Option<Node>> {
    let patched = match patch_as(nodes, name, patch).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => return Ok(None),
        patched => patched.failed_to(&format!("set the labels and taints of the Node {name}"))?,
    };
    info!("set the labels and taints of the Node {name}");
    Ok(Some(patched))
}
