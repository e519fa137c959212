//! Keeps every post filled: the cluster's side of rebuilds, auxiliary members and datastores.
//!
//! ```text
//! voting -> broken -> (removed) -> vacant -> (added) -> learning -> (promoted) -> voting
//! ```

mod auxiliaries;
mod hearing;
mod policy;
mod rebuilding;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use evenkeel_config::Component;

pub use self::{
    auxiliaries::voting_auxiliaries,
    hearing::hear,
    policy::{Policy, Rule, Rules},
    rebuilding::pause_after,
};
pub(crate) use self::{hearing::heed_claim, rebuilding::REBUILDS_KEPT};
use crate::{
    membership::{Action, Entry, Membership, Peer, PostChange, Reason, Reconfigure, Scene, queue},
    post::{Claim, Post, Tenure, member_name},
    roster::{Member, Roster},
};

/// Whether any post needs the steward, as far as the roster tells.
pub fn has_work(roster: &Roster, policy: &Policy) -> bool {
    roster.posts().any(|(member, component, post)| is_unsettled(member, component, post, roster, policy))
}

pub(crate) fn is_unsettled(
    member: &Member,
    component: Component,
    post: &Post,
    roster: &Roster,
    policy: &Policy,
) -> bool {
    policy.keeps_posts_of(member)
        && match post.tenure {
            Tenure::Founding | Tenure::Retired => false,
            Tenure::Voting { .. } => post.moved || auxiliaries::is_due(component, roster, policy),
            Tenure::Vacant | Tenure::Learning(_) | Tenure::Broken { .. } | Tenure::Retiring { .. } => true,
        }
}

/// Whether it is in the queue for a new member.
pub(crate) fn wants_seat(
    member: &Member,
    component: Component,
    post: &Post,
    roster: &Roster,
    policy: &Policy,
    now: i64,
) -> bool {
    (&post.tenure, &post.claim) == (&Tenure::Vacant, &Claim::Ready)
        && policy.keeps_posts_of(member)
        && !auxiliaries::is_due(component, roster, policy)
        && rebuilding::may_refill(member, post, policy, now).is_ok()
}

/// A post, and the list of its cluster's members.
#[derive(Clone, Copy)]
struct Case<'a> {
    member: &'a Member,
    component: Component,
    post: &'a Post,
    etcd: &'a Membership,
    scene: Scene<'a>,
}

/// Gives nothing if the post is as it should be.
pub(crate) fn next(member: &Member, component: Component, post: &Post, scene: Scene) -> Result<Option<Action>, Reason> {
    let etcd = match component.etcd_cluster().map(|cluster| scene.etcd(cluster)) {
        Some(Ok(etcd)) => etcd,
        Some(Err(reason)) if is_unsettled(member, component, post, scene.roster, scene.policy) => return Err(reason),
        _ => return Ok(None),
    };
    let case = Case { member, component, post, etcd, scene };
    let is_due = auxiliaries::is_due(component, scene.roster, scene.policy);
    let action = match (&post.tenure, post.tenure.id().and_then(|id| etcd.with_id(id))) {
        (Tenure::Founding | Tenure::Retired, _) => return Ok(None),
        (Tenure::Vacant, _) if is_due => auxiliaries::close(case),
        (Tenure::Vacant, _) => case.fill(),
        (Tenure::Retiring { .. }, None) => case.change(PostChange::Retire),
        (_, None) => case.change(PostChange::Vacate(rebuilding::record(post, scene.seen.now))),
        (Tenure::Broken { .. }, Some(peer)) => rebuilding::remove(peer, case),
        (Tenure::Learning(_), Some(peer)) if is_due && !peer.voter => scene.remove(peer, etcd),
        (Tenure::Learning(_), Some(peer)) => case.settle(peer),
        (_, Some(peer)) if !peer.voter => case.seat(peer),
        (_, Some(peer)) if post.moved => case.follow_address(peer),
        (_, Some(peer)) if matches!(component, Component::Auxiliary(_)) => return auxiliaries::next(peer, case),
        (_, Some(_)) => return Ok(None),
    };
    action.map(Some)
}

impl Case<'_> {
    fn change(self, change: PostChange) -> Result<Action, Reason> {
        Ok(Entry::Post(self.component, change).into())
    }

    fn seat(self, peer: &Peer) -> Result<Action, Reason> {
        let seat = self.etcd.seat(peer, &member_name(&self.member.identity.name, self.component))?;
        if self.post.tenure == Tenure::Learning(seat.clone()) {
            return Err(self.its_own_turn());
        }
        self.change(PostChange::Seat(seat))
    }

    fn its_own_turn(self) -> Reason {
        if self.post.claim == Claim::Unfit { Reason::Unfit } else { self.scene.its_own_turn(self.member) }
    }

    fn fill(self) -> Result<Action, Reason> {
        let Self { member, component, post, etcd, scene } = self;
        let found = etcd.peer_of(member, component, scene.roster);
        match found {
            // Whoever added it has decided for a rebuild: an operator, or a steward that was then interrupted.
            Some(_) => rebuilding::is_in_service(member, scene.policy)?,
            None => rebuilding::may_refill(member, post, scene.policy, scene.seen.now)?,
        }
        match found {
            // Until it is ready, the node's old member may still be running at that address.
            _ if post.claim != Claim::Ready => Err(self.its_own_turn()),
            None => queue::add_learner(member, component, etcd, scene),
            Some(peer) if !peer.has_started() => self.seat(peer),
            Some(peer) => self.evict_stranger(peer),
        }
    }

    /// It has run at this post's address with data that the node knows nothing of, so its ID is never used again.
    fn evict_stranger(self, peer: &Peer) -> Result<Action, Reason> {
        match peer.silence >= Some(crate::membership::DEAD_AFTER) {
            true => self.scene.release(peer, self.etcd),
            false => Err(Reason::AddressTaken(peer.label())),
        }
    }

    /// No clock runs against a learner here: a large database takes as long as it takes.
    fn settle(self, peer: &Peer) -> Result<Action, Reason> {
        let (claim, own) = (&self.post.claim, peer.hex_id());
        let is_broken = matches!(claim, Claim::Broken { id, .. } if *id == own);
        if peer.voter && (peer.has_started() || is_broken) {
            return self.change(PostChange::Vote);
        }
        if is_broken {
            return rebuilding::remove(peer, self);
        }
        // A learner is made anew, because older releases of etcd turn one whose address they update into a voter.
        if !peer.peer_urls.contains(&self.post.sockets.peer_url()) {
            return self.scene.release(peer, self.etcd);
        }
        if !peer.has_started() {
            return self.seat(peer);
        }
        // Only a node that has seen its member answer refuses to start it again without its log.
        if *claim != (Claim::Holds { id: own }) && self.scene.obeys(Rule::LiveLearner) {
            return Err(self.its_own_turn());
        }
        self.scene.promote(self.member, peer, self.etcd)
    }

    fn follow_address(self, peer: &Peer) -> Result<Action, Reason> {
        let peer_url = self.post.sockets.peer_url();
        let aside = format!("https://{}", SocketAddr::new(self.post.sockets.peer.ip(), 1));
        match self.etcd.at(&peer_url) {
            Some(found) if found.id == peer.id => self.change(PostChange::Arrive),
            // etcd lists no URL twice. Of two members that have swapped, one steps aside to an unused port.
            Some(other) if self.has_moved(other) && !peer.peer_urls.contains(&aside) => {
                self.etcd.order(Reconfigure::Update { id: peer.id, peer_url: aside })
            }
            Some(other) => Err(Reason::AddressTaken(other.label())),
            None => self.etcd.order(Reconfigure::Update { id: peer.id, peer_url }),
        }
    }

    fn has_moved(self, peer: &Peer) -> bool {
        let owner = self.etcd.owner_of(peer, self.scene.roster);
        owner.and_then(|(member, component)| member.posts.get(&component)).is_some_and(|post| post.moved)
    }
}
