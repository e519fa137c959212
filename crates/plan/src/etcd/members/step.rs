//! The changes that the planner asks for.

use std::fmt;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, Rebuild, Sockets},
    membership::{AddedMember, Member, Membership, Phase, tokens},
};
use evenkeel_config::{Component, EtcdCluster};

use crate::etcd::repair;

#[derive(Clone, Debug, PartialEq)]
pub struct MemberStep {
    /// The ID of the node for whose sake it is taken.
    pub node: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Membership(Entry),
    /// Sent to the member `at`, which is the leader.
    Etcd {
        cluster: EtcdCluster,
        at: u64,
        change: Reconfigure,
    },
}

/// A change to a node's entry in the membership.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    AddedMember(AddedMember),
    /// Its etcd member is gone, so it starts over.
    Unseat,
    Complete,
    GiveUp,
    /// The lists of etcd's members have confirmed that it has none there.
    Expel,
    EtcdMember(Component, EtcdMemberChange),
}

#[derive(Clone, Debug, PartialEq)]
pub enum EtcdMemberChange {
    /// Its member is gone from a proven list.
    Vacate(Option<Rebuild>),
    AddedMember(AddedMember),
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
        Self::Membership(entry)
    }
}

impl Entry {
    /// Makes the change, unless the node has moved on from `planned`, the entry that it was decided on.
    pub fn apply(&self, planned: &Member, membership: &mut Membership) -> bool {
        let is_as_planned =
            |member: &&mut Member| member.phase == planned.phase && member.added_member == planned.added_member;
        let Some(member) = membership.members.get_mut(&planned.id).filter(is_as_planned) else { return false };
        match self {
            Self::EtcdMember(component, change) => {
                let was = planned.etcd_members.get(component).filter(|_| member.maintenance == planned.maintenance);
                let is_as_planned = |etcd_member: &&mut EtcdMember| {
                    was.is_some_and(|was| {
                        (&was.member_state, was.sockets) == (&etcd_member.member_state, etcd_member.sockets)
                    })
                };
                return member
                    .etcd_members
                    .get_mut(component)
                    .filter(is_as_planned)
                    .map(|etcd_member| change.apply(etcd_member))
                    .is_some();
            }
            Self::AddedMember(added_member) => member.added_member = Some(added_member.clone()),
            Self::Unseat => (member.phase, member.added_member) = (Phase::Admitted, None),
            Self::GiveUp => member.phase = Phase::Departing,
            Self::Expel => {
                member.phase = Phase::Expelled;
                let unretired = member
                    .etcd_members
                    .values_mut()
                    .filter(|etcd_member| etcd_member.member_state != EtcdMemberState::Retired);
                unretired.for_each(|etcd_member| EtcdMemberChange::Vacate(None).apply(etcd_member));
            }
            Self::Complete => {
                member.phase = Phase::Member;
                if let Some((AddedMember { id, .. }, at)) =
                    member.added_member.take().zip(member.profile.endpoints.control_plane)
                {
                    let sockets = Sockets { client: at.etcd, peer: at.etcd_peer };
                    member
                        .etcd_members
                        .insert(Component::Etcd, EtcdMember::new(sockets, EtcdMemberState::Voting { id }));
                }
            }
        }
        member.waiting = None;
        if *self == Self::Complete {
            tokens::spend(membership, &planned.id);
        }
        true
    }
}

impl EtcdMemberChange {
    fn apply(&self, etcd_member: &mut EtcdMember) {
        let id = etcd_member.member_state.id().unwrap_or_default().to_owned();
        match self {
            Self::Vacate(rebuild) => {
                etcd_member.member_state = EtcdMemberState::Vacant;
                etcd_member.moved = false;
                etcd_member.rebuilds.extend(rebuild.clone());
                etcd_member.rebuilds.drain(..etcd_member.rebuilds.len().saturating_sub(repair::REBUILDS_KEPT));
            }
            Self::AddedMember(added_member) => {
                etcd_member.member_state = EtcdMemberState::Learning(added_member.clone())
            }
            Self::Vote => etcd_member.member_state = EtcdMemberState::Voting { id },
            Self::Arrive => etcd_member.moved = false,
            Self::BeginRetiring => etcd_member.member_state = EtcdMemberState::Retiring { id },
            Self::Retire => (etcd_member.member_state, etcd_member.moved) = (EtcdMemberState::Retired, false),
        }
        etcd_member.waiting = None;
        repair::heed_claim(etcd_member);
    }
}

/// In the past tense, for the log.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut data_member_id = |etcd_member: &Component, AddedMember { id, initial_cluster }: &AddedMember| {
            write!(f, "gave it the {etcd_member} seat {id} among {initial_cluster}")
        };
        match self {
            Self::Membership(Entry::AddedMember(added_member)) => data_member_id(&Component::Etcd, added_member),
            Self::Membership(Entry::Unseat) => write!(f, "cleared its seat, as that etcd member is gone"),
            Self::Membership(Entry::Complete) => write!(f, "its join is complete"),
            Self::Membership(Entry::GiveUp) => write!(f, "gave up its join, as its agent has long been silent"),
            Self::Membership(Entry::Expel) => write!(f, "began to shut it out"),
            Self::Membership(Entry::EtcdMember(etcd_member, change)) => match change {
                EtcdMemberChange::AddedMember(added_member) => data_member_id(etcd_member, added_member),
                EtcdMemberChange::Vacate(Some(Rebuild { cause, .. })) => {
                    write!(f, "its {etcd_member} is to be rebuilt, as {cause}")
                }
                EtcdMemberChange::Vacate(None) => write!(f, "its {etcd_member} is no member any more"),
                EtcdMemberChange::Vote => write!(f, "its {etcd_member} votes"),
                EtcdMemberChange::Arrive => write!(f, "its {etcd_member} is listed at its new address"),
                EtcdMemberChange::BeginRetiring => write!(f, "its {etcd_member} begins to retire"),
                EtcdMemberChange::Retire => write!(f, "its {etcd_member} has retired"),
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
