//! A controller's feed of NetworkPolicies to the nodes. It watches the API only while some node asks.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Json, Router, extract::State, routing::post};
use evenkeel_api::{
    network_policy::{FeedRequest, Kind, Page},
    node_api::{self, Code},
    status::Progress,
};
use evenkeel_host::memory;
use evenkeel_plan::network::policy_feed::store::{Answer as StoreAnswer, Store, batch_interval};
use evenkeel_transport::{Caller, Refuse};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, sleep_until, timeout, timeout_at},
};

use super::watch::follow_api;
use crate::{
    clients::cluster_store::ClusterStore,
    runtime::reconciler::{Fault, Reconciler, Report},
    server::routes::{Answer, Authenticated, Body},
};

/// Shorter than a caller's timeout.
const LONG_POLL: Duration = Duration::from_secs(20);
const UNUSED_AFTER: Duration = Duration::from_secs(120);

/// What the route and the watches share.
pub(super) struct Feed {
    pub state: watch::Sender<FeedState>,
    /// For each kind, the time after which a list of it must begin.
    pub wanted_lists: watch::Sender<BTreeMap<Kind, Instant>>,
    asked: Notify,
}

pub(super) struct FeedState {
    pub store: Store,
    /// Why a kind cannot be watched, once that has lasted a while.
    pub failures: BTreeMap<Kind, String>,
    /// Until then, a new watch may still be catching up with what happened during its list.
    pub serves_from: Instant,
}

impl FeedState {
    fn new() -> Self {
        Self { store: Store::new(fastrand::u64(..)), failures: BTreeMap::new(), serves_from: Instant::now() }
    }
}

impl Feed {
    async fn next_page(&self, request: &FeedRequest) -> Result<Page, Refuse> {
        let asked_at = Instant::now();
        self.asked.notify_one();
        let unavailable = |why: &str| Refuse::from(Code::Unavailable.because(why));
        let mut state = self.state.subscribe();
        loop {
            let serves_from = state.borrow().serves_from;
            if serves_from > Instant::now() {
                sleep_until(serves_from.into()).await;
                continue;
            }
            let answer = state.borrow_and_update().store.answer(request, asked_at);
            let mut unchanged = None;
            match answer {
                StoreAnswer::Page(page) => return Ok(page),
                StoreAnswer::Unchanged(page) => unchanged = Some(page),
                StoreAnswer::NotSynced(kind) => {
                    if let Some(why) = state.borrow().failures.get(&kind) {
                        return Err(unavailable(why));
                    }
                }
                StoreAnswer::MustList(kinds) => self.wanted_lists.send_modify(|wanted| {
                    for kind in kinds {
                        let after = wanted.entry(kind).or_insert(asked_at);
                        *after = asked_at.max(*after);
                    }
                }),
            }
            if timeout_at((asked_at + LONG_POLL).into(), state.changed()).await.is_err() {
                return unchanged.ok_or_else(|| unavailable("this controller has yet to list what policies select"));
            }
        }
    }
}

async fn page(
    State(PolicyFeed { feed, cluster_store }): State<PolicyFeed>,
    caller: Caller,
    body: Body,
) -> Answer<Page> {
    // The membership is not kept, or each poll would keep a copy of it alive.
    let nodes = {
        let caller = Authenticated::begin(&cluster_store, caller.key).await?;
        caller.member()?;
        // As an earlier evenkeel answers, so that a node whose config differs during a rollout asks the others.
        if !caller.store_context.cluster.network.enforces_policy() {
            return Err(Code::NotFound.because("this cluster's nodes do not enforce NetworkPolicies").into());
        }
        caller.membership().members.len()
    };
    let request: FeedRequest = body.read()?;
    if request.is_up_to_date && request.has_policies {
        sleep(batch_interval(nodes)).await;
    }
    Ok(Json(feed.next_page(&request).await?))
}

#[derive(Clone)]
pub struct PolicyFeed {
    feed: Arc<Feed>,
    cluster_store: ClusterStore,
}

impl PolicyFeed {
    pub fn new(cluster_store: ClusterStore) -> Self {
        let state = watch::Sender::new(FeedState::new());
        let feed = Feed { state, wanted_lists: watch::Sender::default(), asked: Notify::new() };
        Self { feed: Arc::new(feed), cluster_store }
    }

    pub fn router(&self) -> Router {
        Router::new().route(node_api::NETWORK_POLICIES, post(page)).with_state(self.clone())
    }
}

/// However the watches end, what they have kept is out of date.
struct ForgetOnDrop<'a>(&'a Feed);

impl Drop for ForgetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.state.send_replace(FeedState::new());
        memory::release();
    }
}

impl Reconciler for PolicyFeed {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "watching NetworkPolicies for the nodes";
    const EVERY: Duration = Duration::ZERO;

    /// It lasts until no node has asked for a while. A failure reaches the nodes, which report it.
    async fn run(&mut self, (): &(), report: &Report<'_, ()>) -> Result<(), Fault> {
        report(Progress::Done(()));
        let feed = &*self.feed;
        feed.asked.notified().await;
        let _forget = ForgetOnDrop(feed);
        let unused = async { while timeout(UNUSED_AFTER, feed.asked.notified()).await.is_ok() {} };
        tokio::select! {
            () = follow_api(feed, self.cluster_store.clients()) => {}
            () = unused => {}
        }
        Ok(())
    }
}
