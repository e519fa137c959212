//! Keeps the overlay's device and the ways to its peers in place, and announces this node to them.
//!
//! It runs whether or not the API answers, because that is when repairs are most needed.

use std::{collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::node_state::NodeState;
use evenkeel_host::{
    netlink::events::Events,
    overlay::{self, End, Ensured},
};
use evenkeel_plan::network::{
    self,
    peer_changes::look_every,
    peers::{Claims, peers},
};
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::Value;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::node_watch::{self, NODES, NodeWatch, metadata};
use crate::{
    clients::{Asking, SharedClients},
    node::local::Applied,
    runtime::reconciler::{Awaiting, Fault, Reconciler, Report},
};

/// Repairs wait while the Node is being patched.
const PATCH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq)]
pub struct Input {
    pub name: String,
    pub overlay: network::overlay::Overlay,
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
    sources: Option<(NodeWatch, Events)>,
    watched: Option<Arc<(End, Input)>>,
    /// Present while the kernel has the ways to all peers, as they were after that many changes to the Nodes.
    followed: Option<(Claims, u64)>,
    refused: BTreeSet<String>,
    /// The Node's version after our last patch, which may be sent again before the watch has shown it.
    announced: String,
}

impl Overlay {
    pub fn new(clients: SharedClients) -> Self {
        Self {
            clients,
            sources: None,
            watched: None,
            followed: None,
            refused: BTreeSet::new(),
            announced: String::new(),
        }
    }

    /// Takes in each change to the Nodes that affects one peer alone, and returns when all must be looked at again.
    async fn follow(&mut self) {
        let Some((NodeWatch { known: nodes, failure }, events)) = &mut self.sources else { return pending().await };
        loop {
            let kernel = async {
                match self.watched.as_deref() {
                    Some((end, input)) => events.changed(end, input.overlay.pods).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                Ok(()) = nodes.changed() => {}
                Ok(()) = failure.changed() => return,
                () = kernel => return Events::settle().await,
            }
            let (Some(watched), Some((claims, seen))) = (&self.watched, &mut self.followed) else { return };
            while nodes.borrow().as_ref().is_ok_and(|nodes| nodes.changes() > *seen) {
                let change = nodes.borrow().as_ref().ok().and_then(|nodes| nodes.change_after(*seen).cloned());
                let (end, Input { name, overlay }) = &**watched;
                let Some(peer_change) = change.and_then(|change| change.peer_change(claims, name, overlay)) else {
                    return;
                };
                *seen += 1;
                if peer_change.before == peer_change.after {
                    continue;
                }
                let watched = watched.clone();
                let shifted = spawn_blocking(move || {
                    overlay::peer_change(&watched.1.overlay, &watched.0, &peer_change, &|change| info!("{change}"))
                        .map(|()| peer_change)
                });
                // The look meets a failure again, and reports it.
                if !matches!(shifted.await, Ok(Ok(peer_change)) if events.only_echo(&peer_change, end, overlay.pods)) {
                    return;
                }
            }
        }
    }

    async fn announce(&mut self, name: &str, patch: Value) -> Result<()> {
        let client = self.clients.get()?.as_node.clone();
        let request = Request::new(NODES).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
        let answer = timeout(PATCH_TIMEOUT, client.request::<Value>(request)).await;
        let node = answer.context("cannot annotate the Node")?.asking("annotate the Node")?;
        if std::mem::replace(&mut self.announced, metadata(&node, "resourceVersion")?) != self.announced {
            info!("announced the overlay's address on the Node");
        }
        Ok(())
    }
}

impl Reconciler for Overlay {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "connecting the overlay";
    /// At the longest. `nudged` ends the pause sooner in a smaller cluster.
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, input: &Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let (NodeWatch { known: nodes, failure }, events) = match &mut self.sources {
            Some(sources) => sources,
            none => {
                let events = Events::subscribe()?;
                none.insert((node_watch::follow(self.clients.clone()), events))
            }
        };
        events.forget();
        let failure = failure.borrow_and_update().clone();
        let known = (nodes.borrow_and_update().as_ref().map_err(String::clone)).map(|nodes| {
            (peers(nodes.all(), &input.name, &input.overlay), nodes.all().get(&input.name).cloned(), nodes.changes())
        });
        let sound = known.as_ref().ok().map(|(peers, ..)| peers.sound.clone());

        let wanted = input.overlay.clone();
        // After a failure the pause is kept, or our own attempts would wake us.
        self.watched = None;
        self.followed = None;
        let ensured = spawn_blocking(move || overlay::ensure(&wanted, sound, &|change| info!("{change}")));
        let Ensured { end, rest } = ensured.await??;
        self.watched = rest.is_ok().then(|| Arc::new((end.clone(), input.clone())));

        // One refused route or a full /run must not hide this node from all its peers.
        let announced = async {
            let (peers, own, changes) = known.map_err(Awaiting)?;
            peers.refused.difference(&self.refused).for_each(|reason| warn!("{reason}"));
            self.refused = peers.refused;
            let own = own.ok_or(Awaiting("waiting for the Node object".into()))?;
            if let Some(patch) = own.patch(&input.overlay, end.address) {
                self.announce(&input.name, patch).await?;
            }
            self.followed = Some((peers.claims, changes));
            Ok::<(), Fault>(())
        }
        .await;
        rest?;
        announced?;
        failure.map_or(Ok(()), |why| Err(anyhow!("the routes to other nodes may be out of date: {why}").into()))
    }

    /// However this ends, a run follows, which looks at everything.
    async fn nudged(&mut self) {
        let known = self.sources.as_ref().and_then(|(nodes, _)| Some(nodes.known.borrow().as_ref().ok()?.all().len()));
        tokio::select! {
            () = self.follow() => {}
            () = sleep(look_every(known.unwrap_or(0))) => {}
        }
    }
}
