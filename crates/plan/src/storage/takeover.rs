//! Finishes the recycling that the controller manager cannot.
//!
//! It fills in one shared template for all volumes. So when several are released together, it waits for pods that it
//! has made under another name, and its retries collide for ever. A volume that it has failed is scrubbed by a pod of
//! ours from the same template, and unbound here.
//!
//! No scrub may run once a volume can be bound again. Our pod and the controller manager's therefore exclude each
//! other, which holds because a scene's pods are read before its volumes.

use std::collections::BTreeSet;

use evenkeel_config::Recycler;
use serde_json::{Value, json};

use super::{
    ObservedVolumes, VolumeAction, name,
    recycler::{self, POD_PREFIX, is_gated},
};

/// With the claim's UID, so that one release's success cannot count for the next.
const OWN_PREFIX: &str = "evenkeel-recycler-";
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";

/// Its claim is gone, and its data is to go.
pub fn awaits_recycling(volume: &Value) -> bool {
    volume["spec"]["persistentVolumeReclaimPolicy"] == "Recycle"
        && ["Released", "Failed"].iter().any(|phase| volume["status"]["phase"] == *phase)
        && volume["spec"]["claimRef"]["uid"].is_string()
}

fn own_name(volume: &Value) -> String {
    format!("{OWN_PREFIX}{}", volume["spec"]["claimRef"]["uid"].as_str().unwrap_or_default())
}

/// Each kind of source, with its template if that is sound.
pub(super) struct Templates(Vec<(&'static str, Value)>);

impl Templates {
    pub(super) fn of(config: &Recycler) -> Self {
        let all = ["hostPath", "nfs"].into_iter().zip(recycler::templates(config));
        Self(all.filter_map(|(kind, (_, pod))| Some((kind, pod.ok()?))).collect())
    }

    /// The kind of the volume's source, and the template for that.
    fn for_volume(&self, volume: &Value) -> Option<(&'static str, &Value)> {
        let (kind, template) = self.0.iter().find(|(kind, _)| !volume["spec"][*kind].is_null())?;
        Some((*kind, template))
    }
}

/// Any tenant can give a pod such a name in its own namespace, and any kubelet can in a mirror pod.
fn find<'a>(wanted: &str, template: &Value, scene: &ObservedVolumes<'a>) -> Option<&'a Value> {
    let metadata = |pod: &'a Value| &pod["metadata"];
    let is_mirror = |pod: &'a Value| !metadata(pod)["annotations"]["kubernetes.io/config.mirror"].is_null();
    let mut named = scene.pods.iter().filter(|pod| name(pod) == wanted && !is_mirror(pod));
    named.find(|pod| metadata(pod)["namespace"] == template["metadata"]["namespace"])
}

pub(super) fn has_begun(volume: &Value, scene: &ObservedVolumes, templates: &Templates) -> bool {
    templates.for_volume(volume).is_some_and(|(_, template)| find(&own_name(volume), template, scene).is_some())
}

pub(super) fn actions(scene: &ObservedVolumes, templates: &Templates) -> Vec<VolumeAction> {
    let waiting: Vec<_> = scene.volumes.iter().filter(|volume| awaits_recycling(volume)).collect();
    let in_use: BTreeSet<String> = waiting.iter().map(|volume| own_name(volume)).collect();
    let is_spent = |pod: &&Value| {
        name(pod).starts_with(OWN_PREFIX)
            && pod["metadata"]["deletionTimestamp"].is_null()
            && !in_use.contains(name(pod))
    };
    let spent = scene.pods.iter().filter(is_spent).cloned().map(VolumeAction::Delete);
    waiting.iter().filter_map(|volume| next(volume, scene, templates)).chain(spent).collect()
}

fn next(volume: &Value, scene: &ObservedVolumes, templates: &Templates) -> Option<VolumeAction> {
    let (kind, template) = templates.for_volume(volume)?;
    let pod_named = |name: String, mut source: Value| {
        let mut pod = template.clone();
        source["name"] = pod["spec"]["volumes"][0]["name"].take();
        pod["metadata"]["name"] = name.into();
        pod["spec"]["volumes"][0] = source;
        pod
    };
    let is_old = |time: &Value| time.as_str().is_some_and(|time| time < scene.a_while_ago);
    let is_aged = |pod: &Value| is_old(&pod["metadata"]["creationTimestamp"]);
    let its_name = format!("{POD_PREFIX}{}", name(volume));
    let its = find(&its_name, template, scene);
    let own = find(&own_name(volume), template, scene);
    let rival = its.filter(|pod| pod["status"]["phase"] != "Failed");

    if volume["status"]["phase"] == "Released" {
        // Only the controller manager knows whether a pod still uses the volume. If it is waiting for its own pod, this
        // one, which is failed at its gate, makes it fail the volume.
        let is_stuck = its.is_none() && is_old(&volume["status"]["lastPhaseTransitionTime"]);
        return is_stuck.then(|| VolumeAction::Create(pod_named(its_name, json!({"emptyDir": {}}))));
    }
    let wanted = pod_named(own_name(volume), json!({kind: volume["spec"][kind]}));
    let host = recycler::host(&wanted, volume, scene).ok()?;
    match (own, rival) {
        (_, Some(left)) if left["status"]["phase"] == "Succeeded" => {
            is_aged(left).then(|| VolumeAction::Delete(left.clone()))
        }
        (Some(own), Some(rival)) if is_gated(own) && !is_gated(rival) => Some(VolumeAction::Delete(own.clone())),
        (_, Some(_)) => None,
        (None, None) => Some(VolumeAction::Create(wanted)),
        // The controller manager deletes its pod a moment before it unbinds the volume.
        (Some(own), None) if is_gated(own) => is_aged(own).then(|| recycler::release(own, host)),
        (Some(own), None) if own["status"]["phase"] == "Failed" => Some(VolumeAction::Delete(own.clone())),
        (Some(own), None) => (own["status"]["phase"] == "Succeeded").then(|| unbinding(volume)),
    }
}

/// A volume that the operator has reserved for a claim stays reserved for one of that name.
fn unbinding(volume: &Value) -> VolumeAction {
    let patch = match volume["metadata"]["annotations"][BOUND_BY_CONTROLLER].is_null() {
        true => json!({"spec": {"claimRef": {"uid": null}}}),
        false => json!({"metadata": {"annotations": {BOUND_BY_CONTROLLER: null}}, "spec": {"claimRef": null}}),
    };
    VolumeAction::Patch(volume.clone(), patch)
}
