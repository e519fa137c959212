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
    objects::{Claim, Volume},
};
use futures::{StreamExt, stream};
use tokio::time::timeout;

use super::list;
use crate::{
    clients::node_api::{ASKED_AT_ONCE, post_to_node},
    server::routes::{Answer, Authenticated, RouteState},
};

const API_TIMEOUT: Duration = Duration::from_secs(4);
/// `status` waits for this, also while a node is down.
const NODE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn inventory(State(state): State<Arc<RouteState>>, request: Authenticated) -> Answer<Inventory> {
    let caller = request.member()?;
    let whole = state.volumes.get(|_| collect(&request)).await?;
    Ok(Json(if caller.role == Role::Controller { whole } else { whole.on(&caller.identity.name) }))
}

async fn collect(request: &Authenticated) -> Result<Inventory> {
    let client = request.cluster_store.clients().get()?.kube.clone();
    let read = async {
        let claims = list::<Claim>(&client, "v1", "").await?;
        let volumes = list::<Volume>(&client, "v1", "").await?;
        anyhow::Ok((claims, volumes))
    };
    let (claims, volumes) = timeout(API_TIMEOUT, read).await.context("the API server does not answer")??;
    let directories: BTreeSet<_> =
        local::other_directories(&volumes).into_iter().map(|(_, directory)| directory).collect();
    let queries: Vec<_> =
        request.membership().members.values().map(|member| query_node(request, member, &directories)).collect();
    let disks: Vec<Disks> = stream::iter(queries).buffer_unordered(ASKED_AT_ONCE).collect().await;
    Ok(Inventory::of(&claims, &volumes, &disks.into_iter().flatten().collect()))
}

/// The error is dropped, because the overview already says why a node does not answer.
async fn query_node(request: &Authenticated, member: &Member, directories: &BTreeSet<PathBuf>) -> Disks {
    let key = &request.store_context.key;
    let stored = post_to_node(key, member, node_api::STORED_VOLUMES, directories, NODE_TIMEOUT).await;
    [(member.identity.name.clone(), stored.ok())].into()
}
