//! The components are shell scripts, with their logs and records in a temporary directory. Only the clock is fake.

use std::sync::mpsc::{Receiver, channel};

use evenkeel_api::{
    membership::Identity,
    node_state::{NodeCredentials, generations::Proposal},
    status::Progress,
};
use evenkeel_config::Provider;
use evenkeel_pki::NodeKey;
use evenkeel_plan::components::{
    render::Probe,
    supervise::{ComponentStep, Wait},
};
use tempfile::TempDir;
use tokio::{sync::watch, time::advance};

use super::*;
use crate::{clients::SharedClients, server::control_socket::Event};

/// It needs no other component, and gets no special priority.
const COMPONENT: Component = Component::Containerd;
const API_IS_UP: Reach = Reach { api: true, etcd: true };
const CRASHES: &str = "echo 'unknown flag: --foo'; exit 3";
const RUNS: &str = "exec /bin/sleep 600";

struct Setup {
    supervisor: Supervisor,
    specs: BTreeMap<Component, ProcessSpec>,
    node: NodeState,
    joining: bool,
    events: Receiver<Event>,
    directory: Arc<TempDir>,
}

impl Setup {
    fn new(component: Component, script: &str) -> Self {
        Self::in_directory(Arc::new(tempfile::tempdir().unwrap()), component, script)
    }

    fn in_directory(directory: Arc<TempDir>, component: Component, script: &str) -> Self {
        let (sender, events) = channel();
        let path = directory.path().to_owned();
        let files = move |_| ProcessFiles { log: path.join("log"), record: path.join("record") };
        // Without clients, the probes ask nobody.
        let mut supervisor = Supervisor::new(SharedClients::new(watch::channel(None).1), Waker(sender), files);
        supervisor.manage([component]).unwrap();
        let specs = [(component, spec(script))].into();
        Self { supervisor, specs, node: node(), joining: false, events, directory }
    }

    fn component(&self) -> Component {
        self.supervisor.components()[0]
    }

    fn with_wanted<T>(&mut self, call: impl FnOnce(&mut Supervisor, &Wanted) -> T) -> T {
        let generation = &self.node.generations.desired;
        call(
            &mut self.supervisor,
            &Wanted { specs: &self.specs, generation, joining: self.joining, catching_up: false },
        )
    }

    fn start(&mut self) {
        let component = self.component();
        self.with_wanted(|supervisor, wanted| supervisor.start(component, wanted, Ok(Vec::new()))).unwrap();
    }

    fn poll(&mut self, reach: Reach) -> Option<Diagnosis> {
        self.with_wanted(|supervisor, wanted| supervisor.poll(wanted, reach))
    }

    /// Polls at each wake-up, as the loop does, until the process has gone.
    fn await_exit(&mut self, reach: Reach) -> Option<Diagnosis> {
        loop {
            self.events.recv_timeout(Duration::from_secs(60)).unwrap();
            let failure = self.poll(reach);
            if !self.supervisor.is_running(self.component()) {
                return failure;
            }
        }
    }

    fn crash(&mut self) -> Option<Diagnosis> {
        self.start();
        self.await_exit(API_IS_UP)
    }

    fn next_step(&self) -> ComponentStep {
        let progress = NodeProgress {
            provider: Provider::Vxlan,
            images: None,
            imports: Progress::Pending,
            network: Progress::Pending,
            node_object: Progress::Pending,
            reach: API_IS_UP,
            pods_are_stopped: false,
        };
        let component = self.component();
        let observed = self.supervisor.observed(component, self.specs.get(&component), &self.node, &progress);
        supervise::next_step(component, &[(component, observed)].into())
    }

    fn backoff(&self) -> Duration {
        let ComponentStep::Wait(Wait::Backoff(left)) = self.next_step() else { panic!("{:?}", self.next_step()) };
        left
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        for live in self.supervisor.slots.values().filter_map(|slot| slot.live.as_ref()) {
            live.process.stop(Duration::ZERO).unwrap();
        }
    }
}

fn spec(script: &str) -> ProcessSpec {
    ProcessSpec {
        binary: "/bin/sh".into(),
        args: vec!["-c".into(), script.into()],
        env: BTreeMap::new(),
        umask: 0o077,
        own_files: Vec::new(),
        fingerprint: script.into(),
        restarts_with: Vec::new(),
        defers_renewal: false,
        probe: Probe::Cri,
        ports: Vec::new(),
        settings: Vec::new(),
    }
}

fn node() -> NodeState {
    let proposal = Proposal { config: Default::default(), document: None, origins: Default::default(), source: None };
    let key = NodeKey::generate().unwrap();
    let credentials = NodeCredentials { id: "node".into(), key, cluster_id: "cluster".into(), trust: BTreeMap::new() };
    let identity = Identity::new("n1", [192, 0, 2, 1]);
    NodeState::new(credentials, identity, "10.244.0.0/24".parse().unwrap(), Generation::first(proposal, None))
}

#[tokio::test(start_paused = true)]
async fn a_crash_is_diagnosed_from_its_log_and_the_backoff_grows() {
    let mut setup = Setup::new(COMPONENT, CRASHES);
    let diagnosis = setup.crash().unwrap();
    assert!(format!("{diagnosis:?}").contains("unknown flag: --foo"), "{diagnosis:?}");
    let first = setup.backoff();
    advance(first).await;
    assert_eq!(setup.next_step(), ComponentStep::Start);
    setup.crash();
    setup.crash();
    assert!(setup.backoff() >= 2 * first);
    assert_eq!(setup.supervisor.history(COMPONENT).exits, 3);
}

#[tokio::test(start_paused = true)]
async fn new_settings_and_the_operator_both_end_a_backoff() {
    let mut setup = Setup::new(COMPONENT, CRASHES);
    setup.crash();
    setup.supervisor.forget_backoff();
    assert_eq!(setup.next_step(), ComponentStep::Start);
    setup.crash();
    setup.specs.insert(COMPONENT, spec(RUNS));
    assert_eq!(setup.next_step(), ComponentStep::Start);
}

#[tokio::test(start_paused = true)]
async fn an_exit_while_the_api_server_is_away_is_not_held_against_the_settings() {
    let mut setup = Setup::new(Component::KubeProxy, CRASHES);
    setup.start();
    advance(Duration::from_secs(1)).await;
    assert_eq!(setup.await_exit(Reach::default()), None);
    advance(Duration::from_secs(1)).await;
    assert!(setup.crash().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_join_fails_only_when_a_crash_repeats_itself() {
    let mut setup = Setup::new(COMPONENT, CRASHES);
    setup.joining = true;
    assert_eq!(setup.crash(), None);
    assert_eq!(setup.crash().unwrap().hint.as_deref(), Some(JOIN_AGAIN));
}

#[tokio::test(start_paused = true)]
async fn a_new_agent_adopts_a_process_and_restarts_it_only_for_other_settings() {
    let mut old = Setup::new(COMPONENT, RUNS);
    old.start();
    let mut new = Setup::in_directory(old.directory.clone(), COMPONENT, RUNS);
    assert_eq!(new.supervisor.history(COMPONENT).pid, old.supervisor.history(COMPONENT).pid);
    assert_eq!(new.next_step(), ComponentStep::Keep);

    new.specs.insert(COMPONENT, spec(CRASHES));
    assert_eq!(new.next_step(), ComponentStep::Stop(Stop::Outdated));
    new.supervisor.stop(COMPONENT, Stop::Outdated);
    assert_eq!(new.await_exit(API_IS_UP), None);
    assert_eq!(new.next_step(), ComponentStep::Start, "a stop that was asked for is no failure");
}

#[tokio::test(start_paused = true)]
async fn a_process_that_neither_answers_nor_works_is_stopped_as_frozen() {
    let mut setup = Setup::new(COMPONENT, RUNS);
    setup.start();
    tokio::time::sleep(Duration::from_secs(50)).await;
    setup.poll(API_IS_UP);
    assert_eq!(setup.next_step(), ComponentStep::Keep);
    tokio::time::sleep(Duration::from_secs(300)).await;
    setup.poll(API_IS_UP);
    assert_eq!(setup.next_step(), ComponentStep::Stop(Stop::Frozen));
    setup.supervisor.stop(COMPONENT, Stop::Frozen);
    assert!(setup.await_exit(API_IS_UP).is_some());
    assert_eq!(setup.supervisor.history(COMPONENT).hangs, 1);
}
