//! All that a decision is made from, and the steps that joins, departures and etcd members have in common.

use std::time::Duration;

use evenkeel_api::{
    etcd::EtcdMemberState,
    membership::{Member, Membership, Phase},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{Action, MemberList, ObservedMembers, Peer, Reason, Reconfigure, Shortfall};
use crate::etcd::repair::{Policy, Rule};

/// How long a new learner has to start, during which the members that it was told of stay.
pub(super) const STARTS_WITHIN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct PlanContext<'a> {
    pub seen: &'a ObservedMembers,
    pub membership: &'a Membership,
    pub policy: &'a Policy,
}

impl<'a> PlanContext<'a> {
    pub fn obeys(self, rule: Rule) -> bool {
        self.policy.rules.has(rule)
    }

    /// A list of members that may be acted on.
    pub fn etcd(self, cluster: EtcdCluster) -> Result<&'a MemberList, Reason> {
        let listed = self.seen.etcd.get(&cluster).filter(|etcd| etcd.proven || !self.obeys(Rule::ProvenList));
        listed.ok_or(Reason::no_quorum(cluster))
    }

    /// Why nothing happens while a node has to act.
    pub fn its_own_turn(self, member: &Member) -> Reason {
        if self.seen.silence_of(member) >= super::DEAD_AFTER { Reason::AgentSilent } else { Reason::ItsOwnTurn }
    }

    /// etcd itself refuses while the learner lags.
    pub fn promote(self, member: &Member, learner: &Peer, etcd: &MemberList) -> Result<Action, Reason> {
        if self.obeys(Rule::LiveLearner) && !learner.is_healthy() {
            return Err(Reason::LearnerSilent);
        }
        // Its word that it works is old by now, and nobody would restart its etcd.
        if self.obeys(Rule::LiveLearner) && !self.seen.answers(member) {
            return Err(Reason::AgentSilent);
        }
        etcd.order(Reconfigure::Promote(learner.id))
    }

    /// Removes a member that is not broken.
    pub fn release(self, peer: &Peer, etcd: &MemberList) -> Result<Action, Reason> {
        if peer.voter && self.obeys(Rule::QuorumRemains) {
            etcd.can_lose(&[peer.id], self.membership).map_err(Reason::Needed)?;
        }
        self.remove(peer, etcd)
    }

    /// The caller has made sure that the others can do without it.
    pub fn remove(self, peer: &Peer, etcd: &MemberList) -> Result<Action, Reason> {
        if !peer.voter {
            return etcd.order(Reconfigure::RemoveLearner(peer.id));
        }
        let leader = etcd.healthy_leader()?;
        if let Some(starter) = self.about_to_start(etcd) {
            return Err(Reason::Starting(starter.identity.name.clone()));
        }
        if leader.id != peer.id {
            return etcd.order(Reconfigure::RemoveVoter { id: peer.id, healthy: peer.is_healthy() });
        }
        let restore_target = self.restore_targets(etcd).into_iter().find(|restore_target| restore_target.id != peer.id);
        etcd.order(Reconfigure::MoveLeader(restore_target.ok_or(Reason::Needed(Shortfall::LastVoter))?.id))
    }

    /// Those who could lead, best first: permanent members of nodes that stay, the longest-serving first.
    pub fn restore_targets(self, etcd: &'a MemberList) -> Vec<&'a Peer> {
        let mut restore_targets: Vec<_> = etcd.voters().filter(|voter| etcd.is_sound(voter, self.membership)).collect();
        restore_targets.sort_by_cached_key(|voter| match etcd.owner_of(voter, self.membership) {
            Some((owner, Component::Auxiliary(_))) => (2, owner.admitted_at),
            Some((owner, _)) => (u8::from(owner.phase != Phase::Member), owner.admitted_at),
            None => (3, 0),
        });
        restore_targets
    }

    /// etcd refuses to start when the members that it was told of are not those that it finds.
    fn about_to_start(self, etcd: &MemberList) -> Option<&'a Member> {
        let learner = etcd.learner().filter(|learner| !learner.has_started() && learner.known_for < STARTS_WITHIN)?;
        let (owner, component) = etcd.owner_of(learner, self.membership)?;
        let is_learning = owner
            .etcd_members
            .get(&component)
            .is_some_and(|etcd_member| matches!(etcd_member.member_state, EtcdMemberState::Learning(_)));
        ((owner.phase.is_joining() || is_learning) && self.seen.answers(owner)).then_some(owner)
    }
}
