//! What must never happen, and the rules that the simulator can leave out to make it happen.

use evenkeel_plan::etcd::members::{Rule, SafetyRules};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    /// A step of ours left the voters without a working majority, or without a lasting one.
    QuorumLost,
    /// A leader lacks a committed write.
    WritesLost,
    /// The data of a voter was moved or deleted while etcd still counted on it.
    VoterDataDropped,
    /// A voter started without the log that holds its votes.
    VoterForgot,
    SecondBootstrap,
    /// A change was sent without the lease, or on top of one that it knew nothing of.
    TwoChangesAtOnce,
    /// A node that is being removed got a new member.
    RemovedNodeReturned,
    /// A voter with sound data was given up.
    NeedlessRebuild,
    RebuildWithoutQuorum,
    /// In maintenance, or with rebuilds turned off.
    RebuildWhilePaused,
    NoBackOff,
    /// An auxiliary member was removed while too few permanent ones were healthy.
    RetiredEarly,
    /// An auxiliary member was removed while a balancer sent it requests.
    RetiredInUse,
    /// The faults have stopped and a quorum has survived, and still the cluster is not whole.
    NoConvergence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    Cluster(Rule),
    /// A member that has voted never starts without its log.
    LogRequired,
    /// Only a member that may bootstrap its cluster starts with the flags for that.
    FirstControllerOnly,
    /// A membership view that is older than the last is ignored.
    NewestView,
    /// Data is moved only for a new member ID, never on the node's own verdict.
    DataStaysUntilAdded,
    /// An earlier member's data is moved before a new one starts.
    FreshDirectory,
    /// A member that knows no leader is not broken.
    CutOffIsNotBroken,
    /// Crashes on a full disk are not the data's fault.
    FullDiskIsNotDamage,
    /// Only a majority's hash counts against a member.
    MajorityOfHashes,
}

/// The planner's safety rules, without the one that a history leaves out.
#[derive(Clone, Copy, Debug)]
pub struct AllRulesBut(pub Option<Safeguard>);

impl SafetyRules for AllRulesBut {
    fn enforces(self, rule: Rule) -> bool {
        self.0 != Some(Safeguard::Cluster(rule))
    }
}

impl Safeguard {
    pub const OF_THE_LEADER: [Rule; 12] = [
        Rule::OthersHaveQuorum,
        Rule::QuorumRemains,
        Rule::ProvenList,
        Rule::OneAtATime,
        Rule::BootstrapOnce,
        Rule::RemovedStaysOut,
        Rule::BackOff,
        Rule::Paused,
        Rule::LiveLearner,
        Rule::VotersAgree,
        Rule::EnoughPermanent,
        Rule::Unused,
    ];

    pub const OF_A_NODE: [Self; 8] = [
        Self::LogRequired,
        Self::FirstControllerOnly,
        Self::NewestView,
        Self::DataStaysUntilAdded,
        Self::FreshDirectory,
        Self::CutOffIsNotBroken,
        Self::FullDiskIsNotDamage,
        Self::MajorityOfHashes,
    ];
}
