//! The agent's one watch of all Nodes, and the cache that it keeps. It runs only while something subscribes to it.
//!
//! The cache can lag. A decision that must not be made on stale Nodes reads them from `node_list`.

pub mod renewal;
#[cfg(test)]
mod tests;

use std::{
    pin::pin,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use anyhow::Result;
use evenkeel_plan::{
    kubernetes::views::{Node, SchedulabilityByNode},
    network::{peer_changes::Nodes, peers::Announcements},
};
use futures::TryStreamExt;
use kube::{
    Api, Client,
    runtime::watcher::{self, Event, watcher},
};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tracing::debug;

use super::{RequestContext, node_list::PAGE_SIZE, watched::Watched};
use crate::runtime::reconciler::eager_pause;

/// Shorter than the client's read timeout, so that a quiet watch is not taken for a dead connection.
pub const WATCH_SECONDS: u32 = 45;
/// A watch that lasted this long has worked, so its end is no reason to slow down.
const STEADY: Duration = Duration::from_secs(5);
/// A refusal can come as the first event, so only a watch that has lasted this long is known to work.
const REFUSED_WITHIN: Duration = Duration::from_millis(500);

/// Gives a client with the newest credentials.
type ClientSource = Arc<dyn Fn() -> Result<Client> + Send + Sync>;

/// What is kept of the Nodes. kube's reflector would keep whole objects, and could not say which one has changed.
#[derive(Default)]
pub struct NodeCache {
    pub announcements: Nodes,
    /// A change to these alone wakes no subscriber.
    pub schedulability: SchedulabilityByNode,
}

#[derive(Clone)]
pub struct NodeWatch {
    client: ClientSource,
    running: Arc<Mutex<Weak<Running>>>,
}

/// Dropping it ends the watch.
struct Running {
    cache: watch::Receiver<Result<NodeCache, String>>,
    failure: watch::Receiver<Option<String>>,
    _task: JoinSet<()>,
}

pub struct NodeSubscription {
    /// The Nodes as they were last known, or why they have not been listed yet.
    pub cache: watch::Receiver<Result<NodeCache, String>>,
    /// Why the cache may be out of date, once the watch has been failing for a while.
    pub failure: watch::Receiver<Option<String>>,
    _running: Arc<Running>,
}

impl NodeWatch {
    pub fn new(client: impl Fn() -> Result<Client> + Send + Sync + 'static) -> Self {
        Self { client: Arc::new(client), running: Arc::default() }
    }

    pub fn subscribe(&self) -> NodeSubscription {
        let mut slot = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let running = slot.upgrade().unwrap_or_else(|| Arc::new(self.start()));
        *slot = Arc::downgrade(&running);
        NodeSubscription { cache: running.cache.clone(), failure: running.failure.clone(), _running: running }
    }

    fn start(&self) -> Running {
        let task = WatchTask {
            client: self.client.clone(),
            cache: watch::Sender::new(Err("waiting for the list of Nodes".into())),
            failure: watch::Sender::new(None),
            failing_since: None,
        };
        Running {
            cache: task.cache.subscribe(),
            failure: task.failure.subscribe(),
            _task: JoinSet::from_iter([task.run()]),
        }
    }
}

struct WatchTask {
    client: ClientSource,
    cache: watch::Sender<Result<NodeCache, String>>,
    failure: watch::Sender<Option<String>>,
    /// Tells a watch that keeps failing from one that an API server's restart has cut short.
    failing_since: Option<Instant>,
}

impl WatchTask {
    /// Starts a new watcher after every error. kube's would resume at its last resourceVersion, which a restored etcd
    /// has yet to reach, and its backoff is too slow for routes to follow a restart.
    async fn run(mut self) {
        let mut last_steady = Instant::now();
        loop {
            let began = Instant::now();
            if let Err(error) = self.list_and_watch().await {
                self.record_failure(format!("{error:#}"));
            }
            if began.elapsed() > STEADY {
                last_steady = Instant::now();
            }
            sleep(eager_pause(last_steady)).await;
        }
    }

    async fn list_and_watch(&mut self) -> Result<()> {
        let accepted = Arc::new(Notify::new());
        let api = Api::<Watched<Node>>::all(renewal::client(self.client.clone(), accepted.clone()));
        // The list is a consistent read, so that an API server that lags cannot bring back a peer or drop a new one.
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
        let mut events = pin!(watcher(api, config));
        let mut watch_works = pin!(async {
            accepted.notified().await;
            sleep(REFUSED_WITHIN).await;
        });
        let mut announcements = Announcements::new();
        let mut schedulability = SchedulabilityByNode::new();
        let mut doing = "list the Nodes";
        loop {
            let expiry = self.cache.borrow().as_ref().ok().and_then(|cache| cache.announcements.next_expiry());
            let event = tokio::select! {
                event = events.try_next() => event.failed_to(doing)?,
                () = &mut watch_works, if self.failing_since.is_some() => {
                    self.failing_since = None;
                    self.publish_failure(None);
                    continue;
                }
                () = sleep_until(expiry.map_or_else(Instant::now, Instant::from_std)), if expiry.is_some() => {
                    self.update(|cache| cache.announcements.expire(Instant::now().into_std()));
                    continue;
                }
            };
            match event {
                Some(Event::Init) => {}
                Some(Event::InitApply(Watched { view: node, .. })) => {
                    announcements.insert(node.metadata.name.clone(), node.announcement());
                    schedulability.insert(node.metadata.name.clone(), node.schedulability());
                }
                Some(Event::InitDone) => {
                    self.replace_all(std::mem::take(&mut announcements), std::mem::take(&mut schedulability));
                    doing = "watch the Nodes";
                }
                Some(Event::Apply(Watched { view: node, .. })) => self.update(|cache| {
                    cache.schedulability.insert(node.metadata.name.clone(), node.schedulability());
                    cache.announcements.set(node.metadata.name.clone(), Some(node.announcement()))
                }),
                Some(Event::Delete(Watched { view: node, .. })) => self.update(|cache| {
                    cache.schedulability.remove(&node.metadata.name);
                    cache.announcements.delete(node.metadata.name, Instant::now().into_std())
                }),
                None => return Ok(()),
            }
        }
    }

    fn replace_all(&self, announcements: Announcements, schedulability: SchedulabilityByNode) {
        self.cache.send_if_modified(|cache| {
            let is_first_list = cache.is_err();
            let mut nodes = cache.as_mut().map(std::mem::take).unwrap_or_default();
            let has_changed = nodes.announcements.replace(announcements, Instant::now().into_std());
            nodes.schedulability = schedulability;
            *cache = Ok(nodes);
            is_first_list || has_changed
        });
    }

    /// `change` returns whether to wake the subscribers.
    fn update(&self, change: impl FnOnce(&mut NodeCache) -> bool) {
        self.cache.send_if_modified(|cache| cache.as_mut().is_ok_and(change));
    }

    fn record_failure(&mut self, why: String) {
        debug!(reason = %why, "the watch of Nodes starts again");
        if self.cache.borrow().is_err() {
            // A new reason for having no list wakes nobody.
            self.cache.send_if_modified(|cache| {
                *cache = Err(why);
                false
            });
        } else if self.failing_since.get_or_insert_with(Instant::now).elapsed() >= STEADY {
            self.publish_failure(Some(why));
        }
    }

    fn publish_failure(&self, failure: Option<String>) {
        if *self.failure.borrow() != failure {
            self.failure.send_replace(failure);
        }
    }
}
