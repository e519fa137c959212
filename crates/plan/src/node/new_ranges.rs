//! Whether a host suits the address ranges that its cluster is about to add.

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_state::{NodeState, generations::Generation},
};

use super::{preflight, secondary_address};
use crate::host::facts::Facts;

/// Why the node cannot take the ranges that are new in `next`.
pub fn obstacle(node: &NodeState, next: &Generation, facts: &Facts) -> Option<Diagnosis> {
    let cluster = &next.config.cluster;
    let index = next.document.unwrap_or_default();
    let mut faults = Vec::new();
    if let Err(problem) = secondary_address::choose(cluster, next.node(), index, &node.identity, facts) {
        faults.push(Diagnosis { hint: problem.hint, ..Diagnosis::new(problem.message) });
    }
    for finding in preflight::of_new_ranges(facts, node, &cluster.network) {
        if finding.fatal {
            faults.push(Diagnosis::new(finding.message).hint(finding.fix));
        }
    }
    let mut faults = faults.into_iter();
    let mut first = faults.next()?;
    first.details.extend(faults.map(|other| format!("also, {}", other.message)));
    Some(first)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        node::preflight::tests::good_host,
        rollout::{diff::tests::config, generation::tests::running},
    };

    #[test]
    fn a_host_needs_an_address_of_the_new_family_and_none_for_a_further_service_range() {
        let mut node = running();
        node.identity.address = [192, 0, 2, 10].into();
        let (mut facts, _) = good_host();
        let with = |network: &str| Generation { config: config(network).config, ..node.generations.desired.clone() };
        let further = with("network: {serviceCIDRs: [10.96.0.0/12, 10.112.0.0/16]}");
        assert_eq!(obstacle(&node, &further, &facts), None);

        let dual_stack = with("network: {podCIDRs: [10.244.0.0/16, 'fd00:244::/56']}");
        assert!(obstacle(&node, &dual_stack, &facts).unwrap().message.contains("IPv6"));
        facts.interfaces[1].addresses.push("fd00:77::1/64".parse().unwrap());
        facts.interfaces[1].mtu = 1280;
        assert!(obstacle(&node, &dual_stack, &facts).unwrap().message.contains("MTU"));
        facts.interfaces[1].mtu = 1500;
        assert_eq!(obstacle(&node, &dual_stack, &facts), None);
    }
}
