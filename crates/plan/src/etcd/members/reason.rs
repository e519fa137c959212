//! Why a join, a departure or an etcd member waits. No text holds a duration, as each new one is a write to the membership.

use evenkeel_config::{DatastoreName, EtcdCluster};
use thiserror::Error;

/// Members and nodes are given by name.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum Reason {
    #[error("etcd has no quorum")]
    NoQuorum,
    #[error("etcd has no leader that answers")]
    NoLeader,
    #[error("this controller is no longer the leader")]
    LeaseLost,
    #[error("it is starting its components")]
    NodeStarting,
    #[error("its agent does not answer")]
    AgentSilent,
    #[error("its etcd does not answer")]
    LearnerSilent,
    #[error("it is queued behind {0}, as etcd takes one new member at a time")]
    Behind(String),
    #[error("etcd takes no new member while its voter {0} is down; start it, or run `evenkeel node remove {0}`")]
    VoterDown(String),
    #[error("it has named no address for etcd")]
    NoPeerAddress,
    #[error("the etcd member {0} has its address; remove that member")]
    AddressTaken(String),
    #[error("the etcd member {0} has its name; remove that member")]
    NameTaken(String),
    #[error("the etcd of {0} is about to start")]
    Starting(String),
    #[error("its etcd member is needed: {0}")]
    Needed(Shortfall),
    #[error("its etcd is still catching up")]
    CatchingUp,
    #[error("etcd changes its members only once its voters have been connected for a few seconds")]
    Settling,
    #[error("its etcd may vote only once the voters are seen to have the same data")]
    VotersDiffer,
    #[error("etcd already has a learner")]
    LearnerExists,
    #[error("the datastore {0} has no quorum; start its members, or run `evenkeel etcd recover`")]
    DatastoreDown(DatastoreName),
    #[error("it is not rebuilt, as only {healthy} of the {voters} voters are sound, which is no quorum")]
    OthersLackQuorum { healthy: usize, voters: usize },
    #[error("it is not rebuilt while its node is in maintenance")]
    InMaintenance,
    #[error("it is not rebuilt, as etcd.repair.rebuild is false")]
    RebuildsOff,
    #[error("it has broken {0} times lately, so its next rebuild is put off; check the node's disk and memory")]
    BackingOff(usize),
    #[error("its node cannot start it now; `evenkeel status` there says why")]
    Unfit,
    #[error("it stays until {0} permanent members are healthy voters")]
    TooFewPermanent(u8),
    #[error("the balancer of {0} may still send it requests")]
    InUse(String),
    #[error("the controllers that stay have yet to hear of another etcd voter")]
    OnlyKnownVoter,
    #[error("it retires after the other auxiliary member")]
    RetiresNext,
}

/// Why etcd cannot do without some of its voters.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum Shortfall {
    #[error("no other voter would remain")]
    LastVoter,
    #[error(
        "only {healthy} of the {} remaining voters would be healthy (down: {})",
        healthy + down.len(),
        down.join(", ")
    )]
    NoQuorum { healthy: usize, down: Vec<String> },
}

impl Reason {
    pub(crate) fn no_quorum(cluster: EtcdCluster) -> Self {
        match cluster {
            EtcdCluster::Main => Self::NoQuorum,
            EtcdCluster::Datastore(name) => Self::DatastoreDown(name),
        }
    }

    /// What etcd means by refusing a step, if it only means "not yet".
    pub(super) fn of_refusal(message: &str) -> Option<Self> {
        let known = [
            ("in sync with leader", Self::CatchingUp),
            ("unhealthy cluster", Self::Settling),
            ("not enough started members", Self::Settling),
            ("too many learner members", Self::LearnerExists),
        ];
        known.into_iter().find(|(text, _)| message.contains(text)).map(|(_, reason)| reason)
    }

    /// What to show the operator. A node that is simply starting up needs no explanation.
    pub(super) fn to_report(&self) -> Option<String> {
        if *self == Self::NodeStarting { None } else { Some(self.to_string()) }
    }
}
