//! A reconciler runs in the background: when its input changes, when a command asks, and at an interval.

use std::{sync::mpsc::Sender, time::Duration};

use evenkeel_api::{
    diagnosis::Diagnosis,
    status::{FaultKind, Progress},
};
use evenkeel_plan::components::supervise::backoff;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{debug, warn};

use crate::server::control_socket::Event;

/// The operator may fix a lasting fault without running any command.
const RETRY_LASTING_FAULT_AFTER: Duration = Duration::from_secs(300);

/// Makes the main loop run a pass.
#[derive(Clone)]
pub struct Waker(pub Sender<Event>);

impl Waker {
    pub fn wake(&self) {
        let _ = self.0.send(Event::Wake);
    }
}

/// To add one, implement this, register it in `Reconcilers::start`, and give it its input in that module.
pub trait Reconciler: Send + 'static {
    type Input: Clone + PartialEq + Send + Sync;
    type Output: Clone + PartialEq + Send + Sync;
    /// What it is doing, as `status` shows it until it reports more.
    const DOING: &'static str;
    /// The pause after a run that succeeded.
    const EVERY: Duration;
    /// Caps the backoff, for a reconciler that waits on another node and must notice its return.
    const RETRIES_WITHIN: Duration = Duration::MAX;

    /// Reconciles once. The future is dropped midway if the input changes.
    fn run(
        &mut self,
        input: &Self::Input,
        report: &Report<Self::Output>,
    ) -> impl Future<Output = Result<Self::Output, Fault>> + Send;

    /// After an output that is not settled, the next run follows soon.
    fn is_settled(_: &Self::Output) -> bool {
        true
    }

    /// Resolves when something has happened that calls for a run before the pause is over.
    fn nudged(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}

/// A [`Fault::Transient`] that is no failure: the reconciler has done what it can, and will be nudged when it can go on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Awaiting(pub String);

/// A [`Fault::Transient`] whose kind is reported with its condition.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct KnownFault {
    pub kind: FaultKind,
    pub message: String,
}

pub enum Fault {
    /// A retry may fix it.
    Transient(anyhow::Error),
    /// No retry can fix it.
    Permanent(Diagnosis),
}

impl<E: Into<anyhow::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Transient(error.into())
    }
}

/// Publishes progress before the run has ended.
pub type Report<'a, T> = dyn Fn(Progress<T>) + Send + Sync + 'a;

/// Runs one reconciler. Only the registry makes one.
pub(super) struct Driver<T: Reconciler> {
    input: watch::Sender<Option<T::Input>>,
    /// Rises each time that a rerun is asked for.
    round: watch::Sender<u64>,
    latest: watch::Sender<Option<Latest<T>>>,
}

struct Latest<T: Reconciler> {
    input: T::Input,
    /// The round in which the run began.
    round: u64,
    progress: Progress<T::Output>,
    fault_kind: Option<FaultKind>,
}

impl<T: Reconciler> Driver<T> {
    pub fn spawn(reconciler: T, name: &str, waker: &Waker) -> Self {
        let input = watch::Sender::new(None);
        let round = watch::Sender::new(0);
        let latest = watch::Sender::new(None);
        let task = Task {
            reconciler,
            name: name.into(),
            rounds: round.subscribe(),
            latest: latest.clone(),
            waker: waker.clone(),
        };
        tokio::spawn(task.follow(input.subscribe()));
        Self { input, round, latest }
    }

    pub fn set_input(&self, input: Option<T::Input>) {
        self.input.send_if_modified(|current| std::mem::replace(current, input) != *current);
    }

    pub fn progress(&self) -> Progress<T::Output> {
        match (&*self.input.borrow(), &*self.latest.borrow()) {
            (None, _) => Progress::Pending,
            (Some(input), Some(latest)) if latest.input == *input => match &latest.progress {
                // It is about to be tried again, and the cause may be gone.
                Progress::Failed(_) if latest.round != *self.round.borrow() => Progress::Working(T::DOING.into()),
                progress => progress.clone(),
            },
            _ => Progress::Working(T::DOING.into()),
        }
    }
}

/// The part of a [`Driver`] that does not depend on the reconciler's type.
pub(super) trait Rerunnable {
    /// Cuts the pause between two runs short. A run that is under way is finished first.
    fn rerun(&self);
    /// Whether a run that began after the last `rerun` has reported. A paused reconciler counts as one that has.
    fn has_rerun(&self) -> bool;
    /// If the last run has ended with a [`KnownFault`].
    fn fault_kind(&self) -> Option<FaultKind>;
}

impl<T: Reconciler> Rerunnable for Driver<T> {
    fn rerun(&self) {
        self.round.send_modify(|round| *round += 1);
    }

    fn has_rerun(&self) -> bool {
        self.input.borrow().is_none()
            || self.latest.borrow().as_ref().is_some_and(|latest| latest.round == *self.round.borrow())
    }

    fn fault_kind(&self) -> Option<FaultKind> {
        self.latest.borrow().as_ref()?.fault_kind
    }
}

/// The driver's other end, on the async runtime.
struct Task<T: Reconciler> {
    reconciler: T,
    name: String,
    rounds: watch::Receiver<u64>,
    latest: watch::Sender<Option<Latest<T>>>,
    waker: Waker,
}

impl<T: Reconciler> Task<T> {
    /// Starts over whenever the input changes. Returns when the driver is dropped.
    async fn follow(mut self, mut inputs: watch::Receiver<Option<T::Input>>) {
        loop {
            let input = inputs.borrow_and_update().clone();
            debug!(reconciler = %self.name, paused = input.is_none(), "the input has changed");
            tokio::select! {
                () = self.repeat(input) => {}
                changed = inputs.changed() => if changed.is_err() { return },
            }
            self.latest.send_replace(None);
        }
    }

    async fn repeat(&mut self, input: Option<T::Input>) {
        let Some(input) = input else { return std::future::pending().await };
        let mut failures = 0;
        let mut unsettled_since = Instant::now();
        let mut logged_error = String::new();
        loop {
            let round = *self.rounds.borrow_and_update();
            let publish = |progress: Progress<T::Output>, fault_kind: Option<FaultKind>| {
                let is_same = |old: &Latest<T>| old.input == input && old.round == round && old.progress == progress;
                if self.latest.borrow().as_ref().is_some_and(is_same) {
                    return;
                }
                if let Some(reason) = progress.reason() {
                    debug!(reconciler = %self.name, reason, "not done yet");
                }
                self.latest.send_replace(Some(Latest { input: input.clone(), round, progress, fault_kind }));
                self.waker.wake();
            };
            let report = |progress| publish(progress, None);
            let mut log_once = |error: &str| {
                if logged_error != error {
                    warn!("{}: {error}", T::DOING);
                    logged_error = error.into();
                }
            };
            let pause = match self.reconciler.run(&input, &report).await {
                Ok(output) => {
                    let is_settled = T::is_settled(&output);
                    report(Progress::Done(output));
                    logged_error.clear();
                    failures = 0;
                    if is_settled {
                        unsettled_since = Instant::now();
                        T::EVERY
                    } else {
                        eager_pause(unsettled_since).min(T::EVERY)
                    }
                }
                Err(Fault::Transient(error)) if error.is::<Awaiting>() => {
                    report(Progress::Working(error.to_string()));
                    T::EVERY
                }
                Err(Fault::Transient(error)) => {
                    let kind = error.downcast_ref::<KnownFault>().map(|fault| fault.kind);
                    let error = format!("{error:#}");
                    log_once(&error);
                    publish(Progress::Retrying(error), kind);
                    failures += 1;
                    backoff(failures, fastrand::f64()).min(T::RETRIES_WITHIN)
                }
                Err(Fault::Permanent(diagnosis)) => {
                    log_once(&diagnosis.message);
                    report(Progress::Failed(diagnosis));
                    RETRY_LASTING_FAULT_AFTER
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                () = self.reconciler.nudged() => {}
                Ok(()) = self.rounds.changed() => failures = 0,
            }
        }
    }
}

/// The pause between polls of something that should be ready soon: short at first, and never a busy loop.
pub fn eager_pause(since: impl Into<Instant>) -> Duration {
    (since.into().elapsed() / 40).clamp(Duration::from_millis(40), Duration::from_secs(2))
}
