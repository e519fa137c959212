//! A whole run: the load, round after round, and the verdict.

use std::{collections::BTreeMap, thread, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_api::layout::LOCATION_FILE;
use evenkeel_lab::{Init, Lab};
use serde::Serialize;

use crate::{
    checker,
    fault::Kind,
    fault_injector::{self, FaultInjector},
    inspect,
    load::Load,
    pods,
    schedule::{Nodes, Round, Schedule},
    timeout::Deadline,
};

pub struct Options {
    pub seed: u64,
    /// No round begins after this long, except one in which a node joins again.
    pub duration: Duration,
    /// Nor after this many.
    pub rounds: Option<u32>,
    /// Earlier rounds are left out. So is this one, if a node joins again in it.
    pub first_round: u32,
    pub kinds: Vec<Kind>,
    /// How long the cluster gets after each round.
    pub timeout: Duration,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub seed: u64,
    pub last_round: u32,
    /// Those that were carried out.
    pub faults: BTreeMap<Kind, u32>,
    /// Those that found nothing to hit.
    pub missed: u32,
    /// How often a `join` or a `leave` had to be run again.
    pub repeated_commands: u32,
    pub acknowledged_writes: usize,
    /// For each round, from the end of its last fault until every check had passed.
    pub recovery_seconds: Vec<f64>,
    pub failure: Option<String>,
}

pub struct Chaos<'a> {
    lab: &'a Lab,
    options: Options,
    nodes: Nodes,
}

impl<'a> Chaos<'a> {
    /// Refuses a lab that cannot take the chosen faults. Nothing is changed yet.
    pub fn plan(lab: &'a Lab, options: Options) -> Result<Self> {
        let spec = lab.spec();
        ensure!(spec.init == Init::Systemd, "nothing starts the agent again in a lab without systemd");
        if options.kinds.contains(&Kind::FullDisk) && spec.disk_gib.is_none() {
            bail!("its hosts share the machine's disk, which must not be filled");
        }
        let has_moved = lab.hosts().iter().any(|host| host.read(LOCATION_FILE).is_ok());
        ensure!(!has_moved, "a node's config has moved its directories");
        let chaos = Self { lab, options, nodes: inspect::nodes(lab)? };
        ensure!(chaos.rounds().next().is_some(), "none of the chosen faults fits a cluster of this size");
        Ok(chaos)
    }

    /// The rounds that a run of any duration takes from.
    pub fn rounds(&self) -> impl Iterator<Item = Round> {
        let Options { seed, first_round, rounds, ref kinds, .. } = self.options;
        Schedule::new(seed, self.nodes.clone(), kinds).range(first_round, rounds)
    }

    /// An error means that no fault was tried. What goes wrong later is in the report.
    pub fn run(&self, say: &dyn Fn(&str)) -> Result<Report> {
        fault_injector::end_all_faults(self.lab)?;
        let healthy = self.deadline().until(|| inspect::health(self.lab, &self.nodes));
        healthy.context("the cluster is not healthy to begin with")?;
        let controller = inspect::controllers(self.lab, &self.nodes)?.remove(0);
        pods::deploy(&controller)?;
        let load = Load::prepare(&controller)?;
        let hosts = self.nodes.keys().map(|number| self.lab.host(*number)).collect::<Result<Vec<_>>>()?;
        let mut report = Report { seed: self.options.seed, ..Report::default() };
        let verdict = thread::scope(|scope| {
            for host in hosts.iter() {
                scope.spawn(|| load.write_from(host));
            }
            let verdict = self.run_rounds(&load, &mut report, say);
            load.end();
            verdict
        });
        let failure = verdict.err().map(|error| format!("{error:#}"));
        Ok(Report { failure, acknowledged_writes: load.acknowledged().len(), ..report })
    }

    fn run_rounds(&self, load: &Load, report: &mut Report, say: &dyn Fn(&str)) -> Result<()> {
        let mut nodes = self.nodes.clone();
        self.await_recovery(load, &nodes, &self.deadline())?;
        for round in self.rounds() {
            report.last_round = round.number;
            say(&round.to_string());
            let took = self.run_round(&round, &nodes, load, report, say)?;
            say(&format!("  recovered after {took:.1} s, with all of {} writes", load.acknowledged().len()));
            report.recovery_seconds.push(took);
            nodes = round.nodes;
            if round.is_whole && load.now() >= self.options.duration {
                break;
            }
        }
        for number in nodes.keys() {
            let check = || self.lab.host(*number)?.run(["evenkeel", "check"])?.success();
            self.deadline().until(check).context("a node runs no pod after the last round")?;
        }
        Ok(())
    }

    fn run_round(
        &self,
        round: &Round,
        before: &Nodes,
        load: &Load,
        report: &mut Report,
        say: &dyn Fn(&str),
    ) -> Result<f64> {
        let controller = inspect::controllers(self.lab, before)?.remove(0);
        let writes = load.acknowledged();
        let earlier = writes.get(writes.len() / 2);
        let command_limit = self.options.timeout;
        let outcome =
            FaultInjector { lab: self.lab, controller: &controller, earlier, command_limit }.run(&round.events)?;
        for (index, event) in round.events.iter().enumerate() {
            if outcome.missed.contains(&index) {
                report.missed += 1;
                say(&format!("  nothing to hit: n{}: {}", event.host, event.fault));
            } else {
                *report.faults.entry(event.fault.kind()).or_default() += 1;
            }
        }
        let deadline = self.deadline();
        if let Some(operation) = outcome.operation {
            report.repeated_commands += operation.finish(&deadline).context("a command did not get through")?;
        }
        self.await_recovery(load, &round.nodes, &deadline)?;
        Ok(deadline.elapsed().as_secs_f64())
    }

    /// A member with an altered value looks healthy until its hash is compared, so all is awaited together.
    fn await_recovery(&self, load: &Load, nodes: &Nodes, deadline: &Deadline) -> Result<()> {
        let since = load.now();
        let recovered = deadline.until(|| {
            inspect::health(self.lab, nodes).context("health did not return")?;
            pods::check(self.lab, nodes).context("the pods did not come back")?;
            let writes = load.acknowledged();
            for host in nodes.keys() {
                let has_written = writes.iter().rev().any(|write| write.host == *host && write.sent > since);
                ensure!(has_written, "no write from n{host} succeeds");
            }
            for host in inspect::controllers(self.lab, nodes)? {
                let lost = checker::losses(&writes, &inspect::stored_on(&host, &load.namespace)?);
                if let Some(first) = lost.first() {
                    bail!("the member on {} has lost {} acknowledged writes: {first}", host.name(), lost.len());
                }
            }
            Ok(())
        });
        checker::sign_of_two_clusters(&load.acknowledged())
            .map_or(recovered, |sign| bail!("two clusters took writes: {sign}"))
    }

    fn deadline(&self) -> Deadline {
        Deadline::after(self.options.timeout)
    }
}
