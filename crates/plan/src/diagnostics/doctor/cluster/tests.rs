use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    dry_runs::{self, Subject},
    *,
};
use crate::{
    diagnostics::doctor::{Severity, Symptom, causes},
    kubernetes::{json_view::read, objects, views::Object},
};

const LONG_AGO: &str = "2027-01-01T00:00:00Z";

fn empty() -> ClusterObjects {
    ClusterObjects { now: 1_800_000_000, ..ClusterObjects::default() }
}

fn one<T: DeserializeOwned + Default>(object: Value) -> Vec<T> {
    vec![read(&object)]
}

fn findings(objects: &ClusterObjects) -> Vec<Symptom> {
    let located = judge(objects).into_iter().map(|symptom| ("n1".to_owned(), symptom));
    causes::fold(located.chain(pods_on_dead_nodes(objects)).collect())
}

#[track_caller]
fn assert_only(objects: &ClusterObjects, severity: Severity, words: &[&str]) {
    let found = findings(objects);
    assert_eq!(Vec::from_iter(found.iter().map(|finding| finding.severity)), [severity], "{found:#?}");
    let text = format!("{} {} {}", found[0].cause, found[0].fix, found[0].effects.join(" "));
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}

fn refusing(subject: Subject, message: &str) -> Vec<Refusal> {
    vec![Refusal { subject, namespace: "shop".into(), code: 403, message: message.into() }]
}

fn backend() -> Value {
    json!({"service": {"namespace": "guard", "name": "hook"}})
}

fn with_webhook(more: Value) -> ClusterObjects {
    let rules = json!([{"apiGroups": [""], "resources": ["pods"]}]);
    let mut webhook = json!({"name": "a.test", "failurePolicy": "Fail", "clientConfig": backend(), "rules": rules});
    webhook.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    ClusterObjects {
        validating_webhooks: one(json!({"metadata": {"name": "guard"}, "webhooks": [webhook]})),
        ..empty()
    }
}

fn with_service(objects: ClusterObjects, is_ready: bool) -> ClusterObjects {
    let metadata = json!({"namespace": "guard", "name": "hook", "labels": {"kubernetes.io/service-name": "hook"}});
    let slice = json!({"metadata": metadata, "endpoints": [{"conditions": {"ready": is_ready}}]});
    ClusterObjects { services: one(json!({"metadata": metadata})), endpoint_slices: one(slice), ..objects }
}

#[test]
fn a_webhook_with_no_backend_fails_only_if_it_is_closed_and_matches_something() {
    let delete = "delete validatingwebhookconfiguration guard";
    assert_only(&with_webhook(json!({})), Severity::Failure, &["guard/hook does not exist", delete]);
    assert_only(&with_service(with_webhook(json!({})), false), Severity::Failure, &["has no ready pod"]);
    assert_only(&with_webhook(json!({"objectSelector": {"matchLabels": {"a": "b"}}})), Severity::Warning, &[delete]);
    assert_eq!(findings(&with_webhook(json!({"failurePolicy": "Ignore"}))), []);
    assert_eq!(findings(&with_service(with_webhook(json!({})), true)), []);
}

#[test]
fn a_webhook_that_cannot_be_called_is_named_once_for_all_that_it_refuses() {
    let message = r#"failed calling webhook "a.test": Post "https://hook.guard.svc:443/": x509: unknown authority"#;
    let mut objects = with_service(with_webhook(json!({})), true);
    objects.refusals = [Subject::Probe, Subject::Namespace].into_iter().flat_map(|it| refusing(it, message)).collect();
    assert_only(&objects, Severity::Failure, &["probe pod in kube-system and new namespaces", "caBundle"]);
}

#[test]
fn a_policy_fails_only_if_it_refuses_a_pod_that_is_wanted() {
    for (message, object) in [
        ("exceeded quota: small, requested: pods=1", "ResourceQuota shop/small"),
        ("failed quota: small: must specify cpu", "edit resourcequota small -n shop"),
        ("maximum cpu usage per Pod is 1.  No limit is specified", "LimitRange shop/limits"),
        ("ValidatingAdmissionPolicy 'strict' with binding 'b' denied request: no", "ValidatingAdmissionPolicy strict"),
        (r#"violates PodSecurity "restricted:latest": privileged"#, "Pod Security level of the namespace shop"),
        (r#"admission webhook "a.test" denied the request: no"#, "ValidatingWebhookConfiguration guard"),
    ] {
        let message = format!(r#"pods "web-x" is forbidden: {message}"#);
        let mut objects = with_service(with_webhook(json!({})), true);
        objects.limit_ranges = one(json!({"namespace": "shop", "name": "limits"}));
        objects.refusals = refusing(Subject::PlainPod("shop".into()), &message);
        assert_only(&objects, Severity::Warning, &[object]);
        objects.refusals = refusing(Subject::Workload("the Job shop/web".into()), &message);
        assert_only(&objects, Severity::Failure, &[object, "the Job shop/web"]);
    }
}

#[test]
fn only_a_workload_that_lacks_a_pod_is_tried_and_as_its_controller_would() {
    let tried = |kind, status: Value| {
        let template = json!({"spec": {"containers": []}});
        let spec =
            json!({"replicas": 2, "template": template, "volumeClaimTemplates": [{"metadata": {"name": "data"}}]});
        dry_runs::of_workload(kind, &read(&json!({"spec": spec, "status": status})))
    };
    assert!(tried("ReplicaSet", json!({"replicas": 2})).is_none());
    assert!(tried("Job", json!({"conditions": [{"type": "Complete", "status": "True"}]})).is_none());
    let run = tried("StatefulSet", json!({"replicas": 1})).unwrap();
    assert_eq!(run.object["spec"]["volumes"][0]["name"], "data");
    assert_eq!(run.user.unwrap(), "system:serviceaccount:kube-system:statefulset-controller");

    let gone = json!({"metadata": {"name": "old", "deletionTimestamp": LONG_AGO}});
    let namespaces = [read(&json!({"metadata": {"name": "shop"}})), read(&gone)];
    let runs = dry_runs::all(objects::probe("n1", "image", "name", false), Vec::new(), &namespaces);
    // The request's path follows from these, and a template need have no labels or annotations.
    let target = |run: &dry_runs::DryRun| {
        let Object { kind, metadata, .. } = Object::of(&run.object);
        format!("{kind} {}", metadata.namespace.unwrap_or_default())
    };
    let targets = Vec::from_iter(runs.iter().map(target));
    assert_eq!(targets, ["Pod kube-system", "Job kube-system", "Namespace ", "Pod shop"]);
    let subjects = Vec::from_iter(runs.into_iter().map(|run| run.subject));
    assert_eq!(subjects, [Subject::Probe, Subject::Probe, Subject::Namespace, Subject::PlainPod("shop".into())]);
}

#[test]
fn a_dry_run_with_no_verdict_does_not_pass_for_accepted() {
    let with = |message| ClusterObjects { refusals: refusing(Subject::PlainPod("shop".into()), message), ..empty() };
    assert_only(&with("etcdserver: leader changed"), Severity::Warning, &["no verdict", "leader changed"]);
    assert_eq!(findings(&with("namespace shop because it is being terminated")), []);
}

fn terminating(conditions: &[(&str, &str)]) -> Vec<Namespace> {
    let condition = |(kind, message): &(&str, &str)| json!({"type": kind, "status": "True", "message": message});
    let status = json!({"conditions": Vec::from_iter(conditions.iter().map(condition))});
    one(json!({"metadata": {"name": "old", "deletionTimestamp": LONG_AGO}, "status": status}))
}

#[test]
fn an_api_service_explains_the_namespace_that_it_holds_up() {
    let spec = json!({"group": "a.test", "version": "v1", "service": backend()["service"]});
    let status = json!({"conditions": [{"type": "Available", "status": "False"}]});
    let objects = ClusterObjects {
        api_services: one(json!({"metadata": {"name": "v1.a.test"}, "spec": spec, "status": status})),
        namespaces: terminating(&[("NamespaceDeletionDiscoveryFailure", "1 failing: a.test/v1: stale")]),
        ..empty()
    };
    assert_only(&objects, Severity::Failure, &["delete apiservice v1.a.test", "old is stuck in Terminating"]);
}

#[test]
fn a_namespace_with_finalizers_in_it_names_what_is_left() {
    let left =
        "Some resources are remaining: configmaps. has 1 resource instances, gears.a.test has 2 resource instances";
    let conditions = [("NamespaceContentRemaining", left), ("NamespaceFinalizersRemaining", "a.test/hold in 1")];
    let mut objects = ClusterObjects { namespaces: terminating(&conditions), ..empty() };
    assert_only(&objects, Severity::Failure, &["a.test/hold", "-n old get configmaps,gears.a.test`"]);
    objects.now = 0;
    assert_eq!(findings(&objects), []);
}

#[test]
fn a_conversion_webhook_fails_once_a_list_does() {
    let spec = json!({"conversion": {"webhook": {"clientConfig": backend()}}});
    let definitions = one(json!({"metadata": {"name": "gears.a.test"}, "spec": spec}));
    let mut objects = ClusterObjects { definitions, ..empty() };
    assert_only(&objects, Severity::Warning, &["gears.a.test"]);
    objects.list_errors.insert("gears.a.test".into(), "conversion webhook for a.test/v1 failed".into());
    assert_only(&objects, Severity::Failure, &["cannot be listed", "patch crd gears.a.test"]);
}

fn waiting_pod(node: &str) -> Value {
    let metadata = json!({"namespace": "shop", "name": "db", "uid": "1", "creationTimestamp": LONG_AGO});
    json!({"metadata": metadata, "spec": {"nodeName": node, "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}})
}

#[test]
fn a_pod_is_named_with_what_its_volume_lacks() {
    let mut objects = ClusterObjects { pods: one(waiting_pod("")), ..empty() };
    assert_only(&objects, Severity::Failure, &["the pod shop/db cannot start: the claim shop/data does not exist"]);
    let metadata = json!({"namespace": "shop", "name": "data"});
    objects.claims = one(json!({"metadata": metadata, "spec": {"storageClassName": "fast"}}));
    assert_only(&objects, Severity::Failure, &["StorageClass fast does not exist"]);
    objects.claims = one(json!({"metadata": metadata, "spec": {"volumeName": "pv"}, "status": {"phase": "Bound"}}));
    assert_only(&objects, Severity::Failure, &["the volume pv, which does not exist"]);
    let on_n2 = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n2"]}]});
    let spec = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [on_n2]}}});
    objects.volumes = one(json!({"metadata": {"name": "pv"}, "spec": spec}));
    assert_only(&objects, Severity::Failure, &["on n2, which is not in the cluster", "delete pvc data"]);
    objects.nodes = one(json!({"metadata": {"name": "n2", "labels": {"kubernetes.io/hostname": "n2"}}}));
    assert_eq!(findings(&objects), []);
    objects.events =
        one(json!({"involvedObject": {"uid": "1"}, "reason": "FailedMount", "message": "/a does not exist"}));
    assert_only(&objects, Severity::Failure, &["/a does not exist", "put that path back"]);

    // The Event outlasts its cause.
    objects.events.push(read(&json!({"involvedObject": {"uid": "1"}, "reason": "Pulling"})));
    assert_eq!(findings(&objects), []);
    objects.events.pop();
    let mut mounted = waiting_pod("n2");
    mounted["status"] = json!({"conditions": [{"type": "PodReadyToStartContainers", "status": "True"}]});
    objects.pods = one(mounted);
    assert_eq!(findings(&objects), []);
}

#[test]
fn the_pods_of_a_silent_node_are_named_but_for_those_of_daemon_sets() {
    let pod = |name: &str, kind: &str| {
        let metadata =
            json!({"namespace": "shop", "name": name, "ownerReferences": [{"kind": kind, "controller": true}]});
        read(&json!({"metadata": metadata, "spec": {"nodeName": "n2"}}))
    };
    let objects = ClusterObjects {
        nodes: one(
            json!({"metadata": {"name": "n2"}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        ),
        pods: vec![pod("web", "ReplicaSet"), pod("logs", "DaemonSet"), pod("db", "StatefulSet")],
        ..empty()
    };
    assert_only(&objects, Severity::Warning, &["the pods shop/db, shop/web stuck", "evenkeel node remove n2"]);
}
