//! Carries out what the membership planner decides, one step at a time.

pub mod agent_probe;
mod hash_check;
pub mod survey;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_api::membership::{Member, Membership, Phase, Role};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_plan::etcd::{
    members::{self, Action, Agent, Decision, MemberTimers, Need, ObservedMembers, Reason, Reconfigure},
    repair::Policy,
};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::{agent_probe::AgentProbe, hash_check::HashCheck, survey::Survey};
use crate::{
    clients::{cluster_store::ClusterStore, etcd::Etcd},
    runtime::leader::{RETRY_AFTER, change, lease::Lease, note_wait},
    unix_time,
};

/// Ends well before the lease that was refreshed for the call.
const RECONFIGURES_WITHIN: Duration = Duration::from_secs(6);
/// A wait can last for days, as in maintenance, and is then looked at this seldom.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// One leader's time in office.
struct Term<'a> {
    cluster_store: &'a ClusterStore,
    lease: &'a Arc<Lease>,
    began: Instant,
    memory: MemberTimers,
    vouching: HashCheck,
    /// By node ID and address.
    agent_probes: BTreeMap<(String, SocketAddr), AgentProbe>,
    /// The membership's revision, and since when it has had it.
    quiet: (i64, Instant),
}

/// All that one pass has learnt.
struct Observation {
    membership: Arc<Membership>,
    policy: Policy,
    seen: ObservedMembers,
    /// By cluster and member ID.
    answering: BTreeMap<(EtcdCluster, u64), Etcd>,
}

/// Runs until it is dropped.
pub async fn tend(cluster_store: &ClusterStore, lease: &Arc<Lease>) {
    let began = Instant::now();
    let (memory, vouching, agent_probes) = Default::default();
    let mut complaint = String::new();
    let mut term = Term { cluster_store, lease, began, memory, vouching, agent_probes, quiet: (0, began) };
    loop {
        let problem = term.pass().await.err().map(|error| format!("{error:#}"));
        if let Some(problem) = &problem {
            if *problem != complaint {
                warn!("changes to etcd's members wait: {problem}");
            }
            sleep(RETRY_AFTER).await;
        }
        complaint = problem.unwrap_or_default();
    }
}

impl Term<'_> {
    async fn pass(&mut self) -> Result<()> {
        let look = self.look().await?;
        let mut waits = Vec::new();
        let mut refusing = BTreeSet::new();
        for Need { node, etcd_member, next } in members::needs(&look.seen, &look.membership, &look.policy) {
            let member = look.membership.members.get(&node).context("the step is for no node")?;
            let action = match next {
                Ok(Action::Etcd { cluster, .. }) if refusing.contains(&cluster) => continue,
                Ok(action) => action,
                Err(reason) => {
                    waits.push((member, etcd_member, reason.is_news().then(|| reason.to_string())));
                    continue;
                }
            };
            if let Action::Etcd { cluster, change: Reconfigure::Promote(learner), .. } = action
                && let Some(etcd) = look.seen.etcd.get(&cluster)
                && !self.vouching.allows(learner, etcd, &look.answering, &look.policy).await
            {
                waits.push((member, etcd_member, Some(Reason::VotersDiffer.to_string())));
                continue;
            }
            let error = match self.take(&action, member, &look).await {
                Ok(true) => {
                    info!("{}: {action}", member.identity.name);
                    return Ok(());
                }
                Ok(false) => return Ok(()),
                Err(error) => format!("{error:#}"),
            };
            let refusal = Reason::of_refusal(&error);
            waits.push((member, etcd_member, Some(refusal.as_ref().map_or(error, Reason::to_string))));
            match (refusal, action) {
                // A refusal has changed nothing, and one cluster's slow learner must not hold up the other clusters.
                (Some(_), Action::Etcd { cluster, .. }) => refusing.insert(cluster),
                _ => break,
            };
        }
        for (member, etcd_member, why) in waits {
            match etcd_member {
                Some(etcd_member) => note_etcd_member_wait(self.cluster_store, member, etcd_member, why).await?,
                None => note_wait(self.cluster_store, member, why).await?,
            }
        }
        if self.quiet.0 != look.membership.revision {
            self.quiet = (look.membership.revision, Instant::now());
        }
        let pause = (self.quiet.1.elapsed() / 50).clamp(RETRY_AFTER, LONGEST_PAUSE);
        self.cluster_store.newer_than(look.membership.revision, pause).await;
        Ok(())
    }

    async fn look(&mut self) -> Result<Observation> {
        let cluster_store = self.cluster_store;
        let store_context = self.cluster_store.store_context()?;
        let membership = cluster_store.membership().await?;
        let policy = Policy::of(&store_context.cluster);
        anyhow::ensure!(membership.epoch == store_context.epoch, "the membership is of another epoch than this node");
        let agents = self.agents(&membership, &policy).await?;
        let mut seen = self.memory.look(&membership, &policy, agents, self.began.elapsed(), unix_time());
        let mut answering = BTreeMap::new();
        // A step that does not depend on etcd's members does not wait for a dead one to be asked.
        if !matches!(members::next_step(&seen, &membership, &policy), Decision::Take(_)) {
            let clusters = Vec::from_iter(members::clusters_to_see(&membership, &policy));
            let surveys: Vec<_> =
                clusters.iter().map(|cluster| Survey::proven(cluster_store, &membership, *cluster)).collect();
            for (cluster, survey) in clusters.iter().copied().zip(join_all(surveys).await) {
                match survey {
                    Ok(survey) => {
                        self.memory.add(&mut seen, survey.member_list, &membership, self.began.elapsed());
                        answering.extend(survey.answering.into_iter().map(|(id, etcd)| ((cluster, id), etcd)));
                    }
                    Err(error) => {
                        self.memory.miss(cluster);
                        if cluster == EtcdCluster::Main {
                            return Err(error);
                        }
                    }
                }
            }
        }
        Ok(Observation { membership, policy, seen, answering })
    }

    async fn agents(&mut self, membership: &Membership, policy: &Policy) -> Result<BTreeMap<String, Agent>> {
        let mut earlier = std::mem::take(&mut self.agent_probes);
        for member in members::agents_to_ask(membership, policy) {
            let key = (member.id.clone(), member.profile.endpoints.node_api);
            let agent_probe = earlier.remove(&key).map_or_else(|| AgentProbe::post(self.cluster_store, member), Ok)?;
            self.agent_probes.insert(key, agent_probe);
        }
        let balancers_matter = members::depends_on_balancers(membership);
        let mut asking = Vec::new();
        for ((id, _), agent_probe) in &self.agent_probes {
            let silence = agent_probe.silence();
            let is_controller =
                membership.members.get(id).is_some_and(|it| it.role == Role::Controller && it.phase < Phase::Departing);
            let is_asked = balancers_matter && is_controller && silence.is_none();
            asking.push(async move {
                let sends_to = if is_asked { agent_probe.etcd_backends().await } else { None };
                (id.clone(), Agent { silence, sends_to })
            });
        }
        Ok(join_all(asking).await.into_iter().collect())
    }

    /// False: the membership has changed meanwhile, so the step must be planned again.
    async fn take(&self, action: &Action, planned: &Member, look: &Observation) -> Result<bool> {
        let (leader, change) = match action {
            Action::Membership(entry) => {
                return change(self.cluster_store, |now| {
                    now.epoch == look.membership.epoch && entry.apply(planned, now)
                })
                .await;
            }
            Action::Etcd { cluster, at, change } => ((*cluster, *at), change.clone()),
        };
        let etcd = look.answering.get(&leader).context("etcd's leader does not answer")?.clone();
        let present = self.cluster_store.membership().await?;
        // This step may be the one that corrects the leader's peer URL.
        let holds_lease = match leader {
            (EtcdCluster::Main, _) => self.lease.refresh_at(&etcd).await?,
            _ => self.lease.refresh().await?,
        };
        if !members::may_reconfigure(holds_lease, &look.membership, &present, &look.policy) {
            anyhow::ensure!(holds_lease, "this controller is no longer the leader");
            return Ok(false);
        }
        // The call outlives a leader that stops, and keeps the lease, so that no successor plans while it is under way.
        let lease = self.lease.clone();
        let call = tokio::spawn(async move {
            let _held = lease;
            timeout(RECONFIGURES_WITHIN, reconfigure(&etcd, change)).await
        });
        call.await?.ok().context("etcd has not confirmed the change to its members")??;
        Ok(true)
    }
}

async fn reconfigure(etcd: &Etcd, change: Reconfigure) -> Result<()> {
    match change {
        Reconfigure::AddLearner(url) => etcd.add_learner(&url).await,
        Reconfigure::Promote(id) => etcd.promote(id).await,
        Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => etcd.remove_member(id).await,
        Reconfigure::MoveLeader(id) => etcd.move_leader(id).await,
        Reconfigure::Update { id, peer_url } => etcd.update_member(id, &peer_url).await,
    }
}

/// Records why an etcd member waits, if that is news and the etcd member is still as `member` shows it.
async fn note_etcd_member_wait(
    cluster_store: &ClusterStore,
    member: &Member,
    component: Component,
    why: Option<String>,
) -> Result<()> {
    let Some(seen) = member.etcd_members.get(&component).filter(|etcd_member| etcd_member.waiting != why) else {
        return Ok(());
    };
    let note = |membership: &mut Membership| {
        let etcd_member = membership.members.get_mut(&member.id)?.etcd_members.get_mut(&component)?;
        (etcd_member.member_state == seen.member_state).then(|| etcd_member.waiting.clone_from(&why))
    };
    if let (Some(()), Some(why)) = (change(cluster_store, note).await?, &why) {
        info!("{component} on {}: {why}", member.identity.name);
    }
    Ok(())
}
