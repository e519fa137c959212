//! What a node stores of its cluster, and whether it belongs to it.

use std::net::SocketAddr;

use evenkeel_config::Component;
use evenkeel_pki::Sealed;
use serde::{Deserialize, Serialize};

use crate::{
    diagnosis::Diagnosis,
    etcd::EtcdMemberState,
    membership::{MembershipView, Role},
    node_api::TokenSecret,
    rollout::Goal,
};

/// What a node knows of its cluster, and whether it belongs to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterView {
    #[serde(rename = "standing")]
    pub join_state: JoinState,
    /// The last view that a controller sent. The node boots from it, even with no other node in reach.
    #[serde(rename = "share")]
    pub membership_view: Option<MembershipView>,
    /// Node APIs that a token has named, to try until a controller has sent a view again.
    #[serde(rename = "leads")]
    pub known_addresses: Vec<SocketAddr>,
    /// The generation that it was given when it joined. The first controller has none.
    pub inherited: Option<u64>,
    /// The `Receipt` that came with that view. A running agent has a newer one, which is not worth a write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Sealed>,
}

impl ClusterView {
    pub(super) fn of_first_controller() -> Self {
        Self {
            join_state: JoinState::Member,
            membership_view: None,
            known_addresses: Vec::new(),
            inherited: None,
            receipt: None,
        }
    }

    pub fn is_member(&self) -> bool {
        self.join_state == JoinState::Member
    }

    pub fn is_joining(&self) -> bool {
        matches!(self.join_state, JoinState::Joining { .. } | JoinState::GivingUp { .. })
    }

    /// The cluster has given it a subnet, or it needs none given because it is the first controller.
    pub fn is_admitted(&self) -> bool {
        self.membership_view.is_some() || self.inherited.is_none()
    }

    /// It is the whole cluster.
    pub fn is_alone(&self) -> bool {
        self.is_member() && self.membership_view.as_ref().is_none_or(|view| view.nodes == 1)
    }

    pub fn is_duplicate(&self) -> bool {
        matches!(self.join_state, JoinState::Duplicate { .. })
    }

    pub fn is_out(&self) -> bool {
        matches!(self.join_state, JoinState::Undone { .. } | JoinState::Removed | JoinState::Duplicate { .. })
    }

    /// Absent: it is not out.
    pub fn why_out(&self) -> Option<Diagnosis> {
        match &self.join_state {
            JoinState::Duplicate { failure } => Some(failure.clone()),
            JoinState::Undone { .. } | JoinState::Removed => Some(removed()),
            JoinState::Joining { .. } | JoinState::GivingUp { .. } | JoinState::Member => None,
        }
    }

    /// A failed join is reported only once it is undone, and then with its cause, not with what the undoing broke.
    pub fn failure_to_report(&self, latest: Option<Diagnosis>) -> Option<Diagnosis> {
        match &self.join_state {
            JoinState::Undone { failure } => Some(failure.clone()),
            JoinState::Joining { .. } | JoinState::GivingUp { .. } => None,
            JoinState::Member | JoinState::Removed | JoinState::Duplicate { .. } => latest,
        }
    }

    pub fn member_state(&self, member: Component) -> Option<&EtcdMemberState> {
        Some(&self.membership_view.as_ref()?.me.etcd_members.get(&member)?.member_state)
    }

    pub fn is_in_maintenance(&self) -> bool {
        self.membership_view.as_ref().is_some_and(|view| view.me.maintenance.pauses_repairs())
    }

    pub fn has_renewal_turn(&self) -> bool {
        self.membership_view.as_ref().is_some_and(|view| view.may_renew)
    }

    pub fn goal(&self) -> Option<Goal> {
        self.membership_view.as_ref().map(|view| view.goal)
    }

    pub fn is_rolling(&self) -> bool {
        self.goal().is_some_and(|goal| goal.is_rolling)
    }

    pub fn has_settled_on(&self, generation: u64) -> bool {
        self.goal().is_some_and(|goal| goal.settled == generation)
    }

    /// Whether the stored view is from a later change than `view`, as when one controller lags behind another.
    pub fn is_ahead_of(&self, view: &MembershipView) -> bool {
        self.membership_view.as_ref().is_some_and(|known| (known.epoch, known.revision) > (view.epoch, view.revision))
    }

    /// Stores a controller's answer, if it differs from the stored one in anything that a node of this role uses.
    pub fn store_view(&mut self, answer: &MembershipView, role: Role) {
        let view = MembershipView { keys: None, receipt: None, ..answer.clone() };
        let is_known = self.membership_view.as_ref().is_some_and(|known| match role {
            Role::Controller => *known == view,
            // Otherwise each change to one node would have every worker write its state.
            Role::Worker => MembershipView { revision: view.revision, nodes: view.nodes, ..known.clone() } == view,
        });
        if !is_known {
            self.membership_view = Some(view);
            self.receipt = answer.receipt.clone();
        }
        self.known_addresses.clear();
    }

    pub fn give_up(&mut self, failure: Diagnosis) {
        if matches!(self.join_state, JoinState::Joining { .. }) {
            self.join_state = JoinState::GivingUp { failure };
        }
    }

    /// The cluster has removed the node, or has undone its join.
    pub fn mark_removed(&mut self) {
        self.join_state = match &self.join_state {
            JoinState::GivingUp { failure } | JoinState::Undone { failure } => {
                JoinState::Undone { failure: failure.clone() }
            }
            JoinState::Joining { .. } => {
                let message = "the join was called off, by an operator or because this host was silent for too long";
                JoinState::Undone { failure: Diagnosis::new(message).hint("run `evenkeel join` again") }
            }
            JoinState::Member | JoinState::Removed | JoinState::Duplicate { .. } => JoinState::Removed,
        };
    }

    /// The copy stays out even while the original is off. Otherwise it would take over when the original reboots.
    pub fn stay_out_as_duplicate(&mut self, failure: Diagnosis) {
        if self.is_member() {
            self.join_state = JoinState::Duplicate { failure };
        }
    }

    /// Makes the agent look for the original again.
    pub fn clear_duplicate(&mut self) {
        if self.is_duplicate() {
            self.join_state = JoinState::Member;
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum JoinState {
    /// The token's secret is stored only in this state.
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

pub fn removed() -> Diagnosis {
    Diagnosis::new("this node has been removed from its cluster")
        .hint("`evenkeel reset` wipes the host, and then it can join or create one")
}
