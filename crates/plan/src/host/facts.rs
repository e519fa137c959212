//! What is known of a host before it is touched.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use evenkeel_config::IpFamily;
use ipnet::IpNet;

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
    pub ipv6: Ipv6Support,
    /// The main table's routes, without those to IPv6 link-local and multicast addresses.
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
        self.find_address(address).is_some()
    }

    /// The interface that has the address, and the address with its prefix length.
    pub fn find_address(&self, address: IpAddr) -> Option<(&Interface, &IpNet)> {
        let mut all = self.interfaces.iter().flat_map(|link| link.addresses.iter().map(move |own| (link, own)));
        all.find(|(_, own)| own.addr() == address)
    }

    pub fn default_route(&self, family: IpFamily) -> Option<&Route> {
        let routes = self.routes.iter().filter(|route| IpFamily::of_range(route.destination) == family);
        let defaults = routes.filter(|route| route.destination.prefix_len() == 0);
        defaults.filter(|route| route.interface.is_some()).min_by_key(|route| route.metric)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ipv6Support {
    #[default]
    Enabled,
    /// `net.ipv6.conf.all.disable_ipv6` is 1. Single interfaces may still have IPv6.
    DisabledBySysctl,
    /// The kernel lacks IPv6, or was booted with `ipv6.disable=1`.
    Absent,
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
    /// Of both families, in the kernel's order, which has a family's primary address first. None of them is `unusable`.
    pub addresses: Vec<IpNet>,
    pub unusable: Vec<(IpAddr, Unusable)>,
    /// Those of the addresses that have a lifetime, as one from DHCP or a router advertisement does.
    pub expiring: Vec<IpAddr>,
    /// Those that have a label of their own or are deprecated, which is how virtual IPs are often added.
    pub floating: Vec<IpAddr>,
    pub mac: Option<Mac>,
    /// Present for a VXLAN link.
    pub tunnel: Option<Tunnel>,
}

impl Interface {
    pub fn addresses_in(&self, family: IpFamily) -> impl Iterator<Item = &IpNet> {
        self.addresses.iter().filter(move |own| IpFamily::of_range(**own) == family)
    }

    /// A /32 or a /128, as virtual IPs often are. A /128 with a lifetime does not count, as DHCPv6 leases nothing else.
    pub fn is_host_only(&self, address: &IpNet) -> bool {
        let is_from_dhcpv6 = address.addr().is_ipv6() && self.expiring.contains(&address.addr());
        address.prefix_len() == address.max_prefix_len() && !is_from_dhcpv6
    }

    pub fn looks_floating(&self, address: &IpNet) -> bool {
        self.is_host_only(address) || self.floating.contains(&address.addr())
    }

    /// The addresses of a family in their order, but with those that look floating last. The kernel lists the newest IPv6 address
    /// first, so among those a static one is put before one that expires.
    pub fn own_addresses_first(&self, family: IpFamily) -> impl Iterator<Item = &IpNet> {
        let expires = |own: &IpNet| family == IpFamily::V6 && self.expiring.contains(&own.addr());
        let mut addresses: Vec<_> = self.addresses_in(family).collect();
        addresses.sort_by_key(|own| (self.looks_floating(own), expires(own)));
        addresses.into_iter()
    }
}

/// Why an IPv6 address that an interface has can serve neither a node nor a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    LinkLocal,
    /// A privacy address, which the kernel replaces every day.
    Temporary,
    /// Duplicate address detection has not ended, so no socket can be bound to it yet.
    Tentative,
    /// Duplicate address detection has failed.
    Duplicate,
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LinkLocal => "link-local",
            Self::Temporary => "a temporary address, which the kernel will replace",
            Self::Tentative => "still tentative: its link is down, or duplicate address detection has not ended",
            Self::Duplicate => "in use by another host, as duplicate address detection has found",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tunnel {
    pub vni: u32,
    pub port: u16,
    pub local: Option<IpAddr>,
    /// The index of the link that it sends through.
    pub link: Option<u32>,
    pub learning: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNet,
    /// Absent for a route that leads nowhere, such as a blackhole.
    pub interface: Option<String>,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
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
