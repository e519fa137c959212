//! Replaces a Node by one with a second pod subnet, because a Node's subnets cannot be edited.
//!
//! Each step follows from the member and the Node as they are now, so any leader can carry on after any of them.

use evenkeel_api::membership::Member;
use serde_json::{Value, json};

use super::internal_ips;
use crate::network::peers::REREGISTERING;

/// The old Node's UID. It tells the new Node from one that a kubelet has made, whatever has been edited since.
const REPLACES: &str = "evenkeel/replaces";

#[derive(Clone, Debug, PartialEq)]
pub enum ReplacementStep {
    /// Store this as the member's saved Node, together with its second subnet if it has none yet.
    Save(Option<Value>),
    /// Apply this merge patch, so that the Node goes at once when it is deleted.
    Prepare(Value),
    /// Delete the Node if it is still as it was read, and if the API would accept this one in its place.
    Delete(Value),
    /// Once this is created, the replacement is done.
    Create(Value),
    Done,
}

pub fn next_step(member: &Member, found: Option<&Value>) -> ReplacementStep {
    let Some(saved) = member.rollout_progress.saved_node.as_deref() else {
        // A Node that someone else has deleted is created as any missing one is.
        if found.is_none() && member.secondary_pod_subnet.is_some() {
            return ReplacementStep::Done;
        }
        return ReplacementStep::Save(found.map(|found| copy_to_save(found, &Value::Null)));
    };
    let new = new_node(saved, member);
    let Some(found) = found else { return ReplacementStep::Create(new) };
    let metadata = &found["metadata"];
    if metadata["uid"] == saved["metadata"]["uid"] {
        let copy = copy_to_save(found, saved);
        if copy != *saved {
            return ReplacementStep::Save(Some(copy));
        }
    } else if metadata["annotations"][REPLACES] == saved["metadata"]["uid"] {
        return ReplacementStep::Done;
    }
    // This is the old Node, or one that a kubelet has made while there was none.
    if metadata["finalizers"].is_null() && !metadata["annotations"][REREGISTERING].is_null() {
        return ReplacementStep::Delete(new);
    }
    ReplacementStep::Prepare(json!({
        "metadata": {
            "resourceVersion": metadata["resourceVersion"],
            "annotations": {REREGISTERING: "true"},
            "finalizers": null,
        },
    }))
}

/// The status is kept too: it says which volumes are attached and in use, and has the extended resources.
///
/// The finalizers of the `earlier` copy stay, as [`ReplacementStep::Prepare`] takes them off the Node.
fn copy_to_save(found: &Value, earlier: &Value) -> Value {
    let mut copy = json!({"apiVersion": "v1", "kind": "Node", "spec": found["spec"], "status": found["status"]});
    for key in ["name", "uid", "labels", "annotations", "ownerReferences"] {
        copy["metadata"][key] = found["metadata"][key].clone();
    }
    let mut finalizers = items(&earlier["metadata"]["finalizers"]);
    for finalizer in items(&found["metadata"]["finalizers"]) {
        if !finalizers.contains(&finalizer) {
            finalizers.push(finalizer);
        }
    }
    copy["metadata"]["finalizers"] = finalizers.into();
    remove(&mut copy["metadata"]["annotations"], REREGISTERING);
    // The list is most of a Node, and the kubelet reports it again.
    remove(&mut copy["status"], "images");
    copy
}

fn new_node(saved: &Value, member: &Member) -> Value {
    let mut node = saved.clone();
    remove(&mut node["metadata"], "uid");
    node["metadata"]["annotations"][REPLACES] = saved["metadata"]["uid"].clone();
    node["spec"]["podCIDR"] = json!(member.pod_subnet);
    node["spec"]["podCIDRs"] = json!(member.pod_subnets());
    let mut addresses = items(&node["status"]["addresses"]);
    for address in internal_ips(member) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    node["status"]["addresses"] = addresses.into();
    node
}

fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap_or_default()
}

/// An object that is left empty becomes null, as the API server leaves it out.
fn remove(object: &mut Value, key: &str) {
    if let Some(map) = object.as_object_mut() {
        map.remove(key);
        if map.is_empty() {
            *object = Value::Null;
        }
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::membership::{Phase, Role};

    use super::*;
    use crate::membership::admission::tests::member;

    const SUBNETS: [&str; 2] = ["10.244.1.0/24", "fd00:244:0:1::/64"];

    /// A member's entry, and its Node as the API server would keep it.
    struct World {
        member: Member,
        node: Option<Value>,
        created: usize,
    }

    fn old_node() -> Value {
        json!({
            "metadata": {
                "name": "n2",
                "uid": "old",
                "resourceVersion": "1",
                "labels": {"kubernetes.io/hostname": "n2", "node-role.kubernetes.io/edge": ""},
                "annotations": {"note": "kept"},
                "finalizers": ["example.com/guard"],
            },
            "spec": {
                "podCIDR": SUBNETS[0],
                "podCIDRs": [SUBNETS[0]],
                "providerID": "metal://7",
                "unschedulable": true,
                "taints": [{"key": "gpu", "effect": "NoSchedule"}],
            },
            "status": {
                "addresses": [{"type": "InternalIP", "address": "192.0.2.2"}],
                "capacity": {"example.com/dongle": "2"},
                "volumesAttached": [{"name": "disk", "devicePath": ""}],
                "volumesInUse": ["disk"],
                "images": [{"names": ["a"]}],
            },
        })
    }

    impl World {
        fn new() -> Self {
            let mut member = member(2, Role::Worker, Phase::Member);
            member.identity.secondary_address = "2001:db8::2".parse().ok();
            Self { member, node: Some(old_node()), created: 0 }
        }

        /// Takes one step, and remembers nothing of it, as if the power were cut after each. Returns whether it is done.
        fn step(&mut self) -> bool {
            match next_step(&self.member, self.node.as_ref()) {
                ReplacementStep::Save(copy) => {
                    self.member.secondary_pod_subnet = SUBNETS[1].parse().ok();
                    self.member.rollout_progress.saved_node = copy.map(Box::new);
                }
                ReplacementStep::Prepare(patch) => {
                    let metadata = &mut self.node.as_mut().unwrap()["metadata"];
                    metadata["finalizers"] = patch["metadata"]["finalizers"].clone();
                    metadata["annotations"][REREGISTERING] = patch["metadata"]["annotations"][REREGISTERING].clone();
                }
                ReplacementStep::Delete(_) => self.node = None,
                ReplacementStep::Create(mut node) => {
                    assert!(self.node.is_none() && node["metadata"]["uid"].is_null());
                    self.created += 1;
                    node["metadata"]["uid"] = "new".into();
                    self.node = Some(node);
                }
                ReplacementStep::Done => return true,
            }
            false
        }

        #[track_caller]
        fn finish(&mut self) -> Option<Value> {
            assert!((0..10).any(|_| self.step()), "it never ends");
            self.node.clone()
        }
    }

    #[test]
    fn the_new_node_has_both_subnets_and_all_that_the_old_one_had() {
        let mut world = World::new();
        let new = world.finish().unwrap();
        let mut old = old_node();
        old["metadata"]["annotations"][REPLACES] = "old".into();
        for key in ["name", "labels", "annotations", "finalizers"] {
            assert_eq!(new["metadata"][key], old["metadata"][key], "{key}");
        }
        old["spec"]["podCIDRs"] = json!(SUBNETS);
        remove(&mut old["status"], "images");
        old["status"]["addresses"]
            .as_array_mut()
            .unwrap()
            .push(json!({"type": "InternalIP", "address": "2001:db8::2"}));
        assert_eq!((&new["spec"], &new["status"], world.created), (&old["spec"], &old["status"], 1));
    }

    #[test]
    fn a_change_at_any_step_before_the_deletion_is_kept() {
        for steps in 0..3 {
            let mut world = World::new();
            assert!(!(0..steps).any(|_| world.step()));
            world.node.as_mut().unwrap()["metadata"]["labels"]["late"] = "yes".into();
            let new = world.finish().unwrap();
            assert_eq!(new["metadata"]["labels"]["late"], "yes", "after {steps} steps");
            assert_eq!(new["metadata"]["finalizers"], json!(["example.com/guard"]));
        }
    }

    #[test]
    fn a_new_node_that_is_edited_before_the_next_step_stays() {
        let mut world = World::new();
        while world.created == 0 {
            world.step();
        }
        world.node.as_mut().unwrap()["metadata"]["annotations"]["note"] = "edited".into();
        let edited = world.node.clone();
        assert_eq!((world.finish(), world.created), (edited, 1));
    }

    #[test]
    fn a_node_that_the_kubelet_has_made_in_between_is_replaced_even_if_it_has_the_right_subnets() {
        let mut world = World::new();
        while world.node.is_some() {
            world.step();
        }
        let labels = json!({"kubernetes.io/hostname": "n2"});
        world.node = Some(json!({"metadata": {"uid": "kubelet", "labels": labels}, "spec": {"podCIDRs": SUBNETS}}));
        assert_eq!(world.finish(), World::new().finish());
    }

    #[test]
    fn a_node_that_is_missing_from_the_start_only_gets_its_subnet() {
        let mut world = World { node: None, ..World::new() };
        assert_eq!(world.finish(), None);
        assert!(world.member.secondary_pod_subnet.is_some());
    }
}
