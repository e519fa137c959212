//! Inputs of the reconcilers that work for the whole cluster. Every serving controller runs each of them.
//!
//! They differ in how they keep out of each other's way. The leader's duties run under one lease, and each add-on under
//! its own. The built-in objects, the volume provisioner and the spreading of CoreDNS take none.

use evenkeel_api::status::Progress;

use super::Reconcilers;
use crate::node::local::Local;

impl Reconcilers {
    /// `dns_image` is known once the node has its binaries and images.
    pub(super) fn set_cluster_duty_inputs(
        &mut self,
        local: &Local,
        has_etcd: bool,
        has_api: bool,
        dns_image: Option<&str>,
    ) {
        let is_serving = local.node.serves() && local.node.cluster.membership_view.is_some();
        let leader = self.leader.set_input((is_serving && has_etcd).then_some(()));
        if leader.done().is_some()
            && let Some(fault) = self.cluster_store.faults().first()
        {
            self.leader.condition.set(Progress::Retrying(fault));
        }

        self.set_content_inputs(local, is_serving && has_etcd);
        self.set_objects_input(local, is_serving && has_api);
        self.has_bound_admins |= is_serving && self.objects.condition.get().done().is_some();

        // It waits for nothing, because a node that has booted lets no pod connect until it has been answered.
        self.policy_feed.set_input(local.node.serves().then_some(()));

        let may_use_api = is_serving && has_api && self.has_bound_admins;
        self.provisioner.set_input((may_use_api && dns_image.is_some()).then_some(()));
        self.dns_rebalance.set_input((may_use_api && !local.node.cluster.is_alone()).then_some(()));
        self.set_addon_inputs(local, if may_use_api { dns_image } else { None });
    }

    fn set_objects_input(&mut self, local: &Local, can_work: bool) {
        // Controllers of two generations would undo each other's work.
        if !local.node.serves() || !local.node.is_on_settled() {
            return self.objects.skip();
        }
        let revision = local.node.cluster.membership_view.as_ref().map(|view| view.revision);
        let serial = if can_work { local.applied.as_ref().map(|applied| applied.generation.serial) } else { None };
        match self.objects.set_input(serial.zip(revision)) {
            // Each step of another node's join changes the membership, and that must not make this one look unhealthy.
            Progress::Working(_) if self.objects_applied_for == serial => {
                self.objects.condition.set(Progress::Done(()))
            }
            Progress::Done(()) => self.objects_applied_for = serial,
            _ => self.objects_applied_for = None,
        }
    }
}
