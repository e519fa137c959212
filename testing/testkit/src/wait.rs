//! Retrying within a timeout.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use evenkeel_lab::Host;

/// Short, because in a benchmark it counts against the side that needs it.
const PAUSE: Duration = Duration::from_millis(100);

/// Tries until it succeeds, and otherwise returns the last error.
pub fn retry<T>(what: &str, timeout: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < timeout => thread::sleep(PAUSE),
            result => return result.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

/// Runs a shell script until it succeeds, and returns its output.
pub(crate) fn retry_script(host: &Host, script: &str, timeout: Duration) -> Result<String> {
    retry(&format!("a script on {}", host.name()), timeout, || host.sh(script)?.success())
}
