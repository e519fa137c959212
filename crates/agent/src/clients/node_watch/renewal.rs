//! Checks the requests by which kube's watcher renews its watch.
//!
//! By itself the watcher keeps its first credentials, renews a watch that ends at once without any pause, and repeats
//! an unanswered request for ever without an error.

use std::{sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use axum::http::Request;
use kube::{Client, client::Body};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{ClientSource, STEADY, WATCH_SECONDS};

/// Must be shorter than the watcher's own idle timeout, which is five seconds more and gives no error.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64);

/// The client for one watcher. It notifies `accepted` when the API server has accepted a watch.
pub fn client(source: ClientSource, accepted: Arc<Notify>) -> Client {
    let mut last_watch_began: Option<Instant> = None;
    let send = move |request: Request<Body>| {
        let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let last_watch_ended_early = last_watch_began.is_some_and(|began| began.elapsed() < STEADY);
        if is_watch {
            last_watch_began = Some(Instant::now());
        }
        let client = source();
        let accepted = accepted.clone();
        async move {
            let client = client?;
            if !is_watch {
                return Ok(client.send(request).await?);
            }
            ensure!(!last_watch_ended_early, "the API server ended the watch early");
            let Ok(response) = timeout(ANSWER_TIMEOUT, client.send(request)).await else {
                bail!("the API server does not answer");
            };
            let response = response?;
            if response.status().is_success() {
                accepted.notify_one();
            }
            anyhow::Ok(response)
        }
    };
    Client::new(tower::service_fn(send), "default")
}
