//! The steps that a restore and a recovery share: stopping the node, and putting the new data in place.

use std::path::Path;

use anyhow::{Context, Result};
use evenkeel_agent::recovery::handover::{self, Handover, STOP_GRACE};
use evenkeel_api::layout::{AGENT_RECORD, Layout};
use evenkeel_config::Component;
use evenkeel_host::{process, service};
use tokio::runtime::Runtime;

use crate::Frontend;

/// It runs on the calling thread, because a scratch etcd ends with the thread that started it.
pub fn new_runtime() -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")
}

/// Stops the agent, and then the selected components. Pods keep running.
pub fn stop(is_selected: impl Fn(Component) -> bool) -> Result<()> {
    service::stop_unit()?;
    if let Some(agent) = process::recorded(Path::new(AGENT_RECORD))? {
        agent.stop(STOP_GRACE)?;
    }
    handover::stop_components(is_selected)
}

/// Finishes the handover of a run that was killed, and returns whether there was one. Call it with the command lock.
pub fn finish_interrupted(frontend: &impl Frontend, layout: &Layout) -> Result<bool> {
    if !handover::is_unfinished(layout) {
        return Ok(false);
    }
    stop(|_| false)?;
    handover::finish(layout)?;
    // The node must run even if this command goes no further.
    frontend.try_start_agent(layout);
    Ok(true)
}

/// The point of no return: replaces the data, and starts the agent on it.
pub fn hand_over<F: Frontend>(
    frontend: &F,
    prepared: &F::Prepared,
    layout: &Layout,
    handover: &Handover,
) -> Result<()> {
    stop(|component| handover.disturbs(component))?;
    frontend.store(prepared, |_| {
        for path in handover.carry_out(layout)? {
            frontend.note(&format!("The old data is set aside in {}.", path.display()));
        }
        Ok(handover.node.clone())
    })?;
    Ok(())
}
