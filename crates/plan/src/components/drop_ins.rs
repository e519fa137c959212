//! Finds the drop-in with which containerd does not start.
//!
//! Only containerd knows all that it refuses, and it does not say from which file a setting came. So the suspects are left
//! out until it starts, and then come back one at a time. A failure that has another cause blames none of them.

use std::time::Duration;

use super::supervise::{Exit, ObservedComponent, ProcessState};
use crate::host::containerd::{DropIn, DropInState};

/// containerd can answer, and exit a moment later because one of its servers cannot listen.
const STARTED_AFTER: Duration = Duration::from_secs(2);
/// These are shorter than the times after which the supervisor restarts a process that has never answered.
const IDLE_AT_START: Duration = Duration::from_secs(30);
const NEVER_HEALTHY: Duration = Duration::from_secs(300);
/// A drop-in that has worked is suspected only after so many exits.
const EXITS_BEFORE_DOUBT: u32 = 3;
const LONGEST_REASON: usize = 400;

pub struct ObservedContainerd<'a> {
    pub component: &'a ObservedComponent,
    /// Absent if an earlier agent started it.
    pub running_for: Option<Duration>,
    /// How often it has exited with its present settings.
    pub exits: u32,
    /// The last of those, with that run's log.
    pub last_exit: Option<(Exit, &'a str)>,
    /// The node is trying a new generation, which is rolled back if it breaks what has worked.
    pub is_changing: bool,
}

impl ObservedContainerd<'_> {
    /// Why it does not start with its present settings.
    pub fn failure(&self) -> Option<String> {
        match (&self.component.life, self.last_exit) {
            (ProcessState::Absent { .. }, Some((Exit::Status(1..), log))) if !self.component.held => {
                let fatal = log.lines().rfind(|line| line.starts_with("containerd: ") || line.starts_with("panic: "));
                let line = fatal.or(log.lines().next_back()).unwrap_or("it logged nothing");
                let characters = line.trim_start_matches("containerd: ").chars();
                Some(characters.filter(|character| !character.is_control()).take(LONGEST_REASON).collect())
            }
            (ProcessState::Running(running), _) if !running.was_healthy && !running.outdated => {
                let hangs = running.idle_for >= IDLE_AT_START || running.unhealthy_for >= NEVER_HEALTHY;
                hangs.then(|| "it never answered".into())
            }
            _ => None,
        }
    }
}

/// The next state of each drop-in, in their order.
pub fn next_states(drop_ins: &[DropIn], containerd: &ObservedContainerd) -> Vec<DropInState> {
    use DropInState::*;
    let mut states = Vec::from_iter(drop_ins.iter().map(|drop_in| drop_in.state.clone()));
    if let Some(reason) = containerd.failure() {
        if states.contains(&Testing) {
            replace(&mut states, &Testing, &Broken(reason));
        } else if states.contains(&New) {
            replace(&mut states, &New, &Suspected);
        } else if containerd.exits >= EXITS_BEFORE_DOUBT && !containerd.is_changing {
            replace(&mut states, &Works, &Suspected);
        }
    } else if containerd.component.is_settled() {
        if containerd.running_for.is_none_or(|time| time >= STARTED_AFTER) {
            replace(&mut states, &New, &Works);
            replace(&mut states, &Testing, &Works);
        }
        if !states.contains(&Testing)
            && let Some(first) = states.iter_mut().find(|state| **state == Suspected)
        {
            *first = Testing;
        }
    }
    states
}

fn replace(states: &mut [DropInState], from: &DropInState, to: &DropInState) {
    for state in states.iter_mut().filter(|state| *state == from) {
        *state = to.clone();
    }
}

/// Says which drop-ins may hold a field that containerd has logged as unknown.
pub fn sources_of(field: &str, drop_ins: &[DropIn]) -> Vec<String> {
    let key = field.rsplit('.').next().unwrap_or(field);
    let has_key = |text: &String| text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == key);
    let sources = drop_ins.iter().filter(|drop_in| drop_in.content.as_ref().is_ok_and(has_key));
    sources.map(|drop_in| format!("containerd does not know `{key}` in {}", drop_in.path.display())).collect()
}

#[cfg(test)]
mod tests {
    use super::{DropInState::*, *};
    use crate::components::supervise::{Health, Repair, Running};

    fn component(life: ProcessState) -> ObservedComponent {
        ObservedComponent {
            life,
            held: false,
            why_out: None,
            restart_asked: false,
            barred: false,
            lacks: None,
            covered: false,
            repair: Repair::Allowed,
        }
    }

    fn drop_in(content: &str, state: DropInState) -> DropIn {
        DropIn { path: "/d/a.toml".into(), stamp: String::new(), content: Ok(content.into()), state }
    }

    /// Runs a containerd that fails with a drop-in whose content is `bad`, or always, until no state changes.
    fn settle(mut drop_ins: Vec<DropIn>, always_fails: bool, is_changing: bool) -> Vec<DropInState> {
        for _ in 0..20 {
            let is_fatal = |one: &DropIn| one.content == Ok("bad".into()) && matches!(one.state, New | Works | Testing);
            let life = if always_fails || drop_ins.iter().any(is_fatal) {
                ProcessState::Absent { backoff_left: Duration::ZERO }
            } else {
                ProcessState::Running(Running {
                    outdated: false,
                    health: Health::Healthy,
                    was_healthy: true,
                    unhealthy_for: Duration::ZERO,
                    idle_for: Duration::ZERO,
                    stopped_by_signal: false,
                    longest_stall: Duration::ZERO,
                })
            };
            let containerd = ObservedContainerd {
                component: &component(life),
                running_for: Some(STARTED_AFTER),
                exits: EXITS_BEFORE_DOUBT,
                last_exit: Some((Exit::Status(1), "starting\ncontainerd: no such runtime\n")),
                is_changing,
            };
            let states = next_states(&drop_ins, &containerd);
            if drop_ins.iter().map(|one| &one.state).eq(&states) {
                return states;
            }
            for (one, state) in drop_ins.iter_mut().zip(states) {
                one.state = state;
            }
        }
        panic!("the states never settle: {drop_ins:?}");
    }

    #[test]
    fn only_the_broken_one_stays_out() {
        let broken = Broken("no such runtime".into());
        for state in [New, Works] {
            let all = ["good", "bad", "good"].map(|content| drop_in(content, state.clone()));
            assert_eq!(settle(all.into(), false, false), [Works, broken.clone(), Works]);
        }
    }

    #[test]
    fn a_failure_with_another_cause_blames_none() {
        assert_eq!(settle(vec![drop_in("good", New)], true, false), [Suspected]);
        assert_eq!(settle(vec![drop_in("good", Suspected)], false, false), [Works]);
    }

    #[test]
    fn a_change_that_breaks_a_working_one_is_left_to_be_rolled_back() {
        assert_eq!(settle(vec![drop_in("bad", Works)], false, true), [Works]);
    }

    #[test]
    fn a_signal_is_no_failure_to_start() {
        let containerd = ObservedContainerd {
            component: &component(ProcessState::Absent { backoff_left: Duration::ZERO }),
            running_for: None,
            exits: 1,
            last_exit: Some((Exit::Signal(9), "")),
            is_changing: false,
        };
        assert_eq!(next_states(&[drop_in("good", Testing)], &containerd), [Testing]);
    }

    #[test]
    fn an_unknown_field_is_traced_to_its_file() {
        let drop_ins = [drop_in("[debug]\nlevle = 'info'", Works), drop_in("[debug]\nlevel = 'info'", Works)];
        assert_eq!(sources_of("debug.levle", &drop_ins), ["containerd does not know `levle` in /d/a.toml"]);
    }
}
