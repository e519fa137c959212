//! Which volumes are tied to a node, and where the PersistentVolumes and the nodes' disks disagree.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use evenkeel_api::{
    diagnosis::printable,
    volumes::{Location, Stored},
};
use serde::{Deserialize, Serialize};

use super::{
    local,
    objects::{Claim, Volume},
};

/// Every PersistentVolume in a backup by its name, with the location of those that are ours.
pub type BackedUp = BTreeMap<String, Option<Location>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub volumes: Vec<LocalVolume>,
    pub mismatches: Vec<Mismatch>,
}

/// A `local` or `hostPath` PersistentVolume that only one node can have, whoever has created it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalVolume {
    pub name: String,
    pub node: String,
    pub path: PathBuf,
    /// `NAMESPACE/NAME`.
    pub claim: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    pub node: String,
    pub warning: String,
}

/// What each member has on its disks, by its name. `None` if it did not answer.
pub type Disks = BTreeMap<String, Option<Vec<Stored>>>;

impl LocalVolume {
    fn of(volume: &Volume) -> Option<Self> {
        Some(Self {
            name: volume.metadata.name.clone(),
            node: volume.only_host()?.into(),
            path: volume.path()?.into(),
            claim: volume.claim().map(|(namespace, name)| format!("{namespace}/{name}")),
        })
    }

    /// Its name, with its claim.
    pub fn title(&self) -> String {
        match &self.claim {
            Some(claim) => format!("{} (claim {claim})", self.name),
            None => self.name.clone(),
        }
    }

    /// One line of a list.
    pub fn line(&self) -> String {
        format!("  {}: {} on {}", self.title(), self.path.display(), self.node)
    }
}

impl Inventory {
    /// `claims` are read before `volumes`, and both before `disks`.
    pub fn of(claims: &[Claim], volumes: &[Volume], disks: &Disks) -> Self {
        let mut inventory = Self::default();
        // The data of a new volume exists before its PersistentVolume does.
        let mut being_provisioned = BTreeSet::new();
        for claim in claims.iter().filter(|claim| local::awaits_provisioning(claim)) {
            being_provisioned.insert(Location::of_claim(Path::new("/"), &claim.metadata.uid).name);
        }
        let mut accounted_for = BTreeSet::new();
        for object in volumes {
            let Some(volume) = LocalVolume::of(object) else { continue };
            if let Some(at) = Location::of_data(&volume.path) {
                if !local::awaits_deletion(object) {
                    inventory.mismatches.extend(missing_data(&volume, &at, disks));
                }
                accounted_for.insert((volume.node.clone(), at.name));
            }
            inventory.volumes.push(volume);
        }
        for (node, found) in disks {
            for stored in found.iter().flatten() {
                let name = &stored.at.name;
                if !being_provisioned.contains(name) && !accounted_for.contains(&(node.clone(), name.clone())) {
                    let path = printable(&stored.path().to_string_lossy());
                    let warning = format!(
                        "{path} on {node} holds data that no PersistentVolume refers to; make one for it, or delete it"
                    );
                    inventory.mismatches.push(Mismatch { node: node.clone(), warning });
                }
            }
        }
        inventory
    }

    /// The part that is about one node.
    pub fn on(mut self, node: &str) -> Self {
        self.volumes.retain(|volume| volume.node == node);
        self.mismatches.retain(|mismatch| mismatch.node == node);
        self
    }
}

fn missing_data(volume: &LocalVolume, at: &Location, disks: &Disks) -> Option<Mismatch> {
    let node = &volume.node;
    let why = match disks.get(node) {
        None => format!("its node {node} is not in the cluster"),
        Some(Some(found)) if found.iter().all(|stored| stored.at.name != at.name) => {
            format!("{node} does not have {}", at.directory().display())
        }
        Some(_) => return None,
    };
    let warning = format!(
        "the data of the volume {} is gone: {why}; bring it back, or delete the claim and the volume",
        volume.title()
    );
    Some(Mismatch { node: node.clone(), warning })
}

/// What a restore does to local volumes. `present` is absent if the cluster does not answer, and `here` is what this
/// host's disks hold.
pub fn restore_consequences(backup: &BackedUp, present: Option<&[LocalVolume]>, here: &[Stored]) -> Vec<String> {
    let is_in_backup = |name: &str| backup.contains_key(name) || backup.values().flatten().any(|at| at.name == name);
    let listed = present.unwrap_or_default();
    let is_listed = |name: &str| listed.iter().any(|volume| volume.name == name);

    let mut stranded = Vec::new();
    for volume in listed.iter().filter(|volume| !is_in_backup(&volume.name)) {
        stranded.push(volume.line());
    }
    for stored in here.iter().filter(|stored| !is_in_backup(&stored.at.name) && !is_listed(&stored.at.name)) {
        stranded.push(format!("  {}: {} on this host", stored.at.name, stored.path().display()));
    }
    let mut missing = Vec::new();
    for (name, at) in backup {
        if let Some(at) = at
            && !is_listed(name)
            && here.iter().all(|stored| stored.at.name != at.name)
        {
            missing.push(format!("  {name}: {}", at.directory().display()));
        }
    }

    let mut lines = Vec::new();
    if !stranded.is_empty() {
        lines.push("These local volumes are not in the backup. Their data stays, but no claim leads to it:".into());
        lines.extend(stranded);
    }
    if !missing.is_empty() {
        lines.push(match present {
            Some(_) => "These local volumes have been deleted since, and come back without their data:".into(),
            None => "The data of these local volumes is neither in the backup nor on this host:".into(),
        });
        lines.extend(missing);
    }
    if present.is_none() && !backup.is_empty() {
        lines.push("Afterwards, `evenkeel status` compares the volumes with what every node has.".into());
    }
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{kubernetes::json_view::read, storage::HOSTNAME};

    fn volume(uid: &str, node: &str) -> Volume {
        let rule = json!({"key": HOSTNAME, "operator": "In", "values": [node]});
        read(&json!({
            "metadata": {"name": format!("pvc-{uid}")},
            "spec": {
                "claimRef": {"namespace": "shop", "name": uid},
                "local": {"path": format!("/v/pvc-{uid}/data")},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
            },
        }))
    }

    fn stored(uid: &str) -> Stored {
        Stored { at: Location::of_claim(Path::new("/v"), uid), is_image: true }
    }

    #[test]
    fn missing_data_and_data_without_a_volume_are_named_but_not_on_a_node_that_does_not_answer() {
        let annotations = json!({"volume.kubernetes.io/storage-provisioner": local::PROVISIONER});
        let claims = [read(&json!({"metadata": {"uid": "new", "annotations": annotations}}))];
        let volumes = [volume("whole", "a"), volume("lost", "a"), volume("unknown", "silent"), volume("left", "gone")];
        let on_a = ["whole", "new", "stray"].map(stored).into();
        let inventory = Inventory::of(&claims, &volumes, &[("a".into(), Some(on_a)), ("silent".into(), None)].into());
        let warnings = Vec::from_iter(inventory.mismatches.iter().map(|mismatch| mismatch.warning.as_str()));
        let [lost, left, stray] = warnings[..] else { panic!("{warnings:#?}") };
        assert!(lost.contains("pvc-lost (claim shop/lost) is gone: a does not have /v/pvc-lost;"), "{lost}");
        assert!(left.contains("pvc-left (claim shop/left) is gone: its node gone is not in the cluster"), "{left}");
        assert!(stray.starts_with("/v/pvc-stray.img on a holds data"), "{stray}");
        let of_one = inventory.on("gone");
        assert_eq!((of_one.volumes.len(), of_one.mismatches.len()), (1, 1));
    }

    #[test]
    fn a_restore_names_newer_volumes_and_deleted_ones_but_none_of_another_provisioner() {
        let mut backup = BackedUp::from([("pvc-of-csi".into(), None)]);
        for Stored { at, .. } in ["kept", "deleted"].map(stored) {
            backup.insert(at.name.clone(), Some(at));
        }
        let present = [volume("kept", "b"), volume("newer", "a")].map(|object| LocalVolume::of(&object).unwrap());
        let items = |present| {
            let mut lines = restore_consequences(&backup, present, &[stored("newer")]);
            lines.retain(|line| line.starts_with(' '));
            lines
        };
        assert_eq!(
            items(Some(&present)),
            ["  pvc-newer (claim shop/newer): /v/pvc-newer/data on a", "  pvc-deleted: /v/pvc-deleted"]
        );
        assert_eq!(
            items(None),
            ["  pvc-newer: /v/pvc-newer.img on this host", "  pvc-deleted: /v/pvc-deleted", "  pvc-kept: /v/pvc-kept"]
        );
    }
}
