//! The loop's part in keeping a cloned node, or one that was reverted to a snapshot, from doing harm.

use evenkeel_api::status::Progress;
use evenkeel_plan::{membership::duplicate, recovery::outdated, rollout::following};
use tracing::{info, warn};

use super::NodeLoop;

impl NodeLoop {
    /// Stores what the safeguards have found, before anything is rendered or started.
    pub(super) fn store_safeguard_findings(&mut self) {
        let original = self.reconcilers.original_node();
        self.local.address.is_vacant = original == Progress::Done(None);
        if let Progress::Done(Some(address)) = original {
            let failure = duplicate::diagnosis(&self.local.node.identity.name, address);
            if self.store(|node| node.cluster.stay_out_as_duplicate(failure.clone())) {
                warn!("{}", failure.message);
            }
        }
        if self.reconcilers.has_stored_new_epoch() {
            self.schedule.request_refresh();
        }
        self.catch_up_with_record();
    }

    fn catch_up_with_record(&mut self) {
        let Some(settled) = self.reconcilers.settled_in_record() else { return };
        if outdated::has_no_way_back(&self.local.node, &settled) && self.store(following::pass_point_of_no_return) {
            info!("the cluster has left this node's former versions behind: there is no way back");
        }
        let (Some(secrets), Some(_)) = (&self.local.secrets, &settled.keys) else { return };
        let in_use = secrets.at_rest.clone();
        let mut after = self.local.node.clone();
        outdated::adopt_keys(&mut after, &settled, &in_use);
        if after == self.local.node {
            return;
        }
        if self.store(|node| outdated::adopt_keys(node, &settled, &in_use)) {
            warn!("this node had a key for Secrets that the cluster has retired, and has taken up the cluster's");
        } else {
            // A full disk must not let the API server start with the retired key.
            self.reconcilers.safeguards.forget_record();
        }
    }
}
