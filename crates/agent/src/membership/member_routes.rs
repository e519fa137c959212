//! The routes that a member calls with its own key.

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
    node_api::{Code, Heartbeat, Outcome, ProbeRequest},
    record::news,
};
use evenkeel_config::Config;
use evenkeel_pki::Secrets;
use evenkeel_plan::{
    etcd::members::{Policy, apply_reports},
    kubernetes::views::Object,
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
    clients::kube_api::{get_as, nodes},
    node::verify::run_probe,
    recovery::receipts,
    server::routes::{Answer, Authenticated, Body, RouteState},
    unix_time,
};

const API_ANSWERS_WITHIN: Duration = Duration::from_secs(5);

pub async fn sync(mut request: Authenticated, body: Body) -> Answer<MembershipView> {
    let mut sync: Heartbeat = body.read()?;
    if let Some(refusal) = sync.refuse_version() {
        return Err(refusal.into());
    }
    if let Some(receipt) = &sync.receipt {
        receipts::check(&request, receipt).await?;
    }
    recovery::epoch::screen(request.membership(), request.key, &mut sync)?;
    let member = request.member()?;
    if let Some(address) = duplicate::place_of_original(member, &sync)
        && is_proven_at(member.key, address, &request.store_context.key).await
    {
        return Err(Refuse::new(Code::Duplicate, duplicate::diagnosis(&member.identity.name, address)));
    }
    // etcd must not be told of an address that the cluster has refused.
    if admission::has_lost_address(member, &sync) {
        sync.etcd_members = None;
    }
    let policy = Policy::of(&request.store_context.cluster);
    if heartbeat::is_news(request.membership(), member, &sync, &policy, unix_time()) {
        let has_new_profile = sync.profile.as_ref().is_some_and(|profile| *profile != member.profile);
        // Only a worker's labels are checked against the cluster's Node documents.
        let config = if has_new_profile && member.role == Role::Worker {
            request.cluster_store.spec(request.membership(), request.membership().goal().generation).await?.config
        } else {
            Config { cluster: request.store_context.cluster.clone(), ..Config::default() }
        };
        let new_phase = request.cluster_store.change_for(member, |membership| {
            let new_phase = admission::sync(membership, request.key, &sync, &config)?;
            if let Some(reports) = &sync.etcd_members {
                apply_reports(membership, &member.id, reports, &policy, unix_time());
            }
            if let Some(report) = &sync.rollout_progress {
                rollout::record_report(membership, &member.id, report, unix_time());
            }
            Ok(new_phase)
        });
        if let Some(phase) = new_phase.await? {
            info!("{} is now {}", member.identity.name, format!("{phase:?}").to_lowercase());
        }
        request = request.again().await?;
    }
    if let Some(known_revision) = sync.newer_than {
        request = long_poll(request, &sync, known_revision).await?;
    }
    let membership = request.membership();
    let member = request.member()?;
    let mut membership_view = MembershipView { receipt: receipts::issue(&request)?, ..membership.view_of(member) };
    if sync.epoch.is_some_and(|epoch| epoch < membership.epoch) && authorization::is_controller(member).is_ok() {
        membership_view.keys = request.cluster_store.spec(membership, membership.generation).await?.keys;
    }
    Ok(Json(membership_view))
}

/// Waits until the caller's view changes. It holds no membership meanwhile, or each poll would keep a copy alive.
async fn long_poll(request: Authenticated, sync: &Heartbeat, known_revision: i64) -> Result<Authenticated, Refuse> {
    let member = request.member()?;
    let follows_all = news::follows_all(member, sync);
    let is_up_to_date = if follows_all {
        known_revision == request.membership().revision
    } else {
        request.snapshot.has_reached(member, known_revision)
    };
    if !is_up_to_date {
        return Ok(request);
    }
    let longest_wait = recovery::regression::long_poll(request.membership(), member, fastrand::f64());
    let cluster_store = request.cluster_store.clone();
    let key = request.key;
    let known_view = request.membership().view_of(member);
    drop(request);
    if follows_all {
        cluster_store.newer_than(known_revision, longest_wait).await;
    } else {
        cluster_store.news_for(&known_view, longest_wait).await;
    }
    Authenticated::begin(&cluster_store, key).await
}

pub async fn secrets(request: Authenticated) -> Answer<Secrets> {
    let member = request.member()?;
    authorization::is_controller(member)?;
    info!("gave the cluster's secrets to {}", member.identity.name);
    Ok(Json(request.store_context.secrets.clone()))
}

pub async fn certificates(request: Authenticated, body: Body) -> Answer<BTreeMap<String, String>> {
    let member = request.member()?;
    let store_context = &request.store_context;
    let lifetime = store_context.cluster.certificates.lifetime.0;
    let signed = authorization::certificates(member, &body.read()?, &store_context.secrets, lifetime, unix_time())?;
    let get_node =
        async { get_as::<Object>(&nodes(&request.cluster_store.clients().get()?.kube), &member.identity.name).await };
    let node = timeout(API_ANSWERS_WITHIN, get_node).await.ok().and_then(Result::ok);
    authorization::has_node(member, node.map(|node| node.is_some()))?;
    Ok(Json(signed))
}

pub async fn asset(request: Authenticated, Path(digest): Path<String>, headers: HeaderMap) -> Result<Response, Refuse> {
    let role = request.member()?.role;
    let sha256 = digest.parse().map_err(|why: String| Code::Invalid.because(why))?;
    let membership = request.membership();
    let mut name = admission::binary_named(role, &request.store_context.assets, sha256);
    for number in [membership.destination(), membership.goal().generation] {
        if name.is_none() {
            let spec = request.cluster_store.spec(membership, number).await?;
            let mut sets = spec.assets.iter().chain(spec.steps.iter().map(|step| &step.assets));
            name = sets.find_map(|assets| admission::binary_named(role, assets, sha256));
        }
    }
    let name = name.ok_or_else(|| Code::NotFound.because(format!("no binary of a {role} has the digest {sha256}")))?;
    send_file(&request.cluster_store.layout().asset(sha256, &name), &headers).await
}

pub async fn probe(State(state): State<Arc<RouteState>>, request: Authenticated, body: Body) -> Answer<()> {
    let member = request.member()?;
    let order: ProbeRequest = body.read()?;
    authorization::may_probe(member, &order)?;
    let service = order.pod_network.then_some(request.ranges()?.probed_service(&request.store_context.cluster));
    let _guard = state.probes.take(&member.id).await;
    let clients = request.cluster_store.clients().get()?;
    let result = run_probe(&clients, &member.identity.name, &order.image, service, &|_| ()).await;
    Ok(Json(result.map_err(|error| Code::Failed.because(format!("{error:#}")))?))
}

pub async fn node_request(State(state): State<Arc<RouteState>>, caller: Caller, body: Body) -> Answer<Outcome> {
    let cluster_store = &state.cluster_store;
    let request = match Authenticated::begin(cluster_store, caller.key).await {
        Ok(request) => request,
        Err(refuse) if cluster_store.last_known_role(caller.key).is_none() => return Err(refuse),
        Err(refuse) => return Err(requests::without_quorum(cluster_store).await.map_or(refuse, Refuse)),
    };
    let member = request.member()?;
    let node_request = body.read()?;
    authorization::may_request(member, &node_request)?;
    requests::node_request(cluster_store, member, node_request).await.map(Json)
}

/// One probe at a time for each node.
#[derive(Default)]
pub struct ProbeLocks(Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl ProbeLocks {
    async fn take(&self, node_id: &str) -> OwnedMutexGuard<()> {
        let mut queues = self.0.lock().await;
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(node_id).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(node_id.into(), Arc::downgrade(&queue));
        drop(queues);
        queue.lock_owned().await
    }
}
