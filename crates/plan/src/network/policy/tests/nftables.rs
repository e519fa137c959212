//! Runs the compiler's commands, and judges a connection by what they have made. Like the kernel, it refuses to delete
//! what is absent or in use. The fixed part of the tables is left to the end-to-end tests.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use evenkeel_api::network_policy::Protocol;

use crate::network::policy::reference::Connection;

#[derive(Default)]
pub struct Nftables {
    /// Also the maps. An element's value is the chain that it jumps to.
    sets: BTreeMap<String, BTreeMap<String, String>>,
    chains: BTreeMap<String, Vec<String>>,
}

impl Nftables {
    pub fn run(&mut self, script: &str) {
        let commands = script.lines().filter(|line| !line.is_empty() && !line.starts_with(['\t', '}']));
        for line in commands.filter(|line| !line.starts_with("table ")) {
            let mut words = line.splitn(6, ' ');
            let [verb, object, _, _, name, rest] = std::array::from_fn(|_| words.next().unwrap_or_default());
            let elements = || rest.trim_start_matches("{ ").trim_end_matches(" }").split(", ");
            let is_sound = match (verb, object) {
                (_, "table") => {
                    *self = Self::default();
                    true
                }
                ("add", "set") => self.sets.insert(name.into(), BTreeMap::new()).is_none(),
                ("add", "chain") => self.chains.insert(name.into(), Vec::new()).is_none(),
                ("flush", "chain") => self.chains.insert(name.into(), Vec::new()).is_some() || name == "own-targets",
                ("add", "rule") => {
                    self.chains.get_mut(name).unwrap().push(rest.into());
                    rest.split(' ').filter(|word| word.starts_with("@set-")).all(|it| self.sets.contains_key(&it[1..]))
                }
                ("add", "element") => elements().all(|element| self.add_element(name, element)),
                ("delete", "element") => elements().all(|it| self.sets.get_mut(name).unwrap().remove(it).is_some()),
                ("delete", "chain") => {
                    let is_used = self.sets.values().flat_map(BTreeMap::values).any(|chain| chain == name);
                    self.chains.remove(name).is_some() && !is_used
                }
                ("delete", "set") => {
                    let reference = format!("@{name} ");
                    let is_used = self.chains.values().flatten().any(|rule| rule.contains(&reference));
                    self.sets.remove(name).is_some() && !is_used
                }
                _ => false,
            };
            assert!(is_sound, "cannot run `{line}` of\n{script}");
        }
    }

    fn add_element(&mut self, set: &str, element: &str) -> bool {
        let (key, chain) = element.split_once(" : jump ").unwrap_or((element, ""));
        let set_exists = !set.starts_with("set-") || self.sets.contains_key(set);
        let is_new = self.sets.entry(set.into()).or_default().insert(key.into(), chain.into()).is_none();
        set_exists && is_new && (chain.is_empty() || self.chains.contains_key(chain))
    }

    pub fn elements(&self, set: &str) -> BTreeSet<&str> {
        self.sets.get(set).into_iter().flat_map(BTreeMap::keys).map(String::as_str).collect()
    }

    /// The numbers of chains, rules and elements.
    pub fn size(&self) -> [usize; 3] {
        let chains = self.chains.values().filter(|rules| !rules.is_empty());
        [chains.count(), self.chains.values().map(Vec::len).sum(), self.sets.values().map(BTreeMap::len).sum()]
    }

    /// The rules that a packet of this connection may have to pass.
    pub fn rules(&self, connection: &Connection, tracked: bool) -> [Option<&Vec<String>>; 2] {
        let untracked = if tracked { "" } else { "untracked-" };
        let ip = if connection.from.address.is_ipv4() { "ip" } else { "ip6" };
        [("egress", connection.from.address), ("ingress", connection.to.address)].map(|(direction, address)| {
            let map = self.sets.get(&format!("{untracked}{direction}-{ip}"))?;
            Some(&self.chains[map.get(&address.to_string())?])
        })
    }

    pub fn allows(&self, connection: &Connection, tracked: bool) -> bool {
        self.rules(connection, tracked).into_iter().flatten().all(|rules| {
            let (last, rules) = rules.split_last().unwrap();
            assert!(last.starts_with("goto deny-"), "{last}");
            rules.iter().any(|rule| self.matches(rule, connection, tracked))
        })
    }

    fn matches(&self, rule: &str, connection: &Connection, tracked: bool) -> bool {
        let ip = if connection.from.address.is_ipv4() { "ip" } else { "ip6" };
        let words = Vec::from_iter(rule.split(' '));
        let mut rest = words.as_slice();
        let mut loaded = Vec::new();
        while rest != ["return"] {
            let (value, after) = match (tracked, rest) {
                (true, ["ct", "original", family, "saddr", after @ ..]) | (false, [family, "saddr", after @ ..]) => {
                    assert_eq!(*family, ip);
                    (connection.from.address.to_string(), after)
                }
                (true, ["ct", "reply", family, "saddr", after @ ..]) | (false, [family, "daddr", after @ ..]) => {
                    assert_eq!(*family, ip);
                    (connection.to.address.to_string(), after)
                }
                (true, ["ct", "reply", "proto-src", after @ ..]) | (false, ["th", "dport", after @ ..]) => {
                    (connection.port.to_string(), after)
                }
                (_, ["meta", "l4proto", after @ ..]) => (protocol_number(connection.protocol).to_owned(), after),
                _ => panic!("cannot read `{rule}`"),
            };
            loaded.push(value);
            if after[0] == "." {
                rest = &after[1..];
                continue;
            }
            let (operand, after) = after.split_at(if after[1] == "-" { 3 } else { 1 });
            let value = std::mem::take(&mut loaded).join(" . ");
            let is_match = match operand[0].strip_prefix('@') {
                Some(set) => self.sets[set].keys().any(|element| covers(element, &value)),
                None => covers(&operand.join(" "), &value),
            };
            if !is_match {
                return false;
            }
            rest = after;
        }
        true
    }
}

fn protocol_number(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "6",
        Protocol::Udp => "17",
        Protocol::Sctp => "132",
    }
}

fn covers(element: &str, value: &str) -> bool {
    let number = |text: &str| match text.parse::<IpAddr>() {
        Ok(IpAddr::V4(address)) => u128::from(address.to_bits()),
        Ok(IpAddr::V6(address)) => address.to_bits(),
        Err(_) => text.parse().unwrap(),
    };
    match element.split_once(" - ") {
        Some((first, last)) => (number(first)..=number(last)).contains(&number(value)),
        None => element == value,
    }
}
