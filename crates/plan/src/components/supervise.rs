//! When a component is started, left alone or stopped.

use std::{collections::BTreeMap, fmt, time::Duration};

use evenkeel_api::membership::Role;
use evenkeel_config::Component;

/// A silent process that uses no CPU for this long is frozen.
const FROZEN_AFTER: Duration = Duration::from_secs(12);
/// Before its first answer a process may be asleep for a good reason, such as a wrapper script's.
const ASLEEP_AT_START: Duration = Duration::from_secs(60);
/// A busy process gets longer: killing it on an overloaded host makes things worse.
const UNHEALTHY_AFTER: Duration = Duration::from_secs(120);
const NEVER_HEALTHY_AFTER: Duration = Duration::from_secs(600);
/// A run this long resets the count of failures.
pub const STEADY_AFTER: Duration = Duration::from_secs(60);
/// For this long after a dependency was down, a component may exit because of that, as when it loses leader election.
pub const DEPENDENCY_GRACE: Duration = Duration::from_secs(30);

/// How a process ended. Only its parent can know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Healthy,
    /// It answered, and said what is wrong.
    Unhealthy(String),
    /// No answer came from our process.
    Silent(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProcessState {
    Absent { backoff_left: Duration },
    Running(Running),
    Stopping,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Running {
    /// It was started with other binaries, flags or files than it should have now.
    pub outdated: bool,
    pub health: Health,
    pub was_healthy: bool,
    /// How long it has been unhealthy while all its dependencies were healthy.
    pub unhealthy_for: Duration,
    /// How long it has been silent without using any CPU.
    pub idle_for: Duration,
    pub stopped_by_signal: bool,
    /// How long its own work can keep it from answering.
    pub longest_stall: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObservedComponent {
    pub life: ProcessState,
    /// The operator stopped it, or the node is out of its cluster.
    pub held: bool,
    /// Why the node is out of its cluster, if it is.
    pub why_out: Option<String>,
    pub restart_asked: bool,
    /// It must not run now.
    pub barred: bool,
    /// Something other than a component that a start must wait for.
    pub lacks: Option<String>,
    /// The balancer can reach the same component on another node, so local dependents need not wait for this one.
    pub covered: bool,
    pub repair: Repair,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    Allowed,
    /// The node is in maintenance. Components still start after a boot, or when the operator asks.
    Paused {
        /// Its last process exited without being stopped.
        fell: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ComponentStep {
    Keep,
    Start,
    Stop(Stop),
    Wait(Wait),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Held,
    Out,
    Barred,
    Asked,
    Outdated,
    Frozen,
    Unhealthy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Held,
    /// The node is out of its cluster, for this reason.
    Out(String),
    Maintenance,
    Needs(Component),
    Lacks(String),
    Backoff(Duration),
    StopsAfter(Component),
}

pub fn components(role: Role) -> &'static [Component] {
    use Component::*;
    match role {
        Role::Controller => &Component::ALL,
        Role::Worker => &[Balancer, Containerd, Kubelet, KubeProxy],
    }
}

/// What must be healthy before a component starts, on a node that runs it. One that starts too early backs off
/// for seconds by itself.
pub fn needs(component: Component) -> &'static [Component] {
    use Component::*;
    match component {
        Balancer | Etcd | Auxiliary(_) | Datastore(_) | Containerd => &[],
        KubeApiserver => &[Balancer, Etcd],
        KubeControllerManager | KubeScheduler | KubeProxy => &[Balancer, Etcd, KubeApiserver],
        Kubelet => &[Balancer, Etcd, KubeApiserver, Containerd],
    }
}

impl ObservedComponent {
    pub fn is_healthy(&self) -> bool {
        matches!(&self.life, ProcessState::Running(running) if running.health == Health::Healthy)
    }

    /// Healthy, and not about to be stopped or restarted.
    pub fn is_settled(&self) -> bool {
        self.is_healthy()
            && !self.held
            && !self.barred
            && !self.restart_asked
            && matches!(&self.life, ProcessState::Running(running) if !running.outdated)
    }
}

/// The one thing to do about a component now.
pub fn next_step(component: Component, all: &BTreeMap<Component, ObservedComponent>) -> ComponentStep {
    let Some(observed) = all.get(&component) else { return ComponentStep::Keep };
    let unsettled =
        needs(component).iter().find(|need| all.get(need).is_some_and(|need| !need.covered && !need.is_settled()));
    let obstacle = observed.lacks.clone().map(Wait::Lacks).or(unsettled.copied().map(Wait::Needs));
    match &observed.life {
        ProcessState::Stopping => ComponentStep::Keep,
        ProcessState::Absent { .. } if observed.held => {
            ComponentStep::Wait(observed.why_out.clone().map_or(Wait::Held, Wait::Out))
        }
        ProcessState::Absent { .. } if observed.repair == (Repair::Paused { fell: true }) => {
            ComponentStep::Wait(Wait::Maintenance)
        }
        ProcessState::Absent { .. } if observed.barred => {
            ComponentStep::Wait(obstacle.unwrap_or(Wait::Lacks(Stop::Barred.to_string())))
        }
        ProcessState::Absent { backoff_left } => match obstacle {
            Some(obstacle) => ComponentStep::Wait(obstacle),
            None if backoff_left.is_zero() => ComponentStep::Start,
            None => ComponentStep::Wait(Wait::Backoff(*backoff_left)),
        },
        ProcessState::Running(_) if observed.held => {
            stop_in_reverse_order(component, if observed.why_out.is_some() { Stop::Out } else { Stop::Held }, all)
        }
        ProcessState::Running(_) if observed.barred => ComponentStep::Stop(Stop::Barred),
        ProcessState::Running(running) => match (reason_to_restart(component, observed, running), obstacle) {
            (None, _) => ComponentStep::Keep,
            // Never stop what could not be started again.
            (Some(_), Some(obstacle)) => ComponentStep::Wait(obstacle),
            (Some(reason), None) => ComponentStep::Stop(reason),
        },
    }
}

fn stop_in_reverse_order(
    component: Component,
    reason: Stop,
    all: &BTreeMap<Component, ObservedComponent>,
) -> ComponentStep {
    let goes_first = all.iter().find(|(other, observed)| {
        observed.held && needs(**other).contains(&component) && !matches!(observed.life, ProcessState::Absent { .. })
    });
    goes_first.map_or(ComponentStep::Stop(reason), |(other, _)| ComponentStep::Wait(Wait::StopsAfter(*other)))
}

fn reason_to_restart(component: Component, observed: &ObservedComponent, running: &Running) -> Option<Stop> {
    if observed.restart_asked {
        return Some(Stop::Asked);
    }
    if running.outdated {
        return Some(Stop::Outdated);
    }
    let frozen_after = if running.was_healthy || running.stopped_by_signal { FROZEN_AFTER } else { ASLEEP_AT_START };
    let unhealthy_after =
        if running.was_healthy { UNHEALTHY_AFTER + running.longest_stall } else { NEVER_HEALTHY_AFTER };
    match running.health {
        Health::Healthy => None,
        _ if observed.repair != Repair::Allowed => None,
        Health::Silent(_) if running.idle_for >= frozen_after => Some(Stop::Frozen),
        // An unhealthy etcd that answers lacks a leader or has an alarm, and a restart fixes neither.
        Health::Unhealthy(_) if component.is_etcd() => None,
        // etcd does not answer while it replays its WAL or receives a snapshot, and a restart would begin that anew.
        Health::Silent(_) if component.is_etcd() && !running.was_healthy => None,
        Health::Silent(_) | Health::Unhealthy(_) => {
            (running.unhealthy_for >= unhealthy_after).then_some(Stop::Unhealthy)
        }
    }
}

/// The pause after `failures` failures in a row. `chance` is a random number from 0 to 1.
pub fn backoff(failures: u32, chance: f64) -> Duration {
    let ceiling = Duration::from_millis(500).saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
    ceiling.min(Duration::from_secs(30)).mul_f64(0.5 + chance.clamp(0.0, 1.0) / 2.0)
}

impl Stop {
    /// How long the process gets to end by itself.
    pub fn grace(self) -> Duration {
        Duration::from_secs(match self {
            Self::Frozen => 0,
            // Time to hand over its leadership. It would wait much longer for its clients' watches to end.
            Self::Barred => 2,
            _ => 20,
        })
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Frozen | Self::Unhealthy)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Held => "the operator stopped it",
            Self::Out => "the node is out of its cluster",
            Self::Barred => "it must not take part in the cluster as it is",
            Self::Asked => "a restart was asked for",
            Self::Outdated => "its binary or its settings changed",
            Self::Frozen => "it neither answers nor uses any CPU",
            Self::Unhealthy => "it keeps failing its health check",
        })
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held => f.write_str("stopped by the operator; `evenkeel start` starts it"),
            Self::Out(why) => write!(f, "stopped, because {why}"),
            Self::Maintenance => {
                f.write_str("it has ended, and repairs are paused until `evenkeel node maintenance off`")
            }
            Self::Needs(component) => write!(f, "waiting for {component}"),
            Self::Lacks(what) => f.write_str(what),
            Self::Backoff(left) => write!(f, "starting again in {} s", left.as_secs() + 1),
            Self::StopsAfter(component) => write!(f, "waiting for {component} to stop"),
        }
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Component::*;

    use super::*;

    const ZERO: Duration = Duration::ZERO;

    fn running() -> Running {
        Running {
            outdated: false,
            health: Health::Healthy,
            was_healthy: true,
            unhealthy_for: ZERO,
            idle_for: ZERO,
            stopped_by_signal: false,
            longest_stall: ZERO,
        }
    }

    fn node(life: ProcessState) -> BTreeMap<Component, ObservedComponent> {
        let observed = ObservedComponent {
            life,
            held: false,
            why_out: None,
            restart_asked: false,
            barred: false,
            lacks: None,
            covered: false,
            repair: Repair::Allowed,
        };
        Component::ALL.map(|component| (component, observed.clone())).into()
    }

    fn with(component: Component, life: ProcessState) -> BTreeMap<Component, ObservedComponent> {
        let mut all = node(ProcessState::Running(running()));
        all.get_mut(&component).unwrap().life = life;
        all
    }

    /// Carries out steps until there are none, and lists the components that acted in each round.
    fn rounds(mut all: BTreeMap<Component, ObservedComponent>) -> Vec<Vec<Component>> {
        let mut rounds = Vec::new();
        loop {
            let steps: Vec<_> = all.keys().map(|c| (*c, next_step(*c, &all))).collect();
            let mut round = Vec::new();
            for (component, step) in steps {
                all.get_mut(&component).unwrap().life = match step {
                    ComponentStep::Start => ProcessState::Running(running()),
                    ComponentStep::Stop(_) => ProcessState::Absent { backoff_left: ZERO },
                    _ => continue,
                };
                round.push(component);
            }
            if round.is_empty() {
                return rounds;
            }
            rounds.push(round);
        }
    }

    #[test]
    fn a_cold_node_starts_whatever_can_overlap() {
        let last = vec![KubeControllerManager, KubeScheduler, Kubelet, KubeProxy];
        assert_eq!(
            rounds(node(ProcessState::Absent { backoff_left: ZERO })),
            [vec![Balancer, Etcd, Containerd], vec![KubeApiserver], last]
        );
    }

    #[test]
    fn nothing_waits_for_what_another_node_does() {
        let mut all = node(ProcessState::Absent { backoff_left: ZERO });
        all.get_mut(&Etcd).unwrap().lacks = Some("no member ID".into());
        for component in [Etcd, KubeApiserver] {
            all.get_mut(&component).unwrap().covered = true;
        }
        let rest = vec![KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet, KubeProxy];
        assert_eq!(rounds(all.clone()), [vec![Balancer, Containerd], rest]);
        all.retain(|component, _| components(Role::Worker).contains(component));
        assert_eq!(rounds(all), [[Balancer, Containerd], [Kubelet, KubeProxy]]);
    }

    #[test]
    fn maintenance_pauses_repairs_but_not_a_boot() {
        let step = |life, fell| {
            let mut all = with(Kubelet, life);
            all.get_mut(&Kubelet).unwrap().repair = Repair::Paused { fell };
            next_step(Kubelet, &all)
        };
        let frozen = Running { health: Health::Silent("timeout".into()), idle_for: Duration::MAX, ..running() };
        assert_eq!(step(ProcessState::Running(frozen), false), ComponentStep::Keep);
        assert_eq!(step(ProcessState::Absent { backoff_left: ZERO }, true), ComponentStep::Wait(Wait::Maintenance));
        assert_eq!(step(ProcessState::Absent { backoff_left: ZERO }, false), ComponentStep::Start);
    }

    #[test]
    fn a_healthy_node_is_left_alone() {
        assert!(rounds(node(ProcessState::Running(running()))).is_empty());
    }

    #[test]
    fn stopping_everything_ends_with_etcd() {
        let mut all = node(ProcessState::Running(running()));
        for observed in all.values_mut() {
            observed.held = true;
        }
        let first = vec![KubeControllerManager, KubeScheduler, Kubelet, KubeProxy];
        assert_eq!(rounds(all), [first, vec![Containerd, KubeApiserver], vec![Balancer, Etcd]]);
    }

    #[test]
    fn a_removed_node_does_not_say_that_the_operator_stopped_it() {
        let step = |life| {
            let mut all = with(Kubelet, life);
            let kubelet = all.get_mut(&Kubelet).unwrap();
            kubelet.held = true;
            kubelet.why_out = Some("it was removed".into());
            next_step(Kubelet, &all)
        };
        assert_eq!(step(ProcessState::Running(running())), ComponentStep::Stop(Stop::Out));
        let stopped = step(ProcessState::Absent { backoff_left: ZERO });
        assert_eq!(stopped, ComponentStep::Wait(Wait::Out("it was removed".into())));
    }

    #[test]
    fn a_change_restarts_only_the_changed_component() {
        let all = with(KubeApiserver, ProcessState::Running(Running { outdated: true, ..running() }));
        assert_eq!(rounds(all), [[KubeApiserver], [KubeApiserver]]);
    }

    #[test]
    fn nothing_is_stopped_that_could_not_start_again() {
        let mut all = with(Kubelet, ProcessState::Running(Running { outdated: true, ..running() }));
        all.get_mut(&Containerd).unwrap().life = ProcessState::Absent { backoff_left: STEADY_AFTER };
        assert_eq!(next_step(Kubelet, &all), ComponentStep::Wait(Wait::Needs(Containerd)));
    }

    #[test]
    fn a_frozen_process_is_restarted_sooner_than_a_busy_one() {
        let silent = Running { health: Health::Silent("timeout".into()), unhealthy_for: FROZEN_AFTER, ..running() };
        let step = |running| next_step(Etcd, &with(Etcd, ProcessState::Running(running)));
        assert_eq!(step(silent.clone()), ComponentStep::Keep);
        assert_eq!(step(Running { idle_for: FROZEN_AFTER, ..silent.clone() }), ComponentStep::Stop(Stop::Frozen));
        assert_eq!(
            step(Running { unhealthy_for: UNHEALTHY_AFTER, ..silent.clone() }),
            ComponentStep::Stop(Stop::Unhealthy)
        );
        assert_eq!(
            step(Running { unhealthy_for: UNHEALTHY_AFTER, longest_stall: UNHEALTHY_AFTER, ..silent.clone() }),
            ComponentStep::Keep
        );
        assert_eq!(step(Running { unhealthy_for: Duration::MAX, was_healthy: false, ..silent }), ComponentStep::Keep);
    }

    #[test]
    fn an_etcd_that_answers_is_never_restarted_for_its_health() {
        let sick = ProcessState::Running(Running {
            health: Health::Unhealthy("alarm".into()),
            unhealthy_for: Duration::MAX,
            ..running()
        });
        assert_eq!(next_step(Etcd, &with(Etcd, sick.clone())), ComponentStep::Keep);
        assert_eq!(next_step(Kubelet, &with(Kubelet, sick)), ComponentStep::Stop(Stop::Unhealthy));
    }

    #[test]
    fn backoff_doubles_to_a_ceiling_and_is_never_zero() {
        let millis = |failures, chance| backoff(failures, chance).as_millis();
        assert_eq!([millis(0, 0.0), millis(1, 0.0), millis(1, 1.0), millis(3, 1.0)], [250, 250, 500, 2000]);
        assert_eq!([millis(u32::MAX, 0.0), millis(u32::MAX, 1.0)], [15_000, 30_000]);
    }
}
