//! Who can prove what to whom, and who can read the proof.

use evenkeel_config::Component::*;
use evenkeel_lab::Init;

use crate::{
    certificates::PKI,
    converging::OUR_FILES,
    harness::{Node, expect, scenarios},
    wait::eventually,
};

#[test]
fn keys_are_separate_narrow_and_private_under_any_umask() {
    let create_under = |umask: &str| {
        let node = Node::boot(Init::Plain);
        // Without systemd, the agent and all that it starts inherit the umask.
        node.sh(&format!("umask {umask}; {}", node.up_command("")));
        node
    };
    let strict = modes(&create_under("077"));
    let node = create_under("000");
    node.host.write("/root/modes-under-077", strict).unwrap();
    scenarios!(
        node,
        the_modes_are_those_of_the_strict_umask,
        no_key_is_readable_by_others,
        every_key_is_on_the_documented_curve,
        each_ca_vouches_only_for_its_own,
        each_component_has_only_the_rights_of_its_work,
        a_kubelet_is_restricted_to_its_own_node,
        secrets_are_encrypted_in_etcd_and_audited_without_their_content,
        the_exported_kubeconfig_works_from_outside_the_host,
        the_api_server_refuses_a_kubelet_that_another_ca_signed,
    );
}

/// The path and mode of everything of ours.
fn modes(node: &Node) -> String {
    node.until(&format!(
        "{{ find /var/log/evenkeel {OUR_FILES} -printf '%p %m\\n'
        stat -c '%n %a' /var/lib/evenkeel/{{etcd,containerd}} /run/evenkeel/containerd /var/lib/kubelet; }} |
        grep -v evenkeel-new | sort"
    ))
}

fn the_modes_are_those_of_the_strict_umask(node: &Node) {
    eventually("the same files with the same modes", || {
        node.host.write("/root/modes-under-000", modes(node)).unwrap();
        node.run("diff modes-under-077 modes-under-000").success()
    });
    assert_eq!(node.sh(&format!("find {OUR_FILES} ! -type l -perm /022 -print")), "");
}

fn no_key_is_readable_by_others(node: &Node) {
    let shown = node.sh("ps -eo args; evenkeel status -o json; find /var/log/evenkeel -type f -exec cat {} +");
    assert!(!shown.contains("PRIVATE KEY"));
    assert_eq!(node.sh(&format!("find /var/lib/evenkeel/etcd {PKI} /var/log/evenkeel/audit -perm /077")), "");

    let secret = "PRIVATE KEY-----|\"secretbox\"";
    let keys = node.sh(&format!("find {OUR_FILES} -type f -size -1000k -exec grep -lIE '{secret}' {{}} +"));
    assert!(keys.contains("/pki/ca.key") && keys.contains("/secrets.json"), "{keys}");
    for key in keys.lines() {
        assert_eq!(node.sh(&format!("stat -c '%a %U' {key} $(dirname {key})")), "600 root\n700 root", "{key}");
    }
}

fn every_key_is_on_the_documented_curve(node: &Node) {
    let describe = format!("for key in {PKI}/*.key; do openssl pkey -noout -text_pub -in $key; done");
    assert_eq!(node.sh(&format!("{describe} | grep CURVE | sort -u")), "NIST CURVE: P-256");
}

fn each_ca_vouches_only_for_its_own(node: &Node) {
    let certificates = [
        ("ca", "kube-apiserver"),
        ("etcd-ca", "etcd-server"),
        ("front-proxy-ca", "front-proxy-client"),
        ("kubelet-serving-ca", "kubelet-server"),
    ];
    for (signer, certificate) in certificates {
        for (ca, _) in certificates {
            let verdict = node.run(&format!("openssl verify -CAfile {PKI}/{ca}.crt {PKI}/{certificate}.crt"));
            assert_eq!(verdict.status == 0, ca == signer, "{verdict}");
        }
    }
    let request = |ca: &str, certificate: &str, url: &str| {
        node.run(&format!(
            "curl -sS --cacert {PKI}/{ca}.crt --cert {PKI}/{certificate}.crt --key {PKI}/{certificate}.key {url}"
        ))
    };
    expect(request("etcd-ca", "kube-apiserver-etcd-client", "https://n1:2379/version"), 0, &["etcdserver"]);
    assert_ne!(request("etcd-ca", "admin", "https://n1:2379/version").status, 0);
    expect(request("ca", "kube-apiserver-etcd-client", "https://n1:6443/api"), 0, &["Unauthorized"]);
}

fn kubectl_as(component: impl std::fmt::Display) -> String {
    format!("evenkeel kubectl --kubeconfig /var/lib/evenkeel/config/{component}.kubeconfig")
}

fn each_component_has_only_the_rights_of_its_work(node: &Node) {
    for (component, user, its_work) in [
        (KubeControllerManager, "system:kube-controller-manager", "create serviceaccounts"),
        (KubeScheduler, "system:kube-scheduler", "create bindings"),
        (KubeProxy, "system:kube-proxy", "list endpointslices"),
        (Kubelet, "system:node:n1", "get nodes/n1"),
    ] {
        let kubectl = kubectl_as(component);
        assert_eq!(node.sh(&format!("{kubectl} auth whoami -o jsonpath={{..username}}")), user);
        node.sh(&format!("{kubectl} auth can-i {its_work}"));
        expect(
            node.run(&format!("{kubectl} create clusterrolebinding x --clusterrole view --user x")),
            1,
            &["forbidden"],
        );
        expect(node.run(&format!("{kubectl} create deployment x --image x")), 1, &["forbidden"]);
    }
    let kubelet_client = "auth can-i -A --as kube-apiserver-kubelet-client";
    node.kubectl(&format!("{kubelet_client} get nodes --subresource proxy"));
    let refused = expect(node.run(&format!("evenkeel kubectl {kubelet_client} get secrets")), 1, &[]);
    assert!(refused.stdout.starts_with("no"), "{refused}");

    let anonymous =
        |ca, url| node.sh(&format!("curl -sS -o /dev/null -w '%{{http_code}}' --cacert {PKI}/{ca}.crt {url}"));
    assert_eq!(anonymous("ca", "https://n1:6443/api/v1/pods"), "403");
    assert_eq!(anonymous("kubelet-serving-ca", "https://n1:10250/pods"), "401");
}

fn a_kubelet_is_restricted_to_its_own_node(node: &Node) {
    let kubectl = kubectl_as(Kubelet);
    node.kubectl("create secret generic unrelated --from-literal a=b");
    expect(node.run(&format!("{kubectl} get secret unrelated")), 1, &["no relationship found"]);
    node.sh(&format!("{kubectl} label node n1 harmless=yes"));
    expect(node.run(&format!("{kubectl} label node n1 node-restriction.kubernetes.io/x=y")), 1, &["not allowed"]);
    let other = r#"{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n2"}}"#;
    expect(node.run(&format!("echo '{other}' | {kubectl} create -f -")), 1, &["not allowed to modify node"]);
}

fn secrets_are_encrypted_in_etcd_and_audited_without_their_content(node: &Node) {
    node.kubectl("create secret generic sealed --from-literal key=only-in-a-secret");
    node.kubectl("create configmap open --from-literal key=only-in-a-configmap");
    let stored = node.sh(&format!("{} get /registry/secrets/default/sealed", node.etcdctl()));
    assert!(stored.contains("k8s:enc:"), "{stored}");
    node.sh("grep -rq only-in-a-configmap /var/lib/evenkeel/etcd");
    let encoded = node.kubectl("get secret sealed -o jsonpath={.data.key}");
    expect(
        node.run(&format!("grep -rF -e only-in-a-secret -e {encoded} /var/lib/evenkeel/etcd /var/log/evenkeel")),
        1,
        &[],
    );

    let log = node.flag(KubeApiserver, "--audit-log-path").unwrap();
    for verb in ["create", "get"] {
        let event = node.until(&format!("grep '\"name\":\"sealed\"' {log} | grep '\"verb\":\"{verb}\"'"));
        assert!(event.contains("\"username\":\"evenkeel:admin\""), "{event}");
    }
}

fn the_exported_kubeconfig_works_from_outside_the_host(node: &Node) {
    assert!(node.sh("evenkeel kubeconfig").contains("https://10.77.0.1:6443"));
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("kubeconfig");
    std::fs::write(&file, node.sh(&format!("evenkeel kubeconfig --server https://{}", node.lab.api_address())))
        .unwrap();
    let kubectl = node.host.path(node.sh("find /var/lib/evenkeel/assets -name kubectl"));
    let output = std::process::Command::new(kubectl)
        .args(["get", "nodes", "-o", "name"])
        .env_clear()
        .envs([("KUBECONFIG", file.as_path()), ("HOME", directory.path())])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "node/n1\n", "{output:?}");
}

fn the_api_server_refuses_a_kubelet_that_another_ca_signed(node: &Node) {
    let request = "evenkeel kubectl get --raw /api/v1/nodes/n1/proxy/healthz";
    assert_eq!(node.sh(request), "ok");
    // It has the right address, and the cluster's main CA signed it.
    node.sh("evenkeel stop kubelet");
    let _impostor = node.start(&format!(
        "openssl s_server -www -accept 10250 -cert {PKI}/kube-apiserver.crt -key {PKI}/kube-apiserver.key"
    ));
    node.until("ss -Hltn sport = 10250 | grep .");
    expect(node.run(request), 1, &["certificate signed by unknown authority"]);
}
