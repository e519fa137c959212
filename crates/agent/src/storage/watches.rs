//! Watches claims, volumes and helper pods, only to wake the provisioner.
//!
//! There is no reflector. The provisioner deletes data, and needs its pods to be read before its volumes, which
//! separate caches cannot promise. So it lists what it decides on.

use std::{borrow::Cow, sync::Arc, time::Duration};

use evenkeel_plan::{
    kubernetes::{json_view::read, views::Metadata},
    storage::{
        self, HELPER_POD_LABEL,
        objects::{Claim, Object, Pod, Volume},
    },
};
use futures::{
    StreamExt, TryStreamExt,
    future::ready,
    stream::{self, BoxStream, SelectAll},
};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, GroupVersionKind, ObjectMeta},
    core::DynamicResourceScope,
    runtime::{WatchStreamExt, watcher},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::clients::{node_watch::renewal, plain::Plain};

/// Shorter than the client's read timeout, which would break a quiet watch.
const WATCH_SECONDS: u32 = 45;
const PAGE_SIZE: u32 = 100;
/// Anyone who can create a claim can cause events, so they are batched.
const BATCH_FOR: Duration = Duration::from_millis(200);

/// Yields an item for each relevant event.
type Changes = BoxStream<'static, watcher::Result<()>>;

pub struct Watches(SelectAll<Changes>);

impl Watches {
    /// Nothing is sent before [`Self::changed`] is called. What exists then counts as a change, so none is missed
    /// between the caller's own lists and the start of the watches.
    pub fn new(client: &Client) -> Self {
        Self(stream::select_all([
            watch(client, Pod::KIND, HELPER_POD_LABEL, |_| true),
            watch(client, Claim::KIND, "", |claim| storage::is_relevant_claim(&read(claim))),
            watch(client, Volume::KIND, "", |volume| storage::is_relevant_volume(&read(volume))),
        ]))
    }

    /// Returns after a batch of relevant events, or after `longest` without one. There is no backoff here: after an
    /// error, the caller pauses and starts new watches.
    pub async fn changed(&mut self, longest: Duration) -> watcher::Result<()> {
        let Ok(first) = timeout(longest, self.0.try_next()).await else { return Ok(()) };
        first?;
        let rest = (&mut self.0).try_collect::<()>();
        timeout(BATCH_FOR, rest).await.unwrap_or(Ok(()))
    }
}

fn watch(client: &Client, kind: &str, labels: &str, is_relevant: fn(&Value) -> bool) -> Changes {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind));
    let config = watcher::Config::default().labels(labels).timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
    let client = client.clone();
    let client = renewal::client(Arc::new(move || Ok(client.clone())), Arc::default());
    watcher(Api::<WatchedObject>::all_with(client, &resource), config)
        .touched_objects()
        .try_filter(move |watched| ready(is_relevant(&watched.object)))
        .map_ok(drop)
        .boxed()
}

/// An object of any kind. kube's `DynamicObject` would parse `managedFields`, which [`Plain`] must skip.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Plain")]
struct WatchedObject {
    /// The watcher reads only the version.
    metadata: ObjectMeta,
    object: Value,
}

impl From<Plain> for WatchedObject {
    fn from(plain: Plain) -> Self {
        let object = Value::from(plain);
        let resource_version = Some(Metadata::of(&object).resource_version);
        Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, object }
    }
}

impl Resource for WatchedObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::{
        Router,
        body::Body,
        http::{StatusCode, Uri},
    };
    use serde_json::json;
    use tokio::time::Instant;

    use super::*;

    const LONGEST: Duration = Duration::from_secs(30);

    /// An API server in memory, with empty lists. Its watch of claims answers with `status` and sends `events`.
    fn watches(status: StatusCode, events: String) -> Watches {
        let answer = async move |uri: Uri| {
            if !uri.query().unwrap().contains("watch=true") {
                return (StatusCode::OK, Body::from(r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#));
            }
            let stays_open = stream::pending::<Result<String, Infallible>>();
            match uri.path() {
                "/api/v1/persistentvolumeclaims" if status != StatusCode::OK => (status, Body::empty()),
                "/api/v1/persistentvolumeclaims" => {
                    (status, Body::from_stream(stream::iter([Ok(events)]).chain(stays_open)))
                }
                _ => (StatusCode::OK, Body::from_stream(stays_open)),
            }
        };
        Watches::new(&Client::new(Router::<()>::new().fallback(answer), "default"))
    }

    fn new_claim(provisioner: &str) -> String {
        let annotations = json!({"volume.kubernetes.io/storage-provisioner": provisioner});
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
        let metadata =
            format!(r#"{{"resourceVersion":"2","annotations":{annotations},"managedFields":[{{"fieldsV1":{deep}}}]}}"#);
        format!(r#"{{"type":"ADDED","object":{{"metadata":{metadata}}}}}"#) + "\n"
    }

    async fn time_to_wake(watches: &mut Watches) -> Duration {
        let start = Instant::now();
        watches.changed(LONGEST).await.unwrap();
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_claims_wakes_the_provisioner_once() {
        let mut watches = watches(StatusCode::OK, new_claim("evenkeel/local").repeat(50));
        assert_eq!(time_to_wake(&mut watches).await, BATCH_FOR);
        assert_eq!(time_to_wake(&mut watches).await, LONGEST);
    }

    #[tokio::test(start_paused = true)]
    async fn the_claim_of_another_provisioner_does_not_wake_it() {
        assert_eq!(time_to_wake(&mut watches(StatusCode::OK, new_claim("csi.example.com"))).await, LONGEST);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_watch_is_an_error() {
        let outcome = watches(StatusCode::FORBIDDEN, String::new()).changed(LONGEST).await;
        assert!(matches!(outcome, Err(watcher::Error::WatchStartFailed(_))), "{outcome:?}");
    }
}
