//! Tells our own changes to an nftables table from those of others, for a table that is too large to list and compare.

use std::io::ErrorKind;

use anyhow::Result;
use evenkeel_plan::network::policy_feed::enforcement::Interference;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_NETFILTER};
use rustix::net::sockopt::set_socket_recv_buffer_size_force;

use super::{
    events::subscribe,
    messages,
    nftables::{message_type, table_of},
    ruleset_generation,
};

/// Room for the events of a whole large table. The kernel takes memory only for those that are not read yet.
const BUFFER: usize = 32 << 20;

pub struct TableEvents {
    socket: TokioSocket,
    table: &'static str,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    /// Those that have changed the table.
    transactions: usize,
    is_in_transaction: bool,
    has_lost_events: bool,
}

impl TableEvents {
    /// Follows the tables of this name in all families.
    pub fn subscribe(table: &'static str) -> Result<Self> {
        let socket = subscribe(NETLINK_NETFILTER, 1 << (libc::NFNLGRP_NFTABLES - 1))?;
        // With the usual size, events are lost sooner, and the table is written again more often.
        let _ = set_socket_recv_buffer_size_force(socket.socket_ref(), BUFFER);
        Ok(Self { socket, table, seen: Seen::default() })
    }

    /// Waits until [`Self::take`] has something to say.
    pub async fn changed(&mut self) {
        while self.seen.transactions == 0 && !self.seen.has_lost_events {
            match self.socket.recv_from_full().await {
                Ok((datagram, _)) => self.note(&datagram),
                Err(_) => self.seen.has_lost_events = true,
            }
        }
    }

    /// What others have done to the table since the last call.
    pub fn take(&mut self) -> Interference {
        self.drain();
        match std::mem::take(&mut self.seen) {
            Seen { transactions: 1.., .. } => Interference::Certain,
            Seen { has_lost_events: true, .. } => Interference::Possible,
            _ => Interference::None,
        }
    }

    /// Runs `write`, which makes one transaction, and leaves that out of what [`Self::take`] says.
    pub fn ignoring(&mut self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = ruleset_generation();
        self.drain();
        let earlier = std::mem::take(&mut self.seen);
        let written = write();
        self.drain();
        if written.is_ok() {
            self.seen.transactions = self.seen.transactions.saturating_sub(1);
            let was_alone = before.is_some_and(|before| ruleset_generation() == Some(before.wrapping_add(1)));
            self.seen.has_lost_events &= !was_alone;
        }
        self.seen.transactions += earlier.transactions;
        self.seen.has_lost_events |= earlier.has_lost_events;
        self.seen.is_in_transaction = false;
        written
    }

    fn drain(&mut self) {
        loop {
            match self.socket.socket_ref().recv_from_full() {
                Ok((datagram, _)) => self.note(&datagram),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.seen.has_lost_events = true;
                    if error.raw_os_error() != Some(libc::ENOBUFS) {
                        return;
                    }
                }
            }
        }
    }

    fn note(&mut self, datagram: &[u8]) {
        for message in messages(datagram) {
            // It ends every transaction.
            if message_type(message).is_some_and(|kind| i32::from(kind & 0xff) == libc::NFT_MSG_NEWGEN) {
                self.seen.is_in_transaction = false;
            } else if !self.seen.is_in_transaction && table_of(message) == self.table {
                self.seen.is_in_transaction = true;
                self.seen.transactions += 1;
            }
        }
    }
}
