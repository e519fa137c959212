//! The main loop. Each pass observes, plans, acts and reports. First boot, reboot, changes and repairs all go through it.
//!
//! It waits for the disk only to act: it must have stored a change, and written the files that follow from it, before
//! it starts a component or confirms anything. The periodic check of the files runs on another thread.

mod changes;
mod components;
mod drop_ins;
mod facts;
mod safeguards;
mod schedule;

use std::{collections::BTreeMap, net::SocketAddr, sync::mpsc::Receiver, time::Duration};

use anyhow::Result;
use evenkeel_api::{
    diagnosis::Diagnosis,
    layout::Layout,
    node_api,
    node_state::NodeState,
    status::{Agent, ComponentStatus, Goal, Progress, StageState, Status},
};
use evenkeel_config::Component;
use evenkeel_plan::{
    addons,
    components::{
        render::ProcessSpec,
        supervise::{self, ComponentStep, ObservedComponent},
    },
    diagnostics::planned_restarts,
    membership::join_state,
    node::{
        conditions::Conditions,
        heartbeat,
        stages::NodeProgress,
        status::{Since, components_progress},
    },
    recovery::outdated,
    rollout::refusals,
};
use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    time::Instant,
};
use tracing::info;

pub use self::schedule::CHECK_FILES_EVERY;
use self::schedule::{Refresh, Schedule};
use super::{logging, reconciler::Waker, reconcilers::Reconcilers, registry::AwaitedBy, waiting::Waiting};
use crate::{
    components::supervisor::{ProcessFiles, Supervisor, Wanted},
    node::{assets::Fetched, disks::HungDisk, local::Local, repairs},
    rollout::agent_upgrade::OwnBinary,
    server::{
        control::{Reply, Request},
        control_socket::Event,
        listener::PublishedStatus,
    },
};

pub struct NodeLoop {
    local: Local,
    supervisor: Supervisor,
    reconcilers: Reconcilers,
    waiting: Waiting,
    schedule: Schedule,
    own_binary: OwnBinary,
    /// Warnings of fields that a component ignores, and that the node has already worked with.
    ignored_fields: Vec<String>,
    /// The serial of the unconfirmed generation, and since when it has been able to run.
    unconfirmed: Option<(u64, Instant)>,
    /// The serial of the desired generation, and since when it is that.
    desired: (u64, Instant),
    /// The ID of the turn in which its Node was registered again, and since when the node has had to work with that.
    registered_again: Option<(i64, Instant)>,
    /// Absent if the components were running when the agent started.
    booted_at: Option<Instant>,
    /// When a planned restart began, until the node works again.
    restarting_since: Option<Instant>,
    /// Since when a healthy kubelet has had no Node.
    unregistered_since: Instant,
    /// The last delivery of keys that a refresh was requested for.
    key_deliveries: u64,
}

impl NodeLoop {
    pub fn new(layout: Layout, node: NodeState, waker: Waker) -> Result<Self> {
        let mut local = Local::new(layout, node);
        let mut supervisor = Supervisor::new(local.clients(), waker.clone(), ProcessFiles::of);
        let reconcilers = Reconcilers::start(&local, &waker);
        supervisor.manage(local.components().into_iter().chain(local.node.etcd.local_members.keys().copied()))?;
        // One that has just been turned off may still be running.
        supervisor.manage([Component::KubeProxy])?;
        let has_booted = !supervisor.components().into_iter().any(|component| supervisor.is_running(component));
        if has_booted && local.node.generations.following.unconfirmed.is_some() {
            local.update(|node| node.generations.after_boot())?;
        }
        Ok(Self {
            own_binary: OwnBinary::new(&local.layout),
            desired: (local.node.generations.desired.serial, Instant::now()),
            local,
            supervisor,
            reconcilers,
            waiting: Waiting::default(),
            schedule: Schedule::default(),
            ignored_fields: Vec::new(),
            unconfirmed: None,
            registered_again: None,
            booted_at: has_booted.then(Instant::now),
            restarting_since: None,
            unregistered_since: Instant::now(),
            key_deliveries: 0,
        })
    }

    /// Changes at the end of each pass.
    pub fn published_status(&self) -> watch::Sender<PublishedStatus> {
        self.reconcilers.published_status.clone()
    }

    pub fn hung_disk(&self) -> HungDisk {
        self.reconcilers.hung_disk.clone()
    }

    pub fn run(mut self, events: &Receiver<Event>) -> ! {
        loop {
            let pause = self.pass();
            let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Watchdog]);
            for event in events.recv_timeout(pause).into_iter().chain(events.try_iter()) {
                if let Event::Asked(request, replies) = event {
                    self.accept(request, replies);
                }
            }
        }
    }

    fn accept(&mut self, request: Request, replies: UnboundedSender<Reply>) {
        let request = request.widened(self.local.components());
        let (goal, stored) = match request {
            Request::Watch => return self.waiting.add(None, replies),
            Request::Resume => {
                self.supervisor.ask_start(self.supervisor.components());
                return self.waiting.add(None, replies);
            }
            Request::Addons { retry } => {
                self.reconcilers.rerun_addons(retry);
                self.schedule.request_refresh();
                return self.waiting.add(Some(Goal::Addons), replies);
            }
            Request::Check => (Goal::Check, Ok(false)),
            Request::Up(serial) => {
                self.supervisor.ask_start(self.supervisor.components());
                (Goal::Up(serial), Ok(false))
            }
            Request::Stop(components) => {
                (Goal::Stopped(components.clone()), self.local.update(|node| node.held.extend(components)))
            }
            Request::Start(ref components) | Request::Restart(ref components) => {
                self.supervisor.ask_start(components.iter().copied());
                if matches!(request, Request::Restart(_)) {
                    for component in components {
                        self.supervisor.ask_restart(*component);
                    }
                }
                let stored = self.local.update(|node| node.held.retain(|held| !components.contains(held)));
                (Goal::Running(components.clone()), stored)
            }
        };
        if let Err(error) = stored {
            return Waiting::refuse(&replies, Diagnosis::new(format!("{error:#}")));
        }
        if matches!(goal, Goal::Up(_) | Goal::Running(_)) {
            self.supervisor.forget_backoff();
        }
        self.schedule.request_refresh();
        self.reconcilers.rerun();
        self.waiting.add(Some(goal), replies);
    }

    /// Returns the longest that the next pass can wait.
    fn pass(&mut self) -> Duration {
        // Store what has happened, and make the files follow.
        self.local.poll_background_refresh();
        self.store_cluster_changes();
        self.store_safeguard_findings();
        let readiness = self.follow_rollout();
        let refresh = self.schedule.take_refresh(self.local.address.is_missing());
        match refresh {
            Refresh::Now => self.local.refresh(),
            Refresh::InBackground => self.local.refresh_in_background(self.reconcilers.registry.waker()),
            Refresh::NotDue => {}
        }
        logging::choose(self.local.node.generations.desired.config.cluster.agent.log_format);

        // Observe the processes, and give the reconcilers their inputs.
        if let Err(error) = self.supervisor.manage(self.local.components()) {
            self.local.note_error(&error);
        }
        let fetched = self.pin_assets();
        let crash = self.supervisor.poll(&wanted(&self.local), self.reconcilers.reach());
        let progress = self.reconcilers.set_inputs(&self.local, &self.supervisor, &fetched);
        self.reconcilers.set_health_inputs(&self.local, &self.supervisor, &progress);
        self.note_facts(&progress);
        let crash = self.repair_kubelet_checkpoints(crash);
        let crash = if self.test_drop_ins(&progress) { None } else { crash };
        self.note_binaries(&fetched, &readiness);

        // Start and stop components.
        let conditions = self.reconcilers.registry.conditions();
        let observed = self.observe_components(&progress);
        let steps: BTreeMap<_, _> =
            observed.keys().map(|component| (*component, supervise::next_step(*component, &observed))).collect();
        let mut failure = crash.or(conditions.failure());
        if refresh != Refresh::Now && steps.values().any(|step| *step == ComponentStep::Start) {
            // A component must never read a file that has drifted since the last check.
            self.schedule.request_refresh();
        }
        let rolls_back = failure.is_some() && self.local.node.generations.is_unconfirmed();
        if !self.schedule.awaits_refresh() && !rolls_back {
            if steps.values().any(planned_restarts::is_planned_restart) {
                self.restarting_since.get_or_insert_with(Instant::now);
            }
            failure = failure.or(self.take_steps(&steps));
        }

        // Verify the node, and confirm its generation or roll it back.
        let observed = self.observe_components(&progress);
        let components = self.supervisor.status(&observed);
        self.reconcilers.components.set(match self.reconcilers.files.get() {
            Progress::Pending => Progress::Pending,
            _ => components_progress(&components),
        });
        let may_verify = conditions.allow_verification() && observed.values().all(ObservedComponent::is_settled);
        let verification = self.reconcilers.verify(&self.local, &self.supervisor, &progress, may_verify);
        let passes = self.reconcilers.probe_network(&self.local, &self.supervisor, &progress);
        if passes != self.local.node.passes_network_probe {
            self.store(|node| node.passes_network_probe = passes);
        }
        let conditions = self.reconcilers.registry.conditions();
        let mut status = self.status(&progress, &conditions, components, &verification);
        let failure = failure.or_else(|| self.overdue_change(&status));
        let works = conditions.allow_confirmation();
        self.restarting_since.take_if(|_| works);
        self.confirm_or_roll_back(&mut status, works, failure.as_ref());

        // Report to the cluster, and to the waiting commands.
        let can_start_etcd =
            observed.contains_key(&Component::Etcd) && self.local.is_current() && fetched.done().is_some();
        let milestone = join_state::milestone(&self.local.node, can_start_etcd, conditions.await_only_the_cluster());
        // A verdict about the stored state must wait for the pass that has applied it.
        let is_applied = !self.schedule.awaits_refresh();
        let is_verified = is_applied && works && verification.done().is_some();
        self.note_overdue_registration(&status, is_verified);
        let rollout = self.rollout_report(&readiness, &status, &observed, is_verified);
        self.reconcilers.report(&self.local, &status, milestone, rollout);
        let failure = self.local.node.cluster.failure_to_report(failure);
        let since = Since {
            failure: failure.as_ref(),
            works,
            verification: &verification,
            retry_reasons: conditions.retry_reasons(),
            has_rerun: is_applied && self.reconcilers.registry.have_rerun(AwaitedBy::NodeCommands),
            addons_have_rerun: is_applied && self.reconcilers.addons_have_rerun(),
        };
        self.waiting.answer(&status, &since);

        self.schedule.pause(status.healthy, steps.values())
    }

    /// Changes the stored state. Returns whether that worked, in which case the next pass follows at once.
    fn store(&mut self, change: impl FnOnce(&mut NodeState)) -> bool {
        let result = self.local.update(change);
        match &result {
            Ok(_) => self.schedule.request_refresh(),
            Err(error) => self.local.note_error(error),
        }
        result.is_ok()
    }

    /// Takes in what has come from the controllers.
    fn store_cluster_changes(&mut self) {
        if let Some(deliveries) = self.reconcilers.key_deliveries()
            && deliveries != self.key_deliveries
        {
            self.key_deliveries = deliveries;
            self.schedule.request_refresh();
        }
        let announcing_controller = self.reconcilers.announcing_controller();
        if announcing_controller != self.local.announcing_controller {
            self.local.announcing_controller = announcing_controller;
            self.schedule.request_refresh();
        }
        let Some(answer) = self.reconcilers.heartbeat_answer() else { return };
        let before = self.local.node.clone();
        let mut after = self.local.node.clone();
        heartbeat::apply_answer(&mut after, &answer);
        if after != before && self.store(|node| heartbeat::apply_answer(node, &answer)) {
            for change in heartbeat::news_since(&after, &before) {
                info!("{change}");
            }
        }
    }

    /// Pins the desired generation to the binaries that its request resolved to.
    fn pin_assets(&mut self) -> Progress<Fetched> {
        let fetched = self.reconcilers.fetch_assets(&self.local);
        if self.local.node.generations.desired.assets.is_some() {
            return fetched;
        }
        let Some(Fetched { set, .. }) = fetched.done() else { return fetched };
        if let Some(refusal) = refusals::refuse_assets(&self.local.node, set) {
            return Progress::Failed(refusal);
        }
        let request = self.local.node.generations.desired.request.clone();
        self.store(|node| {
            if node.generations.desired.request == request {
                node.generations.desired.assets = Some(set.clone());
            }
        });
        fetched
    }

    fn status(
        &self,
        progress: &NodeProgress,
        conditions: &Conditions,
        components: Vec<ComponentStatus>,
        verification: &Progress,
    ) -> Status {
        let node = &self.local.node;
        let mut stages = conditions.stages();
        let is_done = stages.iter().all(|stage| stage.state == StageState::Done);
        let addons = self.reconcilers.addons.statuses.clone();
        // With no pod network to come, the add-ons wait for the operator.
        let addons_can_start = !progress.awaits_cni() || node.generations.desired.config.cluster.has_network_addon();
        if addons_can_start && let Some(stage) = stages.last_mut() {
            addons::update_last_stage(stage, &addons);
        }
        let api = wanted(&self.local).specs.get(&Component::KubeApiserver).and_then(|spec| spec.probe.address());
        Status {
            healthy: is_done && !progress.awaits_cni(),
            awaits_cni: is_done && progress.awaits_cni(),
            node: node.identity.clone(),
            role: node.role,
            agent: Agent {
                pid: std::process::id(),
                version: env!("CARGO_PKG_VERSION").into(),
                node_api: node_api::VERSION,
                repairs: repairs::counts(),
            },
            generation: node.generations.desired.number,
            serial: node.generations.desired.serial,
            renewing: self.local.applied.as_ref().is_some_and(|applied| applied.has_certificates_to_renew)
                || self.supervisor.awaits_renewal(&wanted(&self.local)),
            changing: self.is_changing(),
            rejected: node.generations.rejected.clone(),
            kubernetes: node.generations.runnable().map(|(_, assets)| assets.kubernetes.to_string()),
            api: api.map(|address| format!("https://{}", SocketAddr::new(node.identity.address, address.port()))),
            images: progress.images.clone(),
            warnings: [
                self.reconcilers.warnings(&self.local),
                self.reconcilers.pod_warnings(),
                self.ignored_fields.clone(),
            ]
            .concat(),
            verifying: verification.reason().map(String::from),
            stages,
            conditions: conditions.statuses(),
            etcd: self.reconcilers.etcd_status(&self.local),
            components,
            addons,
            dns_policies: progress.registered().map(|node| node.dns_policies.clone()).unwrap_or_default(),
        }
    }
}

fn wanted(local: &Local) -> Wanted<'_> {
    static NO_SPECS: BTreeMap<Component, ProcessSpec> = BTreeMap::new();
    let joining = local.node.cluster.is_joining();
    let catching_up = outdated::is_catching_up(&local.node);
    match &local.applied {
        Some(applied) => Wanted { specs: &applied.specs, generation: &applied.generation, joining, catching_up },
        None => Wanted { specs: &NO_SPECS, generation: &local.node.generations.desired, joining, catching_up },
    }
}
