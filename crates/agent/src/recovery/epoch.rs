//! Finds the cluster again after a restore or a controller's change of address, and helps other nodes to.
//!
//! A controller calls on each member until that one knows it. A call proves nothing: all that it does is make the node
//! ask at that address, and only a controller of its own cluster can answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{Json, Router, extract::State, routing::get};
use evenkeel_api::{
    membership::Role,
    node_api::{Code, EPOCH, EpochAnnouncement},
};
use evenkeel_config::Sha256;
use evenkeel_pki::NodeKey;
use evenkeel_plan::recovery::epoch::{EpochSearch, audience};
use evenkeel_transport::{Caller, Client, Refuse};
use futures::{
    StreamExt,
    future::{OptionFuture, join_all},
    stream,
};
use tokio::{task::JoinSet, time::timeout};
use tracing::info;

use crate::{
    clients::cluster_store::ClusterStore,
    node::local::Local,
    runtime::reconciler::{Fault, Reconciler, Report},
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// How often a controller asks the others for their epoch. One that joined after the backup is called by nobody.
const ASK_PEERS_EVERY: Duration = Duration::from_secs(10);
const CALL_AGAIN_AFTER: Duration = Duration::from_secs(2);
const CALLS_AT_ONCE: usize = 32;
const MOST_CALLERS: usize = 16;

pub struct Epochs {
    cluster_store: ClusterStore,
    endpoint: Arc<Mutex<EpochEndpoint>>,
    /// The controller that had news when it was last asked.
    lead: Option<SocketAddr>,
    peers_asked: Option<Instant>,
    /// What the members are being told, and the task that tells them.
    calling: Option<(EpochAnnouncement, JoinSet<()>)>,
}

#[derive(Default)]
struct EpochEndpoint {
    bearings: Option<EpochSearch>,
    /// One address for each calling host, so that one host cannot crowd out the others.
    calls: BTreeMap<IpAddr, SocketAddr>,
}

#[derive(Clone, PartialEq)]
pub struct Input {
    bearings: EpochSearch,
    key: NodeKey,
    pins: Vec<Sha256>,
    node_api: SocketAddr,
    role: Role,
    serves: bool,
}

impl Input {
    pub fn of(local: &Local) -> Option<Self> {
        let node = Some(&local.node).filter(|node| node.cluster.membership_view.is_some() && !node.cluster.is_out())?;
        Some(Self {
            bearings: EpochSearch::of(node),
            key: node.key.clone(),
            pins: node.pins().ok()?,
            node_api: node.own_node_api(),
            role: node.role,
            serves: node.serves(),
        })
    }

    /// One that has booted from an older disk may know none of the others, and take itself for the whole cluster.
    async fn call_on_peers(&self) {
        let call = EpochAnnouncement { epoch: self.bearings.epoch, node_api: self.node_api };
        let peers = self.bearings.controllers.iter().filter(|peer| self.serves && **peer != self.node_api);
        let call_on = async |peer: &SocketAddr| {
            let controller = Client::to_controllers(&self.key, self.pins.clone(), vec![*peer]).ok()?;
            timeout(ANSWERS_WITHIN, controller.post::<bool>(EPOCH, &call)).await.ok()
        };
        join_all(peers.map(call_on)).await;
    }

    /// The epoch of the controller at this address, if it is one of ours and has news.
    async fn news_at(&self, address: SocketAddr) -> Option<(u32, SocketAddr)> {
        let controller = Client::to_controllers(&self.key, self.pins.clone(), vec![address]).ok()?;
        let epoch = timeout(ANSWERS_WITHIN, controller.get(EPOCH)).await.ok()?.ok()?;
        self.bearings.is_news(epoch, address).then_some((epoch, address))
    }
}

impl Epochs {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster_store, endpoint: Arc::default(), lead: None, peers_asked: None, calling: None }
    }

    /// Every node serves it, with or without a quorum.
    pub fn router(&self) -> Router {
        Router::new().route(EPOCH, get(tell_epoch).post(take_call)).with_state(self.endpoint.clone())
    }

    fn keep_calling(&mut self, input: &Input) {
        let call = EpochAnnouncement { epoch: input.bearings.epoch, node_api: input.node_api };
        self.calling.take_if(|(made, _)| *made != call || !input.serves);
        if input.serves && self.calling.is_none() {
            let task = call_on_members(self.cluster_store.clone(), input.key.clone(), call);
            self.calling = Some((call, JoinSet::from_iter([task])));
        }
    }
}

impl Reconciler for Epochs {
    /// Absent while the node is in no cluster. A controller that is out must neither call nor answer.
    type Input = Option<Input>;
    /// A controller that the node should turn to first.
    type Output = Option<SocketAddr>;
    const DOING: &'static str = "listening for a restored cluster";
    const EVERY: Duration = Duration::from_secs(1);

    async fn run(&mut self, input: &Option<Input>, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let Some(input) = input else {
            self.calling = None;
            self.lead = None;
            *lock(&self.endpoint) = EpochEndpoint::default();
            return Ok(None);
        };
        self.keep_calling(input);
        let mut addresses: BTreeSet<_> = {
            let mut endpoint = lock(&self.endpoint);
            endpoint.bearings = Some(input.bearings.clone());
            std::mem::take(&mut endpoint.calls).into_values().chain(self.lead).collect()
        };
        let asks_peers =
            input.role == Role::Controller && self.peers_asked.is_none_or(|at| at.elapsed() >= ASK_PEERS_EVERY);
        if asks_peers {
            self.peers_asked = Some(Instant::now());
            addresses.extend(&input.bearings.controllers);
        }
        addresses.remove(&input.node_api);
        let news = join_all(addresses.into_iter().map(|address| input.news_at(address)));
        let (news, _) = tokio::join!(news, OptionFuture::from(asks_peers.then(|| input.call_on_peers())));
        let best = news.into_iter().flatten().max_by_key(|(epoch, address)| (*epoch, Some(*address) == self.lead));
        if let Some((epoch, address)) = best.filter(|(epoch, _)| *epoch > input.bearings.epoch && self.lead.is_none()) {
            info!("the controller at {address} is in the newer epoch {epoch}: the cluster has been restored");
        }
        self.lead = best.map(|(_, address)| address);
        Ok(self.lead)
    }
}

fn lock(endpoint: &Mutex<EpochEndpoint>) -> MutexGuard<'_, EpochEndpoint> {
    endpoint.lock().unwrap_or_else(PoisonError::into_inner)
}

fn not_yet() -> Refuse {
    Code::Unavailable.because("this node does not know its cluster yet").into()
}

async fn tell_epoch(State(endpoint): State<Arc<Mutex<EpochEndpoint>>>) -> Result<Json<u32>, Refuse> {
    Ok(Json(lock(&endpoint).bearings.as_ref().ok_or_else(not_yet)?.epoch))
}

async fn take_call(
    State(endpoint): State<Arc<Mutex<EpochEndpoint>>>,
    caller: Caller,
    Json(call): Json<EpochAnnouncement>,
) -> Result<Json<bool>, Refuse> {
    let mut endpoint = lock(&endpoint);
    let is_news = endpoint.bearings.as_ref().ok_or_else(not_yet)?.is_news(call.epoch, call.node_api);
    if is_news && endpoint.calls.len() < MOST_CALLERS {
        endpoint.calls.insert(caller.address.ip(), call.node_api);
    }
    Ok(Json(is_news))
}

/// Ends when each node has said that the call is no news to it. One that is down is called until it is back.
async fn call_on_members(cluster_store: ClusterStore, key: NodeKey, call: EpochAnnouncement) {
    let mut informed = BTreeSet::from_iter(key.digest().ok());
    let began = Instant::now();
    loop {
        if let Ok(membership) = cluster_store.membership().await {
            let mut due = audience(&membership, call.node_api.port());
            due.retain(|(their_key, _)| !informed.contains(their_key));
            if due.is_empty() {
                return;
            }
            let calls = stream::iter(due).map(|(their_key, address)| {
                let key = key.clone();
                async move { matches!(call_on(their_key, address, &key, call).await, Ok(false)).then_some(their_key) }
            });
            informed.extend(calls.buffer_unordered(CALLS_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten());
        }
        tokio::time::sleep((began.elapsed() / 60).clamp(CALL_AGAIN_AFTER, ASK_PEERS_EVERY)).await;
    }
}

async fn call_on(their_key: Sha256, address: SocketAddr, key: &NodeKey, call: EpochAnnouncement) -> Result<bool> {
    let node = Client::to_node(key, their_key, address)?;
    Ok(timeout(ANSWERS_WITHIN, node.post(EPOCH, &call)).await.context("no answer")??)
}
