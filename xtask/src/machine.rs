//! What the machine must have installed.

use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::shell::{Run, as_root, find};

/// A program, and its package for apt and for dnf.
pub struct Need(&'static str, &'static str, &'static str);

/// The hosts borrow the machine's programs, so this is also what a node needs.
pub const LAB: &[Need] = &[Need("ip", "iproute2", "iproute"), Need("nft", "nftables", "nftables")];
pub const TESTS: &[Need] = &[
    Need("systemd", "systemd", "systemd"),
    Need("slirp4netns", "slirp4netns", "slirp4netns"),
    Need("ps", "procps", "procps-ng"),
    Need("script", "bsdutils", "util-linux-script"),
    Need("iptables-legacy", "iptables", "iptables-legacy"),
    Need("iptables-nft", "iptables", "iptables-nft"),
    Need("curl", "curl", "curl"),
    Need("faketime", "faketime", "libfaketime"),
    Need("openssl", "openssl", "openssl"),
    Need("age", "age", "age"),
    Need("zstd", "zstd", "zstd"),
    Need("ssh", "openssh-client", "openssh-clients"),
    Need("dash", "dash", "dash"),
    Need("mkfs.ext4", "e2fsprogs", "e2fsprogs"),
    Need("losetup", "mount", "util-linux"),
    RPM,
];
/// Only to try the RPM. Making it needs no program.
pub const RPM: Need = Need("rpm", "rpm", "rpm");
pub const CONFORMANCE: &[Need] = &[
    Need("systemd", "systemd", "systemd"),
    Need("slirp4netns", "slirp4netns", "slirp4netns"),
    Need("curl", "curl", "curl"),
];
pub const DIST: &[Need] = &[Need("dpkg-deb", "dpkg", "dpkg"), Need("git", "git", "git")];
pub const BENCH: &[Need] = &[
    Need("systemd", "systemd", "systemd"),
    Need("zstd", "zstd", "zstd"),
    Need("iperf3", "iperf3", "iperf3"),
    Need("curl", "curl", "curl"),
    Need("h2load", "nghttp2-client", "nghttp2"),
];
pub const VM: &[Need] = &[
    Need("qemu-system-x86_64", "qemu-system-x86", "qemu-system-x86-core"),
    Need("mmdebstrap", "mmdebstrap", "mmdebstrap"),
    Need("mkfs.ext4", "e2fsprogs", "e2fsprogs"),
];

pub fn install(needs: &[&[Need]]) -> Result<()> {
    let missing: Vec<_> = needs.iter().copied().flatten().filter(|need| find(need.0).is_none()).collect();
    let binaries = missing.iter().map(|need| need.0).collect::<Vec<_>>().join(", ");
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing {binaries}");
    if has_apt() {
        update_apt()?;
        let apt = ["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "-qq", "--no-install-recommends"];
        as_root("env").args(apt).args(missing.iter().map(|need| need.1)).run()
    } else if find("dnf").is_some() {
        as_root("dnf").args(["install", "-y"]).args(missing.iter().map(|need| need.2)).run()
    } else {
        bail!("this machine has neither apt nor dnf; install {binaries}, and run this again")
    }
}

pub fn has_apt() -> bool {
    find("apt-get").is_some()
}

pub fn debian_mirror() -> Result<String> {
    let mirrors = Command::new("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).read()?;
    mirrors.lines().next().map(String::from).context("this machine's apt knows no Debian mirror")
}

pub fn has_micromamba() -> bool {
    Command::new("micromamba").arg("--version").succeeds_quietly()
}

/// Does work that downloads with apt. Its lists may be absent or old, but updating them needs root, so that comes last.
pub fn with_apt_lists(work: impl Fn() -> Result<()>) -> Result<()> {
    if Command::new("apt-cache").args(["show", "busybox-static"]).succeeds_quietly() {
        match work() {
            Ok(()) => return Ok(()),
            Err(error) => eprintln!("{error:#}\nTrying again with fresh package lists"),
        }
    }
    update_apt()?;
    work()
}

fn update_apt() -> Result<()> {
    as_root("apt-get").args(["update", "-qq"]).run()
}
