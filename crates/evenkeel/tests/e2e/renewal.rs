//! Certificates that last a minute, on a controller and on a worker.

use evenkeel_lab::Spec;

use crate::{
    availability::run_a_pod_on_each,
    cluster::Cluster,
    fixtures::CALL_WEB,
    harness::{Node, eventually, expect, scenarios},
};

const PKI: &str = "/var/lib/evenkeel/pki";

#[test]
fn a_cluster_with_two_subnets_and_short_lived_certificates_works() {
    let config = "certificates: {lifetime: 1m}\nnetwork: {podCIDRs: [10.244.0.0/23]}";
    let cluster = Cluster::found(Spec { hosts: 3, ..Spec::default() }, config);
    cluster.node(2).join(&cluster.token(""));
    scenarios!(cluster, a_third_node_finds_no_subnet, certificates_are_renewed_and_every_component_goes_on_working);
}

fn a_third_node_finds_no_subnet(cluster: &Cluster) {
    expect(cluster.outside().try_join(&cluster.token("")), 1, &["subnet", "10.244.0.0/23"]);
    cluster.outside().sh("test ! -e /var/lib/evenkeel/node");
}

fn certificates_are_renewed_and_every_component_goes_on_working(cluster: &Cluster) {
    let (controller, worker) = (cluster.node(1), cluster.node(2));
    // `cp` fails when a renewal renames a file while it looks.
    let leaves = |node: &Node| {
        node.until(&format!("cp -rT {PKI} first; cd first; ls *.crt | grep -v -e '\\<ca\\.crt' -e signer"))
    };
    for (node, leaves, at_least) in [(controller, leaves(controller), 10), (worker, leaves(worker), 3)] {
        assert!(leaves.lines().count() >= at_least, "{leaves}");
        for leaf in leaves.lines() {
            eventually(&format!("the first {leaf} to expire"), || {
                let check = node.run(&format!("openssl x509 -noout -checkend 0 -in first/{leaf}"));
                check.stdout.contains("will expire").then_some(()).ok_or(check)
            });
            node.sh(&format!("openssl x509 -noout -checkend 0 -in {PKI}/{leaf}"));
        }
        node.sh(&format!("cmp first/ca.crt {PKI}/ca.crt"));
    }

    // A new Service needs each node's kube-proxy, and the proxy needs the worker's serving certificate.
    controller.deploy_web();
    run_a_pod_on_each(controller, &[controller, worker], CALL_WEB);
    controller.until("evenkeel kubectl get --raw /api/v1/nodes/n2/proxy/healthz");
    // At this lifetime a renewal restarts the components that would be slow to notice it, and can fall into a check.
    worker.until("evenkeel check");
}
