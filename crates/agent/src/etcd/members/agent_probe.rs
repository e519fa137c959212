//! Keeps asking a node's agent whether it is there, so that no decision has to wait for a dead one.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::{
    membership::Member,
    node_api::{ETCD_BACKENDS, STATUS},
};
use evenkeel_transport::Client;
use serde::de::IgnoredAny;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{clients::cluster_store::ClusterStore, runtime::leader::RETRY_AFTER};

const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
const ASK_EVERY: Duration = Duration::from_secs(1);

pub struct AgentProbe {
    client: Client,
    silent_since: watch::Receiver<Option<Instant>>,
    /// Stops the probe when dropped.
    _task: JoinSet<()>,
}

impl AgentProbe {
    pub fn start(cluster_store: &ClusterStore, member: &Member) -> Result<Self> {
        let client =
            Client::to_node(&cluster_store.store_context()?.key, member.key, member.profile.endpoints.node_api)?;
        let (silence, silent_since) = watch::channel(Some(Instant::now()));
        let probing = client.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            loop {
                let asked = Instant::now();
                // A refusal counts as an answer, as it too comes only from the holder of the node's key.
                let answer = timeout(ANSWERS_WITHIN, probing.get::<IgnoredAny>(STATUS)).await;
                if answer.is_ok_and(|answer| answer.err().is_none_or(|error| error.code().is_some())) {
                    silence.send_replace(None);
                    sleep(ASK_EVERY).await;
                } else {
                    let since = silence.borrow().unwrap_or(asked);
                    silence.send_replace(Some(since));
                    sleep((RETRY_AFTER + since.elapsed() / 10).min(ASK_EVERY)).await;
                }
            }
        });
        Ok(Self { client, silent_since, _task: task })
    }

    /// The addresses of etcd that a controller's balancer may use, if it says.
    pub async fn etcd_backends(&self) -> Option<Vec<SocketAddr>> {
        timeout(ANSWERS_WITHIN, self.client.get(ETCD_BACKENDS)).await.ok()?.ok()
    }

    /// Absent: it answers.
    pub fn silence(&self) -> Option<Duration> {
        self.silent_since.borrow().map(|since| since.elapsed())
    }
}
