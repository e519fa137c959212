//! Keeps the nftables table in place that closes the overlay and etcd's ports to all but the cluster.

use std::{future::pending, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::{node_state::NodeState, status::Progress};
use evenkeel_host::{
    files,
    netlink::events::RuleEvents,
    nft::{self, ManagedTable},
};
use evenkeel_plan::{
    network::{
        guard::{Controllers, DesiredGuard, EtcdPort, KnownSources, TABLE},
        overlay::Overlay,
    },
    node::repairs::Repair,
};
use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::sleep,
};
use tracing::{debug, info};

use crate::{
    clients::{SharedClients, node_watch::NodeSubscription},
    node::{
        local::{Applied, Local},
        repairs,
    },
    recovery::epoch::Callers,
    rollout::agent_upgrade,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// The table is written as a whole, so a large cluster gathers the changes to its Nodes for longer.
const PAUSE_FOR_EACH_NODE: Duration = Duration::from_micros(500);
/// Limits the cost of fighting another program that undoes our changes.
const SETTLE: Duration = Duration::from_millis(20);

pub fn input(node: &NodeState, applied: &Applied) -> DesiredGuard {
    let Applied { generation, ranges, specs, etcd_members, .. } = applied;
    let cluster = &generation.config.cluster;
    let mut etcd_ports = Vec::new();
    for (member, sockets) in etcd_members {
        let listening = specs.get(member).into_iter().flat_map(|spec| &spec.ports).map(|port| port.address);
        etcd_ports.extend(EtcdPort::all_of(cluster, *member, *sockets, listening));
    }
    DesiredGuard {
        node_name: node.identity.name.clone(),
        overlay: Overlay::of(generation, ranges, node),
        pod_ranges: ranges.pod_ranges(),
        service_ranges: ranges.services.clone(),
        allowed_to_pods: cluster.network.allowed_source_ranges.clone(),
        etcd_ports,
        allowed_to_etcd: cluster.etcd.allowed_source_ranges.clone(),
    }
}

/// Tells this reconciler and the firewall's of the other controllers. They are no part of the inputs, because the
/// node's health would lapse with each change to those.
pub fn share_controllers(local: &Local, controllers: &watch::Sender<Controllers>) {
    let now = Controllers::of(&local.node, local.announcing_controller);
    controllers.send_if_modified(|known| std::mem::replace(known, now) != *known);
}

pub struct Guard {
    /// The evenkeel that a rollback would bring back cannot keep the table up to date, so there is none yet.
    is_on_trial: bool,
    clients: SharedClients,
    controllers: watch::Receiver<Controllers>,
    callers: watch::Receiver<Callers>,
    /// Present only while the rules depend on the Nodes.
    nodes: Option<NodeSubscription>,
    known: KnownSources,
    path: PathBuf,
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    table: Arc<Mutex<ManagedTable>>,
    /// Absent after a failure, so that events cannot cut the backoff short.
    watched: Option<Watched>,
}

/// The table that was last in place. `nft` is not run until it is to change, or the kernel says that it has.
struct Watched {
    table: Option<String>,
    events: RuleEvents,
    has_changed: bool,
}

impl Guard {
    pub fn new(local: &Local, controllers: watch::Receiver<Controllers>, callers: watch::Receiver<Callers>) -> Self {
        let path = local.layout.guard_file();
        let stored = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self {
            is_on_trial: agent_upgrade::can_return_to_first_release(&local.layout),
            clients: local.clients(),
            controllers,
            callers,
            nodes: None,
            known: stored.unwrap_or_else(|| KnownSources::initial(&local.node)),
            path,
            table: Arc::new(Mutex::new(ManagedTable::new(TABLE))),
            watched: None,
        }
    }

    fn wanted_table(&mut self, desired: &DesiredGuard) -> Option<String> {
        if !desired.depends_on_nodes() {
            self.nodes = None;
        } else if self.nodes.is_none() {
            self.nodes = Some(self.clients.node_watch.subscribe());
        }
        if let Some(nodes) = &mut self.nodes
            && let Ok(cache) = &*nodes.cache.borrow_and_update()
        {
            self.known.follow_nodes(desired, cache.announcements.all());
        }
        let mut controllers = self.controllers.borrow_and_update().clone();
        let callers = self.callers.borrow_and_update();
        self.known.follow_controllers(&controllers, &callers.by_key);
        controllers.addresses.extend(callers.with_news.iter().map(|node_api| node_api.ip()));
        desired.table(&controllers, &self.known)
    }

    async fn ensure(&mut self, wanted: Option<String>) -> Result<()> {
        let events = match self.watched.take() {
            Some(watched) if watched.table == wanted && !watched.has_changed => {
                self.watched = Some(watched);
                return Ok(());
            }
            Some(watched) => watched.events,
            None => RuleEvents::subscribe()?,
        };
        events.forget();
        let mut managed = self.table.clone().lock_owned().await;
        let table = wanted.clone();
        let ensure = move || {
            match managed.ensure(wanted.as_deref(), &nft::list_chains()?)? {
                Some(change) if change.is_repair => repairs::report(Repair::Rules, change.to_string()),
                Some(change) => info!("{change}"),
                None => {}
            }
            anyhow::Ok(())
        };
        spawn_blocking(ensure).await?.with_context(|| format!("cannot write the nftables table {TABLE}"))?;
        self.watched = Some(Watched { table, events, has_changed: false });
        Ok(())
    }

    /// It compares with the file itself, so that a damaged one is written again.
    async fn store(&mut self) -> Result<()> {
        let path = self.path.clone();
        let bytes = serde_json::to_vec(&self.known)?;
        spawn_blocking(move || files::ensure_file(&path, &bytes, 0o600)).await??;
        Ok(())
    }
}

impl Reconciler for Guard {
    type Input = DesiredGuard;
    type Output = ();
    const DOING: &'static str = "closing the overlay and etcd to other hosts";
    /// Events call for the runs that matter.
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, desired: &DesiredGuard, report: &Report<'_, ()>) -> Result<(), Fault> {
        if self.is_on_trial {
            return Ok(());
        }
        let wanted = self.wanted_table(desired);
        self.ensure(wanted).await?;
        // etcd waits for the table, and need not wait for the disk too.
        report(Progress::Done(()));
        // A full disk is reported elsewhere, and the rules are right without the file.
        if let Err(error) = self.store().await {
            debug!(reason = format!("{error:#}"), "the other nodes' addresses are not stored yet");
        }
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(Watched { events, has_changed, .. }) = &mut self.watched else { return pending().await };
        let table_changed = async {
            events.anything_changed_in(&[TABLE.trim_start_matches("inet ")]).await;
            *has_changed = true;
            sleep(SETTLE).await;
        };
        let pause = PAUSE_FOR_EACH_NODE.saturating_mul(self.known.node_count().try_into().unwrap_or(u32::MAX));
        let nodes_changed = async {
            let Some(nodes) = &mut self.nodes else { return pending().await };
            if nodes.cache.changed().await.is_err() {
                return pending().await;
            }
            sleep(pause).await;
        };
        tokio::select! {
            () = table_changed => {}
            () = nodes_changed => {}
            Ok(()) = self.controllers.changed() => {}
            Ok(()) = self.callers.changed() => {}
        }
    }
}
