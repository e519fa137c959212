//! A long-running fetch: its progress, its retries and its cancellation.

use std::{
    fmt,
    sync::{Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::{
    error::{Error, Result},
    http::Clients,
};

/// How often a wait looks for cancellation.
pub(crate) const TICK: Duration = Duration::from_millis(50);
const WORKERS: usize = 4;

pub trait Observer: Sync {
    fn event(&self, event: Event);
    fn cancelled(&self) -> bool;
}

/// Ignores every event and never cancels.
pub struct Unobserved;

impl Observer for Unobserved {
    fn event(&self, _: Event) {}

    fn cancelled(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Bytes of a download, a few times a second. The last one for a name has `done == total`.
    Progress {
        name: String,
        done: u64,
        total: Option<u64>,
    },
    Working {
        what: String,
    },
    Retrying {
        name: String,
        error: String,
        delay: Duration,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mib = |bytes: &u64| *bytes as f64 / f64::from(1 << 20);
        match self {
            Self::Progress { name, done, total: Some(total) } => {
                write!(f, "downloading {name}: {:.1} of {:.1} MiB", mib(done), mib(total))
            }
            Self::Progress { name, done, total: None } => write!(f, "downloading {name}: {:.1} MiB", mib(done)),
            Self::Working { what } => f.write_str(what),
            Self::Retrying { name, error, delay } => {
                write!(f, "{name}: {error}; trying again in {:.1} s", delay.as_secs_f64())
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// Doubles with each failure. Jitter adds up to as much again.
    pub first_retry: Duration,
    pub longest_retry: Duration,
    /// A server that is silent for this long has stalled.
    pub stall: Duration,
    /// How long a binary may take to print its version.
    pub version: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            first_retry: Duration::from_millis(250),
            longest_retry: Duration::from_secs(10),
            stall: Duration::from_secs(10),
            version: Duration::from_secs(60),
        }
    }
}

impl Pace {
    pub(crate) fn backoff(self) -> impl Iterator<Item = Duration> {
        let delays = ExponentialBuilder::new().with_min_delay(self.first_retry).with_max_delay(self.longest_retry);
        delays.with_jitter().without_max_times().build()
    }
}

/// One call's work, shared by its threads. The first permanent failure stops them all.
pub(crate) struct Job<'a> {
    observer: &'a dyn Observer,
    pub pace: Pace,
    pub clients: Clients,
    /// For what no digest vouches for.
    pub https_clients: Clients,
    failure: OnceLock<Error>,
}

impl<'a> Job<'a> {
    pub fn new(observer: &'a dyn Observer, pace: Pace) -> Self {
        Self {
            observer,
            pace,
            clients: Clients::default(),
            https_clients: Clients::https_only(),
            failure: OnceLock::new(),
        }
    }

    pub fn event(&self, event: Event) {
        self.observer.event(event);
    }

    pub fn working(&self, what: impl Into<String>) {
        self.event(Event::Working { what: what.into() });
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.failure.get().is_some() || self.observer.cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    pub async fn unless_cancelled<T>(&self, answer: impl Future<Output = T>) -> Result<T> {
        let mut answer = std::pin::pin!(answer);
        loop {
            self.check_cancelled()?;
            if let Ok(answer) = tokio::time::timeout(TICK, &mut answer).await {
                return Ok(answer);
            }
        }
    }

    /// Stops all threads, even for a transient error.
    pub fn abandon(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    pub fn sleep(&self, delay: Duration) -> Result<()> {
        let end = Instant::now() + delay;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.check_cancelled()?;
            thread::sleep(left.min(TICK));
        }
        Ok(())
    }

    /// Sleeps after a transient error, and returns any other error.
    pub fn back_off(&self, name: &str, error: Error, delays: &mut impl Iterator<Item = Duration>) -> Result<()> {
        if !error.is_transient() {
            return Err(error);
        }
        let delay = delays.next().unwrap_or(self.pace.longest_retry);
        self.event(Event::Retrying { name: name.into(), error: error.to_string(), delay });
        self.sleep(delay)
    }

    pub fn retry<T>(&self, name: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut delays = self.pace.backoff();
        loop {
            self.check_cancelled()?;
            match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => self.back_off(name, error, &mut delays)?,
            }
        }
    }

    /// Works on a few items at a time. The results are in the items' order.
    pub fn each<I: Sync, T: Send>(&self, items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
        let mut results: Vec<Result<T>> = items.iter().map(|_| Err(Error::cancelled())).collect();
        let queue = Mutex::new(items.iter().zip(&mut results));
        let next = || queue.lock().ok()?.next();
        thread::scope(|scope| {
            for _ in 0..WORKERS.min(items.len()) {
                scope.spawn(|| {
                    while let Some((item, result)) = next() {
                        *result = self.check_cancelled().and_then(|()| work(item));
                        if let Err(error) = result
                            && !error.is_cancelled()
                            && !error.is_transient()
                        {
                            self.failure.get_or_init(|| error.clone());
                        }
                    }
                });
            }
        });
        match self.failure.get() {
            Some(error) => Err(error.clone()),
            None => results.into_iter().collect(),
        }
    }
}
