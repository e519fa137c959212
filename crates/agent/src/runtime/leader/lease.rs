//! The etcd lease that makes one controller the leader, and lets another take over when that one dies.

use std::time::{Duration, Instant};

use anyhow::Result;
use evenkeel_api::record::Write;
use serde_json::{Value, json};
use tokio::{runtime::Handle, time::sleep};

use crate::{
    clients::{cluster_store::ClusterStore, etcd::Etcd},
    etcd::members::survey::in_time,
};

const KEY: &str = "/evenkeel/steward/holder";
const LIFETIME: Duration = Duration::from_secs(10);
const REFRESH_EVERY: Duration = Duration::from_secs(2);

pub struct Lease {
    cluster_store: ClusterStore,
    id: i64,
}

impl Lease {
    /// Absent: another controller holds it.
    pub async fn take(cluster_store: &ClusterStore, me: &str) -> Result<Option<Self>> {
        Self::take_at(cluster_store, KEY, me).await
    }

    /// The node ID of the leader, if there is one.
    pub async fn holder(cluster_store: &ClusterStore) -> Result<Option<String>> {
        let entry = in_time(cluster_store.etcd()?.one(KEY)).await?.remove(KEY);
        Ok(entry.and_then(|entry| node_in(&entry.value)))
    }

    /// The same for another duty than the leader's.
    pub async fn take_at(cluster_store: &ClusterStore, key: &str, me: &str) -> Result<Option<Self>> {
        let etcd = cluster_store.etcd()?;
        let holder = in_time(etcd.one(key)).await?.remove(key);
        // One that names this node was left by its last agent, and need not be waited out.
        if holder.as_ref().is_some_and(|holder| node_in(&holder.value).as_deref() != Some(me)) {
            return Ok(None);
        }
        let lease = Self { cluster_store: cluster_store.clone(), id: in_time(etcd.grant_lease(LIFETIME)).await? };
        let claim = Write {
            key: key.into(),
            seen_revision: holder.map_or(0, |holder| holder.revision),
            value: Some(json!({"version": 1, "node": me}).to_string().into()),
        };
        Ok(in_time(etcd.commit_leased(vec![claim], lease.id)).await?.then_some(lease))
    }

    /// Returns when the lease is lost, or may be.
    pub async fn keep(&self) {
        let mut refreshed = Instant::now();
        loop {
            sleep(REFRESH_EVERY).await;
            let asked = Instant::now();
            match self.refresh().await {
                Ok(true) => refreshed = asked,
                Err(_) if refreshed.elapsed() + REFRESH_EVERY < LIFETIME => {}
                _ => return,
            }
        }
    }

    /// True: no other controller becomes the leader for most of `LIFETIME`.
    pub async fn refresh(&self) -> Result<bool> {
        self.refresh_at(&self.cluster_store.etcd()?).await
    }

    /// A follower passes this on to the leader's peer URL, and so fails while that is outdated.
    pub async fn refresh_at(&self, member: &Etcd) -> Result<bool> {
        in_time(member.refresh_lease(self.id)).await
    }
}

fn node_in(entry: &[u8]) -> Option<String> {
    serde_json::from_slice::<Value>(entry).ok()?["node"].as_str().map(String::from)
}

impl Drop for Lease {
    /// If giving it up fails, it runs out by itself.
    fn drop(&mut self) {
        if let (Ok(etcd), Ok(runtime), id) = (self.cluster_store.etcd(), Handle::try_current(), self.id) {
            runtime.spawn(async move { in_time(etcd.revoke_lease(id)).await });
        }
    }
}
