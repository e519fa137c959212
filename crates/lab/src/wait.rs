//! Waiting on conditions for which the kernel has no event.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

const TIMEOUT: Duration = Duration::from_secs(120);

pub fn until(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        if start.elapsed() > TIMEOUT {
            bail!("gave up waiting for {what} after {} s", TIMEOUT.as_secs());
        }
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
    Ok(())
}
