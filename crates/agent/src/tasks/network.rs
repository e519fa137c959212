//! Keeps the CNI plugins and the host's side of the pod network in place.

use std::{sync::Arc, time::Duration};

use evenkeel_host::{cni, network::PodNetwork};
use evenkeel_plan::{assets::AssetSet, layout::Layout, network::Wanted, node_state::NodeState};
use tokio::{sync::Mutex, task::spawn_blocking};
use tracing::info;

use crate::{
    local::Applied,
    worker::{Fault, Report, Task},
};

#[derive(Clone, PartialEq)]
pub struct Input {
    wanted: Wanted,
    assets: AssetSet,
}

impl Input {
    pub fn of(node: &NodeState, applied: &Applied) -> Self {
        let provider = applied.generation.config.cluster.network.provider;
        let wanted = Wanted { provider, pod_cidr: applied.ranges.pods, node_subnet: node.pod_subnet };
        Self { wanted, assets: applied.assets.clone() }
    }
}

pub struct Network {
    layout: Layout,
    /// A run that is dropped goes on in its thread, and the next must wait for it.
    network: Arc<Mutex<PodNetwork>>,
}

impl Network {
    pub fn new(layout: Layout) -> Self {
        Self { layout, network: Arc::default() }
    }
}

impl Task for Network {
    type Input = Input;
    type Output = ();
    const DOING: &'static str = "setting up the pod network";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, input: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let (mut network, layout, Input { wanted, assets }) =
            (self.network.clone().lock_owned().await, self.layout.clone(), input.clone());
        let ensure = move || {
            cni::ensure_plugins(&layout, &assets)?.iter().for_each(|change| info!("{change}"));
            network.ensure(&wanted)?.iter().for_each(|change| info!("{change}"));
            anyhow::Ok(())
        };
        Ok(spawn_blocking(ensure).await??)
    }
}
