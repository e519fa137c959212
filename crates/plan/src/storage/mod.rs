//! Volumes that are directories on nodes.
//!
//! - [`local`] provisions, expands and deletes the volumes of the built-in StorageClass.
//! - [`recycler`] places the controller manager's recycler pods, and [`takeover`] recycles what those cannot.
//! - [`inventory`] compares the volumes with what is on the nodes' disks.
//!
//! Each action is idempotent, and names follow from the claim, so all controllers do this work without a lease.

pub mod inventory;
pub mod local;
pub mod node;
pub mod objects;
pub mod recycler;
pub mod size;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod warnings;

use serde_json::Value;

use self::objects::{Claim, Node, Pod, ReclaimPolicy, StorageClass, Volume};
use crate::kubernetes::views::Metadata;

/// Each node gives this name to the helper image that it has built, so that a pod can name it for any node.
pub const HELPER_IMAGE: &str = "localhost/evenkeel/helper:local";
/// The label of every pod that works on a volume. Its value says what the pod does.
pub const HELPER_POD_LABEL: &str = "evenkeel/volume-chore";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// What the API server has just listed. Data is deleted on this evidence, so none of it may come from a cache.
pub struct ObservedVolumes<'a> {
    pub claims: &'a [Claim],
    pub volumes: &'a [Volume],
    pub classes: &'a [StorageClass],
    /// Those with [`HELPER_POD_LABEL`]. They must be listed before the volumes; [`takeover`] says why.
    pub pods: &'a [Pod],
    pub nodes: &'a [Node],
    pub recycler: &'a evenkeel_config::Recycler,
    /// The cluster has one node, and is not known to have had another.
    pub has_one_host: bool,
    /// In RFC 3339. What happened before this time is old enough that nothing else is still acting on it.
    pub a_while_ago: &'a str,
}

impl ObservedVolumes<'_> {
    fn is_old(&self, time: Option<&str>) -> bool {
        time.is_some_and(|time| time < self.a_while_ago)
    }

    fn is_old_pod(&self, pod: &Pod) -> bool {
        self.is_old(pod.metadata.creation_timestamp.as_deref())
    }
}

/// A request to the API server about one object of the core API.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeAction {
    pub kind: &'static str,
    /// As it was observed. A patch applies only to this version, and a deletion only to this UID.
    pub object: Metadata,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Create(Value),
    Delete,
    /// A merge patch.
    Patch(Value),
    /// A merge patch for the status subresource.
    PatchStatus(Value),
    /// Marks the pod as failed, with this message.
    Fail(String),
    /// Posts a warning Event about the object.
    Warn(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Work {
    /// For the nodes. Their replies lead to more actions.
    pub operations: Vec<local::DiskOperation>,
    /// For the API server.
    pub actions: Vec<VolumeAction>,
}

pub fn work(observed: &ObservedVolumes) -> Work {
    let templates = takeover::Templates::of(observed.recycler);
    let mut work = local::work(observed);
    work.actions.extend(recycler::actions(observed, &templates));
    work.actions.extend(takeover::actions(observed, &templates));
    work
}

/// Whether a volume waits to be provisioned, expanded, deleted or recycled.
pub fn has_pending_work(claims: &[Claim], volumes: &[Volume]) -> bool {
    claims.iter().any(local::awaits_provisioning)
        || volumes.iter().any(|volume| local::awaits_deletion(volume) || takeover::awaits_recycling(volume))
        || !local::expansions(claims, volumes).is_empty()
}

/// Whether a change to this claim may start or end an action.
pub fn is_relevant_claim(claim: &Claim) -> bool {
    local::awaits_provisioning(claim) || local::awaits_expansion(claim)
}

/// Whether a change to this volume may start or end an action.
pub fn is_relevant_volume(volume: &Volume) -> bool {
    local::awaits_deletion(volume)
        || volume.spec.local.is_some()
        || volume.spec.reclaim_policy == ReclaimPolicy::Recycle
}
