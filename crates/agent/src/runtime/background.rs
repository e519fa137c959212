//! Work that the main loop hands to another thread, and whose result it takes back later.

use std::{
    sync::mpsc::{Receiver, channel},
    time::Duration,
};

use tokio::{task::spawn_blocking, time::Instant};

use super::reconciler::Waker;

pub struct Background<T> {
    began: Instant,
    receiver: Receiver<T>,
    result: Option<T>,
}

impl<T: Send + 'static> Background<T> {
    /// Wakes the loop when the work has ended.
    pub fn start(waker: &Waker, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, receiver) = channel();
        let waker = waker.clone();
        spawn_blocking(move || {
            let _ = sender.send(work());
            waker.wake();
        });
        Self { began: Instant::now(), receiver, result: None }
    }

    pub fn age(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn is_finished(&mut self) -> bool {
        if self.result.is_none() {
            self.result = self.receiver.try_recv().ok();
        }
        self.result.is_some()
    }

    /// Blocks until the work has ended. The result is absent only if the work panicked.
    pub fn wait(&mut self) -> &mut Option<T> {
        if self.result.is_none() {
            self.result = self.receiver.recv().ok();
        }
        &mut self.result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_hangs_does_not_block_its_owner_and_wakes_it_in_the_end() {
        let (sender, events) = channel();
        let (release, released) = channel();
        let mut work = Background::start(&Waker(sender), move || released.recv().unwrap());
        assert!(!work.is_finished());
        release.send(7).unwrap();
        events.recv_timeout(Duration::from_secs(60)).unwrap();
        assert!(work.is_finished());
        assert_eq!(work.wait().take(), Some(7));
    }
}
