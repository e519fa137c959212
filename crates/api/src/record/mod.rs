//! The cluster record: what is kept under `/evenkeel/` in the cluster's own etcd.

pub mod addons;
pub mod generations;
pub mod membership;
pub mod news;

use std::collections::BTreeMap;

use evenkeel_pki::Secrets;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::generations::{CLUSTER, Head};
use crate::{membership::Member, node_state::generations::Generation};

pub const PREFIX: &str = "/evenkeel/";
const FORMAT: u32 = 1;

pub type Entries = BTreeMap<String, Entry>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Vec<u8>,
    pub revision: i64,
}

/// It takes effect only if the key still has `seen_revision`, which is 0 for no key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub key: String,
    pub seen_revision: i64,
    /// Absent: delete the key.
    pub value: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("etcd holds the data of the cluster {found}, and this node belongs to {own}")]
    OtherCluster { found: String, own: String },
    #[error("{key} in etcd was written by a newer evenkeel, in format {format}")]
    Newer { key: String, format: u32 },
    #[error("{key} in etcd cannot be read: {why}")]
    Unreadable { key: String, why: Box<dyn std::error::Error + Send + Sync> },
    #[error("the cluster record lacks {0}")]
    Missing(String),
    #[error(transparent)]
    Seal(#[from] evenkeel_pki::Error),
    #[error("cannot write the cluster record: {0}")]
    Encode(#[from] serde_json::Error),
}

/// What one controller writes to the record.
#[derive(Clone, Debug, PartialEq)]
pub struct Publication {
    pub cluster_id: String,
    pub me: Member,
    pub generation: Generation,
    pub last_good: Option<Generation>,
    /// While it is the only member, its generations are the cluster's.
    pub publishes: bool,
}

/// The writes that bring the record up to date with this node. There are none when it is.
pub fn update(found: &Entries, publication: &Publication, secrets: &Secrets) -> Result<Vec<Write>, Error> {
    let Publication { cluster_id, me, publishes, .. } = publication;
    let head = if found.contains_key(CLUSTER) { Some(Head::read(found, cluster_id)?) } else { None };
    let before = membership::read_entries(found, None)?;
    let mut after = before.clone();
    if head.is_none() && before.members.is_empty() && before.removed.is_empty() {
        after.members.insert(me.id.clone(), me.clone());
    }
    let mut writes = membership::differences(found, &before, &after)?;
    if after.members.keys().eq([&me.id]) && after.rollout().is_none() && (*publishes || head.is_none()) {
        writes.extend(generations::publish(found, publication, secrets)?);
    } else if head.is_none() {
        return Err(Error::Missing(CLUSTER.into()));
    }
    // Writing the guard makes a concurrent join fail its comparison, so it cannot miss a new generation.
    if !writes.is_empty() || !found.contains_key(membership::GUARD) {
        writes.push(membership::guard(found)?);
    }
    Ok(writes)
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize, Deserialize)]
struct Nothing {}

fn encode(body: impl Serialize) -> Result<Vec<u8>, Error> {
    Ok(serde_json::to_vec(&Versioned { format: FORMAT, body })?)
}

fn decode<T: DeserializeOwned>(found: &Entries, key: &str) -> Result<T, Error> {
    let value = &found.get(key).ok_or_else(|| Error::Missing(key.into()))?.value;
    match parse::<Versioned<Nothing>>(key, value)?.format {
        FORMAT => Ok(parse::<Versioned<T>>(key, value)?.body),
        0 => Err(Error::Unreadable { key: key.into(), why: "there is no format 0".into() }),
        format => Err(Error::Newer { key: key.into(), format }),
    }
}

fn parse<T: DeserializeOwned>(key: &str, json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::Unreadable { key: key.into(), why: error.into() })
}

fn write(found: &Entries, key: String, value: Option<Vec<u8>>) -> Write {
    Write { seen_revision: found.get(&key).map_or(0, |entry| entry.revision), key, value }
}
