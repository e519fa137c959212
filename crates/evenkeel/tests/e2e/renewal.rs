//! Certificates that last a minute or two, from a CA of the operator's own.

use std::collections::BTreeSet;

use evenkeel_api::node_api::{CERTIFICATES, Code};
use evenkeel_config::Component::*;
use evenkeel_lab::{Init, Spec};
use serde_json::json;

use crate::{
    availability::run_a_pod_on_each,
    caller::Caller,
    certificates::PKI,
    cluster::{Cluster, TIMEOUT},
    fixtures::CALL_WEB,
    harness::{Node, expect},
    scenario::scenarios,
    wait::{recovers, require},
};

const OWN_CA: &str = "authorities: {kubernetes: {certificateFile: chain.crt, keyFile: own.key}}";

/// Has the root certify `own.key`, and writes both certificates to `chain.crt`.
fn certify(node: &Node, days: u16) {
    node.sh(&format!(
        "openssl req -config /dev/null -x509 -key own.key -subj /O=Example/CN=Cluster -CA root.crt -CAkey root.key \
            -days {days} -addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign -out own.crt
        cat own.crt root.crt > chain.crt"
    ));
}

/// The cluster's CA is an RSA intermediate.
fn create(hosts: u8, config: &str) -> Cluster {
    let cluster = Cluster::boot(Spec { hosts, init: Init::Systemd, ..Spec::default() });
    cluster.node(1).sh("openssl req -config /dev/null -x509 -newkey rsa:2048 -noenc -keyout root.key -subj /CN=Root \
            -days 9000 -addext basicConstraints=critical,CA:TRUE -out root.crt
        openssl genpkey -algorithm rsa -out own.key");
    certify(cluster.node(1), 1000);
    cluster.node(1).up(config);
    cluster
}

#[test]
fn a_cluster_with_two_subnets_and_short_lived_certificates_works() {
    let config = format!("certificates: {{lifetime: 1m, {OWN_CA}}}\nnetwork: {{podCIDRs: [10.244.0.0/23]}}");
    scenarios!(
        create(3, &config).grown_to(1, 1),
        a_third_node_finds_no_subnet,
        only_the_intermediate_is_trusted,
        the_cluster_comes_back_from_past_expiry,
    );
}

#[test]
#[ignore = "a long variation: three renewals on three controllers and a worker"]
fn three_controllers_and_a_worker_renew_three_times_and_outlast_expiry() {
    scenarios!(
        create(5, &format!("certificates: {{lifetime: 2m, {OWN_CA}}}")).grown_to(3, 1),
        the_cluster_works_through_three_renewals,
        a_removed_node_does_not_come_back_with_the_cluster,
        the_ca_is_certified_again_and_never_replaced,
    );
}

fn a_third_node_finds_no_subnet(cluster: &Cluster) {
    expect(cluster.outside().try_join(&cluster.token("")), 1, &["subnet", "10.244.0.0/23"]);
    cluster.outside().sh("test ! -e /var/lib/evenkeel/node");
}

fn only_the_intermediate_is_trusted(cluster: &Cluster) {
    let admin = cluster.node(1);
    admin.recovers("curl -sS --cacert own.crt https://n1:6443/version");
    admin
        .sh(&format!("cmp own.crt {PKI}/ca.crt; openssl verify -CAfile root.crt -untrusted own.crt {PKI}/kubelet.crt"));
    assert!(!admin.sh("evenkeel config show").contains("PRIVATE KEY"));
    cluster.node(2).sh(&format!("! grep -rF '{}' /var/lib/evenkeel/node {PKI}", admin.sh("sed -n 5p own.key")));

    admin.sh("openssl req -config /dev/null -x509 -newkey rsa:2048 -noenc -keyout sibling.key -CA root.crt \
        -CAkey root.key -subj /O=system:masters/CN=sibling -addext extendedKeyUsage=clientAuth -out sibling.crt");
    admin.recovers(
        "curl -sS --cacert own.crt --cert sibling.crt --key sibling.key https://n1:6443/api | grep Unauthorized",
    );
}

/// Copies the node's certificates other than its CAs, and gives their names.
#[track_caller]
fn copy_certificates(node: &Node) -> String {
    // `cp` fails when a renewal renames a file while it looks.
    node.recovers(&format!("cp -rT {PKI} first; cd first; ls *.crt | grep -v -e '\\<ca\\.crt' -e signer"))
}

#[track_caller]
fn await_expiry(node: &Node, file: &str) {
    recovers(&format!("{file} to expire"), || {
        let check = node.run(&format!("openssl x509 -noout -checkend 0 -in {file}"));
        require(check.stdout.contains("will expire"), check)
    });
}

/// A new Service needs each node's kube-proxy, and the proxy needs the worker's serving certificate.
#[track_caller]
fn assert_all_works(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    let worker = members.last().unwrap();
    admin.deploy_web_after_fault();
    run_a_pod_on_each(admin, &[admin, worker], CALL_WEB);
    admin.recovers(&format!("evenkeel kubectl get --raw /api/v1/nodes/{}/proxy/healthz", worker.name()));
    // At this lifetime a renewal restarts the components that would be slow to notice it, and can fall into a check.
    worker.recovers("evenkeel check");
    admin.recovers("evenkeel kubectl delete --ignore-not-found deployment,service web --wait=false");
}

fn the_cluster_works_through_three_renewals(cluster: &Cluster) {
    let members = cluster.members();
    let controllers = cluster.controllers();
    let before = cluster.processes();
    for _ in 0..3 {
        let certificates: Vec<_> = members.iter().map(|node| copy_certificates(node)).collect();
        for (node, certificates) in members.iter().zip(certificates) {
            assert!(certificates.lines().count() >= 3, "{certificates}");
            for certificate in certificates.lines() {
                node.recovers(&format!("! cmp first/{certificate} {PKI}/{certificate}"));
                node.sh(&format!("openssl x509 -noout -checkend 0 -in {PKI}/{certificate}"));
            }
        }
        controllers[0].recovers("evenkeel kubectl create configmap renewed-$RANDOM");
    }
    assert_all_works(cluster);
    // docs/certificates.md has this list.
    let restarted: BTreeSet<_> = before.restarts().into_values().flatten().collect();
    assert_eq!(restarted, [KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet, KubeProxy].into());
}

fn the_cluster_comes_back_from_past_expiry(cluster: &Cluster) {
    let members = cluster.members();
    let clock = cluster.outside();
    for node in members.iter() {
        node.host.power_off().unwrap();
    }
    for node in &members {
        for certificate in ["kubelet", "kubelet-server", "kube-proxy"] {
            clock.host.write("/root/leaf.crt", node.host.read(format!("{PKI}/{certificate}.crt")).unwrap()).unwrap();
            await_expiry(clock, "leaf.crt");
        }
    }
    for node in members.iter().rev() {
        node.host.power_on().unwrap();
    }
    assert_all_works(cluster);
}

fn a_removed_node_does_not_come_back_with_the_cluster(cluster: &Cluster) {
    let admin = cluster.node(1);
    let removed = cluster.outside();
    removed.join(&admin.recovers("evenkeel token create"));
    removed.host.power_off().unwrap();
    admin.sh(&format!("evenkeel node remove n5 --yes {TIMEOUT}"));
    removed.host.power_on().unwrap();
    the_cluster_comes_back_from_past_expiry(cluster);
    await_expiry(removed, &format!("{PKI}/kubelet.crt"));
    let refusal = Caller::member(removed).post(admin, CERTIFICATES, &json!({})).refusal();
    assert!(matches!(refusal, Code::Removed | Code::Forbidden), "{refusal:?}");
    assert_eq!(admin.recovers("evenkeel kubectl get nodes n5 --ignore-not-found"), "");
}

fn the_ca_is_certified_again_and_never_replaced(cluster: &Cluster) {
    let admin = cluster.node(1);
    let config = format!("certificates: {{{OWN_CA}}}");
    let replaced = config.replace("chain.crt", "root.crt").replace("own.key", "root.key");
    expect(admin.try_with("apply", &replaced), 2, &["certificates.authorities.kubernetes", "another key"]);
    certify(admin, 5000);
    let applied = admin.roll_out(&config);
    assert!(!applied.stderr.contains(&admin.sh("sed -n 5p own.key")));
    for node in cluster.members() {
        assert_eq!(node.sh(&format!("cat {PKI}/ca.crt")), admin.sh("cat own.crt"), "on {}", node.name());
    }
    assert_all_works(cluster);
}
