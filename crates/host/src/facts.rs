//! Gathers facts about the host, and changes nothing.

use std::{
    collections::BTreeSet,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use evenkeel_api::layout::{CNI_BIN, CNI_CONFIG_DIR, DEFAULT_STATE, KUBELET_ROOT, LOGS, Layout};
use evenkeel_config::Network;
use evenkeel_plan::{
    host::{
        facts::{Facts, Holder, Ipv6Support, KernelFeature, Listener, Mount},
        platform::Platform,
    },
    network::ruleset,
    node::{
        claims::{SYSCTLS, listed_directories, watched_directories},
        preflight::{HOST_BINARIES, is_foreign},
    },
};
use rustix::{
    fs::{Access, access},
    thread::{CapabilitySet, capabilities},
};

use crate::{binaries, cgroups, containerd, mounts, netlink, procfs, resolver, sockets};

const BINARY_TIMEOUT: Duration = Duration::from_secs(20);

pub fn gather(layout: &Layout) -> Result<Facts> {
    thread::scope(|scope| {
        let versions = HOST_BINARIES.map(|(name, _)| (name, scope.spawn(move || version_of(name))));
        let tables = scope.spawn(|| binaries::attempt("nft", &["list", "tables"], "", BINARY_TIMEOUT)?.success());
        let mut facts = gather_without_binaries(layout)?;
        facts.binaries.extend(versions.into_iter().filter_map(|(name, run)| Some((name.into(), run.join().ok()?))));
        match (tables.join(), facts.binaries.get_mut("nft")) {
            (Ok(Ok(listing)), _) => facts.tables = ruleset::tables(&listing).collect(),
            (Ok(Err(error)), Some(nft @ Ok(_))) => {
                *nft = Err(format!("it cannot use the kernel's nf_tables: {error:#}"))
            }
            _ => {}
        }
        Ok(facts)
    })
}

fn gather_without_binaries(layout: &Layout) -> Result<Facts> {
    let mounts = mounts::list()?;
    let interfaces = netlink::interfaces()?;
    let uname = rustix::system::uname();
    let kernel_release = uname.release().to_string_lossy().into_owned();
    let fixed = [KUBELET_ROOT, CNI_BIN, CNI_CONFIG_DIR, LOGS].map(PathBuf::from);
    let written = fixed.into_iter().chain([layout.state.clone(), layout.etcd.clone(), layout.containerd_root()]);
    let kubelet_root = mounts::resolve(Path::new(KUBELET_ROOT));
    let layouts = std::slice::from_ref(layout);
    Ok(Facts {
        privileged: rustix::process::geteuid().is_root()
            && is_capable(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN),
        host_name: uname.nodename().to_string_lossy().into_owned(),
        missing_features: missing_features(&kernel_release),
        kernel_release,
        cgroups: cgroups::survey(&mounts),
        memory_bytes: memory_bytes()?,
        ipv6: ipv6_support(),
        routes: netlink::routes(&interfaces)?,
        interfaces,
        resolvers: resolver::pod_resolver_candidates(),
        names_resolver: !resolver::of_host().is_empty(),
        listeners: foreign_listeners(layouts)?,
        udp_sockets: sockets::udp_sockets()?,
        sysctls: SYSCTLS.iter().filter_map(|(key, _)| Some(((*key).into(), procfs::sysctl(key)?))).collect(),
        disks: written.map(|path| Ok((path.clone(), mounts::disk(&path, &mounts)?))).collect::<Result<_>>()?,
        absent_directories: watched_directories(layout)
            .into_iter()
            .filter(|path| path.symlink_metadata().is_err())
            .collect(),
        entries: listed_directories(layout).into_iter().map(|path| (path.clone(), names_in(&path))).collect(),
        kubelet_files: names_in(&kubelet_root)
            .into_iter()
            .filter(|name| holds_a_file(&kubelet_root.join(name), &mounts))
            .collect(),
        default_state_is_elsewhere: leads_elsewhere(Path::new(DEFAULT_STATE), &mounts),
        kubelets: foreign_kubelets(layouts),
        firewalls: crate::firewall::Active::now().names(),
        selinux: crate::selinux::survey(),
        ..Facts::default()
    })
}

/// The interfaces, the routes and the state of IPv6 alone, which is quick.
pub fn addresses() -> Result<Facts> {
    let interfaces = netlink::interfaces()?;
    Ok(Facts { routes: netlink::routes(&interfaces)?, interfaces, ipv6: ipv6_support(), ..Facts::default() })
}

fn ipv6_support() -> Ipv6Support {
    match procfs::sysctl("net.ipv6.conf.all.disable_ipv6").as_deref() {
        None => Ipv6Support::Absent,
        Some("0") => Ipv6Support::Enabled,
        Some(_) => Ipv6Support::DisabledBySysctl,
    }
}

pub(crate) fn named(name: &str) -> impl Iterator<Item = Holder> {
    let all = procfs::pids().filter_map(procfs::stat).map(|stat| stat.holder);
    all.filter(move |process| process.name == name && procfs::is_native(process.pid))
}

/// The layouts with their state directories as /proc names them.
pub(crate) fn resolved(layouts: &[Layout]) -> Vec<Layout> {
    layouts.iter().map(|layout| Layout { state: mounts::resolve(&layout.state), etcd: layout.etcd.clone() }).collect()
}

pub(crate) fn foreign_kubelets(layouts: &[Layout]) -> Vec<Holder> {
    let layouts = resolved(layouts);
    let foreign = |kubelet: &Holder| procfs::running(kubelet.pid).is_some_and(|seen| is_foreign(&seen, &layouts));
    named("kubelet").filter(foreign).collect()
}

/// Our own processes are recognized by their executables, because the agent can replace one before its record is read.
fn foreign_listeners(layouts: &[Layout]) -> Result<Vec<Listener>> {
    let layouts = resolved(layouts);
    let foreign = |holder: &Holder| {
        let ours = procfs::running(holder.pid).is_some_and(|seen| !is_foreign(&seen, &layouts));
        !(ours && procfs::is_native(holder.pid)) && procfs::stat(holder.pid).is_some_and(|stat| !stat.ending)
    };
    Ok(sockets::listeners()?.into_iter().filter(|listener| listener.holder.as_ref().is_none_or(foreign)).collect())
}

pub fn platform(layout: &Layout, address: IpAddr, network: &Network) -> Result<Platform> {
    let interfaces = netlink::interfaces()?;
    let interface = interfaces.iter().find(|interface| interface.addresses.iter().any(|own| own.addr() == address));
    let addressed = interfaces.iter().filter(|link| !link.addresses.is_empty());
    let (resolv_conf, dns_settings) = resolver::conf_for_pods(network);
    Ok(Platform {
        systemd: systemd_is_init(),
        can_lower_oom_score: is_capable(CapabilitySet::SYS_RESOURCE) && !in_user_namespace(),
        // The conntrack files exist only while their module is loaded. This file always exists, but only in the initial
        // network namespace.
        owns_conntrack: ["/proc/sys/net/core/netdev_max_backlog", "/sys/module"]
            .iter()
            .all(|path| access(*path, Access::WRITE_OK).is_ok()),
        resolvers: dns_settings.pod_resolvers(network),
        dns_settings,
        resolv_conf: resolv_conf.exists().then_some(resolv_conf),
        mtu: interface.with_context(|| format!("no interface has the node's address, {address}"))?.mtu,
        mtus: addressed.map(|link| (link.name.clone(), link.mtu)).collect(),
        iptables: binaries::find("iptables").is_some(),
        // ZFS and Btrfs report a size that moves a little with use, and every change would restart the kubelet.
        disk_bytes: round_down(mounts::disk(&layout.state, &[])?.total_bytes),
        // These two move a little from one boot to the next.
        memory_bytes: round_down(memory_bytes()?),
        pid_limit: round_down(pid_limit()?),
        containerd: containerd::facts(),
    })
}

fn memory_bytes() -> Result<u64> {
    let total = procfs::field("/proc/meminfo", "MemTotal");
    let kibibytes = total.and_then(|total| total.strip_suffix(" kB")?.parse::<u64>().ok());
    Ok(kibibytes.context("/proc/meminfo has no MemTotal")? * 1024)
}

/// The kubelet takes the lower of these as the node's capacity too.
fn pid_limit() -> Result<u64> {
    let limits =
        ["kernel.pid_max", "kernel.threads-max"].into_iter().filter_map(|key| procfs::sysctl(key)?.parse().ok());
    limits.min().context("cannot read kernel.pid_max")
}

/// Keeps the three leading bits.
fn round_down(bytes: u64) -> u64 {
    let dropped = bytes.checked_ilog2().unwrap_or(0).saturating_sub(2);
    bytes >> dropped << dropped
}

pub fn systemd_is_init() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The names in a directory, or none if it cannot be read.
pub fn names_in(directory: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

pub fn leads_elsewhere(directory: &Path, mounts: &[Mount]) -> bool {
    let resolved = mounts::resolve(directory);
    directory.is_symlink() || mounts.iter().any(|mount| mount.point == resolved)
}

fn holds_a_file(path: &Path, mounts: &[Mount]) -> bool {
    if mounts.iter().any(|mount| mount.point == path) {
        return false;
    }
    !path.symlink_metadata().is_ok_and(|found| found.is_dir())
        || names_in(path).iter().any(|name| holds_a_file(&path.join(name), mounts))
}

fn is_capable(needed: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}

fn in_user_namespace() -> bool {
    let map = procfs::text("/proc/self/uid_map");
    !map.is_empty() && !map.split_whitespace().eq(["0", "0", "4294967295"])
}

fn version_of(name: &str) -> Result<String, String> {
    let output = binaries::attempt(name, &["--version"], "", BINARY_TIMEOUT);
    // BusyBox's applets work, but answer `--version` with their usage.
    let version =
        output.and_then(|output| if output.stderr.contains("BusyBox") { Ok(output.stderr) } else { output.success() });
    version.map(|text| text.lines().next().unwrap_or_default().into()).map_err(|error| format!("{error:#}"))
}

fn missing_features(release: &str) -> BTreeSet<KernelFeature> {
    let exists = |path: &str| Path::new(path).exists();
    let index = |name| procfs::text(format!("/lib/modules/{release}/modules.{name}"));
    let modules = index("dep") + &index("builtin");
    let has = |name: &str| exists(&format!("/sys/module/{name}")) || modules.contains(&format!("/{name}.ko"));
    // Built-in link drivers may leave no trace, so only an index can prove them missing.
    let may_have = |name| modules.is_empty() || has(name);
    let features = [
        (
            KernelFeature::Namespaces,
            ["net", "pid", "ipc", "uts"].iter().all(|ns| exists(&format!("/proc/self/ns/{ns}"))),
        ),
        (KernelFeature::Seccomp, procfs::field("/proc/self/status", "Seccomp").is_some()),
        (KernelFeature::KernelLog, exists("/dev/kmsg")),
        (KernelFeature::Overlay, has("overlay") || procfs::text("/proc/filesystems").contains("\toverlay")),
        (KernelFeature::Conntrack, has("nf_conntrack") || exists("/proc/sys/net/netfilter/nf_conntrack_max")),
        (KernelFeature::BridgeNetfilter, has("br_netfilter") || exists("/proc/sys/net/bridge")),
        (KernelFeature::Bridge, may_have("bridge")),
        (KernelFeature::Veth, may_have("veth")),
        (KernelFeature::Vxlan, may_have("vxlan")),
    ];
    features.into_iter().filter(|(_, present)| !present).map(|(feature, _)| feature).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_in_the_way_unless_a_binary_of_ours_holds_it() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        let state = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let layout = Layout { state: state.path().into(), etcd: state.path().join("etcd") };
        let is_in_the_way =
            |layouts: &[Layout]| foreign_listeners(layouts).unwrap().iter().any(|found| found.address == address);
        assert!(is_in_the_way(std::slice::from_ref(&layout)));

        let mut holder = hold_from_the_store(&layout, socket);
        let sees_kubelet = |layouts: &[Layout]| foreign_kubelets(layouts).iter().any(|found| found.pid == holder.id());
        let ours = [layout];
        // The child gets its name a moment after its start, and one of another test can share the socket as briefly.
        let deadline = std::time::Instant::now() + BINARY_TIMEOUT;
        while !(sees_kubelet(&[]) && is_in_the_way(&[]) && !is_in_the_way(&ours)) {
            assert!(std::time::Instant::now() < deadline, "the port's holder is not known by its binary");
        }
        assert!(!sees_kubelet(&ours));
        drop(holder.stdin.take());
        holder.wait().unwrap();
    }

    /// Runs a shell as a stored kubelet that has no record, and hands it the socket.
    fn hold_from_the_store(layout: &Layout, socket: std::net::TcpListener) -> std::process::Child {
        use std::process::{Command, Stdio};
        let stored = layout.store().join("sha256/0/kubelet");
        // Another process copies it, because a file that one of our threads has open for writing cannot be run.
        assert!(Command::new("install").args(["-D", "/bin/sh"]).arg(&stored).status().unwrap().success());
        Command::new(&stored).stdin(Stdio::piped()).stdout(std::os::fd::OwnedFd::from(socket)).spawn().unwrap()
    }

    #[test]
    fn empty_directories_and_mounted_volumes_are_nobodys_state() {
        let dir = tempfile::tempdir().unwrap();
        let volume = dir.path().join("pods/1/volume");
        fs::create_dir_all(&volume).unwrap();
        assert!(!holds_a_file(dir.path(), &[]));
        fs::write(volume.join("data"), "").unwrap();
        assert!(holds_a_file(dir.path(), &[]));
        assert!(!holds_a_file(dir.path(), &[Mount { point: volume, ..Mount::default() }]));
    }
}
