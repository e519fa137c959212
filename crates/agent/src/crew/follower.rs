//! Directs the tasks that get a node ready for the cluster's next generation, and clear up after the last.

use std::collections::BTreeSet;

use evenkeel_config::Sha256;
use evenkeel_plan::{
    assets::{AssetRequest, Source},
    diagnose::Diagnosis,
    node_state::Generation,
    rollout::{assignment::Assignment, following::Candidate},
    status::Progress,
};
use tokio::sync::watch;

use super::cluster_access;
use crate::{
    fetch::BuiltIn,
    local::Local,
    tasks::{
        assets::{self, Assets, Known},
        assignment::Assigned,
        collect::Collect,
    },
    worker::{Waker, Worker},
};

pub struct Follower {
    assignment: Worker<Assigned>,
    known: watch::Sender<Known>,
    staging: Worker<Assets>,
    collect: Worker<Collect>,
    worked_out: Option<WorkedOut>,
}

/// Working a candidate out renders the node twice, so it is not done at each pass.
struct WorkedOut {
    from: (u64, Option<Assignment>, Option<Generation>),
    candidate: Result<Candidate, Diagnosis>,
}

impl Follower {
    pub fn new(local: &Local, waker: &Waker) -> Self {
        let known = watch::Sender::default();
        Self {
            assignment: Worker::spawn(Assigned(local.controllers()), waker),
            staging: Worker::spawn(Assets::new(local.layout.store(), known.subscribe()), waker),
            collect: Worker::spawn(Collect(local.layout.store()), waker),
            worked_out: None,
            known,
        }
    }

    /// Done once the node could take the generation that it lacks with no other node's help.
    pub fn prepare(&mut self, local: &Local) -> Progress<Candidate> {
        let (node, candidate) = (&local.node, self.candidate(local));
        self.known
            .send_replace(Known { cluster: candidate.done().and_then(|_| cluster_access(node)), ..Known::default() });
        let input = candidate.done().map(|candidate| assets::Input {
            request: AssetRequest { source: Source::Cluster, ..candidate.generation.request.clone() },
            environment: node.fetch_environment.clone(),
            chosen: candidate.programs.clone(),
        });
        let staged = self.staging.direct(input);
        candidate.and_then(|candidate| staged.and_then(|_| Progress::Done(candidate.clone())))
    }

    fn candidate(&mut self, local: &Local) -> Progress<Candidate> {
        let node = &local.node;
        let lacking = node.lacking().zip(node.goal());
        let asked = lacking.filter(|_| node.way_back().is_none());
        let assignment = self.assignment.direct(asked.map(|(ask, goal)| (ask, node.desired.epoch, goal.attempt)));
        let from = match (lacking, assignment) {
            (None, _) => return Progress::Pending,
            (Some((ask, _)), _) if asked.is_none() => (ask.generation, None, node.last_good.clone()),
            (Some((ask, _)), Progress::Done(assignment)) => (ask.generation, Some(assignment), node.last_good.clone()),
            (Some(_), waiting) => return waiting.and_then(|_| Progress::Pending),
        };
        self.worked_out.take_if(|known| known.from != from);
        let known =
            self.worked_out.get_or_insert_with(|| WorkedOut { candidate: node.candidate(from.1.as_ref()), from });
        known.candidate.clone().map_or_else(Progress::Failed, Progress::Done)
    }

    /// Gives the programs that have been removed.
    pub fn collect(&self, local: &Local, images: Option<&BuiltIn>) -> BTreeSet<Sha256> {
        let unused = Some(local.node.unused_programs()).filter(|unused| !unused.is_empty());
        self.collect.direct(unused.zip(images.cloned())).done().cloned().unwrap_or_default()
    }
}
