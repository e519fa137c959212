//! The sets that rules look addresses and ports up in.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use evenkeel_api::network_policy::{NamedPort, Protocol};
use evenkeel_config::IpFamily;

use super::{
    inventory::{Holder, Inventory},
    ip_blocks::{Span, address_text},
    model::Selection,
    script::Script,
    shared::Shared,
    tables::TABLE,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Cluster,
    /// Only this node's pods.
    Node,
}

/// The addresses of some pods.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PodSet {
    pub scope: Scope,
    pub family: IpFamily,
    /// Absent: all pods.
    pub selection: Option<Arc<[Selection]>>,
    /// Each address comes with its pod's numbers for these ports.
    pub named_ports: Option<(Protocol, Arc<BTreeSet<String>>)>,
}

impl PodSet {
    /// The elements for one address of the scope.
    fn elements(&self, address: IpAddr, holder: Option<&Holder>) -> BTreeSet<String> {
        let Some(Holder::Pod { pod, namespace_labels }) = holder else { return BTreeSet::new() };
        let selects = |it: &Selection| {
            it.has_namespace(&pod.namespace, namespace_labels.as_deref()) && it.pods.matches(&pod.labels)
        };
        if IpFamily::of(address) != self.family || !self.selection.as_deref().is_none_or(|all| all.iter().any(selects))
        {
            return BTreeSet::new();
        }
        let Some((protocol, names)) = &self.named_ports else { return [address.to_string()].into() };
        let is_it = |port: &&NamedPort| port.protocol == *protocol && names.contains(&port.name);
        pod.ports.iter().filter(is_it).map(|port| format!("{address} . {}", port.port)).collect()
    }
}

/// The order puts the sets of the whole cluster's pods first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Set {
    Pods(PodSet),
    Addresses(IpFamily, Arc<[Span]>),
    Ports(Arc<[Span]>),
}

impl Set {
    fn declaration(&self) -> String {
        match self {
            Self::Pods(PodSet { family, named_ports: None, .. }) => format!("type {};", family.nft_address_type()),
            Self::Pods(PodSet { family, .. }) => format!("type {} . inet_service;", family.nft_address_type()),
            Self::Addresses(family, _) => format!("type {}; flags interval;", family.nft_address_type()),
            Self::Ports(_) => "type inet_service; flags interval;".into(),
        }
    }

    fn elements(&self, inventory: &Inventory) -> Vec<String> {
        match self {
            Self::Pods(set) => {
                let mut addresses = BTreeSet::from_iter(inventory.owners.keys().copied());
                if set.scope == Scope::Cluster {
                    addresses.extend(inventory.addresses_of(set.selection.as_deref()));
                }
                addresses.retain(|address| IpFamily::of(*address) == set.family);
                addresses.into_iter().flat_map(|it| set.elements(it, inventory.holder(it).as_ref())).collect()
            }
            Self::Addresses(family, spans) => intervals(spans, |bits| address_text(*family, bits)),
            Self::Ports(spans) => intervals(spans, |port| port.to_string()),
        }
    }
}

fn intervals(spans: &[Span], text: impl Fn(u128) -> String) -> Vec<String> {
    let interval = |&(first, last): &Span| {
        if first == last { text(first) } else { format!("{} - {}", text(first), text(last)) }
    };
    spans.iter().map(interval).collect()
}

#[derive(Default)]
pub(super) struct Sets(Shared<Set>);

impl Sets {
    /// What a rule compares with to match the set. The numbers of the sets that it has to release go to `used`.
    pub fn operand(&mut self, set: Set, inventory: &Inventory, used: &mut Vec<u64>, script: &mut Script) -> String {
        if matches!(&set, Set::Addresses(_, spans) | Set::Ports(spans) if spans.len() == 1) {
            return set.elements(inventory).concat();
        }
        let number = self.0.share(&set).unwrap_or_else(|| self.create(set, inventory, script));
        used.push(number);
        format!("@{}", name(number))
    }

    fn create(&mut self, set: Set, inventory: &Inventory, script: &mut Script) -> u64 {
        let (declaration, elements) = (set.declaration(), set.elements(inventory));
        let number = self.0.insert(set);
        script.define(&format!("add set inet {TABLE} {} {{ {declaration} }}", name(number)));
        for element in elements {
            script.add_element(("inet", name(number)), &element);
        }
        number
    }

    pub fn release(&mut self, number: u64, script: &mut Script) {
        if self.0.release(number).is_some() {
            script.remove(&format!("delete set inet {TABLE} {}", name(number)));
        }
    }

    /// Moves an address into and out of the sets, as its holder changes from the first to the second.
    pub fn update(&self, address: IpAddr, is_local: bool, holders: [Option<&Holder>; 2], script: &mut Script) {
        for (set, number) in self.0.iter() {
            let Set::Pods(set) = set else { break };
            if set.scope == Scope::Node && !is_local {
                break;
            }
            let [old, new] = holders.map(|holder| set.elements(address, holder));
            for element in old.difference(&new) {
                script.delete_element(("inet", name(number)), element);
            }
            for element in new.difference(&old) {
                script.add_element(("inet", name(number)), element);
            }
        }
    }
}

fn name(number: u64) -> String {
    format!("set-{number}")
}
