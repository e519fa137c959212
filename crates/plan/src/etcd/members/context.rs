//! The inputs of a decision, and the steps that joins, departures and rebuilds have in common.

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, ReportedState},
    membership::{Member, Membership, Phase},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{
    Action, DEAD_AFTER, EtcdMemberChange, MemberList, MembershipChange, ObservedMembers, Peer, Policy, Reason,
    Reconfigure, Rule, SafetyRules, Shortfall, timeouts::STARTS_WITHIN,
};

#[derive(Clone, Copy)]
pub struct PlanContext<'a, R> {
    pub observed: &'a ObservedMembers,
    pub membership: &'a Membership,
    pub policy: &'a Policy<R>,
}

/// The etcd member that a decision is about, with its node and the member list of its cluster.
#[derive(Clone, Copy)]
pub struct MemberContext<'a, R> {
    pub member: &'a Member,
    pub component: Component,
    pub etcd_member: &'a EtcdMember,
    pub etcd: &'a MemberList,
    pub context: PlanContext<'a, R>,
}

impl<'a, R: SafetyRules> PlanContext<'a, R> {
    pub fn enforces(self, rule: Rule) -> bool {
        self.policy.rules.enforces(rule)
    }

    /// The cluster's member list, if it may be acted on.
    pub fn etcd(self, cluster: EtcdCluster) -> Result<&'a MemberList, Reason> {
        match self.observed.etcd.get(&cluster) {
            Some(etcd) if etcd.proven || !self.enforces(Rule::ProvenList) => Ok(etcd),
            _ => Err(Reason::no_quorum(cluster)),
        }
    }

    /// The reason to give while the next step is the node's own.
    pub fn waiting_for_node(self, member: &Member) -> Reason {
        if self.observed.agent_silence(member) >= DEAD_AFTER { Reason::AgentSilent } else { Reason::NodeStarting }
    }

    /// Removes a member that is not broken.
    pub fn remove_if_quorum_remains(self, peer: &Peer, etcd: &MemberList) -> Result<Action, Reason> {
        if peer.voter && self.enforces(Rule::QuorumRemains) {
            etcd.can_lose(&[peer.id], self.membership).map_err(Reason::Needed)?;
        }
        self.remove(peer, etcd)
    }

    /// Moves etcd's leadership away first. The caller has made sure that the other voters can do without this one.
    pub fn remove(self, peer: &Peer, etcd: &MemberList) -> Result<Action, Reason> {
        if !peer.voter {
            return etcd.via_leader(Reconfigure::RemoveLearner(peer.id));
        }
        let leader = etcd.healthy_leader()?;
        if let Some(node) = self.about_to_start_learner(etcd) {
            return Err(Reason::Starting(node.identity.name.clone()));
        }
        if leader.id != peer.id {
            return etcd.via_leader(Reconfigure::RemoveVoter { id: peer.id, healthy: peer.is_healthy() });
        }
        match self.leader_candidates(etcd).into_iter().find(|candidate| candidate.id != peer.id) {
            Some(candidate) => etcd.via_leader(Reconfigure::MoveLeader(candidate.id)),
            None => Err(Reason::Needed(Shortfall::LastVoter)),
        }
    }

    /// The voters that could lead etcd, best first: permanent members of nodes that stay, the longest-serving first.
    pub fn leader_candidates(self, etcd: &'a MemberList) -> Vec<&'a Peer> {
        let mut candidates: Vec<_> = etcd.voters().filter(|voter| etcd.is_sound(voter, self.membership)).collect();
        candidates.sort_by_cached_key(|voter| match etcd.owner_of(voter, self.membership) {
            Some((owner, Component::Auxiliary(_))) => (2, owner.admitted_at),
            Some((owner, _)) => (u8::from(owner.phase != Phase::Member), owner.admitted_at),
            None => (3, 0),
        });
        candidates
    }

    /// A new member refuses to start if its `--initial-cluster` differs from the members that it finds.
    fn about_to_start_learner(self, etcd: &MemberList) -> Option<&'a Member> {
        let learner = etcd.learner().filter(|learner| !learner.has_started() && learner.known_for < STARTS_WITHIN)?;
        let (owner, component) = etcd.owner_of(learner, self.membership)?;
        let is_learning = owner
            .etcd_members
            .get(&component)
            .is_some_and(|etcd_member| matches!(etcd_member.member_state, EtcdMemberState::Learning(_)));
        if (owner.phase.is_joining() || is_learning) && self.observed.agent_answers(owner) { Some(owner) } else { None }
    }
}

impl<'a, R: SafetyRules> MemberContext<'a, R> {
    /// etcd's own entry for the member ID that the membership names.
    pub fn listed(self) -> Option<&'a Peer> {
        self.etcd.with_id(self.etcd_member.member_state.id()?)
    }

    /// Writes a change to the membership. For a joining controller it goes to the node's phase and `added_member`.
    pub fn record(self, change: EtcdMemberChange) -> Action {
        let is_joining = self.member.phase.is_joining();
        Action::Membership(match change {
            EtcdMemberChange::AddedMember(added_member) if is_joining => MembershipChange::AddedMember(added_member),
            EtcdMemberChange::Vacate(_) if is_joining => MembershipChange::RestartJoin,
            EtcdMemberChange::Vote if is_joining => MembershipChange::Complete,
            change => MembershipChange::EtcdMember(self.component, change),
        })
    }

    pub fn waiting_for_node(self) -> Reason {
        if self.etcd_member.claim == ReportedState::Unfit {
            Reason::Unfit
        } else {
            self.context.waiting_for_node(self.member)
        }
    }
}
