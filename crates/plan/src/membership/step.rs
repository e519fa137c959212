//! The changes that the planner asks for.

use std::fmt;

use evenkeel_config::{Component, EtcdCluster};

use crate::{
    post::{Post, Rebuild, Sockets, Tenure},
    roster::{Member, Phase, Roster, Seat},
    seating, tokens,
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
        cluster: EtcdCluster,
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
    /// The lists of etcd's members have confirmed that it has none there.
    Expel,
    Post(Component, PostChange),
}

#[derive(Clone, Debug, PartialEq)]
pub enum PostChange {
    /// Its member is gone from a proven list.
    Vacate(Option<Rebuild>),
    Seat(Seat),
    Vote,
    /// etcd lists it at its present address.
    Arrive,
    BeginRetiring,
    Retire,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reconfigure {
    AddLearner(String),
    Promote(u64),
    RemoveLearner(u64),
    RemoveVoter { id: u64, healthy: bool },
    MoveLeader(u64),
    Update { id: u64, peer_url: String },
}

impl Action {
    /// Lowest first. etcd can refuse a step for a long time, so none comes before one that might end that refusal.
    pub(super) fn urgency(&self) -> u8 {
        let Self::Etcd { change, .. } = self else { return 0 };
        match change {
            Reconfigure::RemoveLearner(_) => 1,
            Reconfigure::RemoveVoter { healthy: false, .. } => 2,
            Reconfigure::Update { .. } => 3,
            Reconfigure::RemoveVoter { healthy: true, .. } => 4,
            Reconfigure::MoveLeader(_) => 5,
            Reconfigure::Promote(_) => 6,
            Reconfigure::AddLearner(_) => 7,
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
        match self {
            Self::Post(component, change) => {
                let was = planned.posts.get(component).filter(|_| member.maintenance == planned.maintenance);
                let is_as_planned = |post: &&mut Post| {
                    was.is_some_and(|was| (&was.tenure, was.sockets) == (&post.tenure, post.sockets))
                };
                return member.posts.get_mut(component).filter(is_as_planned).map(|post| change.apply(post)).is_some();
            }
            Self::Seat(seat) => member.seat = Some(seat.clone()),
            Self::Unseat => (member.phase, member.seat) = (Phase::Admitted, None),
            Self::GiveUp => member.phase = Phase::Departing,
            Self::Expel => {
                member.phase = Phase::Expelled;
                let unretired = member.posts.values_mut().filter(|post| post.tenure != Tenure::Retired);
                unretired.for_each(|post| PostChange::Vacate(None).apply(post));
            }
            Self::Complete => {
                member.phase = Phase::Member;
                if let Some((Seat { id, .. }, at)) = member.seat.take().zip(member.profile.endpoints.control_plane) {
                    let sockets = Sockets { client: at.etcd, peer: at.etcd_peer };
                    member.posts.insert(Component::Etcd, Post::new(sockets, Tenure::Voting { id }));
                }
            }
        }
        member.waiting = None;
        if *self == Self::Complete {
            tokens::spend(roster, &planned.id);
        }
        true
    }
}

impl PostChange {
    fn apply(&self, post: &mut Post) {
        let id = post.tenure.id().unwrap_or_default().to_owned();
        match self {
            Self::Vacate(rebuild) => {
                (post.tenure, post.moved) = (Tenure::Vacant, false);
                post.rebuilds.extend(rebuild.clone());
                post.rebuilds.drain(..post.rebuilds.len().saturating_sub(seating::REBUILDS_KEPT));
            }
            Self::Seat(seat) => post.tenure = Tenure::Learning(seat.clone()),
            Self::Vote => post.tenure = Tenure::Voting { id },
            Self::Arrive => post.moved = false,
            Self::BeginRetiring => post.tenure = Tenure::Retiring { id },
            Self::Retire => (post.tenure, post.moved) = (Tenure::Retired, false),
        }
        post.waiting = None;
        seating::heed_claim(post);
    }
}

/// In the past tense, for the log.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut seated = |post: &Component, Seat { id, initial_cluster }: &Seat| {
            write!(f, "gave it the {post} seat {id} among {initial_cluster}")
        };
        match self {
            Self::Roster(Entry::Seat(seat)) => seated(&Component::Etcd, seat),
            Self::Roster(Entry::Unseat) => write!(f, "cleared its seat, as that etcd member is gone"),
            Self::Roster(Entry::Complete) => write!(f, "its join is complete"),
            Self::Roster(Entry::GiveUp) => write!(f, "gave up its join, as its agent has long been silent"),
            Self::Roster(Entry::Expel) => write!(f, "began to shut it out"),
            Self::Roster(Entry::Post(post, change)) => match change {
                PostChange::Seat(seat) => seated(post, seat),
                PostChange::Vacate(Some(Rebuild { cause, .. })) => write!(f, "its {post} is to be rebuilt, as {cause}"),
                PostChange::Vacate(None) => write!(f, "its {post} is no member any more"),
                PostChange::Vote => write!(f, "its {post} votes"),
                PostChange::Arrive => write!(f, "its {post} is listed at its new address"),
                PostChange::BeginRetiring => write!(f, "its {post} begins to retire"),
                PostChange::Retire => write!(f, "its {post} has retired"),
            },
            Self::Etcd { cluster, change, .. } => match change {
                Reconfigure::AddLearner(url) => write!(f, "added an {cluster} learner at {url}"),
                Reconfigure::Promote(id) => write!(f, "promoted the {cluster} learner {id:x}"),
                Reconfigure::RemoveLearner(id) => write!(f, "removed the {cluster} learner {id:x}"),
                Reconfigure::RemoveVoter { id, .. } => write!(f, "removed the {cluster} voter {id:x}"),
                Reconfigure::MoveLeader(id) => write!(f, "moved {cluster}'s leadership to {id:x}"),
                Reconfigure::Update { id, peer_url } => write!(f, "moved the {cluster} voter {id:x} to {peer_url}"),
            },
        }
    }
}
