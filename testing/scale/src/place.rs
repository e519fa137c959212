//! The names and addresses of the nodes that are no lab hosts.

use std::net::{IpAddr, Ipv4Addr};

use evenkeel_config::Vxlan;
use evenkeel_plan::{host::mac::Mac, network::overlay::Overlay};
use ipnet::{IpNet, Ipv4Net};

/// Room for 16,384 nodes.
pub const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 128, 0, 0), 10);
/// Holds every [`Place::address`].
pub const CROWD: &str = "10.80.0.0/14";

#[derive(Clone, Copy)]
pub struct Place {
    kind: Kind,
    pub number: u16,
}

#[derive(Clone, Copy)]
enum Kind {
    Agent,
    Host,
    Object,
}

impl Place {
    /// A simulated agent, which gets its subnet from the controller.
    pub fn agent(number: u16) -> Self {
        Self { kind: Kind::Agent, number }
    }

    /// A network namespace with the real overlay.
    pub fn host(number: u16) -> Self {
        Self { kind: Kind::Host, number }
    }

    /// A Node with nothing behind it.
    pub fn object(number: u16) -> Self {
        Self { kind: Kind::Object, number }
    }

    pub fn name(self) -> String {
        format!("{}-{}", ["agent", "host", "object"][self.kind as usize], self.number)
    }

    pub fn address(self) -> IpAddr {
        let [high, low] = self.number.to_be_bytes();
        [10, 80 + self.kind as u8, high, low].into()
    }

    /// Far above those that the controller hands out, which begin at the range's start.
    pub fn subnet(self) -> IpNet {
        let index = 4096 * self.kind as u32 + u32::from(self.number);
        Ipv4Net::new_assert(Ipv4Addr::from_bits(PODS.network().to_bits() + (index << 8)), 24).into()
    }

    pub fn overlay(self, subnet: IpNet) -> Overlay {
        let mac = Mac::of(&self.name(), subnet);
        let node_address = self.address();
        Overlay {
            vxlan: Vxlan::default(),
            pods: vec![PODS.into()],
            subnet,
            secondary_subnet: None,
            mac,
            node_address,
            interface: None,
        }
    }
}
