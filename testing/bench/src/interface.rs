//! What `cargo xtask bench` and this program agree on. xtask includes this file, as a dependency on this crate would
//! make every `cargo xtask` command build the product's crates first.

use clap::ValueEnum;

// Files of the kit, which is the directory that xtask prepares and each host sees.
pub const WEB_ARCHIVE: &str = "web.tar";
pub const OLDER_BUNDLE: &str = "older.bundle";
pub const ETCD_ARCHIVE: &str = "newer-etcd.tar";

/// The image in [`WEB_ARCHIVE`], which serves `/etc` on port 80.
pub const WEB_IMAGE: &str = "bench.invalid/web:1";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Benchmark {
    /// One node against kubeadm's: its start, idle memory and CPU, API latency, the balancer, and a reboot
    Up,
    /// The CPU of an idle controller and an idle worker, by process
    Idle,
    /// Three controllers and two workers from nothing, against kubeadm
    Cluster,
    /// How soon `up` reports a bad flag
    BadFlag,
    /// A controller's join against kubeadm's
    Join,
    /// The time until the API works again after a controller loses power
    Failover,
    /// Pod-to-pod TCP against a hand-made VXLAN link
    Throughput,
    /// 1,000 NetworkPolicies and 10,000 pods: a label change, throughput, new connections and memory
    NetworkPolicy,
    /// From the corruption of an etcd member to three healthy voters
    Repair,
    /// The longest time for which the API is away during an upgrade of three controllers
    Upgrade,
    /// `site render` of 1,000 and of 10,000 documents
    Render,
}
