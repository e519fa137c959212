//! Finds the cluster again after a restore or a controller's change of address, and helps other nodes to.
//!
//! A controller announces its epoch and address to each member until that member knows them. An announcement is not
//! trusted: it only makes the node ask at that address, where only a controller of its own cluster can answer.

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
use evenkeel_plan::recovery::epoch::{KnownControllers, announcement_targets};
use evenkeel_transport::{Caller, Client, Refuse};
use futures::{StreamExt, future::join_all, stream};
use tokio::{sync::watch, task::JoinSet, time::timeout};
use tracing::info;

use crate::{
    clients::cluster_store::ClusterStore,
    node::local::Local,
    runtime::reconciler::{Fault, Reconciler, Report},
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// How often a controller asks the others for their epoch. One that joined after the backup gets no announcement.
const ASK_PEERS_EVERY: Duration = Duration::from_secs(10);
const ANNOUNCE_AGAIN_AFTER: Duration = Duration::from_secs(2);
const ANNOUNCEMENTS_AT_ONCE: usize = 32;
const MOST_ANNOUNCERS: usize = 16;

pub struct Epochs {
    cluster_store: ClusterStore,
    endpoint: Arc<Mutex<EpochEndpoint>>,
    /// The controller that had a newer epoch, or an unknown address, when it was last asked.
    newer_controller: Option<SocketAddr>,
    /// From which address the other controllers were last asked, and when.
    peers_asked: Option<(SocketAddr, Instant)>,
    /// The announcement under way, and the task that sends it.
    announcing: Option<(EpochAnnouncement, JoinSet<()>)>,
}

#[derive(Default)]
struct EpochEndpoint {
    known: Option<KnownControllers>,
    /// One address for each announcing host, so that one host cannot crowd out the others.
    announced: BTreeMap<IpAddr, SocketAddr>,
    controller_keys: BTreeSet<Sha256>,
    callers: watch::Sender<Callers>,
}

/// Where the other controllers have shown themselves.
#[derive(Default)]
pub struct Callers {
    /// The address from which each known one has last asked for the epoch.
    pub by_key: BTreeMap<Sha256, IpAddr>,
    /// The node APIs of those that are in a newer epoch, or at an unknown address. A node that was off while several
    /// joined may need them all for a quorum.
    pub with_news: BTreeSet<SocketAddr>,
}

#[derive(Clone, PartialEq)]
pub struct Input {
    known: KnownControllers,
    controller_keys: BTreeSet<Sha256>,
    key: NodeKey,
    pins: Vec<Sha256>,
    node_api: SocketAddr,
    role: Role,
    serves: bool,
}

impl Input {
    pub fn of(local: &Local) -> Option<Self> {
        let node = &local.node;
        if node.cluster.membership_view.is_none() || node.cluster.is_out() {
            return None;
        }
        Some(Self {
            known: KnownControllers::of(node),
            controller_keys: node.other_controllers().map(|controller| controller.key).collect(),
            key: node.key.clone(),
            pins: node.pins().ok()?,
            node_api: node.own_node_api(),
            role: node.role,
            serves: node.serves(),
        })
    }

    /// A peer that has booted from an older disk may know no other controller, and take itself for the whole cluster.
    async fn announce_to_peers(&self) {
        if !self.serves {
            return;
        }
        let announcement = EpochAnnouncement { epoch: self.known.epoch, node_api: self.node_api };
        let peers = self.known.controllers.iter().filter(|peer| **peer != self.node_api);
        let announce = async |peer: &SocketAddr| {
            let controller = Client::to_controllers(&self.key, self.pins.clone(), vec![*peer]).ok()?;
            timeout(ANSWERS_WITHIN, controller.post::<bool>(EPOCH, &announcement)).await.ok()
        };
        join_all(peers.map(announce)).await;
    }

    /// The epoch of the controller at this address, if it is of this cluster and in a newer epoch or at a new address.
    async fn news_at(&self, address: SocketAddr) -> Option<(u32, SocketAddr)> {
        let controller = Client::to_controllers(&self.key, self.pins.clone(), vec![address]).ok()?;
        let epoch = timeout(ANSWERS_WITHIN, controller.get(EPOCH)).await.ok()?.ok()?;
        if self.known.is_news(epoch, address) { Some((epoch, address)) } else { None }
    }
}

impl Epochs {
    pub fn new(cluster_store: ClusterStore) -> Self {
        Self { cluster_store, endpoint: Arc::default(), newer_controller: None, peers_asked: None, announcing: None }
    }

    /// Every node serves it, with or without a quorum.
    pub fn router(&self) -> Router {
        Router::new().route(EPOCH, get(get_epoch).post(receive_announcement)).with_state(self.endpoint.clone())
    }

    pub fn callers(&self) -> watch::Receiver<Callers> {
        lock(&self.endpoint).callers.subscribe()
    }

    fn keep_announcing(&mut self, input: &Input) {
        let announcement = EpochAnnouncement { epoch: input.known.epoch, node_api: input.node_api };
        self.announcing.take_if(|(sent, _)| *sent != announcement || !input.serves);
        if input.serves && self.announcing.is_none() {
            let task = announce_to_members(self.cluster_store.clone(), input.key.clone(), announcement);
            self.announcing = Some((announcement, JoinSet::from_iter([task])));
        }
    }
}

impl Reconciler for Epochs {
    /// Absent while the node is in no cluster. A controller that is out must neither announce nor answer.
    type Input = Option<Input>;
    /// A controller that the node should turn to first.
    type Output = Option<SocketAddr>;
    const DOING: &'static str = "listening for a restored cluster";
    const EVERY: Duration = Duration::from_secs(1);

    async fn run(&mut self, input: &Option<Input>, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let Some(input) = input else {
            self.announcing = None;
            self.newer_controller = None;
            let mut endpoint = lock(&self.endpoint);
            endpoint.callers.send_if_modified(|callers| !std::mem::take(&mut callers.with_news).is_empty());
            *endpoint = EpochEndpoint { callers: endpoint.callers.clone(), ..EpochEndpoint::default() };
            return Ok(None);
        };
        self.keep_announcing(input);
        let mut addresses: BTreeSet<_> = {
            let mut endpoint = lock(&self.endpoint);
            endpoint.known = Some(input.known.clone());
            endpoint.controller_keys.clone_from(&input.controller_keys);
            let earlier = endpoint.callers.borrow().with_news.clone();
            std::mem::take(&mut endpoint.announced).into_values().chain(earlier).collect()
        };
        // After a move it asks at once, because that is how the others learn to let it reach their etcd.
        let is_due = |(from, at): (SocketAddr, Instant)| from != input.node_api || at.elapsed() >= ASK_PEERS_EVERY;
        let asks_peers = input.role == Role::Controller && self.peers_asked.is_none_or(is_due);
        if asks_peers {
            self.peers_asked = Some((input.node_api, Instant::now()));
            addresses.extend(&input.known.controllers);
        }
        addresses.remove(&input.node_api);
        let news = join_all(addresses.into_iter().map(|address| input.news_at(address)));
        let announcing = async {
            if asks_peers {
                input.announce_to_peers().await;
            }
        };
        let (news, ()) = tokio::join!(news, announcing);
        let with_news = news.iter().flatten().map(|(_, address)| *address).collect();
        let publish = |callers: &mut Callers| std::mem::replace(&mut callers.with_news, with_news) != callers.with_news;
        lock(&self.endpoint).callers.send_if_modified(publish);
        let best =
            news.into_iter().flatten().max_by_key(|(epoch, address)| (*epoch, Some(*address) == self.newer_controller));
        if let Some((epoch, address)) = best
            && epoch > input.known.epoch
            && self.newer_controller.is_none()
        {
            info!("the controller at {address} is in the newer epoch {epoch}: the cluster has been restored");
        }
        self.newer_controller = best.map(|(_, address)| address);
        Ok(self.newer_controller)
    }
}

fn lock(endpoint: &Mutex<EpochEndpoint>) -> MutexGuard<'_, EpochEndpoint> {
    endpoint.lock().unwrap_or_else(PoisonError::into_inner)
}

fn not_yet() -> Refuse {
    Code::Unavailable.because("this node does not know its cluster yet").into()
}

async fn get_epoch(State(endpoint): State<Arc<Mutex<EpochEndpoint>>>, caller: Caller) -> Result<Json<u32>, Refuse> {
    let endpoint = lock(&endpoint);
    if endpoint.controller_keys.contains(&caller.key) {
        let address = caller.address.ip().to_canonical();
        endpoint.callers.send_if_modified(|callers| callers.by_key.insert(caller.key, address) != Some(address));
    }
    Ok(Json(endpoint.known.as_ref().ok_or_else(not_yet)?.epoch))
}

async fn receive_announcement(
    State(endpoint): State<Arc<Mutex<EpochEndpoint>>>,
    caller: Caller,
    Json(announcement): Json<EpochAnnouncement>,
) -> Result<Json<bool>, Refuse> {
    let mut endpoint = lock(&endpoint);
    let is_news = endpoint.known.as_ref().ok_or_else(not_yet)?.is_news(announcement.epoch, announcement.node_api);
    if is_news && endpoint.announced.len() < MOST_ANNOUNCERS {
        endpoint.announced.insert(caller.address.ip(), announcement.node_api);
    }
    Ok(Json(is_news))
}

/// Ends when each node has said that it knows the announcement. One that is down is retried until it is back.
async fn announce_to_members(cluster_store: ClusterStore, key: NodeKey, announcement: EpochAnnouncement) {
    let mut informed = BTreeSet::from_iter(key.digest().ok());
    let began = Instant::now();
    loop {
        if let Ok(membership) = cluster_store.membership().await {
            let mut due = announcement_targets(&membership, announcement.node_api.port());
            due.retain(|(their_key, _)| !informed.contains(their_key));
            if due.is_empty() {
                return;
            }
            let announced = stream::iter(due).map(|(their_key, address)| {
                let key = key.clone();
                async move {
                    let was_news = announce(their_key, address, &key, announcement).await.ok()?;
                    if was_news { None } else { Some(their_key) }
                }
            });
            informed.extend(
                announced.buffer_unordered(ANNOUNCEMENTS_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten(),
            );
        }
        tokio::time::sleep((began.elapsed() / 60).clamp(ANNOUNCE_AGAIN_AFTER, ASK_PEERS_EVERY)).await;
    }
}

async fn announce(
    their_key: Sha256,
    address: SocketAddr,
    key: &NodeKey,
    announcement: EpochAnnouncement,
) -> Result<bool> {
    let node = Client::to_node(key, their_key, address)?;
    Ok(timeout(ANSWERS_WITHIN, node.post(EPOCH, &announcement)).await.context("no answer")??)
}
