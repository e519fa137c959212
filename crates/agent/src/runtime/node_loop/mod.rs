//! The one loop: look, plan, act, tell. First boot, reboot, a change and a repair all go through it.

mod changes;
mod safeguards;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::mpsc::Receiver,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel_api::{
    diagnosis::Diagnosis,
    layout::Layout,
    node_api,
    node_state::{NodeState, local_etcd::DataVersions},
    status::{Agent, Goal, Progress, StageState, Status},
};
use evenkeel_config::Component;
use evenkeel_plan::{
    addons,
    components::{
        failure,
        supervise::{self, ComponentStep, ObservedComponent, Wait},
        unknown_fields,
    },
    kubernetes::node_object::REGISTERS_WITHIN,
    node::{
        stages::{Prerequisites, Work},
        status::Since,
    },
    recovery::safeguards::Restriction,
};
use tokio::sync::mpsc::UnboundedSender;
use tracing::{info, warn};

use super::{
    logging,
    reconciler::{Handle, Waker},
    registry::Registry,
    waiting::Waiting,
};
use crate::{
    components::supervisor::{Supervisor, Wanted},
    etcd::disk_reserve::{self, DiskReserve},
    node::{assets::Fetched, local::Local},
    rollout::agent_upgrade::OwnBinary,
    server::{
        control::{Reply, Request},
        control_socket::Event,
    },
};
use evenkeel_plan::etcd::local_members;
use evenkeel_plan::membership::join_state;
use evenkeel_plan::node::heartbeat;
use evenkeel_plan::recovery::outdated;
use evenkeel_plan::rollout::refusals;

/// How soon drift on the disk is found.
const LOOK_AT_FILES: Duration = Duration::from_secs(5);
/// How often timeouts are looked at while something is wrong.
const WHILE_UNSETTLED: Duration = Duration::from_secs(1);

pub struct NodeLoop {
    local: Local,
    supervisor: Supervisor,
    registry: Registry,
    disk_reserve: Handle<DiskReserve>,
    waiting: Waiting,
    /// For fields that a component ignores, and that the node has worked with.
    ignored_fields: Vec<String>,
    /// Absent when the files are due for a look.
    refreshed: Option<Instant>,
    own_binary: OwnBinary,
    /// The serial of the generation that is on trial, and since when it has had its chance.
    unconfirmed: Option<(u64, Instant)>,
    /// The serial of the desired generation, and since when it is that.
    changed: (u64, Instant),
    registered_at: Instant,
    /// How many deliveries of keys the files have been read after.
    deliveries: u64,
}

impl NodeLoop {
    pub fn new(layout: Layout, node: NodeState, waker: Waker) -> Result<Self> {
        let mut local = Local::new(layout, node);
        let mut supervisor = Supervisor::new(local.clients(), waker.clone());
        let registry = Registry::new(&local, &waker);
        supervisor.take_on(local.components().into_iter().chain(local.node.etcd.local_members.keys().copied()))?;
        let has_booted = !supervisor.components().into_iter().any(|component| supervisor.is_running(component));
        if has_booted && local.node.generations.following.unconfirmed.is_some() {
            local.update(|node| node.generations.after_boot())?;
        }
        Ok(Self {
            own_binary: OwnBinary::new(&local.layout),
            changed: (local.node.generations.desired.serial, Instant::now()),
            local,
            supervisor,
            registry,
            disk_reserve: Handle::spawn(DiskReserve::default(), &waker),
            waiting: Waiting::default(),
            ignored_fields: Vec::new(),
            refreshed: None,
            unconfirmed: None,
            registered_at: Instant::now(),
            deliveries: 0,
        })
    }

    pub fn run(mut self, events: &Receiver<Event>) -> ! {
        loop {
            let pause = self.pass();
            let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Watchdog]);
            for event in events.recv_timeout(pause).into_iter().chain(events.try_iter()) {
                if let Event::Asked(request, replies) = event {
                    self.take(request, replies);
                }
            }
        }
    }

    fn take(&mut self, request: Request, replies: UnboundedSender<Reply>) {
        let request = request.widened(self.local.components());
        let (goal, stored) = match request {
            Request::Watch => return self.waiting.add(None, replies),
            Request::Resume => {
                self.supervisor.components().into_iter().for_each(|component| self.supervisor.ask_start(component));
                return self.waiting.add(None, replies);
            }
            Request::Addons { retry } => {
                self.registry.cluster.addons.look_again(retry);
                self.refreshed = None;
                return self.waiting.add(Some(Goal::Addons), replies);
            }
            Request::Check => (Goal::Check, Ok(false)),
            Request::Up(serial) => {
                self.supervisor.components().into_iter().for_each(|component| self.supervisor.ask_start(component));
                (Goal::Up(serial), Ok(false))
            }
            Request::Stop(components) => {
                (Goal::Stopped(components.clone()), self.local.update(|node| node.held.extend(components)))
            }
            Request::Start(ref components) | Request::Restart(ref components) => {
                components.iter().for_each(|component| self.supervisor.ask_start(*component));
                if matches!(request, Request::Restart(_)) {
                    components.iter().for_each(|component| self.supervisor.ask_restart(*component));
                }
                (
                    Goal::Running(components.clone()),
                    self.local.update(|node| node.held.retain(|held| !components.contains(held))),
                )
            }
        };
        if let Err(error) = stored {
            return Waiting::refuse(&replies, Diagnosis::new(format!("{error:#}")));
        }
        if matches!(goal, Goal::Up(_) | Goal::Running(_)) {
            self.supervisor.forget_backoff();
        }
        self.refreshed = None;
        self.registry.look_again();
        self.waiting.add(Some(goal), replies);
    }

    /// Gives the longest that the next pass can wait.
    fn pass(&mut self) -> Duration {
        self.listen();
        self.heed_safeguards();
        let readiness = self.follow();
        let look_every = if self.local.address.is_missing() { WHILE_UNSETTLED } else { LOOK_AT_FILES };
        let refreshing = self.refreshed.is_none_or(|at| at.elapsed() >= look_every);
        if refreshing {
            self.local.refresh();
            logging::choose(self.local.node.generations.desired.config.cluster.agent.log_format);
            self.refreshed = Some(Instant::now());
        }
        if let Err(error) = self.supervisor.take_on(self.local.components()) {
            self.local.progress = Progress::Retrying(format!("{error:#}"));
        }
        let fetched = self.take_up_assets();
        let crash = self.supervisor.observe(&wanted(&self.local), self.registry.cluster.reach());
        let mut work = self.registry.direct(&self.local, &self.supervisor, &fetched);
        self.reserve_disk_space();
        self.note_unknown_fields(&mut work);
        self.note_facts(&mut work);
        self.note_binaries(&fetched, &readiness);

        let seen = self.seen(&work);
        let steps: Vec<_> =
            seen.keys().map(|component| (*component, supervise::next_step(*component, &seen))).collect();
        let mut failure = crash.or(work.failure());
        if !refreshing && steps.iter().any(|(_, step)| *step == ComponentStep::Start) {
            // A component must never read a file that has drifted since the last look.
            self.refreshed = None;
        }
        let rolls_back = failure.is_some() && self.local.node.generations.is_unconfirmed();
        if self.refreshed.is_some() && !rolls_back {
            failure = failure.or(self.act(&steps));
        }

        let seen = self.seen(&work);
        let [verified, fresh] = self.registry.verify(
            &self.local,
            &self.supervisor,
            &work,
            seen.values().all(ObservedComponent::is_settled),
        );
        let mut status = self.status(&work, &seen, verified.clone(), &fresh);
        let failure = failure.or_else(|| self.overdue_change(&status));
        self.conclude(&mut status, failure.as_ref());
        let failure = self.local.node.cluster.failure_to_tell(failure);
        let can_start_etcd = seen.contains_key(&Component::Etcd) && self.local.is_current() && fetched.done().is_some();
        let works = work.awaits_only_the_cluster(&status.components, verified);
        let rollout_progress = self.rollout_progress(&readiness, &status, &seen);
        self.registry.cluster.report(
            &self.local,
            &status,
            join_state::milestone(&self.local.node, can_start_etcd, works),
            &self.registry.keeper.findings,
            rollout_progress,
        );
        // A verdict about the stored state must wait until the next pass has taken that state up.
        let looked_again = self.refreshed.is_some() && self.registry.has_looked_again();
        let addons_are_fresh = self.refreshed.is_some() && self.registry.cluster.addons.are_fresh();
        self.waiting.tell(
            &status,
            &Since {
                failure: failure.as_ref(),
                verification: &fresh,
                trouble: work.trouble(),
                looked_again,
                addons_are_fresh,
            },
        );

        let backoffs = steps.iter().filter_map(|(_, step)| {
            if let ComponentStep::Wait(Wait::Backoff(left)) = step { Some(*left) } else { None }
        });
        let tick = if status.healthy { LOOK_AT_FILES } else { WHILE_UNSETTLED };
        self.refreshed.map_or(Duration::ZERO, |at| {
            backoffs.fold(tick.min(LOOK_AT_FILES.saturating_sub(at.elapsed())), Duration::min)
        })
    }

    /// Changes the stored state, and has the next pass follow at once if that worked.
    fn store(&mut self, change: impl FnOnce(&mut NodeState)) -> bool {
        let result = self.local.update(change);
        match &result {
            Ok(_) => self.refreshed = None,
            Err(error) => self.local.progress = Progress::Retrying(format!("{error:#}")),
        }
        result.is_ok()
    }

    /// Takes up what has come from the controllers.
    fn listen(&mut self) {
        if let Some(deliveries) = self.registry.cluster.deliveries().filter(|count| *count != self.deliveries) {
            self.deliveries = deliveries;
            self.refreshed = None;
        }
        let herald = self.registry.cluster.herald();
        if herald != self.local.herald {
            self.local.herald = herald;
            self.refreshed = None;
        }
        let Some(heard) = self.registry.cluster.heard() else { return };
        let before = self.local.node.clone();
        let mut after = self.local.node.clone();
        heartbeat::apply_answer(&mut after, &heard);
        if after != before && self.store(|node| heartbeat::apply_answer(node, &heard)) {
            heartbeat::news_since(&after, &before).iter().for_each(|news| info!("{news}"));
        }
    }

    /// Pins the generation to the binaries that its request came to.
    fn take_up_assets(&mut self) -> Progress<Fetched> {
        let fetched = self.registry.fetch(&self.local);
        let Some(Fetched { set, .. }) = fetched.done().filter(|_| self.local.node.generations.desired.assets.is_none())
        else {
            return fetched;
        };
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

    fn reserve_disk_space(&self) {
        let with_health = |(member, directory)| (directory, self.supervisor.is_healthy(member));
        let members: Vec<_> = self.etcd_directories().into_iter().map(with_health).collect();
        self.disk_reserve.direct((!members.is_empty()).then_some(members));
    }

    fn etcd_directories(&self) -> BTreeMap<Component, PathBuf> {
        let members = self.local.components().into_iter().filter(|component| component.is_etcd());
        members.map(|member| (member, self.local.layout.etcd_directory(member))).collect()
    }

    /// A generation that brings a field which its component ignores fails, as if it could not be rendered.
    fn note_unknown_fields(&mut self, work: &mut Work) {
        if !self.local.is_current() {
            return;
        }
        let verdict = unknown_fields::judge(&self.local.node, &self.supervisor.unknown_fields(&wanted(&self.local)));
        self.ignored_fields = verdict.warnings;
        if let Some(failure) = verdict.failure {
            work.files = Progress::Failed(failure);
        }
    }

    /// Stores what has become true, and notices what has been lost.
    fn note_facts(&mut self, work: &mut Work) {
        let serial = self.local.node.generations.desired.serial;
        if !self.local.node.is_bootstrapped()
            && self.local.is_current()
            && self.seen(work).get(&Component::Etcd).is_some_and(ObservedComponent::is_settled)
        {
            let found = |node: &mut NodeState| {
                node.etcd.bootstrapped = node
                    .generations
                    .desired
                    .assets
                    .as_ref()
                    .filter(|_| node.generations.desired.serial == serial)
                    .and_then(DataVersions::of);
                if node.is_bootstrapped() {
                    node.etcd.local_members.entry(Component::Etcd).or_default().bootstrapped();
                }
            };
            self.store(found).then(|| info!("bootstrapped etcd"));
        }
        let is_lost = !self.supervisor.is_healthy(Component::Etcd) && self.local.etcd_data_is_lost(Component::Etcd);
        if is_lost && !local_members::has_other_voters(&self.local.node) {
            work.files = Progress::Failed(failure::lost_etcd_data(&self.local.layout.etcd));
        }
        self.note_members();
        if self.registry.room_for_reservation(&self.local, &self.supervisor) == Progress::Done(None)
            && self.store(|node| node.reserves_memory = true)
        {
            info!("the pods leave room for it, so the node now reserves memory for its own processes");
        }
        self.note_crossing(work);
        if let Some(subnet) =
            work.registered().and_then(|node| node.pod_subnet).filter(|subnet| *subnet != self.local.node.pod_subnet)
        {
            self.store(|node| node.pod_subnet = subnet).then(|| info!("the node's pod subnet is now {subnet}"));
        }
        if work.node != Progress::Done(None) || !self.supervisor.is_healthy(Component::Kubelet) {
            self.registered_at = Instant::now();
        } else if self.registered_at.elapsed() > REGISTERS_WITHIN {
            warn!("the Node is not registered, and a kubelet registers only when it starts");
            self.supervisor.ask_restart(Component::Kubelet);
            self.registered_at = Instant::now();
        }
    }

    fn note_members(&mut self) {
        let findings = self.registry.keeper.findings.clone();
        let mut after = self.local.node.clone();
        local_members::record_findings(&mut after, &findings);
        if after != self.local.node {
            self.store(|node| local_members::record_findings(node, &findings));
        }
        for member in Component::AUXILIARIES.into_iter().filter(|member| !self.supervisor.is_running(*member)) {
            if let Err(error) = self.local.clear_if_retired(member) {
                self.local.progress = Progress::Retrying(format!("{error:#}"));
            }
        }
    }

    fn seen(&self, work: &Work) -> BTreeMap<Component, ObservedComponent> {
        let node = &self.local.node;
        let specs = wanted(&self.local).specs;
        let see = |&component: &Component| {
            let ground = Prerequisites {
                has_files: self.local.applied.as_ref().map(|applied| &applied.generation)
                    == node.generations.runnable().map(|(generation, _)| generation)
                    && self.local.is_rendered_for_its_member_id(component),
                has_binary: work.assets.done().is_some() || self.local.has_binary(component),
                bootstrapped: node.is_bootstrapped(),
                etcd_data_is_lost: component.is_etcd() && self.local.etcd_data_is_lost(component),
                lacks_learner: component.is_etcd() && !node.etcd.local_member(component).may_run(),
                lacks_events: local_members::sole_events_member(node)
                    .is_some_and(|member| !self.supervisor.is_healthy(member)),
                role: node.role,
                joining: node.cluster.is_joining(),
                has_worked: node.generations.last_good.is_some(),
            };
            let restriction = self.registry.cluster.safeguards.restriction(node, component);
            let must_stop = matches!(restriction, Some(Restriction::Stop(_)));
            let lacks =
                restriction.as_ref().map(Restriction::reason).or(work.lacks(component, &ground)).map(String::from);
            let seen = self.supervisor.seen(component, specs.get(&component), node, work, lacks);
            let is_wrong = self.registry.keeper.findings.get(&component).is_some_and(|finding| finding.stop)
                || local_members::outvoted(node, component).is_some();
            let is_dropped = self.local.applied.is_some() && !specs.contains_key(&component);
            let barred = must_stop || (component.is_etcd() && (ground.lacks_learner || is_dropped || is_wrong));
            (component, ObservedComponent { barred, ..seen })
        };
        // An etcd member that is no longer rendered is seen until it has stopped.
        let running =
            self.supervisor.components().into_iter().filter(|component| self.supervisor.is_running(*component));
        self.local.components().into_iter().chain(running).map(|component| see(&component)).collect()
    }

    fn act(&mut self, steps: &[(Component, ComponentStep)]) -> Option<Diagnosis> {
        let mut failure = None;
        for (component, step) in steps {
            match step {
                ComponentStep::Start => {
                    let prepared = if component.is_etcd() { self.prepare_etcd(*component) } else { Ok(Vec::new()) };
                    failure = failure.or(self.supervisor.start(*component, &wanted(&self.local), prepared).err());
                }
                ComponentStep::Stop(reason) => self.supervisor.stop(*component, *reason),
                ComponentStep::Keep | ComponentStep::Wait(_) => {}
            }
        }
        failure
    }

    /// Gives the flags that this one start needs in addition.
    fn prepare_etcd(&mut self, member: Component) -> Result<Vec<String>> {
        self.local.prepare_etcd(member)?;
        let all_directories: Vec<_> = self.etcd_directories().into_values().collect();
        Ok(disk_reserve::before_start(&self.local.layout.etcd_directory(member), &all_directories))
    }

    fn status(
        &self,
        work: &Work,
        seen: &BTreeMap<Component, ObservedComponent>,
        verification: Progress,
        fresh: &Progress,
    ) -> Status {
        let node = &self.local.node;
        let components = self.supervisor.status(seen);
        let mut stages = work.stages(&components, verification);
        let addons = self.registry.cluster.addons.statuses.clone();
        let done = stages.iter().all(|stage| stage.state == StageState::Done);
        // With no pod network to come, they wait for the operator.
        if !work.awaits_cni() || node.generations.desired.config.cluster.has_network_addon() {
            stages.last_mut().into_iter().for_each(|stage| addons::amend(stage, &addons));
        }
        let api = wanted(&self.local).specs.get(&Component::KubeApiserver).and_then(|spec| spec.probe.address());
        let applied = self.local.applied.as_ref();
        let of_etcd = &self.registry.keeper.warnings;
        let of_cluster = self.registry.cluster.warnings();
        let of_memory = self.registry.room_for_reservation(&self.local, &self.supervisor).done().cloned();
        let of_memory = Vec::from_iter(of_memory.flatten());
        let warnings =
            [Some(&of_memory), work.archives.done(), Some(of_etcd), applied.map(|it| &it.warnings), Some(&of_cluster)];
        Status {
            healthy: done && !work.awaits_cni(),
            awaits_cni: done && work.awaits_cni(),
            node: node.identity.clone(),
            role: node.role,
            agent: Agent {
                pid: std::process::id(),
                version: env!("CARGO_PKG_VERSION").into(),
                node_api: node_api::VERSION,
                repairs: crate::node::repairs::counts(),
            },
            generation: node.generations.desired.number,
            serial: node.generations.desired.serial,
            renewing: applied.is_some_and(|it| it.has_certificates_to_renew)
                || self.supervisor.awaits_renewal(&wanted(&self.local)),
            rejected: node.generations.rejected.clone(),
            kubernetes: node.generations.runnable().map(|(_, assets)| assets.kubernetes.to_string()),
            api: api.map(|address| format!("https://{}:{}", node.identity.address, address.port())),
            images: work.assets.done().cloned(),
            warnings: warnings.into_iter().flatten().flatten().chain(&self.ignored_fields).cloned().collect(),
            verifying: fresh.reason().map(String::from),
            stages,
            etcd: self.registry.keeper.status(&self.local),
            components,
            addons,
        }
    }
}

fn wanted(local: &Local) -> Wanted<'_> {
    static NO_SPECS: BTreeMap<Component, evenkeel_plan::components::render::ProcessSpec> = BTreeMap::new();
    let joining = local.node.cluster.is_joining();
    let catching_up = outdated::is_catching_up(&local.node);
    match &local.applied {
        Some(applied) => Wanted { specs: &applied.specs, generation: &applied.generation, joining, catching_up },
        None => Wanted { specs: &NO_SPECS, generation: &local.node.generations.desired, joining, catching_up },
    }
}
