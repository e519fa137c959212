//! The etcd lease that makes one controller the leader, and lets another take over when that one dies.

use std::time::Duration;

use anyhow::Result;
use evenkeel_api::record::Write;
use serde_json::{Value, json};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};

use crate::{
    clients::{cluster_store::ClusterStore, etcd::Etcd},
    etcd::members::survey::in_time,
};

/// Agents of every version must agree on it.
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

    /// As `take`, for a lease other than the leader's, such as an add-on's.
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
        keep_refreshing(|| self.refresh()).await;
    }

    /// True: no other controller becomes the leader for most of `LIFETIME`.
    pub async fn refresh(&self) -> Result<bool> {
        self.refresh_at(&self.cluster_store.etcd()?).await
    }

    /// An etcd follower forwards this to the Raft leader's peer URL, and so fails while that is outdated.
    pub async fn refresh_at(&self, member: &Etcd) -> Result<bool> {
        in_time(member.refresh_lease(self.id)).await
    }
}

async fn keep_refreshing<F: Future<Output = Result<bool>>>(mut refresh: impl FnMut() -> F) {
    let mut refreshed_at = Instant::now();
    loop {
        sleep(REFRESH_EVERY).await;
        let asked_at = Instant::now();
        match refresh().await {
            Ok(true) => refreshed_at = asked_at,
            // The next try would still come before the lease expires.
            Err(_) if refreshed_at.elapsed() + REFRESH_EVERY < LIFETIME => {}
            _ => return,
        }
    }
}

fn node_in(entry: &[u8]) -> Option<String> {
    serde_json::from_slice::<Value>(entry).ok()?["node"].as_str().map(String::from)
}

impl Drop for Lease {
    /// If giving it up fails, it runs out by itself.
    fn drop(&mut self) {
        let id = self.id;
        if let (Ok(etcd), Ok(runtime)) = (self.cluster_store.etcd(), Handle::try_current()) {
            runtime.spawn(async move { in_time(etcd.revoke_lease(id)).await });
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    /// How long a lease is kept if etcd answers the nth refresh with `answer(n)`, where it is kept for at most an hour.
    async fn kept_for(answer: fn(u32) -> Result<bool>) -> Duration {
        let began = Instant::now();
        let mut refreshes = 0;
        let refresh = || {
            refreshes += 1;
            std::future::ready(answer(refreshes))
        };
        let _ = tokio::time::timeout(Duration::from_secs(3600), keep_refreshing(refresh)).await;
        began.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_etcd_no_longer_knows_is_given_up_at_once() {
        assert_eq!(kept_for(|refresh| Ok(refresh < 3)).await, 3 * REFRESH_EVERY);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_cannot_be_refreshed_is_given_up_before_it_expires() {
        let kept = kept_for(|refresh| if refresh == 1 { Ok(true) } else { bail!("no quorum") }).await;
        assert_eq!(kept - REFRESH_EVERY, LIFETIME - REFRESH_EVERY);
    }

    #[tokio::test(start_paused = true)]
    async fn a_few_failed_refreshes_do_not_cost_the_lease() {
        let kept = kept_for(|refresh| if refresh % 4 == 0 { Ok(true) } else { bail!("electing") }).await;
        assert_eq!(kept, Duration::from_secs(3600));
    }
}
