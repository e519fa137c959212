//! Limits the open connections. At the limit, a connection that has not sent its request yet is evicted to make room.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use evenkeel_config::Sha256;
use tokio::sync::oneshot;

use crate::{Limits, lock};

#[derive(Clone, Default)]
pub(crate) struct ConnectionLimiter(Arc<Mutex<Connections>>);

#[derive(Default)]
struct Connections {
    next_number: u64,
    count: usize,
    /// How many requests each key has under way, if any.
    requests_by_key: BTreeMap<Sha256, usize>,
    /// By address, and then the oldest first.
    by_address: BTreeMap<IpAddr, BTreeMap<u64, Connection>>,
}

struct Connection {
    /// The caller's key. `None` until the request has arrived.
    key: Option<Sha256>,
    /// Dropping it ends the connection.
    _keep_open: oneshot::Sender<()>,
}

/// One connection's slot, which is released on drop.
pub(crate) struct Permit {
    limiter: ConnectionLimiter,
    address: IpAddr,
    number: u64,
}

impl ConnectionLimiter {
    /// `None` if there is no room. The receiver wakes if the connection is evicted.
    pub fn enter(&self, address: IpAddr, limits: &Limits) -> Option<(Permit, oneshot::Receiver<()>)> {
        let mut connections = lock(&self.0);
        if connections.by_address.get(&address).is_some_and(|own| own.len() >= limits.connections_per_address) {
            connections.evict(|from| from == address)?;
        } else if connections.count >= limits.connections {
            connections.evict(|_| true)?;
        }
        connections.next_number += 1;
        connections.count += 1;
        let number = connections.next_number;
        let (keep_open, evicted) = oneshot::channel();
        connections
            .by_address
            .entry(address)
            .or_default()
            .insert(number, Connection { key: None, _keep_open: keep_open });
        Some((Permit { limiter: self.clone(), address, number }, evicted))
    }
}

impl Connections {
    /// Ends the oldest silent connection of the address that has the most connections.
    fn evict(&mut self, among: impl Fn(IpAddr) -> bool) -> Option<()> {
        let silent = self.by_address.iter().filter(|(address, _)| among(**address)).filter_map(|(address, own)| {
            own.iter()
                .find(|(_, connection)| connection.key.is_none())
                .map(|(number, _)| (own.len(), *number, *address))
        });
        let (_, number, address) = silent.max_by_key(|(count, number, _)| (*count, std::cmp::Reverse(*number)))?;
        self.remove(address, number);
        Some(())
    }

    fn remove(&mut self, address: IpAddr, number: u64) {
        let Some(own) = self.by_address.get_mut(&address) else { return };
        let Some(connection) = own.remove(&number) else { return };
        if own.is_empty() {
            self.by_address.remove(&address);
        }
        self.count -= 1;
        if let Some(key) = connection.key
            && let Some(under_way @ 2..) = self.requests_by_key.remove(&key)
        {
            self.requests_by_key.insert(key, under_way - 1);
        }
    }
}

impl Permit {
    /// Call once the whole request has arrived: the connection can then no longer be evicted. Returns false if `key`
    /// has too many requests in flight.
    pub fn begin_request(&self, key: Sha256, limits: &Limits) -> bool {
        let connections = &mut *lock(&self.limiter.0);
        if connections.requests_by_key.get(&key).copied().unwrap_or(0) >= limits.requests_per_key {
            return false;
        }
        if let Some(connection) =
            connections.by_address.get_mut(&self.address).and_then(|own| own.get_mut(&self.number))
            && connection.key.replace(key).is_none()
        {
            *connections.requests_by_key.entry(key).or_default() += 1;
        }
        true
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        lock(&self.limiter.0).remove(self.address, self.number);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn enter(limiter: &ConnectionLimiter, host: u8) -> Option<(Permit, oneshot::Receiver<()>)> {
        limiter.enter(
            [192, 0, 2, host].into(),
            &Limits { connections: 4, connections_per_address: 2, ..Limits::default() },
        )
    }

    fn begin_request(permit: &Permit, key: u8) -> bool {
        permit.begin_request(Sha256([key; 32]), &Limits { requests_per_key: 2, ..Limits::default() })
    }

    #[test]
    fn one_key_gains_nothing_from_many_addresses() {
        let limiter = ConnectionLimiter::default();
        let [first, second, third, fourth] = [1, 2, 3, 4].map(|host| enter(&limiter, host).unwrap().0);
        assert_eq!(
            [begin_request(&first, 1), begin_request(&second, 1), begin_request(&third, 1), begin_request(&fourth, 2)],
            [true, true, false, true]
        );
        drop(first);
        assert!(begin_request(&third, 1));
    }

    #[test]
    fn one_address_cannot_take_every_slot() {
        let limiter = ConnectionLimiter::default();
        let held = [1, 1].map(|host| enter(&limiter, host).unwrap());
        held.iter().for_each(|(permit, _)| assert!(begin_request(permit, 1)));
        assert!(enter(&limiter, 1).is_none() && enter(&limiter, 2).is_some());
        drop(held);
        let connections = lock(&limiter.0);
        assert!(connections.by_address.is_empty() && connections.requests_by_key.is_empty() && connections.count == 0);
    }

    #[test]
    fn the_greediest_address_makes_room_with_a_silent_connection() {
        let limiter = ConnectionLimiter::default();
        let mut held = [1, 2, 2, 3].map(|host| enter(&limiter, host).unwrap());
        assert!(begin_request(&held[1].0, 1));
        let _newcomer = enter(&limiter, 4).unwrap();
        let ended = held.each_mut().map(|(_, evicted)| evicted.try_recv() == Err(TryRecvError::Closed));
        assert_eq!(ended, [false, false, true, false]);
    }
}
