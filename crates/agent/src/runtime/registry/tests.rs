use std::{
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, channel},
    },
    time::Duration,
};

use anyhow::anyhow;
use evenkeel_api::{diagnosis::Diagnosis, status::StageState};
use evenkeel_plan::node::conditions::StageName;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::*;
use crate::{
    runtime::reconciler::{Awaiting, Fault, Report},
    server::control_socket::Event,
};

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Succeed,
    SucceedAfter(u64),
    Unsettled,
    Await,
    Fail,
    FailForGood,
}

/// Does what its input says, and notes when each run began.
#[derive(Clone, Default)]
struct Scripted {
    runs: Arc<Mutex<Vec<Instant>>>,
    nudge: Arc<Notify>,
}

impl Reconciler for Scripted {
    type Input = Outcome;
    /// Whether it is settled.
    type Output = bool;
    const DOING: &'static str = "testing";
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(4);

    async fn run(&mut self, outcome: &Outcome, _: &Report<'_, bool>) -> Result<bool, Fault> {
        self.runs.lock().unwrap().push(Instant::now());
        match outcome {
            Outcome::Succeed => Ok(true),
            Outcome::SucceedAfter(seconds) => {
                sleep(Duration::from_secs(*seconds)).await;
                Ok(true)
            }
            Outcome::Unsettled => Ok(false),
            Outcome::Await => Err(Awaiting("no subnet yet".into()).into()),
            Outcome::Fail => Err(anyhow!("refused").context("cannot connect").into()),
            Outcome::FailForGood => Err(Fault::Permanent(Diagnosis::new("bad flag"))),
        }
    }

    fn is_settled(is_settled: &bool) -> bool {
        *is_settled
    }

    async fn nudged(&mut self) {
        self.nudge.notified().await;
    }
}

struct Setup {
    registry: Registry,
    handle: Handle<Scripted>,
    task: Scripted,
    events: Receiver<Event>,
}

impl Setup {
    fn new(input: Option<Outcome>) -> Self {
        let (sender, events) = channel();
        let mut registry = Registry::new(Waker(sender));
        let task = Scripted::default();
        let handle = registry.start("scripted", Affects::stage(StageName::Core), AwaitedBy::NodeCommands, task.clone());
        handle.set_input(input);
        Self { registry, handle, task, events }
    }

    fn runs(&self) -> usize {
        self.task.runs.lock().unwrap().len()
    }

    fn pauses(&self) -> Vec<Duration> {
        self.task.runs.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    fn core_stage(&self) -> StageState {
        self.registry.conditions().stages()[1].state
    }
}

async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_runs_at_its_interval_and_wakes_the_loop_only_for_a_change() {
    let setup = Setup::new(Some(Outcome::Succeed));
    pass(150).await;
    assert_eq!(setup.pauses(), [Scripted::EVERY; 2]);
    assert_eq!(setup.events.try_iter().count(), 1);
}

#[tokio::test(start_paused = true)]
async fn progress_is_only_ever_about_the_present_input() {
    let setup = Setup::new(Some(Outcome::Succeed));
    pass(1).await;
    assert_eq!(setup.handle.set_input(Some(Outcome::Succeed)), Progress::Done(true));
    assert_eq!(setup.handle.set_input(Some(Outcome::SucceedAfter(1000))), Progress::Working("testing".into()));
    pass(1).await;
    setup.handle.set_input(Some(Outcome::FailForGood));
    pass(1).await;
    assert_eq!(setup.handle.progress(), Progress::Failed(Diagnosis::new("bad flag")), "the slow run was dropped");
    assert_eq!(setup.handle.set_input(None), Progress::Pending);
    pass(1000).await;
    assert_eq!(setup.runs(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_retried_with_a_capped_backoff_and_keeps_its_cause() {
    let setup = Setup::new(Some(Outcome::Fail));
    pass(60).await;
    assert_eq!(setup.handle.progress(), Progress::Retrying("cannot connect: refused".into()));
    let pauses = setup.pauses();
    assert!(pauses[0] < Duration::from_millis(510), "{pauses:?}");
    assert!(pauses[4..].iter().all(|pause| *pause == Scripted::RETRIES_WITHIN), "{pauses:?}");
}

#[tokio::test(start_paused = true)]
async fn a_lasting_failure_is_retried_rarely_and_is_no_answer_to_a_later_command() {
    let setup = Setup::new(Some(Outcome::FailForGood));
    pass(301).await;
    assert_eq!(setup.pauses(), [Duration::from_secs(300)]);
    setup.registry.rerun(AwaitedBy::NodeCommands);
    assert_eq!(setup.handle.progress(), Progress::Working("testing".into()));
    pass(1).await;
    assert_eq!(setup.runs(), 3);
    assert!(matches!(setup.handle.progress(), Progress::Failed(_)));
}

#[tokio::test(start_paused = true)]
async fn an_unsettled_output_is_polled_soon_and_then_ever_more_slowly() {
    let setup = Setup::new(Some(Outcome::Unsettled));
    pass(200).await;
    let pauses = setup.pauses();
    assert_eq!(pauses.first(), Some(&Duration::from_millis(40)));
    assert_eq!(pauses.last(), Some(&Duration::from_secs(2)));
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_awaits_something_is_not_failing_and_runs_when_nudged() {
    let setup = Setup::new(Some(Outcome::Await));
    pass(10).await;
    assert_eq!(setup.handle.progress(), Progress::Working("no subnet yet".into()));
    setup.task.nudge.notify_one();
    pass(1).await;
    assert_eq!(setup.pauses(), [Duration::from_secs(10)]);
}

#[tokio::test(start_paused = true)]
async fn a_command_waits_for_a_run_that_began_after_it_asked() {
    let setup = Setup::new(Some(Outcome::SucceedAfter(10)));
    pass(5).await;
    setup.registry.rerun(AwaitedBy::NodeCommands);
    pass(6).await;
    assert_eq!(setup.handle.progress(), Progress::Done(true));
    assert!(!setup.registry.have_rerun(AwaitedBy::NodeCommands));
    assert!(setup.registry.have_rerun(AwaitedBy::AddonCommands));
    pass(10).await;
    assert!(setup.registry.have_rerun(AwaitedBy::NodeCommands));

    setup.registry.rerun(AwaitedBy::AddonCommands);
    pass(1).await;
    assert_eq!(setup.runs(), 2, "other commands leave it alone");
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_without_an_input_holds_its_stage_back_unless_it_is_skipped() {
    let setup = Setup::new(None);
    setup.registry.rerun(AwaitedBy::NodeCommands);
    assert!(setup.registry.have_rerun(AwaitedBy::NodeCommands));
    assert_eq!(setup.core_stage(), StageState::Pending);
    setup.handle.skip();
    assert_eq!(setup.core_stage(), StageState::Done);
    setup.handle.set_input(Some(Outcome::Succeed));
    assert_eq!(setup.core_stage(), StageState::Working);
    pass(1).await;
    setup.handle.set_input(Some(Outcome::Succeed));
    assert_eq!(setup.core_stage(), StageState::Done);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_handle_stops_the_reconciler_and_removes_its_condition() {
    let Setup { registry, handle, task, .. } = Setup::new(Some(Outcome::Succeed));
    pass(1).await;
    drop(handle);
    pass(600).await;
    assert_eq!(task.runs.lock().unwrap().len(), 1);
    assert!(registry.conditions().0.is_empty());
}
