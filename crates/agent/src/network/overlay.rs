//! Keeps the overlay's device and the routes to its peers in place, and announces this node to them.
//!
//! It runs whether or not the API answers, because that is when repairs are most needed.

use std::{cell::OnceCell, collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::node_state::NodeState;
use evenkeel_host::{
    netlink::events::Events,
    overlay::{self, End, Ensured},
};
use evenkeel_plan::{
    kubernetes::views::Object,
    network::{
        self,
        peer_changes::resync_interval,
        peers::{Announcement, Claims, Peer, Peers, peers},
    },
    node::repairs::Repair,
};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    clients::{
        RequestContext, SharedClients,
        kube_api::{self, patch_as},
        node_watch::{NodeCache, NodeSubscription},
    },
    node::{local::Applied, repairs},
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
        let overlay = network::overlay::Overlay::of(generation, ranges, node)?;
        Some(Self { name: node.identity.name.clone(), overlay })
    }
}

pub struct Overlay {
    clients: SharedClients,
    /// Absent until the first run, so that a node with another provider watches nothing.
    sources: Option<Sources>,
    /// Absent after a failure, or the kernel's events for our own attempts would cut the backoff short.
    applied: Option<Arc<AppliedOverlay>>,
    /// Present while the kernel has the routes to all peers.
    synced: Option<Synced>,
    refused: BTreeSet<String>,
    /// The Node's version after our last patch, which may be sent again before the watch has shown it.
    announced_version: Option<String>,
}

struct Sources {
    nodes: NodeSubscription,
    kernel: Events,
}

struct AppliedOverlay {
    end: End,
    input: Input,
}

struct Synced {
    claims: Claims,
    /// How many changes to the Nodes the routes reflect.
    changes: u64,
}

/// What one run takes from the cache of Nodes.
struct ObservedNodes {
    peers: Peers,
    own: Option<Announcement>,
    changes: u64,
}

impl Overlay {
    pub fn new(clients: SharedClients) -> Self {
        Self { clients, sources: None, applied: None, synced: None, refused: BTreeSet::new(), announced_version: None }
    }

    /// Applies each change to the Nodes that affects only one peer. Returns when a full resync is needed.
    async fn apply_peer_changes(&mut self) {
        let Some(Sources { nodes, kernel }) = &mut self.sources else { return pending().await };
        loop {
            let kernel_changed = async {
                match &self.applied {
                    Some(applied) => kernel.changed(&applied.end, &applied.input.overlay.pods).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                Ok(()) = nodes.cache.changed() => {}
                Ok(()) = nodes.failure.changed() => return,
                () = kernel_changed => return Events::settle().await,
            }
            let (Some(applied), Some(synced)) = (&self.applied, &mut self.synced) else { return };
            let Input { name, overlay } = &applied.input;
            loop {
                let change = match &*nodes.cache.borrow() {
                    Ok(NodeCache { announcements, .. }) if announcements.changes() > synced.changes => {
                        announcements.change_after(synced.changes).cloned()
                    }
                    _ => break,
                };
                let Some(change) = change.and_then(|change| change.peer_change(&mut synced.claims, name, overlay))
                else {
                    return;
                };
                synced.changes += 1;
                if change.before == change.after {
                    continue;
                }
                let target = applied.clone();
                let written = spawn_blocking(move || {
                    overlay::peer_change(&target.input.overlay, &target.end, &change, &log_change).map(|()| change)
                });
                // The resync meets a failure again, and reports it.
                let Ok(Ok(change)) = written.await else { return };
                if !kernel.only_echo(&change, &applied.end, &overlay.pods) {
                    return;
                }
            }
        }
    }

    /// Annotates this node's Node with its end of the overlay, unless it has that.
    async fn announce(&mut self, input: &Input, own: &Announcement, end: &End) -> Result<()> {
        let Some(patch) = own.patch_with_macs(&input.overlay, end.address, &end.underlay_macs()) else { return Ok(()) };
        let nodes = kube_api::nodes(&self.clients.get()?.as_node);
        let answer = timeout(PATCH_TIMEOUT, patch_as::<Object>(&nodes, &input.name, patch)).await;
        let node = answer.context("cannot annotate the Node")?.failed_to("annotate the Node")?;
        if self.announced_version.as_ref() != Some(&node.metadata.resource_version) {
            self.announced_version = Some(node.metadata.resource_version);
            info!("announced the overlay's address on the Node");
        }
        Ok(())
    }
}

fn log_change(change: String) {
    info!("{change}");
}

/// However many steps a repair takes, it is reported once.
fn ensure(wanted: &network::overlay::Overlay, peers: Option<Vec<Peer>>, is_repair: bool) -> Result<Ensured> {
    let first_step = OnceCell::new();
    let ensured = overlay::ensure(wanted, peers, &|step| {
        first_step.get_or_init(|| step.clone());
        log_change(step);
    });
    if is_repair && let Some(step) = first_step.get() {
        repairs::report(Repair::Network, format!("repaired the overlay, beginning with: {step}"));
    }
    ensured
}

impl Reconciler for Overlay {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "connecting the overlay";
    /// At the longest. `nudged` ends the pause sooner in a smaller cluster.
    const EVERY: Duration = Duration::from_secs(60);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, input: &Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let Sources { nodes, kernel } = match &mut self.sources {
            Some(sources) => sources,
            none => {
                let kernel = Events::subscribe()?;
                none.insert(Sources { nodes: self.clients.node_watch.subscribe(), kernel })
            }
        };
        kernel.forget();
        let watch_failure = nodes.failure.borrow_and_update().clone();
        let observed = match &*nodes.cache.borrow_and_update() {
            Ok(NodeCache { announcements, .. }) => Ok(ObservedNodes {
                peers: peers(announcements.all(), &input.name, &input.overlay),
                own: announcements.all().get(&input.name).cloned(),
                changes: announcements.changes(),
            }),
            Err(why) => Err(Awaiting(why.clone())),
        };
        let routable = observed.as_ref().ok().map(|observed| observed.peers.routable.clone());

        // With the same input and the same peers, there is nothing to do unless something else has changed the host.
        let has_same_peers = match (&observed, &self.synced) {
            (Ok(observed), Some(synced)) => observed.changes == synced.changes,
            (observed, _) => observed.is_err(),
        };
        let is_repair = has_same_peers && self.applied.as_ref().is_some_and(|applied| applied.input == *input);

        self.applied = None;
        self.synced = None;
        let wanted = input.overlay.clone();
        let Ensured { end, rest } = spawn_blocking(move || ensure(&wanted, routable, is_repair)).await??;
        if rest.is_ok() {
            self.applied = Some(Arc::new(AppliedOverlay { end: end.clone(), input: input.clone() }));
        }

        // This comes before `rest` is checked: one refused route or a full /run must not hide this node from its peers.
        let announced = async {
            let ObservedNodes { peers, own, changes } = observed?;
            for reason in peers.refused.difference(&self.refused) {
                warn!("{reason}");
            }
            self.refused = peers.refused;
            let own = own.ok_or(Awaiting("waiting for the Node object".into()))?;
            self.announce(input, &own, &end).await?;
            self.synced = Some(Synced { claims: peers.claims, changes });
            Ok::<(), Fault>(())
        }
        .await;
        rest?;
        announced?;
        match watch_failure {
            Some(why) => Err(anyhow!("the routes to other nodes may be out of date: {why}").into()),
            None => Ok(()),
        }
    }

    /// However this ends, a run follows, which is a full resync.
    async fn nudged(&mut self) {
        let node_count = match &self.sources {
            Some(sources) => sources.nodes.cache.borrow().as_ref().map_or(0, |cache| cache.announcements.all().len()),
            None => 0,
        };
        tokio::select! {
            () = self.apply_peer_changes() => {}
            () = sleep(resync_interval(node_count)) => {}
        }
    }
}
