//! Rollout plans, and the changes that a running cluster refuses.

use std::collections::BTreeMap;

use evenkeel_api::{
    assets::{AssetRequest, Source},
    membership::Role,
    node_api,
    record::generations::Spec,
    rollout::{
        Step,
        messages::{RequestedApis, Target},
    },
};
use evenkeel_config::{Node, Version};
use evenkeel_plan::rollout::{
    diff::Secrecy,
    proposal::{Basis, NodeBasis},
    removed_apis, skew, steps,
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
        steps: Vec::new(),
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
            node_api: Some(node_api::VERSION),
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
fn plan_of_adding_ipv6() {
    let new = "network: {podCIDRs: [10.244.0.0/16, 'fd00:244::/56'], serviceCIDRs: [10.96.0.0/12, 'fd00:96::/112']}";
    assert_snapshot!(plan(&running_cluster(DEFAULTS, VERSIONS), new, VERSIONS));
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

const FAR_APART: [Versions; 2] = [
    Versions { kubernetes: Version::new(1, 32, 3), etcd: Version::new(3, 4, 23), containerd: Version::new(1, 6, 20) },
    Versions { kubernetes: Version::new(1, 34, 3), etcd: Version::new(3, 6, 5), containerd: Version::new(2, 1, 4) },
];

#[test]
fn plan_of_an_upgrade_in_steps_that_removes_an_api() {
    let yaml = "\
addons:
  policy:
    manifests: |
      {apiVersion: admissionregistration.k8s.io/v1beta1, kind: ValidatingAdmissionPolicy, metadata: {name: a}}
";
    let cluster = running_cluster(yaml, FAR_APART[0]);
    let [from, to] = FAR_APART.map(assets);
    let between = Versions { kubernetes: Version::new(1, 33, 4), etcd: Version::new(3, 5, 33), ..FAR_APART[1] };
    let supplies = [Step { source: Source::Upstream, assets: assets(between) }];
    let steps = steps::arrange((&Source::Upstream, &from), (&Source::Upstream, &to), &supplies).unwrap();
    assert_eq!(cluster.refuse_binaries(&steps, &to), None);
    let mut with_older_agent = cluster.clone();
    with_older_agent.nodes[1].node_api = Some(1);
    assert!(
        with_older_agent.refuse_binaries(&steps, &to).unwrap().message.contains("n2 does not answer or runs an older")
    );

    let file = load(yaml);
    let propose = cluster.propose(&file.config, &file.origins, file.has_cluster, "n1");
    let target = Target { steps, ..cluster.target(&propose, cluster.spec.request.clone(), to) };
    let mut preview = cluster.preview(&propose, &target, None, Secrecy::Hide).unwrap();
    let sample = |group: &str, resource: &str, release: &str| {
        let labels = format!(r#"group="{group}",removed_release="{release}",resource="{resource}",version="v1beta1""#);
        format!("apiserver_requested_deprecated_apis{{{labels}}} 1\n")
    };
    let policies = sample("admissionregistration.k8s.io", "validatingadmissionpolicies", "1.34");
    let reviews = sample("authentication.k8s.io", "selfsubjectreviews", "1.33");
    let still_served = sample("networking.k8s.io", "servicecidrs", "1.37");
    let requested = RequestedApis::from([
        ("n1".into(), Ok(removed_apis::in_metrics(&format!("{policies}{still_served}")))),
        ("n2".into(), Ok(removed_apis::in_metrics(&format!("{policies}{reviews}")))),
        ("n3".into(), Err("cannot read its metrics: connection refused".into())),
    ]);
    preview.add_removed_apis(&requested, &target.config.cluster, FAR_APART[1].kubernetes);
    let removed = [
        "the API admissionregistration.k8s.io/v1beta1 validatingadmissionpolicies, which 1.34 no longer serves \
         (requested on n1, n2; in the add-on policy)",
        "the API authentication.k8s.io/v1beta1 selfsubjectreviews, which 1.33 no longer serves (requested on n2)",
    ];
    assert_eq!(preview.summary.removed, removed);
    assert_snapshot!(preview.to_string());
}

#[test]
fn missing_steps() {
    let [from, to] = FAR_APART.map(assets);
    let mut text = String::new();
    for source in [Source::Bundle { location: "/1.34.bundle".into(), sha256: None }, Source::Packages] {
        text += &show_diagnosis(&steps::arrange((&source, &from), (&source, &to), &[]).unwrap_err());
    }
    assert_snapshot!(text);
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
