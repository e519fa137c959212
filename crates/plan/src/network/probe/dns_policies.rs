//! What NetworkPolicies do to the tests of cluster DNS.
//!
//! Neither the network probe nor the probe pod is exempt from them, since a pod could come to use such an exemption.
//! Instead DNS is not tested where a policy may forbid the question.

use std::{collections::BTreeMap, net::Ipv4Addr};

use evenkeel_api::{
    network_policy::{Change, Direction, Labels, NamedPort, NamespacedName, Pod, PolicySpec, Protocol, Rule},
    network_probe::DnsPolicies,
    node_object::Registered,
};

use super::DNS_PORT;
use crate::network::policy::reference::{Cluster, Connection, End};

const NAMESPACE: &str = "kube-system";

/// The policies of `kube-system` by their names. No others can select CoreDNS or the probe pod.
pub type SystemPolicies = BTreeMap<String, PolicySpec>;

/// Whether the network probe must get answers from cluster DNS.
pub fn is_tested(node: &Registered) -> bool {
    node.has_cluster_dns && node.dns_is_available && node.dns_policies.ingress.is_empty()
}

pub fn of(policies: &SystemPolicies) -> DnsPolicies {
    let for_everyone = with_rules(policies, only_for_everyone);
    let isolating = |direction| {
        Vec::from_iter(for_everyone.isolating(NAMESPACE, &coredns().labels, direction).iter().map(ToString::to_string))
    };
    let egress = isolating(Direction::Egress);
    if [Protocol::Udp, Protocol::Tcp].into_iter().all(|protocol| allows(&for_everyone, None, protocol)) {
        return DnsPolicies { egress, ..DnsPolicies::default() };
    }
    let for_anyone = with_rules(policies, |rules| rules.iter_mut().for_each(|rule| rule.peers.clear()));
    DnsPolicies {
        ingress: isolating(Direction::Ingress),
        admits_none: !allows(&for_anyone, None, Protocol::Udp),
        egress,
    }
}

/// Whether a new pod in `kube-system` with these labels may ask CoreDNS, whichever address it gets.
pub fn let_pod_ask(policies: &SystemPolicies, labels: Labels) -> bool {
    allows(&with_rules(policies, only_for_everyone), Some(&Pod { labels, ..Pod::default() }), Protocol::Udp)
}

fn only_for_everyone(rules: &mut Vec<Rule>) {
    rules.retain(|rule| rule.peers.is_empty());
}

fn with_rules(policies: &SystemPolicies, change: impl Fn(&mut Vec<Rule>)) -> Cluster {
    let changed = |(name, spec): (&String, &PolicySpec)| {
        let mut spec = spec.clone();
        change(&mut spec.ingress);
        change(&mut spec.egress);
        Change::Policy(named(name), Some(spec))
    };
    policies.iter().map(changed).collect()
}

/// For policies whose rules name no peers, so that the addresses only have to differ.
fn allows(cluster: &Cluster, client: Option<&Pod>, protocol: Protocol) -> bool {
    let (client_name, server_name, server) = (named("client"), named("coredns"), coredns());
    let from = End { address: Ipv4Addr::new(192, 0, 2, 1).into(), pod: client.map(|pod| (&client_name, pod)) };
    let to = End { address: Ipv4Addr::new(192, 0, 2, 2).into(), pod: Some((&server_name, &server)) };
    cluster.judge(&Connection { from, to, protocol, port: DNS_PORT }).is_allowed()
}

/// As our chart makes it.
fn coredns() -> Pod {
    let port = |name: &str, protocol| NamedPort { name: name.into(), protocol, port: DNS_PORT };
    Pod {
        labels: [("k8s-app".into(), "kube-dns".into())].into(),
        ports: vec![port("dns", Protocol::Udp), port("dns-tcp", Protocol::Tcp)],
        ..Pod::default()
    }
}

fn named(name: &str) -> NamespacedName {
    NamespacedName { namespace: NAMESPACE.into(), name: name.into() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn beside_deny_all(ingress: Value, egress: Value) -> SystemPolicies {
        let both = ["Ingress", "Egress"];
        let allow = json!({"policyTypes": both, "ingress": ingress, "egress": egress});
        serde_json::from_value(json!({"deny": {"policyTypes": both}, "allow": allow})).unwrap()
    }

    fn pod_may_ask(policies: &SystemPolicies) -> bool {
        let_pod_ask(policies, Labels::new())
    }

    #[test]
    fn a_policy_for_other_pods_changes_nothing() {
        let other = json!({"podSelector": {"matchLabels": {"app": "x"}}, "policyTypes": ["Ingress", "Egress"]});
        for policies in [SystemPolicies::new(), serde_json::from_value(json!({"other": other})).unwrap()] {
            assert!(of(&policies).is_empty() && pod_may_ask(&policies));
        }
    }

    #[test]
    fn coredns_is_cut_off_unless_some_rule_opens_its_port() {
        let names = vec!["kube-system/allow".to_owned(), "kube-system/deny".to_owned()];
        for ingress in [json!([]), json!([{"ports": [{"port": 9153}]}])] {
            let policies = beside_deny_all(ingress, json!([{}]));
            assert_eq!(of(&policies), DnsPolicies { ingress: names.clone(), admits_none: true, egress: names.clone() });
            assert!(!pod_may_ask(&policies));
        }
        let for_pods = of(&beside_deny_all(json!([{"from": [{"namespaceSelector": {}}]}]), json!([])));
        assert_eq!((for_pods.ingress, for_pods.admits_none), (names, false), "the network probe is no pod");
    }

    #[test]
    fn dns_is_tested_where_its_port_is_open_to_everyone() {
        let udp = json!({"protocol": "UDP", "port": "dns"});
        let open = json!([{"ports": [udp, {"port": 53}]}]);
        assert!(of(&beside_deny_all(open.clone(), json!([]))).ingress.is_empty());
        assert!(!pod_may_ask(&beside_deny_all(open.clone(), json!([]))), "its own egress is denied");
        assert!(pod_may_ask(&beside_deny_all(open.clone(), open)));
        assert!(
            !of(&beside_deny_all(json!([{"ports": [udp]}]), json!([]))).ingress.is_empty(),
            "the probe tries TCP too"
        );
    }
}
