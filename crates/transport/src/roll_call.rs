//! Hosts that wait to become nodes ask each other whether the cluster already exists.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use axum::{Json, Router, routing::get};
use evenkeel_api::node_api::ROLL_CALL;
use evenkeel_pki::NodeKey;
use evenkeel_plan::site::bootstrap::{Peer, PeerAnswer};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use crate::{Client, ServerIdentity, key_at};

/// Answers at the node API's port, until it is dropped.
pub struct Waiting {
    has_heard: Arc<AtomicBool>,
    _server: JoinSet<()>,
}

impl Waiting {
    pub async fn at(address: SocketAddr, key: &NodeKey) -> Result<Self> {
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let has_heard = Arc::new(AtomicBool::new(false));
        let shown = has_heard.clone();
        let router = Router::new().route(ROLL_CALL, get(async move || Json(shown.load(Ordering::Relaxed))));
        let server = crate::serve(listener, watch::channel(ServerIdentity::own(key)?).1, router);
        Ok(Self { has_heard, _server: JoinSet::from_iter([server]) })
    }

    /// From now on it says that a controller of the site's cluster has answered it.
    pub fn hear_of_cluster(&self) {
        self.has_heard.store(true, Ordering::Relaxed);
    }

    pub fn has_heard(&self) -> bool {
        self.has_heard.load(Ordering::Relaxed)
    }
}

pub async fn ask(own: &NodeKey, peer: &Peer) -> PeerAnswer {
    let ask = async {
        if key_at(own, peer.node_api).await? != peer.key {
            return Ok(PeerAnswer::IsNode);
        }
        let has_heard = Client::to_node(own, peer.key, peer.node_api)?.get(ROLL_CALL).await?;
        anyhow::Ok(if has_heard { PeerAnswer::HasHeardOfCluster } else { PeerAnswer::NeverJoined })
    };
    ask.await.unwrap_or(PeerAnswer::Silent)
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Role;
    use evenkeel_config::Secret;

    use super::*;

    #[tokio::test]
    async fn only_the_listed_key_can_say_that_it_never_joined() {
        let [own, listed, other] = ["own", "listed", "other"].map(|name| NodeKey::derive(&Secret::new("site"), name));
        let node_api = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
        let peer =
            |key: &NodeKey| Peer { name: "n2".into(), role: Role::Controller, node_api, key: key.digest().unwrap() };
        assert_eq!(ask(&own, &peer(&listed)).await, PeerAnswer::Silent);
        let waiting = Waiting::at(node_api, &listed).await.unwrap();
        assert_eq!(ask(&own, &peer(&listed)).await, PeerAnswer::NeverJoined);
        assert_eq!(ask(&own, &peer(&other)).await, PeerAnswer::IsNode);
        waiting.hear_of_cluster();
        assert_eq!(ask(&own, &peer(&listed)).await, PeerAnswer::HasHeardOfCluster);
    }
}
