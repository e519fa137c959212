//! Reads the add-ons' content from the asset store. It is in memory only while it is worked on.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use anyhow::{Context, Result};
use evenkeel_api::{layout::Layout, node_state::NodeState, record::addons};
use evenkeel_assets::Store;
use evenkeel_config::{Addon, Packed, Sha256};
use evenkeel_host::memory;
use evenkeel_pki::Secrets;
use evenkeel_plan::addons::{DesiredAddon, content::addons_of};
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::Input;
use crate::clients::{cluster_store::in_time, etcd::Etcd};

/// A longer secret is not searched for in logs, which do not quote such values.
const LONGEST_QUOTED: usize = 16 << 10;

/// An add-on whose content has been read.
pub struct LoadedAddon {
    /// With the secrets of the content.
    pub input: Input,
    pub desired: DesiredAddon,
}

/// `None` if it is missing or damaged.
fn read(store: &Store, digest: Sha256) -> Result<Option<Packed>> {
    memory::map_large_blocks();
    Ok(store.read_content(digest)?.map(|bytes| Packed::of_compressed(&bytes)))
}

impl LoadedAddon {
    /// `None` while this controller lacks the content.
    pub async fn read(layout: &Layout, name: &str, input: &Input, digest: Sha256) -> Result<Option<Self>> {
        let store = Store::new(layout.store());
        let name = name.to_owned();
        let input = input.clone();
        let load = move || {
            let (Some(addon), Some(content)) = (&input.addon, read(&store, digest)?) else { return Ok(None) };
            let addon = addon.with_content(content);
            let content_secrets = addon.secrets(&name);
            let desired = DesiredAddon::of(&addon).map_err(anyhow::Error::msg)?;
            Ok(Some(Self { input: Input { content_secrets, ..input }, desired }))
        };
        spawn_blocking(load).await?
    }

    pub fn is_for(&self, input: &Input) -> bool {
        self.input == Input { content_secrets: self.input.content_secrets.clone(), ..input.clone() }
    }

    pub fn release(self) {
        spawn_blocking(move || {
            drop(self);
            memory::release();
        });
    }
}

/// The objects of manifests that may be in the store.
pub async fn objects_of(layout: &Layout, packed: Packed) -> Result<Vec<Value>> {
    let store = Store::new(layout.store());
    let unpack = move || {
        let packed = match packed.stored_digest() {
            Some(digest) => read(&store, digest)?.context("this controller lacks its last good manifests")?,
            None => packed,
        };
        packed.objects().map_err(anyhow::Error::msg)
    };
    spawn_blocking(unpack).await?
}

/// The stored manifests to which a failed upgrade would go back. No generation need name them any more.
pub async fn of_good_releases(etcd: &Etcd, secrets: &Secrets) -> Result<BTreeSet<Sha256>> {
    let found = in_time(etcd.list(&addons::manifests_key(""))).await?;
    // What cannot be read is of no use for going back, and must not stop a backup.
    let all = found.keys().filter_map(|key| addons::read::<Packed>(&found, key, secrets).ok().flatten());
    Ok(all.filter_map(|packed| packed.stored_digest()).collect())
}

/// What logs and support bundles hide beside the secrets of the config itself. Each file is read once.
#[derive(Default)]
pub struct ContentSecrets(BTreeMap<Sha256, Vec<String>>);

impl ContentSecrets {
    /// It blocks.
    pub fn of(&mut self, layout: &Layout, node: &NodeState) -> Vec<String> {
        let store = Store::new(layout.store());
        for digest in addons_of(node).filter(|addon| addon.has_manifests()).filter_map(Addon::stored_content) {
            if let Entry::Vacant(unread) = self.0.entry(digest)
                && let Ok(packed_manifests @ Some(_)) = read(&store, digest)
            {
                let mut secrets = Addon { packed_manifests, ..Addon::default() }.secrets("");
                secrets.retain(|secret| secret.len() <= LONGEST_QUOTED);
                unread.insert(secrets);
                memory::release();
            }
        }
        self.0.values().flatten().cloned().collect()
    }
}
