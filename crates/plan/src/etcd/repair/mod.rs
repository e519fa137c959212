//! Keeps every etcd member filled: the cluster's side of rebuilds, auxiliary members and datastores.
//!
//! ```text
//! voting -> broken -> (removed) -> vacant -> (added) -> learning -> (promoted) -> voting
//! ```

mod auxiliaries;
mod policy;
mod rebuild;
mod reports;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, ReportedState, member_name},
    membership::{Member, Membership},
};
use evenkeel_config::Component;

pub use self::{
    auxiliaries::voting_auxiliaries,
    policy::{Policy, Rule, Rules},
    rebuild::pause_after,
    reports::hear,
};
pub(crate) use self::{rebuild::REBUILDS_KEPT, reports::heed_claim};
use super::members::{Action, Entry, EtcdMemberChange, MemberList, Peer, PlanContext, Reason, Reconfigure, queue};

/// Whether any etcd member needs the leader, as far as the membership tells.
pub fn has_work(membership: &Membership, policy: &Policy) -> bool {
    membership
        .etcd_members()
        .any(|(member, component, etcd_member)| is_unsettled(member, component, etcd_member, membership, policy))
}

pub(crate) fn is_unsettled(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    membership: &Membership,
    policy: &Policy,
) -> bool {
    policy.keeps_etcd_members_of(member)
        && match etcd_member.member_state {
            EtcdMemberState::Bootstrapping | EtcdMemberState::Retired => false,
            EtcdMemberState::Voting { .. } => etcd_member.moved || auxiliaries::is_due(component, membership, policy),
            EtcdMemberState::Vacant
            | EtcdMemberState::Learning(_)
            | EtcdMemberState::Broken { .. }
            | EtcdMemberState::Retiring { .. } => true,
        }
}

/// Whether it is in the queue for a new member.
pub(crate) fn wants_learner(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    membership: &Membership,
    policy: &Policy,
    now: i64,
) -> bool {
    (&etcd_member.member_state, &etcd_member.claim) == (&EtcdMemberState::Vacant, &ReportedState::Ready)
        && policy.keeps_etcd_members_of(member)
        && !auxiliaries::is_due(component, membership, policy)
        && rebuild::may_refill(member, etcd_member, policy, now).is_ok()
}

/// An etcd member, and the list of its cluster's members.
#[derive(Clone, Copy)]
struct RepairInput<'a> {
    member: &'a Member,
    component: Component,
    etcd_member: &'a EtcdMember,
    etcd: &'a MemberList,
    scene: PlanContext<'a>,
}

/// Gives nothing if the etcd member is as it should be.
pub(crate) fn next(
    member: &Member,
    component: Component,
    etcd_member: &EtcdMember,
    scene: PlanContext,
) -> Result<Option<Action>, Reason> {
    let etcd = match component.etcd_cluster().map(|cluster| scene.etcd(cluster)) {
        Some(Ok(etcd)) => etcd,
        Some(Err(reason)) if is_unsettled(member, component, etcd_member, scene.membership, scene.policy) => {
            return Err(reason);
        }
        _ => return Ok(None),
    };
    let case = RepairInput { member, component, etcd_member, etcd, scene };
    let is_due = auxiliaries::is_due(component, scene.membership, scene.policy);
    let action = match (&etcd_member.member_state, etcd_member.member_state.id().and_then(|id| etcd.with_id(id))) {
        (EtcdMemberState::Bootstrapping | EtcdMemberState::Retired, _) => return Ok(None),
        (EtcdMemberState::Vacant, _) if is_due => auxiliaries::close(case),
        (EtcdMemberState::Vacant, _) => case.fill(),
        (EtcdMemberState::Retiring { .. }, None) => case.change(EtcdMemberChange::Retire),
        (_, None) => case.change(EtcdMemberChange::Vacate(rebuild::record(etcd_member, scene.seen.now))),
        (EtcdMemberState::Broken { .. }, Some(peer)) => rebuild::remove(peer, case),
        (EtcdMemberState::Learning(_), Some(peer)) if is_due && !peer.voter => scene.remove(peer, etcd),
        (EtcdMemberState::Learning(_), Some(peer)) => case.settle(peer),
        (_, Some(peer)) if !peer.voter => case.added_member(peer),
        (_, Some(peer)) if etcd_member.moved => case.follow_address(peer),
        (_, Some(peer)) if matches!(component, Component::Auxiliary(_)) => return auxiliaries::next(peer, case),
        (_, Some(_)) => return Ok(None),
    };
    action.map(Some)
}

impl RepairInput<'_> {
    fn change(self, change: EtcdMemberChange) -> Result<Action, Reason> {
        Ok(Entry::EtcdMember(self.component, change).into())
    }

    fn added_member(self, peer: &Peer) -> Result<Action, Reason> {
        let added_member = self.etcd.added_member(peer, &member_name(&self.member.identity.name, self.component))?;
        if self.etcd_member.member_state == EtcdMemberState::Learning(added_member.clone()) {
            return Err(self.its_own_turn());
        }
        self.change(EtcdMemberChange::AddedMember(added_member))
    }

    fn its_own_turn(self) -> Reason {
        if self.etcd_member.claim == ReportedState::Unfit {
            Reason::Unfit
        } else {
            self.scene.its_own_turn(self.member)
        }
    }

    fn fill(self) -> Result<Action, Reason> {
        let Self { member, component, etcd_member, etcd, scene } = self;
        let found = etcd.peer_of(member, component, scene.membership);
        match found {
            // Whoever added it has decided for a rebuild: an operator, or a leader that was then interrupted.
            Some(_) => rebuild::is_in_service(member, scene.policy)?,
            None => rebuild::may_refill(member, etcd_member, scene.policy, scene.seen.now)?,
        }
        match found {
            // Until it is ready, the node's old member may still be running at that address.
            _ if etcd_member.claim != ReportedState::Ready => Err(self.its_own_turn()),
            None => queue::add_learner(member, component, etcd, scene),
            Some(peer) if !peer.has_started() => self.added_member(peer),
            Some(peer) => self.evict_stranger(peer),
        }
    }

    /// It has run at this etcd member's address with data that the node knows nothing of, so its ID is never used again.
    fn evict_stranger(self, peer: &Peer) -> Result<Action, Reason> {
        match peer.silence >= Some(super::members::DEAD_AFTER) {
            true => self.scene.release(peer, self.etcd),
            false => Err(Reason::AddressTaken(peer.label())),
        }
    }

    /// No clock runs against a learner here: a large database takes as long as it takes.
    fn settle(self, peer: &Peer) -> Result<Action, Reason> {
        let claim = &self.etcd_member.claim;
        let own = peer.hex_id();
        let is_broken = matches!(claim, ReportedState::Broken { id, .. } if *id == own);
        if peer.voter && (peer.has_started() || is_broken) {
            return self.change(EtcdMemberChange::Vote);
        }
        if is_broken {
            return rebuild::remove(peer, self);
        }
        // A learner is made anew, because older releases of etcd turn one whose address they update into a voter.
        if !peer.peer_urls.contains(&self.etcd_member.sockets.peer_url()) {
            return self.scene.release(peer, self.etcd);
        }
        if !peer.has_started() {
            return self.added_member(peer);
        }
        // Only a node that has seen its member answer refuses to start it again without its log.
        if *claim != (ReportedState::Holds { id: own }) && self.scene.obeys(Rule::LiveLearner) {
            return Err(self.its_own_turn());
        }
        self.scene.promote(self.member, peer, self.etcd)
    }

    fn follow_address(self, peer: &Peer) -> Result<Action, Reason> {
        let peer_url = self.etcd_member.sockets.peer_url();
        let aside = format!("https://{}", SocketAddr::new(self.etcd_member.sockets.peer.ip(), 1));
        match self.etcd.at(&peer_url) {
            Some(found) if found.id == peer.id => self.change(EtcdMemberChange::Arrive),
            // etcd lists no URL twice. Of two members that have swapped, one steps aside to an unused port.
            Some(other) if self.has_moved(other) && !peer.peer_urls.contains(&aside) => {
                self.etcd.order(Reconfigure::Update { id: peer.id, peer_url: aside })
            }
            Some(other) => Err(Reason::AddressTaken(other.label())),
            None => self.etcd.order(Reconfigure::Update { id: peer.id, peer_url }),
        }
    }

    fn has_moved(self, peer: &Peer) -> bool {
        let owner = self.etcd.owner_of(peer, self.scene.membership);
        owner
            .and_then(|(member, component)| member.etcd_members.get(&component))
            .is_some_and(|etcd_member| etcd_member.moved)
    }
}
