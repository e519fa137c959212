//! What a new cluster is for: pods from registries, Services, DNS and `kubectl`.

use evenkeel_assets::images::oci::{Blobs, MANIFEST_TYPE};
use evenkeel_lab::{Host, Init, Running, Spec};

use crate::{
    addons,
    fixtures::{busybox, pod, web},
    harness::{Node, TOOLS, expect, scenarios},
    wait::eventually,
};

/// The lab's second host serves one store twice: openly, and behind a private CA and a password.
const OPEN: &str = "n2:5000";
const PRIVATE: &str = "n2:5443";
const PASSWORD: &str = "s3cret \"pass\"";
const HTPASSWD: &str = "puller:$2b$04$9B1s/CCnVc.Dg1g0SaYWBefRToglKjdqALokkaZ7XjUP11XnOzsa2\n";

#[test]
fn a_fresh_host_runs_workloads_from_registries() {
    let node = Node::boot_with(Spec { hosts: 2, init: Init::Systemd, ..Spec::default() });
    let _registries = serve_registries(&node);
    expect(node.up(&config("")), 0, &["assets", "core", "add-ons", "kubectl"]);
    scenarios!(
        node,
        a_deployment_answers_by_name_and_kubectl_reaches_it,
        a_private_registry_needs_its_ca_and_its_password,
        a_mirror_stands_in_for_a_registry_that_does_not_exist,
        long(a_chart_comes_from_the_private_registry),
    );
}

fn config(more_registries: &str) -> String {
    format!("registries:\n  {OPEN}: {{plainHttp: true}}\n  {more_registries}\n")
}

fn trusted() -> String {
    format!("{PRIVATE}: {{caFile: registry-ca.crt, username: puller, passwordFile: registry-password}}")
}

fn a_deployment_answers_by_name_and_kubectl_reaches_it(node: &Node) {
    node.apply(&web(&format!("{OPEN}/busybox:1"), 2));
    node.kubectl("rollout status deploy/web --timeout 4m");
    node.until(&format!("evenkeel kubectl get events | grep 'Successfully pulled image \"{OPEN}/busybox:1\"'"));
    let pods = node.kubectl("get pods -l app=web -o jsonpath={..metadata.name}");
    let (first, second) = pods.split_once(' ').unwrap();

    // The second is another pod, and the first is the caller itself, by way of the Service.
    for (name, answer) in [("web", second), ("web.default.svc.cluster.local", first)] {
        node.until(&format!(
            "evenkeel kubectl exec {first} -- busybox timeout 5 wget -qO- http://{name} | grep -x {answer}"
        ));
    }
    assert_eq!(node.kubectl(&format!("logs {first}")), "serving");
    assert_eq!(node.sh(&format!("echo in | evenkeel kubectl exec -i {first} -- cat")), "in");
    expect(node.run(&format!("evenkeel kubectl exec {first} -- sh -c 'exit 7'")), 7, &[]);
    let _forward = node.start(&format!("evenkeel kubectl port-forward {second} 18080:8080"));
    assert_eq!(node.until("curl -sSf http://127.0.0.1:18080"), second);
}

fn a_private_registry_needs_its_ca_and_its_password(node: &Node) {
    let image = format!("{PRIVATE}/busybox:1");
    let refused = |name: &str, why: &str| {
        pull(node, name, &image);
        node.until(&format!(
            "evenkeel kubectl get events --field-selector involvedObject.name={name} | grep -E '{why}'"
        ));
        node.kubectl(&format!("delete pod {name}"));
    };
    refused("untrusted", "unknown authority");
    node.up(&config(&format!("{PRIVATE}: {{caFile: registry-ca.crt}}")));
    refused("anonymous", "no basic auth credentials|401");
    node.up(&config(&trusted()));
    pull(node, "private", &image);
    assert_eq!(node.await_success("private"), "ran");

    let basic = node.sh(&format!("printf 'puller:%s' '{PASSWORD}' | base64"));
    let exposed = node.sh(&format!(
        "{{ evenkeel config show; evenkeel status -o json; ps -eo args; cat /var/log/evenkeel/*.log
        {} get --prefix /evenkeel/; }}",
        node.etcdctl()
    ));
    assert!(exposed.contains("(hidden)") && !exposed.contains("s3cret") && !exposed.contains(&basic));

    let before = node.status();
    node.sh("evenkeel config show > shown.yaml; evenkeel up -c shown.yaml");
    assert_eq!(node.status().generation, before.generation, "the shown config is not the stored one");
}

fn a_mirror_stands_in_for_a_registry_that_does_not_exist(node: &Node) {
    node.up(&config(&format!("{}\n  images.test: {{mirrors: ['https://n2:1', 'https://{PRIVATE}']}}", trusted())));
    pull(node, "mirrored", "images.test/busybox:1");
    assert_eq!(node.await_success("mirrored"), "ran");
}

fn a_chart_comes_from_the_private_registry(node: &Node) {
    addons::repository_files(node, "far");
    node.sh(&format!("/var/lib/evenkeel/bin/helm push far.tgz oci://{OPEN}/charts --plain-http"));
    let addon = format!("addons: {{far: {{chart: 'oci://{PRIVATE}/charts/far', version: 1.0.0}}}}");
    let anonymous = config(&format!("{PRIVATE}: {{caFile: registry-ca.crt}}"));
    expect(node.try_up(&format!("{anonymous}{addon}")), 1, &["the add-on far has failed"]);
    node.up(&format!("{}{addon}", config(&trusted())));
    node.kubectl("get configmap far");
}

fn pull(node: &Node, name: &str, image: &str) {
    node.apply(&pod(name, image, "echo ran").to_string());
}

fn serve_registries(node: &Node) -> [Running; 2] {
    let server = node.lab.host(2).unwrap();
    server.write("/root/htpasswd", HTPASSWD).unwrap();
    let certificates = "new='openssl req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /CN=private -addext basicConstraints=critical,CA:true -keyout ca.key -out ca.crt
        $new -subj /CN=n2 -addext subjectAltName=DNS:n2 -CA ca.crt -CAkey ca.key -keyout n2.key -out n2.crt";
    server.sh(certificates).unwrap().success().unwrap();
    node.host.write("/root/registry-ca.crt", server.read("/root/ca.crt").unwrap()).unwrap();
    node.host.write("/root/registry-password", format!("{PASSWORD}\n")).unwrap();

    let serve = |file: &str, settings: &str| {
        let storage = "storage: {filesystem: {rootdirectory: /srv/registry}}";
        server.write(file, format!("version: 0.1\n{storage}\n{settings}")).unwrap();
        server.spawn([&format!("{TOOLS}/docker-registry"), "serve", file]).unwrap()
    };
    let registries = [
        serve("/root/open.yaml", "http: {addr: ':5000'}"),
        serve(
            "/root/private.yaml",
            "http: {addr: ':5443', tls: {certificate: /root/n2.crt, key: /root/n2.key}}\n\
             auth: {htpasswd: {realm: lab, path: /root/htpasswd}}",
        ),
    ];
    node.until(&format!("curl -sSf http://{OPEN}/v2/; curl -sS --cacert registry-ca.crt https://{PRIVATE}/v2/"));
    push(&server, &busybox().blobs().unwrap());
    registries
}

fn push(server: &Host, image: &Blobs) {
    let repository = format!("http://{OPEN}/v2/busybox");
    let put = |url: &str, kind: &str, content: &[u8]| {
        server.write("/root/upload", content).unwrap();
        let script = format!("curl -sS --fail-with-body -T upload -H 'Content-Type: {kind}' '{url}'");
        server.sh(&script).unwrap().success().unwrap();
    };
    for blob in [&image.layer, &image.config] {
        let begin = format!("curl -sSf -X POST -w '%header{{location}}' {repository}/blobs/uploads/");
        let upload = eventually("an upload to begin", || server.sh(&begin).unwrap().success());
        put(&format!("{upload}&digest={}", Blobs::digest(blob)), "application/octet-stream", blob);
    }
    put(&format!("{repository}/manifests/1"), MANIFEST_TYPE, &image.manifest);
}
