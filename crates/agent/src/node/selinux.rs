//! Keeps the agent's SELinux label and its policy module in place, so that systemd can start the next agent.

use std::time::Duration;

use anyhow::Result;
use evenkeel_api::{diagnosis::Diagnosis, layout::Layout};
use evenkeel_host::selinux::{self, AgentLabel};
use evenkeel_plan::node::repairs::Repair;
use tokio::task::spawn_blocking;

use super::repairs;
use crate::runtime::reconciler::{Fault, Reconciler, Report};

pub struct SelinuxLabel;

impl Reconciler for SelinuxLabel {
    type Input = Layout;
    type Output = ();
    const DOING: &'static str = "labelling the agent for SELinux";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, layout: &Layout, _: &Report<'_, ()>) -> Result<(), Fault> {
        let layout = layout.clone();
        let outcome = spawn_blocking(move || restore_label(&layout)).await?;
        // Each try may compile the whole policy, so it must not be repeated as often as after a transient fault.
        outcome.map_err(|error| Fault::Permanent(Diagnosis::new(format!("{error:#}"))))
    }
}

fn restore_label(layout: &Layout) -> Result<()> {
    // Preflight reports a host on which this cannot be tried.
    let Some(policy) = selinux::survey().and_then(|selinux| selinux.usable_policy()) else { return Ok(()) };
    let label = AgentLabel::new(layout, policy);
    if !label.is_in_place() {
        label.apply()?;
        repairs::report(Repair::File, "restored the agent's SELinux label".into());
    }
    Ok(())
}
