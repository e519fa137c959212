//! What `doctor` asks the API server to create in a dry run. Only admission itself can tell what it refuses.

use serde::Deserialize;
use serde_json::{Value, json};

use super::views::Namespace;
use crate::kubernetes::{
    objects::NAMESPACE,
    views::{Condition, Metadata},
};

/// Each kind that makes pods: its API version, and its controller's service account.
pub const WORKLOADS: [(&str, &str, &str); 5] = [
    ("ReplicaSet", "apps/v1", "replicaset-controller"),
    ("StatefulSet", "apps/v1", "statefulset-controller"),
    ("DaemonSet", "apps/v1", "daemon-set-controller"),
    ("Job", "batch/v1", "job-controller"),
    ("ReplicationController", "v1", "replication-controller"),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// What a verification creates.
    Probe,
    /// A pod that this workload lacks.
    Workload(String),
    Namespace,
    /// A pod that nobody has asked for, in this namespace. A policy may well be meant to refuse it.
    PlainPod(String),
}

pub struct DryRun {
    pub subject: Subject,
    pub object: Value,
    /// The user who makes the real one. Absent: an administrator.
    pub user: Option<String>,
}

pub struct Refusal {
    pub subject: Subject,
    pub namespace: String,
    pub code: u16,
    pub message: String,
}

#[derive(Default, Deserialize)]
pub struct Workload {
    metadata: Metadata,
    spec: WorkloadSpec,
    status: WorkloadStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WorkloadSpec {
    replicas: u64,
    suspend: bool,
    template: Value,
    volume_claim_templates: Vec<ClaimTemplate>,
}

#[derive(Deserialize)]
struct ClaimTemplate {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WorkloadStatus {
    replicas: u64,
    desired_number_scheduled: u64,
    current_number_scheduled: u64,
    active: u64,
    conditions: Vec<Condition>,
}

/// The next pod of a workload of this kind, if it lacks one.
pub fn of_workload(kind: &str, Workload { metadata, spec, status }: &Workload) -> Option<DryRun> {
    let lacks_pods = match kind {
        "Job" => status.active == 0 && !spec.suspend && status.conditions.iter().all(|found| found.status != "True"),
        "DaemonSet" => status.current_number_scheduled < status.desired_number_scheduled,
        _ => status.replicas < spec.replicas,
    };
    if !lacks_pods || metadata.is_being_deleted() {
        return None;
    }
    let subject = Subject::Workload(format!("the {kind} {}", metadata.full_name()));
    let mut run = pod_of(kind, metadata, &spec.template, subject)?;
    // A StatefulSet adds a volume for each of these, in place of any of that name.
    let mut volumes = run.object["spec"]["volumes"].as_array().cloned().unwrap_or_default();
    for ClaimTemplate { metadata: Metadata { name, .. } } in &spec.volume_claim_templates {
        volumes.retain(|volume| volume["name"] != *name);
        volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    }
    run.object["spec"].as_object_mut()?.insert("volumes".into(), volumes.into());
    Some(run)
}

/// A policy can depend on a pod's owner, and on who creates it.
fn pod_of(kind: &str, owner: &Metadata, template: &Value, subject: Subject) -> Option<DryRun> {
    let (_, api_version, account) = WORKLOADS.iter().find(|(known, ..)| *known == kind)?;
    let reference =
        json!({"apiVersion": api_version, "kind": kind, "name": owner.name, "uid": owner.uid, "controller": true});
    let metadata = json!({
        "generateName": format!("{}-", owner.name),
        "namespace": owner.namespace,
        "labels": template["metadata"]["labels"],
        "annotations": template["metadata"]["annotations"],
        "ownerReferences": [reference],
    });
    let object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
    Some(DryRun { subject, object, user: Some(format!("system:serviceaccount:{NAMESPACE}:{account}")) })
}

/// All dry runs, with those first that matter most. `probe` is the verification's Job.
pub fn all(probe: Value, of_workloads: Vec<DryRun>, namespaces: &[Namespace]) -> Vec<DryRun> {
    let template = probe["spec"]["template"].clone();
    let job = Metadata {
        name: "evenkeel-probe".into(),
        namespace: Some(NAMESPACE.into()),
        uid: "dry-run".into(),
        ..Metadata::default()
    };
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "evenkeel-doctor-"}});
    let mut runs = Vec::from_iter(pod_of("Job", &job, &template, Subject::Probe));
    runs.push(DryRun { subject: Subject::Probe, object: probe, user: None });
    runs.push(DryRun { subject: Subject::Namespace, object: namespace, user: None });
    runs.extend(of_workloads);
    // The probe's container passes the strictest Pod Security level.
    let plain = json!({"spec": {"containers": template["spec"]["containers"]}});
    for Namespace { metadata, .. } in namespaces {
        if !metadata.is_being_deleted() && metadata.name != NAMESPACE {
            let owner = Metadata { namespace: Some(metadata.name.clone()), ..job.clone() };
            runs.extend(pod_of("Job", &owner, &plain, Subject::PlainPod(metadata.name.clone())));
        }
    }
    runs
}
