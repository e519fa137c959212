//! Keeps running pods attached to the bridge. The CNI plugin sets it up only when a pod starts.

use std::{collections::BTreeSet, fmt};

use evenkeel_api::layout::BRIDGE;
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{
    DesiredNetwork,
    overlay::{IPV6_MIN_MTU, bridge_address},
};
use crate::host::{
    facts::{Interface, Unusable},
    mac::Mac,
};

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
    /// The destinations of the routes to the bridge.
    pub routes: BTreeSet<IpNet>,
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
    AddAddress(IpNet),
    DeleteAddress(IpNet),
    /// The kernel makes the route when the address is added again.
    RestoreRoute(IpNet),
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
            Self::DeleteAddress(address) => write!(f, "delete the address {address}"),
            Self::RestoreRoute(address) => write!(f, "add the route to {}", address.trunc()),
            Self::Attach(_) => f.write_str("attach a running pod"),
        }
    }
}

/// With IPv6 the bridge is set up ahead of the first pod. The plugin would leave its addresses to duplicate address
/// detection, and that pod without a gateway for two seconds.
pub fn is_needed_without_pods(wanted: &DesiredNetwork) -> bool {
    !wanted.routed_ranges().is_empty() && IpFamily::V6.first_range(&wanted.node_subnets).is_some()
}

/// What can be done now. After that the links are to be observed again.
pub fn next_steps(wanted: &DesiredNetwork, pods: &[PodLink], observed: &ObservedBridge) -> Vec<BridgeStep> {
    let veths: Vec<_> = pods.iter().filter_map(|pod| pod.find(&observed.links)).collect();
    if veths.is_empty() && !is_needed_without_pods(wanted) {
        return Vec::new();
    }
    let pod_mtu = veths.iter().map(|veth| veth.mtu).min();
    let Some(bridge) = observed.bridge() else {
        // With its old address, the pods' neighbour entries stay right. With none, it would change with its ports.
        let old = pods.iter().find_map(|pod| pod.bridge_mac);
        return vec![BridgeStep::Create(old.or(wanted.node_subnets.first().map(|subnet| Mac::of(BRIDGE, *subnet))))];
    };
    let mut steps = Vec::new();
    if !bridge.up {
        steps.push(BridgeStep::SetUp);
    }
    // The gateway of a subnet that this node once had would hide the route to a peer's. The plugin removes IPv4 ones.
    if let Some(range) = IpFamily::V6.first_range(&wanted.pod_ranges) {
        let is_own = |address: &IpNet| wanted.node_subnets.iter().any(|subnet| subnet.contains(&address.addr()));
        let strays = bridge.addresses.iter().filter(|address| range.contains(*address) && !is_own(address));
        steps.extend(strays.copied().map(BridgeStep::DeleteAddress));
    }
    for subnet in &wanted.node_subnets {
        if subnet.addr().is_ipv4() || bridge.mtu >= IPV6_MIN_MTU {
            steps.extend(address_steps(*subnet, bridge, observed));
        } else if pod_mtu.is_none_or(|mtu| mtu >= IPV6_MIN_MTU) {
            steps.push(BridgeStep::SetMtu(pod_mtu.unwrap_or(IPV6_MIN_MTU)));
        }
    }
    for veth in veths {
        if !veth.up || veth.bridge != Some(bridge.index) || !observed.hairpins.contains(&veth.index) {
            steps.push(BridgeStep::Attach(veth.index));
        }
    }
    // A bridge follows the MTU of its ports by itself, until someone sets it.
    if let Some(pod_mtu) = pod_mtu
        && steps.is_empty()
        && bridge.mtu > pod_mtu
    {
        steps.push(BridgeStep::SetMtu(pod_mtu));
    }
    steps
}

fn address_steps(subnet: IpNet, bridge: &Interface, observed: &ObservedBridge) -> Vec<BridgeStep> {
    let gateway = bridge_address(subnet);
    let mut steps = Vec::new();
    match bridge.unusable.iter().find(|(address, _)| *address == gateway.addr()) {
        // The plugin has added it first.
        Some((_, Unusable::Tentative)) => {}
        Some(_) => steps.extend([BridgeStep::DeleteAddress(gateway), BridgeStep::AddAddress(gateway)]),
        None if !bridge.addresses.contains(&gateway) => steps.push(BridgeStep::AddAddress(gateway)),
        None if bridge.up && !observed.routes.contains(&subnet.trunc()) => {
            steps.push(BridgeStep::RestoreRoute(gateway))
        }
        None => {}
    }
    steps
}

/// One message for the steps that were taken.
pub fn describe(steps: &[BridgeStep], is_repair: bool) -> String {
    let (pods, others): (Vec<_>, Vec<_>) = steps.iter().partition(|step| matches!(step, BridgeStep::Attach(_)));
    let mut done: Vec<_> = others.iter().map(ToString::to_string).collect();
    match pods.len() {
        0 => {}
        1 => done.push(pods[0].to_string()),
        count => done.push(format!("attach {count} running pods")),
    }
    let verb = if is_repair { "repaired" } else { "set up" };
    format!("{verb} {BRIDGE}, and had to {}", done.join(", "))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Provider;

    use super::{BridgeStep::*, *};
    use crate::network::overlay::{
        Overlay,
        tests::{dual_stack, overlay},
    };

    const MAC: Option<Mac> = Some(Mac([2, 0, 0, 0, 0, 1]));

    fn gateway() -> IpNet {
        "10.244.1.1/24".parse().unwrap()
    }

    fn ipv6_gateway() -> IpNet {
        "fd00:244:0:1::1/64".parse().unwrap()
    }

    fn after(damage: impl FnOnce(&mut ObservedBridge)) -> Vec<BridgeStep> {
        after_in(overlay(), damage)
    }

    /// The steps after `damage` to the bridge (link 0) or to a pod's link (link 1). Link 2 is not ours.
    fn after_in(overlay: Overlay, damage: impl FnOnce(&mut ObservedBridge)) -> Vec<BridgeStep> {
        let node_subnets = overlay.subnets();
        let addresses = node_subnets.iter().copied().map(bridge_address).collect();
        let routes = node_subnets.iter().copied().collect();
        let wanted =
            DesiredNetwork { provider: Provider::Vxlan, vxlan: overlay.vxlan, pod_ranges: overlay.pods, node_subnets };
        let link = |index, name: &str| Interface { index, name: name.into(), mtu: 1450, ..Interface::default() };
        let links = vec![
            Interface { up: true, addresses, ..link(5, BRIDGE) },
            Interface { up: true, veth: true, bridge: Some(5), ..link(6, "veth1a991e89") },
            Interface { veth: true, ..link(7, "veth0d0c4e7") },
        ];
        let mut observed = ObservedBridge { links, hairpins: [6].into(), is_running: true, routes };
        damage(&mut observed);
        let pod = PodLink { name: "veth1a991e89".into(), bridge_mac: MAC, ..PodLink::default() };
        next_steps(&wanted, &[pod], &observed)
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
        assert_eq!(after(|seen| (seen.links[0].up, seen.routes) = (false, BTreeSet::new())), [SetUp]);
        assert_eq!(after(|seen| seen.links[0].addresses.clear()), [AddAddress(gateway())]);
        assert_eq!(after(|seen| seen.routes.clear()), [RestoreRoute(gateway())]);
        assert_eq!(after(|seen| seen.links[0].mtu = 9000), [SetMtu(1450)]);
        assert_eq!(after(|seen| seen.links[1].up = false), [Attach(6)]);
        assert_eq!(after(|seen| seen.links[1].bridge = None), [Attach(6)]);
        assert_eq!(after(|seen| seen.hairpins.clear()), [Attach(6)]);
    }

    #[test]
    fn with_ipv6_the_bridge_is_made_ahead_of_the_first_pod() {
        assert_eq!(after_in(dual_stack(), |seen| seen.links.clear()), [Create(MAC)]);
        let bare = after_in(dual_stack(), |seen| {
            seen.links.truncate(1);
            seen.links[0].addresses.clear();
        });
        assert_eq!(bare, [AddAddress(gateway()), AddAddress(ipv6_gateway())]);
    }

    #[test]
    fn each_lost_ipv6_setting_has_its_step() {
        let after = |damage: &dyn Fn(&mut Interface)| after_in(dual_stack(), |seen| damage(&mut seen.links[0]));
        let unusable = |why| {
            after(&|bridge| {
                bridge.addresses.truncate(1);
                bridge.unusable.push((ipv6_gateway().addr(), why));
            })
        };
        assert_eq!(after(&|_| ()), []);
        assert_eq!(after(&|bridge| bridge.addresses.truncate(1)), [AddAddress(ipv6_gateway())]);
        assert_eq!(after(&|bridge| (bridge.mtu, bridge.addresses) = (1000, vec![gateway()])), [SetMtu(1450)]);
        assert_eq!(unusable(Unusable::Tentative), []);
        assert_eq!(unusable(Unusable::Duplicate), [DeleteAddress(ipv6_gateway()), AddAddress(ipv6_gateway())]);
        let [earlier, others]: [IpNet; 2] = ["fd00:244:0:7::1/64", "2001:db8::1/64"].map(|own| own.parse().unwrap());
        assert_eq!(after(&|bridge| bridge.addresses.extend([earlier, others])), [DeleteAddress(earlier)]);
        let awaits_its_turn = Overlay { secondary_subnet: None, ..dual_stack() };
        assert_eq!(after_in(awaits_its_turn, |seen| seen.links[0].addresses.push(earlier)), [DeleteAddress(earlier)]);
    }
}
