//! What the store remembers, so that nothing is fetched twice. Losing it costs only time.

use std::{collections::BTreeMap, fs::File, path::PathBuf};

use evenkeel_api::assets::{AssetRequest, AssetSet};
use evenkeel_config::Sha256;
use evenkeel_host::files;
use serde::{Deserialize, Serialize};

use crate::{
    digest::Content,
    error::{Cannot, Error, Result},
    store::{Files, Store},
};

pub(crate) const MODE: u32 = 0o600;
const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    version: u64,
    /// The latest is last.
    pub sets: Vec<Resolved>,
    /// The binaries that one download or package held, all of which have run.
    pub parts: BTreeMap<String, Files>,
    /// By digest where one was given, or else by path.
    pub bundles: BTreeMap<String, Unpacked>,
    /// Image archives, by the digest of their inputs.
    pub images: BTreeMap<Sha256, Content>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resolved {
    pub request: AssetRequest,
    pub set: AssetSet,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Unpacked {
    pub manifest: Sha256,
    pub set: AssetSet,
}

impl Index {
    pub fn path(store: &Store) -> PathBuf {
        store.root().join("index.json")
    }

    /// A missing or damaged index is an empty one. One from a later release is refused, so that it is not overwritten.
    pub fn read(store: &Store) -> Result<Self> {
        let path = Self::path(store);
        let bytes = files::read_if_present(&path)?.unwrap_or_default();
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        match json["version"].as_u64() {
            Some(version) if version > VERSION => {
                Err(Error::permanent(format!("{} has format {version}, from a newer evenkeel", path.display()))
                    .with_hint("use that release, or remove the file"))
            }
            _ => Ok(serde_json::from_value(json).unwrap_or_default()),
        }
    }

    /// Writes only if `change` changes something.
    pub fn update(store: &Store, change: impl FnOnce(&mut Self)) -> Result<()> {
        let lock = File::open(store.root()).cannot("open", store.root())?;
        lock.lock().cannot("lock", store.root())?;
        let mut index = Self { version: VERSION, ..Self::read(store)? };
        change(&mut index);
        let json = serde_json::to_vec_pretty(&index).map_err(anyhow::Error::from)?;
        files::ensure_file(&Self::path(store), &json, MODE)?;
        Ok(())
    }

    pub fn set_latest(&mut self, request: &AssetRequest, set: &AssetSet) {
        self.sets.retain(|known| known.request != *request);
        self.sets.push(Resolved { request: request.clone(), set: set.clone() });
    }
}
