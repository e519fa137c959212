//! The labels and taints that we manage on a Node, and how they are told from those of others.

use std::collections::BTreeMap;

use evenkeel_api::{
    membership::{JOINING_TAINT, Member, Role},
    node_object::Marks,
};
use evenkeel_config::{Taint, TaintEffect};
use serde_json::{Map, Value, json};

use super::kubelet_may_set;
use crate::kubernetes::views::{self, Node};

pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

pub(super) struct DesiredMarks {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

impl DesiredMarks {
    pub fn of(member: &Member) -> Self {
        let mut labels = member.profile.labels.clone();
        let mut taints = member.profile.taints.clone();
        if member.role == Role::Controller {
            labels.entry(CONTROL_PLANE_LABEL.into()).or_default();
        }
        // An abandoned join never used up its token, and must not attract pods on its way out.
        if member.phase.is_joining() || member.token.is_some() {
            taints.push(joining_taint());
        }
        Self { labels, taints }
    }
}

fn joining_taint() -> Taint {
    Taint { key: JOINING_TAINT.into(), value: None, effect: TaintEffect::NoSchedule }
}

/// The marks to store before the Node is created or patched.
///
/// A worker gains only what is not there yet. Otherwise it could shed an administrator's taint, by adding it to its
/// config and then removing it. A mark is dropped only when its label or taint is gone, so that an interruption leaves
/// none of ours on the Node unrecorded.
pub fn claim(node: Option<&Node>, member: &Member, marks: &Marks) -> Marks {
    let profile = &member.profile;
    let is_trusted = member.role == Role::Controller;
    let has_label = |key: &str| node.is_some_and(|node| node.metadata.labels.contains_key(key));
    let has_taint = |id: &str| node.is_some_and(|node| node.spec.taints.iter().any(|taint| taint.id() == id));
    let new_labels = profile.labels.keys().filter(|key| is_trusted || kubelet_may_set(key) || !has_label(key));
    let configured_taints = profile.taints.iter().map(|taint| views::Taint::from(taint).id());
    let new_taints = configured_taints.filter(|id| is_trusted || !has_taint(id));
    Marks {
        labels: marks.labels.iter().filter(|key| has_label(key)).chain(new_labels).cloned().collect(),
        taints: marks.taints.iter().filter(|id| has_taint(id)).cloned().chain(new_taints).collect(),
    }
}

/// The merge patch that gives the Node our labels, taints and pod subnets, unless it has them.
pub fn patch(node: &Node, member: &Member, marks: &Marks) -> Option<Value> {
    let desired = DesiredMarks::of(member);
    let mut our_labels: Vec<&str> = marks.labels.iter().map(String::as_str).collect();
    if member.role == Role::Controller {
        our_labels.push(CONTROL_PLANE_LABEL);
    }
    let mut labels = Map::new();
    for key in our_labels {
        if node.metadata.labels.get(key) != desired.labels.get(key) {
            labels.insert(key.into(), json!(desired.labels.get(key)));
        }
    }

    let is_ours = |taint: &views::Taint| taint.key == JOINING_TAINT || marks.taints.contains(&taint.id());
    let desired_taints: Vec<_> = desired.taints.iter().map(views::Taint::from).filter(is_ours).collect();
    let (found_taints, other_taints): (Vec<_>, Vec<_>) = node.spec.taints.iter().cloned().partition(is_ours);
    let values_by_id = |taints: &[views::Taint]| -> BTreeMap<_, _> {
        taints.iter().map(|taint| (taint.id(), taint.value.clone())).collect()
    };
    let mut spec = Map::new();
    if values_by_id(&found_taints) != values_by_id(&desired_taints) {
        spec.insert("taints".into(), json!([other_taints, desired_taints].concat()));
    }
    // A kubelet that created its own Node leaves this open until the controller manager fills it in.
    if node.spec.pod_cidr.is_none() {
        spec.insert("podCIDR".into(), json!(member.pod_subnet));
        spec.insert("podCIDRs".into(), json!(member.pod_subnets()));
    }
    if labels.is_empty() && spec.is_empty() {
        return None;
    }
    // The list of taints is replaced whole, so the version keeps us from undoing a change that we have not seen.
    Some(json!({"metadata": {"resourceVersion": node.metadata.resource_version, "labels": labels}, "spec": spec}))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Phase;

    use super::*;
    use crate::{
        kubernetes::{
            node_object::{Registration, new_node, taint},
            views::tests::view,
        },
        membership::admission::tests::member,
    };

    fn no_schedule(key: &str) -> Taint {
        Taint { key: key.into(), ..joining_taint() }
    }

    /// Does what a controller and the API server do, and checks that one patch is enough.
    fn converge(node: &mut Value, member: &Member, marks: &mut Marks) {
        *marks = claim(view::<Option<Node>>(node).as_ref(), member, marks);
        if node.is_null() {
            *node = new_node(member, &Registration::default());
        } else if let Some(patch) = patch(&view(node), member, marks) {
            let labels = node["metadata"]["labels"].as_object_mut().unwrap();
            labels.extend(patch["metadata"]["labels"].as_object().unwrap().clone());
            labels.retain(|_, value| !value.is_null());
            node["spec"].as_object_mut().unwrap().extend(patch["spec"].as_object().unwrap().clone());
        }
        *marks = claim(view::<Option<Node>>(node).as_ref(), member, marks);
        assert_eq!(patch(&view(node), member, marks), None);
    }

    #[test]
    fn only_our_own_labels_and_taints_come_and_go() {
        let mut worker = member(2, Role::Worker, Phase::Admitted);
        let mut node = Value::Null;
        let mut marks = Marks::default();
        worker.profile.labels = [("zone".into(), "a".into())].into();
        worker.profile.taints = vec![no_schedule("edge")];
        converge(&mut node, &worker, &mut marks);
        assert_eq!(node["metadata"]["labels"], json!({"zone": "a"}));
        assert_eq!(node["spec"]["taints"], json!([taint(&no_schedule("edge")), taint(&joining_taint())]));

        let foreign = json!({"key": "other", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"});
        node["spec"]["taints"].as_array_mut().unwrap().push(foreign.clone());
        node["metadata"]["labels"]["x"] = "y".into();
        converge(&mut node, &member(2, Role::Worker, Phase::Member), &mut marks);
        assert_eq!((&node["metadata"]["labels"], &node["spec"]["taints"]), (&json!({"x": "y"}), &json!([foreign])));
        assert_eq!(marks, Marks::default());
    }

    #[test]
    fn a_worker_cannot_take_over_what_an_administrator_set_and_a_controller_can() {
        let label = "node-role.kubernetes.io/quarantine";
        for role in [Role::Worker, Role::Controller] {
            let plain = member(2, role, Phase::Member);
            let mut wanting = plain.clone();
            let mut marks = Marks::default();
            wanting.profile.labels.insert(label.into(), "no".into());
            wanting.profile.taints.push(no_schedule("quarantine"));
            let taints = json!([{"key": "quarantine", "value": "yes", "effect": "NoSchedule"}]);
            let mut node = json!({"metadata": {"labels": {label: "yes"}}, "spec": {"taints": taints}});
            converge(&mut node, &wanting, &mut marks);
            converge(&mut node, &plain, &mut marks);
            let expected = match role {
                Role::Worker => [json!({label: "yes"}), taints],
                Role::Controller => [json!({CONTROL_PLANE_LABEL: ""}), json!([])],
            };
            assert_eq!([node["metadata"]["labels"].clone(), node["spec"]["taints"].clone()], expected);
            assert_eq!(node["spec"]["podCIDR"], "10.244.1.0/24");
        }
    }
}
