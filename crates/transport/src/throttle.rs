//! Slows down whoever keeps failing to prove who they are.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use evenkeel_api::node_api::{self, Code};
use evenkeel_config::Sha256;

use crate::{Caller, Limits};

const MOST_SUSPECTS: usize = 4096;

/// Whose failures count together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Suspect {
    /// On the routes that take a token, where a guesser could bring a new key each time.
    Address(IpAddr),
    /// On all others, so that no stranger can get a member at the same address throttled.
    Key(Sha256),
}

impl Suspect {
    pub fn of(caller: &Caller, path: &str) -> Self {
        match path.starts_with(node_api::JOIN) {
            true => Self::Address(caller.address.ip()),
            false => Self::Key(caller.key),
        }
    }
}

/// For each suspect, when all of its failures will have been forgiven.
#[derive(Default)]
pub(crate) struct Throttle(HashMap<Suspect, Instant>);

impl Throttle {
    pub fn allows(&self, suspect: Suspect, limits: &Limits, now: Instant) -> bool {
        let debt = self.0.get(&suspect).map_or(Duration::ZERO, |clear| clear.saturating_duration_since(now));
        debt <= limits.forgiveness * limits.failures.saturating_sub(1)
    }

    /// `refusal` is absent after a success.
    pub fn note(&mut self, caller: &Caller, suspect: Suspect, refusal: Option<Code>, limits: &Limits, now: Instant) {
        match refusal {
            Some(Code::Token | Code::Unknown) => self.charge(suspect, limits, now),
            // It may just have been admitted, after asking too early.
            None => drop(self.0.remove(&Suspect::Key(caller.key))),
            Some(_) => {}
        }
    }

    fn charge(&mut self, suspect: Suspect, limits: &Limits, now: Instant) {
        if self.0.len() >= MOST_SUSPECTS && !self.0.contains_key(&suspect) {
            let mildest = self.0.iter().min_by_key(|(_, clear)| **clear).map(|(suspect, _)| *suspect);
            mildest.and_then(|mildest| self.0.remove(&mildest));
        }
        let clear = self.0.entry(suspect).or_insert(now);
        *clear = now.max(*clear) + limits.forgiveness;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u32) -> Suspect {
        Suspect::Address(number.to_be_bytes().into())
    }

    #[test]
    fn twenty_failures_are_free_and_then_one_every_three_seconds() {
        let mut throttle = Throttle::default();
        let limits = Limits::default();
        let now = Instant::now();
        for _ in 0..20 {
            assert!(throttle.allows(address(1), &limits, now));
            throttle.charge(address(1), &limits, now);
        }
        let allowed = |seconds| throttle.allows(address(1), &limits, now + Duration::from_secs(seconds));
        assert_eq!([0, 2, 3].map(allowed), [false, false, true]);
        assert!(throttle.allows(address(2), &limits, now));
    }

    #[test]
    fn many_suspects_neither_fill_the_memory_nor_free_the_worst() {
        let mut throttle = Throttle::default();
        let limits = Limits::default();
        let now = Instant::now();
        for number in [0; 20].into_iter().chain(1..4200) {
            throttle.charge(address(number), &limits, now);
        }
        assert_eq!(throttle.0.len(), MOST_SUSPECTS);
        assert!(!throttle.allows(address(0), &limits, now));
    }
}
