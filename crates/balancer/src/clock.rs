//! Timeouts that count only time in which the balancer could run. Being starved of CPU must not count against a server.

use std::time::Duration;

/// How often the files are read, and the pools' clocks advance.
pub const TICK: Duration = Duration::from_millis(200);
const STEP: Duration = Duration::from_millis(100);

/// Sleeps in steps, so that a stall of any length counts as one step.
pub async fn wait(duration: Duration) {
    for _ in 0..duration.as_millis().div_ceil(STEP.as_millis()) {
        tokio::time::sleep(STEP).await;
    }
}

/// The result of `work`, unless it takes longer than `timeout`. A result that is there wins over the deadline.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        result = work => Some(result),
        () = wait(timeout) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stall_does_not_use_up_the_timeout() {
        let stalled = async {
            tokio::task::yield_now().await;
            std::thread::sleep(STEP * 6);
            wait(STEP).await;
        };
        assert_eq!(within(STEP * 4, stalled).await, Some(()));
        assert_eq!(within(STEP, std::future::pending::<()>()).await, None);
    }
}
