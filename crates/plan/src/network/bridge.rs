//! Keeps running pods attached to the bridge. The CNI plugin sets it up only when a pod starts.

use std::{collections::BTreeSet, fmt};

use evenkeel_api::layout::BRIDGE;
use ipnet::Ipv4Net;

use crate::host::{facts::Interface, mac::Mac};

/// The host's end of a pod's link, as the CNI plugin made it. No other link is ever touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodLink {
    pub sandbox: String,
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub name: String,
    pub mac: Option<Mac>,
    /// The address at which the pod knows its gateway.
    pub bridge_mac: Option<Mac>,
}

impl PodLink {
    /// udev may have given it another MAC address, and the operator another name.
    pub fn find<'a>(&self, links: &'a [Interface]) -> Option<&'a Interface> {
        let has_mac = |link: &Interface| self.mac.is_some() && link.mac == self.mac;
        links.iter().find(|link| link.veth && (link.name == self.name || has_mac(link)))
    }
}

#[derive(Clone, Debug, Default)]
pub struct ObservedBridge {
    pub links: Vec<Interface>,
    /// The indexes of the ports that are in hairpin mode.
    pub hairpins: BTreeSet<u32>,
    /// The bridge passes packets.
    pub is_running: bool,
    /// The node's subnet is routed to the bridge.
    pub has_route: bool,
}

impl ObservedBridge {
    pub fn bridge(&self) -> Option<&Interface> {
        self.links.iter().find(|link| link.name == BRIDGE)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BridgeStep {
    Create(Option<Mac>),
    SetUp,
    SetMtu(u32),
    AddAddress(Ipv4Net),
    /// The kernel makes the route when the address is added again.
    RestoreRoute(Ipv4Net),
    /// Makes a pod's link a port that is up and in hairpin mode.
    Attach(u32),
}

impl fmt::Display for BridgeStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(_) => f.write_str("create it"),
            Self::SetUp => f.write_str("set it up"),
            Self::SetMtu(mtu) => write!(f, "set its MTU to {mtu}"),
            Self::AddAddress(address) => write!(f, "add the address {address}"),
            Self::RestoreRoute(address) => write!(f, "add the route to {}", address.trunc()),
            Self::Attach(_) => f.write_str("attach a running pod"),
        }
    }
}

/// What can be done now. After that the links are to be observed again.
pub fn next_steps(subnet: Ipv4Net, pods: &[PodLink], observed: &ObservedBridge) -> Vec<BridgeStep> {
    let veths: Vec<_> = pods.iter().filter_map(|pod| pod.find(&observed.links)).collect();
    let Some(pod_mtu) = veths.iter().map(|veth| veth.mtu).min() else { return Vec::new() };
    let Some(bridge) = observed.bridge() else {
        // With its old address, the pods' neighbour entries stay right.
        return vec![BridgeStep::Create(pods.iter().find_map(|pod| pod.bridge_mac))];
    };
    let mut steps = Vec::new();
    if !bridge.up {
        steps.push(BridgeStep::SetUp);
    }
    if let Ok(gateway) = Ipv4Net::new(super::overlay::gateway(subnet), subnet.prefix_len()) {
        if !bridge.addresses.contains(&gateway) {
            steps.push(BridgeStep::AddAddress(gateway));
        } else if bridge.up && !observed.has_route {
            steps.push(BridgeStep::RestoreRoute(gateway));
        }
    }
    for veth in veths {
        if !veth.up || veth.bridge != Some(bridge.index) || !observed.hairpins.contains(&veth.index) {
            steps.push(BridgeStep::Attach(veth.index));
        }
    }
    // A bridge follows the MTU of its ports by itself, until someone sets it.
    if steps.is_empty() && bridge.mtu > pod_mtu {
        steps.push(BridgeStep::SetMtu(pod_mtu));
    }
    steps
}

/// One message for the steps that were taken.
pub fn describe(steps: &[BridgeStep]) -> String {
    let (pods, others): (Vec<_>, Vec<_>) = steps.iter().partition(|step| matches!(step, BridgeStep::Attach(_)));
    let mut done: Vec<_> = others.iter().map(ToString::to_string).collect();
    match pods.len() {
        0 => {}
        1 => done.push(pods[0].to_string()),
        count => done.push(format!("attach {count} running pods")),
    }
    format!("repaired {BRIDGE}, and had to {}", done.join(", "))
}

#[cfg(test)]
mod tests {
    use super::{BridgeStep::*, *};

    const MAC: Option<Mac> = Some(Mac([2, 0, 0, 0, 0, 1]));

    fn gateway() -> Ipv4Net {
        "10.244.3.1/24".parse().unwrap()
    }

    /// The steps after `damage` to the bridge (link 0) or to a pod's link (link 1). Link 2 is not ours.
    fn after(damage: impl FnOnce(&mut ObservedBridge)) -> Vec<BridgeStep> {
        let link = |index, name: &str| Interface { index, name: name.into(), mtu: 1450, ..Interface::default() };
        let links = vec![
            Interface { up: true, addresses: vec![gateway()], ..link(5, BRIDGE) },
            Interface { up: true, veth: true, bridge: Some(5), ..link(6, "veth1a991e89") },
            Interface { veth: true, ..link(7, "veth0d0c4e7") },
        ];
        let mut observed = ObservedBridge { links, hairpins: [6].into(), is_running: true, has_route: true };
        damage(&mut observed);
        let pod = PodLink { name: "veth1a991e89".into(), bridge_mac: MAC, ..PodLink::default() };
        next_steps(gateway().trunc(), &[pod], &observed)
    }

    #[test]
    fn a_sound_bridge_and_the_links_of_others_are_left_alone() {
        assert_eq!(after(|_| ()), []);
    }

    #[test]
    fn a_deleted_bridge_gets_its_old_mac_address_and_is_made_only_for_a_pod() {
        assert_eq!(after(|seen| drop(seen.links.remove(0))), [Create(MAC)]);
        assert_eq!(after(|seen| drop(seen.links.drain(..2))), []);
    }

    #[test]
    fn each_lost_setting_has_its_step() {
        assert_eq!(after(|seen| (seen.links[0].up, seen.has_route) = (false, false)), [SetUp]);
        assert_eq!(after(|seen| seen.links[0].addresses.clear()), [AddAddress(gateway())]);
        assert_eq!(after(|seen| seen.has_route = false), [RestoreRoute(gateway())]);
        assert_eq!(after(|seen| seen.links[0].mtu = 9000), [SetMtu(1450)]);
        assert_eq!(after(|seen| seen.links[1].up = false), [Attach(6)]);
        assert_eq!(after(|seen| seen.links[1].bridge = None), [Attach(6)]);
        assert_eq!(after(|seen| seen.hairpins.clear()), [Attach(6)]);
    }
}
