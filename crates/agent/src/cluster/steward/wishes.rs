//! The steward's part in the node API. Any serving controller can do this, with or without the lease.

use anyhow::Result;
use evenkeel_config::EtcdCluster;
use evenkeel_plan::{
    departure,
    membership::Peer,
    node_api::{EtcdMember, Outcome, Refusal, Wish},
    roster::{Member, Roster},
};
use evenkeel_wire::Refuse;
use tracing::info;

use super::survey::Survey;
use crate::cluster::Office;

pub async fn wish(office: &Office, asker: &Member, wish: Wish) -> Result<Outcome, Refuse> {
    let roster = office.roster().await?;
    let mut etcd = Vec::new();
    if let Some(leaver) = roster.named(&wish.node).filter(|_| departure::needs_etcd(&wish, &roster)) {
        etcd = Survey::clusters_of(office, &roster, leaver).await?;
        // A voter that was slow once is no ground for a refusal.
        let is_whole = etcd.len() == departure::clusters_of(leaver).count()
            && etcd.iter().all(|etcd| etcd.voters().all(Peer::is_healthy));
        if !is_whole && departure::grant(&wish, &etcd, &mut Roster::clone(&roster)).is_err() {
            etcd = Survey::clusters_of(office, &roster, leaver).await?;
        }
    }
    let mut is_new = false;
    let outcome = office
        .change_for(asker, |roster| {
            let before = roster.members.clone();
            let outcome = departure::grant(&wish, &etcd, roster);
            is_new = roster.members != before;
            outcome
        })
        .await?;
    if is_new {
        info!("{}: asked {}", wish.node, departure::describe(wish.change));
    }
    Ok(outcome)
}

/// Why nothing can be changed, if that is because voters are down.
pub async fn without_quorum(office: &Office) -> Option<Refusal> {
    let Survey { membership, answering } = Survey::believed(office).await.ok()?;
    let silent: Vec<_> =
        membership.voters().filter(|voter| !answering.contains_key(&voter.id)).map(Peer::label).collect();
    departure::without_quorum(membership.voters().count(), &silent)
}

/// Without a quorum it gives this controller's own view, in which no member is healthy.
pub async fn etcd_members(office: &Office) -> Result<Vec<EtcdMember>> {
    let proven = async { Survey::proven(office, &*office.roster().await?, EtcdCluster::Main).await }.await;
    let survey = match proven {
        Ok(survey) => survey,
        Err(error) => Survey::believed(office).await.map_err(|_| error)?,
    };
    let describe = |peer: &Peer| EtcdMember {
        name: peer.name.clone(),
        id: peer.hex_id(),
        voter: peer.voter,
        leader: peer.leader,
        healthy: peer.is_healthy(),
    };
    let mut members: Vec<_> = survey.membership.peers.iter().map(describe).collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(members)
}
