//! The continuous test of the pod network. The probe is a network namespace on the pods' bridge, in which the agent
//! opens sockets, so its packets take a pod's path.

pub mod dns_policies;
pub mod faults;
pub mod peers;
pub mod trace;

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use evenkeel_api::{node_state::NodeState, status::Progress};
use ipnet::IpNet;

pub use self::faults::fix;
use super::overlay::gateway;
use crate::host::{facts::Interface, mac::Mac};

pub const CONDITION: &str = "network-probe";
/// The host's end of the probe's link. Network managers and firewalls know a pod's link by its `veth`.
pub const LINK: &str = "veth-evenkeel";
/// Stands in the probe's address lease where a pod's has its sandbox's ID.
pub const LEASE_OWNER: &str = "evenkeel-probe";
/// For TCP and UDP, at the probe's address alone.
pub const PORT: u16 = 6441;
/// The probes also call each other at this UDP port. A node's own CoreDNS answers some of the tries at the Service, and
/// so hides a rule that drops only the questions to other nodes.
pub const DNS_PORT: u16 = 53;

/// From the start of one round of tests to that of the next.
pub const INTERVAL: Duration = Duration::from_secs(8);
/// Longer than it takes to repair flushed rules or a deleted bridge.
const CONFIRMED_AFTER: Duration = Duration::from_secs(10);

/// Whether rounds that have all failed show a fault. One alone never does, as the host may have stood still during it.
pub fn is_confirmed(failed_rounds: u32, since_the_first_began: Duration) -> bool {
    failed_rounds >= 2 && since_the_first_began >= CONFIRMED_AFTER
}

/// Whether the node's unconfirmed change is judged by its verification alone, because the probe did not pass before it.
///
/// The fault is then not the change's. The change may even be the fix, and work only once other nodes have it too.
pub fn is_skipped(node: &NodeState) -> bool {
    node.generations.is_unconfirmed() && !node.passes_network_probe
}

/// What the node is to store as `passes_network_probe`. A round counts as passed only if it `tested_all`.
pub fn passes(node: &NodeState, progress: &Progress, tested_all: bool) -> bool {
    match progress {
        _ if node.generations.is_unconfirmed() => node.passes_network_probe,
        Progress::Retrying(_) => false,
        Progress::Done(()) if tested_all => true,
        _ => node.passes_network_probe,
    }
}

/// The address that the probe should hold in one of the node's subnets. It never holds the last free one, so that it costs no pod its address.
///
/// `leased` includes `held`.
pub fn address(subnet: IpNet, leased: &BTreeSet<IpAddr>, held: Option<IpAddr>) -> Option<IpAddr> {
    let mut free = subnet.hosts().rev().filter(|address| *address > gateway(subnet) && !leased.contains(address));
    let chosen = held.filter(|held| subnet.contains(held)).or_else(|| free.next())?;
    free.next().map(|_| chosen)
}

/// The same for each agent, so that what the pods have learnt by ARP holds across a restart.
pub fn mac(address: IpAddr) -> Mac {
    let [a, b, c, d] = match address {
        IpAddr::V4(address) => address.octets(),
        IpAddr::V6(address) => (address.to_bits() as u32).to_be_bytes(),
    };
    Mac([0x02, 0x65, a, b, c, d])
}

/// Whether the host's end of the probe's link is as a new pod's would be.
pub fn is_attached(link: &Interface, bridge: &Interface, mtu: u32) -> bool {
    link.up && link.bridge == Some(bridge.index) && link.mtu == mtu
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By the last octet, in a /28, which has the addresses 2 to 14 for pods.
    fn chosen(leased: impl IntoIterator<Item = u8>, held: Option<u8>) -> Option<u8> {
        let of = |last: u8| IpAddr::from([10, 244, 1, last]);
        let leased = leased.into_iter().map(of).collect();
        let chosen = address("10.244.1.0/28".parse().unwrap(), &leased, held.map(of))?;
        (0..=255).find(|last| of(*last) == chosen)
    }

    #[test]
    fn an_ipv6_subnet_has_no_broadcast_address_and_its_first_two_are_not_for_pods() {
        let chosen = |subnet: &str, leased: &[&str]| {
            let leased = leased.iter().map(|text| text.parse().unwrap()).collect();
            address(subnet.parse().unwrap(), &leased, None).map(|address| address.to_string())
        };
        assert_eq!(chosen("fd00:244:0:1::/64", &[]).unwrap(), "fd00:244:0:1:ffff:ffff:ffff:ffff");
        assert_eq!(chosen("fd00::/126", &[]).unwrap(), "fd00::3");
        assert_eq!(chosen("fd00::/126", &["fd00::2"]), None);
    }

    #[test]
    fn the_probe_takes_the_highest_free_address_and_keeps_it() {
        assert_eq!(chosen([], None), Some(14));
        assert_eq!(chosen([2, 13, 14], None), Some(12));
        assert_eq!(chosen([12], Some(12)), Some(12));
        assert_eq!(chosen([254], Some(254)), Some(14), "that one is of an earlier subnet");
    }

    #[test]
    fn the_last_free_address_is_left_to_the_pods() {
        assert_eq!(chosen(2..=12, None), Some(14));
        assert_eq!(chosen((2..=12).chain([14]), Some(14)), Some(14));
        assert_eq!(chosen(2..=14, Some(14)), None);
        assert_eq!(chosen(2..=13, None), None);
        assert_eq!(chosen(2..=14, None), None);
    }

    #[test]
    fn only_a_probe_that_passed_before_a_change_holds_it_up() {
        let failing = Progress::Retrying("no traffic".into());
        let passed = Progress::Done(());
        let mut node = crate::rollout::generation::tests::running();
        node.generations.last_good = Some(node.generations.desired.clone());
        assert!(node.passes_network_probe && !passes(&node, &failing, false));
        node.passes_network_probe = false;
        assert!(!is_skipped(&node), "with no change under way, the fault is reported");
        assert!(!passes(&node, &Progress::Pending, true) && !passes(&node, &passed, false));
        assert!(passes(&node, &passed, true));

        node.generations.desired.serial += 1;
        assert!(is_skipped(&node) && !passes(&node, &passed, true));
        node.passes_network_probe = true;
        assert!(!is_skipped(&node) && passes(&node, &failing, true), "the change has caused it");

        node.generations.last_good = None;
        node.passes_network_probe = false;
        assert!(!is_skipped(&node), "a new node must pass");
    }

    #[test]
    fn a_node_of_an_older_evenkeel_has_not_passed_the_probe() {
        let mut stored = serde_json::to_value(crate::rollout::generation::tests::running()).unwrap();
        assert!(stored.as_object_mut().unwrap().remove("passesNetworkProbe").is_some());
        assert!(!serde_json::from_value::<NodeState>(stored).unwrap().passes_network_probe);
    }

    #[test]
    fn neither_a_short_outage_nor_one_slow_round_is_a_fault() {
        assert!(!is_confirmed(9, Duration::from_secs(9)));
        assert!(!is_confirmed(1, Duration::from_secs(60)));
        assert!(is_confirmed(2, Duration::from_secs(10)));
    }
}
