//! From five blank hosts to three controllers and two workers that all work, against kubeadm.

use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_lab::Host;

use crate::{
    Setup,
    answers::await_dns,
    cluster, eventually,
    kubeadm::{self, CONTROLLER_IMAGES, JoinCommand, WORKER_IMAGES},
    readings::{Figure, Readings},
    report::{Limit, Row},
    side::Side,
    start_clock,
};

const FORMED: Figure = Figure { name: "three controllers and two workers", unit: " s" };
const CONTROLLERS: usize = 3;
const HOSTS: u8 = 5;

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let mut readings = Readings::open(setup.readings.clone())?;
    for run in 1..=setup.runs_or(5) {
        eprintln!("cluster, run {run}");
        let theirs = time_kubeadm(&setup.fresh_lab(HOSTS)?.hosts())?;
        readings.add(Side::Kubeadm, FORMED, theirs.as_secs_f64())?;
        let ours = time_evenkeel(&setup.fresh_lab(HOSTS)?.hosts())?;
        readings.add(Side::Evenkeel, FORMED, ours.as_secs_f64())?;
    }
    Ok(readings.against_kubeadm(FORMED, Some(Limit::AtMost(0.5))).into())
}

fn time_evenkeel(hosts: &[Host]) -> Result<Duration> {
    cluster::finish(hosts.iter().map(|host| host.spawn(cluster::FETCH)))?;
    let start = start_clock();
    hosts[0].run(cluster::UP)?.success()?;
    cluster::grow(&hosts[0], &hosts[1..CONTROLLERS], &hosts[CONTROLLERS..])?;
    await_all_working(Side::Evenkeel, hosts)?;
    Ok(start.elapsed())
}

fn time_kubeadm(hosts: &[Host]) -> Result<Duration> {
    let (controllers, workers) = hosts.split_at(CONTROLLERS);
    let images = |index| if index < CONTROLLERS { CONTROLLER_IMAGES } else { WORKER_IMAGES };
    kubeadm::prepare(&Vec::from_iter(hosts.iter().enumerate().map(|(index, host)| (host, images(index)))))?;
    kubeadm::route_pods_between(hosts)?;
    let start = start_clock();
    let join = JoinCommand::init(&controllers[0])?;
    let beside: Vec<_> = workers.iter().map(|worker| join.join_worker(worker)).collect();
    // etcd takes one learner at a time, and kubeadm has no queue for that.
    for controller in &controllers[1..] {
        join.join_controller(controller)?.wait()?.success()?;
    }
    cluster::finish(beside)?;
    await_all_working(Side::Kubeadm, hosts)?;
    Ok(start.elapsed())
}

/// Cluster DNS answers on every host, every node is Ready, and every API server is behind the API's Service. The joins
/// have ended only once their etcd members voted.
fn await_all_working(side: Side, hosts: &[Host]) -> Result<()> {
    hosts.iter().try_for_each(|host| await_dns(host, &mut None))?;
    let ask = concat!(
        "kubectl get nodes,endpointslices --output 'jsonpath=",
        r#"{.items[*].status.conditions[?(@.type=="Ready")].status}"#,
        " {.items[*].endpoints[*].conditions.ready}'"
    );
    eventually("every node and API server", || {
        let said = side.sh(&hosts[0], ask)?;
        let count = |wanted| said.split_whitespace().filter(|word| *word == wanted).count();
        ensure!((count("True"), count("true")) == (hosts.len(), CONTROLLERS), "their readiness is: {said}");
        Ok(())
    })
}
