//! The provisioner of the built-in StorageClass. A short-lived pod on the node makes or removes each folder.

use std::path::Path;

use serde_json::{Value, json};

use super::{CHORE, Chore, HOSTNAME, MOUNT, Scene, helper_spec, hosts_of, name, named};
use crate::objects::NAMESPACE;

const PROVISIONER: &str = "evenkeel/local";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The scheduler sets it once it has chosen a node for the claim's first pod.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const DEFAULT_FOLDER: &str = "/var/lib/evenkeel-volumes";
/// The volume itself is open to any user, as a pod may run as any. The folder around it keeps the host's users out.
pub const DATA: &str = "data";

fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// A claim that waits for a volume of ours.
pub fn is_wanting(claim: &Value) -> bool {
    annotation(claim, "volume.kubernetes.io/storage-provisioner") == Some(PROVISIONER)
        && claim["spec"]["volumeName"].as_str().is_none_or(str::is_empty)
        && claim["metadata"]["deletionTimestamp"].is_null()
}

/// A volume of ours whose data is to go.
pub fn is_doomed(volume: &Value) -> bool {
    annotation(volume, PROVISIONED_BY) == Some(PROVISIONER)
        && volume["status"]["phase"] == "Released"
        && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
}

struct Job<'a> {
    /// The claim or the volume.
    subject: &'a Value,
    pod: Value,
    /// Once the pod has succeeded.
    then: Chore,
}

pub(super) fn chores(scene: &Scene) -> Vec<Chore> {
    let making = scene.claims.iter().filter(|claim| is_wanting(claim)).map(|claim| making(claim, scene));
    let removing = scene.volumes.iter().filter(|volume| is_doomed(volume)).map(|volume| removing(volume, scene));
    let (mut chores, mut in_use) = (Vec::new(), Vec::new());
    for job in making.chain(removing) {
        let Job { subject, pod, then } = match job {
            Ok(job) => job,
            Err(chore) => {
                chores.extend(chore);
                continue;
            }
        };
        in_use.push(name(&pod).to_owned());
        // Any tenant can give a pod this name and label, and so can any kubelet on its own node.
        match scene.pods.iter().find(|it| name(it) == name(&pod) && it["metadata"]["namespace"] == NAMESPACE) {
            None => chores.push(Chore::Create(pod)),
            Some(astray) if astray["spec"]["nodeName"] != pod["spec"]["nodeName"] => {
                chores.push(Chore::Delete(astray.clone()))
            }
            Some(done) if done["status"]["phase"] == "Succeeded" => chores.push(then),
            Some(failed) if failed["status"]["phase"] == "Failed" => {
                let why = failed["status"]["message"].as_str().unwrap_or("its pod has failed");
                let is_old = failed["metadata"]["creationTimestamp"].as_str() < Some(scene.a_while_ago);
                chores.push(Chore::Warn(subject.clone(), why.into()));
                chores.extend(is_old.then(|| Chore::Delete(failed.clone())));
            }
            Some(running) => {
                let said = running["status"]["containerStatuses"][0]["lastState"]["terminated"]["message"].as_str();
                chores.extend(said.map(|why| Chore::Warn(subject.clone(), why.trim().into())));
            }
        }
    }
    let is_spent = |pod: &&Value| {
        ["make", "remove"].iter().any(|verb| pod["metadata"]["labels"][CHORE] == *verb)
            && pod["metadata"]["namespace"] == NAMESPACE
            && pod["metadata"]["deletionTimestamp"].is_null()
            && !in_use.iter().any(|used| used == name(pod))
    };
    chores.extend(scene.pods.iter().filter(is_spent).cloned().map(Chore::Delete));
    chores
}

/// The error is all that there is to do.
fn making<'a>(claim: &'a Value, scene: &Scene) -> Result<Job<'a>, Option<Chore>> {
    let (spec, metadata) = (&claim["spec"], &claim["metadata"]);
    let warn = |why: &str| Some(Chore::Warn(claim.clone(), why.into()));
    let volume = format!("pvc-{}", metadata["uid"].as_str().ok_or(None)?);
    let class = named(scene.classes, spec["storageClassName"].as_str().unwrap_or_default());
    let class = class.filter(|class| class["provisioner"] == PROVISIONER && named(scene.volumes, &volume).is_none());
    let class = class.ok_or(None)?;
    let mut modes = spec["accessModes"].as_array().into_iter().flatten();
    if spec["volumeMode"] == "Block" || modes.any(|mode| mode != "ReadWriteOnce" && mode != "ReadWriteOncePod") {
        return Err(warn("a local volume is a folder on one node: ask for a Filesystem that is ReadWriteOnce"));
    } else if !spec["selector"].is_null() || !spec["dataSource"].is_null() || !spec["dataSourceRef"].is_null() {
        return Err(warn("a local volume begins empty, and takes no selector or data source"));
    }
    let node = annotation(claim, SELECTED_NODE).ok_or_else(|| warn("its class needs WaitForFirstConsumer"))?;
    // Without the annotation, the scheduler chooses again.
    let unchosen = || Chore::Patch(claim.clone(), json!({"metadata": {"annotations": {SELECTED_NODE: null}}}));
    let node = named(scene.nodes, node).ok_or_else(|| Some(unchosen()))?;
    let folder = annotation(class, "evenkeel/folder").unwrap_or(DEFAULT_FOLDER);
    let on_node = json!({"key": HOSTNAME, "operator": "In", "values": [node["metadata"]["labels"][HOSTNAME]]});
    let policy = annotation(class, "evenkeel/reclaim-policy").map_or(class["reclaimPolicy"].clone(), Value::from);
    let made = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": volume, "annotations": {PROVISIONED_BY: PROVISIONER}},
        "spec": {
            "storageClassName": name(class),
            "persistentVolumeReclaimPolicy": policy,
            "accessModes": spec["accessModes"],
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            "claimRef": {"namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]},
            "local": {"path": Path::new(folder).join(&volume).join(DATA)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        },
    });
    Ok(Job { subject: claim, pod: pod("make", &volume, folder, name(node)), then: Chore::Create(made) })
}

fn removing<'a>(volume: &'a Value, scene: &Scene) -> Result<Job<'a>, Option<Chore>> {
    let warn = |why: &str| Some(Chore::Warn(volume.clone(), why.into()));
    let path = volume["spec"]["local"]["path"].as_str().unwrap_or_default();
    let folder = path.strip_suffix(&format!("/{}/{DATA}", name(volume))).filter(|folder| folder.starts_with('/'));
    let folder = folder.ok_or_else(|| warn("its path is not one that evenkeel has made, so its data stays"))?;
    let [node] = hosts_of(volume, scene.nodes).unwrap_or_default()[..] else {
        return Err(warn("its node is gone, so its data cannot be removed; delete the volume yourself"));
    };
    Ok(Job {
        subject: volume,
        pod: pod("remove", name(volume), folder, name(node)),
        then: Chore::Delete(volume.clone()),
    })
}

fn pod(verb: &str, volume: &str, folder: &str, node: &str) -> Value {
    let source = json!({"hostPath": {"path": folder, "type": "DirectoryOrCreate"}});
    let mut spec = helper_spec(None, &[&format!("{verb}-volume"), MOUNT, volume], source);
    // It needs no network, and so no free address. The kubelet's backoff paces its retries.
    (spec["nodeName"], spec["hostNetwork"], spec["restartPolicy"]) = (node.into(), true.into(), "OnFailure".into());
    if verb == "remove" {
        // A kubelet whose disk is full admits no other, and this is what frees the disk.
        spec["priorityClassName"] = "system-node-critical".into();
    }
    let metadata =
        json!({"name": format!("evenkeel-{verb}-{volume}"), "namespace": NAMESPACE, "labels": {CHORE: verb}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}
