use evenkeel_api::volumes::{Location, Reply, Request};

use super::{node::DEFAULT_DIRECTORY, *};

fn actions(scene: &ObservedVolumes) -> Vec<VolumeAction> {
    work(scene).actions
}

fn node(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {HOSTNAME: name}}})
}

fn scene<'a>(volumes: &'a [Value], pods: &'a [Value], nodes: &'a [Value]) -> ObservedVolumes<'a> {
    static OURS: std::sync::LazyLock<evenkeel_config::Recycler> = std::sync::LazyLock::new(Default::default);
    ObservedVolumes {
        claims: &[],
        volumes,
        classes: &[],
        pods,
        nodes,
        recycler: &OURS,
        has_one_host: nodes.len() == 1,
        a_while_ago: "2",
    }
}

/// The volume `v`, whose claim has gone.
fn released(mut spec: Value, phase: &str) -> [Value; 1] {
    spec["persistentVolumeReclaimPolicy"] = "Recycle".into();
    spec["claimRef"]["uid"] = "u".into();
    [json!({"metadata": {"name": "v"}, "spec": spec, "status": {"phase": phase}})]
}

/// As the controller manager makes it for the volume `v`.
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
    let volumes = released(json!({source: {"path": "/srv"}, "nodeAffinity": affinity}), "Released");
    let pods = [recycler_pod(source)];
    let nodes = Vec::from_iter(nodes.iter().map(|name| node(name)));
    match &actions(&scene(&volumes, &pods, &nodes))[..] {
        [VolumeAction::Patch(_, patch)] if patch["spec"]["schedulingGates"] == json!([]) => {
            Ok(patch["spec"]["nodeSelector"][HOSTNAME].clone())
        }
        [VolumeAction::Fail(_, why)] => Err(why.clone()),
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
fn a_pod_that_the_controller_manager_has_mixed_up_or_forgotten_does_no_harm() {
    let mut pods = [recycler_pod("hostPath")];
    let nodes = [node("a")];
    let [mixed_up, bound] = [("/other", "Released"), ("/srv", "Bound")]
        .map(|(path, phase)| released(json!({"hostPath": {"path": path}}), phase));
    for volumes in [&mixed_up, &bound] {
        assert!(matches!(actions(&scene(volumes, &pods, &nodes))[..], [VolumeAction::Fail(..)]));
    }
    pods[0]["status"]["phase"] = "Succeeded".into();
    assert_eq!(actions(&scene(&bound, &pods, &nodes)), [VolumeAction::Delete(pods[0].clone())]);
}

#[test]
fn a_volume_that_the_controller_manager_cannot_finish_is_scrubbed_by_one_pod_and_then_unbound() {
    let nodes = [node("a")];
    let volume = |phase| released(json!({"hostPath": {"path": "/srv"}}), phase);
    let next = |volumes: &[Value], pods: &[&Value]| {
        actions(&scene(volumes, &Vec::from_iter(pods.iter().copied().cloned()), &nodes))
    };
    let created = |actions: Vec<VolumeAction>| {
        let [VolumeAction::Create(pod)] = &actions[..] else { panic!("{actions:?}") };
        let mut pod = pod.clone();
        pod["metadata"]["creationTimestamp"] = "3".into();
        pod["status"]["phase"] = "Pending".into();
        pod
    };
    let past_its_gate = |pod: &Value, phase: &str| {
        let mut pod = pod.clone();
        pod["spec"]["schedulingGates"] = json!([]);
        pod["status"]["phase"] = phase.into();
        pod
    };
    let mut stuck = volume("Released");
    let failed = volume("Failed");
    let its = recycler_pod("hostPath");
    assert_eq!(next(&stuck, &[]), []);
    stuck[0]["status"]["lastPhaseTransitionTime"] = "1".into();
    assert!(matches!(next(&stuck, &[&created(next(&stuck, &[]))])[..], [VolumeAction::Fail(..)]));

    assert_eq!(next(&failed, &[&past_its_gate(&its, "Running")]), []);
    let mut own = created(next(&failed, &[]));
    assert_eq!((next(&failed, &[&own]), &own["spec"]["volumes"][0]["hostPath"]["path"]), (vec![], &json!("/srv")));
    own["metadata"]["creationTimestamp"] = "1".into();
    assert_eq!(next(&failed, &[&own]), [recycler::release(&own, Some(&json!("a")))]);
    assert!(matches!(&next(&failed, &[&own, &its])[..], [VolumeAction::Fail(pod, _)] if *pod == its));
    assert_eq!(next(&failed, &[&own, &past_its_gate(&its, "Running")]), [VolumeAction::Delete(own.clone())]);
    assert_eq!(next(&volume("Bound"), &[&own]), [VolumeAction::Delete(own.clone())]);

    let mut done = past_its_gate(&own, "Succeeded");
    assert_eq!(
        next(&failed, &[&done]),
        [VolumeAction::Patch(failed[0].clone(), json!({"spec": {"claimRef": {"uid": null}}}))]
    );
    done["metadata"]["namespace"] = "a-tenants".into();
    assert!(matches!(next(&failed, &[&done])[..], [VolumeAction::Create(_)]));
}

fn class(annotations: Value) -> Value {
    let metadata = json!({"name": "local", "annotations": annotations});
    json!({"metadata": metadata, "provisioner": "evenkeel/local", "reclaimPolicy": "Delete"})
}

/// A claim of 10Mi whose pod is scheduled to `b`.
fn claim() -> Value {
    let annotations = json!({
        "volume.kubernetes.io/storage-provisioner": "evenkeel/local",
        "volume.kubernetes.io/selected-node": "b",
    });
    let spec = json!({"storageClassName": "local", "resources": {"requests": {"storage": "10Mi"}}});
    json!({"metadata": {"uid": "u", "annotations": annotations}, "spec": spec})
}

fn local_work(class: Value, claims: &[Value], volumes: &[Value]) -> Work {
    work(&ObservedVolumes { claims, classes: &[class], ..scene(volumes, &[], &[node("a"), node("b")]) })
}

#[track_caller]
fn only_order(work: Work) -> local::Order {
    let ([order], []) = (&work.orders[..], &work.actions[..]) else { panic!("{work:?}") };
    assert_eq!(order.node, "b");
    order.clone()
}

fn provisioned() -> Value {
    let order = only_order(local_work(class(json!({})), &[claim()], &[]));
    let [VolumeAction::Create(volume)] = &order.follow_up(Ok(Reply::Done), "now")[..] else { panic!() };
    volume.clone()
}

fn location() -> Location {
    Location::of_claim(DEFAULT_DIRECTORY.as_ref(), "u")
}

#[test]
fn a_local_volume_exists_only_once_its_data_does_and_goes_only_after_it() {
    let create = only_order(local_work(class(json!({})), &[claim()], &[]));
    assert_eq!(create.request, Request::Create { at: location(), bytes: Some(10 << 20) });
    let phases = [None, Some(evenkeel_api::rollout::Part::Nodes), Some(evenkeel_api::rollout::Part::Evenkeel)];
    assert_eq!(phases.map(|phase| create.may_be_given(phase)), [true, true, false]);
    assert_eq!(create.follow_up(Err("no room".into()), "now"), [VolumeAction::Warn(claim(), "b: no room".into())]);
    let mut volumes = [provisioned()];
    assert_eq!(volumes[0]["spec"]["local"]["path"], "/var/lib/evenkeel-volumes/pvc-u/data");
    assert_eq!(local_work(class(json!({})), &[claim()], &volumes), Work::default());

    volumes[0]["status"]["phase"] = "Released".into();
    let remove = only_order(local_work(class(json!({})), &[], &volumes));
    assert_eq!(remove.request, Request::Remove { at: location() });
    assert_eq!(remove.follow_up(Ok(Reply::Done), "now"), [VolumeAction::Delete(volumes[0].clone())]);
    for path in ["/home", "/var/lib/evenkeel-volumes/pvc-another/data"] {
        volumes[0]["spec"]["local"]["path"] = path.into();
        assert!(matches!(local_work(class(json!({})), &[], &volumes).actions[..], [VolumeAction::Warn(..)]));
    }
    volumes[0]["spec"]["persistentVolumeReclaimPolicy"] = "Retain".into();
    assert_eq!(local_work(class(json!({})), &[], &volumes), Work::default());
}

#[test]
fn a_size_goes_unenforced_only_if_the_class_says_so() {
    let create = only_order(local_work(class(json!({"evenkeel/enforce-size": "false"})), &[claim()], &[]));
    assert_eq!(create.request, Request::Create { at: location(), bytes: None });
}

#[test]
fn an_expansion_reaches_the_disk_then_the_volume_and_then_the_claim() {
    let mut claims = [claim()];
    let mut volumes = [provisioned()];
    claims[0]["spec"]["volumeName"] = "pvc-u".into();
    claims[0]["status"] = json!({"phase": "Bound", "capacity": {"storage": "10485760"}});
    assert_eq!(local_work(class(json!({})), &claims, &volumes), Work::default());

    claims[0]["spec"]["resources"]["requests"]["storage"] = "1Gi".into();
    assert!(is_worth_a_look(&claims[0]));
    let expand = only_order(local_work(class(json!({})), &claims, &volumes));
    assert_eq!(expand.request, Request::Expand { at: location(), bytes: 1 << 30 });
    let [VolumeAction::PatchStatus(_, pending), VolumeAction::Warn(..)] =
        &expand.follow_up(Ok(Reply::InUse), "now")[..]
    else {
        panic!()
    };
    claims[0]["status"]["conditions"] = pending["status"]["conditions"].clone();
    let expand = only_order(local_work(class(json!({})), &claims, &volumes));
    assert_eq!(expand.follow_up(Ok(Reply::InUse), "later"), []);
    let larger = json!({"spec": {"capacity": {"storage": "1Gi"}}});
    assert_eq!(expand.follow_up(Ok(Reply::Done), "now"), [VolumeAction::Patch(volumes[0].clone(), larger)]);

    volumes[0]["spec"]["capacity"]["storage"] = "1Gi".into();
    let expand = only_order(local_work(class(json!({})), &claims, &volumes));
    let finished = json!({"status": {"capacity": {"storage": "1Gi"}, "conditions": []}});
    assert_eq!(expand.follow_up(Ok(Reply::Done), "now"), [VolumeAction::PatchStatus(claims[0].clone(), finished)]);

    volumes[0]["metadata"]["annotations"] = json!({"pv.kubernetes.io/provisioned-by": "csi.example.com"});
    assert_eq!(local_work(class(json!({})), &claims, &volumes), Work::default());
}

#[test]
fn the_claims_and_volumes_of_other_provisioners_are_not_worth_a_look() {
    let of = |provisioner: &str| {
        let claim = json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": provisioner}}});
        let released = json!({
            "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": provisioner}},
            "spec": {"persistentVolumeReclaimPolicy": "Delete"},
            "status": {"phase": "Released"},
        });
        [claim, released].map(|object| is_worth_a_look(&object))
    };
    assert_eq!((of("evenkeel/local"), of("csi.example.com")), ([true; 2], [false; 2]));
    assert!(is_worth_a_look(&json!({"spec": {"local": {"path": "/srv"}}})));
    assert!(is_worth_a_look(&released(json!({}), "Bound")[0]));
}
