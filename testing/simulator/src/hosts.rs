//! The machines, the network between them, and the clock.

use std::net::{IpAddr, SocketAddr};

use evenkeel_api::{etcd::Sockets, membership::Member};
use evenkeel_config::Component;

pub const HOSTS: usize = 5;

/// Since the bootstrap.
pub type Seconds = u32;

#[derive(Default)]
pub struct Hosts {
    pub now: Seconds,
    pub is_off: [bool; HOSTS],
    pub disk_is_full: [bool; HOSTS],
    /// Its etcd has a bad flag, or its port is taken.
    pub is_misconfigured: [bool; HOSTS],
    is_cut: [[bool; HOSTS]; HOSTS],
    repaired_at: [[Seconds; HOSTS]; HOSTS],
}

impl Hosts {
    pub fn linked(&self, one: usize, other: usize) -> bool {
        !(self.is_off[one] || self.is_off[other] || self.is_cut[one][other])
    }

    pub fn is_whole(&self) -> bool {
        !self.is_cut.as_flattened().contains(&true)
    }

    pub fn linked_since(&self, one: usize, other: usize) -> Seconds {
        self.repaired_at[one][other]
    }

    pub fn cut(&mut self, one: usize, other: usize) {
        self.is_cut[one][other] = one != other;
        self.is_cut[other][one] = one != other;
    }

    pub fn repair_links(&mut self) {
        for (is_cut, repaired_at) in self.is_cut.iter_mut().flatten().zip(self.repaired_at.iter_mut().flatten()) {
            if std::mem::take(is_cut) {
                *repaired_at = self.now;
            }
        }
    }

    pub fn unix_time(&self) -> i64 {
        1_800_000_000 + i64::from(self.now)
    }
}

pub fn name(host: usize) -> &'static str {
    ["a", "b", "c", "d", "e"][host]
}

pub fn address(host: usize) -> IpAddr {
    [192, 0, 2, host as u8 + 1].into()
}

pub fn of(member: &Member) -> usize {
    let IpAddr::V4(address) = member.identity.address else { unreachable!("simulated hosts have IPv4 addresses") };
    usize::from(address.octets()[3]) - 1
}

pub fn sockets(host: usize, component: Component) -> Sockets {
    let port = match component {
        Component::Auxiliary(number) => 2379 + 10_000 * u16::from(number),
        Component::Datastore(_) => 6666,
        _ => 2379,
    };
    Sockets { client: SocketAddr::from((address(host), port)), peer: SocketAddr::from((address(host), port + 1)) }
}
