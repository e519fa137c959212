//! The chains that hold the policies' rules. A packet that a rule allows returns, and any other is denied.
//!
//! A chain never changes. A pod whose policies change gets another.

use std::collections::BTreeMap;

use evenkeel_api::network_policy::{Direction, Protocol};
use evenkeel_config::IpFamily;

use super::{
    inventory::{Inventory, Numbered},
    model::{Peers, Policy, Ports},
    script::Script,
    sets::{PodSet, Scope, Set, Sets},
    shared::Shared,
    tables::TABLE,
};

/// One of the maps from a pod's address to its chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lookup {
    pub direction: Direction,
    pub family: IpFamily,
    /// A packet that a `notrack` rule has kept from connection tracking, as NodeLocal DNSCache's do, is judged by its
    /// own headers.
    pub tracked: bool,
}

impl Lookup {
    pub fn map(self) -> String {
        let untracked = if self.tracked { "" } else { "untracked-" };
        format!("{untracked}{}-{}", word(self.direction), self.family.nft_name())
    }

    /// The expressions for the client's address, the server's address and the server's port.
    fn fields(self) -> (String, String, &'static str) {
        let ip = self.family.nft_name();
        if self.tracked {
            (format!("ct original {ip} saddr"), format!("ct reply {ip} saddr"), "ct reply proto-src")
        } else {
            (format!("{ip} saddr"), format!("{ip} daddr"), "th dport")
        }
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Chain {
    lookup: Lookup,
    is_local: bool,
    policies: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Chains {
    chains: Shared<Chain>,
    /// The sets that each chain uses.
    uses: BTreeMap<u64, Vec<u64>>,
    pub sets: Sets,
}

impl Chains {
    /// The number of the chain for an isolated pod of this or another node. It has to be released.
    pub fn acquire(
        &mut self,
        lookup: Lookup,
        is_local: bool,
        policies: &[&Numbered],
        inventory: &Inventory,
        script: &mut Script,
    ) -> u64 {
        let has_rules = |policy: &Policy| policy.rules(lookup.direction).is_some_and(|rules| !rules.is_empty());
        let numbers = policies.iter().filter(|(_, policy)| has_rules(policy)).map(|(number, _)| *number);
        let chain = Chain { lookup, is_local, policies: numbers.collect() };
        if let Some(number) = self.chains.share(&chain) {
            return number;
        }
        let number = self.chains.insert(chain);
        let mut writer = RuleWriter { lookup, is_local, inventory, sets: &mut self.sets, used: Vec::new(), script };
        let rules = Vec::from_iter(policies.iter().flat_map(|(_, policy)| writer.rules(policy)));
        self.uses.insert(number, writer.used);
        let chain = format!("inet {TABLE} {}", name(lookup.direction, number));
        script.define(&format!("add chain {chain}"));
        for matches in rules {
            script.define(&format!("add rule {chain} {matches}return"));
        }
        script.define(&format!("add rule {chain} goto deny-{}", word(lookup.direction)));
        number
    }

    pub fn release(&mut self, number: u64, script: &mut Script) {
        let Some(chain) = self.chains.release(number) else { return };
        let name = name(chain.lookup.direction, number);
        script.remove(&format!("flush chain inet {TABLE} {name}"));
        script.remove(&format!("delete chain inet {TABLE} {name}"));
        for set in self.uses.remove(&number).unwrap_or_default() {
            self.sets.release(set, script);
        }
    }
}

/// Writes the matches of one chain's rules. Each ends with a space, unless it is empty.
struct RuleWriter<'a> {
    lookup: Lookup,
    is_local: bool,
    inventory: &'a Inventory,
    sets: &'a mut Sets,
    used: Vec<u64>,
    script: &'a mut Script,
}

impl RuleWriter<'_> {
    fn rules(&mut self, policy: &Policy) -> Vec<String> {
        let mut matches = Vec::new();
        for rule in policy.rules(self.lookup.direction).unwrap_or_default() {
            for peers in &rule.peers {
                if matches!(peers, Peers::Addresses(family, _) if *family != self.lookup.family) {
                    continue;
                }
                for ports in &rule.ports {
                    matches.push(self.peers(peers) + &self.ports(policy, peers, ports));
                }
            }
        }
        matches
    }

    /// A packet of another node's pod gets here only if the peer is on this node.
    fn scope_of_peers(&self) -> Scope {
        if self.is_local { Scope::Cluster } else { Scope::Node }
    }

    fn peers(&mut self, peers: &Peers) -> String {
        let family = self.lookup.family;
        let set = match peers {
            Peers::Any => return String::new(),
            Peers::Addresses(_, spans) => Set::Addresses(family, spans.clone()),
            Peers::Pods(selection) => {
                let selection = Some(selection.clone());
                Set::Pods(PodSet { scope: self.scope_of_peers(), family, selection, named_ports: None })
            }
        };
        let (client, server, _) = self.lookup.fields();
        let peer = if self.lookup.direction == Direction::Ingress { client } else { server };
        format!("{peer} {} ", self.operand(set))
    }

    fn ports(&mut self, policy: &Policy, peers: &Peers, ports: &Ports) -> String {
        let (_, server, port) = self.lookup.fields();
        let (protocol, field, set) = match ports {
            Ports::Any => return String::new(),
            Ports::Numbers(protocol, spans) => (protocol, port.to_owned(), Set::Ports(spans.clone())),
            // The name is the server's, so for egress it is each peer's own.
            Ports::Named(protocol, names) => {
                let (scope, selection) = match (self.lookup.direction, peers) {
                    (Direction::Ingress, _) if self.is_local => (Scope::Node, Some(policy.subjects.clone())),
                    (Direction::Ingress, _) => (Scope::Cluster, Some(policy.subjects.clone())),
                    (Direction::Egress, Peers::Pods(selection)) => (self.scope_of_peers(), Some(selection.clone())),
                    (Direction::Egress, _) => (self.scope_of_peers(), None),
                };
                let named_ports = Some((*protocol, names.clone()));
                let set = Set::Pods(PodSet { scope, family: self.lookup.family, selection, named_ports });
                (protocol, format!("{server} . {port}"), set)
            }
        };
        // By number, because `nft` takes some names from /etc/protocols, which a host may lack.
        let number = match protocol {
            Protocol::Tcp => 6,
            Protocol::Udp => 17,
            Protocol::Sctp => 132,
        };
        format!("meta l4proto {number} {field} {} ", self.operand(set))
    }

    fn operand(&mut self, set: Set) -> String {
        self.sets.operand(set, self.inventory, &mut self.used, self.script)
    }
}

pub(super) fn name(direction: Direction, number: u64) -> String {
    format!("{}-{number}", word(direction))
}

fn word(direction: Direction) -> &'static str {
    match direction {
        Direction::Ingress => "ingress",
        Direction::Egress => "egress",
    }
}
