//! The real watcher against an API server in memory, on a paused clock.

use std::{convert::Infallible, future::pending};

use axum::{
    body::Body,
    http::{Request, Response},
};
use futures::channel::mpsc::{UnboundedSender, unbounded};
use serde_json::json;

use super::*;

#[derive(Clone, Copy, Default)]
enum WatchBehaviour {
    #[default]
    Works,
    IsForbidden,
    EndsAtOnce,
    IsNeverAnswered,
}

#[derive(Default)]
struct ApiServer {
    nodes: Vec<String>,
    watch_behaviour: WatchBehaviour,
    open_watch: Option<UnboundedSender<Result<String, Infallible>>>,
    lists: usize,
    /// Stands for the credentials that a client is made with.
    current_user: &'static str,
    last_user: &'static str,
}

#[derive(Clone)]
struct Fake(Arc<Mutex<ApiServer>>);

impl Fake {
    fn with_nodes(names: &[&str]) -> (Self, NodeWatch) {
        let nodes = names.iter().map(|name| node(name, false)).collect();
        let fake = Self(Arc::new(Mutex::new(ApiServer { nodes, ..ApiServer::default() })));
        let server = fake.clone();
        (fake, NodeWatch::new(move || Ok(server.client())))
    }

    fn server(&self) -> std::sync::MutexGuard<'_, ApiServer> {
        self.0.lock().unwrap()
    }

    fn client(&self) -> Client {
        let fake = self.clone();
        let user = self.server().current_user;
        let serve = move |request: Request<kube::client::Body>| {
            fake.server().last_user = user;
            let response = fake.respond(&request.uri().to_string());
            async move {
                match response {
                    Some(response) => Ok::<_, Infallible>(response),
                    None => pending().await,
                }
            }
        };
        Client::new(tower::service_fn(serve), "default")
    }

    fn respond(&self, uri: &str) -> Option<Response<Body>> {
        assert!(uri.starts_with("/api/v1/nodes?"), "{uri}");
        let mut server = self.server();
        if !uri.contains("watch=true") {
            assert!(!uri.contains("resourceVersion"), "the list is not a consistent read: {uri}");
            server.lists += 1;
            let items = server.nodes.join(",");
            let list = format!(
                r#"{{"kind":"NodeList","apiVersion":"v1","metadata":{{"resourceVersion":"1"}},"items":[{items}]}}"#
            );
            return Some(Response::new(list.into()));
        }
        match server.watch_behaviour {
            WatchBehaviour::Works => {
                let (sender, events) = unbounded();
                server.open_watch = Some(sender);
                Some(Response::new(Body::from_stream(events)))
            }
            WatchBehaviour::IsForbidden => {
                let status = json!({"code": 403, "reason": "Forbidden", "message": "nodes is forbidden"});
                Some(Response::builder().status(403).body(status.to_string().into()).unwrap())
            }
            WatchBehaviour::EndsAtOnce => Some(Response::new(Body::empty())),
            WatchBehaviour::IsNeverAnswered => None,
        }
    }

    async fn send(&self, kind: &str, object: &str) {
        let event = format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n");
        self.server().open_watch.as_ref().unwrap().unbounded_send(Ok(event)).unwrap();
        settle().await;
    }

    fn end_watch(&self, next: WatchBehaviour) {
        let mut server = self.server();
        server.watch_behaviour = next;
        server.open_watch = None;
    }
}

/// Its managedFields are nested deeper than serde_json reads.
fn node(name: &str, is_cordoned: bool) -> String {
    let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(200), "}".repeat(200));
    let metadata = format!(r#"{{"name":"{name}","resourceVersion":"2","managedFields":[{{"fieldsV1":{deep}}}]}}"#);
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    format!(r#"{{"metadata":{metadata},"spec":{{"unschedulable":{is_cordoned}}},"status":{status}}}"#)
}

async fn settle() {
    sleep(Duration::from_millis(100)).await;
}

fn names(subscription: &NodeSubscription) -> Vec<String> {
    let cache = subscription.cache.borrow();
    let cache = cache.as_ref().unwrap();
    assert!(cache.announcements.all().keys().eq(cache.schedulability.keys()));
    cache.schedulability.keys().cloned().collect()
}

#[tokio::test(start_paused = true)]
async fn events_update_the_cache_and_only_a_new_announcement_wakes_subscribers() {
    let (fake, watch) = Fake::with_nodes(&["a"]);
    let mut nodes = watch.subscribe();
    settle().await;
    assert_eq!(names(&nodes), ["a"]);
    nodes.cache.mark_unchanged();

    fake.send("MODIFIED", &node("a", true)).await;
    assert!(!nodes.cache.borrow().as_ref().unwrap().schedulability["a"].is_schedulable);
    assert!(!nodes.cache.has_changed().unwrap());

    fake.send("ADDED", &node("b", false)).await;
    fake.send("DELETED", &node("a", true)).await;
    assert!(nodes.cache.has_changed().unwrap());
    assert_eq!(names(&nodes), ["b"]);
    assert_eq!(fake.server().lists, 1);
}

#[tokio::test(start_paused = true)]
async fn subscribers_share_one_watch_which_ends_with_the_last_of_them() {
    let (fake, watch) = Fake::with_nodes(&["a"]);
    settle().await;
    assert_eq!(fake.server().lists, 0);

    let first = watch.subscribe();
    let second = watch.clone().subscribe();
    drop(first);
    settle().await;
    assert_eq!(names(&second), ["a"]);
    assert_eq!(fake.server().lists, 1);

    drop(second);
    settle().await;
    assert!(fake.server().open_watch.as_ref().unwrap().is_closed());
    assert!(watch.subscribe().cache.borrow().is_err(), "a new subscriber gets no stale cache");
}

#[tokio::test(start_paused = true)]
async fn a_renewed_watch_has_the_newest_credentials_and_needs_no_list() {
    let (fake, watch) = Fake::with_nodes(&["a"]);
    let _nodes = watch.subscribe();
    sleep(STEADY * 2).await;
    fake.server().current_user = "renewed";
    fake.end_watch(WatchBehaviour::Works);
    settle().await;
    let server = fake.server();
    assert_eq!((server.last_user, server.lists), ("renewed", 1));
}

#[tokio::test(start_paused = true)]
async fn an_error_is_followed_at_once_by_a_new_list() {
    let (fake, watch) = Fake::with_nodes(&["a"]);
    let nodes = watch.subscribe();
    sleep(STEADY * 2).await;
    fake.server().nodes = vec![node("b", false)];
    fake.send("ERROR", r#"{"code":504,"message":"Too large resource version"}"#).await;
    assert_eq!(names(&nodes), ["b"]);
    sleep(STEADY * 2).await;
    assert!(!nodes.failure.has_changed().unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_published_once_it_has_lasted_and_until_a_watch_works() {
    for (behaviour, within, reason) in [
        (WatchBehaviour::IsForbidden, 6, "nodes is forbidden"),
        (WatchBehaviour::EndsAtOnce, 6, "the API server ended the watch early"),
        (WatchBehaviour::IsNeverAnswered, 95, "the API server does not answer"),
    ] {
        let (fake, watch) = Fake::with_nodes(&["a"]);
        let nodes = watch.subscribe();
        sleep(STEADY * 2).await;
        fake.end_watch(behaviour);
        sleep(STEADY / 2).await;
        assert_eq!(*nodes.failure.borrow(), None);
        sleep(Duration::from_secs(within) - STEADY / 2).await;
        let failure = nodes.failure.borrow().clone().unwrap_or_default();
        assert!(failure.starts_with(&format!("cannot watch the Nodes: {reason}")), "{reason}: {failure}");
        assert_eq!(names(&nodes), ["a"]);

        fake.end_watch(WatchBehaviour::Works);
        sleep(Duration::from_secs(within)).await;
        assert_eq!(*nodes.failure.borrow(), None);
    }
}
