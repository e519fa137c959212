//! What is known of a host before it is touched.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use ipnet::Ipv4Net;

use super::mac::Mac;

#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The caller is root, and may mount file systems and change the network.
    pub privileged: bool,
    pub host_name: String,
    pub kernel_release: String,
    pub missing_features: BTreeSet<KernelFeature>,
    pub cgroups: Cgroups,
    pub memory_bytes: u64,
    /// Each host binary's `--version` output, or why it does not run.
    pub binaries: BTreeMap<String, Result<String, String>>,
    pub interfaces: Vec<Interface>,
    /// The main table's IPv4 routes.
    pub routes: Vec<Route>,
    /// The resolvers that a pod can reach.
    pub resolvers: Vec<IpAddr>,
    /// It names any resolver, be it one that only the host can reach.
    pub names_resolver: bool,
    /// Without those of our own binaries.
    pub listeners: Vec<Listener>,
    pub udp_sockets: Vec<Listener>,
    /// The nftables tables, each as `FAMILY NAME`.
    pub tables: BTreeSet<String>,
    /// The values of [`crate::node::claims::SYSCTLS`].
    pub sysctls: BTreeMap<String, String>,
    /// The file system under each directory that we write to.
    pub disks: BTreeMap<PathBuf, Disk>,
    /// Which of [`crate::node::claims::watched_directories`] do not exist.
    pub absent_directories: BTreeSet<PathBuf>,
    /// The names in each of [`crate::node::claims::listed_directories`].
    pub entries: BTreeMap<PathBuf, BTreeSet<String>>,
    /// The names in the kubelet's directory that are or hold a file. Empty directories and mounted volumes do not count.
    pub kubelet_files: BTreeSet<String>,
    /// The default state directory is a link or a mount, so its name does not prove that all in it is ours.
    pub default_state_is_elsewhere: bool,
    /// Every running kubelet that [`crate::node::preflight::is_foreign`].
    pub kubelets: Vec<Holder>,
    /// The active firewall managers, by name.
    pub firewalls: Vec<String>,
    /// Absent if SELinux is off.
    pub selinux: Option<super::selinux::Selinux>,
}

impl Facts {
    pub fn names_in(&self, directory: impl AsRef<Path>) -> impl Iterator<Item = &str> {
        self.entries.get(directory.as_ref()).into_iter().flatten().map(String::as_str)
    }

    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == name)
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.interfaces.iter().flat_map(|interface| &interface.addresses).any(|own| own.addr() == address)
    }

    pub fn default_route(&self) -> Option<&Route> {
        let defaults = self.routes.iter().filter(|route| route.destination.prefix_len() == 0);
        defaults.filter(|route| route.interface.is_some()).min_by_key(|route| route.metric)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KernelFeature {
    Namespaces,
    Seccomp,
    KernelLog,
    Overlay,
    Conntrack,
    Bridge,
    BridgeNetfilter,
    Veth,
    Vxlan,
}

#[derive(Clone, Debug, Default)]
pub struct Cgroups {
    pub v2: bool,
    pub writable: bool,
    pub controllers: BTreeSet<String>,
    /// Processes run in the cgroups that a kubelet makes for pods.
    pub has_pods: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub up: bool,
    pub mtu: u32,
    /// A bridge or a tunnel, for which the host may be routing.
    pub routes_for_others: bool,
    /// The index of the bridge that it is a port of.
    pub bridge: Option<u32>,
    pub veth: bool,
    pub dummy: bool,
    /// The primary address comes first.
    pub addresses: Vec<Ipv4Net>,
    /// Those of the addresses that have a lifetime, as one from DHCP does.
    pub expiring: Vec<Ipv4Addr>,
    /// Those that have a label of their own or are deprecated, which is how virtual IPs are often added.
    pub floating: Vec<Ipv4Addr>,
    pub mac: Option<Mac>,
    /// Present for a VXLAN link.
    pub tunnel: Option<Tunnel>,
}

impl Interface {
    pub fn looks_floating(&self, address: &Ipv4Net) -> bool {
        address.prefix_len() == 32 || self.floating.contains(&address.addr())
    }

    /// The addresses in their order, but with those that look floating last.
    pub fn own_addresses_first(&self) -> impl Iterator<Item = &Ipv4Net> {
        let floating = self.addresses.iter().filter(|own| self.looks_floating(own));
        self.addresses.iter().filter(|own| !self.looks_floating(own)).chain(floating)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tunnel {
    pub vni: u32,
    pub port: u16,
    pub local: Option<Ipv4Addr>,
    /// The index of the link that it sends through.
    pub link: Option<u32>,
    pub learning: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub destination: Ipv4Net,
    /// Absent for a route that leads nowhere, such as a blackhole.
    pub interface: Option<String>,
    pub gateway: Option<Ipv4Addr>,
    pub source: Option<Ipv4Addr>,
    pub metric: u32,
    /// It has our routing protocol number, as the overlay's direct routes do.
    pub direct: bool,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.destination)?;
        if let Some(gateway) = self.gateway {
            write!(f, " via {gateway}")?;
        }
        self.interface.iter().try_for_each(|interface| write!(f, " dev {interface}"))
    }
}

/// A listening TCP socket, or a bound UDP one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    /// Absent when the process is out of sight, in another PID namespace.
    pub holder: Option<Holder>,
}

/// A process, such as one that holds a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub pid: u32,
    pub session: u32,
    pub name: String,
}

impl Holder {
    /// It is one of these processes, or was started by one.
    pub fn is_among(&self, pids: &[u32]) -> bool {
        pids.contains(&self.pid) || pids.contains(&self.session)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disk {
    pub mount_point: PathBuf,
    pub file_system: String,
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub read_only: bool,
    pub no_exec: bool,
    /// Mounts below it propagate to other mount namespaces.
    pub shared: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    pub point: PathBuf,
    /// The file system's `major:minor`.
    pub device: String,
    /// The directory of that file system that is mounted: `/`, except for a bind mount.
    pub root: PathBuf,
    pub file_system: String,
    /// The file system's own options.
    pub options: String,
    pub shared: bool,
}

impl Mount {
    /// The mount that holds `path`: the deepest one above it, and of those the latest.
    pub fn containing<'a>(path: &Path, mounts: &'a [Self]) -> Option<&'a Self> {
        mounts.iter().filter(|mount| path.starts_with(&mount.point)).max_by_key(|mount| mount.point.as_os_str().len())
    }
}

pub fn host_name(facts: &Facts) -> String {
    facts.host_name.trim().trim_end_matches('.').to_ascii_lowercase()
}
