//! Watches whether the host still has the node's address.

use std::{net::Ipv4Addr, time::Instant};

use anyhow::Result;
use evenkeel_api::node_state::NodeState;
use evenkeel_host::facts;
use evenkeel_plan::node::address_change::{self, SETTLES_WITHIN};

#[derive(Clone, Default)]
pub struct AddressWatch {
    /// The address that has taken the place of the node's, and since when.
    successor: Option<(Ipv4Addr, Instant)>,
    is_missing: bool,
    /// No other host has been found to run the node at the address that is missing.
    pub is_vacant: bool,
}

impl AddressWatch {
    /// Whether the host lacked the node's address at the last poll.
    pub fn is_missing(&self) -> bool {
        self.is_missing
    }

    pub fn successor(&self) -> Option<Ipv4Addr> {
        self.successor.map(|(address, _)| address)
    }

    /// The address and the interface that the node is to store, if they differ from those that it has.
    pub fn poll(&mut self, node: &NodeState) -> Result<Option<(Ipv4Addr, Option<String>)>> {
        let facts = facts::addresses()?;
        let seen_before = |address| self.successor.filter(|(before, _)| *before == address);
        self.successor = address_change::successor_address(node, &facts)
            .map(|new| seen_before(new).unwrap_or((new, Instant::now())));
        self.is_missing = !facts.has_address(node.identity.address.into());
        // A node that is joining cannot have been cloned yet.
        let may_move = self.is_vacant || node.cluster.is_joining();
        Ok(match self.successor {
            Some((new, since)) if may_move && since.elapsed() >= SETTLES_WITHIN => Some((new, node.interface.clone())),
            Some(_) => None,
            None => {
                let moved =
                    address_change::interface_in(node, &facts).filter(|name| node.interface.as_ref() != Some(name));
                moved.map(|name| (node.identity.address, Some(name.clone())))
            }
        })
    }
}
