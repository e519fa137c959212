//! Follows a rollout to its end, and shows its progress.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::ROLLOUT,
    rollout::{
        Goal, State,
        view::{NodeProgress, RolloutInfo, View},
    },
};

use crate::{cluster::Cluster, failure::Failure, output, session};

const POLL_EVERY: Duration = Duration::from_millis(400);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Fails unless the rollout is done.
pub fn await_end(cluster: &mut Cluster, view: View, timeout: Duration) -> Result<View, Failure> {
    let (view, rollout) = watch(cluster, view, timeout)?;
    if rollout.state != State::Done {
        let cause = rollout.failure.clone().unwrap_or_else(|| Diagnosis::new("the rollout has failed"));
        let what = match rollout.phases.get(rollout.phase) {
            Some(phase) if rollout.phases.len() > 1 => format!("the phase `{phase}`"),
            _ => "the change".into(),
        };
        return Err(Failure::from(cause).details([match rollout.state {
            State::Halted => format!("{what} is past its point of no return, so the rollout has halted where it is"),
            _ => format!("{what} was rolled back: the cluster runs generation {}", view.generation),
        }]));
    }
    Ok(view)
}

/// Shows the rollout until it has ended, and fails unless it has worked.
pub fn follow(cluster: &mut Cluster, view: View, timeout: Duration) -> Result<(), Failure> {
    let began = Instant::now();
    let view = await_end(cluster, view, timeout)?;
    // The add-ons change only now.
    let left = || Duration::from_secs(timeout.saturating_sub(began.elapsed()).as_secs());
    let mut node = session::this_node()?.1;
    let ended = Instant::now();
    let is_behind = |goal: Goal| goal.is_rolling && goal.settled < view.generation;
    while node.cluster.goal().is_some_and(is_behind) && ended.elapsed() < REQUEST_TIMEOUT {
        thread::sleep(POLL_EVERY / 10);
        node = session::this_node()?.1;
    }
    if node.generations.desired.number == view.generation {
        let brought_up = session::bring_up(node.generations.desired.serial, left().max(REQUEST_TIMEOUT), false, false);
        brought_up.map_err(|failure| failure.details([format!("the cluster runs generation {}", view.generation)]))?;
    }
    for node in view.nodes.iter().filter(|node| node.state != NodeProgress::Done) {
        let why = node.reason.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        output::warn(format_args!("{} does not run it yet{why}, and catches up by itself", node.name));
    }
    output::note(format_args!("The cluster runs generation {}.", view.generation));
    Ok(())
}

/// Shows the rollout until it has ended or halted. It restarts the controllers, so transient errors are ignored.
pub fn watch(cluster: &mut Cluster, mut view: View, timeout: Duration) -> Result<(View, RolloutInfo), Failure> {
    let began = Instant::now();
    let mut shown = BTreeMap::new();
    let id = view.rollout.as_ref().map(|rollout| rollout.id.clone());
    let mut last_answer = Instant::now();
    loop {
        let replaced = || Failure::new("another change has followed").hint("`evenkeel rollout history` shows both");
        let rollout = view.rollout.clone().filter(|rollout| Some(&rollout.id) == id.as_ref()).ok_or_else(replaced)?;
        let lines = progress(&view, &rollout);
        for (topic, line) in lines.iter().filter(|(topic, line)| shown.get(topic) != Some(line)) {
            output::note(format_args!("{topic}: {line}"));
        }
        shown = lines.iter().cloned().collect();
        if rollout.state.has_ended() || rollout.state == State::Halted {
            return Ok((view, rollout));
        }
        if began.elapsed() >= timeout {
            let failure = Failure::new(format!("timed out after {}", humantime::format_duration(timeout)));
            return Err(failure
                .details(lines.into_iter().map(|(topic, line)| format!("{topic}: {line}")))
                .hint("the rollout carries on; `evenkeel rollout resume` waits for it again"));
        }
        thread::sleep(POLL_EVERY);
        match cluster.ask_once(REQUEST_TIMEOUT, async |client| client.get(ROLLOUT).await) {
            Ok(now) => {
                view = now;
                last_answer = Instant::now();
            }
            Err(error) if error.is_transient() && last_answer.elapsed() >= REQUEST_TIMEOUT => {
                if let Some(rollout) = &mut view.rollout {
                    rollout.waiting = Some(format!("cannot read the rollout: {error}"));
                }
            }
            Err(error) if error.is_transient() => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// The lines of progress, each as a topic and its text.
fn progress(view: &View, rollout: &RolloutInfo) -> Vec<(String, String)> {
    let mut lines = Vec::new();
    if let Some(phase) = rollout.phases.get(rollout.phase)
        && rollout.phases.len() > 1
    {
        lines.push((format!("phase {} of {}", rollout.phase + 1, rollout.phases.len()), phase.to_string()));
    }
    lines.extend(rollout.backup.clone().map(|place| ("backup".into(), place)));
    if rollout.paused {
        lines.push(("rollout".into(), "paused".into()));
    }
    if let Some(failure) = &rollout.failure
        && rollout.state == State::RollingBack
    {
        lines.push(("rolling back".into(), failure.message.clone()));
    }
    lines.extend(rollout.waiting.clone().map(|why| ("waiting".into(), why)));
    for node in view.nodes.iter().filter(|node| !matches!(node.state, NodeProgress::Fetching | NodeProgress::Ready)) {
        let text = match (node.state, node.generation, &node.reason) {
            (NodeProgress::Done, Some(generation), _) => format!("runs generation {generation}"),
            (state, _, Some(why)) => format!("{state}: {why}"),
            (state, ..) => state.to_string(),
        };
        lines.push((node.name.clone(), text));
    }
    lines
}
