//! A post is one etcd member that a controller keeps. It outlasts the member IDs that fill it.

use std::{fmt, net::SocketAddr};

use evenkeel_config::Component;
use serde::{Deserialize, Serialize};

use crate::roster::Seat;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sockets {
    pub client: SocketAddr,
    pub peer: SocketAddr,
}

/// A post as the roster has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Post {
    #[serde(flatten)]
    pub sockets: Sockets,
    pub tenure: Tenure,
    /// Its node's last word.
    pub claim: Claim,
    /// Its peer address has changed, and etcd may not know of that yet.
    pub moved: bool,
    /// The latest few, oldest first.
    pub rebuilds: Vec<Rebuild>,
    /// Why it is not moving on.
    pub waiting: Option<String>,
}

/// Member IDs are in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum Tenure {
    /// etcd has no member for it. Whatever data it has must never run again.
    Vacant,
    /// It may found its etcd cluster. That is granted once for each.
    Founding,
    Learning(Seat),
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
    /// It is a learner, and the members have changed since its seat was made.
    StaleSeat,
}

/// What a node says of one of its posts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    pub sockets: Sockets,
    pub claim: Claim,
}

/// One with an ID counts only while the post has that member, so a late word does no harm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum Claim {
    /// It has no member that has answered, and can start one as soon as it is given a seat.
    Ready,
    /// It cannot use a seat now, as with a full disk, or it is in maintenance.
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

impl Post {
    /// One of which its node has said nothing yet.
    pub fn new(sockets: Sockets, tenure: Tenure) -> Self {
        let claim = tenure.id().map_or(Claim::Unfit, |id| Claim::Holds { id: id.into() });
        Self { sockets, tenure, claim, moved: false, rebuilds: Vec::new(), waiting: None }
    }
}

impl Tenure {
    /// The ID of the member that fills it.
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Learning(Seat { id, .. }) | Self::Voting { id } | Self::Broken { id, .. } | Self::Retiring { id } => {
                Some(id)
            }
            Self::Vacant | Self::Founding | Self::Retired => None,
        }
    }

    /// Not so for one that is broken or retiring, although etcd still counts its vote.
    pub(crate) fn is_voting(&self) -> bool {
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
            Self::StaleSeat => "it cannot start under its seat",
        })
    }
}
