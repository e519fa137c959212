//! Keeps the CNI plugins and the host's side of the pod network in place.

pub mod firewall;
pub mod overlay;

use std::{future::pending, sync::Arc, time::Duration};

use evenkeel_api::{assets::AssetSet, layout::Layout, node_state::NodeState};
use evenkeel_host::{cni, netlink::events::RuleEvents, network::PodNetwork};
use evenkeel_plan::network::DesiredNetwork;
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};
use tracing::info;

use crate::{
    node::local::Applied,
    runtime::reconciler::{Fault, Reconciler, Report},
};

const HOST_PORT_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, PartialEq)]
pub struct Input {
    wanted: DesiredNetwork,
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
        Self { wanted, assets: applied.assets.clone(), forwards_host_ports }
    }
}

pub struct Network {
    layout: Layout,
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    network: Arc<Mutex<PodNetwork>>,
    /// Absent with another provider, and after a failure, so that events cannot cut the backoff short.
    events: Option<RuleEvents>,
    forwards_host_ports: bool,
}

impl Network {
    pub fn new(layout: Layout) -> Self {
        Self { layout, network: Arc::default(), events: None, forwards_host_ports: false }
    }
}

impl Reconciler for Network {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "setting up the pod network";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, input: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let mut network = self.network.clone().lock_owned().await;
        let layout = self.layout.clone();
        let Input { wanted, assets, .. } = input.clone();
        // Without events the rules are still checked periodically.
        let events = self.events.take().or_else(|| RuleEvents::subscribe().ok());
        let ensure = move || {
            for change in cni::ensure_plugins(&layout, &assets)? {
                info!("{change}");
            }
            for change in network.ensure(&wanted)? {
                info!("{change}");
            }
            anyhow::Ok(())
        };
        spawn_blocking(ensure).await??;
        if wanted.routed_range().is_some() {
            self.events = events;
        }
        self.forwards_host_ports = input.forwards_host_ports;
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(events) = &self.events else { return pending().await };
        let host_ports_changed = async {
            sleep(HOST_PORT_POLL_INTERVAL).await;
            while !self.network.lock().await.host_ports.is_stale() {
                sleep(HOST_PORT_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            () = events.changed() => {}
            () = host_ports_changed, if self.forwards_host_ports => {}
        }
    }
}
