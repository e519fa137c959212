//! Keeps the routes and routing rules in place by which the cluster's traffic finds its way.

use std::{future::pending, time::Duration};

use anyhow::Result;
use evenkeel_api::{membership::Role, node_state::NodeState};
use evenkeel_config::Provider;
use evenkeel_host::netlink::routing::{self as kernel, RoutingEvents};
use evenkeel_plan::{
    network::routing::{self, DesiredRouting, Entry, ObservedRouting},
    node::repairs::Repair,
};
use ipnet::IpNet;
use tokio::task::spawn_blocking;
use tracing::info;

use crate::{
    node::{local::Applied, repairs},
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub fn input(node: &NodeState, applied: &Applied) -> DesiredRouting {
    let generation = &applied.generation;
    let controllers = node.other_controllers().map(|controller| controller.endpoints.node_api.ip());
    DesiredRouting {
        pods: applied.ranges.pod_ranges().iter().map(IpNet::trunc).collect(),
        routes_pods: generation.config.cluster.network.provider != Provider::None,
        services: applied.ranges.services.iter().map(IpNet::trunc).collect(),
        addresses: node.identity.addresses(),
        overlay_interface: generation.node().and_then(|document| document.overlay_interface.clone()),
        other_controllers: controllers.collect(),
        is_controller: node.role == Role::Controller,
    }
}

#[derive(Default)]
pub struct Routing {
    events: Option<RoutingEvents>,
    /// The links that have an address, and the pod ranges. Absent after a failure, so that the events of our own
    /// attempts cannot cut the backoff short.
    watched: Option<(Vec<u32>, Vec<IpNet>)>,
    /// What was in place after the last run. To add one of these again is a repair.
    placed: Vec<Entry>,
}

/// Returns each entry that it has added, with the reason.
fn put_in_place(wanted: &[(Entry, String)], observed: &ObservedRouting) -> Result<Vec<(Entry, String)>> {
    let found = observed.ours();
    let stale = found.iter().filter(|entry| wanted.iter().all(|(wanted, _)| wanted != *entry));
    let (routes, rules): (Vec<_>, Vec<_>) = stale.partition(|entry| matches!(entry, Entry::Route(_)));
    let delete = |entry: &Entry| {
        kernel::delete(entry, &observed.links).map(|()| info!("deleted {entry}, which is no longer needed"))
    };
    // The kernel takes no second route with the same destination and metric. A rule stays until its successor is there.
    routes.into_iter().try_for_each(delete)?;
    let missing: Vec<_> = wanted.iter().filter(|(entry, _)| !found.contains(entry)).cloned().collect();
    for (entry, _) in &missing {
        kernel::add(entry, &observed.links)?;
    }
    rules.into_iter().try_for_each(delete)?;
    Ok(missing)
}

impl Reconciler for Routing {
    type Input = DesiredRouting;
    type Output = ();
    const DOING: &'static str = "checking the host's routes";
    /// The kernel's events call for the runs that matter.
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, desired: &DesiredRouting, _: &Report<'_, ()>) -> Result<(), Fault> {
        self.watched = None;
        match &self.events {
            Some(events) => events.forget(),
            None => self.events = Some(RoutingEvents::subscribe()?),
        }
        let observed = spawn_blocking(kernel::observe).await??;
        let plan = routing::plan(desired, &observed);
        let links = observed.links.iter().filter(|link| !link.addresses.is_empty()).map(|link| link.index).collect();
        let wanted = plan.wanted.clone();
        for (entry, reason) in spawn_blocking(move || put_in_place(&wanted, &observed)).await?? {
            if self.placed.contains(&entry) {
                repairs::report(Repair::Network, format!("{entry} was gone, and is added again, because {reason}"));
            } else {
                info!("added {entry}, because {reason}");
            }
        }
        self.placed = plan.wanted.into_iter().map(|(entry, _)| entry).collect();
        self.watched = Some((links, desired.pods.clone()));
        plan.obstacle.map_or(Ok(()), |obstacle| Err(Fault::Permanent(obstacle)))
    }

    async fn nudged(&mut self) {
        match (&self.events, &self.watched) {
            (Some(events), Some((links, pods))) => events.changed(links, pods).await,
            _ => pending().await,
        }
    }
}
