//! Moves nodes through their phases and through rollouts, and keeps their etcd members filled.
//!
//! Every serving controller runs this, and the one with the lease does the work.

pub mod faults;
pub mod lease;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use evenkeel_api::{
    membership::{Member, Membership, Phase},
    status::Progress,
};
use evenkeel_plan::{
    etcd::members::{Policy, has_work as etcd_has_work, voting_auxiliaries},
    membership::departure,
    rollout::advance,
};
use tracing::info;

pub use self::lease::Lease;
use super::reconciler::{Fault, Reconciler, Report};
use crate::{
    clients::cluster_store::ClusterStore,
    etcd::members::{self, survey::in_time},
    membership::actions,
    rollout::coordinator,
    unix_time,
};

/// How soon a wait is looked at again, if the membership does not change first.
pub const RETRY_AFTER: Duration = Duration::from_millis(200);
pub const IDLE_FOR: Duration = Duration::from_secs(30);
/// How often the host of the auxiliary members asks whether one of them leads.
const ASK_AUXILIARIES_EVERY: Duration = Duration::from_secs(2);

pub struct Leader(pub ClusterStore);

impl Reconciler for Leader {
    type Input = ();
    type Output = ();
    const DOING: &'static str = "seeing to the cluster's members";
    /// Each run waits for work by itself.
    const EVERY: Duration = Duration::ZERO;
    const RETRIES_WITHIN: Duration = Duration::from_secs(1);

    async fn run(&mut self, (): &(), report: &Report<'_, ()>) -> Result<(), Fault> {
        let cluster_store = &self.0;
        let membership = cluster_store.membership().await?;
        let me = cluster_store.store_context()?.node_id.clone();
        report(Progress::Done(()));
        if !is_called_for(cluster_store, &membership).await? {
            cluster_store.faults().forget_all();
            prune(cluster_store, &membership).await?;
            cluster_store.newer_than(membership.revision, rest_for(&membership, &me)).await;
        } else if let Some(lease) = take_lease(cluster_store, &me).await?.map(Arc::new) {
            tokio::select! {
                () = members::tend(cluster_store, &lease) => {}
                () = actions::tend(cluster_store) => {}
                () = coordinator::tend(cluster_store, &me) => {}
                () = lease.keep() => {}
                () = until_relieved(cluster_store, &me) => {}
            }
        } else {
            cluster_store.newer_than(membership.revision, RETRY_AFTER * 2).await;
        }
        Ok(())
    }
}

async fn take_lease(cluster_store: &ClusterStore, me: &str) -> Result<Option<Lease>> {
    let taken = Lease::take(cluster_store, me).await;
    match &taken {
        // What is left is from an earlier time as the leader.
        Ok(_) => cluster_store.faults().forget_all(),
        Err(error) => cluster_store.faults().set("take the leader's lease", error),
    }
    taken
}

async fn is_called_for(cluster_store: &ClusterStore, membership: &Membership) -> Result<bool> {
    let store_context = cluster_store.store_context()?;
    // A controller that is leaving would cut the ground from under its own work. One that has yet to follow a
    // recovery can read the new membership, and still has the old etcd.
    if membership.epoch != store_context.epoch
        || membership.members.get(&store_context.node_id).is_none_or(|me| me.phase != Phase::Member)
    {
        return Ok(false);
    }
    if departure::has_work(membership)
        || advance::has_work(membership)
        || etcd_has_work(membership, &Policy::of(&store_context.cluster))
    {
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

fn own_auxiliaries(membership: &Membership, me: &str) -> Vec<SocketAddr> {
    let own = voting_auxiliaries(membership).filter(|(member, ..)| member.id == me);
    own.map(|(.., etcd_member)| etcd_member.sockets.client).collect()
}

/// An election leaves no trace in the membership.
fn rest_for(membership: &Membership, me: &str) -> Duration {
    if own_auxiliaries(membership, me).is_empty() { IDLE_FOR } else { ASK_AUXILIARIES_EVERY }
}

async fn until_relieved(cluster_store: &ClusterStore, me: &str) {
    loop {
        match cluster_store.membership().await {
            Ok(membership) if !is_called_for(cluster_store, &membership).await.unwrap_or(false) => return,
            Ok(membership) => cluster_store.newer_than(membership.revision, rest_for(&membership, me)).await,
            // The lease runs out if this lasts.
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
    }
}

async fn prune(cluster_store: &ClusterStore, membership: &Membership) -> Result<()> {
    let prune = |membership: &mut Membership| departure::prune(membership, unix_time());
    if membership.epoch == cluster_store.store_context()?.epoch && !prune(&mut membership.clone()).is_empty() {
        for name in change(cluster_store, prune).await? {
            info!("forgot the removed node {name}, whose certificates have expired");
        }
    }
    Ok(())
}

pub async fn change<T>(cluster_store: &ClusterStore, edit: impl FnMut(&mut Membership) -> T) -> Result<T> {
    cluster_store.update(edit).await
}

/// Records why a node waits, if that is news and the node is still where `member` shows it.
pub async fn note_wait(cluster_store: &ClusterStore, member: &Member, waiting: Option<String>) -> Result<()> {
    if member.waiting == waiting {
        return Ok(());
    }
    let is_there = |now: &&mut Member| (now.phase, now.maintenance) == (member.phase, member.maintenance);
    let note = |membership: &mut Membership| {
        membership.members.get_mut(&member.id).filter(is_there).map(|now| now.waiting.clone_from(&waiting))
    };
    if let (Some(()), Some(why)) = (change(cluster_store, note).await?, &waiting) {
        info!("{}: {why}", member.identity.name);
    }
    Ok(())
}
