//! Waiting, with a timeout that fits what is awaited.
//!
//! A timeout only bounds a test that is failing anyway. No test asserts how fast something is.

use std::{
    env,
    fmt::Display,
    thread,
    time::{Duration, Instant},
};

/// Sets [`Timeout::Long`] in seconds, and scales [`Timeout::Short`] with it.
const VARIABLE: &str = "EVENKEEL_TEST_TIMEOUT";

#[derive(Clone, Copy)]
pub enum Timeout {
    /// 120 s, for what needs no restart and no election.
    Short,
    /// 300 s, for recoveries, for whole commands, and for whatever waits on one of Kubernetes' slower loops.
    Long,
}

impl Timeout {
    pub fn duration(self) -> Duration {
        let long = Duration::from_secs(env::var(VARIABLE).map_or(300, |seconds| seconds.parse().unwrap()));
        match self {
            Self::Short => long * 2 / 5,
            Self::Long => long,
        }
    }
}

/// Waits for something that a healthy cluster soon brings about.
#[track_caller]
pub fn eventually<T, E: Display>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    eventually_within(Timeout::Short, what, attempt)
}

/// Waits for something that follows a fault, a restart or a reboot, in this scenario or at the end of an earlier one.
#[track_caller]
pub fn recovers<T, E: Display>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    eventually_within(Timeout::Long, what, attempt)
}

/// Tries until it works, and fails with the last reason why it did not.
#[track_caller]
pub fn eventually_within<T, E: Display>(timeout: Timeout, what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let timeout = timeout.duration();
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(why) if start.elapsed() > timeout => panic!("gave up waiting for {what} after {timeout:?}: {why}"),
            Err(_) => {}
        }
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}

/// An attempt that succeeds if the condition holds.
pub fn require<E>(condition: bool, otherwise: E) -> Result<(), E> {
    if condition { Ok(()) } else { Err(otherwise) }
}
