//! Bounds the open connections. When they run short, one that has not yet sent its request makes room.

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
    arrivals: u64,
    count: usize,
    /// How many requests each key has under way, if any.
    asking: BTreeMap<Sha256, usize>,
    /// By address, and then the oldest first.
    present: BTreeMap<IpAddr, BTreeMap<u64, Connection>>,
}

struct Connection {
    /// Absent until its request has arrived.
    asker: Option<Sha256>,
    /// Dropping it ends the connection.
    _stay: oneshot::Sender<()>,
}

/// One connection's place, which is free again when this is dropped.
pub(crate) struct Permit {
    connection_limiter: ConnectionLimiter,
    address: IpAddr,
    number: u64,
}

impl ConnectionLimiter {
    /// The receiver wakes if the place is given to another.
    pub fn enter(&self, address: IpAddr, limits: &Limits) -> Option<(Permit, oneshot::Receiver<()>)> {
        let mut managed_files = lock(&self.0);
        if managed_files.present.get(&address).is_some_and(|own| own.len() >= limits.connections_per_address) {
            managed_files.turn_out(|from| from == address)?;
        } else if managed_files.count >= limits.connections {
            managed_files.turn_out(|_| true)?;
        }
        managed_files.arrivals += 1;
        managed_files.count += 1;
        let number = managed_files.arrivals;
        let (stay, turned_out) = oneshot::channel();
        managed_files.present.entry(address).or_default().insert(number, Connection { asker: None, _stay: stay });
        Some((Permit { connection_limiter: self.clone(), address, number }, turned_out))
    }
}

impl Connections {
    /// Ends the oldest silent connection of the address that has the most connections.
    fn turn_out(&mut self, among: impl Fn(IpAddr) -> bool) -> Option<()> {
        let silent = self.present.iter().filter(|(address, _)| among(**address)).filter_map(|(address, own)| {
            own.iter()
                .find(|(_, managed_file)| managed_file.asker.is_none())
                .map(|(number, _)| (own.len(), *number, *address))
        });
        let (_, number, address) = silent.max_by_key(|(count, number, _)| (*count, std::cmp::Reverse(*number)))?;
        self.remove(address, number);
        Some(())
    }

    fn remove(&mut self, address: IpAddr, number: u64) {
        let Some(own) = self.present.get_mut(&address) else { return };
        let Some(managed_file) = own.remove(&number) else { return };
        if own.is_empty() {
            self.present.remove(&address);
        }
        self.count -= 1;
        if let Some(key) = managed_file.asker
            && let Some(under_way @ 2..) = self.asking.remove(&key)
        {
            self.asking.insert(key, under_way - 1);
        }
    }
}

impl Permit {
    /// The whole request has arrived, so the place is now kept. False: that key has too many under way.
    pub fn ask(&self, key: Sha256, limits: &Limits) -> bool {
        let managed_files = &mut *lock(&self.connection_limiter.0);
        if managed_files.asking.get(&key).copied().unwrap_or(0) >= limits.requests_per_key {
            return false;
        }
        if let Some(managed_file) =
            managed_files.present.get_mut(&self.address).and_then(|own| own.get_mut(&self.number))
            && managed_file.asker.replace(key).is_none()
        {
            *managed_files.asking.entry(key).or_default() += 1;
        }
        true
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        lock(&self.connection_limiter.0).remove(self.address, self.number);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn enter(connection_limiter: &ConnectionLimiter, host: u8) -> Option<(Permit, oneshot::Receiver<()>)> {
        connection_limiter.enter(
            [192, 0, 2, host].into(),
            &Limits { connections: 4, connections_per_address: 2, ..Limits::default() },
        )
    }

    fn ask(place: &Permit, key: u8) -> bool {
        place.ask(Sha256([key; 32]), &Limits { requests_per_key: 2, ..Limits::default() })
    }

    #[test]
    fn one_key_gains_nothing_from_many_addresses() {
        let connection_limiter = ConnectionLimiter::default();
        let [first, second, third, fourth] = [1, 2, 3, 4].map(|host| enter(&connection_limiter, host).unwrap().0);
        assert_eq!([ask(&first, 1), ask(&second, 1), ask(&third, 1), ask(&fourth, 2)], [true, true, false, true]);
        drop(first);
        assert!(ask(&third, 1));
    }

    #[test]
    fn one_address_cannot_take_every_place() {
        let connection_limiter = ConnectionLimiter::default();
        let held = [1, 1].map(|host| enter(&connection_limiter, host).unwrap());
        held.iter().for_each(|(place, _)| assert!(ask(place, 1)));
        assert!(enter(&connection_limiter, 1).is_none() && enter(&connection_limiter, 2).is_some());
        drop(held);
        let managed_files = lock(&connection_limiter.0);
        assert!(managed_files.present.is_empty() && managed_files.asking.is_empty() && managed_files.count == 0);
    }

    #[test]
    fn the_greediest_address_makes_room_with_a_silent_connection() {
        let connection_limiter = ConnectionLimiter::default();
        let mut held = [1, 2, 2, 3].map(|host| enter(&connection_limiter, host).unwrap());
        assert!(ask(&held[1].0, 1));
        let _newcomer = enter(&connection_limiter, 4).unwrap();
        let ended = held.each_mut().map(|(_, turned_out)| turned_out.try_recv() == Err(TryRecvError::Closed));
        assert_eq!(ended, [false, false, true, false]);
    }
}
