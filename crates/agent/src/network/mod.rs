//! Keeps the CNI plugins and the host's side of the pod network in place.

pub mod cni_config;
pub mod dns_relay;
pub mod firewall;
pub mod guard;
pub mod overlay;
pub mod policy;
pub mod probe;
pub mod routing;

use std::{future::pending, net::IpAddr, sync::Arc, time::Duration};

use evenkeel_api::{assets::AssetSet, layout::Layout, node_state::NodeState};
use evenkeel_host::{
    attachments, claims, cni,
    netlink::events::{BridgeEvents, RuleEvents},
    network::{Changed, PodNetwork},
};
use evenkeel_plan::{
    network::{DesiredNetwork, node_subnets, ranges::Ranges},
    node::repairs::Repair,
};
use ipnet::IpNet;
use tokio::{sync::Mutex, task::spawn_blocking};
use tracing::info;

use crate::{
    node::{local::Applied, repairs},
    runtime::reconciler::{Fault, Reconciler, Report},
};

#[derive(Clone, PartialEq)]
pub struct Input {
    wanted: DesiredNetwork,
    ranges: Ranges,
    addresses: Vec<IpAddr>,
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
            pod_ranges: applied.ranges.pod_ranges(),
            node_subnets: node_subnets(&applied.ranges, &node.pod_subnets()),
        };
        let forwards_host_ports = !wanted.routed_ranges().is_empty() && !applied.platform.iptables;
        Self {
            wanted,
            ranges: applied.ranges.clone(),
            addresses: node.identity.addresses(),
            assets: applied.assets.clone(),
            forwards_host_ports,
        }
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
    subnets: Vec<IpNet>,
    /// Present while we alone forward host ports.
    pods: Option<attachments::Changes>,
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
        let Input { wanted, ranges, addresses, assets, forwards_host_ports } = input.clone();
        let (events, pods, changed) = match self.watch.take() {
            Some(Watch { rules, links, changed, pods, .. }) => (Some((rules, links)), pods, changed),
            // Without events, all is checked periodically.
            None => {
                let events = RuleEvents::subscribe().ok().zip(BridgeEvents::subscribe().ok());
                (events, None, Changed { rules: true, links: true })
            }
        };
        let mut pods = forwards_host_ports.then(|| pods.unwrap_or_default());
        if let Some(pods) = &mut pods {
            pods.arm();
        }
        let plugin_repair = (self.installed.take().as_ref() == Some(&assets)).then_some(Repair::File);
        let ensure = move || {
            for change in cni::ensure_plugins(&layout, &assets)? {
                log(plugin_repair, change);
            }
            // First, so that `reset` knows the settings as they were before a new family changed them.
            claims::add_ranges(&layout, &ranges)?;
            network.ensure(&wanted, &addresses, changed, &log)?;
            anyhow::Ok(assets)
        };
        self.installed = Some(spawn_blocking(ensure).await??);
        if let Some((rules, links)) = events
            && !input.wanted.routed_ranges().is_empty()
        {
            let changed = Changed { rules: false, links: false };
            self.watch = Some(Watch { rules, links, changed, subnets: input.wanted.node_subnets.clone(), pods });
        }
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(Watch { rules, links, changed, subnets, pods }) = &mut self.watch else {
            return pending().await;
        };
        let rules_changed = async {
            rules.first_change().await;
            changed.rules = true;
            rules.settle().await;
        };
        let links_changed = async {
            links.first_change(subnets).await;
            changed.links = true;
            links.settle().await;
        };
        let host_ports_changed = async {
            match pods {
                Some(pods) => pods.next().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = rules_changed => {}
            () = links_changed => {}
            () = host_ports_changed => {}
        }
    }
}
