//! What a node stores of its cluster, and whether it belongs to it.

use std::net::SocketAddr;

use evenkeel_config::Component;
use evenkeel_pki::Sealed;
use serde::{Deserialize, Serialize};

use crate::{
    diagnosis::Diagnosis, etcd::EtcdMemberState, membership::MembershipView, node_api::TokenSecret, rollout::Goal,
};

impl ClusterView {
    /// It stays out even while the original is off, or a reboot of that would hand the node over.
    pub fn stay_out_as_duplicate(&mut self, failure: Diagnosis) {
        if self.join_state == JoinState::Member {
            self.join_state = JoinState::Duplicate { failure };
        }
    }

    pub fn is_duplicate(&self) -> bool {
        matches!(self.join_state, JoinState::Duplicate { .. })
    }

    pub fn member_state(&self, member: Component) -> Option<&EtcdMemberState> {
        Some(&self.membership_view.as_ref()?.me.etcd_members.get(&member)?.member_state)
    }

    pub fn has_renewal_turn(&self) -> bool {
        self.membership_view.as_ref().is_some_and(|membership_view| membership_view.may_renew)
    }

    pub fn goal(&self) -> Option<Goal> {
        self.membership_view.as_ref().map(|membership_view| membership_view.goal)
    }

    pub fn is_rolling(&self) -> bool {
        self.goal().is_some_and(|goal| goal.is_rolling)
    }

    pub fn is_joining(&self) -> bool {
        matches!(self.join_state, JoinState::Joining { .. } | JoinState::GivingUp { .. })
    }

    /// A join's failure is told only once the join is undone, and then its cause and not what the undoing broke.
    pub fn failure_to_tell(&self, latest: Option<Diagnosis>) -> Option<Diagnosis> {
        match &self.join_state {
            JoinState::Undone { failure } => Some(failure.clone()),
            _ => latest.filter(|_| !self.is_joining()),
        }
    }

    pub fn is_out(&self) -> bool {
        matches!(self.join_state, JoinState::Undone { .. } | JoinState::Removed | JoinState::Duplicate { .. })
    }

    /// Absent: it is not out.
    pub fn why_out(&self) -> Option<Diagnosis> {
        match &self.join_state {
            JoinState::Duplicate { failure } => Some(failure.clone()),
            _ => self.is_out().then(removed),
        }
    }

    /// The cluster has given it a subnet, or it needs none given because it is the first controller.
    pub fn is_admitted(&self) -> bool {
        self.membership_view.is_some() || self.inherited.is_none()
    }

    /// It is the whole cluster.
    pub fn is_alone(&self) -> bool {
        self.join_state == JoinState::Member
            && self.membership_view.as_ref().is_none_or(|membership_view| membership_view.nodes == 1)
    }

    pub fn is_in_maintenance(&self) -> bool {
        self.membership_view.as_ref().is_some_and(|membership_view| membership_view.me.maintenance.pauses_repairs())
    }

    pub fn give_up(&mut self, failure: Diagnosis) {
        if matches!(self.join_state, JoinState::Joining { .. }) {
            self.join_state = JoinState::GivingUp { failure };
        }
    }
}

/// What a node knows of its cluster, and whether it belongs to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterView {
    #[serde(rename = "standing")]
    pub join_state: JoinState,
    /// What it last heard of the membership. It boots from this, with no other node in reach.
    #[serde(rename = "share")]
    pub membership_view: Option<MembershipView>,
    /// Node APIs that a token has named, to try until the membership has been heard again.
    #[serde(rename = "leads")]
    pub known_addresses: Vec<SocketAddr>,
    /// The generation that it was given when it joined. The first controller has none.
    pub inherited: Option<u64>,
    /// The `Receipt` that came with its share. A running agent has a newer one, which is not worth a write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Sealed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum JoinState {
    /// The ticket is kept only for as long as this lasts.
    Joining {
        #[serde(rename = "ticket")]
        token_secret: TokenSecret,
    },
    /// The join has failed for good, and the cluster is being asked to undo it.
    GivingUp {
        failure: Diagnosis,
    },
    /// The join has been undone. Nothing on the host matters to anyone.
    Undone {
        failure: Diagnosis,
    },
    Member,
    Removed,
    /// The host is a copy of the node, which runs on another.
    Duplicate {
        failure: Diagnosis,
    },
}

impl JoinState {
    pub fn once_out(&self) -> Self {
        match self {
            Self::GivingUp { failure, .. } | Self::Undone { failure } => Self::Undone { failure: failure.clone() },
            Self::Joining { .. } => Self::Undone {
                failure: Diagnosis::new(
                    "the join was called off, by an operator or because this host was silent for too long",
                )
                .hint("run `evenkeel join` again"),
            },
            Self::Member | Self::Removed | Self::Duplicate { .. } => Self::Removed,
        }
    }
}

pub fn removed() -> Diagnosis {
    Diagnosis::new("this node has been removed from its cluster")
        .hint("`evenkeel reset` wipes the host, and then it can join or found one")
}
