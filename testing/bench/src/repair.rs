//! How long it takes from the corruption of an etcd member until three voters are healthy again.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::Host;
use evenkeel_testkit::{
    etcd_faults::{self, PlantedValue},
    etcdctl,
};
use serde_json::Value;

use crate::{
    Setup, TIMEOUT, cluster, eventually,
    report::{Limit, Row, highest},
    start_clock,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const REPAIR_TIMEOUT: Duration = Duration::from_secs(600);
/// Overwriting all of a large database would itself take long, with the clock running.
const GARBLED_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy)]
enum Fault {
    GarbledDatabase,
    AlteredValue,
}

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.fresh_lab(3)?;
    let controllers = lab.hosts();
    cluster::form(&controllers[0], &controllers[1..], None)?;
    let mut rebuilds = Rebuilds { controllers: &controllers, counts: vec![0; controllers.len()] };
    let mut garbled = Vec::new();
    let mut altered = Vec::new();
    for round in 0..setup.runs_or(2) {
        garbled.push(rebuilds.time(Fault::GarbledDatabase, round % 2 == 0)?);
        altered.push(rebuilds.time(Fault::AlteredValue, round % 2 == 1)?);
        eprintln!("repair, run {}: garbled {garbled:.1?} s, altered {altered:.1?} s", round + 1);
    }
    fill(&controllers[0])?;
    let large = rebuilds.time(Fault::GarbledDatabase, false)?;
    Ok(vec![
        Row::worst("repair of a garbled database", &garbled, " s"),
        Row::worst("repair of a silently altered value", &altered, " s"),
        Row::goal("longest repair", highest(&garbled).max(highest(&altered)), " s", Limit::AtMost(30.0)),
        Row::worst("repair of a garbled database of 1 GB", &[large], " s"),
    ])
}

struct Rebuilds<'a> {
    controllers: &'a [Host],
    /// How often each has been rebuilt.
    counts: Vec<usize>,
}

impl Rebuilds<'_> {
    /// In seconds. It fails if the repair took more than the one rebuild, as when catching up is taken for a failure.
    fn time(&mut self, fault: Fault, on_the_leader: bool) -> Result<f64> {
        for host in self.controllers {
            eventually("a healthy cluster", || host.run(["evenkeel", "status"])?.success())?;
        }
        let leader = cluster::choose(self.controllers, true)?.name();
        // A member that is rebuilt again and again is made to wait.
        let fitting = self.controllers.iter().zip(&mut self.counts);
        let fitting = fitting.filter(|(host, _)| (host.name() == leader) == on_the_leader);
        let (victim, count) = fitting.min_by_key(|(_, count)| **count).context("no member fits")?;
        *count += 1;
        let witness = self.controllers.iter().find(|host| host.name() != victim.name()).context("it is alone")?;
        let before = eventually("three healthy voters", || healthy_voters(witness))?;
        let planted = match fault {
            Fault::GarbledDatabase => None,
            Fault::AlteredValue => Some(PlantedValue::plant(victim, TIMEOUT)?),
        };

        let start = start_clock();
        match planted {
            Some(value) => value.alter()?,
            None => etcd_faults::garble_database(victim, GARBLED_BYTES)?,
        }
        while !healthy_voters(witness).is_ok_and(|now| now != before) {
            ensure!(start.elapsed() < REPAIR_TIMEOUT, "{} was not repaired", victim.name());
            thread::sleep(POLL_INTERVAL);
        }
        let took = start.elapsed();
        self.verify_counts()?;
        Ok(took.as_secs_f64())
    }

    fn verify_counts(&self) -> Result<()> {
        for (host, count) in self.controllers.iter().zip(&self.counts) {
            let status = eventually("a healthy node", || cluster::json(host, "evenkeel status --local -o json"))?;
            let rebuilds = &status["etcd"][0]["rebuilds"];
            ensure!(
                rebuilds.as_array().map(Vec::len) == Some(*count),
                "{} had these rebuilds: {rebuilds}",
                host.name()
            );
        }
        Ok(())
    }
}

/// Their IDs.
fn healthy_voters(controller: &Host) -> Result<Vec<String>> {
    let members = cluster::json(controller, "evenkeel etcd members -o json")?;
    let is_sound = |member: &&Value| member["voter"] == true && member["healthy"] == true;
    let sound = members.as_array().into_iter().flatten().filter(is_sound);
    let mut ids: Vec<_> = sound.map(|member| member["id"].to_string()).collect();
    ids.sort();
    ensure!(ids.len() == 3, "the members are {members}");
    Ok(ids)
}

/// Writes 1 GB.
fn fill(controller: &Host) -> Result<()> {
    let etcdctl = etcdctl::through_balancer(controller)?;
    let script = format!(
        "head -c 1000000 /dev/urandom > value
        for number in $(seq 1000); do {etcdctl} --command-timeout 1m put /ballast/$number < value > /dev/null; done"
    );
    controller.sh(&script)?.success().map(drop)
}
