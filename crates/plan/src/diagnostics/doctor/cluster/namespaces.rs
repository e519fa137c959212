//! Namespaces that are stuck in Terminating.

use super::{ClusterObjects, views::Namespace};
use crate::diagnostics::doctor::{Kind, NodeSymptom, Topic, failure, warning};

/// In seconds: twice the time that pods get to end by default.
const DELETED_WITHIN: i64 = 60;
const CLEAR_FINALIZERS: &str = r#"--type merge -p '{"metadata":{"finalizers":null}}'"#;

pub(super) fn judge(objects: &ClusterObjects) -> Vec<NodeSymptom> {
    let is_overdue =
        |namespace: &&Namespace| objects.age(namespace.metadata.deletion_timestamp.as_deref()) > DELETED_WITHIN;
    objects.namespaces.iter().filter(is_overdue).map(|namespace| stuck(namespace).of(Kind::Namespace)).collect()
}

fn stuck(Namespace { metadata, spec, status }: &Namespace) -> NodeSymptom {
    let name = &metadata.name;
    let cause = |why: &str| format!("the namespace {name} is stuck in Terminating: {why}");
    let describe = format!("`evenkeel kubectl describe namespace {name}` has more");
    let errors = ["NamespaceDeletionDiscoveryFailure", "NamespaceDeletionContentFailure"];
    if let Some(why) = errors.into_iter().find_map(|kind| status.message(kind, "True")) {
        return failure(Topic::Cluster, cause(why), describe);
    }
    let content = status.message("NamespaceContentRemaining", "True");
    let resources = remaining_resources(content.unwrap_or_default());
    let list = format!("`evenkeel kubectl -n {name} get {resources}` lists what is left");
    let start = "start the controller that has set the finalizer; if it is gone for good,";
    if let Some(why) = status.message("NamespaceFinalizersRemaining", "True") {
        let fix = format!("{list}; {start} `evenkeel kubectl -n {name} patch KIND NAME {CLEAR_FINALIZERS}`");
        return failure(Topic::Cluster, cause(why), fix);
    }
    // A pod may have a longer grace period.
    if let Some(why) = content {
        return warning(Topic::Cluster, format!("the namespace {name} is still Terminating: {why}"), list);
    }
    if let Some(finalizer) = metadata.finalizers.first() {
        let fix = format!("{start} `evenkeel kubectl patch namespace {name} {CLEAR_FINALIZERS}`");
        return failure(Topic::Cluster, cause(&format!("it has the finalizer {finalizer}")), fix);
    }
    match spec.finalizers.iter().find(|finalizer| *finalizer != "kubernetes") {
        Some(finalizer) => {
            let object = format!(r#"{{"apiVersion":"v1","kind":"Namespace","metadata":{{"name":"{name}"}}}}"#);
            let finalize = format!("evenkeel kubectl replace --raw /api/v1/namespaces/{name}/finalize -f -");
            let fix = format!("{start} `echo '{object}' | {finalize}`");
            failure(Topic::Cluster, cause(&format!("its spec has the finalizer {finalizer}")), fix)
        }
        None => warning(Topic::Cluster, format!("the namespace {name} is still Terminating"), describe),
    }
}

/// The message ends like "remaining: pods. has 2 resource instances, jobs.batch has 1 resource instances".
fn remaining_resources(message: &str) -> String {
    let entries = message.split_once(": ").map_or("", |(_, entries)| entries).split(", ");
    let names = entries.filter_map(|entry| Some(entry.split_once(" has ")?.0.trim_end_matches('.')));
    Some(Vec::from_iter(names).join(",")).filter(|names| !names.is_empty()).unwrap_or("all".into())
}
