//! Finishes the recycling that the controller manager cannot.
//!
//! It fills in one shared template for all volumes. So when several are released together, it waits for pods that it
//! has created under another name, and its retries collide for ever. A volume that it has marked as failed is scrubbed
//! by a pod of ours from the same template, and unbound here.
//!
//! No scrub may run once a volume can be bound again. Our pod and the controller manager's therefore exclude each
//! other. That holds only because the pods are listed before the volumes.

use std::collections::BTreeSet;

use evenkeel_config::Recycler;
use serde_json::{Value, json};

use super::{
    Change, ObservedVolumes, VolumeAction,
    objects::{Object, Phase, Pod, ReclaimPolicy, Volume},
    recycler::{self, POD_PREFIX, is_gated},
};
use crate::kubernetes::{json_view::read, views::Metadata};

/// The claim's UID follows it, so that the scrub after one release cannot count for the next.
const OWN_PREFIX: &str = "evenkeel-recycler-";
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const MIRROR_POD: &str = "kubernetes.io/config.mirror";

/// Whether the volume's claim is gone, and its data is to be scrubbed.
pub(super) fn awaits_recycling(volume: &Volume) -> bool {
    volume.spec.reclaim_policy == ReclaimPolicy::Recycle
        && matches!(volume.status.phase, Phase::Released | Phase::Failed)
        && volume.claim_uid().is_some()
}

fn own_pod_name(volume: &Volume) -> String {
    format!("{OWN_PREFIX}{}", volume.claim_uid().unwrap_or_default())
}

/// The recycler's pod templates. An invalid one is absent.
pub(super) struct Templates {
    host_path: Option<Value>,
    nfs: Option<Value>,
}

impl Templates {
    pub(super) fn of(config: &Recycler) -> Self {
        let [(_, host_path), (_, nfs)] = recycler::templates(config);
        Self { host_path: host_path.ok(), nfs: nfs.ok() }
    }

    /// The template for the volume, and the volume's source as a pod names it.
    fn for_volume(&self, volume: &Volume) -> Option<(&Value, Value)> {
        match &volume.spec.host_path {
            Some(source) => Some((self.host_path.as_ref()?, json!({"hostPath": source}))),
            None => Some((self.nfs.as_ref()?, json!({"nfs": volume.spec.nfs.as_ref()?}))),
        }
    }
}

fn pod_from(template: &Value, name: String, mut source: Value) -> Value {
    let mut pod = template.clone();
    source["name"] = pod["spec"]["volumes"][0]["name"].take();
    pod["metadata"]["name"] = name.into();
    pod["spec"]["volumes"][0] = source;
    pod
}

/// The name alone proves nothing: any tenant can use it in its own namespace, and any kubelet for a mirror pod.
fn find_pod<'a>(name: &str, template: &Value, observed: &ObservedVolumes<'a>) -> Option<&'a Pod> {
    let namespace = Metadata::of(template).namespace;
    observed.pods.iter().find(|pod| {
        pod.name() == name && pod.metadata.namespace == namespace && pod.metadata.annotation(MIRROR_POD).is_none()
    })
}

pub(super) fn has_begun(volume: &Volume, observed: &ObservedVolumes, templates: &Templates) -> bool {
    let Some((template, _)) = templates.for_volume(volume) else { return false };
    find_pod(&own_pod_name(volume), template, observed).is_some()
}

pub(super) fn actions(observed: &ObservedVolumes, templates: &Templates) -> Vec<VolumeAction> {
    let mut actions = Vec::new();
    let mut needed = BTreeSet::new();
    for volume in observed.volumes.iter().filter(|volume| awaits_recycling(volume)) {
        needed.insert(own_pod_name(volume));
        actions.extend(next_action(volume, observed, templates));
    }
    for pod in observed.pods {
        if pod.name().starts_with(OWN_PREFIX) && !pod.metadata.is_being_deleted() && !needed.contains(pod.name()) {
            actions.push(pod.action(Change::Delete));
        }
    }
    actions
}

fn next_action(volume: &Volume, observed: &ObservedVolumes, templates: &Templates) -> Option<VolumeAction> {
    let (template, source) = templates.for_volume(volume)?;
    let create = |pod: Value| read::<Pod>(&pod).action(Change::Create(pod));
    // "Theirs" is the controller manager's pod.
    let their_name = format!("{POD_PREFIX}{}", volume.name());
    let theirs = find_pod(&their_name, template, observed);
    let ours = find_pod(&own_pod_name(volume), template, observed);

    if volume.status.phase == Phase::Released {
        // Only the controller manager knows whether a pod still uses the volume. If it is waiting for a pod of its own,
        // this placeholder is failed at its gate, which makes it mark the volume as failed.
        if theirs.is_none() && observed.is_old(volume.status.last_phase_transition_time.as_deref()) {
            return Some(create(pod_from(template, their_name, json!({"emptyDir": {}}))));
        }
        return None;
    }
    let desired = pod_from(template, own_pod_name(volume), source);
    let host = recycler::host(&read(&desired), volume, observed).ok()?;
    match (ours, theirs.filter(|pod| pod.status.phase != Phase::Failed)) {
        (_, Some(theirs)) if theirs.status.phase == Phase::Succeeded => {
            observed.is_old_pod(theirs).then(|| theirs.action(Change::Delete))
        }
        (Some(ours), Some(theirs)) if is_gated(ours) && !is_gated(theirs) => Some(ours.action(Change::Delete)),
        (_, Some(_)) => None,
        (None, None) => Some(create(desired)),
        // The controller manager deletes its pod a moment before it unbinds the volume.
        (Some(ours), None) if is_gated(ours) => observed.is_old_pod(ours).then(|| recycler::ungate(ours, host)),
        (Some(ours), None) => match ours.status.phase {
            Phase::Failed => Some(ours.action(Change::Delete)),
            Phase::Succeeded => Some(unbind(volume)),
            _ => None,
        },
    }
}

/// A volume that the operator has reserved for a claim stays reserved for one of that name.
fn unbind(volume: &Volume) -> VolumeAction {
    let patch = match volume.metadata.annotation(BOUND_BY_CONTROLLER) {
        None => json!({"spec": {"claimRef": {"uid": null}}}),
        Some(_) => json!({"metadata": {"annotations": {BOUND_BY_CONTROLLER: null}}, "spec": {"claimRef": null}}),
    };
    volume.action(Change::Patch(patch))
}
