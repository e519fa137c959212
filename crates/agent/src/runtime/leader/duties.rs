//! What the leader does. A new duty is added to [`all`].

use std::sync::Arc;

use anyhow::Result;
use evenkeel_api::membership::Membership;
use evenkeel_plan::{
    etcd::members::{Policy, has_work},
    membership::departure,
    rollout::advance,
};
use futures::{FutureExt, future::BoxFuture};

use super::cluster::{Cluster, own_auxiliaries};
use crate::{
    clients::cluster_store::ClusterStore,
    etcd::members::{self, survey::in_time},
    membership::actions,
    rollout::coordinator,
};

/// The lease is held while any duty has work, and then all of them run, because one's work can be another's too.
pub struct Duty<C: Cluster> {
    pub name: &'static str,
    pub has_work: for<'a> fn(&'a C, &'a Membership) -> BoxFuture<'a, Result<bool>>,
    /// Runs until it is dropped. What it notes in the [`Faults`](super::faults::Faults) fails the condition `leader`.
    pub run: for<'a> fn(&'a Term<'a, C>) -> BoxFuture<'a, ()>,
}

/// One period as the leader.
pub struct Term<'a, C: Cluster> {
    pub cluster: &'a C,
    pub node_id: &'a str,
    pub lease: Arc<C::Lease>,
}

/// They are asked for work in this order, so one that must ask etcd comes last.
pub fn all() -> Vec<Duty<ClusterStore>> {
    vec![
        Duty::<ClusterStore> {
            name: "node-actions",
            has_work: |_, membership| async { Ok(departure::has_work(membership)) }.boxed(),
            run: |term| actions::run(term.cluster).boxed(),
        },
        Duty::<ClusterStore> {
            name: "rollout",
            has_work: |_, membership| async { Ok(advance::has_work(membership)) }.boxed(),
            run: |term| coordinator::run(term.cluster, term.node_id).boxed(),
        },
        Duty::<ClusterStore> {
            name: "etcd-members",
            has_work: |cluster_store, membership| etcd_members_have_work(cluster_store, membership).boxed(),
            run: |term| members::run(term.cluster, &term.lease).boxed(),
        },
    ]
}

/// An auxiliary member that has become etcd's leader is work too, and only the node that runs it asks about that.
async fn etcd_members_have_work(cluster_store: &ClusterStore, membership: &Membership) -> Result<bool> {
    let store_context = cluster_store.store_context()?;
    if has_work(membership, &Policy::of(&store_context.cluster)) {
        return Ok(true);
    }
    for address in own_auxiliaries(membership, &store_context.node_id) {
        let etcd = cluster_store.clients().get()?.etcd_at(address)?;
        let status = in_time(async { Ok(etcd.status().await?) }).await;
        if status.is_ok_and(|status| status.header.is_some_and(|header| header.member_id == status.leader)) {
            return Ok(true);
        }
    }
    Ok(false)
}
