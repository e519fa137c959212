//! A second controller's join, against kubeadm's.

use std::time::Duration;

use anyhow::Result;
use evenkeel_lab::Host;

use crate::{
    Setup, cluster, kubeadm,
    report::{Limit, Row, median},
    start_clock,
};

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for run in 1..=setup.runs_or(3) {
        let timed = |name: &str, time: fn(&Host, &Host) -> Result<Duration>| -> Result<f64> {
            let lab = setup.fresh_lab(2)?;
            let seconds = time(&lab.host(1)?, &lab.host(2)?)?.as_secs_f64();
            eprintln!("join, run {run}: {name} {seconds:.1} s");
            Ok(seconds)
        };
        theirs.push(timed("kubeadm", kubeadm::time_controller_join)?);
        ours.push(timed("evenkeel", time_controller_join)?);
    }
    Ok(vec![
        Row::median("evenkeel join, as a controller", &ours, " s"),
        Row::median("kubeadm join --control-plane", &theirs, " s"),
        Row::goal("join against kubeadm", median(&ours) / median(&theirs), "", Limit::AtMost(1.0)),
    ])
}

fn time_controller_join(first_controller: &Host, joiner: &Host) -> Result<Duration> {
    cluster::fetch_assets(joiner)?;
    first_controller.run(cluster::UP)?.success()?;
    let token = cluster::token(first_controller, "controller")?;
    let start = start_clock();
    joiner.run(["evenkeel", "join", &token])?.success()?;
    Ok(start.elapsed())
}
