//! Answers requests to remove a node or to change its maintenance, and lists etcd's members. Any serving controller
//! can do this, with or without the leader's lease.

use anyhow::Result;
use evenkeel_api::{
    membership::{Member, Membership},
    node_api::{EtcdMemberInfo, NodeRequest, Outcome, Refusal},
};
use evenkeel_config::EtcdCluster;
use evenkeel_plan::{etcd::members::Peer, membership::departure};
use evenkeel_transport::Refuse;
use tracing::info;

use crate::{clients::cluster_store::ClusterStore, etcd::members::survey::Survey};

pub async fn node_request(
    cluster_store: &ClusterStore,
    requester: &Member,
    request: NodeRequest,
) -> Result<Outcome, Refuse> {
    let membership = cluster_store.membership().await?;
    let mut etcd = Vec::new();
    if departure::needs_etcd(&request, &membership)
        && let Some(leaver) = membership.named(&request.node)
    {
        etcd = Survey::clusters_of(cluster_store, &membership, leaver).await?;
        // A voter that was slow once is no reason to refuse, so ask again first.
        let is_whole = etcd.len() == departure::clusters_of(leaver).count()
            && etcd.iter().all(|etcd| etcd.voters().all(Peer::is_healthy));
        if !is_whole && departure::grant(&request, &etcd, &mut Membership::clone(&membership)).is_err() {
            etcd = Survey::clusters_of(cluster_store, &membership, leaver).await?;
        }
    }
    let mut is_new = false;
    let outcome = cluster_store
        .change_for(requester, |membership| {
            let before = membership.members.clone();
            let outcome = departure::grant(&request, &etcd, membership);
            is_new = membership.members != before;
            outcome
        })
        .await?;
    if is_new {
        info!("{}: asked {}", request.node, departure::describe(request.change));
    }
    Ok(outcome)
}

/// Why nothing can be changed, if that is because voters are down.
pub async fn without_quorum(cluster_store: &ClusterStore) -> Option<Refusal> {
    let Survey { member_list, answering } = Survey::believed(cluster_store).await.ok()?;
    let silent: Vec<_> =
        member_list.voters().filter(|voter| !answering.contains_key(&voter.id)).map(Peer::label).collect();
    departure::without_quorum(member_list.voters().count(), &silent)
}

/// Without a quorum it gives this controller's own view, in which no member is healthy.
pub async fn etcd_members(cluster_store: &ClusterStore) -> Result<Vec<EtcdMemberInfo>> {
    let proven =
        async { Survey::proven(cluster_store, &*cluster_store.membership().await?, EtcdCluster::Main).await }.await;
    let survey = match proven {
        Ok(survey) => survey,
        Err(error) => Survey::believed(cluster_store).await.map_err(|_| error)?,
    };
    let describe = |peer: &Peer| EtcdMemberInfo {
        name: peer.name.clone(),
        id: peer.hex_id(),
        voter: peer.voter,
        leader: peer.leader,
        healthy: peer.is_healthy(),
    };
    let mut members: Vec<_> = survey.member_list.peers.iter().map(describe).collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(members)
}
