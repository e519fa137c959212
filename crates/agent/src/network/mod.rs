//! Keeps the CNI plugins and the host's side of the pod network in place.

pub mod node_watch;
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

const HOST_PORT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, PartialEq)]
pub struct Input {
    wanted: DesiredNetwork,
    assets: AssetSet,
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
    /// Absent after a failure, whose pause must be kept, and with another provider.
    events: Option<RuleEvents>,
    follows_pods: bool,
}

impl Network {
    pub fn new(layout: Layout) -> Self {
        Self { layout, network: Arc::default(), events: None, follows_pods: false }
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
        // Without events the rules are still looked at now and then.
        let events = self.events.take().or_else(|| RuleEvents::subscribe().ok());
        let ensure = move || {
            cni::ensure_plugins(&layout, &assets)?.iter().for_each(|change| info!("{change}"));
            network.ensure(&wanted)?.iter().for_each(|change| info!("{change}"));
            anyhow::Ok(())
        };
        spawn_blocking(ensure).await??;
        self.events = wanted.routed_range().and(events);
        self.follows_pods = input.forwards_host_ports;
        Ok(())
    }

    async fn nudged(&mut self) {
        let Some(events) = &self.events else { return pending().await };
        let pods = async {
            sleep(HOST_PORT_PAUSE).await;
            while !self.network.lock().await.host_ports.is_stale() {
                sleep(HOST_PORT_PAUSE).await;
            }
        };
        tokio::select! {
            () = events.changed() => {}
            () = pods, if self.follows_pods => {}
        }
    }
}
