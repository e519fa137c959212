//! Objects in the cluster that `doctor` must name, on the controller and the worker of the parent module.

use serde_json::{Value, json};

use super::{await_doctor, await_finding, await_only_failure};
use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod, web},
    harness::expect,
};

/// Spares the wait until a namespace or a pod counts as stuck. The other node's clock is then a finding too.
const LATER: &str = "DONT_FAKE_MONOTONIC=1 faketime -f +2m evenkeel doctor";

fn object(api_version: &str, kind: &str, name: &str, mut fields: Value) -> String {
    fields["apiVersion"] = api_version.into();
    fields["kind"] = kind.into();
    fields["metadata"]["name"] = name.into();
    format!("{fields}\n---\n")
}

fn no_backend() -> Value {
    json!({"service": {"namespace": "default", "name": "absent"}})
}

fn on_create(resources: &[&str]) -> Value {
    json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": resources}])
}

pub fn a_webhook_that_fails_closed_is_named_once(cluster: &Cluster) {
    let node = cluster.node(1);
    let webhook = |client_config: Value| {
        let webhook = json!({
            "name": "guard.lab.test", "clientConfig": client_config, "rules": on_create(&["pods", "namespaces"]),
            "admissionReviewVersions": ["v1"], "sideEffects": "None",
        });
        object(
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
            "guard",
            json!({"webhooks": [webhook]}),
        )
    };
    let delete = "delete validatingwebhookconfiguration guard";
    node.apply(&webhook(no_backend()));
    await_only_failure(node, "cluster n1", &["new namespaces", "default/absent does not exist", delete]);
    expect(node.run("evenkeel check"), 1, &["guard.lab.test"]);
    await_only_failure(node, "cluster n1", &[delete]);
    node.kubectl(delete);

    // The kubelet serves TLS with a CA that the webhook's configuration does not have.
    node.apply(&webhook(json!({"url": format!("https://{}:10250/", node.host.address())})));
    await_only_failure(node, "cluster n1", &["x509", "caBundle", delete]);
    node.kubectl(delete);
    node.await_recovery();
}

pub fn what_refuses_the_pods_of_a_workload_is_named(cluster: &Cluster) {
    let node = cluster.node(1);
    let admission = "admissionregistration.k8s.io/v1";
    let of_own_namespace = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "policy"}}});
    let policy =
        json!({"matchConstraints": {"resourceRules": on_create(&["pods"])}, "validations": [{"expression": "false"}]});
    let binding = json!({"policyName": "never", "validationActions": ["Deny"], "matchResources": of_own_namespace});
    let quota = json!({"metadata": {"namespace": "quota"}, "spec": {"hard": {"pods": "0"}}});
    let range = json!({"metadata": {"namespace": "range"}, "spec": {"limits": [{"type": "Pod", "max": {"cpu": "1"}}]}});
    node.sh("for name in policy quota range level; do evenkeel kubectl create namespace $name; done");
    node.kubectl("label namespace level pod-security.kubernetes.io/enforce=restricted");
    node.apply(
        &[
            object(admission, "ValidatingAdmissionPolicy", "never", json!({"spec": policy})),
            object(admission, "ValidatingAdmissionPolicyBinding", "never", json!({"spec": binding})),
            object("v1", "ResourceQuota", "none", quota),
            object("v1", "LimitRange", "small", range),
        ]
        .concat(),
    );
    // A policy that refuses no pod which is wanted may be doing its job.
    await_doctor(node, "warning cluster n1", &["ValidatingAdmissionPolicy never", "a plain pod in policy"]);
    node.host.write("/root/web.yaml", web(BUSYBOX, 1)).unwrap();
    for (namespace, blocker) in [
        ("policy", "ValidatingAdmissionPolicy never"),
        ("quota", "ResourceQuota quota/none"),
        ("range", "LimitRange range/small"),
        ("level", "Pod Security level of the namespace level"),
    ] {
        node.kubectl(&format!("-n {namespace} apply -f web.yaml"));
        await_doctor(node, "failure cluster n1", &[blocker, &format!("the ReplicaSet {namespace}/web-")]);
    }
    node.kubectl("delete namespace policy quota range level");
    node.kubectl("delete validatingadmissionpolicy,validatingadmissionpolicybinding never");
}

pub fn what_blocks_discovery_or_a_namespace_is_named(cluster: &Cluster) {
    let node = cluster.node(1);
    let held = json!({"metadata": {"namespace": "held", "finalizers": ["lab.test/hold"]}});
    node.kubectl("create namespace held");
    node.apply(&object("v1", "ConfigMap", "held", held));
    node.kubectl("delete namespace held --wait=false");
    await_finding(node, LATER, "failure cluster n1", &["held is stuck", "lab.test/hold", "-n held get configmaps"]);
    node.kubectl(r#"-n held patch configmaps held --type merge -p '{"metadata":{"finalizers":null}}'"#);
    node.until("! evenkeel kubectl get namespace held");

    let spec = json!({
        "group": "absent.lab.test", "version": "v1", "service": no_backend()["service"],
        "insecureSkipTLSVerify": true, "groupPriorityMinimum": 100, "versionPriority": 100,
    });
    node.apply(&object("apiregistration.k8s.io/v1", "APIService", "v1.absent.lab.test", json!({"spec": spec})));
    await_only_failure(node, "cluster n1", &["discovery fails", "delete apiservice v1.absent.lab.test"]);
    node.kubectl("delete apiservice v1.absent.lab.test");

    let version = |name: &str| json!({"name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": {"type": "object"}}});
    let spec = json!({
        "group": "lab.test", "scope": "Cluster", "names": {"plural": "gears", "kind": "Gear"},
        "versions": [version("v1"), version("v2")],
    });
    node.apply(&object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "gears.lab.test", json!({"spec": spec})));
    node.apply_after_fault(&object("lab.test/v1", "Gear", "one", json!({})));
    let convert = |conversion: Value| {
        node.kubectl(&format!(
            "patch crd gears.lab.test --type merge -p '{}'",
            json!({"spec": {"conversion": conversion}})
        ))
    };
    convert(
        json!({"strategy": "Webhook", "webhook": {"clientConfig": no_backend(), "conversionReviewVersions": ["v1"]}}),
    );
    await_only_failure(node, "cluster n1", &["gears.lab.test", "cannot be listed"]);
    convert(json!({"strategy": "None", "webhook": null}));
    node.until("evenkeel doctor");
    node.kubectl("delete crd gears.lab.test");
}

pub fn pods_that_lack_a_volume_are_named(cluster: &Cluster) {
    let node = cluster.node(1);
    for (name, mut volume) in [
        ("no-claim", json!({"persistentVolumeClaim": {"claimName": "absent"}})),
        ("no-path", json!({"hostPath": {"path": "/srv/absent", "type": "Directory"}})),
    ] {
        let mut stuck = pod(name, BUSYBOX, "true");
        volume["name"] = "data".into();
        stuck["spec"]["volumes"] = json!([volume]);
        stuck["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
        node.apply(&stuck.to_string());
    }
    await_finding(node, LATER, "failure pod n1", &["default/no-claim", "the claim default/absent does not exist"]);
    await_finding(node, LATER, "failure pod n1", &["default/no-path", "/srv/absent", "put that path back"]);
    node.kubectl("delete pod no-claim no-path --force");
}

pub fn a_dead_node_is_one_failure_and_its_pods_are_named(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    let mut stuck = pod("stuck", BUSYBOX, "sleep 9999");
    stuck["spec"]["nodeName"] = "n2".into();
    controller.apply(&stuck.to_string());
    worker.host.partition().unwrap();
    // The controller manager would do the same after 50 s.
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    controller.kubectl(&format!("patch node n2 --subresource status -p '{silent}'"));
    let report = await_only_failure(controller, "agent n2", &["evenkeel node remove n2"]).to_string();
    assert!(report.contains("default/stuck") && report.contains("out-of-service"), "{report}");
    worker.host.heal().unwrap();
    controller.kubectl("delete pod stuck --force");
    cluster.await_healthy();
}
