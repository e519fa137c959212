//! A RuntimeClass for each further runtime that some node has.

use evenkeel_api::membership::Member;
use serde_json::{Value, json};

use super::stamp;
use crate::host::containerd::{RUNTIMES, Runtime};

/// They are created if they are missing, and never changed or deleted: NVIDIA's operator and others make classes of the
/// same names, and pods that name a class should wait for a node while there is none.
pub fn wanted<'a>(members: impl Iterator<Item = &'a Member> + Clone) -> Vec<Value> {
    let is_present = |runtime: &&Runtime| {
        let label = runtime.label();
        members.clone().any(|member| member.profile.labels.contains_key(&label))
    };
    RUNTIMES.iter().filter(is_present).map(class).collect()
}

fn class(runtime: &Runtime) -> Value {
    let mut class = json!({
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": runtime.handler},
        "handler": runtime.handler,
        "scheduling": {"nodeSelector": {runtime.label(): "true"}},
    });
    stamp(&mut class);
    class
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::{Phase, Role};

    use super::*;
    use crate::membership::admission::tests::member;

    #[test]
    fn a_class_exists_once_a_node_has_its_runtime_and_selects_only_such_nodes() {
        let mut members = [member(1, Role::Controller, Phase::Member), member(2, Role::Worker, Phase::Member)];
        assert!(wanted(members.iter()).is_empty());
        members[1].profile.labels.insert("evenkeel/runtime-crun".into(), "true".into());
        let classes = wanted(members.iter());
        assert_eq!(Vec::from_iter(classes.iter().map(|class| class["handler"].clone())), ["crun"]);
        assert_eq!(classes[0]["scheduling"], json!({"nodeSelector": {"evenkeel/runtime-crun": "true"}}));
    }
}
