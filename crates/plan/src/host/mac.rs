//! MAC addresses.

use std::{fmt, net::Ipv6Addr, str::FromStr};

use ipnet::IpNet;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl FromStr for Mac {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 6];
        let is_spaced = text.split(':').all(|pair| pair.len() == 2);
        let decoded = is_spaced && hex::decode_to_slice(text.replace(':', ""), &mut bytes).is_ok();
        decoded.then_some(Self(bytes)).ok_or("not a MAC address")
    }
}

impl TryFrom<String> for Mac {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl Mac {
    /// Four bytes from the node's ID, then its subnet's number. Only controllers assign subnets, so that number shows
    /// whose address it is when two Nodes announce it.
    pub fn of(node_id: &str, subnet: IpNet) -> Self {
        let mut bytes = [0; 6];
        bytes[..4].copy_from_slice(&digest(&SHA256, node_id.as_bytes()).as_ref()[..4]);
        bytes[4..].copy_from_slice(&subnet_number(subnet));
        // Locally administered, and unicast.
        bytes[0] = bytes[0] & 0xfc | 0x02;
        Self(bytes)
    }

    pub fn belongs_to(self, subnet: IpNet) -> bool {
        self.0.ends_with(&subnet_number(subnet))
    }

    /// The kernel floods to the all-zero address, and to group addresses.
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self != Self::default()
    }

    /// The IPv6 link-local address that follows from it, by modified EUI-64.
    pub fn link_local(self) -> Ipv6Addr {
        let [a, b, c, d, e, f] = self.0;
        Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }
}

/// It is unique, because a pod range has at most 2^16 subnets.
fn subnet_number(subnet: IpNet) -> [u8; 2] {
    let bits = match subnet {
        IpNet::V4(subnet) => subnet.network().to_bits().into(),
        IpNet::V6(subnet) => subnet.network().to_bits(),
    };
    let number = bits.checked_shr((subnet.max_prefix_len() - subnet.prefix_len()).into()).unwrap_or(0);
    (number as u16).to_be_bytes()
}
