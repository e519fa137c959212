//! Pods and policies in the small forms that the compiler keeps.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use evenkeel_api::network_policy::{self as api, Direction, NamedPort, Operator, Port, Protocol, Requirement};
use evenkeel_config::IpFamily;

use super::ip_blocks::{self, Span};

/// A map would take several times the memory, for each pod of the cluster.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn new(labels: api::Labels) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| **key == *wanted).map(|(_, value)| &**value)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Pod {
    pub namespace: String,
    pub uid: String,
    pub labels: Labels,
    /// From its status.
    pub addresses: Box<[IpAddr]>,
    pub ports: Box<[NamedPort]>,
}

impl Pod {
    pub fn new(namespace: &str, pod: api::Pod) -> Self {
        Self {
            namespace: namespace.into(),
            uid: pod.uid,
            labels: Labels::new(pod.labels),
            addresses: BTreeSet::from_iter(pod.addresses).into_iter().collect(),
            ports: pod.ports.into(),
        }
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Selector(Box<[Requirement]>);

impl Selector {
    fn new(selector: &api::Selector) -> Self {
        let equals = |(key, value): (&String, &String)| Requirement {
            key: key.clone(),
            operator: Operator::In,
            values: vec![value.clone()],
        };
        Self(selector.match_labels.iter().map(equals).chain(selector.match_expressions.iter().cloned()).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| {
            let value = labels.get(&requirement.key);
            let is_listed = || requirement.values.iter().any(|listed| Some(listed.as_str()) == value);
            match requirement.operator {
                Operator::In => is_listed(),
                Operator::NotIn => !is_listed(),
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Namespaces {
    Named(String),
    Matching(Selector),
}

/// Some pods of some namespaces.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Selection {
    pub namespaces: Namespaces,
    pub pods: Selector,
}

impl Selection {
    /// A namespace that has not arrived yet matches no selector, not even one for the absence of a label.
    pub fn has_namespace(&self, name: &str, labels: Option<&Labels>) -> bool {
        match &self.namespaces {
            Namespaces::Named(own) => own == name,
            Namespaces::Matching(selector) => labels.is_some_and(|labels| selector.matches(labels)),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Peers {
    Any,
    /// Those in any of the selections.
    Pods(Arc<[Selection]>),
    Addresses(IpFamily, Arc<[Span]>),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ports {
    /// Of any protocol, also of one with no ports.
    Any,
    Numbers(Protocol, Arc<[Span]>),
    Named(Protocol, Arc<BTreeSet<String>>),
}

/// It allows each of the ports with each of the peers. Entries of one kind are merged, so however long its lists are in
/// the API, it has at most twelve such pairs in a family.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Rule {
    pub peers: Vec<Peers>,
    pub ports: Vec<Ports>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Policy {
    /// There is one. It has the type of a rule's peers, so that both can stand for a set.
    pub subjects: Arc<[Selection]>,
    ingress: Option<Vec<Rule>>,
    egress: Option<Vec<Rule>>,
}

impl Policy {
    pub fn new(namespace: &str, spec: &api::PolicySpec) -> Self {
        let rules = |direction, rules: &[api::Rule]| {
            let by_default = spec.policy_types.is_empty() && (direction == Direction::Ingress || !rules.is_empty());
            let rule = |rule: &api::Rule| Rule { peers: peers(namespace, &rule.peers), ports: ports(&rule.ports) };
            (by_default || spec.policy_types.contains(&direction)).then(|| rules.iter().map(rule).collect::<Vec<_>>())
        };
        let namespaces = Namespaces::Named(namespace.into());
        Self {
            subjects: Arc::new([Selection { namespaces, pods: Selector::new(&spec.pod_selector) }]),
            ingress: rules(Direction::Ingress, &spec.ingress),
            egress: rules(Direction::Egress, &spec.egress),
        }
    }

    /// For a pod of its namespace.
    pub fn selects(&self, pod: &Pod) -> bool {
        self.subjects.iter().any(|selection| selection.pods.matches(&pod.labels))
    }

    /// Absent: it does not isolate its pods in that direction.
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }
}

fn peers(namespace: &str, listed: &[api::Peer]) -> Vec<Peers> {
    if listed.is_empty() {
        return vec![Peers::Any];
    }
    let mut selections = BTreeSet::new();
    for peer in listed {
        let namespaces = match (&peer.namespace_selector, &peer.pod_selector) {
            (Some(selector), _) => Namespaces::Matching(Selector::new(selector)),
            (None, Some(_)) => Namespaces::Named(namespace.into()),
            (None, None) => continue,
        };
        let pods = Selector::new(peer.pod_selector.as_ref().unwrap_or(&api::Selector::default()));
        selections.insert(Selection { namespaces, pods });
    }
    let mut peers = Vec::new();
    if !selections.is_empty() {
        peers.push(Peers::Pods(selections.into_iter().collect()));
    }
    for family in IpFamily::ALL {
        let addresses = ip_blocks::addresses(listed.iter().filter_map(|peer| peer.ip_block.as_ref()), family);
        if !addresses.is_empty() {
            peers.push(Peers::Addresses(family, addresses.into()));
        }
    }
    peers
}

fn ports(listed: &[api::PolicyPort]) -> Vec<Ports> {
    if listed.is_empty() {
        return vec![Ports::Any];
    }
    let mut ports = Vec::new();
    for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
        let mut numbers = Vec::<Span>::new();
        let mut names = BTreeSet::new();
        for entry in listed.iter().filter(|entry| entry.protocol == protocol) {
            match &entry.port {
                None => numbers.push((0, u16::MAX.into())),
                Some(Port::Number(first)) => numbers.push(((*first).into(), entry.end_port.unwrap_or(*first).into())),
                Some(Port::Name(name)) => {
                    names.insert(name.clone());
                }
            }
        }
        if !names.is_empty() {
            ports.push(Ports::Named(protocol, Arc::new(names)));
        }
        numbers.retain(|(first, last)| first <= last);
        if !numbers.is_empty() {
            ports.push(Ports::Numbers(protocol, ip_blocks::merge(numbers).into()));
        }
    }
    ports
}
