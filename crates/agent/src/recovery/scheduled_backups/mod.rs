//! Makes the scheduled backups. A round runs beside the reconciler, so that no command waits for it and no change of
//! input cuts it short.

mod round;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use evenkeel_api::layout::Layout;
use evenkeel_config::{Component, Snapshots as Settings};
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep_until},
};

pub use self::round::make_now;
use self::round::{Round, ScheduleState};
use crate::{
    clients::SharedClients,
    node::local::Local,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct Snapshots {
    clients: SharedClients,
    layout: Layout,
    /// What the last round was begun with.
    input: Option<Input>,
    state: ScheduleState,
    round: Option<JoinHandle<(ScheduleState, Duration)>>,
    next_round: Instant,
}

#[derive(Clone, PartialEq)]
pub struct Input {
    settings: Settings,
    /// Where each of this node's members takes clients.
    addresses: BTreeMap<Component, SocketAddr>,
}

impl Input {
    /// An unconfirmed config may yet be rolled back, so its retention must not be applied.
    pub fn of(local: &Local) -> Option<Self> {
        let node = &local.node;
        let applied = local.applied.as_ref()?;
        let settings = &applied.generation.config.cluster.etcd.snapshots;
        let is_confirmed =
            node.generations.last_good.as_ref().is_some_and(|good| good.serial == applied.generation.serial);
        let addresses = applied.etcd_members.iter().map(|(member, sockets)| (*member, sockets.client)).collect();
        if !settings.enabled || !node.serves() || !is_confirmed {
            return None;
        }
        Some(Self { settings: settings.clone(), addresses })
    }
}

impl Snapshots {
    pub fn new(clients: SharedClients, layout: Layout) -> Self {
        Self { clients, layout, input: None, state: ScheduleState::default(), round: None, next_round: Instant::now() }
    }
}

impl Reconciler for Snapshots {
    type Input = Input;
    /// Warnings for `status`.
    type Output = Vec<String>;
    const DOING: &'static str = "making backups";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, input: &Input, _: &Report<'_, Vec<String>>) -> Result<Vec<String>, Fault> {
        let is_new = self.input.as_ref() != Some(input);
        if self.round.is_none() && (is_new || self.next_round <= Instant::now()) {
            if is_new {
                self.input = Some(input.clone());
                self.state = ScheduleState::default();
            }
            self.next_round = Instant::now() + Self::EVERY;
            let access = self.clients.get()?.access.etcd.clone();
            let round = Round { layout: self.layout.clone(), input: input.clone(), access, state: self.state.clone() };
            self.round = Some(spawn_blocking(move || round.run()));
        }
        Ok(self.state.warnings())
    }

    async fn nudged(&mut self) {
        let Some(round) = &mut self.round else { return sleep_until(self.next_round).await };
        if let Ok((state, pause)) = round.await {
            self.state = state;
            // The pause is capped, because the wall clock can be set meanwhile.
            self.next_round = Instant::now() + pause.min(Self::EVERY);
        }
        self.round = None;
    }
}
