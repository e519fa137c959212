//! The VXLAN overlay in flannel's format: this node's end of it.

use std::net::Ipv4Addr;

use evenkeel_api::node_state::generations::Generation;
use evenkeel_config::{Node, Provider, Vxlan};
use ipnet::Ipv4Net;

use super::ranges::Ranges;
use crate::host::{facts::Interface, mac::Mac};

pub const SUBNET_ENV: &str = "/run/flannel/subnet.env";
pub const SUBNET_ENV_DIRECTORY: &str = "/run/flannel";
pub(crate) const OVERHEAD: u32 = 50;
const ETHERNET_MTU: u32 = 1500;

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

/// What the config asks of this node's end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlay {
    pub vxlan: Vxlan,
    pub pods: Ipv4Net,
    pub subnet: Ipv4Net,
    pub mac: Mac,
    pub node_address: Ipv4Addr,
    /// Absent: the one with the node's address.
    pub interface: Option<String>,
}

/// The link and the address that carry the tunnels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Underlay<'a> {
    pub link: &'a Interface,
    pub address: Ipv4Addr,
}

impl Overlay {
    /// Absent with another provider.
    pub fn of(generation: &Generation, ranges: &Ranges, id: &str, address: Ipv4Addr, subnet: Ipv4Net) -> Option<Self> {
        let network = &generation.config.cluster.network;
        if network.provider != Provider::Vxlan {
            return None;
        }
        Some(Self {
            vxlan: network.vxlan,
            pods: ranges.pods,
            subnet: subnet.trunc(),
            mac: Mac::of(id, subnet),
            node_address: address,
            interface: generation.node().and_then(|node: &Node| node.overlay_interface.clone()),
        })
    }

    pub fn underlay<'a>(&self, links: &'a [Interface]) -> Result<Underlay<'a>, String> {
        underlay(self.interface.as_deref(), self.node_address, links)
    }

    pub fn mtu(&self, underlay: Underlay) -> u32 {
        pod_mtu(&self.vxlan, underlay.link.mtu)
    }

    pub fn subnet_env(&self, underlay: Underlay) -> String {
        let gateway = gateway(self.subnet);
        let pods = self.pods;
        let length = self.subnet.prefix_len();
        let mtu = self.mtu(underlay);
        format!("FLANNEL_NETWORK={pods}\nFLANNEL_SUBNET={gateway}/{length}\nFLANNEL_MTU={mtu}\nFLANNEL_IPMASQ=true\n")
    }
}

/// The bridge's address, which the CNI plugins give to no pod.
pub fn gateway(subnet: Ipv4Net) -> Ipv4Addr {
    Ipv4Addr::from_bits(subnet.network().to_bits().saturating_add(1))
}

pub fn device_name(vxlan: &Vxlan) -> String {
    format!("flannel.{}", vxlan.vni)
}

pub fn underlay<'a>(chosen: Option<&str>, node: Ipv4Addr, links: &'a [Interface]) -> Result<Underlay<'a>, String> {
    let has_node = |link: &&Interface| link.addresses.iter().any(|own| own.addr() == node);
    let Some(name) = chosen else {
        let link = links.iter().find(has_node).ok_or(format!("no interface has the node's address, {node}"))?;
        return Ok(Underlay { link, address: node });
    };
    let link = links.iter().find(|link| link.name == name).ok_or(format!("there is no interface `{name}`"))?;
    let first = link.own_addresses_first().map(Ipv4Net::addr).find(|address| can_be_a_host(*address));
    let address = if has_node(&link) { Some(node) } else { first };
    Ok(Underlay { link, address: address.ok_or(format!("{name} has no usable IPv4 address"))? })
}

pub fn can_be_a_host(address: Ipv4Addr) -> bool {
    let is_special = address.is_loopback() || address.is_link_local() || address.is_multicast();
    !(is_special || address.is_broadcast() || address.octets()[0] == 0)
}

/// The MTU of the pods and the device. Direct routing does not raise it, because some peer may need the tunnel.
pub fn pod_mtu(vxlan: &Vxlan, link_mtu: u32) -> u32 {
    // An address on loopback is reached through other links, of which loopback's MTU says nothing.
    let default = if link_mtu > u16::MAX.into() { ETHERNET_MTU } else { link_mtu };
    vxlan.mtu.map_or(default, |mtu| link_mtu.min(mtu.into())).saturating_sub(OVERHEAD)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::node::preflight::tests::interface;

    pub fn overlay() -> Overlay {
        let subnet = "10.244.1.0/24".parse().unwrap();
        Overlay {
            vxlan: Vxlan::default(),
            pods: "10.244.0.0/16".parse().unwrap(),
            subnet,
            mac: Mac::of("me", subnet),
            node_address: "192.0.2.1".parse().unwrap(),
            interface: None,
        }
    }

    pub fn links() -> Vec<Interface> {
        vec![
            Interface { index: 2, mtu: 1400, ..interface("eth0", "192.0.2.1/24") },
            Interface { index: 3, mtu: 9000, ..interface("eth1", "198.51.100.1/24") },
        ]
    }

    #[test]
    fn a_mac_never_changes_and_names_its_subnet() {
        let subnet = "10.244.7.0/24".parse().unwrap();
        // SHA-256 of "abc" starts with ba7816bf.
        assert_eq!(Mac::of("abc", subnet).to_string(), "ba:78:16:bf:f4:07");
        assert!(Mac::of("abc", subnet).belongs_to(subnet));
        assert!(!Mac::of("abc", subnet).belongs_to("10.244.8.0/24".parse().unwrap()));
        assert!((0..64).all(|id| Mac::of(&id.to_string(), subnet).is_unicast()));
    }

    #[test]
    fn a_mac_is_six_pairs_of_digits() {
        assert_eq!("BA:78:16:bf:f4:07".parse(), Ok(Mac([0xba, 0x78, 0x16, 0xbf, 0xf4, 7])));
        for text in ["", "ba7816bff407", "ba:78:16:bf:f4", "ba:78:16:bf:f4:07:00", "+a:78:16:bf:f4:07", "é:é:é:é:é:é"]
        {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_chosen_interface_gives_the_address_and_the_mtu() {
        let mut overlay = overlay();
        let links = links();
        assert_eq!(
            overlay.subnet_env(overlay.underlay(&links).unwrap()),
            "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\nFLANNEL_MTU=1350\nFLANNEL_IPMASQ=true\n"
        );
        overlay.interface = Some("eth1".into());
        let underlay = overlay.underlay(&links).unwrap();
        assert_eq!((underlay.address, overlay.mtu(underlay)), ([198, 51, 100, 1].into(), 8950));
        overlay.interface = Some("eth2".into());
        assert_eq!(overlay.underlay(&links).unwrap_err(), "there is no interface `eth2`");
    }

    #[test]
    fn a_configured_mtu_only_lowers_that_of_the_link() {
        let vxlan = Vxlan { mtu: Some(1450), ..Vxlan::default() };
        assert_eq!([1500, 1400].map(|link| pod_mtu(&vxlan, link)), [1400, 1350]);
        assert_eq!(pod_mtu(&Vxlan::default(), 65536), 1450);
    }
}
