//! Watches whether the host still has the node's addresses, and how long a move has been called for.

use std::{net::IpAddr, time::Instant};

use evenkeel_api::node_state::NodeState;
use evenkeel_config::Problem;
use evenkeel_plan::{
    host::facts::Facts,
    node::{
        address_change::{self, Move},
        secondary_address::{self, Change},
    },
};

#[derive(Clone, Default)]
pub struct AddressWatch {
    /// The move that is called for, and since when.
    pending: Option<(Move, Instant)>,
    pending_secondary: Option<(Change, Instant)>,
    is_missing: bool,
    /// No other host has been found to run the node at the address that is missing.
    pub is_vacant: bool,
}

impl AddressWatch {
    /// Whether the host lacked the node's address at the last poll.
    pub fn is_missing(&self) -> bool {
        self.is_missing
    }

    pub fn successor(&self) -> Option<IpAddr> {
        self.pending.map(|(pending, _)| pending.to)
    }

    /// The move that the node is to make now, if any.
    pub fn poll(&mut self, node: &NodeState, facts: &Facts) -> Option<Move> {
        self.pending = called_for_since(address_change::next_move(node, facts), self.pending);
        self.is_missing = !facts.has_address(node.identity.address);
        // A node that is joining cannot have been cloned yet.
        let may_move = !self.is_missing || self.is_vacant || node.cluster.is_joining();
        let (pending, since) = self.pending?;
        (may_move && since.elapsed() >= pending.delay()).then_some(pending)
    }

    /// The change of its secondary address that the node is to make now, if any.
    pub fn poll_secondary(&mut self, node: &NodeState, facts: &Facts) -> Result<Option<Change>, Problem> {
        self.pending_secondary = called_for_since(secondary_address::next_change(node, facts)?, self.pending_secondary);
        let due = self.pending_secondary.filter(|(change, since)| since.elapsed() >= change.delay);
        Ok(due.map(|(change, _)| change))
    }
}

fn called_for_since<T: PartialEq>(next: Option<T>, before: Option<(T, Instant)>) -> Option<(T, Instant)> {
    let next = next?;
    Some(before.filter(|(before, _)| *before == next).unwrap_or((next, Instant::now())))
}
