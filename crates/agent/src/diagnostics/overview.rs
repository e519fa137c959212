//! The routes that describe the whole cluster: its overview, its etcd members, and its nodes.

use std::{fs, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{Json, extract::State};
use evenkeel_api::{
    balancer::Backends,
    inspection::Contact,
    membership::{Member, Role},
    node_api::{self, EtcdMemberInfo, Overview},
};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{
    diagnostics::overview,
    membership::admission::{self, authorization},
};
use evenkeel_transport::Caller;
use futures::{StreamExt, future::join, stream};
use tokio::task::spawn_blocking;

use crate::{
    clients::{
        cluster_store::ClusterStore,
        node_api::{ASKED_AT_ONCE, ask_node},
    },
    membership::requests,
    server::routes::{Answer, Authenticated, RouteState},
};

pub async fn overview(State(state): State<Arc<RouteState>>, request: Authenticated) -> Answer<Overview> {
    request.member()?;
    Ok(Json(state.overview.get(|_| collect(&request.cluster_store, &request.store_context.key)).await?))
}

pub async fn etcd_members(State(state): State<Arc<RouteState>>, caller: Caller) -> Answer<Vec<EtcdMemberInfo>> {
    match Authenticated::begin(&state.cluster_store, caller.key).await {
        Ok(request) => authorization::is_controller(request.member()?)?,
        // The list is needed most when there is no quorum to check the caller with, and it holds no secret.
        Err(_) if state.cluster_store.last_known_role(caller.key) == Some(Role::Controller) => {}
        Err(refuse) => return Err(refuse),
    }
    Ok(Json(requests::etcd_members(&state.cluster_store).await?))
}

/// Without a quorum it answers from the last known membership: it is needed most then, and holds no secret.
pub async fn directory(State(state): State<Arc<RouteState>>, caller: Caller) -> Answer<Vec<Contact>> {
    let membership = match Authenticated::begin(&state.cluster_store, caller.key).await {
        Ok(request) => request.snapshot.membership.clone(),
        Err(refuse) => state.cluster_store.last_known_membership().ok_or(refuse)?,
    };
    admission::member_with(&membership, caller.key)?;
    let mut contacts: Vec<_> = membership.members.values().map(Contact::from).collect();
    contacts.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Json(contacts))
}

pub async fn etcd_backends(State(state): State<Arc<RouteState>>, caller: Caller) -> Answer<Vec<SocketAddr>> {
    authorization::is_controller(admission::member_with(&*state.cluster_store.membership().await?, caller.key)?)?;
    let path = state.cluster_store.layout().balancer_backends();
    let context = format!("cannot read {}", path.display());
    let read = move || anyhow::Ok(serde_json::from_slice::<Backends>(&fs::read(path)?)?);
    let backends = spawn_blocking(read).await.map_err(anyhow::Error::from)?.context(context)?;
    Ok(Json(backends.etcd.map(|pool| pool.servers).unwrap_or_default()))
}

async fn collect(cluster_store: &ClusterStore, key: &NodeKey) -> Result<Overview> {
    let membership = cluster_store.membership().await?;
    let queries: Vec<_> = membership.members.values().map(|member| ask(key, member)).collect();
    let answers = stream::iter(queries).buffer_unordered(ASKED_AT_ONCE).collect();
    let (answers, etcd) = join(answers, requests::etcd_members(cluster_store)).await;
    Ok(overview::of(&membership, &answers, &etcd.map_err(|error| format!("{error:#}"))))
}

async fn ask(key: &NodeKey, member: &Member) -> (String, overview::Answer) {
    let answer = ask_node(key, member, node_api::STATUS).await;
    (member.id.clone(), answer.map_err(|error| error.to_string()))
}
