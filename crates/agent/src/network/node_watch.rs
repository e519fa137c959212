//! Follows what the Nodes announce about the overlay.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use evenkeel_plan::network::{
    peer_changes::Nodes,
    peers::{Announcement, Announcements},
};
use futures::TryStreamExt;
use kube::{
    api::{WatchEvent, WatchParams},
    core::Request,
};
use serde_json::Value;
use tokio::{sync::watch, time::sleep};

use crate::{
    clients::{
        Asking, SharedClients,
        node_list::{Outline, Pages},
    },
    runtime::reconciler::eager_pause,
};

pub const NODES: &str = "/api/v1/nodes";
/// Shorter than the client's patience with a silent connection.
const WATCH_SECONDS: u32 = 45;
/// A watch that lasted this long has worked, so its end is no reason to slow down.
const STEADY: Duration = Duration::from_secs(5);
/// A refusal comes as the first event, so only a watch that has lasted this long is known to work.
const REFUSED_WITHIN: Duration = Duration::from_millis(500);

/// The Nodes as they were last known, or why they never have been.
pub type Known = Result<Nodes, String>;

pub struct NodeWatch {
    pub known: watch::Receiver<Known>,
    /// Why what is known may be out of date, once the watch has been failing for a while.
    pub failure: watch::Receiver<Option<String>>,
}

/// Tells a watch that keeps failing from one that an API server's restart has cut short.
struct Failures {
    since: Option<Instant>,
    told: watch::Sender<Option<String>>,
}

impl Failures {
    fn note(&mut self, why: String, now: Instant) {
        let since = *self.since.get_or_insert(now);
        if now - since >= STEADY {
            self.tell(Some(why));
        }
    }

    fn end(&mut self) {
        self.since = None;
        self.tell(None);
    }

    fn tell(&self, failure: Option<String>) {
        self.told.send_if_modified(|told| std::mem::replace(told, failure) != *told);
    }
}

/// It ends when the result is dropped.
pub fn follow(clients: SharedClients) -> NodeWatch {
    let (known, receiver) = watch::channel(Err("waiting for the list of Nodes".into()));
    let (told, failure) = watch::channel(None);
    let mut failures = Failures { since: None, told };
    tokio::spawn(async move {
        let mut failing_since = Instant::now();
        while !known.is_closed() {
            let began = Instant::now();
            if let Err(error) = list_and_watch(&clients, &known, &mut failures).await {
                if known.borrow().is_ok() {
                    failures.note(format!("{error:#}"), Instant::now());
                }
                // A failure changes nothing of what is known, and wakes nobody.
                known.send_if_modified(|known| {
                    known.as_mut().err().into_iter().for_each(|why| *why = format!("{error:#}"));
                    false
                });
            }
            if began.elapsed() > STEADY {
                failing_since = Instant::now();
            }
            sleep(eager_pause(failing_since)).await;
        }
    });
    NodeWatch { known: receiver, failure }
}

async fn list_and_watch(clients: &SharedClients, known: &watch::Sender<Known>, failures: &mut Failures) -> Result<()> {
    let (nodes, mut version) = list(&clients.get()?.as_proxy).await?;
    known.send_if_modified(|known| match known {
        Ok(known) => known.replace(nodes),
        Err(_) => {
            let mut first = Nodes::default();
            first.replace(nodes);
            *known = Ok(first);
            true
        }
    });
    while !known.is_closed() {
        let client = clients.get()?.as_proxy.clone();
        let began = Instant::now();
        let request = Request::new(NODES).watch(&WatchParams::default().timeout(WATCH_SECONDS), &version)?;
        let mut events = pin!(client.request_events::<Outline>(request).await.asking("watch the Nodes")?);
        let mut proof = pin!(sleep(REFUSED_WITHIN));
        loop {
            let event = tokio::select! {
                event = events.try_next() => event.asking("watch the Nodes")?,
                () = &mut proof, if failures.since.is_some() => {
                    failures.end();
                    continue;
                }
            };
            let Some(event) = event else { break };
            let (node, exists) = match event {
                WatchEvent::Added(node) | WatchEvent::Modified(node) => (Value::from(node), true),
                WatchEvent::Deleted(node) => (Value::from(node), false),
                WatchEvent::Bookmark(bookmark) => {
                    version = bookmark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => bail!("cannot watch the Nodes: {}", status.message),
            };
            version = metadata(&node, "resourceVersion")?;
            let name = metadata(&node, "name")?;
            let now = exists.then(|| Announcement::of(&node));
            known.send_if_modified(|known| known.as_mut().is_ok_and(|nodes| nodes.set(name, now)));
        }
        if began.elapsed() < STEADY {
            break;
        }
    }
    Ok(())
}

/// A consistent read, so that an API server that lags cannot bring back a departed peer or drop a new one.
async fn list(client: &kube::Client) -> Result<(Announcements, String)> {
    let mut nodes = Announcements::new();
    let mut pages = Pages::of(client);
    while let Some(page) = pages.next().await? {
        for node in &page {
            nodes.insert(metadata(node, "name")?, Announcement::of(node));
        }
    }
    Ok((nodes, pages.version.context("the list of Nodes has no version")?))
}

pub fn metadata(object: &Value, key: &str) -> Result<String> {
    object["metadata"][key].as_str().map(String::from).with_context(|| format!("the API server sent no {key}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_told_once_it_has_lasted_and_until_a_watch_works() {
        let (told, failure) = watch::channel(None);
        let mut failures = Failures { since: None, told };
        let start = Instant::now();
        failures.note("refused".into(), start);
        assert_eq!(*failure.borrow(), None);
        failures.note("forbidden".into(), start + STEADY);
        assert_eq!(failure.borrow().as_deref(), Some("forbidden"));
        failures.end();
        failures.note("refused".into(), start + STEADY * 2);
        assert_eq!(*failure.borrow(), None);
    }
}
