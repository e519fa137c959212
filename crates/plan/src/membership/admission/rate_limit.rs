//! Limits how often a worker changes the membership, because each change makes those under way start again.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use evenkeel_api::{
    membership::{Member, Role},
    node_api::{Code, Refusal},
};

const BURST: u32 = 10;
const THEN_EVERY: Duration = Duration::from_secs(3);

/// For each worker's ID, when it will have its whole burst again.
#[derive(Default)]
pub struct RateLimit(HashMap<String, Instant>);

impl RateLimit {
    /// Counts one change, or refuses it for now.
    pub fn allow(&mut self, member: &Member, now: Instant) -> Result<(), Refusal> {
        if member.role != Role::Worker {
            return Ok(());
        }
        self.0.retain(|_, refilled_at| *refilled_at > now);
        let refilled_at = self.0.entry(member.id.clone()).or_insert(now);
        if *refilled_at + THEN_EVERY > now + THEN_EVERY * BURST {
            let message = format!("{} has asked for too many changes in a short time", member.identity.name);
            return Err(Code::Throttled.because(message).hint("try again in a few seconds"));
        }
        *refilled_at += THEN_EVERY;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Phase;

    use super::*;
    use crate::membership::admission::tests::member;

    #[test]
    fn each_worker_has_ten_changes_and_then_one_every_three_seconds() {
        let mut limit = RateLimit::default();
        let start = Instant::now();
        let mut allowed = |number, role, seconds| {
            let member = member(number, role, Phase::Member);
            let now = start + Duration::from_secs(seconds);
            (0..50).filter(|_| limit.allow(&member, now).is_ok()).count()
        };
        assert_eq!([0, 2, 3, 600].map(|seconds| allowed(2, Role::Worker, seconds)), [10, 0, 1, 10]);
        assert_eq!([allowed(3, Role::Worker, 600), allowed(1, Role::Controller, 600)], [10, 50]);
    }
}
