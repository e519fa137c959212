//! One pass of the leader: observe, decide, check again, change etcd or the membership, and record what waits.
//!
//! It does no I/O itself and needs no async runtime. The agent and the simulator both run it, each with its own
//! [`ClusterIo`].

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
    time::Duration,
};

use evenkeel_api::membership::{Member, Membership};
use evenkeel_config::{Component, EtcdCluster};

use super::{
    Action, Agent, MemberList, MembershipChange, Need, ObservedMembers, Policy, Reason, Reconfigure, Rule, SafetyRules,
    agents_to_probe, clusters_to_list, hash_check::HashCheck, needs, peer_url, timers::MemberTimers,
};
use crate::etcd::health::Hashes;

/// The requests that a pass makes. The leader may stall or be killed between any two.
#[expect(async_fn_in_trait, reason = "only concrete implementations are spawned, so no `Send` bound is needed")]
pub trait ClusterIo {
    /// Its alternate form, `{:#}`, includes its causes.
    type Error: Display;

    /// A monotonic clock.
    fn clock(&self) -> Duration;

    fn unix_time(&self) -> i64;

    /// The result is by node ID.
    async fn probe_agents(
        &mut self,
        membership: &Membership,
        nodes: &[&Member],
    ) -> Result<BTreeMap<String, Agent>, Self::Error>;

    /// Returns one result for each cluster, in the same order.
    async fn list_members(
        &mut self,
        membership: &Membership,
        clusters: &[EtcdCluster],
    ) -> Vec<Result<MemberList, Self::Error>>;

    async fn hash_voters(&mut self, etcd: &MemberList) -> Hashes;

    async fn read_membership(&mut self) -> Result<Arc<Membership>, Self::Error>;

    /// Returns whether the lease is still held. The change that follows goes to the member `at` of `cluster`.
    async fn refresh_lease(&mut self, cluster: EtcdCluster, at: u64) -> Result<bool, Self::Error>;

    async fn reconfigure(&mut self, cluster: EtcdCluster, at: u64, change: &Reconfigure) -> Result<(), Self::Error>;

    /// Runs [`MembershipChange::apply`] in a compare-and-swap, and returns its result.
    async fn change_membership(
        &mut self,
        change: &MembershipChange,
        planned: &Member,
        epoch: u32,
    ) -> Result<bool, Self::Error>;

    /// Records why a node waits, or its etcd member `component`.
    async fn record_wait(
        &mut self,
        member: &Member,
        component: Option<Component>,
        why: Option<String>,
    ) -> Result<(), Self::Error>;
}

#[derive(Debug)]
pub enum PassOutcome {
    /// It took this step, for the node of this name.
    Acted { node: String, action: Action },
    /// The membership changed during the pass, so the next pass can begin at once.
    Outdated,
    /// No step can be taken now.
    Waiting,
}

/// What one holder of the lease remembers from pass to pass.
#[derive(Default)]
pub struct Executor {
    timers: MemberTimers,
    hash_check: HashCheck,
}

/// What came of trying one step.
enum Attempt {
    Done,
    Outdated,
    LeaseLost,
}

impl Executor {
    /// Takes at most one step.
    pub async fn pass<Io: ClusterIo>(
        &mut self,
        io: &mut Io,
        membership: &Membership,
        policy: &Policy<impl SafetyRules>,
    ) -> Result<PassOutcome, Io::Error> {
        let observed = self.observe(io, membership, policy).await?;
        let mut waits = Vec::new();
        let mut refusing = BTreeSet::new();
        for Need { member, component, next } in needs(&observed, membership, policy) {
            let action = match next {
                Ok(Action::Etcd { cluster, .. }) if refusing.contains(&cluster) => continue,
                Ok(action) => action,
                Err(reason) => {
                    waits.push((member, component, reason.to_report()));
                    continue;
                }
            };
            if let Action::Etcd { cluster, change: Reconfigure::Promote(learner), .. } = action
                && policy.rules.enforces(Rule::VotersAgree)
                && let Some(etcd) = observed.etcd.get(&cluster)
                && !self.hash_check.allows(io, learner, etcd).await
            {
                waits.push((member, component, Reason::VotersDiffer.to_report()));
                continue;
            }
            let error = match attempt(io, &action, member, membership, policy).await {
                Ok(Attempt::Done) => return Ok(PassOutcome::Acted { node: member.identity.name.clone(), action }),
                Ok(Attempt::Outdated) => return Ok(PassOutcome::Outdated),
                Ok(Attempt::LeaseLost) => {
                    waits.push((member, component, Reason::LeaseLost.to_report()));
                    break;
                }
                Err(error) => format!("{error:#}"),
            };
            // A refusal has changed nothing, and one cluster's slow learner must not hold up the other clusters.
            // After any other error the step may yet take effect, so no further step is tried.
            let (Some(refusal), Action::Etcd { cluster, .. }) = (Reason::of_refusal(&error), action) else {
                waits.push((member, component, Some(error)));
                break;
            };
            waits.push((member, component, refusal.to_report()));
            refusing.insert(cluster);
        }
        for (member, component, why) in waits {
            io.record_wait(member, component, why).await?;
        }
        Ok(PassOutcome::Waiting)
    }

    /// The lists are newer than `membership`, so a member that they lack is really gone.
    async fn observe<Io: ClusterIo>(
        &mut self,
        io: &mut Io,
        membership: &Membership,
        policy: &Policy<impl SafetyRules>,
    ) -> Result<ObservedMembers, Io::Error> {
        let agents = io.probe_agents(membership, &agents_to_probe(membership, policy)).await?;
        let mut observed = self.timers.begin(membership, policy, agents, io.clock(), io.unix_time());
        // A step that does not depend on etcd's members does not wait for a dead one to time out.
        if needs(&observed, membership, policy).iter().any(|need| need.next.is_ok()) {
            return Ok(observed);
        }
        let clusters = Vec::from_iter(clusters_to_list(membership, policy));
        let lists = io.list_members(membership, &clusters).await;
        for (cluster, list) in clusters.into_iter().zip(lists) {
            match list {
                Ok(etcd) => self.timers.add_list(&mut observed, etcd, membership, io.clock()),
                Err(error) => {
                    self.timers.list_failed(cluster);
                    if cluster == EtcdCluster::Main {
                        return Err(error);
                    }
                }
            }
        }
        Ok(observed)
    }
}

async fn attempt<Io: ClusterIo>(
    io: &mut Io,
    action: &Action,
    member: &Member,
    planned: &Membership,
    policy: &Policy<impl SafetyRules>,
) -> Result<Attempt, Io::Error> {
    match action {
        Action::Membership(change) => {
            let is_applied = io.change_membership(change, member, planned.epoch).await?;
            Ok(if is_applied { Attempt::Done } else { Attempt::Outdated })
        }
        // etcd has no compare-and-swap for its members, so the checks come as late as they can.
        Action::Etcd { cluster, at, change } => {
            let present = io.read_membership().await?;
            let holds_lease = io.refresh_lease(*cluster, *at).await?;
            if policy.rules.enforces(Rule::OneAtATime) {
                if !holds_lease {
                    return Ok(Attempt::LeaseLost);
                }
                if !plan_still_holds(planned, &present) {
                    return Ok(Attempt::Outdated);
                }
            }
            io.reconfigure(*cluster, *at, change).await?;
            Ok(Attempt::Done)
        }
    }
}

/// Whether two memberships agree in all that a change to etcd's members is planned from.
pub(super) fn plan_still_holds(planned: &Membership, present: &Membership) -> bool {
    let inputs_of = |member: &Member| {
        let etcd_members = member
            .etcd_members
            .values()
            .map(|etcd_member| (etcd_member.sockets, etcd_member.member_state.clone(), etcd_member.claim.clone()));
        let node = (member.id.clone(), member.phase, member.maintenance);
        (node, member.added_member.clone(), peer_url(member), etcd_members.collect::<Vec<_>>())
    };
    let inputs = |membership: &Membership| -> Vec<_> { membership.controllers().into_iter().map(inputs_of).collect() };
    planned.epoch == present.epoch && inputs(planned) == inputs(present)
}
