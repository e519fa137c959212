//! Charts and manifests that do not fit into etcd with the config. They go to the asset store, and the config names
//! them by digest.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Addon, Cluster, Config, Loaded, Packed, Sha256};

/// A generation is one value in etcd, whose limit is 1.5 MiB. Sealing adds a third to its size.
pub(crate) const LARGEST_CONFIG: usize = 900 << 10;
/// Moving less than this would free next to nothing.
const SMALLEST_MOVED: usize = 256;

/// Content for the asset store, by the digest of its gzip file.
pub type StoredContent = BTreeMap<Sha256, Packed>;

pub(crate) fn digest_of(bytes: &[u8]) -> Sha256 {
    let mut digest = [0; 32];
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    Sha256(digest)
}

impl Addon {
    /// The digest of its chart or manifests, if they are in the asset store.
    pub fn stored_content(&self) -> Option<Sha256> {
        self.packed_chart.iter().chain(&self.packed_manifests).find_map(Packed::stored_digest)
    }

    /// The same add-on, with the content in place of its digest.
    pub fn with_content(&self, content: Packed) -> Self {
        let mut addon = self.clone();
        let mut both = addon.packed_chart.iter_mut().chain(&mut addon.packed_manifests);
        if let Some(stored) = both.find(|packed| packed.stored_digest().is_some()) {
            *stored = content;
        }
        addon
    }
}

impl Cluster {
    /// That of disabled add-ons is included, because a later change may only turn them on.
    pub fn stored_content(&self) -> BTreeSet<Sha256> {
        self.addons.values().filter_map(Addon::stored_content).collect()
    }
}

impl Loaded {
    /// Call it after content has been added to the config.
    pub fn move_large_content(&mut self) {
        self.content.append(&mut move_large_content(&mut self.config));
    }
}

/// Takes out the largest charts and manifests until the config fits. One that fits stays as it is.
pub(crate) fn move_large_content(config: &mut Config) -> StoredContent {
    let mut size = serde_json::to_vec(config).map_or(0, |json| json.len());
    let addons = config.cluster.addons.values_mut();
    let mut all: Vec<_> =
        addons.flat_map(|addon| addon.packed_chart.iter_mut().chain(&mut addon.packed_manifests)).collect();
    all.sort_by_key(|packed| std::cmp::Reverse(packed.as_str().len()));
    let mut moved = StoredContent::new();
    for packed in all {
        if size <= LARGEST_CONFIG || packed.as_str().len() < SMALLEST_MOVED {
            break;
        }
        let Ok(compressed) = packed.compressed() else { continue };
        let digest = digest_of(&compressed);
        let content = std::mem::replace(packed, Packed::stored(digest));
        size = size - content.as_str().len() + packed.as_str().len();
        moved.insert(digest, content);
    }
    moved
}
