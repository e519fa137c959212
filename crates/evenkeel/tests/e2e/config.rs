//! `evenkeel config`, and what `up` does with a file that has mistakes.

use evenkeel_lab::Init;

use crate::harness::{Node, expect};

#[test]
fn a_file_is_written_checked_and_shown() {
    let node = Node::boot(Init::Plain);
    node.sh("evenkeel config init > cluster.yaml; evenkeel config validate -c cluster.yaml");
    assert_eq!(node.sh("evenkeel config show -c cluster.yaml"), node.sh("evenkeel config show"));
    node.sh("evenkeel config show | evenkeel config validate -c -");

    node.host.write("/root/site/password", "hunter2\n").unwrap();
    node.host.write("/root/site/c.yaml", "registries: {a.test: {username: u, passwordFile: password}}").unwrap();
    let shown = node.sh("evenkeel config show -c site/c.yaml | tee shown.yaml");
    assert!(shown.contains("password: (hidden)") && !shown.contains("hunter2"), "{shown}");
    expect(node.run("evenkeel config validate -c shown.yaml"), 0, &["warning:", "stands for a secret"]);

    let schema: serde_json::Value = serde_json::from_str(&node.sh("evenkeel config schema")).unwrap();
    assert_eq!(schema["else"]["properties"]["network"]["additionalProperties"], false);

    for (file, cause) in [("nowhere", "No such file"), ("/srv", "no .yaml"), ("/dev/zero", "1 MiB"), ("-", "empty")] {
        let refusal = expect(node.run(&format!("evenkeel config show -c {file}")), 2, &[cause]);
        assert_eq!(refusal.stdout, "");
    }
}

#[test]
fn a_stored_config_is_validated_and_a_piped_site_is_taken_as_one() {
    let node = Node::boot(Init::Plain);
    let site = "schema: evenkeel/Cluster/v1
metadata: {schema: metadata/Document/v1, name: east, storagePolicy: cleartext, layeringDefinition: {layer: site}}
data: {name: east}";
    node.host.write("/root/site.yaml", site).unwrap();
    // Its Cluster document is no obstacle, so the join gets as far as the token's controller, which is absent.
    let token = include_str!("../formats/1/token").trim();
    expect(node.run(&format!("evenkeel join --timeout 1s -c - {token} <site.yaml")), 1, &["nothing was changed"]);

    let mut stored: serde_json::Value =
        serde_json::from_str(include_str!("../formats/1/controller/node/node.json")).unwrap();
    let validate = |stored: &serde_json::Value| {
        node.host.write("/var/lib/evenkeel/node/node.json", stored.to_string()).unwrap();
        node.run("evenkeel config validate")
    };
    expect(validate(&stored), 0, &["stored config is valid"]);
    stored["desired"]["config"]["cluster"]["components"]["kube-apiserver"] =
        serde_json::json!({"args": {"--secure-port": ["high"]}});
    expect(validate(&stored), 2, &["--secure-port"]);
}

#[test]
fn up_reports_every_mistake_and_leaves_the_host_untouched() {
    let node = Node::boot(Init::Plain);
    let files = || node.sh("find /etc /opt /run /var | sort");
    let before = files();
    expect(
        node.try_up("network:\n  podCidrs: []\n  serviceCIDRs: [10.96.0.0/30]\n---\nkind: Node\nname: N_1\n"),
        2,
        &["3 mistakes", "cluster.yaml:2", "did you mean `podCIDRs`?", "cluster.yaml:3", "cluster.yaml:6"],
    );
    expect(node.try_up("registries: {a.test: {username: u, password: (hidden)}}"), 2, &["does not have"]);
    // Only rendering can find this one.
    expect(
        node.try_up("components:\n  kube-apiserver:\n    args:\n      --secure-port: high\n"),
        2,
        &["cluster.yaml:4"],
    );
    expect(node.run("evenkeel config validate -c cluster.yaml"), 2, &["cluster.yaml:4"]);
    assert_eq!(files(), before);
}
