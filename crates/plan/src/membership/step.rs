//! The changes that the planner asks for.

use std::fmt;

use crate::{
    roster::{Member, Phase, Roster, Seat},
    tokens,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The ID of the node for whose sake it is taken.
    pub node: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Roster(Entry),
    /// Sent to the member `at`, which is the leader.
    Etcd {
        at: u64,
        change: Reconfigure,
    },
}

/// A change to a node's entry in the roster.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Seat(Seat),
    /// Its etcd member is gone, so it starts over.
    Unseat,
    Complete,
    GiveUp,
    /// etcd's list has confirmed that it has no member there.
    Expel,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reconfigure {
    AddLearner(String),
    Promote(u64),
    RemoveLearner(u64),
    RemoveVoter { id: u64, healthy: bool },
    MoveLeader(u64),
}

impl Action {
    /// Lowest first. etcd can refuse a step for a long time, so none comes before one that might end that refusal.
    pub(super) fn urgency(&self) -> u8 {
        let Self::Etcd { change, .. } = self else { return 0 };
        match change {
            Reconfigure::RemoveLearner(_) => 1,
            Reconfigure::RemoveVoter { healthy: false, .. } => 2,
            Reconfigure::RemoveVoter { healthy: true, .. } => 3,
            Reconfigure::MoveLeader(_) => 4,
            Reconfigure::Promote(_) => 5,
            Reconfigure::AddLearner(_) => 6,
        }
    }
}

impl From<Entry> for Action {
    fn from(entry: Entry) -> Self {
        Self::Roster(entry)
    }
}

impl Entry {
    /// Makes the change, unless the node has moved on from `planned`, the entry that it was decided on.
    pub fn apply(&self, planned: &Member, roster: &mut Roster) -> bool {
        let is_as_planned = |member: &&mut Member| member.phase == planned.phase && member.seat == planned.seat;
        let Some(member) = roster.members.get_mut(&planned.id).filter(is_as_planned) else { return false };
        member.waiting = None;
        match self {
            Self::Seat(seat) => member.seat = Some(seat.clone()),
            Self::Unseat => (member.phase, member.seat) = (Phase::Admitted, None),
            Self::GiveUp => member.phase = Phase::Departing,
            Self::Expel => member.phase = Phase::Expelled,
            Self::Complete => {
                member.phase = Phase::Member;
                tokens::spend(roster, &planned.id);
            }
        }
        true
    }
}

/// In the past tense, for the log.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Roster(Entry::Seat(seat)) => {
                write!(f, "gave it the etcd seat {} among {}", seat.id, seat.initial_cluster)
            }
            Self::Roster(Entry::Unseat) => write!(f, "cleared its seat, as that etcd member is gone"),
            Self::Roster(Entry::Complete) => write!(f, "its join is complete"),
            Self::Roster(Entry::GiveUp) => write!(f, "gave up its join, as its agent has long been silent"),
            Self::Roster(Entry::Expel) => write!(f, "began to shut it out"),
            Self::Etcd { change, .. } => match change {
                Reconfigure::AddLearner(url) => write!(f, "added an etcd learner at {url}"),
                Reconfigure::Promote(id) => write!(f, "promoted the etcd learner {id:x}"),
                Reconfigure::RemoveLearner(id) => write!(f, "removed the etcd learner {id:x}"),
                Reconfigure::RemoveVoter { id, .. } => write!(f, "removed the etcd voter {id:x}"),
                Reconfigure::MoveLeader(id) => write!(f, "moved etcd's leadership to {id:x}"),
            },
        }
    }
}
