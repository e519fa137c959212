//! Finds out whether the node's pods leave room for its memory reservation.

use std::time::Duration;

use anyhow::Context;
use evenkeel_host::cgroups;
use evenkeel_plan::node::memory_reservation;

use crate::{
    clients::{
        SharedClients,
        kube_api::{get_as, nodes, pods_on_as},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct MemoryReservationCheck(pub SharedClients);

impl Reconciler for MemoryReservationCheck {
    /// The node's name, and the reservation in bytes.
    type Input = (String, u64);
    /// Why there is no room, if there is none.
    type Output = Option<String>;
    const DOING: &'static str = "checking that the pods fit beside the memory reservation";
    const EVERY: Duration = Duration::from_secs(20);

    async fn run(
        &mut self,
        (name, reservation): &Self::Input,
        _: &Report<'_, Self::Output>,
    ) -> Result<Self::Output, Fault> {
        let client = self.0.get()?.as_node.clone();
        let node = get_as(&nodes(&client), name).await?.context("the Node is not registered")?;
        let pods = pods_on_as(&client, name).await?;
        Ok(memory_reservation::obstacle(&node, &pods, cgroups::memory_of_pods(), *reservation))
    }
}
