//! The status of a node's components, and when a waiting command has its verdict.

use evenkeel_api::{
    diagnosis::Diagnosis,
    status::{ComponentState, ComponentStatus, Goal, Progress, StageState, Status},
};
use evenkeel_config::Component;

use crate::{
    addons,
    components::supervise::{self, ComponentStep, Health, ObservedComponent, ProcessState, Wait},
};

/// The last status of an agent whose main loop is stuck. Nothing in it is known to be true any more.
pub fn stalled(mut last: Status, reason: &str) -> Status {
    last.healthy = false;
    last.awaits_cni = false;
    last.changing = false;
    for stage in &mut last.stages {
        stage.state = StageState::Working;
        stage.reason = Some(reason.into());
    }
    last
}

/// A component's state and the reason for it. `last_failure` is how its previous process ended.
pub fn component_state(
    observed: &ObservedComponent,
    step: &ComponentStep,
    last_failure: Option<&str>,
) -> (ComponentState, Option<String>) {
    use ComponentState::*;
    let waits = if let ComponentStep::Wait(wait) = step { Some(wait.to_string()) } else { None };
    match (&observed.life, step) {
        (ProcessState::Stopping, _) => (Stopping, None),
        (ProcessState::Absent { .. }, ComponentStep::Wait(Wait::Held | Wait::Out(_) | Wait::Maintenance)) => {
            (Stopped, waits)
        }
        (ProcessState::Absent { .. }, ComponentStep::Wait(wait @ Wait::Backoff(_))) => {
            (Backoff, Some(last_failure.map_or(wait.to_string(), |failure| format!("{failure}; {wait}"))))
        }
        (ProcessState::Absent { .. }, ComponentStep::Start) => (Starting, None),
        (ProcessState::Absent { .. }, _) => (Waiting, waits),
        (ProcessState::Running(running), _) => match &running.health {
            Health::Healthy => (Running, waits.map(|wait| format!("it is due to stop: {wait}"))),
            Health::Unhealthy(why) | Health::Silent(why) => {
                (if running.was_healthy { Unhealthy } else { Starting }, Some(why.clone()))
            }
        },
    }
}

/// The condition that all components are healthy.
pub fn components_progress(components: &[ComponentStatus]) -> Progress {
    let unsettled: Vec<_> =
        components.iter().filter(|component| !component.healthy || component.reason.is_some()).collect();
    let in_state = |states: &[ComponentState]| {
        unsettled.iter().filter(|component| states.contains(&component.state)).collect::<Vec<_>>()
    };
    let explain = |component: &ComponentStatus| format!("{}: {}", component.name, reason_or_state(component));
    let troubled = in_state(&[ComponentState::Backoff, ComponentState::Unhealthy, ComponentState::Stopped]);
    let starting: Vec<_> =
        in_state(&[ComponentState::Starting]).iter().map(|component| component.name.to_string()).collect();
    match (troubled.first(), unsettled.first()) {
        (Some(component), _) => Progress::Retrying(explain(component)),
        _ if !starting.is_empty() => Progress::Working(format!("starting {}", starting.join(", "))),
        (None, Some(component)) => Progress::Working(explain(component)),
        (None, None) => Progress::Done(()),
    }
}

fn reason_or_state(component: &ComponentStatus) -> String {
    component.reason.clone().unwrap_or(component.state.to_string())
}

/// What has happened since the command asked.
pub struct Since<'a> {
    pub failure: Option<&'a Diagnosis>,
    /// Every condition that a command waits for is met. The node may still be unhealthy, as for a stuck pod.
    pub works: bool,
    /// The verification that began after it asked.
    pub verification: &'a Progress,
    /// Why conditions are being retried.
    pub retry_reasons: Vec<String>,
    /// Every reconciler that the command waits for has run again.
    pub has_rerun: bool,
    /// So has that of each add-on.
    pub addons_have_rerun: bool,
}

/// The command's result, once there is one.
pub fn verdict(goal: &Goal, status: &Status, since: &Since) -> Option<Result<(), Diagnosis>> {
    let state = |component: &Component| {
        status.components.iter().find(|found| found.name == *component).map(|found| found.state)
    };
    let is_stopped = |component: &Component| state(component) == Some(ComponentState::Stopped);
    let verified = (since.works && since.has_rerun && since.verification.done().is_some()).then_some(Ok(()));
    let failed = since.failure.cloned().map(Err);
    match goal {
        Goal::Stopped(components) => {
            components.iter().all(|component| state(component).is_none() || is_stopped(component)).then_some(Ok(()))
        }
        Goal::Up(serial) => match &status.rejected {
            Some(rejected) if rejected.serial == *serial && status.serial != *serial => {
                Some(Err(rejected.diagnosis.clone()))
            }
            _ if status.serial != *serial => Some(Err(Diagnosis::new(format!(
                "another change has taken this one's place: the node is at generation {}",
                status.generation
            )))),
            _ if status.renewing => failed,
            _ => failed.or(verified),
        },
        Goal::Addons if since.addons_have_rerun => addons::verdict(&status.addons),
        Goal::Addons => None,
        Goal::Check => failed.or_else(|| fault(status, since).map(Err)).or(verified),
        Goal::Running(components) => {
            let waits_for = |need: &Component| {
                let reason = Some(Wait::Needs(*need).to_string());
                status.components.iter().any(|found| components.contains(&found.name) && found.reason == reason)
            };
            let mut needed = components.iter().flat_map(|component| supervise::needs(*component));
            if let Some(need) = needed.find(|need| is_stopped(need) && waits_for(need)) {
                let diagnosis = Diagnosis::new(format!("{need} is stopped, and is needed first"));
                return Some(Err(diagnosis.hint(format!("run `evenkeel start {need}`, and the rest follows"))));
            }
            let runs = |found: &ComponentStatus| {
                !components.contains(&found.name) || (found.healthy && found.reason.is_none())
            };
            let partly_stopped = status.components.iter().any(|found| is_stopped(&found.name));
            failed.or(if partly_stopped { status.components.iter().all(runs).then_some(Ok(())) } else { verified })
        }
    }
}

/// What is known to be wrong now.
fn fault(status: &Status, since: &Since) -> Option<Diagnosis> {
    let unhealthy = status.components.iter().filter(|component| !component.healthy);
    let mut details: Vec<_> = unhealthy
        .map(|component| format!("{} is not healthy: {}", component.name, reason_or_state(component)))
        .collect();
    details.extend(
        status.stages.iter().filter(|stage| stage.state == StageState::Failed).filter_map(|stage| stage.reason.clone()),
    );
    let mut reasons = if since.has_rerun { since.retry_reasons.clone() } else { Vec::new() };
    if let Progress::Retrying(reason) = since.verification {
        reasons.push(reason.clone());
    }
    for reason in reasons {
        if !details.contains(&reason) {
            details.push(reason);
        }
    }
    let hint = Some("`evenkeel doctor` looks for the cause, and `evenkeel logs COMPONENT` shows more".into());
    (!details.is_empty()).then(|| Diagnosis { message: "the node does not work".into(), details, hint })
}

#[cfg(test)]
pub(crate) mod tests {
    use std::collections::BTreeMap;

    use evenkeel_api::{
        addons::Statuses,
        membership::{Identity, Role},
        node_state::generations::Rejection,
        status::Agent,
    };

    use super::*;

    pub fn healthy() -> Status {
        let running = |name| ComponentStatus {
            name,
            state: ComponentState::Running,
            healthy: true,
            pid: Some(2),
            restarts: 0,
            reason: None,
        };
        Status {
            healthy: true,
            node: Identity::new("n1", [192, 0, 2, 1]),
            role: Role::Controller,
            agent: Agent { pid: 1, version: String::new(), node_api: 1, repairs: BTreeMap::new() },
            generation: 1,
            serial: 1,
            renewing: false,
            changing: false,
            rejected: None,
            kubernetes: None,
            api: None,
            images: None,
            awaits_cni: false,
            dns_policies: Default::default(),
            verifying: None,
            stages: Vec::new(),
            conditions: Vec::new(),
            components: Component::ALL.map(running).into(),
            etcd: Vec::new(),
            addons: Statuses::new(),
            warnings: Vec::new(),
        }
    }

    fn with_stopped(component: Component) -> Status {
        let mut status = Status { healthy: false, ..healthy() };
        let found = status.components.iter_mut().find(|found| found.name == component).unwrap();
        found.state = ComponentState::Stopped;
        found.healthy = false;
        status
    }

    fn answer(goal: Goal, status: &Status, verification: Progress) -> Option<bool> {
        verdict(
            &goal,
            status,
            &Since {
                failure: None,
                works: status.healthy,
                verification: &verification,
                retry_reasons: Vec::new(),
                has_rerun: true,
                addons_have_rerun: true,
            },
        )
        .map(|result| result.is_ok())
    }

    #[test]
    fn an_earlier_verification_is_no_answer() {
        assert_eq!(answer(Goal::Up(1), &healthy(), Progress::Pending), None);
        assert_eq!(answer(Goal::Up(1), &healthy(), Progress::Done(())), Some(true));
    }

    #[test]
    fn up_outlasts_a_failed_try_and_check_does_not() {
        let retrying = Progress::Retrying("no DNS".into());
        assert_eq!(answer(Goal::Up(1), &healthy(), retrying.clone()), None);
        assert_eq!(answer(Goal::Check, &healthy(), retrying), Some(false));
    }

    #[test]
    fn a_stuck_pod_fails_check_and_not_up() {
        let status = Status { healthy: false, ..healthy() };
        let since = Since {
            failure: None,
            works: true,
            verification: &Progress::Done(()),
            retry_reasons: vec!["the pod a/b is stuck".into()],
            has_rerun: true,
            addons_have_rerun: true,
        };
        assert_eq!(verdict(&Goal::Up(1), &status, &since), Some(Ok(())));
        assert_eq!(verdict(&Goal::Check, &status, &since).unwrap().unwrap_err().details, since.retry_reasons);
    }

    #[test]
    fn a_rolled_back_generation_fails_although_the_node_is_healthy() {
        let status = Status {
            rejected: Some(Rejection { number: 2, serial: 2, diagnosis: Diagnosis::new("bad") }),
            ..healthy()
        };
        assert_eq!(answer(Goal::Up(2), &status, Progress::Done(())), Some(false));
        assert_eq!(answer(Goal::Up(1), &status, Progress::Done(())), Some(true));
    }

    #[test]
    fn a_start_does_not_wait_for_what_the_operator_stopped() {
        let start = || Goal::Running([Component::Kubelet].into());
        let mut blocked = with_stopped(Component::Etcd);
        assert_eq!(answer(start(), &blocked, Progress::Pending), Some(true), "another node's etcd can stand in");
        let kubelet = blocked.components.iter_mut().find(|found| found.name == Component::Kubelet).unwrap();
        kubelet.reason = Some(Wait::Needs(Component::Etcd).to_string());
        assert_eq!(answer(start(), &blocked, Progress::Pending), Some(false));
        assert_eq!(answer(start(), &with_stopped(Component::KubeProxy), Progress::Pending), Some(true));
        assert_eq!(answer(start(), &healthy(), Progress::Pending), None);
    }
}
