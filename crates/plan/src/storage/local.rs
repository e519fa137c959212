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
    Change, HELPER_POD_LABEL, HOSTNAME, ObservedVolumes, VolumeAction, Work,
    node::DEFAULT_DIRECTORY,
    objects::{Claim, Object, Phase, ReclaimPolicy, Volume, named},
    size,
};
use crate::kubernetes::{json_view::read, objects::NAMESPACE};

pub(super) const PROVISIONER: &str = "evenkeel/local";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const STORAGE_PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
/// The scheduler sets it once it has chosen a node for the claim's first pod.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const RESIZE_PENDING: &str = "FileSystemResizePending";
const UNREADABLE_SIZE: &str = "its size cannot be read; ask for one such as 1Gi";

/// A request to a node's agent, and what follows from its reply.
#[derive(Clone, Debug, PartialEq)]
pub struct DiskOperation {
    pub node: String,
    pub request: Request,
    /// The claim that is provisioned or expanded. A deletion has none.
    claim: Option<Claim>,
    on_success: VolumeAction,
}

impl DiskOperation {
    /// No image is created while the nodes may still roll back to an evenkeel that does not mount it. `phase` is that
    /// of the rollout that is under way.
    pub fn is_allowed(&self, phase: Option<Part>) -> bool {
        phase != Some(Part::Evenkeel) || !matches!(self.request, Request::Create { bytes: Some(_), .. })
    }

    /// What follows from the node's reply. `now` is in RFC 3339.
    pub fn follow_up(&self, reply: Result<Reply, String>, now: &str) -> Vec<VolumeAction> {
        match (reply, &self.claim) {
            (Ok(Reply::Done), _) => vec![self.on_success.clone()],
            (Ok(Reply::InUse), Some(claim)) => self.mark_resize_pending(claim, now),
            (Ok(Reply::InUse), None) => Vec::new(),
            (Err(why), claim) => {
                let change = Change::Warn(format!("{}: {why}", self.node));
                match claim {
                    Some(claim) => vec![claim.action(change)],
                    None => vec![VolumeAction { change, ..self.on_success.clone() }],
                }
            }
        }
    }

    fn mark_resize_pending(&self, claim: &Claim, now: &str) -> Vec<VolumeAction> {
        let mut conditions = claim.status.conditions.clone();
        if conditions.iter().any(is_resize_pending) {
            return Vec::new();
        }
        let message = format!(
            "{} cannot resize a file system that is in use, because its agent lacks CAP_SYS_RESOURCE; stop the pods \
             that use this claim until it has its new capacity",
            self.node
        );
        conditions
            .push(json!({"type": RESIZE_PENDING, "status": "True", "lastTransitionTime": now, "message": message}));
        let patch = json!({"status": {"conditions": conditions}});
        vec![claim.action(Change::PatchStatus(patch)), claim.action(Change::Warn(message))]
    }
}

fn is_resize_pending(condition: &Value) -> bool {
    condition["type"] == RESIZE_PENDING
}

fn is_ours(volume: &Volume) -> bool {
    volume.metadata.annotation(PROVISIONED_BY) == Some(PROVISIONER)
}

fn location(volume: &Volume) -> Option<Location> {
    Location::of_data(Path::new(&volume.spec.local.as_ref()?.path))
}

/// Whether the claim waits for a volume of ours.
pub(super) fn awaits_provisioning(claim: &Claim) -> bool {
    claim.metadata.annotation(STORAGE_PROVISIONER) == Some(PROVISIONER)
        && claim.spec.volume_name.is_empty()
        && !claim.metadata.is_being_deleted()
}

/// Whether a bound claim, of any provisioner, asks for more than it has.
pub(super) fn awaits_expansion(claim: &Claim) -> bool {
    claim.status.phase == Phase::Bound
        && size::parse(&claim.spec.resources.requests.storage) > size::parse(&claim.status.capacity.storage)
}

/// Whether this is a volume of ours whose data is to be deleted.
pub(super) fn awaits_deletion(volume: &Volume) -> bool {
    is_ours(volume) && volume.status.phase == Phase::Released && volume.spec.reclaim_policy == ReclaimPolicy::Delete
}

/// Each claim whose volume is ours and must be expanded, with that volume.
pub(super) fn expansions<'a>(claims: &'a [Claim], volumes: &'a [Volume]) -> Vec<(&'a Claim, &'a Volume)> {
    let mut found = Vec::new();
    for claim in claims.iter().filter(|claim| awaits_expansion(claim)) {
        if let Some(volume) = named(volumes, &claim.spec.volume_name)
            && is_ours(volume)
            && volume.claim_uid() == Some(&claim.metadata.uid)
        {
            found.push((claim, volume));
        }
    }
    found
}

/// Each node that has volumes outside the default directory, with their directory.
pub fn other_directories(volumes: &[Volume]) -> BTreeSet<(&str, PathBuf)> {
    let mut found = BTreeSet::new();
    for volume in volumes {
        if let (Some(node), Some(at)) = (volume.only_host(), location(volume))
            && at.directory != Path::new(DEFAULT_DIRECTORY)
        {
            found.insert((node, at.directory));
        }
    }
    found
}

pub(super) fn work(observed: &ObservedVolumes) -> Work {
    let mut work = Work::default();
    for claim in observed.claims.iter().filter(|claim| awaits_provisioning(claim)) {
        match provision(claim, observed) {
            Ok(operation) => work.operations.extend(operation),
            Err(change) => work.actions.push(claim.action(change)),
        }
    }
    for (claim, volume) in expansions(observed.claims, observed.volumes) {
        match expand(claim, volume, observed) {
            Ok(operation) => work.operations.push(operation),
            Err(why) => work.actions.push(claim.action(Change::Warn(why.into()))),
        }
    }
    for volume in observed.volumes.iter().filter(|volume| awaits_deletion(volume)) {
        match delete(volume, observed) {
            Ok(operation) => work.operations.push(operation),
            Err(why) => work.actions.push(volume.action(Change::Warn(why.into()))),
        }
    }
    // An older evenkeel did this work with pods, and leaves one behind if it is upgraded while that runs.
    for pod in observed.pods {
        if matches!(pod.metadata.label(HELPER_POD_LABEL), Some("make" | "remove"))
            && pod.metadata.namespace.as_deref() == Some(NAMESPACE)
            && !pod.metadata.is_being_deleted()
            && observed.is_old_pod(pod)
        {
            work.actions.push(pod.action(Change::Delete));
        }
    }
    work
}

/// `None` if there is nothing to do. The error is the change to make to the claim instead.
fn provision(claim: &Claim, observed: &ObservedVolumes) -> Result<Option<DiskOperation>, Change> {
    let Claim { metadata, spec, .. } = claim;
    let warn = |why: &str| Change::Warn(why.into());
    let Some(class) = named(observed.classes, &spec.storage_class_name) else { return Ok(None) };
    let directory = class.metadata.annotation("evenkeel/folder").unwrap_or(DEFAULT_DIRECTORY);
    let at = Location::of_claim(Path::new(directory), &metadata.uid);
    if class.provisioner != PROVISIONER || named(observed.volumes, &at.name).is_some() {
        return Ok(None);
    }
    let is_shared = spec.access_modes.iter().any(|mode| mode != "ReadWriteOnce" && mode != "ReadWriteOncePod");
    if spec.volume_mode == "Block" || is_shared {
        return Err(warn("a local volume is a directory on one node: ask for a Filesystem that is ReadWriteOnce"));
    }
    if spec.selector.is_some() || spec.data_source.is_some() || spec.data_source_ref.is_some() {
        return Err(warn("a local volume begins empty, and takes no selector or data source"));
    }
    let requested = &spec.resources.requests.storage;
    let bytes = size::parse(requested).ok_or_else(|| warn(UNREADABLE_SIZE))?;
    let selected = metadata.annotation(SELECTED_NODE).ok_or_else(|| warn("its class needs WaitForFirstConsumer"))?;
    let Some(node) = named(observed.nodes, selected) else {
        // Without the annotation, the scheduler chooses again.
        return Err(Change::Patch(json!({"metadata": {"annotations": {SELECTED_NODE: null}}})));
    };
    let on_node = json!({"key": HOSTNAME, "operator": "In", "values": [node.hostname()]});
    let policy = class.metadata.annotation("evenkeel/reclaim-policy").or(class.reclaim_policy.as_deref());
    let volume = json!({
        "apiVersion": "v1",
        "kind": Volume::KIND,
        "metadata": {"name": at.name, "annotations": {PROVISIONED_BY: PROVISIONER}},
        "spec": {
            "storageClassName": class.name(),
            "persistentVolumeReclaimPolicy": policy,
            "accessModes": spec.access_modes,
            "capacity": {"storage": requested},
            "claimRef": {"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid},
            "local": {"path": at.data()},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        },
    });
    let is_enforced = class.metadata.annotation("evenkeel/enforce-size") != Some("false");
    Ok(Some(DiskOperation {
        node: node.name().into(),
        request: Request::Create { at, bytes: is_enforced.then_some(bytes) },
        claim: Some(claim.clone()),
        on_success: read::<Volume>(&volume).action(Change::Create(volume)),
    }))
}

fn expand(claim: &Claim, volume: &Volume, observed: &ObservedVolumes) -> Result<DiskOperation, &'static str> {
    let at = location(volume).ok_or("its volume's path is not one that evenkeel has made, so it cannot be expanded")?;
    let node = node_of(volume, observed).ok_or("its volume's node is gone, so it cannot be expanded")?;
    let requested = &claim.spec.resources.requests.storage;
    let bytes = size::parse(requested).ok_or(UNREADABLE_SIZE)?;
    let capacity = json!({"storage": requested});
    // The claim's status says that the expansion is complete, so it changes last.
    let on_success = if size::parse(&volume.spec.capacity.storage) < Some(bytes) {
        volume.action(Change::Patch(json!({"spec": {"capacity": capacity}})))
    } else {
        let others: Vec<_> = claim.status.conditions.iter().filter(|condition| !is_resize_pending(condition)).collect();
        claim.action(Change::PatchStatus(json!({"status": {"capacity": capacity, "conditions": others}})))
    };
    Ok(DiskOperation { node, request: Request::Expand { at, bytes }, claim: Some(claim.clone()), on_success })
}

fn delete(volume: &Volume, observed: &ObservedVolumes) -> Result<DiskOperation, &'static str> {
    let at = location(volume)
        .filter(|at| at.name == volume.name())
        .ok_or("its path is not one that evenkeel has made, so its data stays")?;
    let node = node_of(volume, observed)
        .ok_or("its node is gone, so its data cannot be removed; delete the volume yourself")?;
    Ok(DiskOperation { node, request: Request::Remove { at }, claim: None, on_success: volume.action(Change::Delete) })
}

fn node_of(volume: &Volume, observed: &ObservedVolumes) -> Option<String> {
    let [node] = volume.allowed_nodes(observed.nodes)?[..] else { return None };
    Some(node.name().into())
}
