//! How long it takes from the corruption of an etcd member until three voters are healthy again.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use evenkeel_lab::Host;
use serde_json::Value;

use super::{
    Setup, cluster, eventually,
    report::{Limit, Row, highest},
    start_clock,
};

const LOOKS_EVERY: Duration = Duration::from_millis(250);
const GIVES_UP_AFTER: Duration = Duration::from_secs(600);
/// What every script begins with: the member's process and database, and `etcdctl` as the API server.
const PRELUDE: &str = r#"set -e
db=/var/lib/evenkeel/etcd/member/snap/db
pid=$(tail -n 1 /run/evenkeel/processes/etcd | cut -d ' ' -f 1)
api=$(tail -n 1 /run/evenkeel/processes/kube-apiserver | cut -d ' ' -f 1)
flag() { tr '\0' '\n' < /proc/$api/cmdline | sed -n "s/^--etcd-$1=//p"; }
etcdctl="$(ls /var/lib/evenkeel/assets/sha256/*/etcdctl) --command-timeout 1m --endpoints $(flag servers)
    --cacert $(flag cafile) --cert $(flag certfile) --key $(flag keyfile)"
"#;

/// A script that prepares it, and one that does it.
struct Fault(&'static str, &'static str);

const GARBLE: Fault = Fault(
    "",
    "kill -STOP $pid; dd if=/dev/urandom of=$db bs=4096 seek=2 count=4096 conv=notrunc status=none; kill -KILL $pid",
);
/// The later keys move the value off the page that is still being filled, and so written anew from memory.
const ALTER: Fault = Fault(
    r#"mark=$(cat /proc/sys/kernel/random/uuid)
    $etcdctl put /altered "$mark$(printf %8000s)"
    for number in $(seq 12); do $etcdctl put /later/$number x; done
    sleep 1
    grep -abo $mark $db | cut -d : -f 1 | grep . > places"#,
    "for place in $(cat places); do printf X | dd of=$db bs=1 seek=$place conv=notrunc status=none; done",
);
const FILL: &str = "head -c 1000000 /dev/urandom > value
    for number in $(seq 1000); do $etcdctl put /ballast/$number < value > /dev/null; done";

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.fresh_lab(3)?;
    let controllers = lab.hosts();
    cluster::form(&controllers[0], &controllers[1..], None)?;
    let mut rebuilds = Rebuilds { controllers: &controllers, counts: vec![0; controllers.len()] };
    let mut garbled = Vec::new();
    let mut altered = Vec::new();
    for round in 0..setup.runs_or(2) {
        garbled.push(rebuilds.time(&GARBLE, round % 2 == 0)?);
        altered.push(rebuilds.time(&ALTER, round % 2 == 1)?);
        eprintln!("repair, run {}: garbled {garbled:.1?} s, altered {altered:.1?} s", round + 1);
    }
    run(&controllers[0], FILL)?;
    let large = rebuilds.time(&GARBLE, false)?;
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
    fn time(&mut self, Fault(prepare, inflict): &Fault, on_the_leader: bool) -> Result<f64> {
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
        run(victim, prepare)?;

        let start = start_clock();
        run(victim, inflict)?;
        while !healthy_voters(witness).is_ok_and(|now| now != before) {
            ensure!(start.elapsed() < GIVES_UP_AFTER, "{} was not repaired", victim.name());
            thread::sleep(LOOKS_EVERY);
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

fn run(host: &Host, script: &str) -> Result<()> {
    host.sh(&format!("{PRELUDE}{script}"))?.success().map(drop)
}
