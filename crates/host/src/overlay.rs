//! Keeps this node's VXLAN device and routes in place, and removes them.

use std::{fs::OpenOptions, io::Write, net::IpAddr, os::unix::fs::OpenOptionsExt, path::Path, sync::Mutex};

use anyhow::{Context, Result, anyhow};
use evenkeel_config::IpFamily;
use evenkeel_plan::{
    host::facts::Interface,
    network::{
        guard,
        overlay::{Overlay, SUBNET_ENV, SUBNET_ENV_DIRECTORY, device_name},
        peer_changes::PeerChange,
        peers::Peer,
        tunnels::{
            ObservedOverlay, OverlayStep, device_is_configured, is_our_direct_route, next_steps, obstacle,
            peer_change_steps,
        },
    },
};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    files::{self, Change},
    forwarding::switch_link,
    netlink::{self, vxlan},
};

/// Volatile, like all that it describes. It shows that the device and `subnet.env` are ours and not a real flannel's,
/// and gives a restarted agent its peers while the API is away.
const RECORD: &str = "/run/evenkeel/overlay.json";
/// A line for each peer that has come, moved or gone since the record was written.
const PEER_CHANGES: &str = "/run/evenkeel/overlay-shifts.json";
const VERSION: u32 = 1;
/// One round each for the device, its settings and the peers, and one that finds nothing to do.
const ROUNDS: usize = 4;

/// A cancelled task keeps running on its thread, and the next one must wait for it.
static LOCK: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    device: String,
    peers: Option<Vec<Peer>>,
}

/// This node's end, as it was last seen.
#[derive(Clone, Debug)]
pub struct End {
    pub address: IpAddr,
    pub device: u32,
    pub underlay: u32,
    links: Vec<Interface>,
}

impl End {
    /// As the Node announces them.
    pub fn underlay_macs(&self) -> String {
        guard::nodes::underlay_macs(self.underlay, &self.links)
    }
}

/// A device that is right, and so can be announced.
pub struct Ensured {
    pub end: End,
    /// The first failure with a peer or a file, or else what still keeps pods apart.
    pub rest: Result<()>,
}

fn recorded() -> Option<Record> {
    let mut record: Record = serde_json::from_slice(&std::fs::read(RECORD).ok()?).ok()?;
    if let (Some(peers), Ok(peer_changes)) = (&mut record.peers, std::fs::read_to_string(PEER_CHANGES)) {
        for line in peer_changes.lines() {
            if let Ok(peer_change) = serde_json::from_str::<PeerChange>(line) {
                peer_change.apply(peers);
            }
        }
    }
    (record.version == VERSION).then_some(record)
}

/// Repairs whatever differs, and reports each change. Without `peers` it uses the last ones that it was given.
pub fn ensure(overlay: &Overlay, peers: Option<Vec<Peer>>, report: &dyn Fn(String)) -> Result<Ensured> {
    let _lock = LOCK.lock();
    let device = device_name(&overlay.vxlan);
    let earlier = recorded();
    if let Some(earlier) = earlier.as_ref().filter(|earlier| earlier.device != device) {
        remove_locked(std::slice::from_ref(&earlier.device), &overlay.pods)?;
    }
    if overlay.secondary_subnet.is_none() {
        // After a family was rolled back, only the record shows which of its direct routes are ours.
        let peers = earlier.iter().flat_map(|earlier| earlier.peers.iter().flatten());
        let subnets: Vec<_> = peers.filter_map(|peer| peer.secondary_subnet).collect();
        if !subnets.is_empty() {
            remove_direct_routes(&subnets, &netlink::interfaces()?)?;
        }
    }
    let record = Record { version: VERSION, device, peers: peers.or(earlier.and_then(|earlier| earlier.peers)) };
    // A full /run must not keep the routes from being right.
    let saved = files::ensure_file(Path::new(RECORD), &serde_json::to_vec(&record)?, 0o600);
    let saved = saved.and_then(|_| files::remove_file(Path::new(PEER_CHANGES)));
    let (Ensured { end, rest }, subnet_env) = converge(overlay, &record, report)?;
    let written = write_subnet_env(&subnet_env, report);
    Ok(Ensured { end, rest: rest.and(written).and(saved.map(drop)) })
}

/// Applies one peer's change without reading the kernel's state. That is correct only if nothing but such changes has
/// happened since [`ensure`].
pub fn peer_change(
    overlay: &Overlay,
    End { links, .. }: &End,
    peer_change: &PeerChange,
    report: &dyn Fn(String),
) -> Result<()> {
    let _lock = LOCK.lock();
    let mut peer_changes = OpenOptions::new().append(true).create(true).mode(0o600).open(PEER_CHANGES)?;
    peer_changes.write_all(format!("{}\n", serde_json::to_string(peer_change)?).as_bytes())?;
    let device = device_name(&overlay.vxlan);
    let underlay = overlay.underlay(links).map_err(|why| anyhow!(why))?;
    for step in peer_change_steps(overlay, underlay, links, peer_change) {
        vxlan::apply(&step, &device, links).map_err(|error| explain(&step, &device, error))?;
        report(format!("{device}: {step}"));
    }
    Ok(())
}

fn write_subnet_env(subnet_env: &str, report: &dyn Fn(String)) -> Result<()> {
    if !Path::new(SUBNET_ENV_DIRECTORY).is_dir() {
        files::ensure_dir(Path::new(SUBNET_ENV_DIRECTORY), 0o755)?;
    }
    if files::ensure_file(Path::new(SUBNET_ENV), subnet_env.as_bytes(), 0o644)? != Change::None {
        report(format!("wrote {SUBNET_ENV}"));
    }
    Ok(())
}

fn converge(
    overlay: &Overlay,
    Record { device, peers, .. }: &Record,
    report: &dyn Fn(String),
) -> Result<(Ensured, String)> {
    let mut failure = None;
    let mut reached = None;
    // Twice as many, for a change that someone makes in the meantime.
    for _ in 0..2 * ROUNDS {
        let links = netlink::interfaces()?;
        let own = links.iter().find(|link| link.name == *device);
        let index = own.map(|own| own.index);
        // A host may have IPv6 turned off for new links.
        if overlay.subnet_in(IpFamily::V6).is_some() {
            switch_link(IpFamily::V6, device, "disable_ipv6", "0")?;
        }
        let entries = own.map(vxlan::entries).transpose();
        let entries = entries.context("cannot list the neighbours")?.unwrap_or_default();
        let seen = ObservedOverlay { routes: netlink::routes(&links)?, links, entries };
        let underlay = overlay.underlay(&seen.links).map_err(|why| anyhow!(why))?;
        let steps = next_steps(overlay, underlay, peers.as_deref(), &seen);
        reached = None;
        if let Some(device) = index
            && device_is_configured(overlay, underlay, &seen)
        {
            let end =
                End { address: underlay.address, device, underlay: underlay.link.index, links: seen.links.clone() };
            let subnet_env = overlay.subnet_env(underlay);
            if steps.is_empty() {
                let obstacle = obstacle(overlay, underlay, peers.as_deref().unwrap_or_default(), &seen.routes);
                let rest = obstacle.map_or(Ok(()), |why| Err(anyhow!(why)));
                return Ok((Ensured { end, rest }, subnet_env));
            }
            reached = Some((end, subnet_env));
        }
        failure = None;
        // One peer's failure does not hold up the others.
        for step in steps {
            match vxlan::apply(&step, device, &seen.links) {
                Ok(()) => report(format!("{device}: {step}")),
                Err(error) => failure = failure.or(Some(explain(&step, device, error))),
            }
        }
    }
    let failure = failure.unwrap_or_else(|| anyhow!("another program keeps changing {device} or its routes"));
    let Some((end, subnet_env)) = reached else { return Err(failure) };
    Ok((Ensured { end, rest: Err(failure) }, subnet_env))
}

fn explain(step: &OverlayStep, device: &str, error: std::io::Error) -> anyhow::Error {
    let cause = match (step, error.raw_os_error()) {
        (OverlayStep::CreateDevice { .. }, Some(libc::EOPNOTSUPP)) => {
            anyhow!("the kernel has no VXLAN; try `modprobe vxlan`")
        }
        (OverlayStep::CreateDevice { .. }, Some(libc::EEXIST)) => {
            anyhow!("another VXLAN link has the same VNI and port")
        }
        (OverlayStep::SetDeviceUp { .. }, Some(libc::EADDRINUSE)) => {
            anyhow!("its UDP port is taken; `ss -ulpn` shows by what")
        }
        _ => error.into(),
    };
    cause.context(format!("{device}: cannot {step}"))
}

/// The device that the agent has created since the host booted, unless it has been removed again.
pub fn recorded_device() -> Option<String> {
    recorded().map(|record| record.device)
}

/// Removes these devices, the direct routes into these ranges and `subnet.env`.
pub fn remove(devices: &[String], pod_ranges: &[IpNet]) -> Result<()> {
    let _lock = LOCK.lock();
    remove_locked(devices, pod_ranges)
}

fn remove_direct_routes(ranges: &[IpNet], links: &[Interface]) -> Result<()> {
    for route in netlink::routes(links)?.into_iter().filter(|route| is_our_direct_route(route, ranges)) {
        let step = OverlayStep::DeleteRoute(route);
        vxlan::apply(&step, "", links).with_context(|| format!("cannot {step}"))?;
    }
    Ok(())
}

fn remove_locked(devices: &[String], pod_ranges: &[IpNet]) -> Result<()> {
    let links = netlink::interfaces()?;
    remove_direct_routes(pod_ranges, &links)?;
    for link in &links {
        if link.tunnel.is_some() && devices.contains(&link.name) {
            netlink::delete_link(link)?;
        }
    }
    let subnet_env = Path::new(SUBNET_ENV);
    for path in [subnet_env, &files::temporary_beside(subnet_env), Path::new(PEER_CHANGES), Path::new(RECORD)] {
        files::remove_file(path)?;
    }
    Ok(())
}
