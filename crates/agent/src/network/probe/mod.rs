//! Keeps testing that a pod on this node reaches a Service, cluster DNS and pods on other nodes, and they reach it.

mod flows;
mod paths;
mod services;
mod trace;

use std::{
    collections::BTreeMap,
    future::pending,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::Router;
use evenkeel_api::network_probe::ProbeEndpoint;
use evenkeel_config::IpFamily;
use evenkeel_host::probe::{Attached, Attachment};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{
    kubernetes::node_object::is_unreachable,
    network::{
        overlay::Overlay,
        probe::{
            self, INTERVAL,
            faults::{self, DnsTarget, PathVerdict, ProbeFault},
            peers::{ProbedNodes, Rotation},
        },
    },
};
use futures::future::{OptionFuture, join_all};
use ipnet::IpNet;
use serde::de::IgnoredAny;
use tokio::{
    join,
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::debug;

use self::paths::{Probe, Responder};
use crate::{
    clients::{
        SharedClients,
        kube_api::{self, patch_as},
        node_watch::{NodeCache, NodeSubscription},
    },
    runtime::reconciler::{Fault, KnownFault, Reconciler, Report},
};

const BETWEEN_FAILED_ROUNDS: Duration = Duration::from_millis(250);
/// The verification's pod brings the bridge. Attaching while that pod starts saves `up` and `join` the time.
const WHILE_AWAITING_BRIDGE: Duration = Duration::from_millis(200);
const PATCH_TIMEOUT: Duration = Duration::from_secs(2);
/// While the same fault lasts. Each trace runs `nft` three times.
const TRACE_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq)]
pub struct Input {
    pub identity: Identity,
    /// Each is absent while another condition says why it cannot work.
    pub api_service: Option<IpAddr>,
    pub dns: Option<DnsTarget>,
    /// When this changes a round begins at once, and the node is not healthy before one has passed. So a change is
    /// confirmed only by a round that began after its verification, and never waits for the interval.
    pub is_verified: bool,
}

#[derive(Clone, PartialEq)]
pub struct Identity {
    pub name: String,
    pub overlay: Overlay,
    pub key: NodeKey,
    pub node_api: SocketAddr,
}

impl Identity {
    /// Absent until the Nodes have been listed.
    fn look<T>(
        &self,
        nodes: &watch::Receiver<Result<NodeCache, String>>,
        family: IpFamily,
        look: impl FnOnce(&ProbedNodes) -> T,
    ) -> Option<T> {
        let cache = nodes.borrow();
        let NodeCache { announcements, schedulability, .. } = cache.as_ref().ok()?;
        let announcements = announcements.all();
        let is_off = |name: &str| schedulability.get(name).is_some_and(is_unreachable);
        Some(look(&ProbedNodes {
            announcements,
            is_off: &is_off,
            own_name: &self.name,
            overlay: &self.overlay,
            family,
        }))
    }
}

pub struct NetworkProbe {
    clients: SharedClients,
    /// Absent with another provider, so that such a node watches nothing.
    nodes: Option<NodeSubscription>,
    attachment: Option<(Arc<Attachment>, Responder)>,
    /// Other nodes' tests are answered with it even while the reconciler is paused.
    probe: watch::Sender<Vec<Arc<Probe>>>,
    rotations: BTreeMap<IpFamily, Rotation>,
    api_service_failing_since: Option<Instant>,
    /// Counted from the start of a round, so that a peer that is off does not stretch the interval.
    next_round: Option<Instant>,
    failure: Option<ConfirmedFailure>,
}

struct ConfirmedFailure {
    input: Input,
    faults: Vec<ProbeFault>,
    dropped_by: Option<String>,
    traced_at: Instant,
}

/// The probe in each family with the primary one first, or the reason why there is none if that deserves a warning.
type Prepared = Result<Vec<Arc<Probe>>, Option<String>>;

impl NetworkProbe {
    pub fn new(clients: SharedClients) -> Self {
        Self {
            clients,
            nodes: None,
            attachment: None,
            probe: watch::Sender::default(),
            rotations: BTreeMap::new(),
            api_service_failing_since: None,
            next_round: None,
            failure: None,
        }
    }

    pub fn router(&self) -> Router {
        paths::router(self.probe.subscribe())
    }

    /// Attaches the probe if it can, and has the Node say where it is.
    async fn prepare(&mut self, identity: &Identity) -> Prepared {
        if self.nodes.is_none() {
            // An earlier agent may have been killed during a trace.
            tokio::spawn(trace::remove_table());
        }
        let nodes = self.nodes.get_or_insert_with(|| self.clients.node_watch.subscribe()).cache.clone();
        // Pods may well work although the probe cannot be set up, so that is no reason to be unhealthy.
        let prepared = self.attach(identity, &nodes).await.unwrap_or_else(|error| Err(Some(format!("{error:#}"))));
        if prepared.is_err() {
            self.attachment = None;
        }
        self.probe.send_replace(prepared.clone().unwrap_or_default());
        let endpoint = prepared.iter().flatten().next().map(|probe| &probe.endpoint);
        let family = IpFamily::of_range(identity.overlay.subnet);
        if let Some(patch) = identity.look(&nodes, family, |nodes| nodes.patch(endpoint)).flatten()
            && let Ok(clients) = self.clients.get()
        {
            let api = kube_api::nodes(&clients.as_node);
            // Until a later round succeeds in this, the other nodes decline to judge their paths to this one.
            let patched = timeout(PATCH_TIMEOUT, patch_as::<IgnoredAny>(&api, &identity.name, patch)).await;
            debug!(?patched, "announced the probe on the Node");
        }
        prepared
    }

    async fn attach(
        &mut self,
        identity: &Identity,
        nodes: &watch::Receiver<Result<NodeCache, String>>,
    ) -> Result<Prepared> {
        let overlay = identity.overlay.clone();
        let current = self.attachment.as_ref().map(|(attachment, _)| attachment.clone());
        let attachment = match spawn_blocking(move || evenkeel_host::probe::ensure(&overlay, current)).await?? {
            Attached::Yes(attachment) => attachment,
            Attached::NoBridge => return Ok(Err(None)),
            Attached::NoFreeAddress(subnet) => {
                return Ok(Err(Some(format!("the pod subnet {subnet} has no address to spare"))));
            }
        };
        if self.attachment.as_ref().is_none_or(|(current, _)| !Arc::ptr_eq(current, &attachment)) {
            self.attachment = Some((attachment.clone(), Responder::start(&attachment, self.probe.subscribe())?));
        }
        let published = self.probe.borrow().clone();
        let is_current =
            |probe: &Arc<Probe>| Arc::ptr_eq(&probe.attachment, &attachment) && probe.identity == *identity;
        if published.first().is_some_and(is_current) {
            return Ok(Ok(published));
        }
        let mut addresses = attachment.addresses.iter().map(IpNet::addr);
        let endpoint = ProbeEndpoint {
            address: addresses.next().context("the probe has no address")?,
            secondary_address: addresses.next(),
            mtu: u16::try_from(attachment.mtu)?,
            node_api: identity.node_api,
            key: identity.key.digest()?,
        };
        let in_family = |&address: &IpNet| {
            let (identity, attachment, endpoint) = (identity.clone(), attachment.clone(), endpoint.clone());
            Arc::new(Probe { address, identity, attachment, endpoint, nodes: nodes.clone() })
        };
        Ok(Ok(attachment.addresses.iter().map(in_family).collect()))
    }

    /// Runs each test once, and returns this node's faults. That of a path comes first, as it may explain the others.
    async fn round(&mut self, input: &Input, probes: &[Arc<Probe>]) -> Vec<ProbeFault> {
        let Some(primary) = probes.first() else { return Vec::new() };
        let mut peers = Vec::new();
        for probe in probes {
            let rotation = self.rotations.entry(probe.family()).or_default();
            peers.push(probe.look(|nodes| rotation.next_peers(nodes)).unwrap_or_default());
        }
        let failing_since = &mut self.api_service_failing_since;
        let api =
            input.api_service.map(|address| services::api_fault(primary.pod(), address, &self.clients, failing_since));
        let dns = input.dns.as_ref().map(|target| services::dns_fault(primary.pod(), target));
        let secondary = probes.get(1);
        let from_host = secondary.map(|probe| probe.fault_from_host());
        let mut paths = Vec::new();
        for (probe, peers) in probes.iter().zip(&peers) {
            paths.push(join_all(peers.iter().map(|peer| probe.test(peer))));
        }
        let (verdicts, api, dns, from_host) =
            join!(join_all(paths), OptionFuture::from(api), OptionFuture::from(dns), OptionFuture::from(from_host));
        let dns = dns.flatten();
        let mut path_faults = Vec::new();
        for ((probe, peers), verdicts) in probes.iter().zip(&peers).zip(verdicts) {
            self.rotations.entry(probe.family()).or_default().record(peers, &verdicts);
            path_faults.push(peers.iter().zip(verdicts).find_map(|(peer, verdict)| match verdict {
                PathVerdict::OwnFault(fault) if fault.is_of_dns_alone() && dns.is_some() => None,
                PathVerdict::OwnFault(fault) => Some(fault.describe(&peer.name, probe.mtu_with(peer))),
                _ => None,
            }));
        }
        let mut path_faults = path_faults.into_iter();
        let of_primary = path_faults.next().flatten();
        let of_secondary = from_host.flatten().or(path_faults.next().flatten()).zip(secondary);
        // One tunnel carries both families, so a fault of the first would mostly be told twice.
        let path = of_primary.or(of_secondary.map(|(fault, probe)| fault.in_family(probe.family())));
        [path, api.flatten(), dns].into_iter().flatten().collect()
    }

    /// Returns the reason for confirmed faults, with the rule that causes them if a trace finds one.
    async fn explain(&mut self, input: &Input, probes: &[Arc<Probe>], faults: Vec<ProbeFault>) -> ProbeFault {
        if let Some(known) = &self.failure
            && known.faults == faults
            && known.traced_at.elapsed() < TRACE_EVERY
        {
            return faults::join(&faults, known.dropped_by.as_deref());
        }
        let addresses = Vec::from_iter(probes.iter().map(|probe| probe.address.addr()));
        let table = probe::trace::table(&addresses, input.api_service, input.identity.overlay.vxlan.port);
        let keep_sending = async {
            loop {
                self.round(input, probes).await;
                sleep(BETWEEN_FAILED_ROUNDS).await;
            }
        };
        let dropped_by = tokio::select! {
            dropped_by = trace::first_drop(table) => dropped_by,
            never = keep_sending => never,
        };
        let reason = faults::join(&faults, dropped_by.as_deref());
        self.failure = Some(ConfirmedFailure { input: input.clone(), faults, dropped_by, traced_at: Instant::now() });
        reason
    }

    async fn turn_off(&mut self) -> Result<()> {
        self.probe.send_replace(Vec::new());
        self.attachment = None;
        self.nodes = None;
        self.next_round = None;
        spawn_blocking(evenkeel_host::probe::remove).await?
    }
}

impl Reconciler for NetworkProbe {
    /// Absent with `provider: none` or `probe: false`.
    type Input = Option<Input>;
    /// A warning, if nothing could be tested.
    type Output = Option<String>;
    const DOING: &'static str = "testing the pod network";
    /// While it is turned off. Otherwise `nudged` ends the pause.
    const EVERY: Duration = Duration::from_secs(3600);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    /// Ends when a round passes or a fault is confirmed. Until then `status` shows the last result, and commands wait.
    async fn run(&mut self, input: &Option<Input>, _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let Some(input) = input else {
            self.turn_off().await?;
            return Ok(None);
        };
        self.failure.take_if(|failure| failure.input != *input);
        let began = Instant::now();
        let mut failed_rounds = 0;
        loop {
            self.next_round = Some(Instant::now() + INTERVAL);
            let probes = match self.prepare(&input.identity).await {
                Ok(probes) => probes,
                Err(why) => {
                    self.failure = None;
                    if why.is_none() && !input.is_verified {
                        self.next_round = Some(Instant::now() + WHILE_AWAITING_BRIDGE);
                    }
                    return Ok(why.map(|why| format!("the pod network is not tested on this node: {why}")));
                }
            };
            let faults = self.round(input, &probes).await;
            if faults.is_empty() {
                self.failure = None;
                return Ok(None);
            }
            debug!(?faults, "a round of the network probe has failed");
            failed_rounds += 1;
            if self.failure.is_some() || probe::is_confirmed(failed_rounds, began.elapsed()) {
                let ProbeFault { kind, message } = self.explain(input, &probes, faults).await;
                return Err(KnownFault { kind, message }.into());
            }
            sleep(BETWEEN_FAILED_ROUNDS).await;
        }
    }

    async fn nudged(&mut self) {
        match self.next_round {
            Some(due) => sleep_until(due).await,
            None => pending().await,
        }
    }
}
