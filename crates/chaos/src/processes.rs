//! A node's processes, found without its agent, which may be dead or frozen.

use anyhow::{Context, Result};
use evenkeel_api::layout::{AGENT_RECORD, process_record};
use evenkeel_config::Component;
use evenkeel_lab::Host;

use crate::fault::Process;

/// Its ID in the host, if it runs.
pub(crate) fn find(host: &Host, process: Process) -> Option<u32> {
    let record = match process {
        Process::Agent => AGENT_RECORD.into(),
        Process::Component(component) => process_record(component),
    };
    let recorded = id_and_start(host.read_to_string(record).ok()?.lines().nth(1)?)?;
    let running = id_and_start(&host.read_to_string(format!("/proc/{}/stat", recorded.0)).ok()?)?;
    (running == recorded).then_some(running.0)
}

/// The value of a flag on the command line of a running component.
pub fn flag(host: &Host, component: Component, name: &str) -> Result<String> {
    let id = find(host, Process::Component(component));
    let id = id.with_context(|| format!("{component} does not run on {}", host.name()))?;
    let line = host.read_to_string(format!("/proc/{id}/cmdline"))?;
    let value = line.split('\0').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("{component} has no {name}"))?.into())
}

/// Says whether the process was still there.
pub(crate) fn signal(host: &Host, id: u32, signal: &str) -> Result<bool> {
    Ok(host.sh(&format!("kill -s {signal} {id}"))?.status == 0)
}

fn id_and_start(stat: &str) -> Option<(u32, u64)> {
    let start = stat.rsplit_once(") ")?.1.split(' ').nth(19)?;
    Some((stat.split_once(' ')?.0.parse().ok()?, start.parse().ok()?))
}
