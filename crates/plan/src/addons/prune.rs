//! Pruning an add-on: which objects are deleted once it no longer has them, and in which order.
//!
//! Only objects in the add-on's inventory ([`Entry::objects`]) are ever pruned. [`after_upgrade`], [`after_rollback`]
//! and [`after_removal`] choose from it, and [`may_delete`] checks each live object just before it is deleted.
//! [`super::next_step::decide`] says when: an upgrade and a removal prune only once the config is confirmed.
//!
//! A protected object holds data, such as a claim, a Namespace or a CRD. It is pruned only if the add-on's `prune`
//! names its kind.

use std::{cmp::Reverse, collections::BTreeSet};

use evenkeel_config::ProtectedKind;

use super::{
    next_step::Entry,
    objects::{self, ObjectRef},
};
use crate::kubernetes::views::Metadata;

/// What only earlier releases had. The CRDs of a chart stay for as long as the chart does.
pub fn after_upgrade(entry: &Entry, current: &[ObjectRef]) -> Vec<ObjectRef> {
    let mut leftovers = leftovers(&entry.objects, current, &entry.prune);
    leftovers.retain(|object| !(entry.is_chart && object.is_crd()));
    leftovers
}

/// What only the failed manifests had. A rollback never prunes a protected object.
pub fn after_rollback(entry: &Entry, restored: &[ObjectRef]) -> Vec<ObjectRef> {
    leftovers(&entry.objects, restored, &BTreeSet::new())
}

/// What is left once the add-on is uninstalled. A Helm release that we never changed is the operator's.
pub fn after_removal(entry: &Entry) -> Vec<ObjectRef> {
    if entry.is_chart && !entry.has_release {
        return Vec::new();
    }
    leftovers(&entry.objects, &[], &entry.prune)
}

/// Whether the live object belongs to this add-on, and is not in use. `current_uids` are those of the objects that the
/// add-on has now, because two references, such as two API versions, can mean one object.
pub fn may_delete(addon: &str, object: &ObjectRef, live: &Metadata, current_uids: &BTreeSet<String>) -> bool {
    let is_ours = match objects::owner(live) {
        Some(owner) => owner == addon,
        // A CRD that Helm has installed has no owner annotation until its chart's first upgrade.
        None => object.is_crd(),
    };
    is_ours && !current_uids.contains(&live.uid)
}

/// Splits a list from this module into groups. Each must be gone before the next is deleted, because the next may hold
/// the controller that handles its finalizers.
pub fn groups(leftovers: &[ObjectRef]) -> Vec<&[ObjectRef]> {
    leftovers.chunk_by(|one, other| deletion_order(one) == deletion_order(other)).collect()
}

fn leftovers(
    inventory: &BTreeSet<ObjectRef>,
    current: &[ObjectRef],
    prunable: &BTreeSet<ProtectedKind>,
) -> Vec<ObjectRef> {
    let mut leftovers = Vec::new();
    for object in inventory {
        if !current.contains(object) && object.protected_kind().is_none_or(|kind| prunable.contains(&kind)) {
            leftovers.push(object.clone());
        }
    }
    leftovers.sort_by_key(deletion_order);
    leftovers
}

/// Custom resources go first, while their controller still runs. The rest goes in the reverse order of applying.
fn deletion_order(object: &ObjectRef) -> Reverse<u8> {
    let group = object.api_version.split_once('/').map_or("", |(group, _)| group);
    let is_custom_resource = group.contains('.') && !group.ends_with(".k8s.io");
    Reverse(if is_custom_resource { u8::MAX } else { object.apply_order() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(api_version: &str, kind: &str) -> ObjectRef {
        ObjectRef::of(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}}), "default")
    }

    fn crd() -> ObjectRef {
        object("apiextensions.k8s.io/v1", "CustomResourceDefinition")
    }

    fn kinds(objects: Vec<ObjectRef>) -> Vec<String> {
        objects.into_iter().map(|object| object.kind).collect()
    }

    #[test]
    fn what_holds_data_is_pruned_only_on_request_and_last() {
        let core = ["ConfigMap", "PersistentVolumeClaim", "Namespace"].map(|kind| object("v1", kind));
        let others = [crd(), object("apps/v1", "Deployment"), object("example.com/v1", "Gadget")];
        let objects = core.into_iter().chain(others.clone()).collect();
        let entry = Entry { objects, prune: [ProtectedKind::Namespace].into(), ..Entry::default() };
        assert_eq!(kinds(after_removal(&entry)), ["Gadget", "Deployment", "ConfigMap", "Namespace"]);
        assert_eq!(kinds(after_upgrade(&entry, &others)), ["ConfigMap", "Namespace"]);
        assert_eq!(kinds(after_rollback(&entry, &others)), ["ConfigMap"]);
    }

    #[test]
    fn the_crds_of_a_chart_go_only_with_a_release_of_ours() {
        let prune = [ProtectedKind::CustomResourceDefinition].into();
        let mut entry = Entry { is_chart: true, objects: [crd()].into(), prune, ..Entry::default() };
        assert_eq!(after_removal(&entry), []);
        entry.has_release = true;
        assert_eq!(after_upgrade(&entry, &[]), []);
        assert_eq!(after_removal(&entry), [crd()]);
    }

    #[test]
    fn an_object_of_another_owner_or_in_use_is_not_deleted() {
        let map = object("v1", "ConfigMap");
        let owned_by = |addon| Metadata::of(&objects::marked(&json!({"metadata": {}}), addon, None));
        let none = BTreeSet::new();
        assert!(may_delete("app", &map, &owned_by("app"), &none));
        assert!(!may_delete("app", &map, &owned_by("other"), &none));
        assert!(!may_delete("app", &map, &Metadata { uid: "u".into(), ..owned_by("app") }, &["u".into()].into()));
        assert!(!may_delete("app", &map, &Metadata::default(), &none));
        assert!(may_delete("app", &crd(), &Metadata::default(), &none));
    }
}
