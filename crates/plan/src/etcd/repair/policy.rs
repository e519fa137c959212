//! What the operator has asked of the leader, and the safety rules that it keeps.

use std::collections::BTreeSet;

use evenkeel_api::membership::Member;
use evenkeel_config::{Cluster, DatastoreName};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub rebuild: bool,
    pub auxiliaries_until: Option<u8>,
    pub datastores: BTreeSet<DatastoreName>,
    pub rules: Rules,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// A broken voter is removed only while the other voters are a sound quorum without it.
    OthersHaveQuorum,
    /// A voter departs or retires only if those that remain have a sound quorum.
    QuorumRemains,
    /// No list of members is acted on unless a linearizable read has just proven it.
    ProvenList,
    /// Only the holder of the lease changes members, and only while the membership is as it was planned from.
    OneAtATime,
    /// A datastore is bootstrapped once.
    BootstrapOnce,
    /// A node that is being removed gets no new member.
    RemovedStaysOut,
    /// Rebuilds that repeat are put off for longer and longer.
    BackOff,
    /// Nothing is rebuilt in maintenance, or when rebuilds are turned off.
    Paused,
    /// A learner is promoted only while it and its agent answer.
    LiveLearner,
    /// A learner is promoted only if no voter's data differs from another's.
    VotersAgree,
    /// An auxiliary member retires only when enough permanent members are healthy voters.
    EnoughPermanent,
    /// An auxiliary member is removed only when no balancer uses it.
    Unused,
}

/// The product keeps them all. The simulator leaves out each in turn, to show what it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    left_out: u16,
}

impl Rule {
    pub const ALL: [Self; 12] = [
        Self::OthersHaveQuorum,
        Self::QuorumRemains,
        Self::ProvenList,
        Self::OneAtATime,
        Self::BootstrapOnce,
        Self::RemovedStaysOut,
        Self::BackOff,
        Self::Paused,
        Self::LiveLearner,
        Self::VotersAgree,
        Self::EnoughPermanent,
        Self::Unused,
    ];
}

impl Rules {
    pub const ALL: Self = Self { left_out: 0 };

    pub fn without(self, rule: Rule) -> Self {
        Self { left_out: self.left_out | 1 << rule as u16 }
    }

    pub fn has(self, rule: Rule) -> bool {
        self.left_out & 1 << rule as u16 == 0
    }
}

impl Policy {
    pub fn of(cluster: &Cluster) -> Self {
        Self {
            rebuild: cluster.etcd.repair.rebuild,
            auxiliaries_until: cluster.etcd.auxiliaries_until,
            datastores: cluster.etcd.datastores.keys().copied().collect(),
            rules: Rules::ALL,
        }
    }

    /// Whether this node's etcd members are kept filled.
    pub(crate) fn keeps_etcd_members_of(&self, member: &Member) -> bool {
        member.phase.serves() || (member.phase.is_leaving() && !self.rules.has(Rule::RemovedStaysOut))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::of(&Cluster::default())
    }
}
