//! Compares the cluster's local volumes with what the nodes have on their disks.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{Json, extract::State};
use evenkeel_api::{
    membership::{Member, Role},
    node_api,
};
use evenkeel_plan::storage::{
    inventory::{Disks, Inventory},
    local,
};
use futures::{StreamExt, stream};
use kube::api::ListParams;
use tokio::time::timeout;

use crate::{
    clients::{
        kube_api,
        node_api::{ASKED_AT_ONCE, post_to_node},
    },
    server::routes::{Answer, Authenticated, RouteState},
};

const API_ANSWERS_WITHIN: Duration = Duration::from_secs(4);
/// `status` waits for this, also while a node is down.
const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(2);

pub async fn inventory(State(counter): State<Arc<RouteState>>, visit: Authenticated) -> Answer<Inventory> {
    let caller = visit.member()?;
    let whole = counter.volumes.get(|_| survey(&visit)).await?;
    Ok(Json(if caller.role == Role::Controller { whole } else { whole.on(&caller.identity.name) }))
}

async fn survey(visit: &Authenticated) -> Result<Inventory> {
    let client = visit.cluster_store.clients().get()?.kube.clone();
    let all = ListParams::default();
    let read = async {
        let claims = kube_api::list(&kube_api::api(&client, "v1", "PersistentVolumeClaim", None), &all).await?;
        let volumes = kube_api::list(&kube_api::api(&client, "v1", "PersistentVolume", None), &all).await?;
        anyhow::Ok((claims, volumes))
    };
    let (claims, volumes) = timeout(API_ANSWERS_WITHIN, read).await.context("the API server does not answer")??;
    let directories: BTreeSet<_> =
        local::other_directories(&volumes).into_iter().map(|(_, directory)| directory).collect();
    let asking: Vec<_> = visit.membership().members.values().map(|member| ask(visit, member, &directories)).collect();
    let disks: Vec<Disks> = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE).collect().await;
    Ok(Inventory::of(&claims, &volumes, &disks.into_iter().flatten().collect()))
}

/// The overview says why a node does not answer.
async fn ask(visit: &Authenticated, member: &Member, directories: &BTreeSet<PathBuf>) -> Disks {
    let key = &visit.store_context.key;
    let stored = post_to_node(key, member, node_api::STORED_VOLUMES, directories, NODE_ANSWERS_WITHIN).await;
    [(member.identity.name.clone(), stored.ok())].into()
}
