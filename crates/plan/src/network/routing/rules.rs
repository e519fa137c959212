//! Our routing rules. Each goes just ahead of a rule, such as a VPN's, that would take the cluster's traffic away from
//! the main table.
//!
//! They have no fixed priority, because wg-quick puts its own rules ahead of whichever is first.

use std::collections::BTreeSet;

use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{
    DesiredRouting, Entry, LOCAL_TABLE, MAIN_TABLE, ObservedRouting, RouteKind, RoutingPlan, TableRoute, anywhere,
};
use crate::network::WIDEST_NETWORK;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub priority: u32,
    /// It also tells the rule's family.
    pub to: IpNet,
    /// It also selects by something else: the source, a mark, an interface, a user or a port.
    pub is_selective: bool,
    pub is_inverted: bool,
    /// Absent for a rule that rejects.
    pub table: Option<u32>,
    /// The table's routes with a prefix of up to this length do not count.
    pub suppress_prefix_length: Option<u8>,
    pub has_our_protocol: bool,
}

impl Rule {
    pub(super) fn is_ours(&self) -> bool {
        self.has_our_protocol && self.table == Some(MAIN_TABLE) && !self.is_selective && self.to.prefix_len() > 0
    }

    /// Whether it matches ordinary packets to the whole range.
    fn matches(&self, range: IpNet) -> bool {
        (!self.is_selective && self.to.contains(&range)) != self.is_inverted
    }

    fn suppresses(&self, destination: IpNet) -> bool {
        self.suppress_prefix_length.is_some_and(|length| destination.prefix_len() <= length)
    }
}

/// For the family of `pods`.
pub(super) fn add_wanted(desired: &DesiredRouting, pods: IpNet, observed: &ObservedRouting, plan: &mut RoutingPlan) {
    let family = IpFamily::of_range(pods);
    let rules: Vec<_> = observed.rules.iter().filter(|rule| IpFamily::of_range(rule.to) == family).collect();
    // A rule of ours ahead of the local table's would send packets for the host's own addresses out.
    let local = rules.iter().position(|rule| rule.table == Some(LOCAL_TABLE));
    let lowest = local.map_or(0, |index| rules[index].priority);
    let main = Rule { to: anywhere(family), table: Some(MAIN_TABLE), ..Rule::default() };
    let is_main = |rule: &Rule| *rule == Rule { priority: rule.priority, ..main };
    let after_local = rules.into_iter().skip(local.map_or(0, |index| index + 1));
    let others: Vec<_> = after_local.take_while(|rule| !is_main(rule)).filter(|rule| !rule.is_ours()).collect();
    if others.is_empty() {
        return;
    }

    let mut diverted = Vec::new();
    if desired.routes_pods {
        // A pod address with no route of its own must not leave by the default route that the VPN stands in for.
        let wider = pods.prefix_len().checked_sub(1);
        let rule = others.iter().copied().find(|rule| diverts_pods(rule, pods, observed));
        diverted.extend(rule.map(|rule| (pods, wider, rule)));
    }
    for range in desired.services_in(family).chain(node_networks(desired, family, observed)) {
        diverted.extend(diverting_rule(&others, range, observed).map(|rule| (range, None, rule)));
    }

    for (to, suppress_prefix_length, other) in diverted {
        let target = other.table.map_or("nowhere".into(), |table| format!("to table {table}"));
        let reason = format!("the routing rule at priority {} sends {to} {target}", other.priority);
        // Among rules of one priority, a new one comes last.
        if other.priority > lowest {
            let table = Some(MAIN_TABLE);
            let priority = other.priority - 1;
            let rule = Rule { priority, to, table, suppress_prefix_length, has_our_protocol: true, ..Rule::default() };
            plan.wanted.push((Entry::Rule(rule), reason));
        } else if plan.obstacle.is_none() && (other.is_inverted || !other.is_selective) {
            let command = if family == IpFamily::V4 { "ip rule" } else { "ip -6 rule" };
            let hint = format!("give that rule a priority above {lowest}; `{command}` lists it");
            plan.obstacle = Some(Diagnosis::new(format!("{reason}, and no rule can go ahead of it")).hint(hint));
        }
    }
}

/// Packets to pods come from every source and interface, so a selective rule counts too.
///
/// A rule for the range or a part of it is there on purpose, and so is a table with a route into it: the pods' traffic
/// may be meant to be encrypted. So is a transparent proxy's local route.
fn diverts_pods(rule: &Rule, pods: IpNet, observed: &ObservedRouting) -> bool {
    let selects_pods = if rule.is_inverted { rule.matches(pods) } else { rule.to != pods && rule.to.contains(&pods) };
    let takes = |found: &TableRoute| {
        matches!(found.kind, RouteKind::Unicast | RouteKind::Reject) && !rule.suppresses(found.route.destination)
    };
    let leads_into_it = |found: &TableRoute| {
        found.kind == RouteKind::Unicast && pods.contains(&found.route.destination) && found.route.destination != pods
    };
    match rule.table {
        None => rule.matches(pods) && selects_pods,
        Some(MAIN_TABLE) => false,
        Some(table) => {
            selects_pods
                && observed.best(table, pods).is_some_and(takes)
                && !observed.of_others(table).any(leads_into_it)
        }
    }
}

/// The rule that takes the range along with much else. One that names the range, or whose table has a route to it or
/// into it, does so on purpose: the nodes may be meant to talk through that VPN.
fn diverting_rule<'a>(rules: &[&'a Rule], range: IpNet, observed: &ObservedRouting) -> Option<&'a Rule> {
    let has_route = |rule: &Rule, table| {
        let found = observed.best(table, range);
        found.is_some_and(|found| found.kind != RouteKind::Throw && !rule.suppresses(found.route.destination))
    };
    let mut matching = rules.iter().copied().filter(|rule| rule.matches(range));
    let rule = matching.find(|rule| rule.table.is_none_or(|table| has_route(rule, table)))?;
    let mut routes = rule.table.into_iter().flat_map(|table| observed.of_others(table));
    let leads_into_it =
        routes.any(|found| found.kind == RouteKind::Unicast && range.contains(&found.route.destination));
    if rule.table == Some(MAIN_TABLE) || rule.to == range || leads_into_it { None } else { Some(rule) }
}

/// The networks of the main table in which this node and the controllers are, on the node's links.
///
/// A node that only the default route leads to is left to the VPN, which may be the only way to it.
fn node_networks(desired: &DesiredRouting, family: IpFamily, observed: &ObservedRouting) -> BTreeSet<IpNet> {
    let address = desired.address_in(family);
    let own = address.and_then(|address| observed.link_with(address));
    let overlay = observed.links.iter().find(|link| Some(&link.name) == desired.overlay_interface.as_ref());
    let on_overlay = overlay.into_iter().flat_map(|link| link.addresses_in(family)).map(IpNet::addr);
    let addresses = desired.controllers_in(family).chain(address).chain(on_overlay);
    let routes = addresses.filter_map(|address| observed.best(MAIN_TABLE, address.into())).map(|found| &found.route);
    let links: Vec<_> = own.into_iter().chain(overlay).map(|link| &link.name).collect();
    routes
        .filter(|route| route.interface.as_ref().is_some_and(|name| links.contains(&name)))
        .map(|route| route.destination)
        .filter(|network| network.prefix_len() >= WIDEST_NETWORK)
        .collect()
}
