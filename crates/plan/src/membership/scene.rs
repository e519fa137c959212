//! All that a decision is made from, and the steps that joins, departures and posts have in common.

use std::time::Duration;

use evenkeel_config::{Component, EtcdCluster};

use super::{Action, Membership, Peer, Reason, Reconfigure, Seen, Shortfall};
use crate::{
    post::Tenure,
    roster::{Member, Phase, Roster},
    seating::{Policy, Rule},
};

/// How long a new learner has to start, during which the members that it was told of stay.
pub(super) const STARTS_WITHIN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub seen: &'a Seen,
    pub roster: &'a Roster,
    pub policy: &'a Policy,
}

impl<'a> Scene<'a> {
    pub fn obeys(self, rule: Rule) -> bool {
        self.policy.rules.has(rule)
    }

    /// A list of members that may be acted on.
    pub fn etcd(self, cluster: EtcdCluster) -> Result<&'a Membership, Reason> {
        let listed = self.seen.etcd.get(&cluster).filter(|etcd| etcd.proven || !self.obeys(Rule::ProvenList));
        listed.ok_or(Reason::no_quorum(cluster))
    }

    /// Why nothing happens while a node has to act.
    pub fn its_own_turn(self, member: &Member) -> Reason {
        if self.seen.silence_of(member) >= super::DEAD_AFTER { Reason::AgentSilent } else { Reason::ItsOwnTurn }
    }

    /// etcd itself refuses while the learner lags.
    pub fn promote(self, member: &Member, learner: &Peer, etcd: &Membership) -> Result<Action, Reason> {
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
    pub fn release(self, peer: &Peer, etcd: &Membership) -> Result<Action, Reason> {
        if peer.voter && self.obeys(Rule::QuorumRemains) {
            etcd.can_lose(&[peer.id], self.roster).map_err(Reason::Needed)?;
        }
        self.remove(peer, etcd)
    }

    /// The caller has made sure that the others can do without it.
    pub fn remove(self, peer: &Peer, etcd: &Membership) -> Result<Action, Reason> {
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
        let heir = self.heirs(etcd).into_iter().find(|heir| heir.id != peer.id);
        etcd.order(Reconfigure::MoveLeader(heir.ok_or(Reason::Needed(Shortfall::LastVoter))?.id))
    }

    /// Those who could lead, best first: permanent members of nodes that stay, the longest-serving first.
    pub fn heirs(self, etcd: &'a Membership) -> Vec<&'a Peer> {
        let mut heirs: Vec<_> = etcd.voters().filter(|voter| etcd.is_sound(voter, self.roster)).collect();
        heirs.sort_by_cached_key(|voter| match etcd.owner_of(voter, self.roster) {
            Some((owner, Component::Auxiliary(_))) => (2, owner.admitted_at),
            Some((owner, _)) => (u8::from(owner.phase != Phase::Member), owner.admitted_at),
            None => (3, 0),
        });
        heirs
    }

    /// etcd refuses to start when the members that it was told of are not those that it finds.
    fn about_to_start(self, etcd: &Membership) -> Option<&'a Member> {
        let learner = etcd.learner().filter(|learner| !learner.has_started() && learner.known_for < STARTS_WITHIN)?;
        let (owner, component) = etcd.owner_of(learner, self.roster)?;
        let is_learning = owner.posts.get(&component).is_some_and(|post| matches!(post.tenure, Tenure::Learning(_)));
        ((owner.phase.is_joining() || is_learning) && self.seen.answers(owner)).then_some(owner)
    }
}
