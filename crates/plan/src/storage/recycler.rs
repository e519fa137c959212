//! The templates of the controller manager's recycler pods, and where those pods may run.
//!
//! The controller manager ignores a volume's node affinity. So each template has a scheduling gate, which is removed
//! only once the pod is pinned to the volume's host.
//!
//! It also fills in one shared template for all volumes. So when two are released together, a pod can get the wrong
//! path or be left behind, and a later release would mistake that pod's success for its own.

use evenkeel_config::{Problem, Recycler, manifest};
use k8s_openapi::api::core::v1;
use serde_json::{Value, json};

use super::{
    Change, HELPER_IMAGE, HELPER_POD_LABEL, HOSTNAME, ObservedVolumes, VolumeAction,
    objects::{Object, Phase, Pod, PodVolume, Volume, named},
    takeover,
};
use crate::kubernetes::objects::NAMESPACE;

const GATE: &str = "evenkeel/volume-host";
const MOUNT: &str = "/volume";
/// The controller manager names each pod with this and the volume's name.
pub(super) const POD_PREFIX: &str = "recycler-for-";

/// The templates for hostPath and for NFS volumes, each with the controller manager's flag for it.
pub fn templates(recycler: &Recycler) -> [(&'static str, Result<Value, Problem>); 2] {
    let template = |key: &str, configured: &Option<String>| {
        let pod = match configured.as_deref() {
            Some(text) if text != evenkeel_config::PLACEHOLDER => manifest::pod(text),
            _ => Ok(default_template(recycler.image.as_deref())),
        };
        pod.and_then(gated).map_err(|why| Problem::new(format!("recycler.{key}"), why))
    };
    [
        ("--pv-recycler-pod-template-filepath-hostpath", template("hostPath", &recycler.host_path)),
        ("--pv-recycler-pod-template-filepath-nfs", template("nfs", &recycler.nfs)),
    ]
}

/// A pod that scrubs its one volume, as root but with few capabilities.
fn default_template(image: Option<&str>) -> Value {
    let container = json!({
        "name": "helper",
        "image": image.unwrap_or(HELPER_IMAGE),
        "imagePullPolicy": if image.is_some() { "IfNotPresent" } else { "Never" },
        "args": ["scrub", MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "volume", "mountPath": MOUNT}],
        "securityContext": {
            "runAsUser": 0,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE", "FOWNER"]},
            // Under SELinux, only this type may touch a host's files whatever their labels.
            "seLinuxOptions": {"type": "spc_t"},
        },
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "recycler", "namespace": NAMESPACE},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "tolerations": [{"operator": "Exists"}],
            "volumes": [{"name": "volume"}],
            "containers": [container],
        },
    })
}

/// Adds our label and gate. The template is parsed in full, because the controller manager exits on an invalid one.
fn gated(pod: Value) -> Result<Value, String> {
    let mut pod: v1::Pod = serde_json::from_value(pod).map_err(|error| error.to_string())?;
    pod.metadata.labels.get_or_insert_default().insert(HELPER_POD_LABEL.into(), "recycle".into());
    let gate = v1::PodSchedulingGate { name: GATE.into() };
    pod.spec.get_or_insert_default().scheduling_gates.get_or_insert_default().push(gate);
    serde_json::to_value(pod).map_err(|error| error.to_string())
}

pub(super) fn is_gated(pod: &Pod) -> bool {
    pod.spec.scheduling_gates.iter().any(|gate| gate.name == GATE) && pod.status.phase == Phase::Pending
}

/// Removes our gate, and pins the pod to the node with this host name label, if one is given.
pub(super) fn ungate(pod: &Pod, host: Option<&str>) -> VolumeAction {
    let others = pod.spec.scheduling_gates.iter().filter(|gate| gate.name != GATE);
    let others: Vec<_> = others.map(|gate| json!({"name": gate.name})).collect();
    let mut patch = json!({"spec": {"schedulingGates": others}});
    if let Some(host) = host {
        patch["spec"]["nodeSelector"] = json!({HOSTNAME: host});
    }
    pod.action(Change::Patch(patch))
}

pub(super) fn actions(observed: &ObservedVolumes, templates: &takeover::Templates) -> Vec<VolumeAction> {
    let mut actions = Vec::new();
    for pod in observed.pods {
        let Some(volume_name) = pod.name().strip_prefix(POD_PREFIX) else { continue };
        let volume = named(observed.volumes, volume_name);
        let has_ended = matches!(pod.status.phase, Phase::Succeeded | Phase::Failed);
        if is_gated(pod) {
            actions.push(match admit(pod, volume, observed, templates) {
                Ok(host) => ungate(pod, host),
                // The controller manager puts this into an Event, marks the volume as failed, and retries later.
                Err(why) => pod.action(Change::Fail(format!("the volume is not emptied, because {why}"))),
            });
        } else if has_ended && !volume.is_some_and(takeover::awaits_recycling) {
            // Not earlier: the controller manager would fail to delete the pod, and count that as a failed scrub.
            actions.push(pod.action(Change::Delete));
        }
    }
    actions
}

/// Where a gated pod of the controller manager may run, or why it must not.
fn admit<'a>(
    pod: &Pod,
    volume: Option<&Volume>,
    observed: &ObservedVolumes<'a>,
    templates: &takeover::Templates,
) -> Result<Option<&'a str>, String> {
    let volume = volume.ok_or("it cannot be found")?;
    if !takeover::awaits_recycling(volume) {
        return Err("it no longer waits for that".into());
    }
    if takeover::has_begun(volume, observed, templates) {
        return Err("a pod of evenkeel's is about to do that".into());
    }
    host(pod, volume, observed)
}

/// The host name label of the one node on which the pod may run, or `None` if any node will do.
pub(super) fn host<'a>(pod: &Pod, volume: &Volume, observed: &ObservedVolumes<'a>) -> Result<Option<&'a str>, String> {
    let mounted = pod.spec.volumes.first().cloned().unwrap_or_default();
    if !is_same_source(&mounted, volume) {
        return Err("the controller manager has given its pod another volume".into());
    }
    if mounted.host_path.is_none() {
        return Ok(None);
    }
    let nodes = match volume.allowed_nodes(observed.nodes) {
        Some(nodes) => nodes,
        None if observed.has_one_host => observed.nodes.iter().collect(),
        None => return Err("nothing says which node holds it; give it a nodeAffinity for that node".into()),
    };
    let [node] = nodes[..] else { return Err(format!("its nodeAffinity fits {} nodes, and not one", nodes.len())) };
    let hostname = node.hostname();
    if hostname.is_none() || observed.nodes.iter().filter(|other| other.hostname() == hostname).count() > 1 {
        return Err(format!("the label {HOSTNAME} does not tell {} from the other nodes", node.name()));
    }
    if pod.spec.node_selector.get(HOSTNAME).is_some_and(|selected| Some(selected.as_str()) != hostname) {
        return Err(format!("the template selects another node than {}", node.name()));
    }
    Ok(hostname)
}

fn is_same_source(mounted: &PodVolume, volume: &Volume) -> bool {
    let path = |source: &v1::HostPathVolumeSource| source.path.clone();
    let export = |source: &v1::NFSVolumeSource| (source.server.clone(), source.path.clone());
    mounted.host_path.as_ref().map(path) == volume.spec.host_path.as_ref().map(path)
        && mounted.nfs.as_ref().map(export) == volume.spec.nfs.as_ref().map(export)
}
