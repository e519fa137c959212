//! The routes and routing rules by which the cluster's traffic keeps its way, whatever else the host is told.
//!
//! A host with a default route, one address and no rules of its own needs none of them, and gets none.

mod routes;
mod rules;
#[cfg(test)]
mod tests;

use std::{fmt, net::IpAddr};

use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::IpFamily;
use ipnet::IpNet;

pub use self::rules::Rule;
use crate::host::facts::{Interface, Route};

pub const DEFAULT_TABLE: u32 = 253;
pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;
/// With our protocol number it marks these routes, and it lets any other to the same destination win.
const METRIC: u32 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredRouting {
    /// One range for each family.
    pub pods: Vec<IpNet>,
    /// False with another provider, which may have rules of its own for the pods.
    pub routes_pods: bool,
    pub services: Vec<IpNet>,
    /// The node's own, one for each family at most.
    pub addresses: Vec<IpAddr>,
    pub overlay_interface: Option<String>,
    pub other_controllers: Vec<IpAddr>,
    pub is_controller: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedRouting {
    pub links: Vec<Interface>,
    pub routes: Vec<TableRoute>,
    /// Those of each family in the order in which the kernel tries them.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableRoute {
    pub table: u32,
    pub kind: RouteKind,
    pub route: Route,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    Unicast,
    /// A blackhole, or a route that is unreachable or prohibited.
    Reject,
    /// The lookup goes on with the next rule.
    Throw,
    /// Local, broadcast and the like.
    Other,
}

/// Where the kernel sends this host's packets for an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub interface: String,
    pub table: u32,
    pub source: Option<IpAddr>,
}

impl Lookup {
    /// Whether a routing rule has chosen a table other than the kernel's own.
    pub fn is_diverted(&self) -> bool {
        ![LOCAL_TABLE, MAIN_TABLE, DEFAULT_TABLE].contains(&self.table)
    }
}

/// Something of ours. A route is in the main table, and a rule leads there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Route(Route),
    Rule(Rule),
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Route(route) => {
                write!(f, "the route {route}")?;
                route.source.iter().try_for_each(|source| write!(f, " src {source}"))
            }
            Self::Rule(rule) => write!(f, "the routing rule `{}: to {} lookup main`", rule.priority, rule.to),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RoutingPlan {
    /// Each with the reason for it.
    pub wanted: Vec<(Entry, String)>,
    /// Traffic whose route cannot be kept.
    pub obstacle: Option<Diagnosis>,
}

/// `0.0.0.0/0` or `::/0`.
pub fn anywhere(family: IpFamily) -> IpNet {
    IpNet::new_assert(family.unspecified(), 0)
}

pub fn plan(desired: &DesiredRouting, observed: &ObservedRouting) -> RoutingPlan {
    let mut plan = RoutingPlan::default();
    for pods in &desired.pods {
        let family = IpFamily::of_range(*pods);
        plan.wanted.extend(routes::wanted(desired, family, observed));
        rules::add_wanted(desired, *pods, observed, &mut plan);
    }
    plan
}

impl DesiredRouting {
    fn address_in(&self, family: IpFamily) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| IpFamily::of(*address) == family)
    }

    fn services_in(&self, family: IpFamily) -> impl Iterator<Item = IpNet> {
        self.services.iter().copied().filter(move |range| IpFamily::of_range(*range) == family)
    }

    fn controllers_in(&self, family: IpFamily) -> impl Iterator<Item = IpAddr> {
        self.other_controllers.iter().copied().filter(move |address| IpFamily::of(*address) == family)
    }
}

impl TableRoute {
    fn is_ours(&self) -> bool {
        self.table == MAIN_TABLE && self.route.direct && self.route.metric == METRIC
    }
}

impl ObservedRouting {
    pub fn ours(&self) -> Vec<Entry> {
        let routes = self.routes.iter().filter(|found| found.is_ours()).map(|found| Entry::Route(found.route.clone()));
        routes.chain(self.rules.iter().filter(|rule| rule.is_ours()).copied().map(Entry::Rule)).collect()
    }

    fn of_others(&self, table: u32) -> impl Iterator<Item = &TableRoute> {
        self.routes.iter().filter(move |found| found.table == table && !found.is_ours())
    }

    /// The route that the table would have for all of `destination` without ours.
    fn best(&self, table: u32, destination: IpNet) -> Option<&TableRoute> {
        let covering = self.of_others(table).filter(|found| found.route.destination.contains(&destination));
        covering.min_by_key(|found| (std::cmp::Reverse(found.route.destination.prefix_len()), found.route.metric))
    }

    fn link_with(&self, address: IpAddr) -> Option<&Interface> {
        self.links.iter().find(|link| link.up && link.addresses.iter().any(|own| own.addr() == address))
    }
}
