//! Lets many callers share one slow read.

use std::time::Instant;

use anyhow::{Result, anyhow};
use tokio::sync::Mutex;

/// One read runs at a time. Its result goes to every caller that asked before it began, so none gets a stale one.
pub struct SharedRead<T>(Mutex<Option<(Instant, Result<T, String>)>>);

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> SharedRead<T> {
    /// `read` is given the result of the read before it, if that succeeded.
    pub async fn get<F: Future<Output = Result<T>>>(&self, read: impl FnOnce(Option<T>) -> F) -> Result<T> {
        let asked = Instant::now();
        let mut latest = self.0.lock().await;
        let result = match &*latest {
            Some((began, result)) if *began > asked => result.clone(),
            earlier => {
                let began = Instant::now();
                let earlier = earlier.clone().and_then(|(_, result)| result.ok());
                let result = read(earlier).await.map_err(|error| format!("{error:#}"));
                *latest = Some((began, result.clone()));
                result
            }
        };
        result.map_err(|why| anyhow!(why))
    }

    /// Makes the next read start from nothing.
    pub async fn forget(&self) {
        *self.0.lock().await = None;
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn callers_that_ask_during_a_read_share_the_next_one() {
        let shared = SharedRead::default();
        let count = async |earlier: Option<u32>| {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            tokio::task::yield_now().await;
            Ok(earlier.unwrap_or(0) + 1)
        };
        let answers = join_all((0..4).map(|_| shared.get(count))).await;
        assert_eq!(answers.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [1, 2, 2, 2]);
        assert_eq!(shared.get(count).await.unwrap(), 3);
    }
}
