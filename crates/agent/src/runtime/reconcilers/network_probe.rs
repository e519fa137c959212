//! The input of the continuous test of the pod network.

use evenkeel_config::Component;
use evenkeel_plan::{
    network::{
        probe::{self, faults::DnsTarget},
        ranges::api_service_name,
    },
    node::stages::NodeProgress,
};

use super::Reconcilers;
use crate::{
    components::supervisor::Supervisor,
    network::{
        overlay,
        probe::{Identity, Input},
    },
    node::local::{Applied, Local},
};

impl Reconcilers {
    /// Call after `verify`. In the next pass would be too late: the node would be healthy for one pass, untested.
    ///
    /// Returns what the node is to store as `passes_network_probe`.
    pub fn probe_network(&self, local: &Local, supervisor: &Supervisor, progress: &NodeProgress) -> bool {
        if probe::is_skipped(&local.node) {
            self.network_probe.skip();
            return local.node.passes_network_probe;
        }
        let is_set_up = progress.network.done().is_some()
            && self.overlay.condition.get().done().is_some()
            && self.network_policy_sync.get().done().is_some();
        let is_verified = self.verification.condition.get().done().is_some();
        let applied = local.applied_in_cluster().filter(|_| is_set_up);
        let input = applied.map(|applied| input(local, applied, supervisor, progress, is_verified));
        let found = self.network_probe.set_input(input).bare();
        probe::passes(&local.node, &found, is_verified && progress.dns().done().is_some())
    }
}

fn input(
    local: &Local,
    applied: &Applied,
    supervisor: &Supervisor,
    progress: &NodeProgress,
    is_verified: bool,
) -> Option<Input> {
    if !applied.generation.config.cluster.network.probe {
        return None;
    }
    let node = &local.node;
    let overlay::Input { name, overlay } = overlay::Input::of(node, applied)?;
    let identity = Identity { name, overlay, key: node.key.clone(), node_api: node.own_node_api() };
    let ranges = &applied.ranges;
    let registered = progress.registered().filter(|_| supervisor.is_healthy(Component::KubeProxy));
    let has_dns = registered.is_some_and(probe::dns_policies::is_tested);
    let dns = has_dns.then(|| DnsTarget {
        server: ranges.dns_service(),
        name: api_service_name(&applied.generation.config.cluster),
        address: ranges.api_service(),
    });
    Some(Input { identity, api_service: registered.map(|_| ranges.api_service()), dns, is_verified })
}
