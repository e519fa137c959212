//! Carries out what the membership planner decides, one step at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_plan::{
    membership::{self, Action, Agent, Decision, Memory, Need, Reason, Reconfigure, Seen},
    roster::{Member, Phase, Role, Roster},
    seating::Policy,
};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{RETRY_AFTER, change, lease::Lease, lookout::Lookout, note_wait, survey::Survey, vouching::Vouching};
use crate::{cluster::Office, etcd::Etcd, unix_time};

/// Ends well before the lease that was refreshed for the call.
const RECONFIGURES_WITHIN: Duration = Duration::from_secs(6);
/// A wait can last for days, as in maintenance, and is then looked at this seldom.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// One steward's time in office.
struct Term<'a> {
    office: &'a Office,
    lease: &'a Arc<Lease>,
    began: Instant,
    memory: Memory,
    vouching: Vouching,
    /// By node ID and address.
    lookouts: BTreeMap<(String, SocketAddr), Lookout>,
    /// The roster's revision, and since when it has had it.
    quiet: (i64, Instant),
}

/// All that one pass has learnt.
struct Look {
    roster: Arc<Roster>,
    policy: Policy,
    seen: Seen,
    /// By cluster and member ID.
    answering: BTreeMap<(EtcdCluster, u64), Etcd>,
}

/// Runs until it is dropped.
pub async fn tend(office: &Office, lease: &Arc<Lease>) {
    let (began, (memory, vouching, lookouts), mut complaint) = (Instant::now(), Default::default(), String::new());
    let mut term = Term { office, lease, began, memory, vouching, lookouts, quiet: (0, began) };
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
        let (mut waits, mut refusing) = (Vec::new(), BTreeSet::new());
        for Need { node, post, next } in membership::needs(&look.seen, &look.roster, &look.policy) {
            let member = look.roster.members.get(&node).context("the step is for no node")?;
            let action = match next {
                Ok(Action::Etcd { cluster, .. }) if refusing.contains(&cluster) => continue,
                Ok(action) => action,
                Err(reason) => {
                    waits.push((member, post, reason.is_news().then(|| reason.to_string())));
                    continue;
                }
            };
            if let Action::Etcd { cluster, change: Reconfigure::Promote(learner), .. } = action
                && let Some(etcd) = look.seen.etcd.get(&cluster)
                && !self.vouching.allows(learner, etcd, &look.answering, &look.policy).await
            {
                waits.push((member, post, Some(Reason::VotersDiffer.to_string())));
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
            waits.push((member, post, Some(refusal.as_ref().map_or(error, Reason::to_string))));
            match (refusal, action) {
                // A refusal has changed nothing, and one cluster's slow learner must not hold up the other clusters.
                (Some(_), Action::Etcd { cluster, .. }) => refusing.insert(cluster),
                _ => break,
            };
        }
        for (member, post, why) in waits {
            match post {
                Some(post) => note_post_wait(self.office, member, post, why).await?,
                None => note_wait(self.office, member, why).await?,
            }
        }
        if self.quiet.0 != look.roster.revision {
            self.quiet = (look.roster.revision, Instant::now());
        }
        let pause = (self.quiet.1.elapsed() / 50).clamp(RETRY_AFTER, LONGEST_PAUSE);
        self.office.newer_than(look.roster.revision, pause).await;
        Ok(())
    }

    async fn look(&mut self) -> Result<Look> {
        let (office, charter) = (self.office, self.office.charter()?);
        let (roster, policy) = (office.roster().await?, Policy::of(&charter.cluster));
        anyhow::ensure!(roster.epoch == charter.epoch, "the roster is of another epoch than this node");
        let agents = self.agents(&roster, &policy).await?;
        let mut seen = self.memory.look(&roster, &policy, agents, self.began.elapsed(), unix_time());
        let mut answering = BTreeMap::new();
        // A step that does not depend on etcd's members does not wait for a dead one to be asked.
        if !matches!(membership::next_step(&seen, &roster, &policy), Decision::Take(_)) {
            let clusters = Vec::from_iter(membership::clusters_to_see(&roster, &policy));
            let surveys: Vec<_> = clusters.iter().map(|cluster| Survey::proven(office, &roster, *cluster)).collect();
            for (cluster, survey) in clusters.iter().copied().zip(join_all(surveys).await) {
                match survey {
                    Ok(survey) => {
                        self.memory.add(&mut seen, survey.membership, &roster, self.began.elapsed());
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
        Ok(Look { roster, policy, seen, answering })
    }

    async fn agents(&mut self, roster: &Roster, policy: &Policy) -> Result<BTreeMap<String, Agent>> {
        let mut earlier = std::mem::take(&mut self.lookouts);
        for member in membership::agents_to_ask(roster, policy) {
            let key = (member.id.clone(), member.profile.endpoints.node_api);
            let lookout = earlier.remove(&key).map_or_else(|| Lookout::post(self.office, member), Ok)?;
            self.lookouts.insert(key, lookout);
        }
        let balancers_matter = membership::depends_on_balancers(roster);
        let mut asking = Vec::new();
        for ((id, _), lookout) in &self.lookouts {
            let silence = lookout.silence();
            let is_controller =
                roster.members.get(id).is_some_and(|it| it.role == Role::Controller && it.phase < Phase::Departing);
            let is_asked = balancers_matter && is_controller && silence.is_none();
            asking.push(async move {
                let sends_to = if is_asked { lookout.etcd_backends().await } else { None };
                (id.clone(), Agent { silence, sends_to })
            });
        }
        Ok(join_all(asking).await.into_iter().collect())
    }

    /// False: the roster has changed meanwhile, so the step must be planned again.
    async fn take(&self, action: &Action, planned: &Member, look: &Look) -> Result<bool> {
        let (leader, change) = match action {
            Action::Roster(entry) => {
                return change(self.office, |now| now.epoch == look.roster.epoch && entry.apply(planned, now)).await;
            }
            Action::Etcd { cluster, at, change } => ((*cluster, *at), change.clone()),
        };
        let etcd = look.answering.get(&leader).context("etcd's leader does not answer")?.clone();
        let present = self.office.roster().await?;
        // This step may be the one that corrects the leader's peer URL.
        let holds_lease = match leader {
            (EtcdCluster::Main, _) => self.lease.refresh_at(&etcd).await?,
            _ => self.lease.refresh().await?,
        };
        if !membership::may_reconfigure(holds_lease, &look.roster, &present, &look.policy) {
            anyhow::ensure!(holds_lease, "this controller is no longer the steward");
            return Ok(false);
        }
        // The call outlives a steward that stops, and keeps the lease, so that no successor plans while it is under way.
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

/// Records why a post waits, if that is news and the post is still as `member` shows it.
async fn note_post_wait(office: &Office, member: &Member, component: Component, why: Option<String>) -> Result<()> {
    let Some(seen) = member.posts.get(&component).filter(|post| post.waiting != why) else { return Ok(()) };
    let note = |roster: &mut Roster| {
        let post = roster.members.get_mut(&member.id)?.posts.get_mut(&component)?;
        (post.tenure == seen.tenure).then(|| post.waiting.clone_from(&why))
    };
    if let (Some(()), Some(why)) = (change(office, note).await?, &why) {
        info!("{component} on {}: {why}", member.identity.name);
    }
    Ok(())
}
