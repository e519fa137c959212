use std::sync::LazyLock;

use evenkeel_api::{
    rollout::Part,
    volumes::{Location, Reply, Request},
};
use serde_json::json;

use super::{local::DiskOperation, node::DEFAULT_DIRECTORY, objects::Object, *};
use crate::kubernetes::json_view::{read, read_all};

fn nodes(names: &[&str]) -> Vec<Node> {
    names.iter().map(|name| read(&json!({"metadata": {"name": name, "labels": {HOSTNAME: name}}}))).collect()
}

fn observed<'a>(volumes: &'a [Volume], pods: &'a [Pod], nodes: &'a [Node]) -> ObservedVolumes<'a> {
    static DEFAULT: LazyLock<evenkeel_config::Recycler> = LazyLock::new(Default::default);
    ObservedVolumes {
        claims: &[],
        volumes,
        classes: &[],
        pods,
        nodes,
        recycler: &DEFAULT,
        has_one_host: nodes.len() == 1,
        a_while_ago: "2",
    }
}

fn recycling(volume: &Value, pods: &[&Value], node_names: &[&str]) -> Vec<VolumeAction> {
    let pods: Vec<_> = pods.iter().copied().map(read).collect();
    work(&observed(&[read(volume)], &pods, &nodes(node_names))).actions
}

#[track_caller]
fn only_change(actions: Vec<VolumeAction>) -> Change {
    let [action] = &actions[..] else { panic!("{actions:?}") };
    action.change.clone()
}

fn deletion_of(pod: &Value) -> VolumeAction {
    read::<Pod>(pod).action(Change::Delete)
}

/// The volume `v`, whose claim has gone.
fn released(mut spec: Value, phase: &str) -> Value {
    spec["persistentVolumeReclaimPolicy"] = "Recycle".into();
    spec["claimRef"]["uid"] = "u".into();
    json!({"metadata": {"name": "v"}, "spec": spec, "status": {"phase": phase}})
}

/// As the controller manager creates it for the volume `v`.
fn recycler_pod(source: &str) -> Value {
    let [(_, template), _] = recycler::templates(&Default::default());
    let mut pod = template.unwrap();
    pod["metadata"]["name"] = "recycler-for-v".into();
    pod["status"]["phase"] = "Pending".into();
    pod["spec"]["volumes"][0][source] = json!({"path": "/srv"});
    pod
}

/// The node that the pod is pinned to, or why it fails.
fn placed(source: &str, affinity: Option<&[&str]>, nodes: &[&str]) -> Result<Value, String> {
    let rule = affinity.map(|names| json!({"key": HOSTNAME, "operator": "In", "values": names}));
    let affinity = rule.map(|rule| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}));
    let volume = released(json!({source: {"path": "/srv"}, "nodeAffinity": affinity}), "Released");
    match only_change(recycling(&volume, &[&recycler_pod(source)], nodes)) {
        Change::Patch(patch) if patch["spec"]["schedulingGates"] == json!([]) => {
            Ok(patch["spec"]["nodeSelector"][HOSTNAME].clone())
        }
        Change::Fail(why) => Err(why),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_host_path_is_scrubbed_only_on_the_one_node_that_can_hold_it() {
    assert_eq!(placed("hostPath", Some(&["b"]), &["a", "b"]), Ok("b".into()));
    assert_eq!(placed("hostPath", None, &["a"]), Ok("a".into()));
    assert!(placed("hostPath", None, &["a", "b"]).unwrap_err().contains("nodeAffinity"));
    assert!(placed("hostPath", Some(&["a", "b"]), &["a", "b"]).unwrap_err().contains("fits 2 nodes"));
    assert!(placed("hostPath", Some(&["gone"]), &["a"]).unwrap_err().contains("fits 0 nodes"));
    assert_eq!(placed("nfs", None, &["a", "b"]), Ok(Value::Null));
}

#[test]
fn a_node_affinity_is_matched_as_the_scheduler_does() {
    let mut nodes = nodes(&["a", "b"]);
    nodes[0].metadata.labels.insert("rack".into(), "5".into());
    let allowed = |term: Value| {
        let volume: Volume = read(&json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}}));
        volume.allowed_nodes(&nodes).unwrap().iter().map(|node| node.name()).collect::<String>()
    };
    for (operator, value, expected) in [
        ("In", "5", "a"),
        ("NotIn", "5", "b"),
        ("Exists", "", "a"),
        ("DoesNotExist", "", "b"),
        ("Gt", "4", "a"),
        ("Gt", "5", ""),
        ("Lt", "10", "a"),
        ("Near", "5", ""),
    ] {
        let rule = json!({"key": "rack", "operator": operator, "values": [value]});
        assert_eq!(allowed(json!({"matchExpressions": [rule]})), expected, "{operator} {value}");
    }
    assert_eq!(allowed(json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]})), "b");
    assert_eq!(allowed(json!({})), "");
}

#[test]
fn a_pod_that_the_controller_manager_has_mixed_up_or_forgotten_does_no_harm() {
    let mut pod = recycler_pod("hostPath");
    let mixed_up = released(json!({"hostPath": {"path": "/other"}}), "Released");
    let bound = released(json!({"hostPath": {"path": "/srv"}}), "Bound");
    for volume in [&mixed_up, &bound] {
        assert!(matches!(only_change(recycling(volume, &[&pod], &["a"])), Change::Fail(_)));
    }
    pod["status"]["phase"] = "Succeeded".into();
    assert_eq!(recycling(&bound, &[&pod], &["a"]), [deletion_of(&pod)]);
}

#[test]
fn a_volume_that_the_controller_manager_cannot_finish_is_scrubbed_by_one_pod_and_then_unbound() {
    let source = json!({"path": "/srv", "type": "Directory"});
    let volume = |phase| released(json!({"hostPath": source}), phase);
    let next = |volume: &Value, pods: &[&Value]| recycling(volume, pods, &["a"]);
    let created = |actions| {
        let Change::Create(mut pod) = only_change(actions) else { panic!("no pod is created") };
        pod["metadata"]["creationTimestamp"] = "3".into();
        pod["status"]["phase"] = "Pending".into();
        pod
    };
    let ungated = |pod: &Value, phase: &str| {
        let mut pod = pod.clone();
        pod["spec"]["schedulingGates"] = json!([]);
        pod["status"]["phase"] = phase.into();
        pod
    };
    let mut stuck = volume("Released");
    let failed = volume("Failed");
    let theirs = recycler_pod("hostPath");
    assert_eq!(next(&stuck, &[]), []);
    stuck["status"]["lastPhaseTransitionTime"] = "1".into();
    let placeholder = created(next(&stuck, &[]));
    assert!(matches!(only_change(next(&stuck, &[&placeholder])), Change::Fail(_)));

    assert_eq!(next(&failed, &[&ungated(&theirs, "Running")]), []);
    let mut ours = created(next(&failed, &[]));
    assert_eq!(ours["spec"]["volumes"][0], json!({"name": "volume", "hostPath": source}));
    assert_eq!(next(&failed, &[&ours]), []);
    ours["metadata"]["creationTimestamp"] = "1".into();
    assert_eq!(next(&failed, &[&ours]), [recycler::ungate(&read(&ours), Some("a"))]);
    let both_gated = next(&failed, &[&ours, &theirs]);
    assert_eq!(both_gated[0].object.name, "recycler-for-v");
    assert!(matches!(only_change(both_gated), Change::Fail(_)));
    assert_eq!(next(&failed, &[&ours, &ungated(&theirs, "Running")]), [deletion_of(&ours)]);
    assert_eq!(next(&volume("Bound"), &[&ours]), [deletion_of(&ours)]);

    let mut done = ungated(&ours, "Succeeded");
    let unbind = Change::Patch(json!({"spec": {"claimRef": {"uid": null}}}));
    assert_eq!(next(&failed, &[&done]), [read::<Volume>(&failed).action(unbind)]);
    done["metadata"]["namespace"] = "a-tenants".into();
    assert!(matches!(only_change(next(&failed, &[&done])), Change::Create(_)));
}

/// A claim of 10Mi whose pod is scheduled to `b`.
fn claim() -> Value {
    let annotations = json!({
        "volume.kubernetes.io/storage-provisioner": "evenkeel/local",
        "volume.kubernetes.io/selected-node": "b",
    });
    let spec = json!({
        "storageClassName": "local",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "10Mi"}},
    });
    json!({"metadata": {"namespace": "shop", "name": "data", "uid": "u", "annotations": annotations}, "spec": spec})
}

fn work_with_class(annotations: Value, claims: &[Value], volumes: &[Value]) -> Work {
    let metadata = json!({"name": "local", "annotations": annotations});
    let class = read(&json!({"metadata": metadata, "provisioner": "evenkeel/local", "reclaimPolicy": "Delete"}));
    let volumes = read_all(volumes);
    let nodes = nodes(&["a", "b"]);
    work(&ObservedVolumes { claims: &read_all(claims), classes: &[class], ..observed(&volumes, &[], &nodes) })
}

fn local_work(claims: &[Value], volumes: &[Value]) -> Work {
    work_with_class(json!({}), claims, volumes)
}

#[track_caller]
fn only_operation(work: Work) -> DiskOperation {
    let ([operation], []) = (&work.operations[..], &work.actions[..]) else { panic!("{work:?}") };
    assert_eq!(operation.node, "b");
    operation.clone()
}

fn provisioned() -> Value {
    let create = only_operation(local_work(&[claim()], &[]));
    let Change::Create(volume) = only_change(create.follow_up(Ok(Reply::Done), "now")) else { panic!() };
    volume
}

fn location() -> Location {
    Location::of_claim(DEFAULT_DIRECTORY.as_ref(), "u")
}

#[test]
fn a_local_volume_is_created_after_its_data_and_deleted_after_it_too() {
    let no_room = || Change::Warn("b: no room".into());
    let create = only_operation(local_work(&[claim()], &[]));
    assert_eq!(create.request, Request::Create { at: location(), bytes: Some(10 << 20) });
    let phases = [None, Some(Part::Nodes), Some(Part::Evenkeel)];
    assert_eq!(phases.map(|phase| create.is_allowed(phase)), [true, true, false]);
    assert_eq!(create.follow_up(Err("no room".into()), "now"), [read::<Claim>(&claim()).action(no_room())]);
    let mut volumes = [provisioned()];
    assert_eq!(volumes[0]["spec"]["local"]["path"], "/var/lib/evenkeel-volumes/pvc-u/data");
    assert_eq!(volumes[0]["spec"]["claimRef"], json!({"namespace": "shop", "name": "data", "uid": "u"}));
    assert_eq!(volumes[0]["spec"]["accessModes"], json!(["ReadWriteOnce"]));
    assert_eq!(local_work(&[claim()], &volumes), Work::default());

    volumes[0]["status"]["phase"] = "Released".into();
    let volume: Volume = read(&volumes[0]);
    let remove = only_operation(local_work(&[], &volumes));
    assert_eq!(remove.request, Request::Remove { at: location() });
    assert_eq!(remove.follow_up(Ok(Reply::Done), "now"), [volume.action(Change::Delete)]);
    assert_eq!(remove.follow_up(Err("no room".into()), "now"), [volume.action(no_room())]);
    for path in ["/home", "/var/lib/evenkeel-volumes/pvc-another/data"] {
        volumes[0]["spec"]["local"]["path"] = path.into();
        assert!(matches!(only_change(local_work(&[], &volumes).actions), Change::Warn(_)));
    }
    volumes[0]["spec"]["persistentVolumeReclaimPolicy"] = "Retain".into();
    assert_eq!(local_work(&[], &volumes), Work::default());
}

#[test]
fn a_claim_that_a_local_volume_cannot_satisfy_gets_a_warning() {
    for (field, value) in [
        ("volumeMode", json!("Block")),
        ("accessModes", json!(["ReadWriteMany"])),
        ("selector", json!({})),
        ("dataSource", json!({"name": "a"})),
        ("dataSourceRef", json!({"name": "a"})),
        ("resources", json!({})),
    ] {
        let mut claim = claim();
        claim["spec"][field] = value;
        assert!(matches!(only_change(local_work(&[claim], &[]).actions), Change::Warn(_)), "{field}");
    }
}

#[test]
fn a_size_goes_unenforced_only_if_the_class_says_so() {
    let create = only_operation(work_with_class(json!({"evenkeel/enforce-size": "false"}), &[claim()], &[]));
    assert_eq!(create.request, Request::Create { at: location(), bytes: None });
}

#[test]
fn an_expansion_reaches_the_disk_then_the_volume_and_then_the_claim() {
    let mut claims = [claim()];
    let mut volumes = [provisioned()];
    claims[0]["spec"]["volumeName"] = "pvc-u".into();
    claims[0]["status"] = json!({"phase": "Bound", "capacity": {"storage": "10485760"}});
    assert_eq!(local_work(&claims, &volumes), Work::default());

    claims[0]["spec"]["resources"]["requests"]["storage"] = "1Gi".into();
    assert!(is_relevant_claim(&read(&claims[0])));
    let expand = only_operation(local_work(&claims, &volumes));
    assert_eq!(expand.request, Request::Expand { at: location(), bytes: 1 << 30 });
    let changes: Vec<_> = expand.follow_up(Ok(Reply::InUse), "now").into_iter().map(|action| action.change).collect();
    let [Change::PatchStatus(pending), Change::Warn(_)] = &changes[..] else { panic!("{changes:?}") };
    claims[0]["status"]["conditions"] = pending["status"]["conditions"].clone();
    let expand = only_operation(local_work(&claims, &volumes));
    assert_eq!(expand.follow_up(Ok(Reply::InUse), "later"), []);
    let larger = Change::Patch(json!({"spec": {"capacity": {"storage": "1Gi"}}}));
    assert_eq!(expand.follow_up(Ok(Reply::Done), "now"), [read::<Volume>(&volumes[0]).action(larger)]);

    volumes[0]["spec"]["capacity"]["storage"] = "1Gi".into();
    let expand = only_operation(local_work(&claims, &volumes));
    let finished = Change::PatchStatus(json!({"status": {"capacity": {"storage": "1Gi"}, "conditions": []}}));
    assert_eq!(expand.follow_up(Ok(Reply::Done), "now"), [read::<Claim>(&claims[0]).action(finished)]);

    volumes[0]["metadata"]["annotations"] = json!({"pv.kubernetes.io/provisioned-by": "csi.example.com"});
    assert_eq!(local_work(&claims, &volumes), Work::default());
}

#[test]
fn the_claims_and_volumes_of_other_provisioners_are_not_relevant() {
    let are_relevant = |provisioner: &str| {
        let claim = json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": provisioner}}});
        let released = json!({
            "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": provisioner}},
            "spec": {"persistentVolumeReclaimPolicy": "Delete"},
            "status": {"phase": "Released"},
        });
        [is_relevant_claim(&read(&claim)), is_relevant_volume(&read(&released))]
    };
    assert_eq!(are_relevant("evenkeel/local"), [true; 2]);
    assert_eq!(are_relevant("csi.example.com"), [false; 2]);
    assert!(is_relevant_volume(&read(&json!({"spec": {"local": {"path": "/srv"}}}))));
    assert!(is_relevant_volume(&read(&released(json!({}), "Bound"))));
}
