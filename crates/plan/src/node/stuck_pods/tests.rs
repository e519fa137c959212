use serde_json::{Value, json};

use super::*;
use crate::kubernetes::views::tests::view;

const NO_NETNS: &str = "failed to create network namespace for sandbox failed to setup netns: operation not permitted";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn pod(name: &str, status: Value) -> Pod {
    view(&json!({"metadata": {"name": name, "namespace": "ns", "uid": format!("uid-{name}")}, "status": status}))
}

fn deleted(name: &str, grace: u64) -> Pod {
    let mut pod = pod(name, json!({"phase": "Running"}));
    pod.metadata.deletion_timestamp = Some("2027-01-01T00:00:00Z".into());
    pod.metadata.deletion_grace_period_seconds = Some(grace);
    pod
}

fn without_sandbox() -> Pod {
    pod("a", json!({"phase": "Pending", "conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]}))
}

fn waiting(pods: impl IntoIterator<Item = Pod>) -> WaitingPods {
    let mut waiting = WaitingPods::default();
    for pod in pods {
        waiting.update(pod, Duration::ZERO);
    }
    waiting
}

/// These three are in the form that kubelet 1.34 logs.
fn sync_error(error: &str) -> String {
    format!(
        "E0104 10:57:23.299177 282 pod_workers.go:1324] \"Error syncing pod, skipping\" err=\"{error}\" pod=\"ns/a\" podUID=\"uid-a\"\n"
    )
}

fn sandbox_error(cause: &str) -> String {
    let id = "a6".repeat(32);
    let cause = cause.replace("for sandbox", &format!(r#"for sandbox \\\"{id}\\\":"#));
    sync_error(&format!(
        r#"failed to \"CreatePodSandbox\" for \"a_ns(uid-a)\" with CreatePodSandboxError: \"rpc error: code = Unknown desc = {cause}\""#
    ))
}

fn volume_error(operation: &str, cause: &str) -> String {
    format!(
        r#"E0104 10:57:59.790060 125 nestedpendingoperations.go:348] Operation for "{{podName:uid-a}}" failed. No retries permitted until 2027-01-04 (durationBeforeRetry 16s). Error: {operation} failed for volume "v" (UniqueName: "kubernetes.io/configmap/uid-a-v") pod "a" (UID: "uid-a") : {cause}"#
    ) + "\n"
}

#[test]
fn a_pod_is_stuck_only_after_its_grace_period_and_until_it_is_gone() {
    let mut pods = waiting([deleted("a", 600)]);
    let before_the_deletion = sync_error(r#"failed to \"StartContainer\" for \"c\" with CrashLoopBackOff"#);
    assert!(!pods.any_is_overdue(seconds(619)));
    let fault = pods.judge(&before_the_deletion, seconds(621)).fault.unwrap();
    assert_eq!(fault, "the pod ns/a is stuck in Terminating: the kubelet has not stopped it");
    let log = volume_error("UnmountVolume.TearDown", "busy") + &sync_error("mounted volumes=[v]: timed out");
    let fault = pods.judge(&log, seconds(621)).fault.unwrap();
    assert_eq!(fault, "the pod ns/a is stuck in Terminating: UnmountVolume.TearDown failed for volume v pod a : busy");
    pods.remove(&deleted("a", 0));
    assert_eq!(pods.judge(&log, seconds(621)), Findings::default());
}

#[test]
fn a_kubelet_that_ends_many_pods_at_once_gets_more_time() {
    let mut pods = waiting((0..110).map(|number| deleted(&number.to_string(), 1)));
    for number in 2..110 {
        pods.remove(&deleted(&number.to_string(), 0));
    }
    assert_eq!(pods.judge("", seconds(120)).fault, None);
    assert!(pods.judge("", seconds(131)).fault.unwrap().ends_with("(and 1 more like it)"));
}

#[test]
fn a_finalizer_is_the_users_matter_once_the_kubelet_is_done() {
    let with_grace = |grace| {
        let mut pod = deleted("a", grace);
        pod.metadata.finalizers.push("example.com/hold".into());
        waiting([pod]).judge("", seconds(100))
    };
    let warning = "the pod ns/a stays Terminating until its finalizers are removed: example.com/hold";
    assert_eq!(with_grace(0), Findings { fault: None, warnings: vec![warning.into()] });
    assert!(with_grace(30).fault.is_some());
}

#[test]
fn a_pod_is_unknown_only_while_it_should_run_and_nothing_of_it_does() {
    let lost = json!({"state": {"terminated": {"reason": "Unknown"}}});
    let log = volume_error("MountVolume.SetUp", r#"configmap "gone" not found"#);
    let fault = |phase, containers| {
        waiting([pod("a", json!({"phase": phase, "containerStatuses": containers}))]).judge(&log, seconds(20)).fault
    };
    let expected =
        "the pod ns/a is stuck in Unknown: MountVolume.SetUp failed for volume v pod a : configmap gone not found";
    assert_eq!(fault("Running", json!([lost])).unwrap(), expected);
    assert_eq!(fault("Failed", json!([lost])), None);
    assert_eq!(fault("Running", json!([lost, {"state": {"running": {}}}])), None);
}

#[test]
fn a_pod_that_waits_for_its_init_container_after_a_boot_is_not_stuck() {
    let status = json!({
        "conditions": [{"type": "PodReadyToStartContainers", "status": "True"}],
        "initContainerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}],
        "containerStatuses": [{"state": {"terminated": {"reason": "Unknown"}}}],
    });
    assert!(!waiting([pod("a", status)]).any_is_overdue(seconds(100)));
}

#[test]
fn a_log_in_json_gives_causes_too() {
    let error = r#"failed to "CreatePodSandbox": rpc error: desc = no network"#;
    let line = json!({"msg": "Error syncing pod, skipping", "podUID": "uid-a", "err": error});
    let fault = waiting([without_sandbox()]).judge(&format!("{line}\n{line}\n"), seconds(20)).fault;
    assert_eq!(fault.unwrap(), "the pod ns/a cannot get a sandbox: no network");
}

#[test]
fn a_sandbox_counts_while_it_keeps_failing() {
    let mut pods = waiting([without_sandbox()]);
    let once = sandbox_error(NO_NETNS);
    assert_eq!(pods.judge(&once, seconds(20)).fault, None);
    let twice = once.repeat(2);
    assert_eq!(
        pods.judge(&twice, seconds(24)).fault.unwrap(),
        format!("the pod ns/a cannot get a sandbox: {NO_NETNS}")
    );
    assert_eq!(pods.judge(&twice, seconds(80)).fault, None, "it has its sandbox, and a large image");
}

#[test]
fn a_pod_that_no_node_could_start_is_no_fault_of_this_one() {
    let of = |pod, error: String| {
        let findings = waiting([pod]).judge(&error.repeat(2), seconds(100));
        (findings.fault.is_some(), findings.warnings.len())
    };
    assert_eq!(of(without_sandbox(), volume_error("MountVolume.SetUp", "not found")), (false, 0));
    assert_eq!(of(without_sandbox(), sandbox_error("open /proc/sys/net/foo: no such file")), (false, 1));
    assert_eq!(of(without_sandbox(), sandbox_error("failed to setup network: open /proc/sys/net/foo")), (true, 0));
    let mut with_class = without_sandbox();
    with_class.spec.runtime_class_name = Some("kata".into());
    assert_eq!(of(with_class, sandbox_error("no runtime for kata is configured")), (false, 1));
}
