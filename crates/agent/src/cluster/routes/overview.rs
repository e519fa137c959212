//! Asks every node and etcd how they are.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{Json, extract::State};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{
    admission::{self, rights},
    balancer::Backends,
    inspection::Contact,
    node_api::{self, EtcdMember, Overview},
    overview,
    roster::{Member, Role},
};
use evenkeel_wire::Caller;
use futures::{StreamExt, future::join, stream};

use super::{Answer, Counter, Visit};
use crate::cluster::{ASKED_AT_ONCE, Office, ask_node, steward};

pub async fn overview(State(counter): State<Arc<Counter>>, visit: Visit) -> Answer<Overview> {
    visit.member()?;
    Ok(Json(counter.overview.get(|_| survey(&visit.office, &visit.charter.key)).await?))
}

pub async fn etcd_members(State(counter): State<Arc<Counter>>, caller: Caller) -> Answer<Vec<EtcdMember>> {
    match Visit::begin(&counter.office, caller.key).await {
        Ok(visit) => rights::is_controller(visit.member()?)?,
        // The list is needed most when there is no quorum to check the caller with, and it holds no secret.
        Err(_) if counter.office.last_known_role(caller.key) == Some(Role::Controller) => {}
        Err(refuse) => return Err(refuse),
    }
    Ok(Json(steward::etcd_members(&counter.office).await?))
}

/// It is needed most when there is no quorum, and it holds no secret.
pub async fn directory(State(counter): State<Arc<Counter>>, caller: Caller) -> Answer<Vec<Contact>> {
    let roster = match Visit::begin(&counter.office, caller.key).await {
        Ok(visit) => visit.snapshot.roster.clone(),
        Err(refuse) => counter.office.last_known_roster().ok_or(refuse)?,
    };
    admission::member_with(&roster, caller.key)?;
    let mut contacts: Vec<_> = roster.members.values().map(Contact::from).collect();
    contacts.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Json(contacts))
}

pub async fn etcd_backends(State(counter): State<Arc<Counter>>, caller: Caller) -> Answer<Vec<SocketAddr>> {
    rights::is_controller(admission::member_with(&*counter.office.roster().await?, caller.key)?)?;
    let path = counter.office.layout().balancer_backends();
    let read = || Ok::<_, anyhow::Error>(serde_json::from_slice::<Backends>(&std::fs::read(&path)?)?);
    let backends = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Json(backends.etcd.map(|pool| pool.servers).unwrap_or_default()))
}

async fn survey(office: &Office, key: &NodeKey) -> Result<Overview> {
    let roster = office.roster().await?;
    let asking: Vec<_> = roster.members.values().map(|member| ask(key, member)).collect();
    let answers = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE).collect();
    let (answers, etcd) = join(answers, steward::etcd_members(office)).await;
    Ok(overview::of(&roster, &answers, &etcd.map_err(|error| format!("{error:#}"))))
}

async fn ask(key: &NodeKey, member: &Member) -> (String, overview::Answer) {
    let answer = ask_node(key, member, node_api::STATUS).await;
    (member.id.clone(), answer.map_err(|error| error.to_string()))
}
