//! Directs the tasks that get a node ready for the cluster's next generation, and clear up after the last.

use std::collections::BTreeSet;

use evenkeel_api::{
    assets::{AssetRequest, Source},
    diagnosis::Diagnosis,
    node_state::generations::Generation,
    rollout::messages::Assignment,
    status::Progress,
};
use evenkeel_config::Sha256;
use evenkeel_plan::rollout::following::Candidate;
use tokio::sync::watch;

use super::cluster_access;
use crate::{
    node::{
        assets::{self, Assets, Known},
        collect::Collect,
        fetch::BuiltIn,
        local::Local,
    },
    rollout::assignment::Assigned,
    runtime::reconciler::{Handle, Waker},
};
use evenkeel_plan::rollout::{following, node_rollback};

pub struct RolloutReconcilers {
    assignment: Handle<Assigned>,
    known: watch::Sender<Known>,
    staging: Handle<Assets>,
    collect: Handle<Collect>,
    worked_out: Option<WorkedOut>,
}

/// Working a candidate out renders the node twice, so it is not done at each pass.
struct WorkedOut {
    from: (u64, Option<Assignment>, Option<Generation>),
    candidate: Result<Candidate, Diagnosis>,
}

impl RolloutReconcilers {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let known = watch::Sender::default();
        Self {
            assignment: Handle::spawn(Assigned(local.controllers()), waker),
            staging: Handle::spawn(Assets::new(local.layout.store(), known.subscribe()), waker),
            collect: Handle::spawn(Collect(local.layout.store()), waker),
            worked_out: None,
            known,
        }
    }

    /// Done once the node could take the generation that it lacks with no other node's help.
    pub fn prepare(&mut self, local: &Local) -> Progress<Candidate> {
        let node = &local.node;
        let candidate = self.candidate(local);
        self.known
            .send_replace(Known { cluster: candidate.done().and_then(|_| cluster_access(node)), ..Known::default() });
        let input = candidate.done().map(|candidate| assets::Input {
            request: AssetRequest { source: Source::Cluster, ..candidate.generation.request.clone() },
            environment: node.fetch_environment.clone(),
            chosen: candidate.binaries.clone(),
        });
        let staged = self.staging.direct(input);
        candidate.and_then(|candidate| staged.and_then(|_| Progress::Done(candidate.clone())))
    }

    fn candidate(&mut self, local: &Local) -> Progress<Candidate> {
        let node = &local.node;
        let lacking = following::missing_generation(node).zip(node.cluster.goal());
        let asked = lacking.filter(|_| node_rollback::rollback_target(node).is_none());
        let assignment =
            self.assignment.direct(asked.map(|(ask, goal)| (ask, node.generations.desired.epoch, goal.attempt)));
        let from = match (lacking, assignment) {
            (None, _) => return Progress::Pending,
            (Some((ask, _)), _) if asked.is_none() => (ask.generation, None, node.generations.last_good.clone()),
            (Some((ask, _)), Progress::Done(assignment)) => {
                (ask.generation, Some(assignment), node.generations.last_good.clone())
            }
            (Some(_), waiting) => return waiting.and_then(|_| Progress::Pending),
        };
        self.worked_out.take_if(|known| known.from != from);
        let known = self
            .worked_out
            .get_or_insert_with(|| WorkedOut { candidate: following::candidate(node, from.1.as_ref()), from });
        known.candidate.clone().map_or_else(Progress::Failed, Progress::Done)
    }

    /// Gives the binaries that have been removed.
    pub fn collect(&self, local: &Local, images: Option<&BuiltIn>) -> BTreeSet<Sha256> {
        let unused = Some(following::unused_binaries(&local.node)).filter(|unused| !unused.is_empty());
        self.collect.direct(unused.zip(images.cloned())).done().cloned().unwrap_or_default()
    }
}
