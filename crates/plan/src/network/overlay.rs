//! The VXLAN overlay in flannel's format: this node's end of it.

use std::net::IpAddr;

use evenkeel_api::node_state::{NodeState, generations::Generation};
use evenkeel_config::{IpFamily, Node, Provider, Vxlan, nth_address};
use ipnet::IpNet;

use super::ranges::Ranges;
use crate::host::{facts::Interface, mac::Mac};

pub const SUBNET_ENV: &str = "/run/flannel/subnet.env";
pub const SUBNET_ENV_DIRECTORY: &str = "/run/flannel";
/// The kernel turns IPv6 off on a link with less.
pub const IPV6_MIN_MTU: u32 = 1280;
const ETHERNET_MTU: u32 = 1500;

/// What the config asks of this node's end. One device carries the pods' packets of both families.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlay {
    pub vxlan: Vxlan,
    /// While the cluster gains a family, there is a range in which this node has no subnet yet.
    pub pods: Vec<IpNet>,
    pub subnet: IpNet,
    pub secondary_subnet: Option<IpNet>,
    pub mac: Mac,
    /// Of the primary family, which is that of the underlay.
    pub node_address: IpAddr,
    /// Absent: the one with the node's address.
    pub interface: Option<String>,
}

/// The link and the address that carry the tunnels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Underlay<'a> {
    pub link: &'a Interface,
    pub address: IpAddr,
}

impl Overlay {
    /// Absent with another provider.
    pub fn of(generation: &Generation, ranges: &Ranges, node: &NodeState) -> Option<Self> {
        let network = &generation.config.cluster.network;
        if network.provider != Provider::Vxlan {
            return None;
        }
        Some(Self {
            vxlan: network.vxlan,
            pods: ranges.pod_ranges(),
            subnet: node.pod_subnet.trunc(),
            secondary_subnet: super::node_subnets(ranges, &node.pod_subnets()).get(1).copied(),
            mac: Mac::of(&node.id, node.pod_subnet),
            node_address: node.identity.address,
            interface: generation.node().and_then(|node: &Node| node.overlay_interface.clone()),
        })
    }

    /// The primary family's first.
    pub fn subnets(&self) -> Vec<IpNet> {
        [self.subnet].into_iter().chain(self.secondary_subnet).collect()
    }

    pub fn subnet_in(&self, family: IpFamily) -> Option<IpNet> {
        family.first_range(&self.subnets())
    }

    pub fn is_pod_address(&self, address: IpAddr) -> bool {
        self.pods.iter().any(|pods| pods.contains(&address))
    }

    pub fn underlay<'a>(&self, links: &'a [Interface]) -> Result<Underlay<'a>, String> {
        underlay(self.interface.as_deref(), self.node_address, links)
    }

    pub fn mtu(&self, underlay: Underlay) -> u32 {
        pod_mtu(&self.vxlan, underlay.link.mtu, IpFamily::of(underlay.address))
    }

    pub fn subnet_env(&self, underlay: Underlay) -> String {
        let mut lines = String::new();
        for (family, prefix) in [(IpFamily::V4, "FLANNEL"), (IpFamily::V6, "FLANNEL_IPV6")] {
            if let (Some(pods), Some(subnet)) = (family.first_range(&self.pods), self.subnet_in(family)) {
                lines += &format!("{prefix}_NETWORK={pods}\n{prefix}_SUBNET={}\n", bridge_address(subnet));
            }
        }
        format!("{lines}FLANNEL_MTU={}\nFLANNEL_IPMASQ=true\n", self.mtu(underlay))
    }
}

/// The bridge's address, which the CNI plugins give to no pod.
pub fn gateway(subnet: IpNet) -> IpAddr {
    nth_address(subnet, 1)
}

/// The gateway, with the subnet's prefix length.
pub(super) fn bridge_address(subnet: IpNet) -> IpNet {
    IpNet::new(gateway(subnet), subnet.prefix_len()).unwrap_or(subnet)
}

pub fn device_name(vxlan: &Vxlan) -> String {
    format!("flannel.{}", vxlan.vni)
}

pub fn underlay<'a>(chosen: Option<&str>, node: IpAddr, links: &'a [Interface]) -> Result<Underlay<'a>, String> {
    let has_node = |link: &&Interface| link.addresses.iter().any(|own| own.addr() == node);
    let Some(name) = chosen else {
        let link = links.iter().find(has_node).ok_or(format!("no interface has the node's address, {node}"))?;
        return Ok(Underlay { link, address: node });
    };
    let link = links.iter().find(|link| link.name == name).ok_or(format!("there is no interface `{name}`"))?;
    let family = IpFamily::of(node);
    let first = link.own_addresses_first(family).map(IpNet::addr).find(|address| can_be_a_host(*address));
    let address = if has_node(&link) { Some(node) } else { first };
    Ok(Underlay { link, address: address.ok_or(format!("{name} has no usable {family} address"))? })
}

pub fn can_be_a_host(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast() || address.octets()[0] == 0,
        IpAddr::V6(address) => address.is_unicast_link_local() || address.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

/// The bytes that the tunnel adds to a pod's packet: an Ethernet, a VXLAN, a UDP and an IP header.
pub fn overhead(underlay: IpFamily) -> u32 {
    underlay.vxlan_overhead().into()
}

/// The MTU of the pods and the device. Direct routing does not raise it, because some peer may need the tunnel.
pub fn pod_mtu(vxlan: &Vxlan, link_mtu: u32, underlay: IpFamily) -> u32 {
    // An address on loopback is reached through other links, of which loopback's MTU says nothing.
    let default = if link_mtu > u16::MAX.into() { ETHERNET_MTU } else { link_mtu };
    vxlan.mtu.map_or(default, |mtu| link_mtu.min(mtu.into())).saturating_sub(overhead(underlay))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::node::preflight::tests::interface;

    pub fn overlay() -> Overlay {
        let subnet = "10.244.1.0/24".parse().unwrap();
        Overlay {
            vxlan: Vxlan::default(),
            pods: vec!["10.244.0.0/16".parse().unwrap()],
            subnet,
            secondary_subnet: None,
            mac: Mac::of("me", subnet),
            node_address: "192.0.2.1".parse().unwrap(),
            interface: None,
        }
    }

    pub fn dual_stack() -> Overlay {
        let pods = ["10.244.0.0/16", "fd00:244::/56"].map(|range| range.parse().unwrap());
        Overlay { pods: pods.into(), secondary_subnet: "fd00:244:0:1::/64".parse().ok(), ..overlay() }
    }

    pub fn ipv6_only() -> Overlay {
        let subnet = "fd00:244:0:1::/64".parse().unwrap();
        let pods = vec!["fd00:244::/56".parse().unwrap()];
        Overlay { pods, subnet, mac: Mac::of("me", subnet), node_address: "2001:db8::1".parse().unwrap(), ..overlay() }
    }

    pub fn links() -> Vec<Interface> {
        let mut eth0 = Interface { index: 2, mtu: 1400, ..interface("eth0", "192.0.2.1/24") };
        eth0.addresses.push("2001:db8::1/64".parse().unwrap());
        vec![eth0, Interface { index: 3, mtu: 9000, ..interface("eth1", "198.51.100.1/24") }]
    }

    #[test]
    fn a_mac_never_changes_and_names_its_subnet() {
        let subnet = "10.244.7.0/24".parse().unwrap();
        // SHA-256 of "abc" starts with ba7816bf.
        assert_eq!(Mac::of("abc", subnet).to_string(), "ba:78:16:bf:f4:07");
        assert!(Mac::of("abc", subnet).belongs_to(subnet));
        assert!(!Mac::of("abc", subnet).belongs_to("10.244.8.0/24".parse().unwrap()));
        assert!((0..64).all(|id| Mac::of(&id.to_string(), subnet).is_unicast()));
        assert_eq!(Mac::of("abc", "fd00:244:0:1a7::/64".parse().unwrap()).to_string(), "ba:78:16:bf:01:a7");
        assert_eq!(Mac::of("abc", subnet).link_local().to_string(), "fe80::b878:16ff:febf:f407");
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
        assert_eq!((underlay.address, overlay.mtu(underlay)), (IpAddr::from([198, 51, 100, 1]), 8950));
        overlay.interface = Some("eth2".into());
        assert_eq!(overlay.underlay(&links).unwrap_err(), "there is no interface `eth2`");
    }

    #[test]
    fn a_configured_mtu_only_lowers_that_of_the_link() {
        let vxlan = Vxlan { mtu: Some(1450), ..Vxlan::default() };
        assert_eq!([1500, 1400].map(|link| pod_mtu(&vxlan, link, IpFamily::V4)), [1400, 1350]);
        assert_eq!(pod_mtu(&Vxlan::default(), 65536, IpFamily::V4), 1450);
    }

    #[test]
    fn subnet_env_has_each_family_in_which_the_node_has_a_subnet_and_the_underlay_sets_the_overhead() {
        let links = links();
        let env = |overlay: Overlay| overlay.subnet_env(overlay.underlay(&links).unwrap());
        let ipv4 = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n";
        let ipv6 = "FLANNEL_IPV6_NETWORK=fd00:244::/56\nFLANNEL_IPV6_SUBNET=fd00:244:0:1::1/64\n";
        assert_eq!(env(dual_stack()), format!("{ipv4}{ipv6}FLANNEL_MTU=1350\nFLANNEL_IPMASQ=true\n"));
        assert_eq!(env(ipv6_only()), format!("{ipv6}FLANNEL_MTU=1330\nFLANNEL_IPMASQ=true\n"));
        assert_eq!(env(Overlay { secondary_subnet: None, ..dual_stack() }), env(overlay()));
        let elsewhere = Overlay { interface: Some("eth1".into()), ..ipv6_only() };
        assert_eq!(elsewhere.underlay(&links).unwrap_err(), "eth1 has no usable IPv6 address");
    }

    #[test]
    fn special_addresses_of_either_family_cannot_be_a_hosts() {
        let can_be = |text: &str| can_be_a_host(text.parse().unwrap());
        assert!(["192.0.2.1", "2001:db8::1", "fd00::1"].into_iter().all(can_be));
        for text in ["0.0.0.0", "127.0.0.2", "169.254.0.1", "::", "::1", "fe80::1", "ff02::1", "::ffff:192.0.2.1"] {
            assert!(!can_be(text), "{text}");
        }
    }
}
