//! Keeps the overlay's device and the ways to its peers in place, and announces this node to them.
//!
//! It runs whether or not the API answers, because that is when repairs are most needed.

use std::{collections::BTreeSet, future::pending, time::Duration};

use anyhow::{Context, Result};
use evenkeel_host::{
    netlink::events::Events,
    overlay::{self, End, Ensured},
};
use evenkeel_plan::{
    network::{self, peers::peers},
    node_state::NodeState,
};
use ipnet::Ipv4Net;
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::Value;
use tokio::{sync::watch, task::spawn_blocking, time::timeout};
use tracing::{info, warn};

use crate::{
    clients::{Asking, SharedClients},
    local::Applied,
    node_watch::{self, Known, NODES, metadata},
    worker::{Awaiting, Fault, Report, Task},
};

/// Repairs wait while the Node is being patched.
const PATCH_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq)]
pub struct Input {
    name: String,
    overlay: network::overlay::Overlay,
}

impl Input {
    /// Absent with `provider: none`.
    pub fn of(node: &NodeState, applied: &Applied) -> Option<Self> {
        let Applied { generation, ranges, .. } = applied;
        let overlay =
            network::overlay::Overlay::of(generation, ranges, &node.id, node.identity.address, node.pod_subnet)?;
        Some(Self { name: node.identity.name.clone(), overlay })
    }
}

pub struct Overlay {
    clients: SharedClients,
    /// Absent until the first run, so that a node with another provider follows nothing.
    sources: Option<(watch::Receiver<Known>, Events)>,
    watched: Option<(End, Ipv4Net)>,
    refused: BTreeSet<String>,
    /// The Node's version after our last patch, which may be sent again before the watch has shown it.
    announced: String,
}

impl Overlay {
    pub fn new(clients: SharedClients) -> Self {
        Self { clients, sources: None, watched: None, refused: BTreeSet::new(), announced: String::new() }
    }

    async fn announce(&mut self, name: &str, patch: Value) -> Result<()> {
        let client = self.clients.get()?.as_node.clone();
        let request = Request::new(NODES).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
        let answer = timeout(PATCH_PATIENCE, client.request::<Value>(request)).await;
        let node = answer.context("cannot annotate the Node")?.asking("annotate the Node")?;
        if std::mem::replace(&mut self.announced, metadata(&node, "resourceVersion")?) != self.announced {
            info!("announced the overlay's address on the Node");
        }
        Ok(())
    }
}

impl Task for Overlay {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "connecting the overlay";
    const EVERY: Duration = Duration::from_secs(5);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, input: &Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let (nodes, events) = match &mut self.sources {
            Some(sources) => sources,
            none => {
                let events = Events::subscribe()?;
                none.insert((node_watch::follow(self.clients.clone()), events))
            }
        };
        events.forget();
        let known = (nodes.borrow_and_update().as_ref().map_err(String::clone))
            .map(|nodes| (peers(nodes, &input.name, &input.overlay), nodes.get(&input.name).cloned()));
        let sound = known.as_ref().ok().map(|(peers, _)| peers.sound.clone());

        let wanted = input.overlay.clone();
        // After a failure the pause is kept, or our own attempts would wake us.
        self.watched = None;
        let ensured = spawn_blocking(move || overlay::ensure(&wanted, sound, &|change| info!("{change}")));
        let Ensured { end, rest } = ensured.await??;
        self.watched = rest.is_ok().then_some((end, input.overlay.pods));

        // One refused route or a full /run must not hide this node from all its peers.
        let announced = async {
            let (peers, own) = known.map_err(Awaiting)?;
            peers.refused.difference(&self.refused).for_each(|reason| warn!("{reason}"));
            self.refused = peers.refused;
            let own = own.ok_or(Awaiting("waiting for the Node object".into()))?;
            if let Some(patch) = own.patch(&input.overlay, end.address) {
                self.announce(&input.name, patch).await?;
            }
            Ok::<(), Fault>(())
        }
        .await;
        rest?;
        announced
    }

    async fn nudged(&mut self) {
        let Some((nodes, events)) = &mut self.sources else { return pending().await };
        let kernel = async {
            match self.watched {
                Some((end, pods)) => events.changed(end.device, end.underlay, pods).await,
                None => pending().await,
            }
        };
        tokio::select! {
            Ok(()) = nodes.changed() => {}
            () = kernel => {}
        }
    }
}
