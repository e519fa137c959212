//! Asks etcd who its members are, and each of them how it is.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_plan::{
    membership::{Membership, Peer},
    roster::{Phase, Roster},
};
use futures::future::{join_all, select_ok};
use tokio::time::timeout;

use crate::{
    cluster::Office,
    etcd::{Etcd, ListedMember},
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(2);

pub struct Survey {
    /// Its durations are zero: one look cannot tell them.
    pub membership: Membership,
    /// A client for each member that answered at all, healthy or not.
    pub answering: BTreeMap<u64, Etcd>,
}

impl Survey {
    /// Fails without a quorum. It is newer than `roster`, so a seat that it lacks is truly gone.
    pub async fn proven(office: &Office, roster: &Roster) -> Result<Self> {
        let voters =
            roster.controllers().into_iter().filter(|member| (Phase::Member..Phase::Expelled).contains(&member.phase));
        let clients = office.clients().get()?;
        let addresses = voters.filter_map(|member| member.profile.endpoints.control_plane);
        let voters = addresses.map(|endpoints| clients.etcd_at(endpoints.etcd)).collect::<Result<Vec<_>>>()?;
        ensure!(!voters.is_empty(), "the roster names no controller");
        let (listed, _) = in_time(select_ok(voters.iter().map(|etcd| Box::pin(etcd.members())))).await?;
        Ok(Self::of(office, listed.members).await)
    }

    /// Goes by what one member believes. It is for showing, never for acting on.
    pub async fn believed(office: &Office) -> Result<Self> {
        let listed = in_time(office.clients().get()?.etcd()?.believed_members()).await?;
        Ok(Self::of(office, listed.members).await)
    }

    async fn of(office: &Office, listed: Vec<ListedMember>) -> Self {
        let answers = join_all(listed.iter().map(|member| ask(office, member))).await;
        let mut survey = Self { membership: Membership::default(), answering: BTreeMap::new() };
        for (member, answer) in listed.into_iter().zip(answers) {
            let answer = answer.ok();
            let healthy = answer.as_ref().filter(|answer| answer.is_healthy);
            survey.membership.peers.push(Peer {
                id: member.id,
                name: member.name,
                peer_urls: member.peer_urls,
                voter: !member.is_learner,
                leader: healthy.is_some_and(|answer| answer.leads),
                silence: healthy.is_none().then_some(Duration::ZERO),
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
    leads: bool,
}

async fn ask(office: &Office, member: &ListedMember) -> Result<Answer> {
    let address = |url: &String| url.strip_prefix("https://")?.parse::<SocketAddr>().ok();
    let address = member.client_urls.iter().filter_map(address).min_by_key(|address| address.ip().is_loopback());
    let etcd = office.clients().get()?.etcd_at(address.context("it has not started")?)?;
    let status = in_time(async { Ok(etcd.status().await?) }).await?;
    ensure!(status.header.is_some_and(|header| header.member_id == member.id), "another member answers in its place");
    // A learner serves no linearizable read.
    let is_healthy = status.leader != 0 && (member.is_learner || in_time(etcd.prove_quorum()).await.is_ok());
    Ok(Answer { etcd, is_healthy, leads: status.leader == member.id })
}

pub async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(ANSWERS_WITHIN, call).await.map_err(|_| anyhow!("etcd does not answer in time"))?
}
