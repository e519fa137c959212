//! What a backup holds. Its parts come in this order: the manifest, the secrets, the node, the databases, the add-ons'
//! content, the digests.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use evenkeel_api::node_state::local_etcd::DataVersions;
use evenkeel_config::{Component, Sha256};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// It also stands for the forms of the secrets and the node's state.
pub const FORMAT: u32 = 1;

pub(crate) const MANIFEST: &str = "evenkeel-backup.json";
pub(crate) const SECRETS: &str = "secrets.json";
pub(crate) const NODE: &str = "node.json";
/// Covers every other part, in the form that `sha256sum --check` reads.
pub(crate) const DIGESTS: &str = "SHA256SUMS";
pub(crate) const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format: u32,
    /// In Unix seconds.
    pub created_at: i64,
    pub cluster_id: String,
    pub epoch: u32,
    pub node: Maker,
    pub versions: DataVersions,
    /// For each etcd cluster, under its component's name, a revision up to which the backup holds every write.
    pub revisions: BTreeMap<Component, i64>,
    /// The charts and manifests that the config names by digest.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub content: BTreeSet<Sha256>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Maker {
    pub id: String,
    pub name: String,
}

pub(crate) fn database_name(member: Component) -> String {
    format!("{member}.db")
}

pub(crate) fn content_name(digest: Sha256) -> String {
    format!("content-{digest}.gz")
}

/// Hashes what is read through it.
pub(crate) struct Digesting<R> {
    inner: R,
    context: Context,
    pub size: u64,
}

impl<R> Digesting<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, context: Context::new(&SHA256), size: 0 }
    }

    /// Of all that has been read so far.
    pub fn digest(&self) -> Sha256 {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.context.clone().finish().as_ref());
        Sha256(bytes)
    }

    /// Its line in [`DIGESTS`].
    pub fn line(&self, name: &str) -> String {
        format!("{}  {name}\n", self.digest())
    }
}

impl<R: io::Read> io::Read for Digesting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.context.update(&buffer[..count]);
        self.size += count as u64;
        Ok(count)
    }
}
