//! Stores what has become true of the node, and notices what has been lost.

use evenkeel_api::{node_object::Registered, node_state::local_etcd::DataVersions, status::Progress};
use evenkeel_config::Component;
use evenkeel_plan::{
    components::{failure, supervise::ObservedComponent, unknown_fields},
    etcd::local_members,
    kubernetes::node_object::REGISTERS_WITHIN,
    node::stages::NodeProgress,
};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{NodeLoop, wanted};

impl NodeLoop {
    pub(super) fn note_facts(&mut self, progress: &NodeProgress) {
        self.note_unknown_fields();
        self.note_bootstrap(progress);
        self.note_lost_etcd_data();
        self.note_etcd_members();
        if self.reconcilers.room_for_reservation(&self.local, &self.supervisor) == Progress::Done(None)
            && self.store(|node| node.reserves_memory = true)
        {
            info!("the pods leave room for it, so the node now reserves memory for its own processes");
        }
        self.note_point_of_no_return(progress);
        self.note_pod_subnets(progress);
        self.note_missing_node_object(progress);
        for (component, pid) in self.reconcilers.to_restart() {
            if pid.is_some() && self.supervisor.history(component).pid == pid {
                self.supervisor.ask_restart(component);
            }
        }
    }

    fn note_pod_subnets(&mut self, progress: &NodeProgress) {
        let Some(&Registered { pod_subnet: Some(primary), secondary_pod_subnet: secondary, .. }) =
            progress.registered()
        else {
            return;
        };
        let stored = &self.local.node;
        if (stored.pod_subnet, stored.secondary_pod_subnet) != (primary, secondary)
            && self.store(|node| (node.pod_subnet, node.secondary_pod_subnet) = (primary, secondary))
        {
            match secondary {
                Some(secondary) => info!("the node's pod subnets are now {primary} and {secondary}"),
                None => info!("the node's pod subnet is now {primary}"),
            }
        }
    }

    /// A generation that brings a field which its component ignores fails, as if it could not be rendered.
    fn note_unknown_fields(&mut self) {
        if !self.local.is_current() {
            return;
        }
        let verdict = unknown_fields::judge(&self.local.node, &self.supervisor.unknown_fields(&wanted(&self.local)));
        self.ignored_fields = verdict.warnings;
        if let Some(failure) = verdict.failure {
            self.reconcilers.files.set(Progress::Failed(failure));
        }
    }

    fn note_bootstrap(&mut self, progress: &NodeProgress) {
        if self.local.node.is_bootstrapped()
            || !self.local.is_current()
            || !self.observe_components(progress).get(&Component::Etcd).is_some_and(ObservedComponent::is_settled)
        {
            return;
        }
        let serial = self.local.node.generations.desired.serial;
        let is_stored = self.store(|node| {
            // A command may have stored another generation meanwhile.
            let desired = &node.generations.desired;
            node.etcd.bootstrapped =
                if desired.serial == serial { desired.assets.as_ref().and_then(DataVersions::of) } else { None };
            if node.is_bootstrapped() {
                node.etcd.local_members.entry(Component::Etcd).or_default().bootstrapped();
            }
        });
        if is_stored {
            info!("bootstrapped etcd");
        }
    }

    /// With other voters, the member is rebuilt from them.
    fn note_lost_etcd_data(&self) {
        if !self.supervisor.is_healthy(Component::Etcd)
            && !local_members::has_other_voters(&self.local.node)
            && self.local.etcd_data_is_lost(Component::Etcd)
        {
            self.reconcilers.files.set(Progress::Failed(failure::lost_etcd_data(&self.local.layout.etcd)));
        }
    }

    fn note_etcd_members(&mut self) {
        let findings = self.reconcilers.etcd_findings.clone();
        let mut after = self.local.node.clone();
        local_members::record_findings(&mut after, &findings);
        if after != self.local.node {
            self.store(|node| local_members::record_findings(node, &findings));
        }
        for member in Component::AUXILIARIES.into_iter().filter(|member| !self.supervisor.is_running(*member)) {
            if let Err(error) = self.local.clear_if_retired(member) {
                self.local.note_error(&error);
            }
        }
    }

    fn note_missing_node_object(&mut self, progress: &NodeProgress) {
        if progress.node_object != Progress::Done(None) || !self.supervisor.is_healthy(Component::Kubelet) {
            self.unregistered_since = Instant::now();
        } else if self.unregistered_since.elapsed() > REGISTERS_WITHIN {
            warn!("the Node is not registered, and a kubelet registers only when it starts");
            self.supervisor.ask_restart(Component::Kubelet);
            self.unregistered_since = Instant::now();
        }
    }
}
