//! The commands for certificates, at the default lifetime.

use evenkeel_config::Component::Kubelet;
use serde_json::Value;

use crate::{
    cluster::Cluster,
    harness::{Node, expect},
    rolling::only,
    wait::{eventually, recovers, require},
};

pub const PKI: &str = "/var/lib/evenkeel/pki";

/// The serial number of the certificate that is served there.
#[track_caller]
fn served(node: &Node, address: &str) -> String {
    node.recovers(&format!(
        "{{ openssl s_client -connect {address} < /dev/null 2> /dev/null || true; }} | openssl x509 -noout -serial"
    ))
}

pub fn renewing_restarts_only_kubelets(cluster: &Cluster) {
    let members = cluster.members();
    let before = cluster.processes();
    let controller = members[0];
    let worker = *members.last().unwrap();
    let own = |node: &Node, port: u16| format!("{}:{port}", node.host.address());
    let endpoints = [
        (controller, own(controller, 2379)),
        (controller, own(controller, 2380)),
        (controller, own(controller, 6443)),
        (controller, "127.0.0.1:10257".into()),
        (controller, "127.0.0.1:10259".into()),
        (controller, own(controller, 10250)),
        (worker, own(worker, 10250)),
    ];
    let serials = endpoints.each_ref().map(|(node, address)| served(node, address));
    for node in [controller, worker] {
        let listed: Vec<Value> = node.json("evenkeel certs list -o json");
        let certificates: Vec<_> = listed.iter().filter(|certificate| certificate["renewsAt"].is_number()).collect();
        assert!(certificates.len() >= 3 && certificates.len() < listed.len(), "{listed:?}");
        node.sh(&format!("cp -rT {PKI} before; evenkeel certs renew"));
        for name in certificates.iter().map(|certificate| certificate["name"].as_str().unwrap()) {
            expect(node.run(&format!("cmp before/{name}.crt {PKI}/{name}.crt")), 1, &["differ"]);
        }
    }
    for ((node, address), old) in endpoints.iter().zip(serials) {
        recovers("a new certificate to be served", || require(served(node, address) != old, address));
    }
    assert_eq!(before.restarts(), only(Kubelet, &[controller, worker]));
}

pub fn a_user_gets_credentials_that_expire(cluster: &Cluster) {
    let admin = cluster.node(1);
    admin.sh("evenkeel kubeconfig --user ada --group dev --group ops > ada.yaml");
    let as_ada = |command: &str| admin.run(&format!("evenkeel kubectl --kubeconfig ada.yaml {command}"));
    expect(as_ada("auth whoami"), 0, &["ada", "dev", "ops"]);
    expect(as_ada("get pods"), 1, &["Forbidden"]);
    expect(admin.run("evenkeel kubeconfig --user ada --group system:masters"), 2, &["reserved"]);
    admin.sh("evenkeel kubeconfig --user ada --ttl 1s > ada.yaml");
    eventually("the credentials to expire", || {
        let refused = as_ada("get --raw /api");
        require(refused.stderr.contains("logged in"), refused)
    });
}
