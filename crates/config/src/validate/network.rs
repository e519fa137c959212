//! The pod and Service ranges, and the overlay.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use super::names;
use crate::{Network, Vxlan, report::Report};

const PODS: &str = "network.podCIDRs";
const SERVICES: &str = "network.serviceCIDRs";
const MASKS: &str = "network.nodeCIDRMaskSizes";
/// Sixteen addresses: the least that holds cluster DNS, which is the tenth, or a node's first few pods.
const SMALLEST: u8 = 28;
/// The API server allocates from at most 2^20 addresses.
const LARGEST_SERVICE_RANGE: u8 = 12;
/// kube-controller-manager splits the pod range into at most 2^16 subnets.
const MAX_NODE_BITS: u8 = 16;
/// A link's name has 15 characters, of which `flannel.` takes eight.
const LARGEST_VNI: u32 = 9_999_999;
/// What every IPv4 link must carry.
const MIN_MTU: u16 = 576;

pub const RESERVED: [(Ipv4Net, &str); 4] = [
    (Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8), "unspecified"),
    (Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8), "loopback"),
    (Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16), "link-local"),
    (Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4), "multicast"),
];

/// Returns the valid ranges, each with its config path.
pub fn check(network: &Network, report: &mut Report) -> Vec<(Ipv4Net, &'static str)> {
    let pods = range(&network.pod_cidrs, PODS, report);
    let services = range(&network.service_cidrs, SERVICES, report);
    let mask = only(&network.node_cidr_mask_sizes, MASKS, report);
    if let (Some(pods), Some(services)) = (pods, services)
        && overlap(pods, services)
    {
        // Point at the one that was written.
        let path = if network.service_cidrs == Network::default().service_cidrs { PODS } else { SERVICES };
        let message = format!("the pod range {pods} and the Service range {services} overlap");
        report.refuse(path, message, "move one of them");
    }
    if let Some(services) = services.filter(|range| !(LARGEST_SERVICE_RANGE..=SMALLEST).contains(&range.prefix_len())) {
        let hint = format!("use a length from /{LARGEST_SERVICE_RANGE} to /{SMALLEST}");
        let size = if services.prefix_len() > SMALLEST { "small" } else { "large" };
        report.refuse(SERVICES, format!("{services} is too {size}"), hint);
    }
    if let Some(mask) = mask {
        node_mask(pods, mask, report);
    }
    vxlan(&network.vxlan, report);
    if !names::is_host_name(&network.cluster_domain) {
        report.refuse("network.clusterDomain", names::is_not(&network.cluster_domain, "a domain"), names::DNS_RULE);
    }
    [(pods, PODS), (services, SERVICES)].into_iter().filter_map(|(range, path)| Some((range?, path))).collect()
}

/// The Service range, if it is among the valid ones.
pub fn services(ranges: &[(Ipv4Net, &str)]) -> Option<Ipv4Net> {
    ranges.iter().find(|(_, path)| *path == SERVICES).map(|(range, _)| *range)
}

fn vxlan(vxlan: &Vxlan, report: &mut Report) {
    if !(1..=LARGEST_VNI).contains(&vxlan.vni) {
        report.refuse(
            "network.vxlan.vni",
            format!("{} cannot be the VNI", vxlan.vni),
            format!("use 1 to {LARGEST_VNI}"),
        );
    }
    if vxlan.port == 0 {
        report.refuse("network.vxlan.port", "0 is not a port", "remove the key for the default");
    }
    if let Some(mtu) = vxlan.mtu.filter(|mtu| *mtu < MIN_MTU) {
        report.refuse("network.vxlan.mtu", format!("an MTU of {mtu} is too small"), format!("use at least {MIN_MTU}"));
    }
}

fn node_mask(pods: Option<Ipv4Net>, mask: u8, report: &mut Report) {
    if mask > SMALLEST {
        return report.refuse(MASKS, format!("a /{mask} has no room for pods"), format!("use at most {SMALLEST}"));
    }
    let Some(pods) = pods else { return };
    match mask.checked_sub(pods.prefix_len()) {
        None => report.refuse(
            MASKS,
            format!("a node's /{mask} does not fit in the pod range {pods}"),
            "widen podCIDRs, or raise nodeCIDRMaskSizes",
        ),
        Some(bits) if bits > MAX_NODE_BITS => report.refuse(
            MASKS,
            format!("Kubernetes cannot cut {pods} into so many /{mask} subnets"),
            format!("use at most {}", pods.prefix_len() + MAX_NODE_BITS),
        ),
        Some(0) => report.warn(PODS, format!("{pods} has room for one node only"), "it cannot be widened later"),
        Some(_) => {}
    }
}

fn only<T: Copy>(list: &[T], path: &str, report: &mut Report) -> Option<T> {
    match list {
        _ if report.has_refused(path) => {}
        [one] => return Some(*one),
        [] => report.refuse(path, "the list is empty", "give one entry, or remove the key for the default"),
        _ => report.refuse(path, "this version supports neither dual-stack nor several ranges", "give one IPv4 entry"),
    }
    None
}

fn range(list: &[IpNet], path: &str, report: &mut Report) -> Option<Ipv4Net> {
    let IpNet::V4(range) = only(list, path, report)? else {
        report.refuse(path, "this version does not support IPv6", "give an IPv4 range");
        return None;
    };
    if range != range.trunc() {
        report.refuse(path, format!("{range} is not the start of a range"), format!("did you mean {}?", range.trunc()));
    } else if let Some((reserved, name)) = RESERVED.iter().find(|(reserved, _)| overlap(*reserved, range)) {
        let message = format!("{range} overlaps the {name} addresses, {reserved}");
        report.refuse(path, message, "use a private range, such as one in 10.0.0.0/8");
    } else {
        return Some(range);
    }
    None
}

fn overlap(a: Ipv4Net, b: Ipv4Net) -> bool {
    a.contains(&b) || b.contains(&a)
}
