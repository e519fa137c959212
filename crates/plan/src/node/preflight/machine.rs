//! Checks of the kernel, the host's binaries and its disks.

use std::path::Path;

use evenkeel_api::layout::{CNI_BIN, KUBELET_ROOT};

use super::{Needs, list};
use crate::host::{
    checks::Finding,
    facts::{Facts, KernelFeature},
};

/// Each binary that the components run from the host, and the package that has it.
pub const HOST_BINARIES: [(&str, &str); 4] =
    [("nft", "nftables"), ("iptables", "iptables"), ("mount", "util-linux"), ("umount", "util-linux")];

/// What kube-proxy's nftables mode needs.
const OLDEST_KERNEL: [u32; 2] = [5, 13];
const OLDEST_NFT: [u32; 3] = [1, 0, 1];

const GIB: u64 = 1 << 30;
/// The binaries take about half of it, and etcd's log and the first images the rest.
const MIN_DISK: u64 = 2 * GIB;
const RECOMMENDED_DISK: u64 = 5 * GIB;
const MIN_ETCD_DISK: u64 = GIB / 2;
const RECOMMENDED_MEMORY: u64 = 3 * GIB / 2;

pub fn kernel(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let mut findings = Vec::new();
    if needs.network.runs_kube_proxy() && is_older(&facts.kernel_release, &OLDEST_KERNEL) {
        let message = format!("the kernel is {}, and kube-proxy's nftables mode needs 5.13", facts.kernel_release);
        findings.push(Finding::failure(message, "upgrade the kernel"));
    }
    let missing = facts.missing_features.iter().filter_map(|feature| {
        let module = |name: &str, purpose: &str| {
            Finding::failure(
                format!("the kernel has no {name} module, which {purpose}"),
                format!("install the running kernel's modules, or reboot if it was upgraded; try `modprobe {name}`"),
            )
        };
        let rebuild = "use a kernel that is built for containers, such as the distribution's own";
        Some(match feature {
            KernelFeature::Namespaces => Finding::failure("the kernel lacks the namespaces that pods need", rebuild),
            KernelFeature::Seccomp => Finding::warning("the kernel lacks seccomp, which some pods ask for", rebuild),
            KernelFeature::KernelLog => Finding::failure(
                "/dev/kmsg is missing, and the kubelet reads it",
                "in a container, pass the device in or run `ln -s /dev/console /dev/kmsg`",
            ),
            KernelFeature::Overlay => module("overlay", "holds the containers' files"),
            KernelFeature::Conntrack => module("nf_conntrack", "Services need"),
            _ if !needs.runs_pod_network() => return None,
            KernelFeature::Bridge => module("bridge", "connects the pods"),
            KernelFeature::Veth => module("veth", "connects the pods"),
            KernelFeature::Vxlan => module("vxlan", "connects the nodes"),
            KernelFeature::BridgeNetfilter => module("br_netfilter", "pods need to reach Services on their own node"),
        })
    });
    findings.extend(missing);
    findings
}

/// Compares the first dotted number in `text`. One that cannot be read gets the benefit of the doubt.
fn is_older(text: &str, oldest: &[u32]) -> bool {
    let from_first_digit = text.trim_start_matches(|c: char| !c.is_ascii_digit());
    let numbers = from_first_digit.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok());
    let found: Vec<u32> = numbers.take(oldest.len()).collect();
    found.len() == oldest.len() && found.as_slice() < oldest
}

pub fn cgroups(facts: &Facts, _: &Needs) -> Vec<Finding> {
    let cgroups = &facts.cgroups;
    if cgroups.controllers.is_empty() && !cgroups.v2 {
        let fix = "run `mount -t cgroup2 none /sys/fs/cgroup`, or start the host's cgroups service";
        return vec![Finding::failure("no cgroups are mounted at /sys/fs/cgroup", fix)];
    }
    let only_v1: &[&str] = if cgroups.v2 { &[] } else { &["cpuacct", "devices", "freezer"] };
    let needed = ["cpu", "cpuset", "memory", "pids"].iter().chain(only_v1).copied();
    let missing: Vec<_> = needed.filter(|name| !cgroups.controllers.contains(*name)).collect();
    let mut findings = Vec::new();
    if !missing.is_empty() {
        let flags: Vec<_> = missing.iter().map(|name| format!("cgroup_enable={name}")).collect();
        findings.push(Finding::failure(
            format!("the kubelet needs cgroup controllers that are not available: {}", list(missing)),
            format!("add `{}` to the kernel's command line and reboot; in a container, delegate them", flags.join(" ")),
        ));
    }
    if !cgroups.writable {
        findings.push(Finding::failure("/sys/fs/cgroup is read-only", "mount the cgroups read-write"));
    }
    findings
}

pub fn binaries(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let check = |(name, package): (&str, &str)| match facts.binaries.get(name)? {
        // The agent then forwards the host ports by itself.
        Err(reason) if name == "iptables" && reason.contains("not installed") => None,
        Err(reason) if name == "iptables" => needs.runs_pod_network().then(|| {
            let message = format!("`iptables` does not work, so pods with a host port will not start: {reason}");
            Finding::warning(message, format!("reinstall or remove the {package} package"))
        }),
        Err(reason) => Some(Finding::failure(
            format!("`{name}` does not work: {reason}"),
            format!("install the {package} package"),
        )),
        Ok(version) if name == "nft" && needs.network.runs_kube_proxy() && is_older(version, &OLDEST_NFT) => {
            Some(Finding::failure(
                format!("`nft` is {version}, and kube-proxy needs 1.0.1"),
                format!("upgrade the {package} package"),
            ))
        }
        Ok(_) => None,
    };
    HOST_BINARIES.into_iter().filter_map(check).collect()
}

pub fn disks(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    let layout = &needs.layout;
    let fresh = needs.claims.is_none();
    let own_etcd_disk = match (facts.disks.get(&layout.etcd), facts.disks.get(&layout.state)) {
        (Some(etcd), Some(state)) => etcd.mount_point != state.mount_point,
        _ => false,
    };
    let mut findings = Vec::new();
    let mut read_only = Vec::new();
    for (path, disk) in &facts.disks {
        let is_state = *path == layout.state;
        let is_etcd = *path == layout.etcd;
        if is_etcd && !own_etcd_disk {
            continue;
        }
        let directory = path.display();
        let mount = disk.mount_point.display();
        let or_move = match (is_etcd, path.starts_with(&layout.state)) {
            (true, _) => ", or set paths.etcd in the Node document",
            (false, true) => ", or set paths.state in the Node document",
            (false, false) => "",
        };
        if disk.read_only && (is_state || is_etcd || !path.starts_with(&layout.state)) {
            read_only.push((&disk.mount_point, directory.to_string(), or_move));
            continue;
        }
        if disk.no_exec && (is_state || path == Path::new(CNI_BIN)) {
            findings.push(Finding::failure(
                format!("binaries cannot run from {directory}, because {mount} is mounted noexec"),
                format!("run `mount -o remount,exec {mount}` and change /etc/fstab{or_move}"),
            ));
        }
        if *path == layout.containerd_root() && ["overlay", "nfs", "nfs4"].contains(&disk.file_system.as_str()) {
            findings.push(Finding::failure(
                format!("{directory} is on {}, where containerd cannot unpack images", disk.file_system),
                format!("mount a local disk or a volume there{or_move}"),
            ));
        }
        if path == Path::new(KUBELET_ROOT) && !disk.shared {
            findings.push(Finding::warning(
                format!("{mount} is not a shared mount, so pods that use mount propagation will not start"),
                format!("run `mount --make-rshared {mount}`, and again at each boot"),
            ));
        }
        if !is_state && !is_etcd {
            continue;
        }
        if disk.file_system == "tmpfs" {
            let message = format!("{directory} is in memory, so the cluster will not survive a reboot");
            findings.push(Finding::warning(message, format!("mount a disk there{or_move}")));
        }
        let (minimum, recommended) = if is_state { (MIN_DISK, RECOMMENDED_DISK) } else { (MIN_ETCD_DISK, 2 * GIB) };
        if disk.free_bytes < recommended {
            // Never fatal on a running node, where `up` may be bringing the fix.
            let fatal = fresh && disk.free_bytes < minimum;
            let wanted = gibibytes(if fatal { minimum } else { recommended });
            let message = format!("{directory} has {} free, and needs {wanted}", gibibytes(disk.free_bytes));
            findings.push(Finding::failure(message, format!("free some space on {mount}{or_move}")).fatal_if(fatal));
        }
    }
    read_only.sort();
    for on_mount in read_only.chunk_by(|one, other| one.0 == other.0) {
        let (mount, directory, or_move) = &on_mount[0];
        let mount = mount.display();
        findings.push(if on_mount.len() == 1 {
            let message = format!("{directory} is on a read-only file system, {mount}");
            Finding::failure(message, format!("mount something writable there{or_move}"))
        } else {
            let directories = list(on_mount.iter().map(|(_, directory, _)| directory.as_str()));
            let message = format!("{directories} are on a read-only file system, {mount}");
            Finding::failure(message, format!("make {mount} writable, or mount something writable on each"))
        });
    }
    findings
}

pub fn memory(facts: &Facts, _: &Needs) -> Vec<Finding> {
    if facts.memory_bytes >= RECOMMENDED_MEMORY {
        return Vec::new();
    }
    let message = format!("the host has {} of memory, which leaves little for pods", gibibytes(facts.memory_bytes));
    vec![Finding::warning(message, "give it 2 GiB or more")]
}

fn gibibytes(bytes: u64) -> String {
    let tenths = bytes.saturating_mul(10) / GIB;
    format!("{}.{} GiB", tenths / 10, tenths % 10)
}
