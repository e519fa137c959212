//! The fields that policies need of Kubernetes' objects. All others are skipped while the JSON is read.

use evenkeel_api::network_policy::{Change, Kind, Labels, NamedPort, NamespacedName, Pod, PolicySpec, Protocol};
use serde::{Deserialize, de::DeserializeOwned};

pub trait FeedObject: Clone + DeserializeOwned + Send {
    const KIND: Kind;
    const API_VERSION: &'static str;

    fn resource_version(&self) -> &str;
    fn into_change(self) -> Change;
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    labels: Labels,
    annotations: Annotations,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Annotations {
    /// On a mirror pod, the UID that the kubelet has given the static pod.
    #[serde(rename = "kubernetes.io/config.mirror")]
    static_pod_uid: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PolicyObject {
    metadata: Metadata,
    spec: PolicySpec,
}

impl FeedObject for PolicyObject {
    const KIND: Kind = Kind::NetworkPolicy;
    const API_VERSION: &'static str = "networking.k8s.io/v1";

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn into_change(self) -> Change {
        let Metadata { namespace, name, .. } = self.metadata;
        Change::Policy(NamespacedName { namespace, name }, Some(self.spec))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceObject {
    metadata: Metadata,
}

impl FeedObject for NamespaceObject {
    const KIND: Kind = Kind::Namespace;
    const API_VERSION: &'static str = "v1";

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn into_change(self) -> Change {
        Change::Namespace(self.metadata.name, Some(self.metadata.labels))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    restart_policy: Option<String>,
    ports: Vec<ContainerPort>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    protocol: Protocol,
    container_port: u16,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

impl FeedObject for PodObject {
    const KIND: Kind = Kind::Pod;
    const API_VERSION: &'static str = "v1";

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn into_change(self) -> Change {
        let Self { metadata, spec, status } = self;
        let name = NamespacedName { namespace: metadata.namespace, name: metadata.name };
        // A pod that has ended still shows its addresses, which may be another's by now.
        if spec.host_network || matches!(status.phase.as_str(), "Succeeded" | "Failed") {
            return Change::Pod(name, None);
        }
        let sidecars = spec.init_containers.into_iter().filter(|init| init.restart_policy.as_deref() == Some("Always"));
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports);
        let named = |port: ContainerPort| {
            Some(NamedPort { name: port.name?, protocol: port.protocol, port: port.container_port })
        };
        let pod = Pod {
            uid: metadata.annotations.static_pod_uid.unwrap_or(metadata.uid),
            labels: metadata.labels,
            addresses: status.pod_ips.iter().filter_map(|address| address.ip.parse().ok()).collect(),
            ports: ports.filter_map(named).collect(),
        };
        Change::Pod(name, Some(pod))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn sent_for(pod: Value) -> Value {
        let change = serde_json::from_value::<PodObject>(pod).unwrap().into_change();
        serde_json::to_value(change).unwrap()["pod"][1].clone()
    }

    #[test]
    fn a_node_gets_a_pods_labels_addresses_and_named_ports_and_no_more() {
        let pod = json!({
            "metadata": {"name": "web", "namespace": "shop", "uid": "u-1", "labels": {"app": "web"},
                "annotations": {"secret": "x"}},
            "spec": {
                "nodeName": "n1",
                "containers": [{"env": [{"name": "PASSWORD", "value": "x"}], "ports": [
                    {"name": "http", "containerPort": 80, "protocol": "TCP"}, {"containerPort": 81}]}],
                "initContainers": [
                    {"ports": [{"name": "setup", "containerPort": 1}]},
                    {"restartPolicy": "Always", "ports": [{"name": "dns", "containerPort": 53, "protocol": "UDP"}]},
                ],
            },
            "status": {"phase": "Running", "podIPs": [{"ip": "10.244.0.5"}, {"ip": "fd00:244::5"}, {"ip": "bad"}]},
        });
        let expected = json!({
            "uid": "u-1",
            "labels": {"app": "web"},
            "addresses": ["10.244.0.5", "fd00:244::5"],
            "ports": [{"name": "http", "protocol": "TCP", "port": 80}, {"name": "dns", "protocol": "UDP", "port": 53}],
        });
        assert_eq!(sent_for(pod), expected);
    }

    #[test]
    fn a_pod_that_has_ended_or_uses_the_hosts_network_is_left_out() {
        assert_eq!(sent_for(json!({"spec": {"hostNetwork": true}})), Value::Null);
        assert_eq!(sent_for(json!({"status": {"phase": "Succeeded"}})), Value::Null);
        assert_eq!(sent_for(json!({"status": {"phase": "Failed"}})), Value::Null);
        assert_ne!(sent_for(json!({"status": {"phase": "Pending"}})), Value::Null);
    }

    #[test]
    fn a_static_pod_has_the_uid_that_the_runtime_knows() {
        let mirror = json!({"metadata": {"uid": "u-1", "annotations": {"kubernetes.io/config.mirror": "5d41"}}});
        assert_eq!(sent_for(mirror)["uid"], "5d41");
    }

    #[test]
    fn a_policy_is_the_same_after_it_has_been_sent() {
        let policy = json!({"metadata": {"name": "p", "namespace": "shop"}, "spec": {
            "podSelector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]},
            "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"from": [{"podSelector": {}}], "ports": [{"protocol": "SCTP", "port": "data"}]}],
            "egress": [{"to": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"port": 80, "endPort": 90}]}],
        }});
        let change = serde_json::from_value::<PolicyObject>(policy).unwrap().into_change();
        let Change::Policy(_, Some(spec)) = &change else { panic!("{change:?}") };
        assert!(spec.ingress[0].peers[0].pod_selector.is_some() && spec.egress[0].peers[0].ip_block.is_some());
        assert_eq!(serde_json::from_str::<Change>(&serde_json::to_string(&change).unwrap()).unwrap(), change);
    }
}
