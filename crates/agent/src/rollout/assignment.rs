//! Gets the generation that the node lacks from a controller.

use std::time::Duration;

use evenkeel_api::{
    node_api::ASSIGNMENT,
    rollout::messages::{Assignment, AssignmentRequest},
};

use crate::{
    clients::Controllers,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct FetchAssignment(pub Controllers);

impl Reconciler for FetchAssignment {
    /// The epoch and the attempt are included so that a change of either fetches again.
    type Input = (AssignmentRequest, u32, u64);
    type Output = Assignment;
    const DOING: &'static str = "fetching the cluster's next generation";
    /// In effect never: a generation does not change.
    const EVERY: Duration = Duration::from_hours(24 * 365);
    const RETRIES_WITHIN: Duration = Duration::from_secs(2);

    async fn run(&mut self, (request, ..): &Self::Input, _: &Report<'_, Assignment>) -> Result<Assignment, Fault> {
        Ok(self.0.get()?.post(ASSIGNMENT, request).await?)
    }
}
