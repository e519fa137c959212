//! Attaches running pods to the bridge again, and ends the sandbox of one whose link is gone.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::layout::BRIDGE;
use evenkeel_config::IpFamily;
use evenkeel_plan::{
    host::{facts::Interface, mac::Mac},
    network::{
        DesiredNetwork,
        bridge::{BridgeStep, ObservedBridge, PodLink, describe, is_needed_without_pods, next_steps},
        overlay::device_name,
    },
    node::repairs::Repair,
};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::{
    containerd::store::tasks_directory,
    forwarding::switch_link,
    netlink::{bridge, link_named},
    network::Log,
    procfs,
};

/// One round each for the bridge, its settings and ports, and its MTU, and one that finds nothing to do.
const ROUNDS: usize = 4;
/// The bridge's link-local address needs no duplicate address detection either, and pods are no routers.
const IPV6_SETTINGS: [(&str, &str); 3] = [("accept_dad", "0"), ("accept_ra", "0"), ("disable_ipv6", "0")];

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
        node_addresses: &[IpAddr],
        pods: &[PodLink],
        links_changed: bool,
        was_in_place: bool,
        log: &Log,
    ) -> Result<()> {
        let is_needed = !pods.is_empty() || is_needed_without_pods(wanted);
        if !is_needed || (!links_changed && self.checked.as_deref() == Some(pods)) {
            return Ok(());
        }
        self.checked = None;
        let repaired = |message| log(Some(Repair::Network), message);
        let mut taken = Vec::new();
        let converged = converge(wanted, pods, &mut taken);
        if !taken.is_empty() {
            self.must_announce |= !pods.is_empty();
            log(was_in_place.then_some(Repair::Network), describe(&taken, was_in_place));
        }
        let observed = converged?;
        self.announce(&observed)?;
        // A listing can lack a link that exists, so the kernel is asked for that one.
        let is_deleted =
            |pod: &&PodLink| pod.find(&observed.links).is_none() && matches!(link_named(&pod.name), Ok(None));
        for pod in pods.iter().filter(is_deleted) {
            if end_sandbox(&pod.sandbox).with_context(|| format!("cannot end the sandbox of the pod {}", pod.pod))? {
                repaired(format!("the link of the pod {} was deleted, so the pod gets a new sandbox", pod.pod));
            }
        }
        let overlay = device_name(&wanted.vxlan);
        let carries_pods = |link: &&Interface| {
            let has_node = link.addresses.iter().any(|own| node_addresses.contains(&own.addr()));
            link.name == BRIDGE || link.name == overlay || has_node
        };
        // Only IPv4 is forwarded link by link.
        for link in observed.links.iter().filter(carries_pods) {
            if wanted.has_family(IpFamily::V4) && switch_link(IpFamily::V4, &link.name, "forwarding", "1")? {
                repaired(format!("forwarding was turned off for {}, and is on again", link.name));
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
            switch_link(IpFamily::V4, BRIDGE, "arp_notify", "1")?;
            switch_link(IpFamily::V6, BRIDGE, "ndisc_notify", "1")?;
            bridge::set_same_mac(link).with_context(|| format!("cannot announce the address of {BRIDGE}"))?;
            self.must_announce = false;
        }
        Ok(())
    }
}

fn converge(wanted: &DesiredNetwork, pods: &[PodLink], taken: &mut Vec<BridgeStep>) -> Result<ObservedBridge> {
    let mut failure = None;
    // Twice as many, for a pod that starts or ends in the meantime.
    for _ in 0..2 * ROUNDS {
        let observed = bridge::observe()?;
        if is_needed_without_pods(wanted) {
            for (setting, value) in IPV6_SETTINGS {
                switch_link(IpFamily::V6, BRIDGE, setting, value)?;
            }
        }
        let steps = next_steps(wanted, pods, &observed);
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
    let pid = procfs::text(tasks_directory().join("k8s.io").join(id).join("init.pid"));
    let process = pid.parse().ok().filter(|pid| *pid > 0).and_then(Pid::from_raw);
    let Some(Ok(pidfd)) = process.map(|process| pidfd_open(process, PidfdFlags::empty())) else { return Ok(false) };
    // The PID may be another process's by now.
    if !procfs::text(format!("/proc/{pid}/cgroup")).contains(id) || procfs::exits_within(&pidfd, Duration::ZERO) {
        return Ok(false);
    }
    pidfd_send_signal(&pidfd, Signal::KILL)?;
    Ok(true)
}
