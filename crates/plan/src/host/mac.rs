//! MAC addresses.

use std::{fmt, str::FromStr};

use ipnet::Ipv4Net;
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

impl Mac {
    /// Four bytes from the node's ID, then its subnet's number. Only controllers assign subnets, so that number shows
    /// whose address it is when two Nodes announce it.
    pub fn of(node_id: &str, subnet: Ipv4Net) -> Self {
        let mut bytes = [0; 6];
        bytes[..4].copy_from_slice(&digest(&SHA256, node_id.as_bytes()).as_ref()[..4]);
        bytes[4..].copy_from_slice(&subnet_number(subnet));
        // Locally administered, and unicast.
        bytes[0] = bytes[0] & 0xfc | 0x02;
        Self(bytes)
    }

    pub fn belongs_to(self, subnet: Ipv4Net) -> bool {
        self.0.ends_with(&subnet_number(subnet))
    }

    /// The kernel floods to the all-zero address, and to group addresses.
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self != Self::default()
    }
}

/// It is unique, because a pod range has at most 2^16 subnets.
fn subnet_number(subnet: Ipv4Net) -> [u8; 2] {
    let number = subnet.network().to_bits().checked_shr(32 - u32::from(subnet.prefix_len())).unwrap_or(0);
    (number as u16).to_be_bytes()
}
