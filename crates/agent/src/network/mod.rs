//! Keeps the CNI plugins and the host's side of the pod network in place.

pub mod cni_config;
pub mod dns_relay;
pub mod firewall;
pub mod overlay;
pub mod probe;
pub mod routing;

use std::{future::pending, net::Ipv4Addr, sync::Arc, time::Duration};

use evenkeel_api::{assets::AssetSet, layout::Layout, node_state::NodeState};
use evenkeel_host::{
    cni,
    netlink::events::{BridgeEvents, RuleEvents},
    network::{Changed, PodNetwork},
};
use evenkeel_plan::{network::DesiredNetwork, node::repairs::Repair};
use ipnet::Ipv4Net;
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};
use tracing::info;

use crate::{
    node::{local::Applied, repairs},
    runtime::reconciler::{Fault, Reconciler, Report},
};

const HOST_PORT_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, PartialEq)]
pub struct Input {
    wanted: DesiredNetwork,
    address: Ipv4Addr,
    assets: AssetSet,
    /// No portmap forwards a new pod's host ports, so they cannot wait for the next run.
    forwards_host_ports: bool,
}

impl Input {
    pub fn of(node: &NodeState, applied: &Applied) -> Self {
        let network = &applied.generation.config.cluster.network;
        let wanted = DesiredNetwork {
            provider: network.provider,
            vxlan: network.vxlan,
            pod_cidr: applied.ranges.pods,
            node_subnet: node.pod_subnet,
        };
        let forwards_host_ports = wanted.routed_range().is_some() && !applied.platform.iptables;
        Self { wanted, address: node.identity.address, assets: applied.assets.clone(), forwards_host_ports }
    }
}

pub struct Network {
    layout: Layout,
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    network: Arc<Mutex<PodNetwork>>,
    /// Absent with another provider, and after a failure, so that events cannot cut the backoff short.
    watch: Option<Watch>,
    /// Those whose CNI plugins were last in place.
    installed: Option<AssetSet>,
}

struct Watch {
    rules: RuleEvents,
    links: BridgeEvents,
    changed: Changed,
    subnet: Ipv4Net,
    forwards_host_ports: bool,
}

impl Network {
    pub fn new(layout: Layout) -> Self {
        Self { layout, network: Arc::default(), watch: None, installed: None }
    }
}

fn log(repair: Option<Repair>, change: String) {
    match repair {
        Some(repair) => repairs::report(repair, change),
        None => info!("{change}"),
    }
}

impl Reconciler for Network {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "setting up the pod network";
    const EVERY: Duration = Duration::from_secs(5);
    /// A flush is repaired in time even while something else keeps failing.
    const RETRIES_WITHIN: Duration = Duration::from_secs(4);

    async fn run(&mut self, input: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let mut network = self.network.clone().lock_owned().await;
        let layout = self.layout.clone();
        let Input { wanted, address, assets, forwards_host_ports } = input.clone();
        let (events, changed) = match self.watch.take() {
            Some(Watch { rules, links, changed, .. }) => (Some((rules, links)), changed),
            // Without events, all is checked periodically.
            None => {
                (RuleEvents::subscribe().ok().zip(BridgeEvents::subscribe().ok()), Changed { rules: true, links: true })
            }
        };
        let plugin_repair = (self.installed.take().as_ref() == Some(&assets)).then_some(Repair::File);
        let ensure = move || {
            for change in cni::ensure_plugins(&layout, &assets)? {
                log(plugin_repair, change);
            }
            network.ensure(&wanted, address, changed, &log)?;
            anyhow::Ok(assets)
        };
        self.installed = Some(spawn_blocking(ensure).await??);
        if let (Some((rules, links)), Some(_)) = (events, wanted.routed_range()) {
            let changed = Changed { rules: false, links: false };
            self.watch = Some(Watch { rules, links, changed, subnet: wanted.node_subnet, forwards_host_ports });
        }
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(Watch { rules, links, changed, subnet, forwards_host_ports }) = &mut self.watch else {
            return pending().await;
        };
        let rules_changed = async {
            rules.first_change().await;
            changed.rules = true;
            rules.settle().await;
        };
        let links_changed = async {
            links.first_change(*subnet).await;
            changed.links = true;
            links.settle().await;
        };
        let host_ports_changed = async {
            sleep(HOST_PORT_POLL_INTERVAL).await;
            while !self.network.lock().await.attachments.is_stale() {
                sleep(HOST_PORT_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            () = rules_changed => {}
            () = links_changed => {}
            () = host_ports_changed, if *forwards_host_ports => {}
        }
    }
}
