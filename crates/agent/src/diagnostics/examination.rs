//! Measures what `doctor` judges.

use std::{
    fs,
    io::Write,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use evenkeel_api::{
    inspection::{Contact, DiskTest, Examination, PathTest, PodRoute, PortTest, TunnelTest},
    layout::Layout,
    membership::Role,
    node_state::NodeState,
    status::Status,
};
use evenkeel_config::{IpFamily, Network};
use evenkeel_host::{
    logs,
    netlink::{self, routing},
    ping, resolver,
};
use evenkeel_plan::{
    diagnostics::doctor,
    network::{dns_relay, overlay::device_name},
};
use evenkeel_transport::reach;
use futures::{StreamExt, future::join_all, stream};
use ipnet::IpNet;
use tokio::task::spawn_blocking;

use super::{dates::dates, disk_usage, lookups};

const SYNCS: u32 = 20;
const SYNCS_FOR: Duration = Duration::from_secs(2);
const SYNC_HANGS_AFTER: Duration = Duration::from_secs(8);
const PEERS_AT_ONCE: usize = 32;
const SMALL_PING: u16 = 100;
/// How many sizes are tried below the overlay's MTU.
const PING_SIZES: u16 = 32;
const POD_LOGS: &str = "/var/log/pods";

pub fn clock_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis().try_into().unwrap_or(i64::MAX))
}

/// `node` is absent on a host that is not a node yet.
pub async fn examine(
    layout: Layout,
    node: Option<NodeState>,
    peers: Vec<Contact>,
    status: Option<Status>,
) -> Examination {
    let mut paths = Vec::new();
    let own = node.clone();
    let may_write = !status.as_ref().is_some_and(doctor::has_failing_disk);
    let of_host = spawn_blocking(move || examine_host(&layout, own.as_ref(), may_write));
    let own = node.clone();
    let may_ask_dns = status.as_ref().is_none_or(|status| status.dns_policies.ingress.is_empty());
    let lookups =
        spawn_blocking(move || own.as_ref().filter(|_| may_ask_dns).map_or(Ok((None, Vec::new())), lookups::test));
    if let Some(node) = &node {
        let tests: Vec<_> = peers.iter().map(|peer| test_path(node, peer)).collect();
        paths = stream::iter(tests).buffered(PEERS_AT_ONCE).collect().await;
    }
    let mut of_host = of_host.await.unwrap_or_default();
    if let Ok(lookups) = lookups.await {
        (of_host.cluster_dns, of_host.lookups) = or_gap(lookups, &mut of_host.gaps);
    }
    Examination { paths, status, clock_ms: clock_ms(), ..of_host }
}

fn or_gap<T: Default>(measured: Result<T>, gaps: &mut Vec<String>) -> T {
    measured.map_err(|error| gaps.push(format!("{error:#}"))).unwrap_or_default()
}

fn examine_host(layout: &Layout, node: Option<&NodeState>, may_write: bool) -> Examination {
    let mut gaps = Vec::new();
    let can_relay =
        node.is_some_and(|node| dns_relay::is_possible(&node.generations.running_generation().config.cluster));
    let network =
        node.map(|node| node.generations.running_generation().config.cluster.network.clone()).unwrap_or_default();
    Examination {
        dates: node.map(|node| or_gap(dates(layout, node), &mut gaps)).unwrap_or_default(),
        disks: or_gap(test_disks(layout, node.is_none_or(|node| node.role == Role::Controller), may_write), &mut gaps),
        resolvers: or_gap(lookups::test_resolvers(node, &network), &mut gaps),
        lacks_pod_resolver: resolver::conf_for_pods(&network).1.pod_resolvers(&network).is_empty() && !can_relay,
        dns_loop: dns_loop(),
        gaps,
        ..Examination::default()
    }
}

fn test_disks(layout: &Layout, has_etcd: bool, may_write: bool) -> Result<Vec<DiskTest>> {
    let mut disks: Vec<(u64, DiskTest)> = Vec::new();
    for (wanted, is_etcds) in [(&layout.etcd, true), (&layout.state, false)] {
        if is_etcds && !has_etcd {
            continue;
        }
        let directory = wanted.ancestors().find(|directory| directory.is_dir()).unwrap_or(Path::new("/"));
        let found =
            rustix::fs::statvfs(directory).with_context(|| format!("cannot look at {}", directory.display()))?;
        if disks.iter().all(|(id, _)| *id != found.f_fsid) {
            let free_bytes = found.f_bavail.saturating_mul(found.f_frsize);
            let total_bytes = found.f_blocks.saturating_mul(found.f_frsize);
            // A disk that cannot be written is reported as full, or by preflight.
            let sync_ms = if is_etcds && may_write { time_syncs_apart(directory) } else { None };
            let mut disk =
                DiskTest { directory: wanted.clone(), free_bytes, total_bytes, sync_ms, ..DiskTest::default() };
            if disk.is_nearly_full() {
                let (users, is_complete) =
                    disk_usage::largest_users(directory, total_bytes.saturating_sub(free_bytes), layout)?;
                disk.users = users;
                disk.has_more_users = !is_complete;
            }
            disks.push((found.f_fsid, disk));
        }
    }
    Ok(disks.into_iter().map(|(_, disk)| disk).collect())
}

/// On a thread that is left behind if the disk hangs.
fn time_syncs_apart(directory: &Path) -> Option<f64> {
    let (sender, result) = mpsc::channel();
    let directory = directory.to_owned();
    thread::spawn(move || sender.send(time_syncs(&directory).ok()));
    result.recv_timeout(SYNC_HANGS_AFTER).unwrap_or(Some(SYNC_HANGS_AFTER.as_secs_f64() * 1e3))
}

/// The mean time in ms to append and sync, as etcd does to its WAL. The file has no name, so nothing is left behind.
fn time_syncs(directory: &Path) -> std::io::Result<f64> {
    let mut file = tempfile::tempfile_in(directory)?;
    let start = Instant::now();
    let mut count = 0;
    while count < SYNCS && start.elapsed() < SYNCS_FOR {
        file.write_all(&[1; 4096])?;
        file.sync_data()?;
        count += 1;
    }
    Ok(start.elapsed().as_secs_f64() * 1e3 / f64::from(count))
}

/// CoreDNS exits after it reports a loop, so the report is in the newest log of a container.
fn dns_loop() -> Option<String> {
    let inside = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let pods =
        inside(POD_LOGS.into()).filter(|pod| pod.file_name().to_string_lossy().starts_with("kube-system_coredns"));
    pods.flat_map(|pod| inside(pod.path())).find_map(|container| {
        let newest =
            inside(container.path()).max_by_key(|log| log.metadata().and_then(|metadata| metadata.modified()).ok())?;
        doctor::loop_in(&logs::tail(&newest.path(), 0, 4096).ok()?)
    })
}

async fn test_path(node: &NodeState, peer: &Contact) -> PathTest {
    let is_itself = peer.name == node.identity.name;
    let test_port = async |(of, address): (&'static str, SocketAddr)| PortTest {
        of: of.into(),
        port: address.port(),
        is_open: reach::connects(address).await.is_ok(),
    };
    let start_pings = |subnet: Option<IpNet>| {
        let network = node.generations.running_generation().config.cluster.network.clone();
        let host = peer.endpoints.node_api.ip();
        spawn_blocking(move || test_tunnel(&network, subnet.filter(|_| !is_itself)?.network(), host))
    };
    let tunnel = start_pings(peer.pod_subnet);
    let secondary = start_pings(node.secondary_pod_subnet.and(peer.secondary_pod_subnet));
    let endpoints = join_all(doctor::endpoints(node.role, peer, is_itself).into_iter().map(test_port)).await;
    PathTest {
        to: peer.name.clone(),
        endpoints,
        tunnel: tunnel.await.ok().flatten(),
        secondary_tunnel: secondary.await.ok().flatten(),
    }
}

/// `end` is the peer's end of the overlay.
fn test_tunnel(network: &Network, end: IpAddr, host: IpAddr) -> Option<TunnelTest> {
    let port = network.vxlan_port()?;
    let device = device_name(&network.vxlan);
    let mtu = netlink::interfaces().ok()?.into_iter().find(|link| link.name == device)?.mtu;
    let largest = u16::try_from(mtu).unwrap_or(u16::MAX);
    let sizes: Vec<_> = (SMALL_PING..=largest).rev().step_by(usize::from(largest / PING_SIZES).max(1)).collect();
    let largest_answered = ping::largest_answered(end, &sizes).ok()?.map(u32::from);
    let host_answers = largest_answered.is_some() || ping::largest_answered(host, &[SMALL_PING]).ok()?.is_some();
    Some(TunnelTest {
        family: IpFamily::of(end),
        port,
        mtu,
        largest_answered,
        host_answers,
        route: pod_route(&device, end, host).ok(),
    })
}

/// A tunnelled packet is routed twice: to the peer's end of the overlay, and then to its host.
fn pod_route(device: &str, end: IpAddr, host: IpAddr) -> Result<PodRoute> {
    let routes = netlink::routes(&netlink::interfaces()?)?;
    let is_direct = routes.iter().any(|route| route.direct && route.destination.contains(&end));
    Ok(doctor::pod_route(device, is_direct, (end, routing::route_to(end)?), (host, routing::route_to(host)?)))
}
