//! The pod and Service ranges, and the overlay.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::names;
use crate::{IpFamily, Network, Provider, ranges_overlap, report::Report};

const PODS: &str = "network.podCIDRs";
const SERVICES: &str = "network.serviceCIDRs";
const MASKS: &str = "network.nodeCIDRMaskSizes";
/// Sixteen addresses: the least that holds cluster DNS, which is the tenth, or a node's first few pods.
const MIN_HOST_BITS: u8 = 4;
/// The API server allocates from at most 2^20 addresses.
const MAX_SERVICE_BITS: u8 = 20;
/// kube-controller-manager splits a pod range into at most 2^16 subnets.
const MAX_NODE_BITS: u8 = 16;
/// A link's name has 15 characters, of which `flannel.` takes eight.
const LARGEST_VNI: u32 = 9_999_999;
/// What every IPv4 link must carry.
const MIN_MTU: u16 = 576;
/// The kernel turns IPv6 off on a link with less.
const MIN_IPV6_MTU: u16 = 1280;

pub const RESERVED: [(IpNet, &str); 9] = [
    (IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 8), "unspecified"),
    (IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8), "loopback"),
    (IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16), "link-local"),
    (IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4), "multicast"),
    (IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 128), "unspecified"),
    (IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128), "loopback"),
    (IpNet::new_assert(IpAddr::V6(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped()), 96), "IPv4-mapped"),
    (IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10), "link-local"),
    (IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8), "multicast"),
];

/// A list that has a mistake is left empty, so that no other rule reports its consequences.
pub struct ValidRanges<'a> {
    pub pods: &'a [IpNet],
    pub services: &'a [IpNet],
}

impl ValidRanges<'_> {
    /// The range that holds the address, with its config path.
    pub fn holding(&self, address: IpAddr) -> Option<(IpNet, &'static str)> {
        let pods = self.pods.iter().map(|range| (*range, PODS));
        let services = self.services.iter().map(|range| (*range, SERVICES));
        pods.chain(services).find(|(range, _)| range.contains(&address))
    }
}

pub fn check<'a>(network: &'a Network, report: &mut Report) -> ValidRanges<'a> {
    let pods = pod_ranges(&network.pod_cidrs, report);
    let mut services = service_ranges(&network.service_cidrs, report);
    if !services_follow_pods(pods, services, report) {
        services = &[];
    }
    for pod_range in pods {
        for service_range in services.iter().filter(|range| ranges_overlap(**range, *pod_range)) {
            // Point at the one that was written.
            let path = if network.service_cidrs == Network::default().service_cidrs { PODS } else { SERVICES };
            let message = format!("the pod range {pod_range} and the Service range {service_range} overlap");
            report.refuse(path, message, "move one of them");
        }
    }
    node_masks(pods, &network.node_cidr_mask_sizes, report);
    vxlan(network, report);
    source_ranges(&network.allowed_source_ranges, "network.allowedSourceRanges", report);
    if !names::is_host_name(&network.cluster_domain) {
        report.refuse("network.clusterDomain", names::is_not(&network.cluster_domain, "a domain"), names::DNS_RULE);
    }
    ValidRanges { pods, services }
}

/// A slip such as 192.0.2.7/3 must not open a port to far more than was meant.
pub fn source_ranges(ranges: &[IpNet], path: &str, report: &mut Report) {
    for range in ranges.iter().filter(|range| **range != range.trunc()) {
        let (address, length) = (range.addr(), range.max_prefix_len());
        let hint = format!("write {} for the whole range, or {address}/{length} for one address", range.trunc());
        report.refuse(path, format!("{range} is not the start of a range"), hint);
    }
}

fn pod_ranges<'a>(ranges: &'a [IpNet], report: &mut Report) -> &'a [IpNet] {
    if !are_usable(ranges, PODS, report) {
        return &[];
    }
    for family in IpFamily::ALL {
        if ranges.iter().filter(|range| IpFamily::of_range(**range) == family).count() > 1 {
            let hint = "Kubernetes takes one pod range of each family";
            report.refuse(PODS, format!("there is more than one {family} range"), hint);
            return &[];
        }
    }
    ranges
}

fn service_ranges<'a>(ranges: &'a [IpNet], report: &mut Report) -> &'a [IpNet] {
    if !are_usable(ranges, SERVICES, report) {
        return &[];
    }
    for (index, range) in ranges.iter().enumerate() {
        let shortest = range.max_prefix_len() - MAX_SERVICE_BITS;
        let longest = range.max_prefix_len() - MIN_HOST_BITS;
        if !(shortest..=longest).contains(&range.prefix_len()) {
            let size = if range.prefix_len() > longest { "small" } else { "large" };
            let hint = format!("use a length from /{shortest} to /{longest}");
            report.refuse(SERVICES, format!("{range} is too {size}"), hint);
        } else if let Some(earlier) = ranges[..index].iter().find(|earlier| ranges_overlap(**earlier, *range)) {
            let hint = "for more addresses, add a range beside the first";
            report.refuse(SERVICES, format!("{earlier} and {range} overlap"), hint);
        }
    }
    if report.has_refused(SERVICES) { &[] } else { ranges }
}

/// A Service reaches only pods of its own family, and the API server's address is of the first range's family.
fn services_follow_pods(pods: &[IpNet], services: &[IpNet], report: &mut Report) -> bool {
    let (Some(first_pods), Some(first_services)) = (pods.first(), services.first()) else { return true };
    let primary = IpFamily::of_range(*first_pods);
    if IpFamily::of_range(*first_services) != primary {
        let message = format!("the first pod range is {primary}, but the first Service range is {first_services}");
        let hint = format!("begin both lists with the same family, such as this one with {}", service_example(primary));
        report.refuse(SERVICES, message, hint);
        return false;
    }
    let other = primary.other();
    match (other.first_range(pods), other.first_range(services)) {
        (None, Some(range)) => {
            let hint = format!("add an {other} range to {PODS}");
            report.refuse(SERVICES, format!("{range} is {other}, but pods have no {other} addresses"), hint);
            return false;
        }
        (Some(_), None) => {
            let hint = format!("for dual-stack Services, add a range such as {} to {SERVICES}", service_example(other));
            report.warn(PODS, format!("pods get {other} addresses, but Services do not"), hint);
        }
        _ => {}
    }
    true
}

fn service_example(family: IpFamily) -> &'static str {
    if family == IpFamily::V4 { "10.96.0.0/12" } else { "fd00:96::/112" }
}

/// The rules that pod ranges and Service ranges share.
fn are_usable(ranges: &[IpNet], path: &str, report: &mut Report) -> bool {
    if report.has_refused(path) {
        return false;
    }
    if ranges.is_empty() {
        refuse_empty(path, report);
    }
    for &range in ranges {
        if range != range.trunc() {
            let hint = format!("did you mean {}?", range.trunc());
            report.refuse(path, format!("{range} is not the start of a range"), hint);
        } else if let Some((reserved, name)) = RESERVED.iter().find(|(reserved, _)| ranges_overlap(*reserved, range)) {
            let private = if range.addr().is_ipv4() { "10.0.0.0/8" } else { "fd00::/8" };
            let message = format!("{range} overlaps the {name} addresses, {reserved}");
            report.refuse(path, message, format!("use a private range, such as one in {private}"));
        }
    }
    !report.has_refused(path)
}

fn refuse_empty(path: &str, report: &mut Report) {
    report.refuse(path, "the list is empty", "give one entry, or remove the key for the default");
}

fn node_masks(pods: &[IpNet], masks: &[u8], report: &mut Report) {
    if pods.is_empty() || report.has_refused(MASKS) {
        return;
    }
    if masks.is_empty() {
        return refuse_empty(MASKS, report);
    }
    if masks.len() > pods.len() {
        let hint = format!("give one for each range of {PODS}, in the same order");
        return report.refuse(MASKS, "there are more mask sizes than pod ranges", hint);
    }
    for (range, mask) in pods.iter().zip(masks) {
        node_mask(*range, *mask, report);
    }
}

fn node_mask(pods: IpNet, mask: u8, report: &mut Report) {
    let longest = pods.max_prefix_len() - MIN_HOST_BITS;
    if mask > longest {
        let message = format!("a /{mask} of {pods} has no room for pods");
        return report.refuse(MASKS, message, format!("use at most {longest}"));
    }
    match mask.checked_sub(pods.prefix_len()) {
        None => report.refuse(
            MASKS,
            format!("a node's /{mask} does not fit in the pod range {pods}"),
            "widen podCIDRs, or raise nodeCIDRMaskSizes",
        ),
        Some(bits) if bits > MAX_NODE_BITS => report.refuse(
            MASKS,
            format!("Kubernetes cannot cut {pods} into so many /{mask} subnets"),
            format!("use at most {}, or a smaller pod range", pods.prefix_len() + MAX_NODE_BITS),
        ),
        Some(0) => report.warn(PODS, format!("{pods} has room for one node only"), "it cannot be widened later"),
        Some(_) => {}
    }
}

fn vxlan(network: &Network, report: &mut Report) {
    let vxlan = &network.vxlan;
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
    let carries_ipv6 = network.provider == Provider::Vxlan && network.families().contains(&IpFamily::V6);
    let least = if carries_ipv6 { MIN_IPV6_MTU + network.primary_family().vxlan_overhead() } else { MIN_MTU };
    if let Some(mtu) = vxlan.mtu.filter(|mtu| *mtu < least) {
        let message = format!("an MTU of {mtu} is too small{}", if carries_ipv6 { " for IPv6 pods" } else { "" });
        report.refuse("network.vxlan.mtu", message, format!("use at least {least}"));
    }
}
