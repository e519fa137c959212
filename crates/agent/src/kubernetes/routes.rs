//! Keeps a member's Node right, and reads how the cluster sees that node and its DNS.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use axum::{Json, extract::State};
use evenkeel_api::{
    membership::{Member, Phase},
    node_object::Registered,
};
use evenkeel_config::COREDNS;
use evenkeel_plan::{
    kubernetes::{
        node_object::{self, Registration, marks},
        objects::{DNS_DEPLOYMENT, NAMESPACE},
    },
    membership::admission,
};
use evenkeel_transport::Refuse;
use kube::{
    Api,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::Value;
use tracing::info;

use crate::{
    clients::{
        Asking,
        kube_api::{api, get},
    },
    server::routes::{Answer, Authenticated, Body, RouteState},
};

/// A kubelet and the controller manager write to a new Node several times in a row.
const MOST_TRIES: usize = 10;

pub async fn repair(
    State(counter): State<Arc<RouteState>>,
    visit: Authenticated,
    body: Body,
) -> Answer<Option<Registered>> {
    visit.member()?;
    let registration = body.read::<Option<Registration>>()?.unwrap_or_default();
    let nodes = api(&visit.cluster_store.clients().get()?.kube, "v1", "Node", None);
    let (node, visit) = converge(visit, &nodes, &registration).await?;
    if !node_object::is_registered(&node) {
        return Ok(Json(None));
    }
    Ok(Json(Some(evenkeel_plan::kubernetes::node_object::registered(&node, dns_is_available(&counter, &visit).await?))))
}

/// Gives the Node, or null. Each try takes one step, and then starts again from what is there.
async fn converge(
    mut visit: Authenticated,
    nodes: &Api<DynamicObject>,
    registration: &Registration,
) -> Result<(Value, Authenticated), Refuse> {
    let mut is_counted = false;
    for _ in 0..MOST_TRIES {
        let member = visit.member()?;
        let node = get(nodes, &member.identity.name).await?.unwrap_or_default();
        if !node_object::is_kept(&node, member) {
            return Ok((node, visit));
        }
        let marks = visit.membership().marks_of(&member.id);
        let claimed = marks::claim(&node, member, &marks);
        let other_subnet = node_object::pod_subnet(&node).filter(|subnet| *subnet != member.pod_subnet);
        if claimed != marks || other_subnet.is_some() {
            if !std::mem::replace(&mut is_counted, true) {
                visit.cluster_store.count_change(member)?;
            }
            let ranges = visit.ranges()?;
            // Only a change to this member outdates the claim. The next try sees it.
            let store = visit.cluster_store.change(|membership| {
                if membership.members.get(&member.id) != Some(member) || membership.marks_of(&member.id) != marks {
                    return Ok(());
                }
                membership.marks.insert(member.id.clone(), claimed.clone());
                other_subnet.map_or(Ok(()), |subnet| admission::adopt_subnet(membership, &member.id, subnet, &ranges))
            });
            store.await?;
        } else if node.is_null() {
            create(&visit, nodes, member, registration).await?;
        } else if let Some(patch) = marks::patch(&node, member, &marks) {
            if let Some(patched) = apply(nodes, &member.identity.name, patch).await? {
                return Ok((patched, visit));
            }
        } else {
            return Ok((node, visit));
        }
        visit = visit.again().await?;
    }
    Err(anyhow!("others keep changing the Node or the membership").into())
}

async fn create(
    visit: &Authenticated,
    nodes: &Api<DynamicObject>,
    member: &Member,
    registration: &Registration,
) -> Result<()> {
    let name = &member.identity.name;
    let node = serde_json::from_value(node_object::new_node(member, registration))?;
    let made = match nodes.create(&PostParams::default(), &node).await {
        Err(kube::Error::Api(status)) if status.code == 409 => return Ok(()),
        made => made.asking(&format!("make the Node {name}"))?,
    };
    info!("made the Node {name}, with the pod subnet {}", member.pod_subnet);
    // The leader may have expelled the member meanwhile, and found no Node to delete.
    if visit
        .cluster_store
        .snapshot()
        .await?
        .membership
        .members
        .get(&member.id)
        .is_none_or(|now| now.phase == Phase::Expelled)
    {
        let this_one = Preconditions { uid: made.metadata.uid, resource_version: None };
        let deleted = nodes.delete(name, &DeleteParams::default().preconditions(this_one)).await;
        deleted.asking(&format!("delete the Node {name}"))?;
    }
    Ok(())
}

/// Gives nothing if the Node has changed since it was read.
async fn apply(nodes: &Api<DynamicObject>, name: &str, patch: Value) -> Result<Option<Value>> {
    let patched = match nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => return Ok(None),
        patched => patched.asking(&format!("set the labels and taints of the Node {name}"))?,
    };
    info!("set the labels and taints of the Node {name}");
    Ok(Some(serde_json::to_value(patched).context("cannot read the Node")?))
}

async fn dns_is_available(counter: &RouteState, visit: &Authenticated) -> Result<bool> {
    if !visit.store_context.cluster.has_addon(COREDNS) {
        return Ok(true);
    }
    let deployments = api(&visit.cluster_store.clients().get()?.kube, "apps/v1", "Deployment", Some(NAMESPACE));
    let found = counter.dns.get(|_| async { Ok(get(&deployments, DNS_DEPLOYMENT).await?.map(Arc::new)) }).await?;
    // Whether that is the wanted CoreDNS is for its add-on to say.
    Ok(found.is_some_and(|found| found["status"]["readyReplicas"].as_u64() > Some(0)))
}
