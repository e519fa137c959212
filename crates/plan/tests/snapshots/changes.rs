//! Rollout plans, and the changes that a running cluster refuses.

use std::collections::BTreeMap;

use evenkeel_api::{
    assets::{AssetRequest, Source},
    membership::Role,
    record::generations::Spec,
};
use evenkeel_config::{Node, Version};
use evenkeel_plan::rollout::{
    diff::Secrecy,
    proposal::{Basis, NodeBasis},
    skew,
};
use insta::assert_snapshot;

use crate::fixtures::{DEFAULTS, VERSIONS, Versions, assets, identity, load, show_diagnosis, show_problems};

const OLD_VERSIONS: Versions =
    Versions { kubernetes: Version::new(1, 33, 5), etcd: Version::new(3, 5, 26), containerd: Version::new(2, 0, 6) };

/// Three controllers and a worker.
fn running_cluster(yaml: &str, versions: Versions) -> Basis {
    let loaded = load(yaml);
    let spec = Spec {
        config: loaded.config,
        request: AssetRequest::new(Source::Upstream),
        assets: Some(assets(versions)),
        origins: loaded.origins,
        given: BTreeMap::new(),
        replaced: Vec::new(),
        keys: None,
        made: None,
    };
    let mut nodes = Vec::new();
    for node in 1..=4 {
        nodes.push(NodeBasis {
            identity: identity(node),
            role: if node <= 3 { Role::Controller } else { Role::Worker },
            kubelet: Some(versions.kubernetes),
            document: Some(Node::default()),
        });
    }
    Basis { generation: 4, spec, nodes, rolling: None, halted: None }
}

fn plan(cluster: &Basis, yaml: &str, versions: Versions) -> String {
    let file = load(yaml);
    let propose = cluster.propose(&file.config, &file.origins, file.has_cluster, "n1");
    let target = cluster.target(&propose, cluster.spec.request.clone(), assets(versions));
    cluster.preview(&propose, &target, None, Secrecy::Hide).unwrap().to_string()
}

#[test]
fn plan_of_a_config_change() {
    let old = "\
components:
  kube-scheduler:
    args: {--v: 2}
  kubelet:
    config: {maxPods: 100}
host:
  files:
    /etc/example/motd: {content: hello}
";
    let new = "\
api:
  extraNames: [k8s.example.com]
components:
  kubelet:
    config: {maxPods: 200}
registries:
  registry.example.com: {username: puller, password: placeholder}
---
kind: Node
name: n4
labels: {tier: web}
";
    assert_snapshot!(plan(&running_cluster(old, VERSIONS), new, VERSIONS));
}

#[test]
fn plan_of_an_upgrade() {
    assert_snapshot!(plan(&running_cluster(DEFAULTS, OLD_VERSIONS), DEFAULTS, VERSIONS));
}

#[test]
fn refused_config_changes() {
    let yaml = "\
kubernetes: {version: 1.32.0}
network:
  podCIDRs: [10.32.0.0/16]
  clusterDomain: shop.internal
  vxlan: {port: 4789}
---
kind: Node
name: n2
role: worker
paths: {state: /srv/evenkeel}
---
kind: Node
name: n4
components:
  etcd:
    args: {--log-level: debug}
---
kind: Node
name: renamed
address: 192.0.2.3
";
    let cluster = running_cluster(DEFAULTS, VERSIONS);
    let file = load(yaml);
    let propose = cluster.propose(&file.config, &file.origins, file.has_cluster, "n1");
    assert_snapshot!(show_problems(cluster.refusals(&propose), &propose.origins));
}

#[test]
fn refused_upgrade() {
    let old = Versions { kubernetes: Version::new(1, 32, 0), etcd: Version::new(3, 5, 13), ..VERSIONS };
    let mut text = String::new();
    for refusal in skew::refusals(&assets(old), &assets(VERSIONS), std::iter::empty()) {
        text += &show_diagnosis(&refusal);
    }
    assert_snapshot!(text);
}
