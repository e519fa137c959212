//! Binds the links of this node's pods to their addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use evenkeel_api::network_policy::NamespacedName;
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{
    CLUSTER_DNS,
    inventory::{Holder, Inventory},
    script::{Script, SetName},
    tables::TABLE,
};

const LONGEST_NAME: usize = 15;

/// A port of the pods' bridge, and the addresses that the runtime gave to its other end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub owner: Owner,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Pod {
        name: NamespacedName,
        uid: String,
    },
    /// No policy selects it: the network probe, or a running pod while the first policies are on their way.
    Unrestricted,
}

/// Leaves out a name that `nft` could misread, and an address that is not this node's or that two links have.
pub(super) fn usable(mut links: Vec<Link>, subnets: &[IpNet]) -> Vec<Link> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    links.retain(|link| (1..=LONGEST_NAME).contains(&link.name.len()) && link.name.chars().all(is_plain));
    links.sort();
    links.dedup();
    let mut users = BTreeMap::<IpAddr, usize>::new();
    for address in links.iter().flat_map(|link| &link.addresses) {
        *users.entry(*address).or_default() += 1;
    }
    for link in &mut links {
        link.addresses
            .retain(|address| users.get(address) == Some(&1) && subnets.iter().any(|subnet| subnet.contains(address)));
    }
    links
}

/// What the tables say about the links.
#[derive(Default)]
pub(super) struct Bindings {
    elements: BTreeSet<(SetName, String)>,
    /// The rules that let a link advertise its own IPv6 address. Before 1.0.9, `nft` has no type for that field of a
    /// packet, and so no set.
    own_targets: Vec<String>,
}

impl Bindings {
    pub fn of(inventory: &Inventory, is_isolated_for_ingress: impl Fn(IpAddr) -> bool) -> Self {
        let mut bindings = Self::default();
        let mut add = |family: &'static str, set: String, element: String| {
            bindings.elements.insert(((family, set), element));
        };
        for link in &inventory.links {
            let name = format!("\"{}\"", link.name);
            add("bridge", "links".into(), name.clone());
            // A multicast packet does not name the pod that gets it, so no rule could be found for it.
            if !link.addresses.is_empty() && !link.addresses.iter().any(|address| is_isolated_for_ingress(*address)) {
                add("bridge", "multicast-links".into(), name.clone());
            }
            for &address in &link.addresses {
                let ip = IpFamily::of(address).nft_name();
                add("bridge", format!("links-{ip}"), format!("{name} . {address}"));
                add("inet", format!("hairpins-{ip}"), format!("{address} . {address}"));
                if inventory.holder(address).is_some_and(|holder| is_cluster_dns(&holder)) {
                    add("inet", format!("cluster-dns-{ip}"), address.to_string());
                }
                if let IpAddr::V6(target) = address {
                    bindings.own_targets.push(format!("iifname {name} @th,64,128 {:#x} accept", target.to_bits()));
                }
            }
        }
        bindings
    }

    pub fn change_to(&mut self, new: Self, script: &mut Script) {
        for (set, element) in self.elements.difference(&new.elements) {
            script.delete_element(set.clone(), element);
        }
        for (set, element) in new.elements.difference(&self.elements) {
            script.add_element(set.clone(), element);
        }
        if self.own_targets != new.own_targets {
            script.define(&format!("flush chain bridge {TABLE} own-targets"));
            for rule in &new.own_targets {
                script.define(&format!("add rule bridge {TABLE} own-targets {rule}"));
            }
        }
        *self = new;
    }
}

fn is_cluster_dns(holder: &Holder) -> bool {
    let (namespace, (key, value)) = CLUSTER_DNS;
    matches!(holder, Holder::Pod { pod, .. } if pod.namespace == namespace && pod.labels.get(key) == Some(value))
}
