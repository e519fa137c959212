//! Attaches running pods to the bridge again, and ends the sandbox of one whose link is gone.

use std::{fs, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::layout::{BRIDGE, CONTAINERD_STATE};
use evenkeel_plan::{
    host::{facts::Interface, mac::Mac},
    network::{
        DesiredNetwork,
        bridge::{BridgeStep, ObservedBridge, PodLink, describe, next_steps},
        overlay::device_name,
    },
};
use ipnet::Ipv4Net;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::{netlink::bridge, procfs};

/// One round each for the bridge, its settings and ports, and its MTU, and one that finds nothing to do.
const ROUNDS: usize = 4;

#[derive(Debug, Default)]
pub struct Bridge {
    /// The pods at the last check that succeeded.
    checked: Option<Vec<PodLink>>,
    mac: Option<Mac>,
    /// The pods may know the gateway at another MAC address, or have given up on it.
    must_announce: bool,
}

impl Bridge {
    /// Does nothing unless the links or the pods have changed. `pods` must have been read before the call.
    pub fn ensure(
        &mut self,
        wanted: &DesiredNetwork,
        address: Ipv4Addr,
        pods: &[PodLink],
        links_changed: bool,
        report: &dyn Fn(String),
    ) -> Result<()> {
        if pods.is_empty() || (!links_changed && self.checked.as_deref() == Some(pods)) {
            return Ok(());
        }
        self.checked = None;
        let mut taken = Vec::new();
        let converged = converge(wanted.node_subnet, pods, &mut taken);
        if !taken.is_empty() {
            self.must_announce = true;
            report(describe(&taken));
        }
        let observed = converged?;
        self.announce(&observed)?;
        for pod in pods.iter().filter(|pod| pod.find(&observed.links).is_none() && bridge::is_absent(&pod.name)) {
            if end_sandbox(&pod.sandbox).with_context(|| format!("cannot end the sandbox of the pod {}", pod.pod))? {
                report(format!("the link of the pod {} was deleted, so the pod gets a new sandbox", pod.pod));
            }
        }
        let overlay = device_name(&wanted.vxlan);
        let carries_pods = |link: &&Interface| {
            link.name == BRIDGE || link.name == overlay || link.addresses.iter().any(|own| own.addr() == address)
        };
        for link in observed.links.iter().filter(carries_pods) {
            // Not `procfs::sysctl`, because a link's name may have a dot.
            let path = format!("/proc/sys/net/ipv4/conf/{}/forwarding", link.name);
            if procfs::text(&path) == "0" {
                fs::write(&path, "1\n").with_context(|| format!("cannot turn forwarding on for {}", link.name))?;
                report(format!("forwarding was turned off for {}, and is on again", link.name));
            }
        }
        self.checked = Some(pods.to_vec());
        Ok(())
    }

    /// A bridge that has just been repaired passes no packet yet. When it does, its event brings another check.
    fn announce(&mut self, observed: &ObservedBridge) -> Result<()> {
        let Some(link) = observed.bridge() else { return Ok(()) };
        self.must_announce |= self.mac.is_some() && self.mac != link.mac;
        self.mac = link.mac;
        if self.must_announce && observed.is_running {
            procfs::set_sysctl(&format!("net.ipv4.conf.{BRIDGE}.arp_notify"), "1")?;
            bridge::set_same_mac(link).with_context(|| format!("cannot announce the address of {BRIDGE}"))?;
            self.must_announce = false;
        }
        Ok(())
    }
}

fn converge(subnet: Ipv4Net, pods: &[PodLink], taken: &mut Vec<BridgeStep>) -> Result<ObservedBridge> {
    let mut failure = None;
    // Twice as many, for a pod that starts or ends in the meantime.
    for _ in 0..2 * ROUNDS {
        let observed = bridge::observe(subnet)?;
        let steps = next_steps(subnet, pods, &observed);
        if steps.is_empty() {
            return Ok(observed);
        }
        failure = None;
        // One pod's failure does not hold up the others.
        for step in steps {
            match bridge::apply(&step, &observed) {
                Ok(()) if taken.contains(&step) => {}
                Ok(()) => taken.push(step),
                Err(error) => failure = failure.or(Some(anyhow!("{BRIDGE}: cannot {step}: {error}"))),
            }
        }
    }
    Err(failure.unwrap_or_else(|| anyhow!("another program keeps changing {BRIDGE} or its ports")))
}

/// Kills the sandbox's own process, and returns whether that still ran. The kubelet then stops the containers within
/// their grace period, which stopping the sandbox through the CRI would not grant them, and starts the pod anew.
///
/// containerd ends that process before it removes a pod's link, so a pod that is being deleted is never taken for a
/// damaged one.
fn end_sandbox(id: &str) -> Result<bool> {
    let pid = procfs::text(format!("{CONTAINERD_STATE}/io.containerd.runtime.v2.task/k8s.io/{id}/init.pid"));
    let process = pid.parse().ok().filter(|pid| *pid > 0).and_then(Pid::from_raw);
    let Some(Ok(pidfd)) = process.map(|process| pidfd_open(process, PidfdFlags::empty())) else { return Ok(false) };
    // The PID may be another process's by now.
    if !procfs::text(format!("/proc/{pid}/cgroup")).contains(id) || procfs::exits_within(&pidfd, Duration::ZERO) {
        return Ok(false);
    }
    pidfd_send_signal(&pidfd, Signal::KILL)?;
    Ok(true)
}
