//! Asks every node and etcd how they are.

use std::{net::SocketAddr, sync::Arc};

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

use crate::{
    clients::{
        cluster_store::ClusterStore,
        node_api::{ASKED_AT_ONCE, ask_node},
    },
    membership::requests,
    server::routes::{Answer, Authenticated, RouteState},
};

pub async fn overview(State(counter): State<Arc<RouteState>>, visit: Authenticated) -> Answer<Overview> {
    visit.member()?;
    Ok(Json(counter.overview.get(|_| survey(&visit.cluster_store, &visit.store_context.key)).await?))
}

pub async fn etcd_members(State(counter): State<Arc<RouteState>>, caller: Caller) -> Answer<Vec<EtcdMemberInfo>> {
    match Authenticated::begin(&counter.cluster_store, caller.key).await {
        Ok(visit) => authorization::is_controller(visit.member()?)?,
        // The list is needed most when there is no quorum to check the caller with, and it holds no secret.
        Err(_) if counter.cluster_store.last_known_role(caller.key) == Some(Role::Controller) => {}
        Err(refuse) => return Err(refuse),
    }
    Ok(Json(requests::etcd_members(&counter.cluster_store).await?))
}

/// It is needed most when there is no quorum, and it holds no secret.
pub async fn directory(State(counter): State<Arc<RouteState>>, caller: Caller) -> Answer<Vec<Contact>> {
    let membership = match Authenticated::begin(&counter.cluster_store, caller.key).await {
        Ok(visit) => visit.snapshot.membership.clone(),
        Err(refuse) => counter.cluster_store.last_known_membership().ok_or(refuse)?,
    };
    admission::member_with(&membership, caller.key)?;
    let mut contacts: Vec<_> = membership.members.values().map(Contact::from).collect();
    contacts.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Json(contacts))
}

pub async fn etcd_backends(State(counter): State<Arc<RouteState>>, caller: Caller) -> Answer<Vec<SocketAddr>> {
    authorization::is_controller(admission::member_with(&*counter.cluster_store.membership().await?, caller.key)?)?;
    let path = counter.cluster_store.layout().balancer_backends();
    let read = || Ok::<_, anyhow::Error>(serde_json::from_slice::<Backends>(&std::fs::read(&path)?)?);
    let backends = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Json(backends.etcd.map(|pool| pool.servers).unwrap_or_default()))
}

async fn survey(cluster_store: &ClusterStore, key: &NodeKey) -> Result<Overview> {
    let membership = cluster_store.membership().await?;
    let asking: Vec<_> = membership.members.values().map(|member| ask(key, member)).collect();
    let answers = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE).collect();
    let (answers, etcd) = join(answers, requests::etcd_members(cluster_store)).await;
    Ok(overview::of(&membership, &answers, &etcd.map_err(|error| format!("{error:#}"))))
}

async fn ask(key: &NodeKey, member: &Member) -> (String, overview::Answer) {
    let answer = ask_node(key, member, node_api::STATUS).await;
    (member.id.clone(), answer.map_err(|error| error.to_string()))
}
