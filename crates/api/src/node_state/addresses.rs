//! What a node remembers of its host's addresses, in order to tell its own from one that floats between hosts.

use std::{collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AddressHistory {
    /// Those that the node's interface has had at the same time as the node's own.
    pub others: BTreeSet<IpAddr>,
    /// The node's addresses that the host has lost lately, oldest first.
    pub lost: Vec<LostAddress>,
    pub configured_move: Option<ConfiguredMove>,
}

impl AddressHistory {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LostAddress {
    pub address: IpAddr,
    /// In Unix seconds.
    pub at: i64,
    /// It was in `api.extraNames` while it was the node's, so being there does not make it a floating one.
    pub was_extra_name: bool,
}

/// The address that the node has left because a generation asked for that. It returns if that is rolled back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfiguredMove {
    pub from: IpAddr,
    pub epoch: u32,
    pub number: u64,
    pub serial: u64,
}
