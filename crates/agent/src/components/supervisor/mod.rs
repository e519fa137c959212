//! Starts, watches and stops the components, as the planner says.

mod live;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use evenkeel_api::{
    diagnosis::Diagnosis,
    layout,
    membership::JOIN_AGAIN,
    node_state::{NodeState, generations::Generation},
    status::ComponentStatus,
};
use evenkeel_config::Component;
use evenkeel_host::{
    logs,
    process::{self, Launch},
};
use evenkeel_plan::{
    certificates::renewal::{self, Freshness},
    components::{
        failure,
        render::ProcessSpec,
        supervise::{
            self, DEPENDENCY_GRACE, Exit, Health, ObservedComponent, ProcessState, Repair, Running, STEADY_AFTER, Stop,
        },
        unknown_fields,
    },
    diagnostics::redaction,
    etcd::maintenance,
    membership::join_state,
    node::{
        stages::{NodeProgress, Reach},
        status::component_state,
    },
    recovery::outdated,
};
use rustix::process::Signal;
use tokio::{task::spawn_blocking, time::Instant};
use tracing::{info, warn};

use self::live::Live;
use crate::{clients::SharedClients, runtime::reconciler::Waker};

const LOG_READ_FOR_DIAGNOSIS: u64 = 256 * 1024;

pub struct Supervisor {
    slots: BTreeMap<Component, Slot>,
    clients: SharedClients,
    waker: Waker,
    files_of: Box<dyn Fn(Component) -> ProcessFiles>,
}

#[derive(Default)]
pub struct ProcessFiles {
    log: PathBuf,
    /// Identifies the process to the next agent.
    record: PathBuf,
}

impl ProcessFiles {
    pub fn of(component: Component) -> Self {
        Self { log: layout::component_log(component), record: layout::process_record(component) }
    }
}

/// What the components should be, and where their settings were written.
pub struct Wanted<'a> {
    pub specs: &'a BTreeMap<Component, ProcessSpec>,
    pub generation: &'a Generation,
    /// A join is given up only for a failure that repeats itself, because much can go wrong once while a cluster changes.
    pub joining: bool,
    /// The node is behind its cluster, so etcd may refuse its member until that is rebuilt.
    pub catching_up: bool,
}

/// How a component's processes have fared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessHistory {
    pub pid: Option<u32>,
    pub healthy: bool,
    /// How often it has exited by itself with its present settings.
    pub exits: u32,
    /// The last of those, with the end of that run's log.
    pub last_exit: Option<(Exit, Arc<str>)>,
    /// How many of its processes this agent has stopped for hanging.
    pub hangs: u32,
}

#[derive(Default)]
struct Slot {
    files: ProcessFiles,
    hangs: u32,
    exits: u32,
    last_exit: Option<(Exit, Arc<str>)>,
    live: Option<Live>,
    /// The fingerprint for which the exits are counted.
    exited_with: Option<String>,
    runs: u32,
    restart_asked: bool,
    /// Its last process exited by itself.
    has_crashed: bool,
    failures: u32,
    /// How many starts in a row have failed in a way that speaks against a join.
    false_starts: u32,
    /// The backoff holds only for the fingerprint that failed.
    retry: Option<(Instant, String)>,
    last_failure: Option<String>,
    /// When a component that it needs was last down.
    dependency_down_at: Option<Instant>,
}

impl Supervisor {
    pub fn new(clients: SharedClients, waker: Waker, files_of: impl Fn(Component) -> ProcessFiles + 'static) -> Self {
        Self { slots: BTreeMap::new(), clients, waker, files_of: Box::new(files_of) }
    }

    /// Begins to supervise these components, and adopts the processes that an earlier agent started for them.
    pub fn manage(&mut self, components: impl IntoIterator<Item = Component>) -> Result<()> {
        for component in components {
            let Entry::Vacant(slot) = self.slots.entry(component) else { continue };
            let files = (self.files_of)(component);
            let live = process::recorded(&files.record)?.map(|found| Live::watch(found, true, &self.waker));
            if let Some(live) = &live {
                info!("adopted {component}, process {}", live.process.pid());
            }
            let has_crashed = live.is_none() && files.record.exists();
            slot.insert(Slot { runs: live.is_some().into(), live, has_crashed, files, ..Slot::default() });
        }
        Ok(())
    }

    pub fn components(&self) -> Vec<Component> {
        self.slots.keys().copied().collect()
    }

    pub fn history(&self, component: Component) -> ProcessHistory {
        let Some(slot) = self.slots.get(&component) else { return ProcessHistory::default() };
        ProcessHistory {
            pid: slot.live.as_ref().map(|live| live.process.pid()),
            healthy: self.is_healthy(component),
            hangs: slot.hangs,
            exits: slot.exits,
            last_exit: slot.last_exit.clone(),
        }
    }

    /// Takes in exits and probe results. Returns the first failure that no outage of a dependency explains.
    pub fn poll(&mut self, wanted: &Wanted, reach: Reach) -> Option<Diagnosis> {
        let mut first = None;
        for component in self.components() {
            let is_served = |need: Component| {
                if self.slots.contains_key(&need) { self.is_healthy(need) || reach.covers(need) } else { reach.api }
            };
            let needs_are_healthy = supervise::needs(component).iter().all(|need| is_served(*need));
            let Some(slot) = self.slots.get_mut(&component) else { continue };
            let present = wanted.specs.get(&component).map(|spec| &spec.fingerprint);
            if present.is_some_and(|present| slot.exited_with.as_ref() != Some(present)) {
                slot.exits = 0;
                slot.last_exit = None;
                slot.exited_with = present.cloned();
            }
            if !needs_are_healthy {
                slot.dependency_down_at = Some(Instant::now());
            }
            if let Some(live) = slot.live.take_if(|live| !live.process.is_running()) {
                let excused =
                    slot.dependency_down_at.is_some_and(|at| at > live.since && at.elapsed() < DEPENDENCY_GRACE);
                let failure = slot.ended(component, live, wanted);
                if !excused {
                    first = first.or(failure);
                }
            }
            if let Some(live) = &mut slot.live {
                // An adopted process has no probe until the config is rendered.
                if live.probing.is_none()
                    && let Some(spec) = wanted.specs.get(&component)
                {
                    live.probe(spec.probe, &slot.files.log, &self.clients, &self.waker);
                }
                live.update_health(component, needs_are_healthy);
                live.protect(component);
            }
        }
        first
    }

    /// Whether a process must restart for a renewed certificate alone.
    pub fn awaits_renewal(&self, wanted: &Wanted) -> bool {
        let awaits = |(component, slot): (&Component, &Slot)| {
            slot.live.as_ref().is_some_and(|live| live.freshness(wanted.specs.get(component)) == Freshness::Renewable)
        };
        self.slots.iter().any(awaits)
    }

    /// The config fields that the processes with the wanted settings have logged as unknown.
    pub fn unknown_fields(&self, wanted: &Wanted) -> Vec<(Component, String)> {
        let mut fields = Vec::new();
        for (component, spec) in wanted.specs {
            let Some(live) = self.slots.get(component).and_then(|slot| slot.live.as_ref()) else { continue };
            if live.freshness(Some(spec)) != Freshness::Outdated {
                fields.extend(live.unknown_fields.iter().map(|field| (*component, field.clone())));
            }
        }
        fields
    }

    pub fn is_running(&self, component: Component) -> bool {
        self.slots.get(&component).is_some_and(|slot| slot.live.is_some())
    }

    /// When its process was started, unless an earlier agent did that.
    pub fn started_at(&self, component: Component) -> Option<Instant> {
        self.slots.get(&component)?.live.as_ref().filter(|live| !live.adopted).map(|live| live.since)
    }

    pub fn is_healthy(&self, component: Component) -> bool {
        self.healthy_pid(component).is_some()
    }

    pub fn healthy_pid(&self, component: Component) -> Option<u32> {
        self.slots.get(&component)?.live.as_ref().filter(|live| live.is_healthy()).map(|live| live.process.pid())
    }

    /// `barred` and `lacks` are left for the caller to fill in.
    pub fn observed(
        &self,
        component: Component,
        spec: Option<&ProcessSpec>,
        node: &NodeState,
        progress: &NodeProgress,
    ) -> ObservedComponent {
        let slot = self.slots.get(&component);
        let is_current = |fingerprint: &str| spec.is_none_or(|spec| spec.fingerprint == fingerprint);
        let life = match slot.and_then(|slot| slot.live.as_ref()) {
            Some(live)
                if live
                    .stopping
                    .as_ref()
                    .is_some_and(|(_, task)| !task.is_finished() || !live.process.is_running()) =>
            {
                ProcessState::Stopping
            }
            Some(live) => {
                let probed = live.last_probe();
                ProcessState::Running(Running {
                    outdated: match live.freshness(spec) {
                        Freshness::Current => false,
                        Freshness::Renewable => renewal::may_renew(node),
                        Freshness::Outdated => true,
                    },
                    health: live.health.clone(),
                    was_healthy: live.was_healthy,
                    unhealthy_for: live.unhealthy_since.elapsed(),
                    idle_for: probed.idle_since.max(live.unhealthy_since).elapsed(),
                    stopped_by_signal: probed.stopped,
                    longest_stall: match spec {
                        Some(spec) if component.is_etcd() => maintenance::longest_rewrite(spec),
                        _ => Duration::ZERO,
                    },
                })
            }
            None => {
                let retry =
                    slot.and_then(|slot| slot.retry.as_ref()).filter(|(_, fingerprint)| is_current(fingerprint));
                ProcessState::Absent {
                    backoff_left: retry.map_or(Duration::ZERO, |(at, _)| at.saturating_duration_since(Instant::now())),
                }
            }
        };
        let has_pods_to_stop = component == Component::Containerd
            && matches!(life, ProcessState::Running(_))
            && !progress.pods_are_stopped;
        let fell = slot.is_some_and(|slot| slot.has_crashed);
        ObservedComponent {
            life,
            held: node.held.contains(&component) || (node.cluster.is_out() && !has_pods_to_stop),
            why_out: node.cluster.why_out().map(|why| why.message),
            restart_asked: slot.is_some_and(|slot| slot.restart_asked),
            barred: false,
            lacks: None,
            covered: progress.reach.covers(component),
            repair: if node.cluster.is_in_maintenance() { Repair::Paused { fell } } else { Repair::Allowed },
        }
    }

    /// `prepared` holds the flags that this one start needs in addition.
    pub fn start(
        &mut self,
        component: Component,
        wanted: &Wanted,
        prepared: Result<Vec<String>>,
    ) -> Result<(), Diagnosis> {
        let (Some(slot), Some(spec)) = (self.slots.get_mut(&component), wanted.specs.get(&component)) else {
            return Ok(());
        };
        let spawn = |more_flags: Vec<String>| {
            process::spawn(&Launch {
                binary: &spec.binary,
                args: &[spec.args.clone(), more_flags].concat(),
                env: &spec.env,
                own_files: &spec.own_files,
                umask: spec.umask,
                starts_pods: component == Component::Containerd,
                log: &slot.files.log,
                record: Some(&slot.files.record),
                fingerprint: &spec.fingerprint,
            })
        };
        slot.restart_asked = false;
        slot.has_crashed = false;
        // Failures under other settings say nothing of these, and would slow the verdict on a rebuilt etcd member.
        if slot.retry.as_ref().is_some_and(|(_, failed)| *failed != spec.fingerprint) {
            slot.failures = 0;
        }
        match prepared.and_then(spawn) {
            Ok(process) => {
                info!("started {component}, process {}", process.pid());
                let mut live = Live::watch(process, false, &self.waker);
                live.protect(component);
                live.probe(spec.probe, &slot.files.log, &self.clients, &self.waker);
                slot.live = Some(live);
                slot.runs += 1;
                Ok(())
            }
            Err(error) => {
                let message = format!("cannot start {component}: {error:#}");
                slot.back_off(&message, &spec.fingerprint);
                Err(Diagnosis::new(message))
            }
        }
    }

    pub fn stop(&mut self, component: Component, reason: Stop) {
        let Some(live) = self.slots.get_mut(&component).and_then(|slot| slot.live.as_mut()) else { return };
        info!("stopping {component}: {reason}");
        let process = live.process.clone();
        let waker = self.waker.clone();
        let stopping = spawn_blocking(move || {
            process.stop(reason.grace()).unwrap_or_else(|error| warn!("cannot stop {component}: {error:#}"));
            waker.wake();
        });
        live.stopping = Some((reason, stopping));
    }

    pub fn ask_restart(&mut self, component: Component) {
        self.slots.entry(component).and_modify(|slot| slot.restart_asked = true);
    }

    /// Lets them start although repairs are paused.
    pub fn ask_start(&mut self, components: impl IntoIterator<Item = Component>) {
        for component in components {
            self.slots.entry(component).and_modify(|slot| slot.has_crashed = false);
        }
    }

    /// The operator has asked, and may have fixed the cause.
    pub fn forget_backoff(&mut self) {
        for slot in self.slots.values_mut() {
            slot.failures = 0;
            slot.retry = None;
        }
    }

    pub fn status(&self, all: &BTreeMap<Component, ObservedComponent>) -> Vec<ComponentStatus> {
        let describe = |(component, observed): (&Component, &ObservedComponent)| {
            let slot = self.slots.get(component)?;
            let (state, reason) =
                component_state(observed, &supervise::next_step(*component, all), slot.last_failure.as_deref());
            let pid = slot.live.as_ref().map(|live| live.process.pid());
            Some(ComponentStatus {
                name: *component,
                state,
                healthy: observed.is_healthy(),
                pid,
                restarts: slot.runs.saturating_sub(1),
                reason,
            })
        };
        all.iter().filter_map(describe).collect()
    }
}

impl Slot {
    /// Returns a diagnosis if the process failed while it had the settings that are wanted now.
    fn ended(&mut self, component: Component, live: Live, wanted: &Wanted) -> Option<Diagnosis> {
        let exit = live.process.collect();
        let message = match (&live.stopping, &live.health) {
            (Some((reason, _)), Health::Unhealthy(why) | Health::Silent(why)) if reason.is_failure() => {
                self.hangs = self.hangs.saturating_add(1);
                format!("{component} was stopped because {reason} ({why})")
            }
            (Some(_), _) => {
                info!("{component} has stopped");
                return None;
            }
            // containerd cannot reload, so NVIDIA's toolkit and others restart it in this way.
            (None, _) if component == Component::Containerd && exit == Exit::Signal(Signal::HUP.as_raw()) => {
                info!("{component} was ended with SIGHUP, which asks for a restart");
                return None;
            }
            (None, _) => failure::describe_exit(component, exit, (!live.adopted).then(|| live.since.elapsed())),
        };
        self.has_crashed = true;
        if live.was_healthy && live.since.elapsed() >= STEADY_AFTER {
            self.failures = 0;
        }
        self.back_off(&message, live.process.fingerprint());
        let spec = wanted.specs.get(&component).filter(|spec| spec.fingerprint == live.process.fingerprint())?;
        let log = logs::tail(&self.files.log, live.process.log_offset(), LOG_READ_FOR_DIAGNOSIS);
        let log = log.unwrap_or_default();
        if live.stopping.is_none() {
            self.exits = self.exits.saturating_add(1);
            self.last_exit = Some((exit, log.as_str().into()));
        }
        if wanted.catching_up && component.is_etcd() && outdated::awaits_rebuild(&log) {
            return None;
        }
        let origins = &wanted.generation.origins;
        let shown_log = redaction::without_env(&log, spec);
        let mut diagnosis = failure::component_failure(component, message, &shown_log, &spec.settings, origins);
        // A process that has been healthy did not end because of these.
        if !live.was_healthy {
            for field in unknown_fields::in_log(&log) {
                diagnosis.details.push(unknown_fields::describe(wanted.generation, component, &field));
            }
        }
        if !wanted.joining {
            return Some(diagnosis);
        }
        self.false_starts =
            if join_state::is_false_start(exit, live.was_healthy, &log) { self.false_starts + 1 } else { 0 };
        (self.false_starts >= join_state::FALSE_STARTS_END_A_JOIN).then(|| diagnosis.hint(JOIN_AGAIN))
    }

    fn back_off(&mut self, failure: &str, fingerprint: &str) {
        self.failures = self.failures.saturating_add(1);
        let pause = supervise::backoff(self.failures, fastrand::f64());
        warn!("{failure}; the next start is in {:.1} s at the earliest", pause.as_secs_f64());
        self.retry = Some((Instant::now() + pause, fingerprint.into()));
        self.last_failure = Some(failure.into());
    }
}

#[cfg(test)]
mod tests;
