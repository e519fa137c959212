//! What a member asks for itself.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use axum::{
    Json,
    extract::{Path, State},
    http::HeaderMap,
    response::Response,
};
use evenkeel_api::{
    membership::{MembershipView, Role},
    node_api::{Code, Heartbeat, Outcome, ProbeOrder},
    record::news,
};
use evenkeel_config::Config;
use evenkeel_pki::Secrets;
use evenkeel_plan::{
    etcd::repair::{self, Policy},
    membership::{
        admission::{self, authorization},
        duplicate,
    },
    node::heartbeat,
    recovery, rollout,
};
use evenkeel_transport::{Caller, Refuse, send_file};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};
use tracing::info;

use super::{duplicate::is_proven_at, requests};
use crate::{
    clients::kube_api::{get, nodes},
    node::verify::run_probe,
    recovery::receipts,
    server::routes::{Answer, Authenticated, Body, RouteState},
    unix_time,
};

const API_ANSWERS_WITHIN: Duration = Duration::from_secs(5);

pub async fn sync(mut visit: Authenticated, body: Body) -> Answer<MembershipView> {
    let mut sync: Heartbeat = body.read()?;
    sync.refuse_version().map_or(Ok(()), Err)?;
    if let Some(shown) = &sync.receipt {
        receipts::check(&visit, shown).await?;
    }
    recovery::epoch::screen(visit.membership(), visit.key, &mut sync)?;
    let member = visit.member()?;
    if let Some(place) = duplicate::place_of_original(member, &sync)
        && is_proven_at(member.key, place, &visit.store_context.key).await
    {
        return Err(Refuse::new(Code::Duplicate, duplicate::diagnosis(&member.identity.name, place)));
    }
    // etcd must not be told of an address that the cluster has refused.
    if admission::has_lost_address(member, &sync) {
        sync.etcd_members = None;
    }
    let policy = Policy::of(&visit.store_context.cluster);
    if heartbeat::is_news(visit.membership(), member, &sync, &policy, unix_time()) {
        let has_new_profile = sync.profile.as_ref().is_some_and(|profile| *profile != member.profile);
        // Only a worker's labels are checked against the cluster's Node documents.
        let spec = match has_new_profile && member.role == Role::Worker {
            true => Some(visit.cluster_store.spec(visit.membership(), visit.membership().goal().generation).await?),
            false => None,
        };
        let own = || Config { cluster: visit.store_context.cluster.clone(), ..Config::default() };
        let config = spec.map_or_else(own, |spec| spec.config);
        let moved = visit.cluster_store.change_for(member, |membership| {
            let moved = admission::sync(membership, visit.key, &sync, &config)?;
            sync.etcd_members
                .iter()
                .for_each(|reports| repair::hear(membership, &member.id, reports, &policy, unix_time()));
            sync.rollout_progress.iter().for_each(|report| rollout::hear(membership, &member.id, report, unix_time()));
            Ok(moved)
        });
        if let Some(phase) = moved.await? {
            info!("{} is now {}", member.identity.name, format!("{phase:?}").to_lowercase());
        }
        visit = visit.again().await?;
    }
    if let Some(heard) = sync.newer_than {
        visit = long_poll(visit, &sync, heard).await?;
    }
    let membership = visit.membership();
    let member = visit.member()?;
    let mut membership_view = MembershipView { receipt: receipts::issue(&visit)?, ..membership.view_of(member) };
    if sync.epoch.is_some_and(|epoch| epoch < membership.epoch) && authorization::is_controller(member).is_ok() {
        membership_view.keys = visit.cluster_store.spec(membership, membership.generation).await?.keys;
    }
    Ok(Json(membership_view))
}

/// Waits for as long as the caller has nothing to hear, and holds no membership meanwhile: each would be another copy.
async fn long_poll(visit: Authenticated, sync: &Heartbeat, heard: i64) -> Result<Authenticated, Refuse> {
    let member = visit.member()?;
    let follows_all = news::follows_all(member, sync);
    let is_informed =
        if follows_all { heard == visit.membership().revision } else { visit.snapshot.has_reached(member, heard) };
    if !is_informed {
        return Ok(visit);
    }
    let longest = recovery::regression::long_poll(visit.membership(), member, fastrand::f64());
    let cluster_store = visit.cluster_store.clone();
    let key = visit.key;
    let told = visit.membership().view_of(member);
    drop(visit);
    match follows_all {
        true => cluster_store.newer_than(heard, longest).await,
        false => cluster_store.news_for(&told, longest).await,
    }
    Authenticated::begin(&cluster_store, key).await
}

pub async fn secrets(visit: Authenticated) -> Answer<Secrets> {
    let member = visit.member()?;
    authorization::is_controller(member)?;
    info!("gave the cluster's secrets to {}", member.identity.name);
    Ok(Json(visit.store_context.secrets.clone()))
}

pub async fn certificates(visit: Authenticated, body: Body) -> Answer<BTreeMap<String, String>> {
    let member = visit.member()?;
    let store_context = &visit.store_context;
    let lifetime = store_context.cluster.certificates.lifetime.0;
    let signed = authorization::certificates(member, &body.read()?, &store_context.secrets, lifetime, unix_time())?;
    let look = async { get(&nodes(&visit.cluster_store.clients().get()?.kube), &member.identity.name).await };
    let node = timeout(API_ANSWERS_WITHIN, look).await.ok().and_then(Result::ok);
    authorization::has_node(member, node.map(|node| node.is_some()))?;
    Ok(Json(signed))
}

pub async fn asset(visit: Authenticated, Path(digest): Path<String>, headers: HeaderMap) -> Result<Response, Refuse> {
    let role = visit.member()?.role;
    let sha256 = digest.parse().map_err(|why: String| Code::Invalid.because(why))?;
    let membership = visit.membership();
    let mut name = admission::binary_named(role, &visit.store_context.assets, sha256);
    for number in [membership.destination(), membership.goal().generation] {
        if name.is_none() {
            let assets = visit.cluster_store.spec(membership, number).await?.assets;
            name = assets.and_then(|assets| admission::binary_named(role, &assets, sha256));
        }
    }
    let name = name.ok_or_else(|| Code::NotFound.because(format!("no binary of a {role} has the digest {sha256}")))?;
    send_file(&visit.cluster_store.layout().asset(sha256, &name), &headers)
}

pub async fn probe(State(counter): State<Arc<RouteState>>, visit: Authenticated, body: Body) -> Answer<()> {
    let member = visit.member()?;
    let order: ProbeOrder = body.read()?;
    authorization::may_probe(member, &order)?;
    let service = order.pod_network.then_some(visit.ranges()?.probed_service(&visit.store_context.cluster));
    let _turn = counter.probes.take(&member.id).await;
    let clients = visit.cluster_store.clients().get()?;
    let proof = run_probe(&clients, &member.identity.name, &order.image, service, &|_| ()).await;
    Ok(Json(proof.map_err(|error| Code::Failed.because(format!("{error:#}")))?))
}

pub async fn node_request(State(counter): State<Arc<RouteState>>, caller: Caller, body: Body) -> Answer<Outcome> {
    let cluster_store = &counter.cluster_store;
    let visit = match Authenticated::begin(cluster_store, caller.key).await {
        Ok(visit) => visit,
        Err(refuse) if cluster_store.last_known_role(caller.key).is_none() => return Err(refuse),
        Err(refuse) => return Err(requests::without_quorum(cluster_store).await.map_or(refuse, Refuse)),
    };
    let member = visit.member()?;
    let node_request = body.read()?;
    authorization::may_node_request(member, &node_request)?;
    requests::node_request(cluster_store, member, node_request).await.map(Json)
}

/// One probe at a time for each node.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl Turns {
    async fn take(&self, node_id: &str) -> OwnedMutexGuard<()> {
        let mut queues = self.0.lock().await;
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(node_id).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(node_id.into(), Arc::downgrade(&queue));
        drop(queues);
        queue.lock_owned().await
    }
}
