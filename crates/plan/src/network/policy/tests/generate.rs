//! Random NetworkPolicies that the API server accepts. The end-to-end tests use this file too.
//!
//! They draw on few labels, names and ports, so that selectors often match and often do not.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Map, Value, json};

pub const NAMESPACES: [&str; 3] = ["policy-x", "policy-y", "policy-z"];
pub const PORTS: [u16; 2] = [80, 81];
pub const LABEL_KEYS: [&str; 2] = ["app", "tier"];
const LABEL_VALUES: [&str; 2] = ["a", "b"];
const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn several(rng: &mut Rng, most: usize, mut one: impl FnMut(&mut Rng) -> Value) -> Vec<Value> {
    (0..rng.usize(..=most)).map(|_| one(rng)).collect()
}

pub fn labels(rng: &mut Rng) -> Value {
    let mut labels = Map::new();
    for key in LABEL_KEYS {
        if rng.usize(..4) > 0 {
            labels.insert(key.into(), pick(rng, &LABEL_VALUES).into());
        }
    }
    labels.into()
}

/// A container's ports. A name has other numbers in other pods, and some pods lack it.
pub fn container_ports(rng: &mut Rng) -> Vec<Value> {
    let mut ports = Vec::new();
    for protocol in PROTOCOLS {
        if rng.usize(..4) > 0 {
            let number = pick(rng, &PORTS);
            ports.push(json!({"name": protocol.to_lowercase(), "protocol": protocol, "containerPort": number}));
        }
    }
    ports
}

/// Its `ipBlock`s are around some of the `addresses`.
pub fn policy(rng: &mut Rng, namespace: &str, name: &str, addresses: &[IpAddr]) -> Value {
    let mut spec = json!({"podSelector": selector(rng)});
    for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
        let rule = |rng: &mut Rng| {
            let mut rule = json!({"ports": several(rng, 3, port)});
            rule[peers] = several(rng, 3, |rng| peer(rng, addresses)).into();
            rule
        };
        spec[direction] = several(rng, 2, rule).into();
    }
    spec["policyTypes"] = pick(rng, &[json!([]), json!(["Ingress"]), json!(["Egress"]), json!(["Ingress", "Egress"])]);
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": namespace, "name": name},
        "spec": spec,
    })
}

fn selector(rng: &mut Rng) -> Value {
    let requirement = |rng: &mut Rng| {
        let operator = pick(rng, &["In", "NotIn", "Exists", "DoesNotExist"]);
        let values = if operator.ends_with("In") { pick(rng, &[&["a"][..], &["b"], &["a", "b"]]) } else { &[] };
        json!({"key": pick(rng, &LABEL_KEYS), "operator": operator, "values": values})
    };
    let label = Map::from_iter([(pick(rng, &LABEL_KEYS).to_owned(), Value::from(pick(rng, &LABEL_VALUES)))]);
    match rng.usize(..6) {
        0 | 1 => json!({}),
        2 => json!({"matchLabels": label}),
        3 => json!({"matchLabels": labels(rng)}),
        4 => json!({"matchExpressions": several(rng, 2, requirement)}),
        _ => json!({"matchLabels": label, "matchExpressions": [requirement(rng)]}),
    }
}

fn peer(rng: &mut Rng, addresses: &[IpAddr]) -> Value {
    match rng.usize(..5) {
        0 => json!({"podSelector": selector(rng)}),
        1 => json!({"namespaceSelector": selector(rng)}),
        2 => json!({"namespaceSelector": selector(rng), "podSelector": selector(rng)}),
        3 => json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": pick(rng, &NAMESPACES)}}}),
        _ => json!({"ipBlock": ip_block(rng, addresses)}),
    }
}

fn ip_block(rng: &mut Rng, addresses: &[IpAddr]) -> Value {
    let around = |rng: &mut Rng| {
        let address = pick(rng, addresses);
        let lengths = if address.is_ipv4() { [0, 16, 24, 30, 32] } else { [0, 56, 64, 126, 128] };
        IpNet::new(address, pick(rng, &lengths)).unwrap().trunc()
    };
    let cidr = around(rng);
    let except = (0..6).map(|_| around(rng)).filter(|range| cidr.contains(range) && *range != cidr);
    json!({"cidr": cidr.to_string(), "except": Vec::from_iter(except.map(|range| range.to_string()))})
}

fn port(rng: &mut Rng) -> Value {
    let protocol = pick(rng, &PROTOCOLS);
    match rng.usize(..7) {
        0 => json!({"protocol": protocol}),
        1 => json!({"port": pick(rng, &PORTS)}),
        2 => json!({"protocol": protocol, "port": pick(rng, &[80, 81, 443])}),
        3 => {
            let (first, last) = pick(rng, &[(1, 80), (80, 81), (81, 65535), (82, 90)]);
            json!({"protocol": protocol, "port": first, "endPort": last})
        }
        4 => json!({"protocol": protocol, "port": pick(rng, &PROTOCOLS).to_lowercase()}),
        _ => json!({"protocol": protocol, "port": protocol.to_lowercase()}),
    }
}
