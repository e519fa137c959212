//! Creates a Node ahead of its kubelet. If the kubelet created it, the controller manager would choose its subnet.

use std::collections::BTreeMap;

use evenkeel_api::membership::Member;
use evenkeel_config::{Cluster, Component, Node, Overrides, Taint, TaintEffect, is_label_key, is_label_value};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{HOSTNAME_LABEL, internal_ips, kubelet_may_set, marks::DesiredMarks};
use crate::kubernetes::views;

/// What the operator has told a kubelet to register with. A kubelet that finds its Node there sets none of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Registration {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
}

impl Registration {
    /// What cannot be read is left out: the kubelet refuses it, and that is the error to show.
    pub fn of(cluster: &Cluster, document: Option<&Node>) -> Self {
        let layers = document.map(|node| &node.components).into_iter().chain([&cluster.components]);
        let layers: Vec<&Overrides> = layers.filter_map(|components| components.get(&Component::Kubelet)).collect();
        let flag = |name: &str| layers.iter().find_map(|layer| layer.args.get(name)).map_or(&[][..], |arg| &arg.0);
        let items = |name| flag(name).iter().flat_map(|list| list.split(',')).map(str::trim);
        let config = |name: &str| layers.iter().find_map(|layer| layer.config.get(name)).cloned().unwrap_or_default();

        let labels = items("--node-labels").filter(|label| !label.is_empty()).map(|label| {
            let (key, value) = label.split_once('=').unwrap_or((label, ""));
            (key.trim().to_owned(), value.trim().to_owned())
        });
        let mut taints: Vec<Taint> = match flag("--register-with-taints") {
            [] => serde_json::from_value(config("registerWithTaints")).unwrap_or_default(),
            _ => items("--register-with-taints").filter_map(parse_taint).collect(),
        };
        if flag("--cloud-provider").last().is_some_and(|provider| provider == "external") {
            let key = "node.cloudprovider.kubernetes.io/uninitialized".into();
            taints.push(Taint { key, value: Some("true".into()), effect: TaintEffect::NoSchedule });
        }
        let provider_id = flag("--provider-id").last().cloned().or(config("providerID").as_str().map(String::from));
        Self { labels: labels.collect(), taints, provider_id }
    }
}

fn parse_taint(text: &str) -> Option<Taint> {
    let (pair, effect) = text.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').map_or((pair, None), |(key, value)| (key, Some(value.into())));
    Some(Taint { key: key.into(), value, effect: serde_json::from_value(effect.into()).ok()? })
}

/// A new Node for a member. The registration gives it no label that a kubelet could not set itself.
pub fn new_node(member: &Member, registration: &Registration) -> Value {
    let wanted = DesiredMarks::of(member);
    let mut labels = registration.labels.clone();
    labels.retain(|key, value| kubelet_may_set(key) && is_label_key(key) && is_label_value(value));
    labels.extend(wanted.labels);
    labels.remove(HOSTNAME_LABEL);
    let taints =
        registration.taints.iter().filter(|taint| is_valid_taint(taint)).chain(&wanted.taints).map(views::Taint::from);
    let taints: BTreeMap<_, _> = taints.map(|taint| (taint.id(), taint)).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": member.identity.name, "labels": labels},
        "spec": {
            "podCIDR": member.pod_subnet,
            "podCIDRs": member.pod_subnets(),
            "taints": taints.into_values().collect::<Vec<_>>(),
            "providerID": registration.provider_id,
        },
        // The other nodes' firewalls may let the kubelet reach the API only once they know this.
        "status": {"addresses": internal_ips(member)},
    })
}

pub fn is_valid_taint(taint: &Taint) -> bool {
    is_label_key(&taint.key) && taint.value.as_deref().is_none_or(is_label_value)
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::{Phase, Role};

    use super::*;
    use crate::{
        kubernetes::{node_object::is_registered, views::tests::view},
        membership::admission::tests::member,
    };

    fn registered(of_cluster: Value, of_node: Value) -> Value {
        let components = |kubelet| serde_json::from_value(json!({"kubelet": kubelet})).unwrap();
        let cluster = Cluster { components: components(of_cluster), ..Cluster::default() };
        let document = Node { components: components(of_node), ..Node::default() };
        new_node(&member(2, Role::Worker, Phase::Member), &Registration::of(&cluster, Some(&document)))
    }

    #[test]
    fn a_new_node_has_what_its_kubelet_would_have_registered() {
        let node = registered(
            json!({"args": {"--node-labels": ["lost=1"]}, "config": {"providerID": "metal://7", "registerWithTaints": [{"key": "lost", "effect": "NoSchedule"}]}}),
            json!({"args": {"--node-labels": ["a=1, b", "topology.kubernetes.io/zone=z"], "--register-with-taints": ["gpu=big:NoExecute"]}}),
        );
        assert_eq!(node["metadata"]["labels"], json!({"a": "1", "b": "", "topology.kubernetes.io/zone": "z"}));
        let taints = json!([{"key": "gpu", "value": "big", "effect": "NoExecute"}]);
        let subnet = "10.244.1.0/24";
        let spec = json!({"podCIDR": subnet, "podCIDRs": [subnet], "providerID": "metal://7", "taints": taints});
        assert_eq!(node["spec"], spec);
    }

    #[test]
    fn it_has_nothing_that_a_kubelet_could_not_have_registered() {
        let labels =
            "node-role.kubernetes.io/control-plane=,a.node-restriction.kubernetes.io/b=c,kubernetes.io/hostname=x,?=!";
        let args = json!({"--node-labels": [labels], "--register-with-taints": ["a,b:Never,?:NoSchedule"]});
        let node = registered(json!({}), json!({"args": args}));
        assert_eq!((&node["metadata"]["labels"], &node["spec"]["taints"]), (&json!({}), &json!([])));
        assert!(!is_registered(&view(&node)));
    }
}
