use evenkeel_config::Component::*;

use super::*;
use crate::rollout::generation::tests::running;

const MISSPELT: &str = "components:\n  kubelet:\n    config:\n      systemReserverd: {memory: 1Gi}";

fn generation(text: &str) -> Generation {
    let loaded = evenkeel_config::load("c.yaml", text.as_bytes(), &|_| Err(std::io::ErrorKind::NotFound.into()));
    let evenkeel_config::Loaded { config, origins, .. } = loaded.unwrap();
    Generation { document: (!config.nodes.is_empty()).then_some(0), config, origins, ..running().generations.desired }
}

fn verdict(node: &NodeState) -> (bool, usize) {
    let verdict = judge(node, &[(Kubelet, "systemReserverd".into())]);
    (verdict.failure.is_some(), verdict.warnings.len())
}

#[test]
fn each_components_complaint_gives_the_field_and_never_a_value() {
    let log = r#"
I0102 1 codec.go:100] "Using lenient decoding as strict decoding failed" err="strict decoding error: unknown field \"a\", unknown field \"b.c\""
W0102 1 reader.go:70] Audit policy contains errors: strict decoding error: unknown field "rules[0].levle"
time="2027" level=warning msg="Ignoring unknown key in TOML" column=1 error="strict mode" file=/c.toml key=oom row=3
time="2027" level=warning msg="Ignoring unknown key in TOML for plugin" error="strict mode" key="cni dir" plugin=io.cri
{"level":"warn","msg":"unrecognized environment variable","environment-variable":"ETCD_TOKN=secret"}
{"level":"warn","msg":"unrecognized environment variable","environment-variable":"ETCD_UNSUPPORTED_ARCH=arm"}
W0102 1 warnings.go:70] unknown field "spec.ofAnObject"
"#;
    assert_eq!(in_log(log), ["ETCD_TOKN", "a", "b.c", "oom", "plugins.io.cri.cni.dir", "rules.0.levle"]);
}

#[test]
fn a_field_is_traced_to_its_line() {
    let generation = generation(
        "components:
  kube-apiserver:
    config:
      auditPolicy:
        rules:
          - level: None
            verb: [get]
  kube-scheduler: {args: {--v: 2}}
  kubelet: {args: {--config-dir: /etc/kubelet.d}, config: {maxpods: 1}}
  etcd: {env: {ETCD_TOKN: a}}
host: {files: {/etc/kubelet.d/a.conf: {content: 'podPidLimit: 1'}}}
---
kind: Node
components: {kubelet: {config: {maxpods: 2}}}",
    );
    for (component, field, ending) in [
        (KubeApiserver, "rules.0.verb", "c.yaml:7, components.kube-apiserver.config.auditPolicy.rules.0.verb"),
        (Kubelet, "maxpods", "c.yaml:14, nodes.0.components.kubelet.config.maxpods"),
        (Kubelet, "podPidLimit", "c.yaml:11, host.files./etc/kubelet.d/a.conf"),
        (Auxiliary(1), "ETCD_TOKN", "c.yaml:10, components.etcd.env.ETCD_TOKN"),
        (KubeScheduler, "maxpods", "does not know the field `maxpods`"),
    ] {
        let description = describe(&generation, component, field);
        assert!(description.ends_with(ending), "{description}");
    }
}

#[test]
fn a_new_or_changed_field_fails_and_one_that_the_cluster_has_run_with_warns() {
    let fails = (true, 0);
    let warns = (false, 1);
    let mut node = running();
    node.generations.desired = generation(MISSPELT);
    assert_eq!(verdict(&node), fails);

    // Another change, a newer evenkeel or a reboot.
    let mut settled = node.clone();
    settled.generations.last_good = Some(generation(&format!("name: other\n{MISSPELT}")));
    assert_eq!(verdict(&settled), warns);
    settled.generations.desired = generation(&MISSPELT.replace("1Gi", "2Gi"));
    assert_eq!(verdict(&settled), fails);

    let mut rolling_back = node.clone();
    rolling_back.generations.following.before = Some(generation(MISSPELT));
    assert_eq!(verdict(&rolling_back), warns);

    // A new cluster, and then a node that joins one.
    node.generations.last_good = None;
    assert_eq!(verdict(&node), fails);
    node.cluster.inherited = Some(1);
    assert_eq!(verdict(&node), warns);
    node.generations.desired = generation(&format!("kind: Node\n{MISSPELT}"));
    assert_eq!(verdict(&node), fails);
}
