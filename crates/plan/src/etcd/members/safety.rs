//! The safety rules for changes to etcd's members. Search for a rule's name to find where it is checked.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// The planner is generic over this, so that the simulator can show what goes wrong without each rule.
/// evenkeel itself is compiled with [`AllRules`] alone, and so has no way to turn a rule off.
pub trait SafetyRules: Copy {
    fn enforces(self, rule: Rule) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllRules;

impl SafetyRules for AllRules {
    fn enforces(self, _: Rule) -> bool {
        true
    }
}
