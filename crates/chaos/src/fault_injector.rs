//! Carries out the faults of one round, each at its time, and ends those that last.

use std::{
    collections::HashMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::layout::BRIDGE;
use evenkeel_lab::{Host, Lab, Loss};

use crate::{
    checker::Write,
    damage,
    fault::{Event, Fault},
    operation::RunningOperation,
    power_cut, processes,
    timeout::Deadline,
};

pub struct FaultInjector<'a> {
    pub lab: &'a Lab,
    /// One that was a controller when the round began.
    pub controller: &'a Host,
    /// A write from before the round.
    pub earlier: Option<&'a Write>,
    pub command_limit: Duration,
}

#[derive(Default)]
pub struct Outcome {
    /// The events that found nothing to hit, such as a process that was down already, by their index.
    pub missed: Vec<usize>,
    pub operation: Option<RunningOperation>,
    losses: HashMap<usize, Loss>,
    frozen: HashMap<usize, u32>,
}

impl FaultInjector<'_> {
    pub fn run(&self, events: &[Event]) -> Result<Outcome> {
        let began = Instant::now();
        let mut outcome = Outcome::default();
        for (time, is_end, index) in moments(events) {
            thread::sleep(time.saturating_sub(began.elapsed()));
            let event = &events[index];
            let step = if is_end { Self::end } else { Self::start };
            let done = step(self, &self.lab.host(event.host)?, event.fault, index, &mut outcome);
            done.with_context(|| format!("cannot carry out `{}`", event.to_string().trim()))?;
        }
        Ok(outcome)
    }

    fn start(&self, host: &Host, fault: Fault, index: usize, outcome: &mut Outcome) -> Result<()> {
        let signal = |process, signal| -> Result<Option<u32>> {
            let Some(id) = processes::find(host, process) else { return Ok(None) };
            Ok(processes::signal(host, id, signal)?.then_some(id))
        };
        let mut has_hit = true;
        match fault {
            Fault::Kill(process) => has_hit = signal(process, "KILL")?.is_some(),
            Fault::Freeze { process, .. } => {
                outcome.frozen.extend(signal(process, "STOP")?.map(|id| (index, id)));
                has_hit = outcome.frozen.contains_key(&index);
            }
            Fault::PowerCut { damage: None } => host.power_off()?,
            Fault::PowerCut { damage: Some(seed) } => power_cut::with_some_files(host, seed)?,
            Fault::Partition => host.partition()?,
            Fault::Loss(loss) => {
                outcome.losses.insert(index, loss);
                self.lose(outcome)?;
            }
            Fault::FullDisk => host.fill_disk()?,
            Fault::Corruption(corruption) => has_hit = damage::corrupt(host, corruption, self.earlier)?,
            Fault::FlushRules => drop(host.run(["nft", "flush", "ruleset"])?.success()?),
            Fault::DeleteBridge => has_hit = host.run(["ip", "link", "delete", BRIDGE])?.status == 0,
            Fault::Operation(operation) => {
                outcome.operation =
                    Some(RunningOperation::begin(operation, host, self.controller, self.command_limit)?);
            }
        }
        if !has_hit {
            outcome.missed.push(index);
        }
        Ok(())
    }

    fn end(&self, host: &Host, fault: Fault, index: usize, outcome: &mut Outcome) -> Result<()> {
        match fault {
            Fault::Freeze { .. } => {
                outcome.frozen.remove(&index).map(|id| processes::signal(host, id, "CONT")).transpose().map(drop)
            }
            Fault::PowerCut { .. } => host.power_on(),
            Fault::Partition => host.heal(),
            Fault::Loss(_) => {
                outcome.losses.remove(&index);
                self.lose(outcome)
            }
            Fault::FullDisk => host.free_disk(),
            Fault::Kill(_) | Fault::Corruption(_) | Fault::FlushRules | Fault::DeleteBridge | Fault::Operation(_) => {
                Ok(())
            }
        }
    }

    fn lose(&self, outcome: &Outcome) -> Result<()> {
        self.lab.lose_packets(&Vec::from_iter(outcome.losses.values().copied()))
    }
}

/// What to do in turn: each a time, whether the event ends there, and its index.
fn moments(events: &[Event]) -> Vec<(Duration, bool, usize)> {
    let mut moments = Vec::new();
    for (index, event) in events.iter().enumerate() {
        moments.push((event.start, false, index));
        if event.fault.lasts() {
            moments.push((event.end, true, index));
        }
    }
    // A command is prepared while the cluster is still healthy.
    moments.sort_by_key(|moment| (!matches!(events[moment.2].fault, Fault::Operation(_)), *moment));
    moments
}

/// Starts one fault outside a run, and fails if it finds nothing to hit. The first host must be a controller.
pub fn start_fault(lab: &Lab, host: &Host, fault: Fault, command_limit: Duration) -> Result<()> {
    let mut outcome = Outcome::default();
    let injector = FaultInjector { lab, controller: &lab.host(1)?, earlier: None, command_limit };
    injector.start(host, fault, 0, &mut outcome)?;
    ensure!(outcome.missed.is_empty(), "nothing to hit on {}: {fault}", host.name());
    if let Some(operation) = outcome.operation {
        operation.finish(&Deadline::after(command_limit))?;
    }
    Ok(())
}

/// Ends whatever an interrupted run has left. The cluster must notice a frozen process by itself.
pub fn end_all_faults(lab: &Lab) -> Result<()> {
    lab.lose_packets(&[])?;
    lab.hosts().iter().try_for_each(|host| host.power_on().and_then(|()| host.heal()).and_then(|()| host.free_disk()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::{Operation, Process};

    #[test]
    fn a_command_comes_first_and_only_lasting_faults_are_ended() {
        let at = Duration::from_secs;
        let event = |fault, start, end| Event { host: 1, fault, start: at(start), end: at(end) };
        let events = [
            event(Fault::Partition, 0, 5),
            event(Fault::Operation(Operation::Leave), 0, 0),
            event(Fault::Kill(Process::Agent), 2, 2),
        ];
        assert_eq!(moments(&events), [(at(0), false, 1), (at(0), false, 0), (at(2), false, 2), (at(5), true, 0)]);
    }
}
