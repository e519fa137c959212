//! Waiting for the cluster, within a limit.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Deadline {
    began: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { began: Instant::now(), limit }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Tries until it works, and otherwise gives the last reason why it did not.
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(_) if self.elapsed() < self.limit => thread::sleep(POLL_INTERVAL),
                result => return result,
            }
        }
    }
}
