//! Objects in the API that the cluster needs and that are deleted or changed, and objects that block it.

use super::{Action, Fault, kubectl, script_on};

const WEBHOOK: &str = "apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: orphaned-webhook}
webhooks:
- name: pods.lab.test
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Fail
  clientConfig: {service: {namespace: default, name: uninstalled}}
  rules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]";

const API_SERVICE: &str = "apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.orphaned.lab.test}
spec:
  group: orphaned.lab.test
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  insecureSkipTLSVerify: true
  service: {namespace: default, name: uninstalled}";

pub fn faults() -> Vec<Fault> {
    let blocking = |name, words, object| Fault::diagnosed(name, words, pipe("create", object), pipe("delete", object));
    let scale_dns = |count| kubectl(&format!("-n kube-system scale deployment coredns --replicas {count}"));
    vec![
        Fault::repaired("the Service kube-dns is deleted", kubectl("-n kube-system delete service kube-dns")),
        Fault::reported("CoreDNS is scaled to zero", &["CoreDNS"], scale_dns(0), scale_dns(2)),
        Fault::repaired("CoreDNS is deleted", kubectl("-n kube-system delete deployment coredns --cascade=foreground")),
        Fault::repaired("CoreDNS loses its rights", kubectl("delete clusterrolebinding system:coredns"))
            .repaired_when(kubectl("get clusterrolebinding system:coredns")),
        Fault::repaired("a Node is deleted", kubectl("delete node n2")).repaired_when(kubectl("get node n2")),
        blocking("a fail-closed webhook has no backend", &["orphaned-webhook"], WEBHOOK),
        blocking("an APIService has no backend", &["v1.orphaned.lab.test"], API_SERVICE),
    ]
}

fn pipe(verb: &str, object: &str) -> Action {
    script_on(1, format!("evenkeel kubectl {verb} -f - <<'END'\n{object}\nEND"))
}
