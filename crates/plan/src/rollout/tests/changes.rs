//! What the phases of a change hold, what its plan says, what it refuses, and how it is undone.

use evenkeel_api::{
    membership::Role,
    node_api,
    record::generations::Spec,
    rollout::{Part, State, messages::Target, view::GenerationInfo},
};
use evenkeel_config::Loaded;

use super::model::{Cluster, Fault, upgrade};
use crate::rollout::{
    diff::{Secrecy, tests::config},
    proposal::{Basis, NodeBasis, ProposedGeneration},
    refusals,
    undo::before_last_command,
    view,
};

fn basis(cluster: &Cluster) -> Basis {
    let nodes = cluster.hosts.values().map(|host| NodeBasis {
        identity: host.node.identity.clone(),
        role: host.node.role,
        kubelet: None,
        document: Some(host.node.generations.desired.node().cloned().unwrap_or_default()),
        node_api: Some(node_api::VERSION),
    });
    let generation = cluster.membership.basis();
    Basis { generation, spec: cluster.specs[&generation].clone(), nodes: nodes.collect(), rolling: None, halted: None }
}

fn propose(cluster: &Cluster, file: &str) -> ProposedGeneration {
    let Loaded { config, origins, has_cluster, .. } = config(file);
    basis(cluster).propose(&config, &origins, has_cluster, "n1")
}

fn target(cluster: &Cluster, propose: &ProposedGeneration) -> Target {
    let basis = basis(cluster);
    basis.target(propose, basis.spec.request.clone(), basis.spec.assets.clone().unwrap())
}

/// With `kubernetes`, it is an upgrade too.
fn apply(cluster: &mut Cluster, file: &str, kubernetes: &str) {
    let mut wanted = target(cluster, &propose(cluster, file));
    upgrade("3.5.32", kubernetes)(&mut wanted);
    cluster.apply(|target| *target = wanted);
    cluster.settle();
}

fn phase(cluster: &Cluster, part: Part) -> &Spec {
    &cluster.specs[&cluster.rollout().phases.iter().find(|phase| phase.part == part).unwrap().generation]
}

fn files(spec: &Spec) -> Vec<String> {
    let hosts = spec.config.nodes.iter().map(|node| &node.host).chain([&spec.config.cluster.host]);
    let files = hosts.flat_map(|host| &host.files);
    files.map(|(path, file)| format!("{}={}", path.display(), file.content.as_deref().unwrap())).collect()
}

fn history(cluster: &Cluster) -> Vec<GenerationInfo> {
    let worked = Vec::from_iter(1..=cluster.membership.generation);
    cluster.specs.iter().map(|(number, spec)| view::generation(&cluster.membership, &worked, *number, spec)).collect()
}

#[test]
fn a_setting_and_the_host_files_that_it_names_change_in_one_phase() {
    let file = |version: &str| {
        format!(
            "components:
  kube-apiserver: {{args: {{--a: '/etc/flag,/etc/own'}}, env: {{DIR: /etc/dir}}, config: {{admission: {{path: /etc/key}}}}}}
  kubelet: {{args: {{--b: /etc/late}}}}
host:
  files:
    /etc/flag: {{content: 'key: near'}}
    /etc/near: {{content: {version}}}
    /etc/dir/one: {{content: {version}}}
    /etc/key: {{content: {version}}}
    /etc/late: {{content: {version}}}
---
{{kind: Node, name: n2, labels: {{late: {version}}}, host: {{files: {{/etc/own: {{content: {version}}}}}}}}}"
        )
    };
    let early = |version: &str| {
        let mut files = ["own", "dir/one", "flag", "key", "near"].map(|name| format!("/etc/{name}={version}"));
        files[2] = "/etc/flag=key: near".into();
        Vec::from(files)
    };
    let mut cluster = Cluster::with_workers(1);
    apply(&mut cluster, &file("old"), "1.33.1");
    let api = phase(&cluster, Part::ApiServers);
    assert_eq!(files(api), early("old"));
    assert!(api.given.contains_key("n2") && api.config.nodes[0].labels.is_empty());

    apply(&mut cluster, &file("new"), "1.33.2");
    let mut expected = early("new");
    expected.insert(4, "/etc/late=old".into());
    assert_eq!(files(phase(&cluster, Part::ApiServers)), expected);
    assert_eq!(cluster.hosts[&2].node.generations.desired.node().unwrap().labels["late"], "new");

    apply(&mut cluster, "kind: Cluster\n---\n{kind: Node, name: n2}", "1.33.3");
    assert_eq!([Part::ApiServers, Part::Nodes].map(|part| files(phase(&cluster, part)).len()), [6, 0]);
}

#[test]
fn a_static_pod_comes_with_the_setting_that_needs_its_socket() {
    let pod = |path: &str| {
        let spec =
            format!("{{containers: [{{name: a, image: a}}], volumes: [{{name: a, hostPath: {{path: {path}}}}}]}}");
        format!("{{manifest: '{{apiVersion: v1, kind: Pod, metadata: {{name: a}}, spec: {spec}}}'}}")
    };
    let file = format!(
        "components: {{kube-apiserver: {{args: {{--a: 'unix:///srv/kms/socket'}}}}}}
host: {{staticPods: {{kms: {}, other: {}}}, files: {{/srv/kms/config: {{content: a}}}}}}",
        pod("/srv/kms"),
        pod("/srv/other")
    );
    let mut cluster = Cluster::with_workers(0);
    apply(&mut cluster, &file, "1.33.1");
    let api = phase(&cluster, Part::ApiServers);
    assert_eq!(Vec::from_iter(api.config.cluster.host.static_pods.keys()), ["kms"]);
    assert_eq!(files(api), ["/srv/kms/config=a"]);
}

#[test]
fn undo_returns_to_before_the_last_command_however_many_phases_it_had() {
    let mut cluster = Cluster::with_workers(1);
    assert_eq!(before_last_command(&history(&cluster)), None);
    apply(&mut cluster, "name: second", "1.33.0");
    apply(&mut cluster, "name: third", "1.33.1");
    assert_eq!((cluster.membership.generation, before_last_command(&history(&cluster))), (5, Some(2)));

    // A history that does not say where each command began tells its commands apart by their time.
    let mut stored = history(&cluster);
    for generation in &mut stored {
        if let Some(made) = &mut generation.made {
            made.at = made.from.take().unwrap() as i64;
        }
    }
    assert_eq!(before_last_command(&stored), Some(2));
    assert_eq!(before_last_command(&stored[2..]), None);

    cluster.host(4).fault = Some((8, Fault::Fails));
    apply(&mut cluster, "name: fourth", "1.33.2");
    assert_eq!((cluster.rollout().state, cluster.membership.generation), (State::RolledBack, 7));
    assert_eq!(before_last_command(&history(&cluster)), Some(5));
}

#[test]
fn undo_brings_back_the_document_that_a_node_ran_and_leaves_the_others() {
    let mut cluster = Cluster::with_workers(0);
    apply(&mut cluster, "{kind: Node, name: n3, labels: {by: apply}}", "1.33.0");
    for number in [2, 3] {
        let node = &mut cluster.host(number).node;
        node.generations.desired.config.nodes =
            config(&format!("{{kind: Node, name: n{number}, labels: {{by: up}}}}")).config.nodes;
        node.generations.desired.document = Some(0);
        node.generations.last_good = Some(node.generations.desired.clone());
    }
    apply(&mut cluster, "{kind: Node, name: n2, labels: {by: mistake}}", "1.33.0");
    let undone = basis(&cluster).propose_earlier(2, &cluster.specs[&2], "n1");
    assert_eq!(Vec::from_iter(&undone.given), ["n2"]);
    assert_eq!(undone.config.nodes[0].labels["by"], "up");
}

#[test]
fn undo_leaves_out_what_only_a_new_cluster_takes() {
    let cluster = Cluster::with_workers(0);
    let mut earlier = basis(&cluster).spec;
    earlier.config.cluster.etcd.auxiliaries_until = Some(3);
    earlier.config.cluster.keys.encryption = Some(evenkeel_config::Secret::new("retired"));
    let undone = basis(&cluster).propose_earlier(1, &earlier, "n1");
    assert_eq!(undone.config.cluster, basis(&cluster).spec.config.cluster);
}

#[test]
fn a_document_for_a_node_that_does_not_answer_may_remove_anything() {
    let cluster = Cluster::with_workers(0);
    let mut basis = basis(&cluster);
    let propose = propose(&cluster, "{kind: Node, name: n2, labels: {a: b}}");
    assert_eq!(basis.summary(&propose, None).removed, [""; 0]);
    basis.nodes.iter_mut().for_each(|node| node.document = None);
    let removed = basis.summary(&propose, None).removed;
    assert_eq!(removed, ["n2: whatever `up` has put in its document, as it does not answer"]);
}

#[test]
fn a_hidden_value_of_another_node_is_the_one_that_it_runs() {
    let document =
        |token| config(&format!("{{kind: Node, name: n2, components: {{kubelet: {{env: {{A: {token}}}}}}}}}"));
    let mut basis = basis(&Cluster::with_workers(0));
    let second = basis.nodes.iter_mut().find(|node| node.identity.name == "n2").unwrap();
    second.document = document("new").config.nodes.pop();
    let stored = basis.with_present_documents(document("old").config, "n1");
    assert_eq!(document("(hidden)").config.with_secrets_of(&stored), Ok(document("new").config));
}

#[test]
fn a_plan_shows_each_action_once() {
    let cluster = Cluster::with_workers(2);
    let file = "components: {kubelet: {env: {HTTPS_PROXY: 'http://p.test'}}, kube-scheduler: {args: {--v: 2}}}";
    let propose = propose(&cluster, file);
    let plan = basis(&cluster).preview(&propose, &target(&cluster, &propose), None, Secrecy::Hide).unwrap().to_string();
    let expected = "n1, n2, n3:
  restart kube-scheduler
    + --v=2

n1, n2, n3, n4, n5:
  restart kubelet
    + HTTPS_PROXY=(hidden)
    + NO_PROXY=(hidden)

summary:
  added:     components.kube-scheduler.args.--v
             components.kubelet.env.HTTPS_PROXY
  changed:   nothing
  restarted: kube-scheduler on n1, n2, n3
             kubelet on n1, n2, n3, n4, n5
  removed:   nothing";
    assert_eq!(plan.split_once("\n\n").unwrap().1, expected);
}

#[test]
fn correcting_a_halted_rollout_removes_only_what_has_worked() {
    let mut cluster = Cluster::with_workers(0);
    apply(&mut cluster, "components: {kube-apiserver: {args: {--good: 1}}}", "1.33.0");
    cluster.host(2).fault = Some((3, Fault::Fails));
    apply(&mut cluster, "components: {kube-apiserver: {args: {--good: 1, --bad: 1}}}", "1.34.0");
    assert_eq!(cluster.rollout().state, State::Halted);
    let summary = basis(&cluster).summary(&propose(&cluster, "kind: Cluster"), Some(&cluster.specs[&2].config.cluster));
    assert_eq!(summary.removed, ["components.kube-apiserver.args.--good (was 1)"]);
}

#[test]
fn the_document_that_undoes_a_move_has_the_old_address() {
    let mut cluster = Cluster::with_workers(1);
    let own = cluster.host(4).node.identity.address;
    let to_undo = |setting: &str| {
        target(&cluster, &propose(&cluster, &format!("{{kind: Node, name: n4, {setting}}}"))).replaced[0].address
    };
    assert_eq!(["address: 198.51.100.4", "interface: eth1"].map(to_undo), [Some(own); 2]);
    assert_eq!([format!("address: {own}").as_str(), "labels: {a: b}"].map(to_undo), [None; 2]);
}

#[test]
fn a_setting_that_would_have_no_effect_is_refused() {
    let mut cluster = Cluster::with_workers(1);
    let refused = |file: &str| {
        let problems = basis(&cluster).refusals(&propose(&cluster, file));
        Vec::from_iter(problems.into_iter().map(|problem| problem.path))
    };
    assert_eq!(refused("{kind: Node, name: n4, role: controller}"), ["nodes.0.role"]);
    assert_eq!(refused("{kind: Node, name: n2, role: worker}"), ["nodes.0.role"]);
    assert_eq!(refused("{kind: Node, name: n4, components: {etcd: {args: {--a: 1}}}}"), ["nodes.0.components.etcd"]);
    // A file with a Node document alone is validated without the cluster's own ranges.
    let mut moved = propose(&cluster, "{kind: Node, name: n4, address: 10.43.0.9}");
    moved.config.cluster.network.service_cidrs = vec!["10.43.0.0/16".parse().unwrap()];
    assert!(basis(&cluster).refusals(&moved).iter().any(|problem| problem.message.contains("10.43.0.9 is inside")));
    assert_eq!(refused("{kind: Node, name: n4, address: 198.51.100.4}"), [""; 0]);
    assert_eq!(refused("etcd: {auxiliariesUntil: 5}"), ["etcd.auxiliariesUntil"]);
    assert_eq!(refused("{kind: Node, name: n4, role: worker, components: {kubelet: {args: {--a: 1}}}}"), [""; 0]);

    let keyed = config(&format!("keys: {{encryption: {}=}}", "A".repeat(43))).config.cluster;
    let mut secrets = cluster.secrets.clone().unwrap();
    assert!(refusals::of_new_encryption_key(&Default::default(), &keyed, &secrets).is_some());
    secrets.seed(&keyed).unwrap();
    assert_eq!(refusals::of_new_encryption_key(&Default::default(), &keyed, &secrets), None);

    let node = &mut cluster.host(4).node;
    let mut joiner = node.generations.desired.clone();
    joiner.config = config("{kind: Node, role: controller}").config;
    joiner.document = Some(0);
    let refuses = |role| refusals::of_joiners_role(&joiner, role).is_some();
    assert_eq!([Role::Controller, Role::Worker].map(refuses), [false, true]);
}
