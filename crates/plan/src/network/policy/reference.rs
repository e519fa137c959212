//! Says what NetworkPolicies allow, by the plainest reading of the API's documentation.
//!
//! It shares no logic with the compiler, so that tests can hold each against the other. `network explain` and `doctor`
//! use it too.

use std::{collections::BTreeMap, net::IpAddr};

use evenkeel_api::network_policy::{
    Change, Direction, IpBlock, Labels, NamespacedName, Operator, Peer, Pod, PolicyPort, PolicySpec, Port, Protocol,
    Rule, Selector,
};

use super::ip_blocks::parse_cidr;

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub policies: BTreeMap<NamespacedName, PolicySpec>,
    pub namespaces: BTreeMap<String, Labels>,
    pub pods: BTreeMap<NamespacedName, Pod>,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct End<'a> {
    pub address: IpAddr,
    pub pod: Option<(&'a NamespacedName, &'a Pod)>,
}

/// A connection as it is once a Service's address has been replaced by an endpoint's.
#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub from: End<'a>,
    pub to: End<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

/// What the policies of one end say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// No policy selects it for that direction, or it is not a pod.
    NotIsolated,
    /// A pod cannot block access to itself.
    SamePod,
    AllowedBy(Vec<NamespacedName>),
    /// These isolate it, and none of them allows the connection.
    DeniedBy(Vec<NamespacedName>),
}

impl Decision {
    pub fn is_allowed(&self) -> bool {
        !matches!(self, Self::DeniedBy(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub egress: Decision,
    pub ingress: Decision,
}

impl Verdict {
    pub fn is_allowed(&self) -> bool {
        self.egress.is_allowed() && self.ingress.is_allowed()
    }
}

impl FromIterator<Change> for Cluster {
    fn from_iter<I: IntoIterator<Item = Change>>(changes: I) -> Self {
        let mut cluster = Self::default();
        for change in changes {
            cluster.apply(change);
        }
        cluster
    }
}

impl Cluster {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Policy(name, Some(spec)) => drop(self.policies.insert(name, spec)),
            Change::Policy(name, None) => drop(self.policies.remove(&name)),
            Change::Namespace(name, Some(labels)) => drop(self.namespaces.insert(name, labels)),
            Change::Namespace(name, None) => drop(self.namespaces.remove(&name)),
            Change::Pod(name, Some(pod)) => drop(self.pods.insert(name, pod)),
            Change::Pod(name, None) => drop(self.pods.remove(&name)),
        }
    }

    pub fn end_at(&self, address: IpAddr) -> End<'_> {
        End { address, pod: self.pods.iter().find(|(_, pod)| pod.addresses.contains(&address)) }
    }

    /// The policies that isolate a pod of this namespace with these labels.
    pub fn isolating(&self, namespace: &str, labels: &Labels, direction: Direction) -> Vec<&NamespacedName> {
        let mut names = Vec::new();
        for (name, spec) in &self.policies {
            if name.namespace == namespace && has_type(spec, direction) && selects(&spec.pod_selector, labels) {
                names.push(name);
            }
        }
        names
    }

    /// Both the client's egress policies and the server's ingress policies must allow a connection.
    pub fn judge(&self, connection: &Connection) -> Verdict {
        Verdict {
            egress: self.decide(connection, Direction::Egress),
            ingress: self.decide(connection, Direction::Ingress),
        }
    }

    fn decide(&self, connection: &Connection, direction: Direction) -> Decision {
        let (own, other) = match direction {
            Direction::Egress => (connection.from, connection.to),
            Direction::Ingress => (connection.to, connection.from),
        };
        let Some((name, pod)) = own.pod else { return Decision::NotIsolated };
        let isolating = self.isolating(&name.namespace, &pod.labels, direction);
        if isolating.is_empty() {
            return Decision::NotIsolated;
        }
        if own.address == other.address {
            return Decision::SamePod;
        }
        let allows = |rule: &Rule| {
            let has_peer = rule.peers.iter().any(|peer| self.is_peer(peer, &name.namespace, other));
            let has_port = rule.ports.iter().any(|port| is_port(port, connection));
            (rule.peers.is_empty() || has_peer) && (rule.ports.is_empty() || has_port)
        };
        let mut allowing = Vec::new();
        for &policy in &isolating {
            let spec = &self.policies[policy];
            let rules = if direction == Direction::Ingress { &spec.ingress } else { &spec.egress };
            if rules.iter().any(allows) {
                allowing.push(policy.clone());
            }
        }
        if allowing.is_empty() {
            Decision::DeniedBy(isolating.into_iter().cloned().collect())
        } else {
            Decision::AllowedBy(allowing)
        }
    }

    fn is_peer(&self, peer: &Peer, policy_namespace: &str, end: End) -> bool {
        if let Some(block) = &peer.ip_block {
            return is_in_block(block, end.address);
        }
        let Some((name, pod)) = end.pod else { return false };
        let namespace_matches =
            |selector: &Selector| self.namespaces.get(&name.namespace).is_some_and(|labels| selects(selector, labels));
        match (&peer.namespace_selector, &peer.pod_selector) {
            (Some(namespaces), Some(pods)) => namespace_matches(namespaces) && selects(pods, &pod.labels),
            (Some(namespaces), None) => namespace_matches(namespaces),
            (None, Some(pods)) => name.namespace == policy_namespace && selects(pods, &pod.labels),
            (None, None) => false,
        }
    }
}

/// Without `policyTypes`, a policy is for ingress, and for egress if it has such rules.
fn has_type(spec: &PolicySpec, direction: Direction) -> bool {
    match direction {
        _ if !spec.policy_types.is_empty() => spec.policy_types.contains(&direction),
        Direction::Ingress => true,
        Direction::Egress => !spec.egress.is_empty(),
    }
}

fn selects(selector: &Selector, labels: &Labels) -> bool {
    let has_labels = selector.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value));
    has_labels
        && selector.match_expressions.iter().all(|it| match (it.operator, labels.get(&it.key)) {
            (Operator::In, Some(value)) => it.values.contains(value),
            (Operator::NotIn, Some(value)) => !it.values.contains(value),
            (Operator::Exists, Some(_)) | (Operator::NotIn | Operator::DoesNotExist, None) => true,
            (Operator::DoesNotExist, Some(_)) | (Operator::In | Operator::Exists, None) => false,
        })
}

fn is_in_block(block: &IpBlock, address: IpAddr) -> bool {
    let contains = |cidr: &str| parse_cidr(cidr).map(|range| range.contains(&address));
    contains(&block.cidr) == Some(true) && block.except.iter().all(|cidr| contains(cidr) == Some(false))
}

fn is_port(entry: &PolicyPort, connection: &Connection) -> bool {
    if entry.protocol != connection.protocol {
        return false;
    }
    match &entry.port {
        None => true,
        Some(Port::Number(first)) => (*first..=entry.end_port.unwrap_or(*first)).contains(&connection.port),
        Some(Port::Name(name)) => connection.to.pod.is_some_and(|(_, pod)| {
            pod.ports.iter().any(|it| it.name == *name && it.protocol == entry.protocol && it.port == connection.port)
        }),
    }
}
