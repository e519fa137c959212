//! The kernel's settings for single links, and what keeps a host that forwards IPv6 listening to its router.

use std::{collections::BTreeSet, fs, net::IpAddr, path::Path};

use anyhow::{Context, Result};
use evenkeel_config::IpFamily;
use evenkeel_plan::network::{IPV6_FORWARDING, forwarding::may_lead_to_a_router};

use crate::{files, netlink, procfs};

/// The links whose `accept_ra` we have raised. It exists if it was we who turned forwarding on since the host booted.
const RAISED_LINKS: &str = "/run/evenkeel/accept-ra";

/// Not a key for `procfs::sysctl`, because a link's name may have a dot.
fn path(family: IpFamily, link: &str, setting: &str) -> String {
    let directory = if family == IpFamily::V4 { "ipv4" } else { "ipv6" };
    format!("/proc/sys/net/{directory}/conf/{link}/{setting}")
}

/// Gives a link's setting this value if it exists and has another. Returns true if so.
pub(crate) fn switch_link(family: IpFamily, link: &str, setting: &str, value: &str) -> Result<bool> {
    let path = path(family, link, setting);
    let found = procfs::text(&path);
    if found.is_empty() || found == value {
        return Ok(false);
    }
    let written = files::absent_as_none(fs::write(&path, format!("{value}\n")));
    Ok(written.with_context(|| format!("cannot set {setting} to {value} for {link}"))?.is_some())
}

/// Call before IPv6 forwarding is turned on, and again for links that come later. Returns the changes.
///
/// A host that forwarded before we came is a router, and ignores advertisements on purpose.
pub(crate) fn keep_router_advertisements(node_addresses: &[IpAddr], links_changed: bool) -> Result<Vec<String>> {
    let record = Path::new(RAISED_LINKS);
    let has_record = files::exists(record)?;
    let is_due = (has_record && links_changed) || procfs::sysctl(IPV6_FORWARDING).as_deref() == Some("0");
    if !is_due {
        return Ok(Vec::new());
    }
    let mut changes = Vec::new();
    let mut raised: BTreeSet<_> = procfs::text(record).lines().map(String::from).collect();
    let links = netlink::interfaces()?;
    let routes = netlink::routes(&links)?;
    for link in links.into_iter().filter(|link| may_lead_to_a_router(link, node_addresses, &routes)) {
        let is_at_default = procfs::text(path(IpFamily::V6, &link.name, "accept_ra")) == "1";
        if is_at_default && switch_link(IpFamily::V6, &link.name, "accept_ra", "2")? {
            changes.push(format!("set accept_ra to 2 for {}, which keeps its router despite forwarding", link.name));
            raised.insert(link.name);
        }
    }
    if !has_record || !changes.is_empty() {
        // A full /run must not keep the pod network from being set up.
        let _ = files::ensure_file(record, Vec::from_iter(raised).join("\n").as_bytes(), 0o600);
    }
    Ok(changes)
}

/// Undoes [`keep_router_advertisements`], unless forwarding stays on.
pub fn restore_router_advertisements() -> Result<()> {
    if procfs::sysctl(IPV6_FORWARDING).as_deref() == Some("0") {
        for link in procfs::text(RAISED_LINKS).lines() {
            if procfs::text(path(IpFamily::V6, link, "accept_ra")) == "2" {
                switch_link(IpFamily::V6, link, "accept_ra", "1")?;
            }
        }
    }
    files::remove_file(Path::new(RAISED_LINKS)).map(drop)
}
