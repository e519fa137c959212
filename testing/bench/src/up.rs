//! One node's life, against kubeadm's: its start, its idling, a load and a reboot. All is observed from outside.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_lab::Host;

use crate::{
    Setup,
    cluster::{UP, fetch_assets},
    floor, idle, kubeadm,
    load::{API_PORT, BALANCER_PORT, Load, Requests},
    readings::{Figure, Readings},
    reboot,
    report::{Limit, Row},
    side::Side::{self, ByHand, Evenkeel, Kubeadm},
    start_clock,
};

const START: Figure = Figure { name: "start", unit: " s" };
const COLD_START: Figure = Figure { name: "start from a cold bundle", unit: " s" };
const NODE_PSS: Figure = Figure { name: "idle node's PSS", unit: " MiB" };
const NODE_CPU: Figure = Figure { name: "idle node's CPU", unit: " %" };
const OWN_PSS: Figure = Figure { name: "idle agent's and balancer's PSS", unit: " MiB" };
const OWN_CPU: Figure = Figure { name: "idle agent's and balancer's CPU", unit: " %" };
const READ: [Figure; 2] =
    [Figure { name: "median read", unit: " ms" }, Figure { name: "99th percentile of reads", unit: " ms" }];
const WRITE: [Figure; 2] =
    [Figure { name: "median write", unit: " ms" }, Figure { name: "99th percentile of writes", unit: " ms" }];
const DIRECT: Figure = Figure { name: "direct reads", unit: " /s" };
const BALANCED: Figure = Figure { name: "reads through the balancer", unit: " /s" };
const REBOOT: Figure = Figure { name: "boot until a pod answers", unit: " s" };

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let mut readings = Readings::open(setup.readings.clone())?;
    // In turns, so that whatever else the machine does weighs on all.
    for run in 1..=setup.runs_or(5) {
        eprintln!("up, run {run}");
        for side in [Kubeadm, Evenkeel] {
            live(side, &setup.fresh_lab(1)?.host(1)?, &mut readings)?;
        }
        let by_hand = time_start(ByHand, &setup.fresh_lab(1)?.host(1)?)?;
        readings.add(ByHand, START, by_hand.as_secs_f64())?;
        let cold = time_up(&setup.fresh_lab(1)?.host(1)?)?;
        readings.add(Evenkeel, COLD_START, cold.as_secs_f64())?;
    }
    Ok(rows(&readings))
}

fn live(side: Side, host: &Host, readings: &mut Readings) -> Result<()> {
    readings.add(side, START, time_start(side, host)?.as_secs_f64())?;
    stay_idle(side, host, readings)?;
    serve_load(side, host, readings)?;
    readings.add(side, REBOOT, reboot::time_until_pod_answers(side, host)?.as_secs_f64())
}

fn time_start(side: Side, host: &Host) -> Result<Duration> {
    match side {
        Evenkeel => fetch_assets(host).and_then(|()| time_up(host)),
        Kubeadm => kubeadm::time_until_dns_answers(host),
        ByHand => floor::time_until_dns_answers(host),
    }
}

fn time_up(host: &Host) -> Result<Duration> {
    let start = start_clock();
    host.run(UP)?.success()?;
    Ok(start.elapsed())
}

fn stay_idle(side: Side, host: &Host, readings: &mut Readings) -> Result<()> {
    let by_name = idle::watch(host, idle::BRIEFLY)?;
    let parts: Vec<_> = by_name.iter().map(|(name, usage)| format!("{name} {:.0}", usage.pss_mib)).collect();
    eprintln!("  MiB by process: {}", parts.join(", "));
    readings.add(side, NODE_PSS, by_name.values().map(|usage| usage.pss_mib).sum())?;
    readings.add(side, NODE_CPU, by_name.values().map(|usage| usage.percent_of_a_core).sum())?;
    if let Evenkeel = side {
        let own = by_name.get("evenkeel").context("no agent runs")?;
        readings.add(side, OWN_PSS, own.pss_mib)?;
        readings.add(side, OWN_CPU, own.percent_of_a_core)?;
    }
    Ok(())
}

fn serve_load(side: Side, host: &Host, readings: &mut Readings) -> Result<()> {
    let load = Load::prepare(side, host)?;
    for (requests, [median, p99]) in [(Requests::Reads, READ), (Requests::Writes, WRITE)] {
        let served = load.send(requests, API_PORT)?;
        readings.add(side, median, served.median_ms)?;
        readings.add(side, p99, served.p99_ms)?;
    }
    if let Evenkeel = side {
        let rate = |port| load.send(Requests::Reads, port).map(|served| served.per_second);
        // In this order, a drift weighs on both alike.
        let rates = [rate(API_PORT)?, rate(BALANCER_PORT)?, rate(BALANCER_PORT)?, rate(API_PORT)?];
        readings.add(side, DIRECT, rates[0].midpoint(rates[3]))?;
        readings.add(side, BALANCED, rates[1].midpoint(rates[2]))?;
    }
    Ok(())
}

fn rows(readings: &Readings) -> Vec<Row> {
    let at_most = |figure, bound| readings.against_kubeadm(figure, Some(Limit::AtMost(bound)));
    let ours = |figure| readings.median(Evenkeel, figure);
    let mut rows = Vec::from(at_most(START, 0.45));
    let floor = readings.median(ByHand, START) / readings.median(Kubeadm, START);
    rows.extend([readings.row(ByHand, START), Row::ratio("  against kubeadm", floor)]);
    rows.push(readings.row(Evenkeel, COLD_START));
    rows.extend(at_most(REBOOT, 0.6));
    rows.extend(at_most(NODE_PSS, 0.85));
    rows.extend(readings.against_kubeadm(NODE_CPU, None));
    for [median, p99] in [READ, WRITE] {
        rows.extend(at_most(median, 1.1));
        rows.extend(readings.against_kubeadm(p99, None));
    }
    for (figure, bound) in [(OWN_PSS, 25.0), (OWN_CPU, 0.5)] {
        rows.push(readings.row(Evenkeel, figure).held_to(Limit::AtMost(bound)));
    }
    rows.extend([BALANCED, DIRECT].map(|figure| readings.row(Evenkeel, figure)));
    rows.push(Row::goal(
        "  through the balancer against direct",
        ours(BALANCED) / ours(DIRECT),
        "",
        Limit::AtLeast(0.9),
    ));
    rows
}
