//! The agent's own overlay task, alone in a network namespace of the crowd's host.

use std::{fs, future::pending, sync::mpsc, thread, time::Duration};

use anyhow::{Context, Result};
use evenkeel_agent::{
    network::overlay,
    parts::{AwaitedBy, Registry, SharedClients, Waker},
};
use evenkeel_plan::node::conditions::Affects;
use evenkeel_testkit::usage::{Usage, processes};
use tokio::{runtime::Builder, sync::watch};

use crate::{
    api::Api,
    ground::{BINARY, Ground, until},
    place::Place,
};

const GATEWAY: &str = "10.83.0.1";
/// Every cable has the same two, as each is a network of its own.
const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];
const CHANGES: u16 = 200;
/// Far above the numbers of the Nodes that stay.
const PASSING_NODE: u16 = 8000;
const BETWEEN_CHANGES: Duration = Duration::from_millis(30);

pub fn run(place: Place) -> Result<()> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        let Api(clients) = Api::connect(|file| Ok(fs::read_to_string(file)?))?;
        let (_clients, shared) = watch::channel(Some(clients));
        let mut registry = Registry::new(Waker(mpsc::channel().0));
        let reconciler = overlay::Overlay::new(SharedClients::new(shared));
        let handle = registry.start("overlay", Affects::NOTHING, AwaitedBy::Nothing, reconciler);
        handle.set_input(Some(overlay::Input { name: place.name(), overlay: place.overlay(place.subnet()) }));
        pending().await
    })
}

pub struct OverlayHost {
    pub place: Place,
    pid: u32,
}

/// Makes each host's namespace, its cable and its Node.
pub fn build(ground: &Ground, places: &[Place]) -> Result<()> {
    // All namespaces share the kernel's bounded table of learnt neighbours, so these are fixed.
    let cable = |place: &Place| {
        let name = place.name();
        let address = place.address();
        let [inner, outer] = MACS;
        format!(
            "printf '%s\\n' 'netns add {name}' \
               'link add {name} address {outer} up type veth peer name eth0 address {inner} netns {name}' \
               'route add {address} dev {name}' 'neighbour add {address} lladdr {inner} dev {name}' | ip -batch -
             printf '%s\\n' 'link set lo up' 'link set eth0 up' 'address add {address} dev eth0' \
               'route add default via {GATEWAY} dev eth0 onlink' 'neighbour add {GATEWAY} lladdr {outer} dev eth0' \
               | ip -netns {name} -batch -\n"
        )
    };
    ground.crowd.write("/root/cables.sh", String::from_iter(places.iter().map(cable)))?;
    ground.crowd.sh("echo 1 >/proc/sys/net/ipv4/ip_forward; . ./cables.sh")?.success()?;
    ground.in_crowd(ground.api.create_all(places.iter().copied(), false))
}

/// Each has a `/run` of its own, as on a host of its own.
pub fn start(ground: &Ground, places: &[Place]) -> Result<Vec<OverlayHost>> {
    let launch = |place: &Place| {
        let name = place.name();
        let number = place.number;
        let inside = format!("mount -t tmpfs run /run; mkdir /run/evenkeel; exec {BINARY} overlay-host {number}");
        format!("ip netns exec {name} sh -ec '{inside}' >/dev/null 2>>hosts.log & echo $!\n")
    };
    let pids = ground.crowd.sh(&String::from_iter(places.iter().map(launch)))?.success()?;
    pids.lines().zip(places).map(|(pid, &place)| Ok(OverlayHost { place, pid: pid.parse()? })).collect()
}

pub fn stop(ground: &Ground, hosts: Vec<OverlayHost>) -> Result<()> {
    let end = |host: &OverlayHost| format!("kill {}\n", host.pid);
    ground.crowd.sh(&String::from_iter(hosts.iter().map(end)))?.success().map(drop)
}

/// Returns once each has a route to exactly that many peers.
pub fn await_peers(ground: &Ground, hosts: &[OverlayHost], peers: usize) -> Result<()> {
    hosts.iter().try_for_each(|host| {
        until(&format!("the routes of {}", host.place.name()), || {
            let routes = ground.crowd.read_to_string(format!("/proc/{}/net/route", host.pid));
            let routes = routes.with_context(|| ground.crowd.read_to_string("/root/hosts.log").unwrap_or_default())?;
            Ok(routes.lines().filter(|route| route.starts_with("flannel")).count() == peers)
        })
    })
}

/// The mean of one host.
pub fn usage(ground: &Ground, hosts: &[OverlayHost]) -> Result<Usage> {
    let all = processes(&ground.crowd)?;
    let own = hosts.iter().filter_map(|host| all.get(&host.pid)).map(|process| process.usage).sum::<Usage>();
    Ok(Usage { cpu: own.cpu / u32::try_from(hosts.len())?, pss_mib: own.pss_mib / hosts.len() as f64 })
}

/// Lets Nodes come and go, and gives the CPU time that each of those changes has cost a host. That includes the full
/// resyncs of all peers that fall into that time.
pub fn cost_of_a_change(ground: &Ground, hosts: &[OverlayHost], peers: usize) -> Result<Duration> {
    let before = usage(ground, hosts)?;
    let passing = || (PASSING_NODE..PASSING_NODE + CHANGES / 2).map(Place::object);
    for place in passing() {
        ground.in_crowd(ground.api.create(place, true))?;
        thread::sleep(BETWEEN_CHANGES);
    }
    await_peers(ground, hosts, peers + passing().len())?;
    for place in passing() {
        ground.in_crowd(ground.api.delete(place))?;
        thread::sleep(BETWEEN_CHANGES);
    }
    await_peers(ground, hosts, peers)?;
    Ok(usage(ground, hosts)?.cpu.saturating_sub(before.cpu) / u32::from(CHANGES))
}
