//! The facts of a host that rendering depends on. Each is stable, because a change restarts components.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use super::{containerd::ContainerdFacts, resolv_conf::ResolvConf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform {
    /// systemd is process 1, so it owns the cgroup tree.
    pub systemd: bool,
    /// Root has `CAP_SYS_RESOURCE`, without which no process can lower its OOM score.
    pub can_lower_oom_score: bool,
    /// The connection tracking limits can be written. They cannot from inside a network namespace.
    pub owns_conntrack: bool,
    /// The file that names the real resolvers, rather than systemd-resolved's stub. Absent if the host has none.
    pub resolv_conf: Option<PathBuf>,
    /// What that file says.
    pub dns_settings: ResolvConf,
    /// Those in that file that a pod can reach: the IPv4 ones that are not on loopback.
    pub resolvers: Vec<IpAddr>,
    /// The MTU of the interface that has the node's address.
    pub mtu: u32,
    /// That of each interface with an address, for a node whose overlay uses another.
    pub mtus: BTreeMap<String, u32>,
    /// The host has `iptables`, which portmap needs before version 1.6.
    pub iptables: bool,
    /// The size of the file system that holds the state directory.
    pub disk_bytes: u64,
    pub memory_bytes: u64,
    /// How many processes and threads the kernel allows.
    pub pid_limit: u64,
    pub containerd: ContainerdFacts,
}
