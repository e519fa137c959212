//! The provisioner and resizer of the built-in StorageClass. The agent of a volume's node does the work on the disk.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use evenkeel_api::{
    rollout::Part,
    volumes::{Location, Reply, Request},
};
use serde_json::{Value, json};

use super::{
    ACTION, HOSTNAME, ObservedVolumes, VolumeAction, Work, hosts_of, name, named, node::DEFAULT_DIRECTORY, only_host,
    size,
};
use crate::kubernetes::objects::NAMESPACE;

pub const PROVISIONER: &str = "evenkeel/local";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const STORAGE_PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
/// The scheduler sets it once it has chosen a node for the claim's first pod.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const RESIZE_PENDING: &str = "FileSystemResizePending";

/// A request to a node's agent.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub node: String,
    pub request: Request,
    /// The claim or the volume.
    subject: Value,
    /// Once the node has done it.
    then: VolumeAction,
}

impl Order {
    /// No image is made while the nodes may still go back to an evenkeel that does not mount it. `phase` is that
    /// of the rollout that is under way.
    pub fn may_be_given(&self, phase: Option<Part>) -> bool {
        phase != Some(Part::Evenkeel) || !matches!(self.request, Request::Create { bytes: Some(_), .. })
    }

    /// What follows from the node's answer. `now` is in RFC 3339.
    pub fn follow_up(&self, answer: Result<Reply, String>, now: &str) -> Vec<VolumeAction> {
        match answer {
            Ok(Reply::Done) => vec![self.then.clone()],
            Ok(Reply::InUse) => self.mark_resize_pending(now),
            Err(why) => vec![VolumeAction::Warn(self.subject.clone(), format!("{}: {why}", self.node))],
        }
    }

    fn mark_resize_pending(&self, now: &str) -> Vec<VolumeAction> {
        let mut all = Vec::from_iter(conditions(&self.subject).cloned());
        if all.iter().any(|condition| condition["type"] == RESIZE_PENDING) {
            return Vec::new();
        }
        let message = format!(
            "{} cannot resize a file system that is in use, because its agent lacks CAP_SYS_RESOURCE; stop the pods \
             that use this claim until it has its new capacity",
            self.node
        );
        all.push(json!({"type": RESIZE_PENDING, "status": "True", "lastTransitionTime": now, "message": message}));
        let patch = json!({"status": {"conditions": all}});
        vec![VolumeAction::PatchStatus(self.subject.clone(), patch), VolumeAction::Warn(self.subject.clone(), message)]
    }
}

fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

fn conditions(claim: &Value) -> impl Iterator<Item = &Value> {
    claim["status"]["conditions"].as_array().into_iter().flatten()
}

fn requested(claim: &Value) -> &Value {
    &claim["spec"]["resources"]["requests"]["storage"]
}

pub fn is_ours(volume: &Value) -> bool {
    annotation(volume, PROVISIONED_BY) == Some(PROVISIONER)
}

pub fn location(volume: &Value) -> Option<Location> {
    Location::of_data(Path::new(volume["spec"]["local"]["path"].as_str()?))
}

/// A claim that waits for a volume of ours.
pub fn is_wanting(claim: &Value) -> bool {
    annotation(claim, STORAGE_PROVISIONER) == Some(PROVISIONER)
        && claim["spec"]["volumeName"].as_str().is_none_or(str::is_empty)
        && claim["metadata"]["deletionTimestamp"].is_null()
}

/// A bound claim, of any provisioner, that asks for more than it has.
pub fn wants_more(claim: &Value) -> bool {
    claim["status"]["phase"] == "Bound"
        && size::bytes(requested(claim)) > size::bytes(&claim["status"]["capacity"]["storage"])
}

/// A volume of ours whose data is to go.
pub fn is_doomed(volume: &Value) -> bool {
    is_ours(volume)
        && volume["status"]["phase"] == "Released"
        && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
}

/// Each claim whose volume is ours and must be expanded, with that volume.
pub fn expansions<'a>(claims: &'a [Value], volumes: &'a [Value]) -> Vec<(&'a Value, &'a Value)> {
    let mut found = Vec::new();
    for claim in claims.iter().filter(|claim| wants_more(claim)) {
        let volume = named(volumes, claim["spec"]["volumeName"].as_str().unwrap_or_default());
        if let Some(volume) = volume.filter(|volume| is_ours(volume))
            && volume["spec"]["claimRef"]["uid"] == claim["metadata"]["uid"]
        {
            found.push((claim, volume));
        }
    }
    found
}

/// Each node that has volumes in a directory where it would not look by itself, with that directory.
pub fn other_directories(volumes: &[Value]) -> BTreeSet<(&str, PathBuf)> {
    let mut found = BTreeSet::new();
    for volume in volumes {
        if let (Some(node), Some(at)) = (only_host(volume), location(volume))
            && at.directory != Path::new(DEFAULT_DIRECTORY)
        {
            found.insert((node, at.directory));
        }
    }
    found
}

pub(super) fn work(scene: &ObservedVolumes) -> Work {
    let mut work = Work::default();
    for claim in scene.claims.iter().filter(|claim| is_wanting(claim)) {
        match create(claim, scene) {
            Ok(order) => work.orders.push(order),
            Err(action) => work.actions.extend(action),
        }
    }
    for (claim, volume) in expansions(scene.claims, scene.volumes) {
        match expand(claim, volume, scene) {
            Ok(order) => work.orders.push(order),
            Err(why) => work.actions.push(VolumeAction::Warn(claim.clone(), why.into())),
        }
    }
    for volume in scene.volumes.iter().filter(|volume| is_doomed(volume)) {
        match remove(volume, scene) {
            Ok(order) => work.orders.push(order),
            Err(why) => work.actions.push(VolumeAction::Warn(volume.clone(), why.into())),
        }
    }
    // A controller that is upgraded while one of its pods works on a volume leaves that pod behind.
    for pod in scene.pods {
        let metadata = &pod["metadata"];
        if ["make", "remove"].iter().any(|verb| metadata["labels"][ACTION] == *verb)
            && metadata["namespace"] == NAMESPACE
            && metadata["deletionTimestamp"].is_null()
            && metadata["creationTimestamp"].as_str() < Some(scene.a_while_ago)
        {
            work.actions.push(VolumeAction::Delete(pod.clone()));
        }
    }
    work
}

/// The error is all that there is to do.
fn create(claim: &Value, scene: &ObservedVolumes) -> Result<Order, Option<VolumeAction>> {
    let spec = &claim["spec"];
    let metadata = &claim["metadata"];
    let warn = |why: &str| Err(Some(VolumeAction::Warn(claim.clone(), why.into())));
    let class = named(scene.classes, spec["storageClassName"].as_str().unwrap_or_default()).ok_or(None)?;
    let directory = annotation(class, "evenkeel/folder").unwrap_or(DEFAULT_DIRECTORY);
    let at = Location::of_claim(Path::new(directory), metadata["uid"].as_str().ok_or(None)?);
    if class["provisioner"] != PROVISIONER || named(scene.volumes, &at.name).is_some() {
        return Err(None);
    }
    let mut modes = spec["accessModes"].as_array().into_iter().flatten();
    if spec["volumeMode"] == "Block" || modes.any(|mode| mode != "ReadWriteOnce" && mode != "ReadWriteOncePod") {
        return warn("a local volume is a directory on one node: ask for a Filesystem that is ReadWriteOnce");
    }
    if !spec["selector"].is_null() || !spec["dataSource"].is_null() || !spec["dataSourceRef"].is_null() {
        return warn("a local volume begins empty, and takes no selector or data source");
    }
    let Some(bytes) = size::bytes(requested(claim)) else {
        return warn("its size cannot be read; ask for one such as 1Gi");
    };
    let Some(selected) = annotation(claim, SELECTED_NODE) else {
        return warn("its class needs WaitForFirstConsumer");
    };
    let Some(node) = named(scene.nodes, selected) else {
        // Without the annotation, the scheduler chooses again.
        let unselected = json!({"metadata": {"annotations": {SELECTED_NODE: null}}});
        return Err(Some(VolumeAction::Patch(claim.clone(), unselected)));
    };
    let on_node = json!({"key": HOSTNAME, "operator": "In", "values": [node["metadata"]["labels"][HOSTNAME]]});
    let policy = annotation(class, "evenkeel/reclaim-policy").map_or(class["reclaimPolicy"].clone(), Value::from);
    let volume = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": at.name, "annotations": {PROVISIONED_BY: PROVISIONER}},
        "spec": {
            "storageClassName": name(class),
            "persistentVolumeReclaimPolicy": policy,
            "accessModes": spec["accessModes"],
            "capacity": {"storage": requested(claim)},
            "claimRef": {"namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]},
            "local": {"path": at.data()},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        },
    });
    let is_enforced = annotation(class, "evenkeel/enforce-size") != Some("false");
    let request = Request::Create { at, bytes: is_enforced.then_some(bytes) };
    Ok(ask(name(node), request, claim, VolumeAction::Create(volume)))
}

fn expand(claim: &Value, volume: &Value, scene: &ObservedVolumes) -> Result<Order, &'static str> {
    let at = location(volume).ok_or("its volume's path is not one that evenkeel has made, so it cannot be expanded")?;
    let node = node_of(volume, scene).ok_or("its volume's node is gone, so it cannot be expanded")?;
    let bytes = size::bytes(requested(claim)).ok_or("its size cannot be read; ask for one such as 1Gi")?;
    let capacity = json!({"storage": requested(claim)});
    // The claim's status says that the work is over, so it changes last.
    let then = if size::bytes(&volume["spec"]["capacity"]["storage"]) < Some(bytes) {
        VolumeAction::Patch(volume.clone(), json!({"spec": {"capacity": capacity}}))
    } else {
        let others = Vec::from_iter(conditions(claim).filter(|condition| condition["type"] != RESIZE_PENDING));
        VolumeAction::PatchStatus(claim.clone(), json!({"status": {"capacity": capacity, "conditions": others}}))
    };
    Ok(ask(node, Request::Expand { at, bytes }, claim, then))
}

fn remove(volume: &Value, scene: &ObservedVolumes) -> Result<Order, &'static str> {
    let at = location(volume).filter(|at| at.name == name(volume));
    let at = at.ok_or("its path is not one that evenkeel has made, so its data stays")?;
    let node = node_of(volume, scene);
    let node = node.ok_or("its node is gone, so its data cannot be removed; delete the volume yourself")?;
    Ok(ask(node, Request::Remove { at }, volume, VolumeAction::Delete(volume.clone())))
}

fn node_of<'a>(volume: &Value, scene: &ObservedVolumes<'a>) -> Option<&'a str> {
    let [node] = hosts_of(volume, scene.nodes)?[..] else { return None };
    Some(name(node))
}

fn ask(node: &str, request: Request, subject: &Value, then: VolumeAction) -> Order {
    Order { node: node.into(), request, subject: subject.clone(), then }
}
