//! IPv4 and IPv6.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpAdd, IpNet};
use serde::{Deserialize, Serialize};

/// It is spelled as in Kubernetes' objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum IpFamily {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

impl IpFamily {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn of_range(range: IpNet) -> Self {
        Self::of(range.addr())
    }

    pub fn other(self) -> Self {
        if self == Self::V4 { Self::V6 } else { Self::V4 }
    }

    /// `0.0.0.0` or `::`.
    pub fn unspecified(self) -> IpAddr {
        if self == Self::V4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
    }

    /// What nftables calls the family, in a table's name and in a match.
    pub fn nft_name(self) -> &'static str {
        if self == Self::V4 { "ip" } else { "ip6" }
    }

    /// The type of the family's addresses in an nftables set.
    pub fn nft_address_type(self) -> &'static str {
        if self == Self::V4 { "ipv4_addr" } else { "ipv6_addr" }
    }

    /// The first of the ranges that is of this family.
    pub fn first_range(self, ranges: &[IpNet]) -> Option<IpNet> {
        ranges.iter().copied().find(|range| Self::of_range(*range) == self)
    }

    /// The prefix length of a node's pod subnet, if the config gives none. These are Kubernetes' defaults.
    pub fn default_node_prefix(self) -> u8 {
        if self == Self::V4 { 24 } else { 64 }
    }

    /// The bytes that a VXLAN tunnel between addresses of this family adds to each packet.
    pub fn vxlan_overhead(self) -> u16 {
        if self == Self::V4 { 50 } else { 70 }
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

/// The address that is `offset` after the start of the range.
pub fn nth_address(range: IpNet, offset: u32) -> IpAddr {
    match range {
        IpNet::V4(range) => range.network().saturating_add(offset).into(),
        IpNet::V6(range) => range.network().saturating_add(u128::from(offset)).into(),
    }
}

/// Ranges of different families never overlap.
pub fn ranges_overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}
