//! Runs a task again and again in the background: when its input changes, when asked, and now and then.

use std::{
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant},
};

use evenkeel_api::{diagnosis::Diagnosis, status::Progress};
use evenkeel_plan::components::supervise::backoff;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use crate::server::control_socket::Event;

/// What no retry can fix may still be fixed by a person, without a word to us.
const RETRY_HOPELESS: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Waker(pub Sender<Event>);

impl Waker {
    pub fn wake(&self) {
        let _ = self.0.send(Event::Wake);
    }
}

pub trait Reconciler: Send + 'static {
    type Input: Clone + PartialEq + Send + Sync;
    type Output: Clone + PartialEq + Send + Sync;
    /// What the task is doing, until it says more.
    const DOING: &'static str;
    const EVERY: Duration;
    /// Caps the backoff, for a task that waits on another node and must notice its return.
    const RETRIES_WITHIN: Duration = Duration::MAX;

    /// Makes things right once. It is dropped midway if the input changes.
    fn run(
        &mut self,
        input: &Self::Input,
        report: &Report<Self::Output>,
    ) -> impl Future<Output = Result<Self::Output, Fault>> + Send;

    /// An output that is not settled is looked at again soon.
    fn is_settled(_: &Self::Output) -> bool {
        true
    }

    /// Ends when something has happened that calls for a run before the pause is over.
    fn nudged(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}

/// A passing fault that is no failure: the task has done what it can, and will be nudged when it can go on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Awaiting(pub String);

pub enum Fault {
    Passing(anyhow::Error),
    Lasting(Diagnosis),
}

impl<E: Into<anyhow::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Passing(error.into())
    }
}

/// Publishes progress before the run has ended.
pub type Report<'a, T> = dyn Fn(Progress<T>) + Send + Sync + 'a;

struct Latest<T: Reconciler> {
    input: T::Input,
    /// The round in which the run began.
    round: u64,
    progress: Progress<T::Output>,
}

pub struct Handle<T: Reconciler> {
    input: watch::Sender<Option<T::Input>>,
    round: watch::Sender<u64>,
    latest: Arc<watch::Sender<Option<Latest<T>>>>,
}

impl<T: Reconciler> Handle<T> {
    pub fn spawn(task: T, waker: &Waker) -> Self {
        let worker = Self { input: watch::Sender::new(None), round: watch::Sender::new(0), latest: Arc::default() };
        tokio::spawn(drive(
            task,
            worker.input.subscribe(),
            worker.round.subscribe(),
            worker.latest.clone(),
            waker.clone(),
        ));
        worker
    }

    /// Sets the input, or pauses the task, and gives the progress for that very input.
    pub fn direct(&self, input: Option<T::Input>) -> Progress<T::Output> {
        self.input.send_if_modified(|current| std::mem::replace(current, input) != *current);
        self.progress()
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

pub trait Rounds {
    /// Cuts the task's pause short. A run that is under way is finished first.
    fn look_again(&self);
    /// A task that is paused has nothing to look at.
    fn has_looked_again(&self) -> bool;
}

impl<T: Reconciler> Rounds for Handle<T> {
    fn look_again(&self) {
        self.round.send_modify(|round| *round += 1);
    }

    fn has_looked_again(&self) -> bool {
        self.input.borrow().is_none()
            || self.latest.borrow().as_ref().is_some_and(|latest| latest.round == *self.round.borrow())
    }
}

async fn drive<T: Reconciler>(
    mut task: T,
    mut inputs: watch::Receiver<Option<T::Input>>,
    mut rounds: watch::Receiver<u64>,
    latest: Arc<watch::Sender<Option<Latest<T>>>>,
    waker: Waker,
) {
    loop {
        let input = inputs.borrow_and_update().clone();
        let repeat = async {
            let Some(input) = input else { return std::future::pending().await };
            let mut failures = 0;
            let mut unsettled_since = Instant::now();
            let mut complaint = String::new();
            loop {
                let round = *rounds.borrow_and_update();
                let report = |progress| {
                    let is_old = |old: &Latest<T>| old.input == input && old.round == round && old.progress == progress;
                    if !latest.borrow().as_ref().is_some_and(is_old) {
                        latest.send_replace(Some(Latest { input: input.clone(), round, progress }));
                        waker.wake();
                    }
                };
                let mut complain = |text: &str| {
                    if std::mem::replace(&mut complaint, text.into()) != text && !text.is_empty() {
                        warn!("{}: {text}", T::DOING);
                    }
                };
                let pause = match task.run(&input, &report).await {
                    Ok(output) => {
                        let settled = T::is_settled(&output);
                        report(Progress::Done(output));
                        complain("");
                        failures = 0;
                        if settled {
                            unsettled_since = Instant::now();
                        }
                        if settled { T::EVERY } else { eager_pause(unsettled_since).min(T::EVERY) }
                    }
                    Err(Fault::Passing(error)) if error.is::<Awaiting>() => {
                        report(Progress::Working(error.to_string()));
                        T::EVERY
                    }
                    Err(Fault::Passing(error)) => {
                        complain(&format!("{error:#}"));
                        report(Progress::Retrying(format!("{error:#}")));
                        failures += 1;
                        backoff(failures, fastrand::f64()).min(T::RETRIES_WITHIN)
                    }
                    Err(Fault::Lasting(diagnosis)) => {
                        complain(&diagnosis.message);
                        report(Progress::Failed(diagnosis));
                        RETRY_HOPELESS
                    }
                };
                tokio::select! {
                    () = sleep(pause) => {}
                    () = task.nudged() => {}
                    Ok(()) = rounds.changed() => failures = 0,
                }
            }
        };
        tokio::select! {
            () = repeat => {}
            changed = inputs.changed() => if changed.is_err() { return },
        }
        latest.send_replace(None);
    }
}

/// The pause between looks at something that should be ready soon: short at first, and never a busy loop.
pub fn eager_pause(since: Instant) -> Duration {
    (since.elapsed() / 40).clamp(Duration::from_millis(40), Duration::from_secs(2))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    /// Counts its runs. It never ends for 0, and fails for good for 1.
    struct Counter(u32);

    impl Reconciler for Counter {
        type Input = u32;
        type Output = u32;
        const DOING: &'static str = "counting";
        const EVERY: Duration = Duration::from_secs(3600);

        async fn run(&mut self, input: &u32, _: &Report<'_, u32>) -> Result<u32, Fault> {
            self.0 += u32::from(*input > 1);
            match input {
                0 => std::future::pending().await,
                1 => Err(Fault::Lasting(Diagnosis::new("no"))),
                _ => Ok(self.0),
            }
        }
    }

    fn until(events: &Receiver<Event>, condition: impl Fn() -> bool) {
        while !condition() {
            events.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }

    #[test]
    fn progress_is_only_ever_about_the_present_input() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _inside = runtime.enter();
        let (sender, events) = channel();
        let worker = Handle::spawn(Counter(0), &Waker(sender));
        assert_eq!(worker.direct(Some(0)), Progress::Working("counting".into()));
        worker.direct(Some(1));
        until(&events, || matches!(worker.progress(), Progress::Failed(_)));
        until(&events, || worker.direct(Some(2)) == Progress::Done(1));
        worker.look_again();
        until(&events, || worker.has_looked_again());
        assert_eq!(worker.progress(), Progress::Done(2));
        assert_eq!(worker.direct(Some(0)), Progress::Working("counting".into()));
        assert_eq!(worker.direct(None), Progress::Pending);
    }
}
