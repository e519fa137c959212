//! Opens what the node needs in firewalld or ufw, and follows the other nodes' addresses.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::node_state::NodeState;
use evenkeel_host::{
    firewall::{Active, Firewalls},
    netlink::events::RuleEvents,
};
use evenkeel_plan::network::{
    firewall::{DesiredRules, ServedPorts},
    guard::Controllers,
};
use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
};
use tracing::info;

use crate::{
    clients::{SharedClients, node_watch::NodeSubscription},
    node::local::Applied,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// Absent if the firewall is left to the operator.
pub fn input(node: &NodeState, applied: &Applied) -> Option<ServedPorts> {
    let Applied { generation, ranges, profile, etcd_members, .. } = applied;
    let cluster = &generation.config.cluster;
    let ports = ServedPorts::of(cluster, &node.identity, &ranges.pod_ranges(), &profile.endpoints, etcd_members)?;
    Some(if node.opens_apis_to_anyone { ports } else { ports.without_anyone() })
}

/// Whether a host that is no member may find this node's ports closed to it.
pub async fn is_managed(manage_firewall: bool) -> bool {
    manage_firewall && spawn_blocking(Active::now).await.is_ok_and(Active::any)
}

pub struct Firewall {
    clients: SharedClients,
    controllers: watch::Receiver<Controllers>,
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    firewalls: Arc<Mutex<Firewalls>>,
    active: Active,
    /// Present only while there is a firewall to manage.
    nodes: Option<NodeSubscription>,
    /// Absent after a failure, so that events cannot cut the backoff short.
    events: Option<RuleEvents>,
    /// firewalld's table has changed since the last run.
    must_recheck: bool,
}

impl Firewall {
    pub fn new(clients: SharedClients, controllers: watch::Receiver<Controllers>) -> Self {
        Self {
            clients,
            controllers,
            firewalls: Arc::default(),
            active: Active::default(),
            nodes: None,
            events: None,
            must_recheck: false,
        }
    }

    fn desired(&mut self, ports: Option<&ServedPorts>) -> DesiredRules {
        let controllers = self.controllers.borrow_and_update();
        let Some(ports) = ports else { return DesiredRules::default() };
        let cache = self.nodes.as_mut().map(|nodes| nodes.cache.borrow_and_update());
        let nodes = cache.as_ref().and_then(|cache| cache.as_ref().ok());
        ports.rules(&controllers.addresses, nodes.map(|nodes| nodes.announcements.all()))
    }

    async fn ensure(&mut self, ports: Option<&ServedPorts>) -> Result<()> {
        let mut firewalls = self.firewalls.clone().lock_owned().await;
        if std::mem::take(&mut self.must_recheck) {
            firewalls.recheck();
        }
        let desired = self.desired(ports);
        let ensured = spawn_blocking(move || firewalls.ensure(&desired, &|change| info!("{change}"))).await?;
        self.active = ensured.context("repair the host's firewall, or set network.manageFirewall to false")?;
        Ok(())
    }
}

impl Reconciler for Firewall {
    type Input = Option<ServedPorts>;
    type Output = ();
    const DOING: &'static str = "opening the node's ports in the firewall";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, ports: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        // Without events the rules are still checked periodically.
        let events = self.events.take().or_else(|| RuleEvents::subscribe().ok());
        self.ensure(ports.as_ref()).await?;
        if ports.is_none() || !self.active.any() {
            self.nodes = None;
        } else if self.nodes.is_none() {
            self.nodes = Some(self.clients.node_watch.subscribe());
            self.ensure(ports.as_ref()).await?;
        }
        if ports.is_some() {
            self.events = events;
        }
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(events) = &self.events else { return pending().await };
        let nodes_changed = async {
            match &mut self.nodes {
                Some(nodes) => nodes.cache.changed().await,
                None => pending().await,
            }
        };
        let rules_changed = async {
            if !self.active.firewalld {
                return events.changed().await;
            }
            // Asking firewalld takes a process, so only its own table is a reason for that.
            events.changed_in("firewalld").await;
            self.must_recheck = true;
            events.settle().await;
        };
        tokio::select! {
            Ok(()) = nodes_changed => {}
            Ok(()) = self.controllers.changed() => {}
            () = rules_changed => {}
        }
    }
}
