//! What the leader's loop needs of etcd, as a trait so that tests can run the loop without one.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use evenkeel_api::membership::{Membership, Phase};
use evenkeel_plan::{etcd::members, membership::departure};
use tracing::info;

use super::{Lease, faults::Faults};
use crate::{clients::cluster_store::ClusterStore, unix_time};

pub trait Cluster: Send + Sync + 'static {
    /// Dropping it gives it up.
    type Lease: Send + Sync;

    fn node_id(&self) -> Result<String>;
    fn faults(&self) -> &Faults;
    fn may_lead(&self, membership: &Membership) -> Result<bool>;
    fn membership(&self) -> impl Future<Output = Result<Arc<Membership>>> + Send;
    /// Returns once the membership is newer than `revision`, or after `timeout`.
    fn newer_than(&self, revision: i64, timeout: Duration) -> impl Future<Output = ()> + Send;
    /// Forgets removed nodes whose certificates have expired. It needs no lease.
    fn prune(&self, membership: &Membership) -> impl Future<Output = Result<()>> + Send;
    /// Absent: another controller holds it.
    fn take_lease(&self, node_id: &str) -> impl Future<Output = Result<Option<Self::Lease>>> + Send;
    /// Returns when the lease is lost, or may be.
    fn keep_lease(&self, lease: &Self::Lease) -> impl Future<Output = ()> + Send;
}

impl Cluster for ClusterStore {
    type Lease = Lease;

    fn node_id(&self) -> Result<String> {
        Ok(self.store_context()?.node_id.clone())
    }

    fn faults(&self) -> &Faults {
        ClusterStore::faults(self)
    }

    /// A controller that is leaving would remove the etcd member that it works through. One that has yet to follow a
    /// recovery can read the new membership, and still has the old etcd.
    fn may_lead(&self, membership: &Membership) -> Result<bool> {
        let store_context = self.store_context()?;
        let is_member = membership.members.get(&store_context.node_id).is_some_and(|me| me.phase == Phase::Member);
        Ok(is_member && membership.epoch == store_context.epoch)
    }

    async fn membership(&self) -> Result<Arc<Membership>> {
        ClusterStore::membership(self).await
    }

    async fn newer_than(&self, revision: i64, timeout: Duration) {
        ClusterStore::newer_than(self, revision, timeout).await;
    }

    async fn prune(&self, membership: &Membership) -> Result<()> {
        let prune = |membership: &mut Membership| departure::prune(membership, unix_time());
        if membership.epoch == self.store_context()?.epoch && !prune(&mut membership.clone()).is_empty() {
            for name in self.update(prune).await? {
                info!("forgot the removed node {name}, whose certificates have expired");
            }
        }
        Ok(())
    }

    async fn take_lease(&self, node_id: &str) -> Result<Option<Lease>> {
        Lease::take(self, node_id).await
    }

    async fn keep_lease(&self, lease: &Lease) {
        lease.keep().await;
    }
}

/// The client addresses of the voting auxiliary etcd members that this node runs.
pub(super) fn own_auxiliaries(membership: &Membership, node_id: &str) -> Vec<SocketAddr> {
    let own = members::voting_auxiliaries(membership).filter(|(member, ..)| member.id == node_id);
    own.map(|(.., etcd_member)| etcd_member.sockets.client).collect()
}
