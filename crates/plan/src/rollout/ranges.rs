//! Which address ranges a running cluster can gain, and what the plan says of that. It can never lose one.

use evenkeel_api::{membership::Identity, record::generations::Spec, rollout::messages::Target};
use evenkeel_config::{IpFamily, Network, Problem};
use ipnet::IpNet;

use super::refusals::{AFRESH, immutable, list};

fn all(network: &Network) -> impl Iterator<Item = &IpNet> {
    network.pod_cidrs.iter().chain(&network.service_cidrs)
}

fn added(old: &Network, new: &Network) -> Vec<IpNet> {
    all(new).filter(|range| all(old).all(|known| known != *range)).copied().collect()
}

/// Whether `new` has all ranges of `old`, and another.
pub fn adds_any(old: &Network, new: &Network) -> bool {
    !added(old, new).is_empty() && added(new, old).is_empty()
}

/// In how many families Services get addresses.
pub fn service_families(network: &Network) -> usize {
    IpFamily::ALL.into_iter().filter_map(|family| family.first_range(&network.service_cidrs)).count()
}

pub fn new_pod_family(old: &Network, new: &Network) -> Option<IpFamily> {
    new.secondary_family().filter(|_| old.secondary_family().is_none())
}

/// Whether the pods or the Services get their second family.
pub(super) fn adds_family(old: &Network, new: &Network) -> bool {
    new_pod_family(old, new).is_some() || service_families(new) > service_families(old)
}

/// What a cluster of so many nodes cannot do to its ranges.
pub(super) fn refusals(old: &Network, new: &Network, nodes: usize) -> Vec<Problem> {
    let mut problems = Vec::new();
    if !new.pod_cidrs.starts_with(&old.pod_cidrs) {
        let lists = [old, new].map(|network| list(&network.pod_cidrs));
        let hint = format!("{AFRESH}; a range of the other family can be added at the end");
        problems.extend(immutable("network.podCIDRs", lists, "each Node keeps its share of it for life", &hint));
    }
    let keeps_first = |family: IpFamily| {
        family.first_range(&old.service_cidrs).is_none_or(|first| family.first_range(&new.service_cidrs) == Some(first))
    };
    let keeps_services = old.service_cidrs.iter().all(|range| new.service_cidrs.contains(range))
        && old.service_cidrs.first() == new.service_cidrs.first()
        && IpFamily::ALL.into_iter().all(keeps_first);
    if !keeps_services {
        let lists = [old, new].map(|network| list(&network.service_cidrs));
        let hint = format!("{AFRESH}; a further range can be added at the end");
        problems.extend(immutable("network.serviceCIDRs", lists, "Services keep their addresses", &hint));
    }
    let [was, is] = [old, new].map(Network::node_prefixes);
    let keeps_families = old.families().into_iter().zip(new.families()).all(|(was, is)| was == is);
    if keeps_families && was.iter().zip(&is).any(|(was, is)| was != is) {
        let lists = [list(&was), list(&is)];
        problems.extend(immutable("network.nodeCIDRMaskSizes", lists, "each Node keeps its subnet", AFRESH));
    }
    if let (Some(range), Some(prefix)) = (new.pod_cidrs.get(old.pod_cidrs.len()), is.get(was.len())) {
        let subnets = 2usize.saturating_pow(prefix.saturating_sub(range.prefix_len()).into());
        if subnets < nodes {
            let message = format!("{range} has a /{prefix} for only {subnets} of the {nodes} nodes");
            problems.push(Problem::new("network.podCIDRs", message).hint("choose a larger range"));
        }
    }
    problems
}

/// A new range that holds an address of this node.
pub(super) fn holding_a_node(old: &Network, new: &Network, node: &Identity) -> Option<Problem> {
    for range in added(old, new) {
        if let Some(address) = node.addresses().into_iter().find(|address| range.contains(address)) {
            let path = if new.pod_cidrs.contains(&range) { "network.podCIDRs" } else { "network.serviceCIDRs" };
            let problem = Problem::new(path, format!("{range} holds {address}, an address of {}", node.name));
            return Some(problem.hint("choose a range that your networks do not use"));
        }
    }
    None
}

/// An upgrade's phases would have changed the cluster before any node had shown that it suits the new family.
pub(super) fn refuse_with_binaries(base: &Spec, target: &Target) -> Option<Problem> {
    let changes_binaries = base.assets.as_ref() != Some(&target.assets) || !target.steps.is_empty();
    if !changes_binaries || !adds_family(&base.config.cluster.network, &target.config.cluster.network) {
        return None;
    }
    let problem =
        Problem::new("network", "one rollout cannot both add an IP family and change binaries, tools or images");
    Some(problem.hint("apply one change, and then the other"))
}

/// Whole sentences, for the plan of a cluster of so many nodes.
pub(super) fn consequences(old: &Network, new: &Network, nodes: usize) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some(family) = new_pod_family(old, new) {
        sentences.push(format!(
            "Each node that is online must have an {family} address. Otherwise the rollout ends before anything changes."
        ));
        if nodes > 1 {
            sentences.extend([
                "Each node in turn is drained and registered again. It keeps its labels, taints, annotations and volumes."
                    .into(),
                "Its pods are replaced, those of DaemonSets too, and lose what they have in emptyDir volumes.".into(),
                format!("A pod with no controller is not evicted, and gets no {family} address. With --no-drain, nor does any."),
            ]);
        } else {
            sentences.extend([
                "The node is registered again. It keeps its labels, taints, annotations and volumes.".into(),
                format!("It is not drained, so only pods that start afterwards get an {family} address."),
            ]);
        }
    }
    if adds_any(old, new) {
        let when = if adds_family(old, new) { "Past the first point of no return" } else { "Once the rollout is done" };
        let ranges: Vec<_> = added(old, new).iter().map(ToString::to_string).collect();
        let ranges = ranges.join(" and ");
        sentences.push(format!("{when}, only `evenkeel etcd restore` can take {ranges} out again."));
    }
    sentences
}

#[cfg(test)]
mod tests {
    use super::*;

    const PODS: &str = "10.244.0.0/16";
    const SERVICES: &str = "10.96.0.0/12";

    /// Each list is separated by spaces.
    fn network(pods: &str, services: &str) -> Network {
        let parse = |ranges: &str| -> Vec<IpNet> { ranges.split(' ').map(|range| range.parse().unwrap()).collect() };
        let node_cidr_mask_sizes = Vec::new();
        Network { pod_cidrs: parse(pods), service_cidrs: parse(services), node_cidr_mask_sizes, ..Network::default() }
    }

    fn refused(old: &Network, new: &Network) -> Vec<String> {
        refusals(old, new, 3).into_iter().map(|problem| problem.path).collect()
    }

    #[test]
    fn either_family_can_be_added_and_none_removed_or_made_the_primary_one() {
        let ipv4 = network(PODS, SERVICES);
        let ipv6 = network("fd00:244::/56", "fd00:96::/112");
        let ipv4_first = network("10.244.0.0/16 fd00:244::/56", "10.96.0.0/12 fd00:96::/112");
        let ipv6_first = network("fd00:244::/56 10.244.0.0/16", "fd00:96::/112 10.96.0.0/12");
        for (old, new, family) in [(&ipv4, &ipv4_first, IpFamily::V6), (&ipv6, &ipv6_first, IpFamily::V4)] {
            assert_eq!(refused(old, new), [""; 0]);
            assert_eq!((new_pod_family(old, new), adds_any(old, new), adds_any(new, old)), (Some(family), true, false));
        }
        for (old, new) in [(&ipv4_first, &ipv4), (&ipv4, &ipv6_first), (&ipv4_first, &ipv6_first)] {
            assert_eq!(refused(old, new), ["network.podCIDRs", "network.serviceCIDRs"]);
        }
    }

    #[test]
    fn a_further_service_range_goes_anywhere_behind_the_first_and_stays() {
        let [one, two, three, displaced] = [
            SERVICES,
            "10.96.0.0/12 10.112.0.0/16",
            "10.96.0.0/12 10.113.0.0/16 10.112.0.0/16",
            "10.112.0.0/16 10.96.0.0/12",
        ]
        .map(|services| network(PODS, services));
        for (old, new) in [(&one, &two), (&two, &three)] {
            assert!(refused(old, new).is_empty() && adds_any(old, new) && !adds_family(old, new));
        }
        for (old, new) in [(&two, &one), (&one, &displaced)] {
            assert_eq!(refused(old, new), ["network.serviceCIDRs"]);
        }
    }

    #[test]
    fn a_new_range_needs_a_subnet_for_each_node_and_holds_none_of_their_addresses() {
        let old = network(PODS, SERVICES);
        let small = refusals(&old, &network("10.244.0.0/16 fd00:244::/63", SERVICES), 3);
        assert_eq!(small[0].message, "fd00:244::/63 has a /64 for only 2 of the 3 nodes");
        let new = network(PODS, "10.96.0.0/12 192.0.2.0/24");
        let holds = |address: [u8; 4]| holding_a_node(&old, &new, &Identity::new("n1", address)).is_some();
        assert_eq!([holds([192, 0, 2, 1]), holds([198, 51, 100, 1])], [true, false]);
    }
}
