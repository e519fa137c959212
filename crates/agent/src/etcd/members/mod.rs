//! Runs the leader's passes over etcd's members, and does the I/O that they ask for.

pub mod agent_probe;
pub mod survey;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::membership::{Member, Membership, Phase, Role};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_plan::etcd::{
    health::Hashes,
    members::{self, Agent, ClusterIo, Executor, MemberList, MembershipChange, PassOutcome, Peer, Policy, Reconfigure},
};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use self::{agent_probe::AgentProbe, survey::Survey};
use super::health::probes;
use crate::{
    clients::{cluster_store::ClusterStore, etcd::Etcd},
    runtime::leader::{self, RETRY_AFTER, lease::Lease},
    unix_time,
};

/// Ends well before the lease that was refreshed for the call.
const RECONFIGURE_TIMEOUT: Duration = Duration::from_secs(6);
/// A wait can last for days, as in maintenance, and is then checked only this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Runs until it is dropped.
pub async fn run(cluster_store: &ClusterStore, lease: &Arc<Lease>) {
    let began = Instant::now();
    let mut io = LeaderIo {
        cluster_store,
        lease,
        began,
        agent_probes: BTreeMap::new(),
        clients: BTreeMap::new(),
        revision: 0,
        revision_since: began,
    };
    let mut executor = Executor::default();
    loop {
        if cluster_store.faults().note("update etcd's members", io.run_pass(&mut executor).await).is_none() {
            sleep(RETRY_AFTER).await;
        }
    }
}

/// Lives for as long as this controller holds the lease.
struct LeaderIo<'a> {
    cluster_store: &'a ClusterStore,
    lease: &'a Arc<Lease>,
    began: Instant,
    /// By node ID and address.
    agent_probes: BTreeMap<(String, SocketAddr), AgentProbe>,
    /// For the members that have answered in this pass, by cluster and member ID.
    clients: BTreeMap<(EtcdCluster, u64), Etcd>,
    /// The membership's revision at the last wait.
    revision: i64,
    revision_since: Instant,
}

impl LeaderIo<'_> {
    async fn run_pass(&mut self, executor: &mut Executor) -> Result<()> {
        let store_context = self.cluster_store.store_context()?;
        let membership = self.cluster_store.membership().await?;
        ensure!(membership.epoch == store_context.epoch, "the membership is of another epoch than this node");
        let outcome = executor.pass(self, &membership, &Policy::of(&store_context.cluster)).await;
        self.clients.clear();
        match outcome? {
            PassOutcome::Acted { node, action } => info!("{node}: {action}"),
            PassOutcome::Outdated => debug!(revision = membership.revision, "a step was dropped, as it is outdated"),
            PassOutcome::Waiting => {
                if self.revision != membership.revision {
                    self.revision = membership.revision;
                    self.revision_since = Instant::now();
                }
                // The longer nothing has changed, the less often etcd is asked.
                let pause = (self.revision_since.elapsed() / 50).clamp(RETRY_AFTER, LONGEST_PAUSE);
                self.cluster_store.newer_than(membership.revision, pause).await;
            }
        }
        Ok(())
    }

    fn etcd_leader(&self, cluster: EtcdCluster, id: u64) -> Result<&Etcd> {
        self.clients.get(&(cluster, id)).context("etcd's leader does not answer")
    }
}

impl ClusterIo for LeaderIo<'_> {
    type Error = anyhow::Error;

    fn clock(&self) -> Duration {
        self.began.elapsed()
    }

    fn unix_time(&self) -> i64 {
        unix_time()
    }

    async fn probe_agents(&mut self, membership: &Membership, nodes: &[&Member]) -> Result<BTreeMap<String, Agent>> {
        let mut earlier = std::mem::take(&mut self.agent_probes);
        for member in nodes {
            let key = (member.id.clone(), member.profile.endpoints.node_api);
            let agent_probe = earlier.remove(&key).map_or_else(|| AgentProbe::start(self.cluster_store, member), Ok)?;
            self.agent_probes.insert(key, agent_probe);
        }
        let balancers_matter = members::depends_on_balancers(membership);
        let mut requests = Vec::new();
        for ((id, _), agent_probe) in &self.agent_probes {
            let silence = agent_probe.silence();
            let is_controller = membership
                .members
                .get(id)
                .is_some_and(|member| member.role == Role::Controller && member.phase < Phase::Departing);
            let is_asked = balancers_matter && is_controller && silence.is_none();
            requests.push(async move {
                let sends_to = if is_asked { agent_probe.etcd_backends().await } else { None };
                (id.clone(), Agent { silence, sends_to })
            });
        }
        Ok(join_all(requests).await.into_iter().collect())
    }

    async fn list_members(&mut self, membership: &Membership, clusters: &[EtcdCluster]) -> Vec<Result<MemberList>> {
        let surveys: Vec<_> =
            clusters.iter().map(|cluster| Survey::proven(self.cluster_store, membership, *cluster)).collect();
        let surveys = join_all(surveys).await;
        for Survey { member_list, answering } in surveys.iter().flatten() {
            self.clients.extend(answering.iter().map(|(id, etcd)| ((member_list.cluster, *id), etcd.clone())));
        }
        surveys.into_iter().map(|survey| Ok(survey?.member_list)).collect()
    }

    async fn hash_voters(&mut self, etcd: &MemberList) -> Hashes {
        let clients = etcd.voters().filter_map(|voter| self.clients.get(&(etcd.cluster, voter.id)));
        let requests: Vec<_> = clients.cloned().map(probes::probe).collect();
        let replies: Vec<_> = join_all(requests).await.into_iter().flatten().collect();
        let revision = replies.iter().map(|reply| reply.status.revision()).max().unwrap_or(0);
        let voters = etcd.voters().map(Peer::hex_id).collect();
        probes::compare(voters, replies, revision).await
    }

    async fn read_membership(&mut self) -> Result<Arc<Membership>> {
        self.cluster_store.membership().await
    }

    async fn refresh_lease(&mut self, cluster: EtcdCluster, at: u64) -> Result<bool> {
        match cluster {
            // It goes straight to etcd's leader, as the step may be the one that corrects that member's peer URL.
            EtcdCluster::Main => self.lease.refresh_at(self.etcd_leader(cluster, at)?).await,
            EtcdCluster::Datastore(_) => self.lease.refresh().await,
        }
    }

    async fn reconfigure(&mut self, cluster: EtcdCluster, at: u64, change: &Reconfigure) -> Result<()> {
        let call = timeout(RECONFIGURE_TIMEOUT, reconfigure(self.etcd_leader(cluster, at)?.clone(), change.clone()));
        // The call outlives a leader that stops, and keeps the lease, so that no successor plans while it is under way.
        let lease = self.lease.clone();
        let call = tokio::spawn(async move {
            let _held = lease;
            call.await
        });
        call.await?.ok().context("etcd has not confirmed the change to its members")?
    }

    async fn change_membership(&mut self, change: &MembershipChange, planned: &Member, epoch: u32) -> Result<bool> {
        self.cluster_store.update(|membership| change.apply(planned, epoch, membership)).await
    }

    async fn record_wait(&mut self, member: &Member, component: Option<Component>, why: Option<String>) -> Result<()> {
        match component {
            Some(component) => record_etcd_member_wait(self.cluster_store, member, component, why).await,
            None => leader::note_wait(self.cluster_store, member, why).await,
        }
    }
}

async fn reconfigure(etcd: Etcd, change: Reconfigure) -> Result<()> {
    match change {
        Reconfigure::AddLearner(url) => etcd.add_learner(&url).await,
        Reconfigure::Promote(id) => etcd.promote(id).await,
        Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => etcd.remove_member(id).await,
        Reconfigure::MoveLeader(id) => etcd.move_leader(id).await,
        Reconfigure::Update { id, peer_url } => etcd.update_member(id, &peer_url).await,
    }
}

/// Records why an etcd member waits, if the reason has changed and its state is still as `member` shows it.
async fn record_etcd_member_wait(
    cluster_store: &ClusterStore,
    member: &Member,
    component: Component,
    why: Option<String>,
) -> Result<()> {
    let Some(planned) = member.etcd_members.get(&component).filter(|etcd_member| etcd_member.waiting != why) else {
        return Ok(());
    };
    let record = |membership: &mut Membership| match membership
        .members
        .get_mut(&member.id)
        .and_then(|node| node.etcd_members.get_mut(&component))
    {
        Some(etcd_member) if etcd_member.member_state == planned.member_state => {
            etcd_member.waiting.clone_from(&why);
            true
        }
        _ => false,
    };
    let is_recorded = cluster_store.update(record).await?;
    if is_recorded && let Some(why) = why {
        info!("{component} on {}: {why}", member.identity.name);
    }
    Ok(())
}
