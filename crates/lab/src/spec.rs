//! What a lab is made of.

use std::{
    env, fmt,
    ops::RangeInclusive,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

const HOSTS: RangeInclusive<u8> = 1..=250;
const MTUS: RangeInclusive<u16> = 576..=9000;
const SMALLEST_IPV6_MTU: u16 = 1280;
const SYSTEMD: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];

/// A lab's name, which is safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        if (1..=40).contains(&text.len()) && text.bytes().all(allowed) && !text.starts_with('-') {
            Ok(Self(text.into()))
        } else {
            Err("a lab's name is up to 40 lower-case letters, digits and hyphens, with no hyphen first".into())
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// What runs as process 1 of each host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    /// The machine's systemd, with none of the machine's services.
    Systemd,
    /// A process that only reaps orphans. Nothing starts at boot.
    Plain,
}

impl Init {
    /// systemd, where the machine has it.
    pub fn best_available() -> Self {
        if systemd().is_ok() { Self::Systemd } else { Self::Plain }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Systemd => "systemd",
            Self::Plain => "plain",
        }
    }
}

/// Which addresses the hosts have. They keep 127.0.0.1 and their link-local IPv6 address in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Families {
    #[default]
    Ipv4,
    Ipv6,
    Dual,
}

impl Families {
    pub fn has_ipv4(self) -> bool {
        self != Self::Ipv6
    }

    pub fn has_ipv6(self) -> bool {
        self != Self::Ipv4
    }

    /// The value of `network.podCIDRs` for a cluster with these families.
    pub fn pod_ranges(self) -> Vec<&'static str> {
        self.select("10.244.0.0/16", "fd00:244::/56")
    }

    /// The value of `network.serviceCIDRs`.
    pub fn service_ranges(self) -> Vec<&'static str> {
        self.select("10.96.0.0/12", "fd00:96::/112")
    }

    /// Both settings, as YAML on one line, to put between the braces of `network: {}`.
    pub fn network_settings(self) -> String {
        format!("podCIDRs: {:?}, serviceCIDRs: {:?}", self.pod_ranges(), self.service_ranges())
    }

    /// IPv4 comes first.
    pub(crate) fn select<T>(self, ipv4: T, ipv6: T) -> Vec<T> {
        match self {
            Self::Ipv4 => vec![ipv4],
            Self::Ipv6 => vec![ipv6],
            Self::Dual => vec![ipv4, ipv6],
        }
    }
}

pub(crate) fn systemd() -> Result<PathBuf> {
    let found = SYSTEMD.iter().map(PathBuf::from).find(|path| path.is_file());
    found.context("systemd is not installed on this machine; install it, or use the plain init")
}

/// A file or directory of the machine that every host sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

impl Share {
    pub fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: target.into(), writable: false }
    }

    pub fn writable(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { writable: true, ..Self::read_only(source, target) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub hosts: u8,
    pub init: Init,
    /// The hosts can reach whatever the machine can.
    pub uplink: bool,
    /// Of the network between the hosts.
    pub mtu: u16,
    pub shares: Vec<Share>,
    /// The size of each host's disk, in GiB. Absent: the disk is a directory of the machine's.
    #[serde(default)]
    pub disk_gib: Option<u16>,
    #[serde(default)]
    pub families: Families,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            hosts: 1,
            init: Init::Plain,
            uplink: false,
            mtu: 1500,
            shares: Vec::new(),
            disk_gib: None,
            families: Families::Ipv4,
        }
    }
}

impl Spec {
    /// Refuses a lab that cannot be made on this machine, and makes the shared paths absolute.
    pub fn checked(&self) -> Result<Self> {
        ensure!(HOSTS.contains(&self.hosts), "a lab has {} to {} hosts", HOSTS.start(), HOSTS.end());
        ensure!(MTUS.contains(&self.mtu), "the MTU must be from {} to {}", MTUS.start(), MTUS.end());
        if self.families.has_ipv6() {
            ensure!(self.mtu >= SMALLEST_IPV6_MTU, "IPv6 needs an MTU of {SMALLEST_IPV6_MTU} or more");
            ensure!(Path::new("/proc/sys/net/ipv6").exists(), "this machine's kernel has no IPv6");
        }
        ensure!(
            !self.uplink || self.families.has_ipv4(),
            "the uplink carries only IPv4, so its hosts need that family"
        );
        let mut spec = self.clone();
        for Share { source, target, .. } in &mut spec.shares {
            *source = source.canonicalize().with_context(|| format!("cannot share {}", source.display()))?;
            let climbs = target.components().any(|part| part == Component::ParentDir);
            if !target.is_absolute() || target.parent().is_none() || climbs {
                bail!("cannot share at {}: it must be an absolute path below /", target.display());
            }
        }
        require("ip", "iproute2")?;
        if self.uplink {
            require("slirp4netns", "slirp4netns")?;
            require("nft", "nftables")?;
        }
        if let Some(size) = self.disk_gib {
            ensure!(size > 0, "a disk has at least 1 GiB");
            require("mkfs.ext4", "e2fsprogs")?;
            require("losetup", "mount or util-linux")?;
            ensure!(Path::new("/dev/loop-control").exists(), "disks of a fixed size need the kernel's loop devices");
        }
        if self.init == Init::Systemd {
            systemd()?;
        }
        Ok(spec)
    }
}

fn require(binary: &str, package: &str) -> Result<()> {
    let found = env::split_paths(crate::daemon::PATH).any(|directory| directory.join(binary).is_file());
    ensure!(found, "the lab needs the binary {binary}; install the package {package}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_the_labs_directory() {
        for bad in ["", ".", "..", "a/b", "/a", "-a", "A", "a b", "é", &"a".repeat(41)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
        assert_eq!("ci-42".parse::<Name>().unwrap().as_str(), "ci-42");
    }

    #[test]
    fn ipv6_is_refused_where_it_cannot_work() {
        let refusal = |spec: Spec| spec.checked().unwrap_err().to_string();
        assert!(refusal(Spec { families: Families::Dual, mtu: 1279, ..Spec::default() }).contains("MTU of 1280"));
        assert!(refusal(Spec { families: Families::Ipv6, uplink: true, ..Spec::default() }).contains("only IPv4"));
    }

    #[test]
    fn a_share_cannot_land_outside_the_host() {
        for bad in ["share", "/", "/a/../../b"] {
            let spec = Spec { shares: vec![Share::read_only("/", bad)], ..Spec::default() };
            assert!(spec.checked().unwrap_err().to_string().starts_with("cannot share at"), "{bad}");
        }
    }
}
