//! Inputs of the reconcilers that prepare a node for the cluster's next generation, and clean up after the last.

use std::collections::BTreeSet;

use evenkeel_api::{
    assets::{AssetRequest, Source},
    diagnosis::Diagnosis,
    node_state::generations::Generation,
    rollout::messages::Assignment,
    status::Progress,
};
use evenkeel_config::Sha256;
use evenkeel_plan::rollout::following::{self, Candidate};

use super::{Reconcilers, node::cluster_access};
use crate::node::{
    assets::{self, Known},
    fetch::BuiltIn,
    local::Local,
};

/// Computing a candidate renders the node twice, so it is not done at each pass.
pub(super) struct CachedCandidate {
    key: CandidateKey,
    candidate: Result<Candidate, Diagnosis>,
}

#[derive(PartialEq)]
struct CandidateKey {
    generation: u64,
    /// Absent for a rollback, which needs nothing from the cluster.
    assignment: Option<Assignment>,
    last_good: Option<Generation>,
}

impl Reconcilers {
    /// Done once the node could apply the generation that it lacks with no other node's help.
    pub fn prepare_next_generation(&mut self, local: &Local) -> Progress<Candidate> {
        let node = &local.node;
        let candidate = self.candidate(local);
        let cluster = if candidate.done().is_some() { cluster_access(node) } else { None };
        self.known_for_staging.send_replace(Known { cluster, ..Known::default() });
        let input = candidate.done().map(|candidate| assets::Input {
            request: AssetRequest { source: Source::Cluster, ..candidate.generation.request.clone() },
            environment: node.fetch_environment.clone(),
            chosen: candidate.binaries.clone(),
        });
        let staged = self.staging.set_input(input);
        candidate.and_then(|candidate| staged.and_then(|_| Progress::Done(candidate.clone())))
    }

    fn candidate(&mut self, local: &Local) -> Progress<Candidate> {
        let node = &local.node;
        let (Some(missing), Some(goal)) = (following::missing_generation(node), node.cluster.goal()) else {
            self.assignment.set_input(None);
            return Progress::Pending;
        };
        let assignment = if evenkeel_plan::rollout::node_rollback::rollback_target(node).is_some() {
            self.assignment.set_input(None);
            None
        } else {
            match self.assignment.set_input(Some((missing, node.generations.desired.epoch, goal.attempt))) {
                Progress::Done(assignment) => Some(assignment),
                waiting => return waiting.and_then(|_| Progress::Pending),
            }
        };
        let key =
            CandidateKey { generation: missing.generation, assignment, last_good: node.generations.last_good.clone() };
        self.candidate.take_if(|cached| cached.key != key);
        let cached = self.candidate.get_or_insert_with(|| CachedCandidate {
            candidate: following::candidate(node, key.assignment.as_ref()),
            key,
        });
        cached.candidate.clone().map_or_else(Progress::Failed, Progress::Done)
    }

    /// Returns the binaries that have been removed.
    pub fn remove_unused_binaries(&self, local: &Local, images: Option<&BuiltIn>) -> BTreeSet<Sha256> {
        let unused = following::unused_binaries(&local.node);
        let input = match images {
            Some(images) if !unused.is_empty() => Some((unused, images.clone())),
            _ => None,
        };
        self.unused_binaries.set_input(input).done().cloned().unwrap_or_default()
    }
}
