//! The changes that the planner asks for.

use std::fmt;

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, Rebuild, Sockets},
    membership::{AddedMember, Member, Membership, Phase, tokens},
};
use evenkeel_config::{Component, EtcdCluster};

use super::{rebuild::REBUILDS_KEPT, reports::apply_reported_state};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Membership(MembershipChange),
    /// Sent to the member `at`, which is etcd's leader.
    Etcd {
        cluster: EtcdCluster,
        at: u64,
        change: Reconfigure,
    },
}

/// A change to a node's entry in the membership.
#[derive(Clone, Debug, PartialEq)]
pub enum MembershipChange {
    AddedMember(AddedMember),
    /// A joining controller's learner is gone, so the join starts over.
    RestartJoin,
    Complete,
    GiveUp,
    /// etcd's member lists have confirmed that the node is in none of them.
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
    PeerUrlUpdated,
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

impl From<MembershipChange> for Action {
    fn from(change: MembershipChange) -> Self {
        Self::Membership(change)
    }
}

impl MembershipChange {
    /// Makes the change, unless the membership's epoch or the node's entry is no longer what it was planned from.
    pub fn apply(&self, planned: &Member, epoch: u32, membership: &mut Membership) -> bool {
        let Some(member) = membership.members.get_mut(&planned.id) else { return false };
        if membership.epoch != epoch || member.phase != planned.phase || member.added_member != planned.added_member {
            return false;
        }
        match self {
            Self::EtcdMember(component, change) => {
                let Some(was) = planned.etcd_members.get(component) else { return false };
                let Some(etcd_member) = member.etcd_members.get_mut(component) else { return false };
                let is_as_planned = member.maintenance == planned.maintenance
                    && etcd_member.member_state == was.member_state
                    && etcd_member.sockets == was.sockets;
                if is_as_planned {
                    change.apply(etcd_member);
                }
                return is_as_planned;
            }
            Self::AddedMember(added_member) => member.added_member = Some(added_member.clone()),
            Self::RestartJoin => {
                member.phase = Phase::Admitted;
                member.added_member = None;
            }
            Self::GiveUp => member.phase = Phase::Departing,
            Self::Expel => {
                member.phase = Phase::Expelled;
                for etcd_member in member.etcd_members.values_mut() {
                    if etcd_member.member_state != EtcdMemberState::Retired {
                        EtcdMemberChange::Vacate(None).apply(etcd_member);
                    }
                }
            }
            Self::Complete => {
                member.phase = Phase::Member;
                if let Some(AddedMember { id, .. }) = member.added_member.take()
                    && let Some(control_plane) = member.profile.endpoints.control_plane
                {
                    let sockets = Sockets { client: control_plane.etcd, peer: control_plane.etcd_peer };
                    let voter = EtcdMember::new(sockets, EtcdMemberState::Voting { id });
                    member.etcd_members.insert(Component::Etcd, voter);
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
                etcd_member.rebuilds.drain(..etcd_member.rebuilds.len().saturating_sub(REBUILDS_KEPT));
            }
            Self::AddedMember(added_member) => {
                etcd_member.member_state = EtcdMemberState::Learning(added_member.clone())
            }
            Self::Vote => etcd_member.member_state = EtcdMemberState::Voting { id },
            Self::PeerUrlUpdated => etcd_member.moved = false,
            Self::BeginRetiring => etcd_member.member_state = EtcdMemberState::Retiring { id },
            Self::Retire => {
                etcd_member.member_state = EtcdMemberState::Retired;
                etcd_member.moved = false;
            }
        }
        etcd_member.waiting = None;
        apply_reported_state(etcd_member);
    }
}

/// In the past tense, for the log.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut assigned = |component: &Component, AddedMember { id, initial_cluster }: &AddedMember| {
            write!(f, "assigned it the {component} member {id} of {initial_cluster}")
        };
        match self {
            Self::Membership(MembershipChange::AddedMember(added_member)) => assigned(&Component::Etcd, added_member),
            Self::Membership(MembershipChange::RestartJoin) => {
                write!(f, "restarted its join, as its etcd learner is gone")
            }
            Self::Membership(MembershipChange::Complete) => write!(f, "its join is complete"),
            Self::Membership(MembershipChange::GiveUp) => {
                write!(f, "gave up its join, as its agent has long been silent")
            }
            Self::Membership(MembershipChange::Expel) => write!(f, "began to shut it out"),
            Self::Membership(MembershipChange::EtcdMember(component, change)) => match change {
                EtcdMemberChange::AddedMember(added_member) => assigned(component, added_member),
                EtcdMemberChange::Vacate(Some(Rebuild { cause, .. })) => {
                    write!(f, "its {component} is to be rebuilt, as {cause}")
                }
                EtcdMemberChange::Vacate(None) => write!(f, "its {component} is no member any more"),
                EtcdMemberChange::Vote => write!(f, "its {component} votes"),
                EtcdMemberChange::PeerUrlUpdated => write!(f, "its {component} is listed at its new address"),
                EtcdMemberChange::BeginRetiring => write!(f, "its {component} begins to retire"),
                EtcdMemberChange::Retire => write!(f, "its {component} has retired"),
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
