//! Changes in, one nftables transaction out. No text from the API is in it: only numbers, addresses and links' names.

use std::{collections::BTreeMap, mem, net::IpAddr};

use evenkeel_api::network_policy::{Change, Direction};
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{
    chains::{self, Chains, Lookup},
    inventory::{Holder, Inventory},
    links::{Bindings, Link},
    script::Script,
    tables,
};

pub struct Compiler {
    api_service: IpAddr,
    inventory: Inventory,
    links_changed: bool,
    written: Written,
}

/// What the tables hold after the last transaction.
#[derive(Default)]
struct Written {
    holders: BTreeMap<IpAddr, Holder>,
    /// The elements of the maps, each with its chain's number.
    jumps: BTreeMap<(IpAddr, Lookup), u64>,
    chains: Chains,
    bindings: Bindings,
}

impl Compiler {
    /// `subnets` are those of this node's pods, and `api_service` is the address of the Service `kubernetes`.
    pub fn new(subnets: &[IpNet], api_service: IpAddr) -> Self {
        Self { api_service, inventory: Inventory::new(subnets), links_changed: false, written: Written::default() }
    }

    pub fn apply(&mut self, change: Change) {
        self.inventory.apply(change);
    }

    /// Takes all the links of the bridge. Any other carries nothing but ARP and NDP.
    pub fn set_links(&mut self, links: Vec<Link>) {
        self.links_changed |= self.inventory.set_links(links);
    }

    pub fn has_policies(&self) -> bool {
        self.inventory.has_policies()
    }

    /// One transaction that replaces the tables, whatever they hold.
    pub fn whole(&mut self) -> String {
        self.written = Written::default();
        self.inventory.touch_all();
        self.links_changed = true;
        tables::remove() + &tables::empty(&self.inventory.subnets, self.api_service) + &self.take_commands()
    }

    /// One transaction with what has changed since the last. It is empty if the tables stay as they are.
    pub fn take_commands(&mut self) -> String {
        let Self { inventory, written, .. } = self;
        let mut script = Script::default();
        let changed = inventory.take_changed();
        // The existing sets come first, because a new one is filled with the new holders.
        for &address in &changed {
            written.update_sets(address, inventory, &mut script);
        }
        let mut former_chains = Vec::new();
        for &address in &changed {
            former_chains.extend(written.update_jumps(address, inventory, &mut script));
        }
        for number in former_chains {
            written.chains.release(number, &mut script);
        }
        if mem::take(&mut self.links_changed) || changed.iter().any(|address| inventory.is_local(*address)) {
            let bindings = Bindings::of(inventory, |address| written.is_isolated_for_ingress(address));
            written.bindings.change_to(bindings, &mut script);
        }
        script.finish()
    }
}

impl Written {
    fn update_sets(&mut self, address: IpAddr, inventory: &Inventory, script: &mut Script) {
        let new = inventory.holder(address);
        let old = replace(&mut self.holders, address, new.clone());
        if old != new {
            self.chains.sets.update(address, inventory.is_local(address), [old.as_ref(), new.as_ref()], script);
        }
    }

    /// Points the address to its chains. Returns those that it had before, which are to be released.
    fn update_jumps(&mut self, address: IpAddr, inventory: &Inventory, script: &mut Script) -> Vec<u64> {
        let is_local = inventory.is_local(address);
        let (policies, is_unknown) = match self.holders.get(&address) {
            Some(Holder::Pod { pod, .. }) => (inventory.policies_selecting(pod), false),
            Some(Holder::Unknown) => (Vec::new(), true),
            None => (Vec::new(), false),
        };
        let mut former = Vec::new();
        for direction in [Direction::Ingress, Direction::Egress] {
            let is_isolated = is_unknown || policies.iter().any(|(_, policy)| policy.rules(direction).is_some());
            for tracked in [true, false] {
                let lookup = Lookup { direction, family: IpFamily::of(address), tracked };
                let mut new = None;
                if is_isolated && (tracked || is_local) {
                    new = Some(self.chains.acquire(lookup, is_local, &policies, inventory, script));
                }
                let old = replace(&mut self.jumps, (address, lookup), new);
                former.extend(old);
                if old == new {
                    continue;
                }
                if old.is_some() {
                    script.delete_element(("inet", lookup.map()), &address.to_string());
                }
                if let Some(number) = new {
                    let element = format!("{address} : jump {}", chains::name(direction, number));
                    script.add_element(("inet", lookup.map()), &element);
                }
            }
        }
        former
    }

    fn is_isolated_for_ingress(&self, address: IpAddr) -> bool {
        let lookup = Lookup { direction: Direction::Ingress, family: IpFamily::of(address), tracked: true };
        self.jumps.contains_key(&(address, lookup))
    }
}

/// Sets or removes an entry, and returns the old one.
fn replace<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}
