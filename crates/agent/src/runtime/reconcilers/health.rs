//! Inputs of the reconcilers that keep measuring the node's disks, pressure and pods.

use evenkeel_api::{node_object::Readiness, status::Progress};
use evenkeel_config::Component;
use evenkeel_plan::node::stages::NodeProgress;

use super::Reconcilers;
use crate::{components::supervisor::Supervisor, node::local::Local};

impl Reconcilers {
    pub fn set_health_inputs(&self, local: &Local, supervisor: &Supervisor, node: &NodeProgress) {
        self.disks.set_input(Some((local.layout.clone(), local.etcd_directories().into_values().collect())));

        self.pressure.set(match node.registered() {
            Some(node) => node.pressure.clone().map_or(Progress::Done(()), Progress::Retrying),
            None => Progress::Pending,
        });

        // On a node that is not Ready, or lacks one of these processes, stuck pods are only a symptom.
        let is_ready = node.registered().is_some_and(|node| node.readiness == Readiness::Ready);
        let input = match [Component::Kubelet, Component::Containerd].map(|process| supervisor.healthy_pid(process)) {
            [Some(kubelet), Some(containerd)] if is_ready => {
                Some((local.node.identity.name.clone(), kubelet, containerd))
            }
            _ => None,
        };
        if let Some(fault) = self.stuck_pods.set_input(input).done().and_then(|findings| findings.fault.clone()) {
            self.stuck_pods.condition.set(Progress::Retrying(fault));
        }
    }

    pub fn pod_warnings(&self) -> Vec<String> {
        self.stuck_pods.progress().done().map(|findings| findings.warnings.clone()).unwrap_or_default()
    }
}
