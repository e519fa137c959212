//! The probe's network namespace, its link to the pods' bridge, and the leases of its addresses.
//!
//! Only the agent's descriptor holds the namespace, so the kernel removes it and its link when the agent ends.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Write},
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{OpenOptionsExt, symlink},
    },
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::layout::BRIDGE;
use evenkeel_config::IpFamily;
use evenkeel_plan::{
    host::facts::Interface,
    network::{
        overlay::{Overlay, device_name},
        probe::{self, LEASE_OWNER, LINK},
    },
};
use ipnet::IpNet;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::{
    containerd::cni_files::leases,
    facts::names_in,
    files,
    netlink::{self, link_named, veth},
    procfs,
};

/// A symbolic link to the agent's descriptor, for other processes.
const NAMESPACE: &str = "/run/evenkeel/agent/probe-namespace";
const OF_THIS_THREAD: &str = "/proc/thread-self/ns/net";

/// A cancelled task keeps running on its thread, and the next one must wait for it.
static LOCK: Mutex<()> = Mutex::new(());

/// In the namespace. With the first two, pods that remember an earlier holder of an address learn of the new one sooner.
const SYSCTLS: [(&str, &str); 5] = [
    ("net.ipv4.conf.all.arp_notify", "1"),
    ("net.ipv6.conf.eth0.ndisc_notify", "1"),
    ("net.ipv6.conf.eth0.accept_ra", "0"),
    ("net.ipv6.conf.eth0.accept_dad", "0"),
    ("net.ipv6.conf.eth0.disable_ipv6", "0"),
];

#[derive(Debug)]
pub struct Attachment {
    namespace: File,
    host: File,
    /// The index of the host's end.
    link: u32,
    /// One in each of the node's subnets, and with its prefix length.
    pub addresses: Vec<IpNet>,
    pub mtu: u32,
}

pub enum Attached {
    Yes(Arc<Attachment>),
    /// No pod has run since the boot, or the bridge was deleted.
    NoBridge,
    NoFreeAddress(IpNet),
}

impl Attachment {
    /// Does the work on this thread, in the namespace. A socket that it opens stays there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        enter(&self.namespace, &self.host, work)
    }
}

/// As [`Attachment::enter`], from any process. Does nothing if the node has no probe.
pub fn within<T>(work: impl FnOnce() -> T) -> io::Result<Option<T>> {
    let Some(namespace) = files::absent_as_none(File::open(NAMESPACE))? else { return Ok(None) };
    enter(&namespace, &File::open(OF_THIS_THREAD)?, work).map(Some)
}

fn enter<T>(namespace: &File, back: &File, work: impl FnOnce() -> T) -> io::Result<T> {
    let switch = |to: &File| move_into_link_name_space(to.as_fd(), Some(LinkNameSpaceType::Network));
    switch(namespace)?;
    let result = work();
    if switch(back).is_err() {
        // Whatever else the thread did would reach the wrong network.
        std::process::abort();
    }
    Ok(result)
}

/// Returns `current` if that is still in place, and otherwise attaches a new namespace. It never changes the bridge.
pub fn ensure(overlay: &Overlay, current: Option<Arc<Attachment>>) -> Result<Attached> {
    let _lock = LOCK.lock();
    let (Some(bridge), Some(device)) = (link_named(BRIDGE)?, link_named(&device_name(&overlay.vxlan))?) else {
        return remove_locked().map(|()| Attached::NoBridge);
    };
    let mut addresses = Vec::new();
    for subnet in overlay.subnets() {
        let mut held = current.iter().flat_map(|current| &current.addresses).map(IpNet::addr);
        let Some(address) = lease(&leases(), subnet, held.find(|held| subnet.contains(held)))? else {
            return remove_locked().map(|()| Attached::NoFreeAddress(subnet));
        };
        addresses.push(IpNet::new(address, subnet.prefix_len())?);
    }
    // The overlay's device has the pods' MTU.
    let link = link_named(LINK)?.filter(|link| probe::is_attached(link, &bridge, device.mtu));
    if let (Some(current), Some(link)) = (current, link)
        && current.link == link.index
        && current.addresses == addresses
    {
        return Ok(Attached::Yes(current));
    }
    let attachment = attach(&bridge, addresses, device.mtu);
    Ok(Attached::Yes(Arc::new(attachment.with_context(|| format!("cannot attach {LINK} to {BRIDGE}"))?)))
}

pub fn remove() -> Result<()> {
    let _lock = LOCK.lock();
    remove_locked()
}

/// The link goes first, because a pod can have the address as soon as the lease is gone.
fn remove_locked() -> Result<()> {
    detach()?;
    release_all_but(&[])
}

fn release_all_but(kept: &[IpNet]) -> Result<()> {
    let directory = leases();
    let others = leased(&directory).into_iter().filter(|address| kept.iter().all(|kept| kept.addr() != *address));
    for address in others.filter(|address| is_ours(&directory, *address)) {
        files::remove_file(&directory.join(address.to_string()))?;
    }
    Ok(())
}

fn detach() -> Result<()> {
    files::absent_as_none(fs::remove_file(NAMESPACE)).with_context(|| format!("cannot remove {NAMESPACE}"))?;
    link_named(LINK)?.iter().try_for_each(netlink::delete_link)
}

fn attach(bridge: &Interface, addresses: Vec<IpNet>, mtu: u32) -> Result<Attachment> {
    // The kernel takes a moment to remove the link of an earlier agent.
    detach()?;
    // The node may have lost a family.
    release_all_but(&addresses)?;
    let namespace = new_namespace()?;
    let mac = probe::mac(addresses.first().context("the node has no pod subnet")?.addr());
    veth::create(LINK, bridge, namespace.as_fd(), mac, mtu)?;
    let link = link_named(LINK)?.context("it was deleted at once")?.index;
    let attachment = Attachment { namespace, host: File::open(OF_THIS_THREAD)?, link, addresses, mtu };
    attachment.enter(|| {
        // The kernel may have no IPv6.
        for (key, value) in SYSCTLS {
            let _ = procfs::set_sysctl(key, value);
        }
        veth::configure(&attachment.addresses)
    })??;
    // A full /run must not stop the tests, which do not need this.
    let _ = symlink(format!("/proc/{}/fd/{}", std::process::id(), attachment.namespace.as_raw_fd()), NAMESPACE);
    Ok(attachment)
}

#[allow(unsafe_code)]
fn new_namespace() -> Result<File> {
    let create = || {
        // SAFETY: only unsharing the file table is unsound.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        File::open(OF_THIS_THREAD)
    };
    let created = thread::Builder::new().spawn(create)?.join().map_err(|_| anyhow!("a thread has panicked"))?;
    created.context("cannot create a network namespace")
}

/// The `host-local` plugin keeps a file for each address that it has given out, and skips any address that has one.
fn leased(directory: &Path) -> BTreeSet<IpAddr> {
    names_in(directory).iter().filter_map(|name| name.parse().ok()).collect()
}

fn is_ours(directory: &Path, address: IpAddr) -> bool {
    procfs::text(directory.join(address.to_string())).lines().next() == Some(LEASE_OWNER)
}

/// Keeps or takes the lease of the address that the probe should hold. `likely` saves reading the pods' leases.
fn lease(directory: &Path, subnet: IpNet, likely: Option<IpAddr>) -> Result<Option<IpAddr>> {
    loop {
        let leased = leased(directory);
        let of_family = leased.iter().rev().filter(|address| IpFamily::of(**address) == IpFamily::of_range(subnet));
        let held = likely.iter().chain(of_family).copied().find(|address| is_ours(directory, *address));
        let Some(wanted) = probe::address(subnet, &leased, held) else { return Ok(None) };
        if held == Some(wanted) {
            return Ok(held);
        }
        if let Some(held) = held {
            files::remove_file(&directory.join(held.to_string()))?;
        }
        match reserve(directory, wanted) {
            // A pod was quicker.
            Err(error) if error.kind() == ErrorKind::AlreadyExists && self::leased(directory) != leased => {}
            reserved => return reserved.map(|()| Some(wanted)).with_context(|| format!("cannot lease {wanted}")),
        }
    }
}

/// As the plugin does it, so that only one of the two gets the address.
fn reserve(directory: &Path, address: IpAddr) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let path = directory.join(address.to_string());
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
    file.write_all(format!("{LEASE_OWNER}\r\neth0").as_bytes()).inspect_err(|_| drop(fs::remove_file(&path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_avoids_the_pods_and_is_found_again_by_the_next_agent() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let subnet = "10.244.1.0/24".parse().unwrap();
        let of = |last: u8| Some(IpAddr::from([10, 244, 1, last]));
        let give_to_a_pod = |name| fs::write(directory.join(name), "sandbox\r\neth0").unwrap();
        give_to_a_pod("10.244.1.254");
        assert_eq!(lease(directory, subnet, None).unwrap(), of(253));
        assert_eq!(lease(directory, subnet, None).unwrap(), of(253));
        // As after the leases were lost.
        give_to_a_pod("10.244.1.253");
        assert_eq!(lease(directory, subnet, of(253)).unwrap(), of(252));
        // Both families' leases are in one directory.
        assert_eq!(lease(directory, "fd00::/112".parse().unwrap(), None).unwrap(), "fd00::ffff".parse().ok());
        assert_eq!(lease(directory, subnet, None).unwrap(), of(252));
        assert_eq!(leased(directory).len(), 4);
    }
}
