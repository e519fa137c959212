//! Notices that etcd's revision has gone back, as when the controllers boot from older disks.
//!
//! A client that watches from a later revision hears nothing, and gets no error. Only a new epoch makes it list again.
//! The controllers cannot remember what their disks have forgotten, so each node keeps a [`Receipt`] for them.

use std::{net::SocketAddr, time::Duration};

use evenkeel_api::{
    membership::{Member, Membership, Role},
    node_state::NodeState,
    rollout::Regression,
};
use evenkeel_config::Component;
use evenkeel_pki::{Sealed, Secrets};
use serde::{Deserialize, Serialize};

use super::epoch;

const SEALED_AS: &str = "revision receipt";
/// The longest that a controller holds back its answer to a node.
const LONG_POLL: Duration = Duration::from_secs(20);
/// About this often, some worker gets a new receipt. A rollback to a disk that is newer than the last receipt
/// goes unnoticed.
const RECEIPT_EVERY: Duration = Duration::from_secs(3);
/// Longer than a reboot takes.
const TAKEN_OVER_AFTER: Duration = Duration::from_secs(120);

/// What one run of a controller's agent has read from etcd, each time with a quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revisions {
    /// Random, and new with each start of the agent.
    pub run: u64,
    pub epoch: u32,
    /// Read before this host's API server could write.
    pub first: i64,
    pub latest: i64,
}

/// Says that etcd had reached a revision. It is sealed, so that no worker can make one up and cause a recovery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    epoch: u32,
    revision: i64,
    issuer: Issuer,
    run: u64,
    /// The ID and the name of each controller that served.
    controllers: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issuer {
    pub id: String,
    pub node_api: SocketAddr,
}

impl Revisions {
    /// `earlier` is what this run had read before.
    pub fn after_reading(earlier: Option<Self>, run: u64, epoch: u32, revision: i64) -> Self {
        match earlier {
            Some(earlier) if earlier.epoch == epoch => Self { latest: revision, ..earlier },
            _ => Self { run, epoch, first: revision, latest: revision },
        }
    }
}

impl Receipt {
    pub fn new(issuer: Issuer, read: Revisions, membership: &Membership) -> Self {
        let serving = membership.controllers().into_iter().filter(|controller| controller.phase.serves());
        let controllers = serving.map(|controller| (controller.id.clone(), controller.identity.name.clone())).collect();
        Self { epoch: read.epoch, revision: read.latest, issuer, run: read.run, controllers }
    }

    pub fn seal(&self, secrets: &Secrets) -> Option<Sealed> {
        secrets.record.seal(SEALED_AS, serde_json::to_vec(self).ok()?).ok()
    }

    /// Absent: no controller of this cluster has issued it.
    pub fn open(sealed: &Sealed, secrets: &Secrets) -> Option<Self> {
        serde_json::from_slice(&secrets.record.open(SEALED_AS, sealed).ok()?).ok()
    }

    /// Where the controller `me` was when it issued this, if that was elsewhere. A copy of it may still run there.
    pub fn former_address(&self, me: &Issuer) -> Option<SocketAddr> {
        let has_moved = self.issuer.id == me.id && self.issuer.node_api != me.node_api;
        if has_moved { Some(self.issuer.node_api) } else { None }
    }

    /// If this is from a later epoch than `membership`'s, the other controllers that could still be in that epoch. When
    /// none of them is, the data has gone back. Absent: it is of no later epoch, or names a controller that cannot be
    /// asked.
    pub fn controllers_of_later_epoch<'a>(&self, me: &Issuer, membership: &'a Membership) -> Option<Vec<&'a Member>> {
        if self.epoch <= membership.epoch {
            return None;
        }
        let others = self.controllers.iter().filter(|(id, _)| *id != me.id);
        others.map(|(id, _)| membership.members.get(id)).collect()
    }

    /// What this proves to the controller `me`, which has read etcd after the receipt arrived.
    pub fn regression(&self, me: &Issuer, read: Revisions, membership: &Membership) -> Option<Regression> {
        if self.epoch != read.epoch {
            return None;
        }
        let was_sole_controller = self.controllers.iter().map(|(id, _)| id).eq([&me.id]);
        // New writes soon make up for the lost ones, but not for those lost before this agent's first read.
        let is_own = self.issuer == *me || was_sole_controller;
        let is_from_earlier_run = is_own && self.run != read.run;
        let reached = if is_from_earlier_run { read.first } else { read.latest };
        if self.revision <= reached {
            return None;
        }
        let is_known = |id: &String| membership.members.contains_key(id) || membership.removed.contains_key(id);
        let newer_controller = self.controllers.iter().find(|(id, _)| !is_known(id)).map(|(_, name)| name.clone());
        Some(Regression { newer_controller, recovered_by: None })
    }
}

/// A controller that could claim the recovery.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub id: &'a str,
    /// The generation that it runs, which the cluster would then follow.
    pub generation: u64,
    /// For how long the controller that has claimed it has not answered.
    pub silence: Duration,
}

/// Whether the candidate should claim the recovery, because it can and no other does.
pub fn may_claim(membership: &Membership, candidate: Candidate) -> bool {
    let Some(regression) = &membership.changes.regression else { return false };
    let is_irreversible = membership.phase().is_some_and(|phase| phase.is_irreversible);
    let oldest_usable = if is_irreversible { membership.goal().generation } else { membership.generation };
    let can_recover = |id: &str| {
        let Some(controller) = membership.members.get(id) else { return false };
        let votes = controller.etcd_members.get(&Component::Etcd).is_some_and(|member| member.member_state.is_voting());
        controller.phase.serves() && votes
    };
    let is_taken = regression.recovered_by.as_deref().is_some_and(can_recover) && candidate.silence < TAKEN_OVER_AFTER;
    regression.newer_controller.is_none()
        && !is_taken
        && can_recover(candidate.id)
        && candidate.generation >= oldest_usable
}

/// A controller that has followed a restore of which this node knows nothing, among the nodes that told their epoch.
///
/// Workers do not count: a worker in a later epoch is how a disk from before a restore is noticed.
pub fn controller_ahead_of(node: &NodeState, membership: &Membership, node_epochs: &[(String, u32)]) -> Option<String> {
    let is_controller = |name: &str| membership.named(name).is_some_and(|member| member.role == Role::Controller);
    let of_controllers: Vec<_> = node_epochs.iter().filter(|(name, _)| is_controller(name)).cloned().collect();
    epoch::ahead_of(node, &of_controllers).map(String::from)
}

/// How long a controller may hold back its answer to `member`. `chance` is a random number from 0 to 1.
///
/// Only a worker's receipt survives a rollback of the controllers' disks, so the fewer workers there are, the more
/// often each gets a new one.
pub fn long_poll(membership: &Membership, member: &Member, chance: f64) -> Duration {
    if member.role == Role::Controller {
        return LONG_POLL;
    }
    let workers = membership.members.values().filter(|other| other.role == Role::Worker).take(20).count();
    // The chance keeps workers that were woken together from staying in step.
    RECEIPT_EVERY.mul_f64(workers as f64 * (0.5 + chance / 2.0)).min(LONG_POLL)
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        etcd::{EtcdMember, EtcdMemberState, Sockets},
        membership::Phase,
    };

    use super::*;
    use crate::membership::admission::tests::{member, membership_of};

    fn controller(number: u8) -> Member {
        let mut controller = member(number, Role::Controller, Phase::Member);
        let at = controller.profile.endpoints.node_api;
        let voting =
            EtcdMember::new(Sockets { client: at, peer: at }, EtcdMemberState::Voting { id: number.to_string() });
        controller.etcd_members.insert(Component::Etcd, voting);
        controller
    }

    fn issuer(number: u8) -> Issuer {
        let controller = controller(number);
        Issuer { id: controller.id, node_api: controller.profile.endpoints.node_api }
    }

    fn membership(controllers: u8) -> Membership {
        membership_of((1..=controllers).map(controller))
    }

    fn candidate(id: &str) -> Candidate<'_> {
        Candidate { id, generation: 5, silence: Duration::ZERO }
    }

    fn read(run: u64, first: i64, latest: i64) -> Revisions {
        Revisions { run, epoch: 1, first, latest }
    }

    #[test]
    fn new_writes_do_not_hide_the_lost_ones() {
        let receipt = Receipt::new(issuer(1), read(1, 10, 500), &membership(1));
        let after_boot = |first, latest| receipt.regression(&issuer(1), read(2, first, latest), &membership(1));
        assert_eq!(after_boot(499, 900), Some(Regression::default()));
        assert_eq!(after_boot(500, 500), None);
        assert!(receipt.regression(&issuer(1), read(1, 10, 499), &membership(1)).is_some());
        assert_eq!(receipt.regression(&issuer(1), read(1, 10, 500), &membership(1)), None);
    }

    #[test]
    fn what_another_controller_said_since_this_one_started_is_no_regression() {
        let receipt = Receipt::new(issuer(2), read(7, 10, 500), &membership(3));
        assert_eq!(receipt.regression(&issuer(1), read(2, 100, 500), &membership(3)), None);
        assert!(receipt.regression(&issuer(1), read(2, 100, 499), &membership(3)).is_some());
    }

    #[test]
    fn a_later_epoch_counts_only_if_no_other_controller_can_have_it() {
        let to_ask = |epoch, then, now| {
            let receipt = Receipt::new(issuer(1), Revisions { epoch, ..read(1, 5, 5) }, &membership(then));
            receipt
                .controllers_of_later_epoch(&issuer(1), &Membership { epoch: 1, ..membership(now) })
                .map(|all| all.len())
        };
        assert_eq!(
            [to_ask(9, 1, 1), to_ask(9, 3, 3), to_ask(9, 3, 2), to_ask(1, 3, 3)],
            [Some(0), Some(2), None, None]
        );
        let before_a_restore = Receipt::new(issuer(1), read(1, 5, 500), &membership(1));
        assert_eq!(
            before_a_restore.regression(&issuer(1), Revisions { epoch: 9, ..read(2, 1, 1) }, &membership(1)),
            None
        );
    }

    #[test]
    fn data_from_before_a_controller_joined_never_takes_the_cluster_over() {
        let receipt = Receipt::new(issuer(2), read(1, 10, 500), &membership(2));
        let mut old = membership(1);
        old.changes.regression = receipt.regression(&issuer(1), read(2, 100, 100), &old);
        assert!(old.changes.regression.as_ref().unwrap().reason(&old).contains("before the controller n2 joined"));
        assert!(!may_claim(&old, candidate(&issuer(1).id)));
    }

    #[test]
    fn one_controller_that_is_up_to_date_recovers_until_it_leaves_or_stays_silent() {
        let mut membership = membership(2);
        let [first, second] = [1, 2].map(|number| issuer(number).id);
        assert!(!may_claim(&membership, candidate(&second)));
        membership.changes.regression = Some(Regression { recovered_by: Some(first.clone()), ..Regression::default() });
        assert!(!may_claim(&membership, candidate(&second)));
        assert!(may_claim(&membership, Candidate { silence: TAKEN_OVER_AFTER, ..candidate(&second) }));
        membership.members.get_mut(&first).unwrap().phase = Phase::Departing;
        assert!(may_claim(&membership, candidate(&second)));
        membership.generation = 6;
        assert!(!may_claim(&membership, candidate(&second)));
    }

    #[test]
    fn only_the_clusters_own_receipt_opens() {
        let [own, other] = [0, 0].map(|now| Secrets::generate(now).unwrap());
        let receipt = Receipt::new(issuer(1), read(1, 1, 1), &membership(1));
        assert_eq!(Receipt::open(&receipt.seal(&other).unwrap(), &own), None);
        assert_eq!(Receipt::open(&receipt.seal(&own).unwrap(), &own), Some(receipt));
    }

    #[test]
    fn a_large_cluster_is_polled_no_more_often_for_receipts() {
        let poll = |workers: u8| {
            let membership = membership_of((2..2 + workers).map(|number| member(number, Role::Worker, Phase::Member)));
            long_poll(&membership, &member(2, Role::Worker, Phase::Member), 0.0)
        };
        assert_eq!([poll(1), poll(14), poll(200)], [RECEIPT_EVERY / 2, LONG_POLL, LONG_POLL]);
    }
}
