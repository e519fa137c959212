//! Rate-limits callers that keep failing to authenticate.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use evenkeel_api::node_api::{self, Code};
use evenkeel_config::Sha256;

use crate::{Caller, Limits};

const MAX_ENTRIES: usize = 4096;

/// Whose failures count together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ThrottleKey {
    /// On the routes that take a token, where a guesser could bring a new key each time.
    Address(IpAddr),
    /// On all others, so that no stranger can get a member at the same address throttled.
    Key(Sha256),
}

impl ThrottleKey {
    pub fn of(caller: &Caller, path: &str) -> Self {
        if path.starts_with(node_api::JOIN) { Self::Address(caller.address.ip()) } else { Self::Key(caller.key) }
    }
}

/// For each key, when all of its failures will have expired.
#[derive(Default)]
pub(crate) struct Throttle(HashMap<ThrottleKey, Instant>);

impl Throttle {
    pub fn allows(&self, key: ThrottleKey, limits: &Limits, now: Instant) -> bool {
        let debt = self.0.get(&key).map_or(Duration::ZERO, |expiry| expiry.saturating_duration_since(now));
        debt <= limits.failure_expiry * limits.failures.saturating_sub(1)
    }

    /// `refusal` is absent after a success.
    pub fn record(&mut self, caller: &Caller, key: ThrottleKey, refusal: Option<Code>, limits: &Limits, now: Instant) {
        match refusal {
            Some(Code::Token | Code::Unknown) => self.charge(key, limits, now),
            // It may just have been admitted, after asking too early.
            None => drop(self.0.remove(&ThrottleKey::Key(caller.key))),
            Some(_) => {}
        }
    }

    fn charge(&mut self, key: ThrottleKey, limits: &Limits, now: Instant) {
        if self.0.len() >= MAX_ENTRIES && !self.0.contains_key(&key) {
            let soonest = self.0.iter().min_by_key(|(_, expiry)| **expiry).map(|(key, _)| *key);
            if let Some(soonest) = soonest {
                self.0.remove(&soonest);
            }
        }
        let expiry = self.0.entry(key).or_insert(now);
        *expiry = now.max(*expiry) + limits.failure_expiry;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u32) -> ThrottleKey {
        ThrottleKey::Address(number.to_be_bytes().into())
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
    fn many_callers_neither_fill_the_memory_nor_free_the_worst() {
        let mut throttle = Throttle::default();
        let limits = Limits::default();
        let now = Instant::now();
        for number in [0; 20].into_iter().chain(1..4200) {
            throttle.charge(address(number), &limits, now);
        }
        assert_eq!(throttle.0.len(), MAX_ENTRIES);
        assert!(!throttle.allows(address(0), &limits, now));
    }
}
