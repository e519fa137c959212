//! The etcd members of a controller: its main one, auxiliary ones, and one for each datastore.
//!
//! An [`EtcdMember`] outlasts its member ID, as a rebuild gives it a new one.

pub mod local_member;

use std::{fmt, net::SocketAddr};

use evenkeel_config::Component;
use serde::{Deserialize, Serialize};

use crate::membership::AddedMember;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sockets {
    pub client: SocketAddr,
    pub peer: SocketAddr,
}

/// An etcd member as the membership has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdMember {
    #[serde(flatten)]
    pub sockets: Sockets,
    #[serde(rename = "tenure")]
    pub member_state: EtcdMemberState,
    /// What its node last reported.
    pub claim: ReportedState,
    /// Its peer address has changed, and etcd may not know of that yet.
    pub moved: bool,
    /// The latest few, oldest first.
    pub rebuilds: Vec<Rebuild>,
    /// Why the leader cannot take its next step.
    pub waiting: Option<String>,
}

/// Member IDs are in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum EtcdMemberState {
    /// etcd has no member for it. Whatever data it has must never run again.
    Vacant,
    /// It may bootstrap its etcd cluster. That is granted once for each cluster.
    #[serde(rename = "founding")]
    Bootstrapping,
    Learning(AddedMember),
    Voting {
        id: String,
    },
    /// Its member is to be removed, unless it recovers first.
    Broken {
        id: String,
        cause: Cause,
    },
    /// An auxiliary member that is being removed for good. No balancer sends it requests.
    Retiring {
        id: String,
    },
    Retired,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rebuild {
    /// In Unix seconds.
    pub at: i64,
    pub cause: Cause,
    /// The ID of the member that was given up.
    pub member: String,
}

/// What only a rebuild cures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    /// It crashes on its data.
    Damaged,
    /// A majority whose hashes agree has outvoted it.
    Diverged,
    Wiped,
    /// etcd no longer lists it, although its node is a member.
    Removed,
    /// It is a learner, and the members have changed since its `--initial-cluster` was written.
    #[serde(rename = "staleSeat")]
    StaleInitialCluster,
}

/// What a node reports of one of its etcd members.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberReport {
    #[serde(flatten)]
    pub sockets: Sockets,
    pub claim: ReportedState,
}

/// A state with an ID counts only while the etcd member has that ID, so a late report does no harm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum ReportedState {
    /// It has no member that has answered, and can start one as soon as it is assigned a member ID.
    Ready,
    /// It cannot start a member now, as with a full disk, or it is in maintenance.
    Unfit,
    /// The member has answered under this ID, and nothing is known against its data.
    Holds {
        id: String,
    },
    Broken {
        id: String,
        cause: Cause,
    },
}

impl EtcdMember {
    /// One that its node has not reported on yet.
    pub fn new(sockets: Sockets, member_state: EtcdMemberState) -> Self {
        let claim = member_state.id().map_or(ReportedState::Unfit, |id| ReportedState::Holds { id: id.into() });
        Self { sockets, member_state, claim, moved: false, rebuilds: Vec::new(), waiting: None }
    }
}

impl EtcdMemberState {
    /// Its member ID, if etcd has a member for it.
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Learning(AddedMember { id, .. })
            | Self::Voting { id }
            | Self::Broken { id, .. }
            | Self::Retiring { id } => Some(id),
            Self::Vacant | Self::Bootstrapping | Self::Retired => None,
        }
    }

    /// Not so for one that is broken or retiring, although etcd still counts its vote.
    pub fn is_voting(&self) -> bool {
        matches!(self, Self::Voting { .. })
    }
}

impl Sockets {
    pub fn peer_url(&self) -> String {
        format!("https://{}", self.peer)
    }
}

/// etcd's `--name`.
pub fn member_name(node: &str, component: Component) -> String {
    match component {
        Component::Auxiliary(number) => format!("{node}-auxiliary-{number}"),
        _ => node.into(),
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Damaged => "it crashes on its data",
            Self::Diverged => "its data differs from the others'",
            Self::Wiped => "its data is gone",
            Self::Removed => "it was removed from etcd by hand",
            Self::StaleInitialCluster => "it cannot start, as the members have changed since it was added",
        })
    }
}
