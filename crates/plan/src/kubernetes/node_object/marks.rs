//! The labels and taints that we keep on a Node, and how they are told from those of others.

use std::collections::BTreeMap;

use evenkeel_api::{
    membership::{JOINING_TAINT, Member, Role},
    node_object::Marks,
};
use evenkeel_config::{Taint, TaintEffect};
use serde_json::{Map, Value, json};

use super::{kubelet_may_set, taint, taint_id};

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
        // A join that was given up never spent its token, and must not attract pods on its way out.
        if member.phase.is_joining() || member.token.is_some() {
            taints.push(joining_taint());
        }
        Self { labels, taints }
    }
}

fn joining_taint() -> Taint {
    Taint { key: JOINING_TAINT.into(), value: None, effect: TaintEffect::NoSchedule }
}

fn taints_on(node: &Value) -> &[Value] {
    node["spec"]["taints"].as_array().map_or(&[], Vec::as_slice)
}

/// The marks to store before `node` is made or patched. `node` is null if there is none.
///
/// A worker gains only what is not there yet. Otherwise it could shed an administrator's taint, by wanting it and
/// then wanting it no more. A mark is dropped only when its label or taint is gone, so an interruption strands none.
pub fn claim(node: &Value, member: &Member, marks: &Marks) -> Marks {
    let profile = &member.profile;
    let is_trusted = member.role == Role::Controller;
    let has_label = |key: &str| !node["metadata"]["labels"][key].is_null();
    let has_taint = |id: &str| taints_on(node).iter().any(|taint| taint_id(taint) == id);
    let new_labels = profile.labels.keys().filter(|key| is_trusted || kubelet_may_set(key) || !has_label(key));
    let new_taints = profile.taints.iter().map(|own| taint_id(&taint(own))).filter(|id| is_trusted || !has_taint(id));
    Marks {
        labels: marks.labels.iter().filter(|key| has_label(key)).chain(new_labels).cloned().collect(),
        taints: marks.taints.iter().filter(|id| has_taint(id)).cloned().chain(new_taints).collect(),
    }
}

/// The merge patch that puts the Node right, unless it is.
pub fn patch(node: &Value, member: &Member, marks: &Marks) -> Option<Value> {
    let wanted = DesiredMarks::of(member);
    let found_labels = &node["metadata"]["labels"];
    let role_label = (member.role == Role::Controller).then_some(CONTROL_PLANE_LABEL);
    let our_labels = marks.labels.iter().map(String::as_str).chain(role_label);
    let labels = our_labels.map(|key| (key.to_owned(), json!(wanted.labels.get(key))));
    let labels: Map<_, _> = labels.filter(|(key, value)| found_labels[key] != *value).collect();

    let is_ours = |taint: &Value| taint["key"] == JOINING_TAINT || marks.taints.contains(&taint_id(taint));
    let ours: Vec<_> = wanted.taints.iter().map(taint).filter(is_ours).collect();
    let (found, others): (Vec<_>, Vec<_>) = taints_on(node).iter().partition(|taint| is_ours(taint));
    let values = |taints: &[&Value]| -> BTreeMap<_, _> {
        taints.iter().map(|taint| (taint_id(taint), taint["value"].clone())).collect()
    };
    let ours: Vec<_> = ours.iter().collect();
    let mut spec = Map::new();
    if values(&found) != values(&ours) {
        spec.insert("taints".into(), json!([others, ours].concat()));
    }
    // A kubelet that made its own Node leaves this open until the controller manager fills it in.
    if node["spec"]["podCIDR"].is_null() {
        spec.insert("podCIDR".into(), json!(member.pod_subnet));
    }
    // The list of taints is replaced whole, so the version keeps us from undoing a change that we have not seen.
    let metadata = json!({"resourceVersion": node["metadata"]["resourceVersion"], "labels": labels});
    (!labels.is_empty() || !spec.is_empty()).then(|| json!({"metadata": metadata, "spec": spec}))
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::Phase;

    use super::*;
    use crate::{
        kubernetes::node_object::{Registration, new_node},
        membership::admission::tests::member,
    };

    fn no_schedule(key: &str) -> Taint {
        Taint { key: key.into(), ..joining_taint() }
    }

    /// Does what a controller and the API server do, and checks that one patch is enough.
    fn converge(node: &mut Value, member: &Member, marks: &mut Marks) {
        *marks = claim(node, member, marks);
        if node.is_null() {
            *node = new_node(member, &Registration::default());
        } else if let Some(patch) = patch(node, member, marks) {
            let labels = node["metadata"]["labels"].as_object_mut().unwrap();
            labels.extend(patch["metadata"]["labels"].as_object().unwrap().clone());
            labels.retain(|_, value| !value.is_null());
            node["spec"].as_object_mut().unwrap().extend(patch["spec"].as_object().unwrap().clone());
        }
        *marks = claim(node, member, marks);
        assert_eq!(patch(node, member, marks), None);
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

        let foreign = json!({"key": "other", "effect": "NoExecute"});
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
