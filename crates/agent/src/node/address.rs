//! Watches whether the host still has the node's address, and how long a move has been called for.

use std::{net::Ipv4Addr, time::Instant};

use evenkeel_api::node_state::NodeState;
use evenkeel_plan::{
    host::facts::Facts,
    node::address_change::{self, Move},
};

#[derive(Clone, Default)]
pub struct AddressWatch {
    /// The move that is called for, and since when.
    pending: Option<(Move, Instant)>,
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
        self.pending.map(|(pending, _)| pending.to)
    }

    /// The move that the node is to make now, if any.
    pub fn poll(&mut self, node: &NodeState, facts: &Facts) -> Option<Move> {
        let seen_before = |next| self.pending.filter(|(before, _)| *before == next);
        self.pending =
            address_change::next_move(node, facts).map(|next| seen_before(next).unwrap_or((next, Instant::now())));
        self.is_missing = !facts.has_address(node.identity.address.into());
        // A node that is joining cannot have been cloned yet.
        let may_move = !self.is_missing || self.is_vacant || node.cluster.is_joining();
        let (pending, since) = self.pending?;
        (may_move && since.elapsed() >= pending.delay()).then_some(pending)
    }
}
