//! Frees the leases that an earlier controller manager and scheduler of a sole controller have left.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use evenkeel_config::Component;
use evenkeel_plan::{components::leader_election, kubernetes::objects::NAMESPACE};
use kube::api::{Patch, PatchParams};
use tokio::time::Instant;
use tracing::info;

use crate::{
    clients::{
        RequestContext, SharedClients,
        kube_api::{api, get},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct StaleLeases(pub SharedClients);

impl Reconciler for StaleLeases {
    /// When each component's present process was started.
    type Input = Vec<(Component, Instant)>;
    type Output = ();
    const DOING: &'static str = "freeing the leases of dead processes";
    /// In effect never: only a new process is a reason to run.
    const EVERY: Duration = Duration::from_hours(24 * 365);

    async fn run(&mut self, starts: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let leases = api(&self.0.get()?.kube, "coordination.k8s.io/v1", "Lease", Some(NAMESPACE));
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        for (component, since) in starts {
            let started = SystemTime::now().checked_sub(since.elapsed()).context("the clock is out of range")?;
            let lease = get(&leases, component.name()).await?;
            let Some(patch) = lease.and_then(|lease| leader_election::release(&lease, &host_name, started)) else {
                continue;
            };
            match leases.patch(component.name(), &PatchParams::default(), &Patch::Merge(patch)).await {
                Ok(_) => info!("freed the lease of the previous {component}"),
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                failed => failed.map(drop).failed_to(&format!("free the lease of {component}"))?,
            }
        }
        Ok(())
    }
}
