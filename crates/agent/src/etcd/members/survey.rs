//! Asks etcd who its members are, and each of them how it is.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_api::membership::{Member, Membership};
use evenkeel_config::EtcdCluster;
use evenkeel_plan::{
    etcd::members::{self, MemberList, Peer},
    membership::departure,
};
use futures::{
    FutureExt,
    future::{join_all, select_ok},
};
use tokio::time::timeout;

use crate::clients::{
    cluster_store::ClusterStore,
    etcd::{Etcd, api::Member as ListedMember},
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(2);

pub struct Survey {
    /// Its durations are zero: one observation cannot tell them.
    pub member_list: MemberList,
    /// A client for each member that answered at all, healthy or not.
    pub answering: BTreeMap<u64, Etcd>,
}

impl Survey {
    /// Fails without a quorum. It is newer than `membership`, so a member that it lacks is really gone.
    pub async fn proven(cluster_store: &ClusterStore, membership: &Membership, cluster: EtcdCluster) -> Result<Self> {
        let clients = cluster_store.clients().get()?;
        let list = async |(address, id): (SocketAddr, Option<String>)| {
            let listed = clients.member_of(cluster, address)?.members().await?;
            let answerer = listed.header.map(|header| format!("{:x}", header.member_id));
            // It may be of the cluster as it was before a recovery, whose list would show every member as gone.
            ensure!(
                id.is_none() || id == answerer,
                "the {cluster} at {address} is not the member that the membership names"
            );
            Ok(listed.members)
        };
        let endpoints = members::list_endpoints(membership, cluster);
        ensure!(!endpoints.is_empty(), "the membership names no voter of {cluster}");
        let (listed, _) = in_time(select_ok(endpoints.into_iter().map(|endpoint| list(endpoint).boxed()))).await?;
        Ok(Self::of(cluster_store, MemberList::new(cluster, true, Vec::new()), listed).await)
    }

    /// The members of the main etcd, and of each of this controller's datastores that has a quorum.
    pub async fn clusters_of(
        cluster_store: &ClusterStore,
        membership: &Membership,
        member: &Member,
    ) -> Result<Vec<MemberList>> {
        let surveys = departure::clusters_of(member).map(|cluster| Self::proven(cluster_store, membership, cluster));
        let mut surveys = join_all(surveys.collect::<Vec<_>>()).await.into_iter();
        let main = surveys.next().transpose()?;
        Ok(main.into_iter().chain(surveys.flatten()).map(|survey| survey.member_list).collect())
    }

    /// One member's own view of the main etcd, which needs no quorum. It is for display, and must never be acted on.
    pub async fn believed(cluster_store: &ClusterStore) -> Result<Self> {
        let listed = in_time(cluster_store.clients().get()?.etcd()?.believed_members()).await?;
        Ok(Self::of(cluster_store, MemberList::new(EtcdCluster::Main, false, Vec::new()), listed.members).await)
    }

    async fn of(cluster_store: &ClusterStore, member_list: MemberList, listed: Vec<ListedMember>) -> Self {
        let answers = join_all(listed.iter().map(|member| ask(cluster_store, member_list.cluster, member))).await;
        let mut survey = Self { member_list, answering: BTreeMap::new() };
        for (member, answer) in listed.into_iter().zip(answers) {
            let answer = answer.ok();
            let healthy = answer.as_ref().filter(|answer| answer.is_healthy);
            survey.member_list.peers.push(Peer {
                id: member.id,
                name: member.name,
                peer_urls: member.peer_urls,
                voter: !member.is_learner,
                leader: healthy.is_some_and(|answer| answer.is_leader),
                silence: if healthy.is_some() { None } else { Some(Duration::ZERO) },
                known_for: Duration::ZERO,
            });
            survey.answering.extend(answer.map(|answer| (member.id, answer.etcd)));
        }
        survey
    }
}

struct Answer {
    etcd: Etcd,
    is_healthy: bool,
    is_leader: bool,
}

async fn ask(cluster_store: &ClusterStore, cluster: EtcdCluster, member: &ListedMember) -> Result<Answer> {
    let address = |url: &String| url.strip_prefix("https://")?.parse::<SocketAddr>().ok();
    let address = member.client_urls.iter().filter_map(address).min_by_key(|address| address.ip().is_loopback());
    let etcd = cluster_store.clients().get()?.member_of(cluster, address.context("it has not started")?)?;
    let status = in_time(async { Ok(etcd.status().await?) }).await?;
    ensure!(status.header.is_some_and(|header| header.member_id == member.id), "another member answers in its place");
    // A learner serves no linearizable read.
    let is_healthy = status.leader != 0 && (member.is_learner || in_time(etcd.prove_quorum()).await.is_ok());
    Ok(Answer { etcd, is_healthy, is_leader: status.leader == member.id })
}

pub async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(ANSWERS_WITHIN, call).await.map_err(|_| anyhow!("etcd does not answer in time"))?
}
