//! Which links must go on accepting router advertisements.
//!
//! When IPv6 forwarding is turned on, the kernel deletes the default routes that it has learned from them, and lets the
//! addresses expire. A link with `accept_ra` at 2 is exempt.

use evenkeel_api::layout::BRIDGE;

use crate::host::facts::Interface;

/// False for the links of pods and other containers, which could otherwise make themselves the host's router. A host that
/// is itself a container has a veth too, but one with an address.
pub fn may_lead_to_a_router(link: &Interface) -> bool {
    let leads_to_containers = link.name == BRIDGE || (link.veth && link.addresses.is_empty());
    !(leads_to_containers || link.name == "lo" || link.bridge.is_some() || link.tunnel.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{host::facts::Tunnel, node::preflight::tests::interface};

    #[test]
    fn only_the_hosts_own_links_may_lead_to_a_router() {
        let bare = |name: &str| Interface { name: name.into(), ..Interface::default() };
        for link in [bare("eth1"), Interface { veth: true, ..interface("eth0", "192.0.2.1/24") }] {
            assert!(may_lead_to_a_router(&link), "{link:?}");
        }
        for link in [
            interface(BRIDGE, "10.244.1.1/24"),
            Interface { veth: true, ..bare("veth1a991e89") },
            Interface { bridge: Some(5), ..bare("tap0") },
            Interface { tunnel: Some(Tunnel::default()), ..bare("flannel.1") },
        ] {
            assert!(!may_lead_to_a_router(&link), "{link:?}");
        }
    }
}
