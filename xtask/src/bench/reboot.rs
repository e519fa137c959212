//! From a node's boot until a pod that it ran before answers through its Service.

use std::{net::Ipv4Addr, path::Path, time::Duration};

use anyhow::Result;
use evenkeel_lab::Host;

use super::{
    answers::{await_answer, http},
    kubeadm::KIT,
    side::Side,
    start_clock,
};
use crate::image;

const IMAGE: &str = "bench.invalid/web:1";
const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 80);

pub fn stock(kit: &Path, busybox: &Path) -> Result<()> {
    image::pack(&kit.join("web.tar"), IMAGE, &[busybox.into()], &["busybox", "httpd", "-f", "-h", "/etc"])
}

pub fn time_until_pod_answers(side: Side, host: &Host) -> Result<Duration> {
    let deploy = format!(
        "ctr --namespace k8s.io images import {KIT}/web.tar
         kubectl create deployment web --image={IMAGE}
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
