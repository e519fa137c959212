//! A node's address of the second family, in a dual-stack cluster.
//!
//! It is in the Node's status and in certificates, but nothing of ours listens on it alone. So a node that loses it goes on.

use std::{net::IpAddr, time::Duration};

use evenkeel_api::{membership::Identity, node_state::NodeState};
use evenkeel_config::{Cluster, IpFamily, Node, Problem};

use super::{
    address_change::{COMES_BACK_WITHIN, SETTLES_WITHIN},
    identity::{api_addresses, check_given, choices, default_address, lacks_family, usable},
};
use crate::{host::facts::Facts, network::ranges::range_holding};

/// The secondary address for a node that has `identity` so far, and the Node document at `index`.
/// If the host has lost the node's and has no other, the node keeps it.
pub fn choose(
    cluster: &Cluster,
    document: Option<&Node>,
    index: usize,
    identity: &Identity,
    facts: &Facts,
) -> Result<Option<IpAddr>, Problem> {
    let Some(family) = cluster.network.secondary_family() else { return Ok(None) };
    let present = identity.secondary_address.filter(|address| IpFamily::of(*address) == family);
    if let Some(given) = document.and_then(|document| document.secondary_address) {
        if Some(given) != present {
            check_given(given, family, facts, format!("nodes.{index}.secondaryAddress"))?;
        }
        return Ok(Some(given));
    }
    let can_be_taken = |address: &IpAddr| range_holding(*address, &cluster.network).is_none();
    let beside_primary = facts.find_address(identity.address).into_iter().flat_map(|(link, _)| usable(link, family));
    let mut candidates: Vec<_> = beside_primary.filter(can_be_taken).collect();
    if candidates.is_empty() {
        candidates.extend(present.filter(|address| facts.has_address(*address)));
        candidates.extend(default_address(facts, family).filter(can_be_taken));
    }
    let best = candidates.into_iter().min_by_key(|own| (looks_floating(*own, cluster, facts), Some(*own) != present));
    best.or(present).map(Some).ok_or_else(|| none_to_choose(family, cluster, facts))
}

fn looks_floating(address: IpAddr, cluster: &Cluster, facts: &Facts) -> bool {
    facts.find_address(address).is_some_and(|(interface, own)| interface.looks_floating(own))
        || api_addresses(cluster).any(|shared| shared == address)
}

fn none_to_choose(family: IpFamily, cluster: &Cluster, facts: &Facts) -> Problem {
    let mut all = facts.interfaces.iter().flat_map(|interface| usable(interface, family));
    if all.all(|address| range_holding(address, &cluster.network).is_some()) {
        return lacks_family(family, facts);
    }
    let message = format!("the host has no {family} address on the node's interface, and no {family} default route");
    Problem::new("", message).hint(format!("set `secondaryAddress` in a Node document; {}", choices(facts)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub to: Option<IpAddr>,
    /// How long the same change must be called for before the node makes it.
    pub delay: Duration,
}

/// What the running generation and the host call for. It is an error only if a change that can be rolled back does not
/// fit the host.
pub fn next_change(node: &NodeState, facts: &Facts) -> Result<Option<Change>, Problem> {
    // The choice depends on the interface that has the primary address.
    if !facts.has_address(node.identity.address) {
        return Ok(None);
    }
    let generations = &node.generations;
    let running = generations.running_generation();
    let cluster = &running.config.cluster;
    let to = match choose(cluster, running.node(), running.document.unwrap_or(0), &node.identity, facts) {
        Ok(to) if to != node.identity.secondary_address => to,
        Err(problem) if generations.is_unconfirmed() && running.serial == generations.desired.serial => {
            return Err(problem);
        }
        _ => return Ok(None),
    };
    let is_given = running.node().is_some_and(|document| document.secondary_address.is_some());
    let delay = match (node.identity.secondary_address, to) {
        (Some(_), Some(to)) if !is_given && looks_floating(to, cluster, facts) => COMES_BACK_WITHIN,
        (Some(_), Some(_)) if !is_given => SETTLES_WITHIN,
        _ => Duration::ZERO,
    };
    Ok(Some(Change { to, delay }))
}

/// Says so if the host has lost the node's secondary address, or the cluster has not accepted it.
pub fn warning(node: &NodeState, facts: &Facts) -> Option<String> {
    let address = node.identity.secondary_address?;
    let family = IpFamily::of(address);
    if !facts.has_address(address) {
        return Some(format!("the host has lost the node's {family} address, {address}; give it that or another one"));
    }
    let registered = &node.cluster.membership_view.as_ref()?.me.identity;
    if registered.secondary_address.is_some() || node.generations.is_unconfirmed() {
        return None;
    }
    Some(format!(
        "the cluster has not accepted the node's {family} address, {address}; see that no other node has it, and that \
         it is not in api.extraNames"
    ))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Phase;

    use super::*;
    use crate::{
        host::facts::Interface,
        membership::join_state::tests::membership_view,
        node::preflight::tests::{DUAL_STACK, cluster_with, interface, route},
        rollout::generation::tests::running,
    };

    /// eth0 has the node's address and these, and eth1 has the IPv6 default route.
    fn host(beside: &[&str], on_eth1: &[&str]) -> Facts {
        let with = |mut link: Interface, addresses: &[&str]| {
            link.addresses.extend(addresses.iter().map(|own| own.parse::<ipnet::IpNet>().unwrap()));
            link
        };
        let interfaces = vec![
            with(interface("eth0", "192.0.2.1/24"), beside),
            with(interface("eth1", "198.51.100.1/24"), on_eth1),
            interface("flannel.1", "fd00:244::/128"),
        ];
        Facts { interfaces, routes: vec![route("::/0", "eth1")], ..Facts::default() }
    }

    fn dual_stack(secondary: Option<&str>) -> NodeState {
        let mut node = running();
        node.generations.desired.config.cluster = cluster_with(DUAL_STACK);
        node.identity.secondary_address = secondary.map(|address| address.parse().unwrap());
        node
    }

    fn change(node: &NodeState, facts: &Facts) -> Option<String> {
        let Change { to, delay } = next_change(node, facts).unwrap()?;
        Some(format!("{} after {}", to.map_or("none".into(), |to| to.to_string()), delay.as_secs()))
    }

    #[test]
    fn a_new_family_gets_an_address_beside_the_primary_one_or_else_the_default_routes() {
        let node = dual_stack(None);
        assert_eq!(change(&node, &host(&["2001:db8::1/64"], &["2001:db8:1::1/64"])).unwrap(), "2001:db8::1 after 0");
        assert_eq!(change(&node, &host(&[], &["2001:db8:1::1/64"])).unwrap(), "2001:db8:1::1 after 0");
    }

    #[test]
    fn a_host_with_no_address_fails_only_a_change_that_can_be_rolled_back() {
        let mut node = dual_stack(None);
        assert_eq!(change(&node, &host(&[], &[])), None);
        node.generations.desired.serial += 1;
        assert!(next_change(&node, &host(&[], &[])).unwrap_err().message.ends_with("has no usable IPv6 address"));
    }

    #[test]
    fn a_rollback_to_one_family_drops_the_address() {
        let mut node = running();
        node.identity.secondary_address = "2001:db8::1".parse().ok();
        assert_eq!(change(&node, &host(&["2001:db8::1/64"], &[])).unwrap(), "none after 0");
    }

    #[test]
    fn the_address_stays_until_the_host_has_a_better_one_in_its_place() {
        let node = dual_stack(Some("2001:db8::1"));
        assert_eq!(change(&node, &host(&["2001:db8::7/64", "2001:db8::1/64"], &[])), None);
        assert_eq!(change(&node, &host(&["2001:db8::7/64"], &[])).unwrap(), "2001:db8::7 after 5");
        assert_eq!(change(&node, &host(&["2001:db8::100/128"], &[])).unwrap(), "2001:db8::100 after 60");
        let mut deprecated = host(&["2001:db8::1/64", "2001:db8:2::1/64"], &[]);
        deprecated.interfaces[0].floating.extend(node.identity.secondary_address);
        assert_eq!(change(&node, &deprecated).unwrap(), "2001:db8:2::1 after 5");
    }

    #[test]
    fn a_lost_address_is_kept_with_a_warning_and_fails_no_change() {
        let mut node = dual_stack(Some("2001:db8::1"));
        node.generations.desired.serial += 1;
        assert_eq!(change(&node, &host(&[], &[])), None);
        assert!(warning(&node, &host(&[], &[])).unwrap().starts_with("the host has lost the node's IPv6 address"));
    }

    #[test]
    fn a_given_address_is_taken_at_once_and_never_left() {
        let mut node = dual_stack(Some("2001:db8::1"));
        let given = "2001:db8:1::1".parse().ok();
        node.generations.desired.config.nodes = vec![Node { secondary_address: given, ..Node::default() }];
        node.generations.desired.document = Some(0);
        assert_eq!(change(&node, &host(&["2001:db8::1/64"], &["2001:db8:1::1/64"])).unwrap(), "2001:db8:1::1 after 0");
        node.identity.secondary_address = given;
        assert_eq!(change(&node, &host(&["2001:db8::1/64"], &[])), None);
    }

    #[test]
    fn an_address_that_the_membership_lacks_is_reported() {
        let mut node = dual_stack(Some("2001:db8::1"));
        let facts = host(&["2001:db8::1/64"], &[]);
        let mut view = membership_view(&node, Phase::Member);
        node.cluster.membership_view = Some(view.clone());
        assert_eq!(warning(&node, &facts), None);
        view.me.identity.secondary_address = None;
        node.cluster.membership_view = Some(view);
        assert!(warning(&node, &facts).unwrap().starts_with("the cluster has not accepted"));
    }
}
