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
use evenkeel_config::Config;
use evenkeel_pki::Secrets;
use evenkeel_plan::{
    admission::{self, rights},
    duplicate,
    node_api::{Code, Outcome, ProbeOrder, Sync},
    record::news,
    recovery, rollout,
    roster::{Role, Share},
    seating::{self, Policy},
    talk,
};
use evenkeel_wire::{Caller, Refuse, send_file};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};
use tracing::info;

use super::{Answer, Body, Counter, Visit, receipts};
use crate::{
    cluster::steward,
    kube_api::{get, nodes},
    tasks::{original::is_proven_at, verify::run_probe},
    unix_time,
};

const API_ANSWERS_WITHIN: Duration = Duration::from_secs(5);

pub async fn sync(mut visit: Visit, body: Body) -> Answer<Share> {
    let mut sync: Sync = body.read()?;
    sync.refuse_version().map_or(Ok(()), Err)?;
    if let Some(shown) = &sync.receipt {
        receipts::check(&visit, shown).await?;
    }
    recovery::epoch::screen(visit.roster(), visit.key, &mut sync)?;
    let member = visit.member()?;
    if let Some(place) = duplicate::place_of_original(member, &sync)
        && is_proven_at(member.key, place, &visit.charter.key).await
    {
        return Err(Refuse::new(Code::Duplicate, duplicate::diagnosis(&member.identity.name, place)));
    }
    // etcd must not be told of an address that the cluster has refused.
    if admission::is_adrift(member, &sync) {
        sync.posts = None;
    }
    let policy = Policy::of(&visit.charter.cluster);
    if talk::is_news(visit.roster(), member, &sync, &policy, unix_time()) {
        let has_new_profile = sync.profile.as_ref().is_some_and(|profile| *profile != member.profile);
        // Only a worker's labels are checked against the cluster's Node documents.
        let spec = match has_new_profile && member.role == Role::Worker {
            true => Some(visit.office.spec(visit.roster(), visit.roster().goal().generation).await?),
            false => None,
        };
        let own = || Config { cluster: visit.charter.cluster.clone(), ..Config::default() };
        let config = spec.map_or_else(own, |spec| spec.config);
        let moved = visit.office.change_for(member, |roster| {
            let moved = admission::sync(roster, visit.key, &sync, &config)?;
            sync.posts.iter().for_each(|reports| seating::hear(roster, &member.id, reports, &policy, unix_time()));
            sync.course.iter().for_each(|report| rollout::hear(roster, &member.id, report, unix_time()));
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
    let (roster, member) = (visit.roster(), visit.member()?);
    let mut share = Share { receipt: receipts::issue(&visit)?, ..roster.share_of(member) };
    if sync.epoch.is_some_and(|epoch| epoch < roster.epoch) && rights::is_controller(member).is_ok() {
        share.keys = visit.office.spec(roster, roster.generation).await?.keys;
    }
    Ok(Json(share))
}

/// Waits for as long as the caller has nothing to hear, and holds no roster meanwhile: each would be another copy.
async fn long_poll(visit: Visit, sync: &Sync, heard: i64) -> Result<Visit, Refuse> {
    let member = visit.member()?;
    let follows_all = news::follows_all(member, sync);
    let is_informed =
        if follows_all { heard == visit.roster().revision } else { visit.snapshot.has_reached(member, heard) };
    if !is_informed {
        return Ok(visit);
    }
    let longest = recovery::regression::long_poll(visit.roster(), member, fastrand::f64());
    let (office, key, told) = (visit.office.clone(), visit.key, visit.roster().share_of(member));
    drop(visit);
    match follows_all {
        true => office.newer_than(heard, longest).await,
        false => office.news_for(&told, longest).await,
    }
    Visit::begin(&office, key).await
}

pub async fn secrets(visit: Visit) -> Answer<Secrets> {
    let member = visit.member()?;
    rights::is_controller(member)?;
    info!("gave the cluster's secrets to {}", member.identity.name);
    Ok(Json(visit.charter.secrets.clone()))
}

pub async fn certificates(visit: Visit, body: Body) -> Answer<BTreeMap<String, String>> {
    let (member, charter) = (visit.member()?, &visit.charter);
    let lifetime = charter.cluster.certificates.lifetime.0;
    let signed = rights::certificates(member, &body.read()?, &charter.secrets, lifetime, unix_time())?;
    let look = async { get(&nodes(&visit.office.clients().get()?.kube), &member.identity.name).await };
    let node = timeout(API_ANSWERS_WITHIN, look).await.ok().and_then(Result::ok);
    rights::has_node(member, node.map(|node| node.is_some()))?;
    Ok(Json(signed))
}

pub async fn asset(visit: Visit, Path(digest): Path<String>, headers: HeaderMap) -> Result<Response, Refuse> {
    let role = visit.member()?.role;
    let sha256 = digest.parse().map_err(|why: String| Code::Invalid.because(why))?;
    let (roster, mut name) = (visit.roster(), admission::program_named(role, &visit.charter.assets, sha256));
    for number in [roster.destination(), roster.goal().generation] {
        if name.is_none() {
            let assets = visit.office.spec(roster, number).await?.assets;
            name = assets.and_then(|assets| admission::program_named(role, &assets, sha256));
        }
    }
    let name = name.ok_or_else(|| Code::NotFound.because(format!("no program of a {role} has the digest {sha256}")))?;
    send_file(&visit.office.layout().asset(sha256, &name), &headers)
}

pub async fn probe(State(counter): State<Arc<Counter>>, visit: Visit, body: Body) -> Answer<()> {
    let (member, order): (_, ProbeOrder) = (visit.member()?, body.read()?);
    rights::may_probe(member, &order)?;
    let service = order.pod_network.then_some(visit.ranges()?.probed_service(&visit.charter.cluster));
    let _turn = counter.probes.take(&member.id).await;
    let clients = visit.office.clients().get()?;
    let proof = run_probe(&clients, &member.identity.name, &order.image, service, &|_| ()).await;
    Ok(Json(proof.map_err(|error| Code::Failed.because(format!("{error:#}")))?))
}

pub async fn wish(State(counter): State<Arc<Counter>>, caller: Caller, body: Body) -> Answer<Outcome> {
    let office = &counter.office;
    let visit = match Visit::begin(office, caller.key).await {
        Ok(visit) => visit,
        Err(refuse) if office.last_known_role(caller.key).is_none() => return Err(refuse),
        Err(refuse) => return Err(steward::without_quorum(office).await.map_or(refuse, Refuse)),
    };
    let (member, wish) = (visit.member()?, body.read()?);
    rights::may_wish(member, &wish)?;
    steward::wish(office, member, wish).await.map(Json)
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
