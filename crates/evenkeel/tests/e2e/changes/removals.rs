//! A change removes nothing unasked, and can be undone.

use evenkeel_config::Component::KubeApiserver;
use serde_json::{Value, json};

use crate::{
    addons::config,
    cluster::Cluster,
    harness::{CONFIG, Node, expect},
    rolling::finish_rollout,
};

const ONE_LINE: &str = "components: {kube-scheduler: {args: {--v: 2}}}";

/// For the node of the add-on tests.
pub fn a_removal_is_asked_for(node: &Node) {
    let run = |command: &str| finish_rollout(node.start(command));
    let full = |keep: u32| {
        config(|config| {
            config["addons"]["local-storage"] = json!({"values": {"reclaimPolicy": "Retain"}});
            config["etcd"] = json!({"snapshots": {"keep": keep}});
            config["host"] = json!({"files": {"/etc/motd.test": {"content": "hello"}}});
        })
    };
    node.host.write(CONFIG, full(30)).unwrap();
    expect(run("evenkeel apply -c cluster.yaml"), 0, &["added:", "removed:   nothing"]);
    node.host.write(CONFIG, full(40)).unwrap();
    expect(run("evenkeel up -c cluster.yaml"), 0, &["changed:   etcd.snapshots.keep", "removed:   nothing"]);

    let before = node.status();
    let stored = node.sh("evenkeel config show --show-secrets");
    node.host.write("/root/short.yaml", ONE_LINE).unwrap();
    let removed =
        ["addons.app", "reclaimPolicy (was Retain)", "etcd.snapshots.keep (was 40)", "host.files./etc/motd.test"];
    for command in ["apply -c short.yaml", "up -c short.yaml", "-q apply -c - <short.yaml"] {
        expect(expect(run(&format!("evenkeel {command}")), 2, &removed), 2, &["--yes", "nothing was changed"]);
    }
    expect(run("evenkeel rollout undo --to 1"), 2, &removed[2..]);
    let plan = expect(run("evenkeel apply --dry-run -c short.yaml"), 0, &removed).stdout;
    assert!(plan.contains("delete /etc/motd.test") && plan.contains("restarted: kube-scheduler on n1"), "{plan}");
    eprintln!("{plan}");
    let listed: Value = node.json("evenkeel diff -c short.yaml -o json");
    assert!(listed["summary"]["removed"].as_array().unwrap().contains(&json!("addons.app")), "{listed}");
    let on_a_terminal =
        |answer: &str, command: &str| run(&format!("echo {answer} | script -qec 'evenkeel {command}' /dev/null"));
    expect(on_a_terminal("no", "apply -c short.yaml"), 2, &["This change removes", "not confirmed"]);
    assert_eq!((node.status().generation, node.sh("evenkeel config show --show-secrets")), (before.generation, stored));
    node.sh("test -e /etc/motd.test; evenkeel kubectl get deployment web");

    node.host.write(CONFIG, config(|_| ())).unwrap();
    expect(on_a_terminal("yes", "apply -c cluster.yaml"), 0, &["This change removes"]);
    node.sh("test ! -e /etc/motd.test");
}

/// A new binary makes the change go in phases, and the API server's comes before the one that has all else.
pub fn a_flag_travels_with_its_file_and_undo_rolls_back_every_phase(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = admin.sh("evenkeel config show --show-secrets");
    let mut config: Value = serde_saphyr::from_multiple(&before).unwrap().remove(0);
    admin.sh("cp /var/lib/evenkeel/bin/runc runc; echo another build >> runc");
    let sha256 = admin.sh("sha256sum runc | cut -c -64");
    config["assets"]["programs"]["runc"] = json!({"url": "file:///root/runc", "sha256": sha256});
    config["components"]["kube-apiserver"]["args"]["--admission-control-config-file"] = json!("/etc/admission.json");
    let plugin = json!({"name": "PodSecurity", "path": "/etc/pod-security.json"});
    let admission =
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": [plugin]});
    let security = json!({"apiVersion": "pod-security.admission.config.k8s.io/v1", "kind": "PodSecurityConfiguration"});
    config["host"]["files"] = json!({"/etc/admission.json": {"content": admission.to_string()}});
    let own = json!({"kind": "Node", "host": {"files": {"/etc/pod-security.json": {"content": security.to_string()}}}});
    admin.host.write(CONFIG, format!("{config}\n---\n{own}")).unwrap();
    expect(finish_rollout(admin.start("evenkeel apply -c cluster.yaml")), 0, &["1. API servers", "2. kubelets"]);
    assert_eq!(admin.flag(KubeApiserver, "--admission-control-config-file").as_deref(), Some("/etc/admission.json"));

    expect(admin.run("evenkeel rollout undo"), 2, &["it removes host.files./etc/admission.json"]);
    expect(finish_rollout(admin.start("evenkeel rollout undo --yes")), 0, &["from before `apply -c cluster.yaml`"]);
    assert_eq!(admin.flag(KubeApiserver, "--admission-control-config-file"), None);
    admin.sh("test ! -e /etc/admission.json -a ! -e /etc/pod-security.json");
    let cluster_document = |shown: &str| shown.split("\n---\n").next().map(String::from);
    assert_eq!(cluster_document(&admin.sh("evenkeel config show --show-secrets")), cluster_document(&before));
}
