//! Lists and watches NetworkPolicies, and while there is one, pods and namespaces.
//!
//! kube's watcher does not tell the resourceVersion of its list, by which a node's view is compared with ours.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::network_policy::Kind;
use evenkeel_host::memory;
use evenkeel_plan::network::policy_feed::{
    objects::{FeedObject, NamespaceObject, PodObject, PolicyObject},
    store::Entry,
};
use futures::StreamExt;
use kube::{
    Api,
    api::{DynamicObject, ListParams, WatchEvent, WatchParams},
    core::Request,
};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::feed::Feed;
use crate::{
    clients::{RequestContext, SharedClients, kube_api, node_watch::WATCH_SECONDS},
    runtime::reconciler::eager_pause,
};

const PAGE_SIZE: u32 = 250;
const WATCH_LASTS: Duration = Duration::from_secs(WATCH_SECONDS as u64);
/// By how much the API server may miss the end of a watch.
const TOLERANCE: Duration = Duration::from_secs(10);
/// After this, a node is better off with another controller.
const REPORT_FAILURE_AFTER: Duration = Duration::from_secs(3);
/// A watch that lasted this long has worked.
const STEADY: Duration = Duration::from_secs(1);

/// It does not end.
pub(super) async fn follow_api(feed: &Feed, clients: &SharedClients) {
    let selected_objects = async {
        let mut state = feed.state.subscribe();
        loop {
            let Ok(id) = state.wait_for(|state| state.store.has_policies()).await.map(|state| state.store.id()) else {
                return;
            };
            let last_policy_is_gone = async { drop(state.wait_for(|state| state.store.id() != id).await) };
            tokio::select! {
                () = follow::<NamespaceObject>(feed, clients) => {}
                () = follow::<PodObject>(feed, clients) => {}
                () = last_policy_is_gone => {}
            }
            feed.state.send_modify(|state| state.failures.retain(|kind, _| *kind == Kind::NetworkPolicy));
            memory::release();
        }
    };
    tokio::join!(follow::<PolicyObject>(feed, clients), selected_objects);
}

/// Lists again after every error. A watch that resumed would wait for a resourceVersion that a restored etcd lacks.
async fn follow<T: FeedObject>(feed: &Feed, clients: &SharedClients) {
    let mut failing_since = None;
    loop {
        let mut listed_at = None;
        let Err(error) = list_and_watch::<T>(feed, clients, &mut listed_at).await else { continue };
        debug!("the watch for NetworkPolicies starts again: {error:#}");
        if listed_at.is_some_and(|at: Instant| at.elapsed() > STEADY) {
            failing_since = None;
        }
        let since = *failing_since.get_or_insert_with(Instant::now);
        feed.state.send_modify(|state| {
            state.store.mark_stale(T::KIND);
            if since.elapsed() > REPORT_FAILURE_AFTER {
                state.failures.insert(T::KIND, format!("{error:#}"));
            }
        });
        sleep(eager_pause(since)).await;
    }
}

/// Returns when it is time for another list.
async fn list_and_watch<T: FeedObject>(
    feed: &Feed,
    clients: &SharedClients,
    listed_at: &mut Option<Instant>,
) -> Result<()> {
    // A new pod must not be served ahead of a policy that was made before it.
    feed.state.send_modify(|state| state.store.mark_stale(T::KIND));
    let began = Instant::now();
    let (entries, version) = list::<T>(&api::<T>(clients)?).await?;
    let revision = version.as_deref().map(parse_revision).transpose()?.unwrap_or_default();
    feed.state.send_modify(|state| {
        state.store.replace(T::KIND, entries, revision, began);
        state.failures.remove(&T::KIND);
        if T::KIND == Kind::NetworkPolicy {
            state.serves_from = Instant::now() + began.elapsed().min(STEADY);
        }
    });
    memory::release();
    *listed_at = Some(Instant::now());

    let list_is_wanted = async {
        // Whatever the nodes ask for, lists take at most a third of the time.
        sleep(2 * began.elapsed()).await;
        let mut wanted = feed.wanted_lists.subscribe();
        drop(wanted.wait_for(|wanted| wanted.get(&T::KIND).is_some_and(|after| *after > began)).await);
    };
    let watching = async {
        let Some(version) = version else {
            sleep(WATCH_LASTS).await;
            return Ok(());
        };
        keep_watching::<T>(feed, clients, version).await
    };
    tokio::select! {
        ended = watching => ended,
        () = list_is_wanted => Ok(()),
    }
}

fn api<T: FeedObject>(clients: &SharedClients) -> Result<Api<DynamicObject>> {
    Ok(kube_api::api(&clients.get()?.kube, T::API_VERSION, T::KIND.name(), None))
}

/// A consistent read, so that an API server that lags cannot bring back an earlier state. It has no resourceVersion if
/// the API server's `--runtime-config` has turned NetworkPolicies off.
async fn list<T: FeedObject>(api: &Api<DynamicObject>) -> Result<(Vec<Entry>, Option<String>)> {
    let doing = format!("list {} from the API", api.resource_url());
    let mut entries = Vec::new();
    let mut params = ListParams::default().limit(PAGE_SIZE);
    loop {
        let page = match kube_api::list_page::<T>(api, &params).await {
            Err(kube::Error::Api(status)) if status.code == 404 && T::KIND == Kind::NetworkPolicy => {
                return Ok((Vec::new(), None));
            }
            page => page.failed_to(&doing)?,
        };
        entries.extend(page.items.into_iter().map(|object| Entry::new(&object.into_change())));
        match page.next {
            Some(next) => params = next,
            None => return Ok((entries, Some(page.resource_version))),
        }
    }
}

async fn keep_watching<T: FeedObject>(feed: &Feed, clients: &SharedClients, mut version: String) -> Result<()> {
    loop {
        let began = Instant::now();
        let api = api::<T>(clients)?;
        let watched = timeout(WATCH_LASTS + TOLERANCE, watch::<T>(feed, &api, &mut version)).await;
        watched.context("the API server does not answer")??;
        ensure!(began.elapsed() + TOLERANCE > WATCH_LASTS, "the API server ended the watch early");
    }
}

async fn watch<T: FeedObject>(feed: &Feed, api: &Api<DynamicObject>, version: &mut String) -> Result<()> {
    let doing = format!("watch {}", api.resource_url());
    let request = Request::new(api.resource_url()).watch(&WatchParams::default().timeout(WATCH_SECONDS), version)?;
    let client = api.clone().into_client();
    let mut events = pin!(client.request_events::<T>(request).await.failed_to(&doing)?);
    while let Some(event) = events.next().await.transpose().failed_to(&doing)? {
        let (object, is_deleted) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
            WatchEvent::Deleted(object) => (object, true),
            WatchEvent::Bookmark(bookmark) => {
                *version = bookmark.metadata.resource_version;
                continue;
            }
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)).failed_to(&doing),
        };
        *version = object.resource_version().into();
        let revision = parse_revision(version)?;
        let entry = Entry::new(&object.into_change());
        let entry = if is_deleted { entry.deleted() } else { entry };
        feed.state.send_if_modified(|state| state.store.update(entry, revision));
    }
    Ok(())
}

fn parse_revision(version: &str) -> Result<u64> {
    version.parse().with_context(|| format!("the API server's resourceVersion {version:?} is not a number"))
}
