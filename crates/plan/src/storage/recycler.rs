//! The templates of the controller manager's recycler pods, and where those pods may run.
//!
//! The controller manager ignores a volume's node affinity. So each template has a scheduling gate, which is lifted
//! only once the pod is pinned to the volume's host.
//!
//! It also fills in one shared template for all volumes. So when two are released together, a pod can get the wrong
//! path or be left behind, and a later release would take that one's success for its own.

use evenkeel_config::{Problem, Recycler, manifest};
use serde_json::{Value, json};

use super::{ACTION, HOSTNAME, MOUNT, ObservedVolumes, VolumeAction, helper_spec, hosts_of, name, named, takeover};
use crate::kubernetes::objects::NAMESPACE;

const GATE: &str = "evenkeel/volume-host";
/// The controller manager names each pod so, with the volume's name.
pub(super) const POD_PREFIX: &str = "recycler-for-";

/// Each with the controller manager's flag for it.
pub fn templates(recycler: &Recycler) -> [(&'static str, Result<Value, Problem>); 2] {
    let template = |key: &str, own: &Option<String>| {
        let spec = helper_spec(recycler.image.as_deref(), &["scrub", MOUNT], json!({}));
        let metadata = json!({"name": "recycler", "namespace": NAMESPACE});
        let ours = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let own = own.as_deref().filter(|text| *text != evenkeel_config::PLACEHOLDER);
        own.map_or(Ok(ours), manifest::pod).and_then(gated).map_err(|why| Problem::new(format!("recycler.{key}"), why))
    };
    [
        ("--pv-recycler-pod-template-filepath-hostpath", template("hostPath", &recycler.host_path)),
        ("--pv-recycler-pod-template-filepath-nfs", template("nfs", &recycler.nfs)),
    ]
}

/// The controller manager would exit on a template that is not of the Pod's types.
fn gated(pod: Value) -> Result<Value, String> {
    let mut pod: k8s_openapi::api::core::v1::Pod = serde_json::from_value(pod).map_err(|error| error.to_string())?;
    pod.metadata.labels.get_or_insert_default().insert(ACTION.into(), "recycle".into());
    let gate = k8s_openapi::api::core::v1::PodSchedulingGate { name: GATE.into() };
    pod.spec.get_or_insert_default().scheduling_gates.get_or_insert_default().push(gate);
    serde_json::to_value(pod).map_err(|error| error.to_string())
}

fn gates(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["spec"]["schedulingGates"].as_array().into_iter().flatten()
}

pub(super) fn is_gated(pod: &Value) -> bool {
    gates(pod).any(|gate| gate["name"] == GATE) && pod["status"]["phase"] == "Pending"
}

/// Pins the pod to the node with this host name label, if there is one, and lets it run.
pub(super) fn release(pod: &Value, host: Option<&Value>) -> VolumeAction {
    let others: Vec<_> = gates(pod).filter(|gate| gate["name"] != GATE).collect();
    let mut patch = json!({"spec": {"schedulingGates": others}});
    host.into_iter().for_each(|label| patch["spec"]["nodeSelector"] = json!({HOSTNAME: label}));
    VolumeAction::Patch(pod.clone(), patch)
}

pub(super) fn actions(scene: &ObservedVolumes, templates: &takeover::Templates) -> Vec<VolumeAction> {
    let action = |pod: &Value| {
        let placed = match volume_of(pod, scene) {
            None => Err("it cannot be found".into()),
            Some(volume) if !takeover::awaits_recycling(volume) => Err("it no longer waits for that".into()),
            Some(volume) if takeover::has_begun(volume, scene, templates) => {
                Err("a pod of evenkeel's is about to do that".into())
            }
            Some(volume) => host(pod, volume, scene),
        };
        // The controller manager puts this into an Event, marks the volume as failed, and tries again later.
        let fail = |why| VolumeAction::Fail(pod.clone(), format!("the volume is not emptied, because {why}"));
        placed.map_or_else(fail, |host| release(pod, host))
    };
    // Before that, the controller manager would take its own failure to delete the pod for a failure of the scrub.
    let is_left_behind = |pod: &&Value| {
        ["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
            && !volume_of(pod, scene).is_some_and(takeover::awaits_recycling)
    };
    let its_pods = scene.pods.iter().filter(|pod| name(pod).starts_with(POD_PREFIX));
    let left_behind = its_pods.clone().filter(is_left_behind).cloned().map(VolumeAction::Delete);
    its_pods.filter(|pod| is_gated(pod)).map(action).chain(left_behind).collect()
}

fn volume_of<'a>(pod: &Value, scene: &ObservedVolumes<'a>) -> Option<&'a Value> {
    named(scene.volumes, name(pod).strip_prefix(POD_PREFIX)?)
}

/// The host name label of the one node on which the pod may run. Absent: any will do.
pub(super) fn host<'a>(pod: &Value, volume: &Value, scene: &ObservedVolumes<'a>) -> Result<Option<&'a Value>, String> {
    let source = &pod["spec"]["volumes"][0];
    if ["/hostPath/path", "/nfs/server", "/nfs/path"].iter().any(|it| source.pointer(it) != volume["spec"].pointer(it))
    {
        return Err("the controller manager has given its pod another volume".into());
    } else if source["hostPath"].is_null() {
        return Ok(None);
    }
    let hosts = match hosts_of(volume, scene.nodes) {
        None if scene.has_one_host => scene.nodes.iter().collect(),
        None => return Err("nothing says which node holds it; give it a nodeAffinity for that node".into()),
        Some(hosts) => hosts,
    };
    let [node] = hosts[..] else { return Err(format!("its nodeAffinity fits {} nodes, and not one", hosts.len())) };
    let label = |node: &'a Value| &node["metadata"]["labels"][HOSTNAME];
    let chosen = &pod["spec"]["nodeSelector"][HOSTNAME];
    if label(node).is_null() || scene.nodes.iter().filter(|other| label(other) == label(node)).count() > 1 {
        Err(format!("the label {HOSTNAME} does not tell {} from the other nodes", name(node)))
    } else if !chosen.is_null() && chosen != label(node) {
        Err(format!("the template selects another node than {}", name(node)))
    } else {
        Ok(Some(label(node)))
    }
}
