//! From a node's boot until a pod that it ran before answers through its Service.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Result;
use evenkeel_lab::Host;

use crate::{
    KIT,
    answers::{await_answer, http},
    interface::{WEB_ARCHIVE, WEB_IMAGE},
    side::Side,
    start_clock,
};

const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 80);

pub fn time_until_pod_answers(side: Side, host: &Host) -> Result<Duration> {
    let deploy = format!(
        "ctr --namespace k8s.io images import {KIT}/{WEB_ARCHIVE}
         kubectl create deployment web --image={WEB_IMAGE}
         kubectl expose deployment web --port=80 --cluster-ip={SERVICE}"
    );
    side.sh(host, &deploy)?;
    await_pod(host)?;
    host.power_off()?;
    let start = start_clock();
    host.power_on()?;
    await_pod(host)?;
    Ok(start.elapsed())
}

fn await_pod(host: &Host) -> Result<()> {
    await_answer(host, "the pod's Service", &mut None, || http(SERVICE, "/hostname"))
}
