//! The loop's part in keeping a copy of a node, or a node from the past, from doing harm.

use evenkeel_api::status::Progress;
use evenkeel_plan::membership::duplicate;
use tracing::{info, warn};

use super::NodeLoop;
use evenkeel_plan::recovery::outdated;
use evenkeel_plan::rollout::following;

impl NodeLoop {
    /// Stores what the safeguards have found, before anything is rendered or started.
    pub(super) fn heed_safeguards(&mut self) {
        let original = self.registry.cluster.safeguards.original();
        self.local.address.is_vacant = original == Progress::Done(None);
        if let Progress::Done(Some(place)) = original {
            let failure = duplicate::diagnosis(&self.local.node.identity.name, place);
            if self.store(|node| node.cluster.stay_out_as_duplicate(failure.clone())) {
                warn!("{}", failure.message);
            }
        }
        if self.registry.cluster.safeguards.new_epoch() == Progress::Done(()) {
            self.refreshed = None;
        }
        self.keep_up_with_the_record();
    }

    fn keep_up_with_the_record(&mut self) {
        let Some(settled) = self.registry.cluster.safeguards.settled() else { return };
        if outdated::has_no_way_back(&self.local.node, &settled) && self.store(following::pass_point_of_no_return) {
            info!("the cluster has left this node's former versions behind: there is no way back");
        }
        let Some(secrets) = self.local.secrets.as_ref().filter(|_| settled.keys.is_some()) else { return };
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
            self.registry.cluster.safeguards.forget_record();
        }
    }
}
