//! Which links must go on accepting router advertisements.
//!
//! When IPv6 forwarding is turned on, the kernel deletes the default routes that it has learned from them, and lets the
//! addresses expire. A link with `accept_ra` at 2 is exempt.

use std::net::IpAddr;

use crate::host::facts::{Interface, Route};

/// False for the links to pods, containers and virtual machines, which could otherwise make themselves the host's router.
///
/// Those are bridges, tunnels and veths. A link of such a kind can also be the host's own way out, and then it has the
/// node's address or a default route.
pub fn may_lead_to_a_router(link: &Interface, node_addresses: &[IpAddr], routes: &[Route]) -> bool {
    if link.name == "lo" || link.bridge.is_some() {
        return false;
    }
    let may_lead_to_guests = link.routes_for_others || link.veth || link.tunnel.is_some();
    let has_node = link.addresses.iter().any(|own| node_addresses.contains(&own.addr()));
    let is_default =
        |route: &Route| route.destination.prefix_len() == 0 && route.interface.as_ref() == Some(&link.name);
    !may_lead_to_guests || has_node || routes.iter().any(is_default)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        host::facts::Tunnel,
        node::preflight::tests::{interface, route},
    };

    #[test]
    fn only_the_hosts_own_links_may_lead_to_a_router() {
        let may = |link: &Interface| may_lead_to_a_router(link, &[[192, 0, 2, 1].into()], &[route("0.0.0.0/0", "br1")]);
        let bare = |name: &str| Interface { name: name.into(), ..Interface::default() };
        let bridge = |name, address| Interface { routes_for_others: true, ..interface(name, address) };
        for link in [
            bare("eth1"),
            Interface { veth: true, ..interface("eth0", "192.0.2.1/24") },
            bridge("br0", "192.0.2.1/24"),
            bridge("br1", "198.51.100.1/24"),
        ] {
            assert!(may(&link), "{link:?}");
        }
        for link in [
            bridge("cni0", "10.244.1.1/24"),
            bridge("kube-bridge", "10.244.1.1/24"),
            Interface { veth: true, ..interface("cilium_host", "10.244.1.1/32") },
            Interface { bridge: Some(5), ..bare("tap0") },
            Interface { tunnel: Some(Tunnel::default()), ..bare("flannel.1") },
        ] {
            assert!(!may(&link), "{link:?}");
        }
    }
}
