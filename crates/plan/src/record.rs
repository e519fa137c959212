//! The cluster record: what is kept under `/evenkeel/` in the cluster's own etcd.

use std::collections::BTreeMap;

use evenkeel_config::Config;
use evenkeel_pki::{Sealed, Secrets};
use serde::{Deserialize, Serialize};

use crate::{
    assets::{AssetRequest, AssetSet},
    identity::Identity,
    node_state::{Generation, NodeState},
};

pub const PREFIX: &str = "/evenkeel/";
const CLUSTER: &str = "/evenkeel/cluster";
const GENERATIONS: &str = "/evenkeel/generations/";
const KEPT_GENERATIONS: usize = 20;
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
    #[error("the cluster record was written by a newer evenkeel, in format {0}")]
    Newer(u32),
    #[error(transparent)]
    Seal(#[from] evenkeel_pki::Error),
    #[error("cannot write the cluster record: {0}")]
    Encode(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClusterEntry {
    format: u32,
    id: String,
    epoch: u32,
    generation: u64,
    last_good: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct GenerationEntry {
    format: u32,
    /// A sealed [`Spec`]: a config can hold passwords, and a URL a token.
    spec: Sealed,
}

#[derive(Serialize)]
struct Spec<'a> {
    config: &'a Config,
    request: &'a AssetRequest,
    assets: &'a Option<AssetSet>,
}

#[derive(Serialize)]
struct NodeEntry<'a> {
    format: u32,
    #[serde(flatten)]
    identity: &'a Identity,
    role: &'a str,
}

/// Padded, so that the keys' order is the generations'.
fn generation_key(generation: &Generation) -> String {
    format!("{GENERATIONS}{:06}-{:010}", generation.epoch, generation.number)
}

/// The writes that bring the record up to date with this node. There are none when it is.
pub fn update(found: &Entries, node: &NodeState, secrets: &Secrets) -> Result<Vec<Write>, Error> {
    match found.get(CLUSTER).and_then(|entry| serde_json::from_slice::<ClusterEntry>(&entry.value).ok()) {
        Some(cluster) if cluster.format > FORMAT => return Err(Error::Newer(cluster.format)),
        Some(cluster) if cluster.id != node.cluster_id => {
            return Err(Error::OtherCluster { found: cluster.id, own: node.cluster_id.clone() });
        }
        _ => {}
    }
    let Generation { epoch, number, config, request, assets, .. } = &node.desired;
    let last_good = node.last_good.as_ref();
    let cluster = ClusterEntry {
        format: FORMAT,
        id: node.cluster_id.clone(),
        epoch: *epoch,
        generation: *number,
        last_good: last_good.map(|good| good.number),
    };
    let member = NodeEntry { format: FORMAT, identity: &node.identity, role: "controller" };
    let mut wanted = vec![
        (CLUSTER.to_owned(), Some(serde_json::to_vec(&cluster)?)),
        (format!("{PREFIX}nodes/{}", node.id), Some(serde_json::to_vec(&member)?)),
    ];

    let (key, spec) = (generation_key(&node.desired), serde_json::to_vec(&Spec { config, request, assets })?);
    let stored = found.get(&key).and_then(|entry| serde_json::from_slice::<GenerationEntry>(&entry.value).ok());
    if stored.and_then(|entry| secrets.record.open(&key, &entry.spec).ok()).as_ref() != Some(&spec) {
        let entry = GenerationEntry { format: FORMAT, spec: secrets.record.seal(&key, spec)? };
        wanted.push((key.clone(), Some(serde_json::to_vec(&entry)?)));
    }
    let in_use = [Some(key), last_good.map(generation_key)];
    let old = found.keys().filter(|key| key.starts_with(GENERATIONS)).rev().skip(KEPT_GENERATIONS);
    wanted
        .extend(old.map(|key| Some(key.clone())).filter(|key| !in_use.contains(key)).flatten().map(|key| (key, None)));

    let differing =
        wanted.into_iter().filter(|(key, value)| found.get(key).map(|entry| &entry.value) != value.as_ref());
    Ok(differing
        .map(|(key, value)| Write { seen_revision: found.get(&key).map_or(0, |entry| entry.revision), key, value })
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node_state::tests::running;

    fn settle(entries: &mut Entries, node: &NodeState, secrets: &Secrets) -> usize {
        let writes = update(entries, node, secrets).unwrap();
        for Write { key, value, .. } in writes.clone() {
            match value {
                Some(value) => entries.insert(key, Entry { value, revision: 1 }),
                None => entries.remove(&key),
            };
        }
        writes.len()
    }

    #[test]
    fn the_record_is_written_once_and_shows_no_config() {
        let (mut entries, secrets) = (Entries::new(), Secrets::generate(0).unwrap());
        assert_eq!([settle(&mut entries, &running(), &secrets), settle(&mut entries, &running(), &secrets)], [3, 0]);
        assert!(entries.values().all(|entry| !String::from_utf8_lossy(&entry.value).contains("10.244")));
        let stranger = NodeState { cluster_id: "other".into(), ..running() };
        assert!(matches!(update(&entries, &stranger, &secrets), Err(Error::OtherCluster { .. })));
    }

    #[test]
    fn old_generations_go_but_never_the_last_good_one() {
        let (mut entries, mut node, secrets) = (Entries::new(), running(), Secrets::generate(0).unwrap());
        for number in 1..=30 {
            node.desired.number = number;
            settle(&mut entries, &node, &secrets);
        }
        settle(&mut entries, &node, &secrets);
        assert_eq!(entries.keys().filter(|key| key.starts_with(GENERATIONS)).count(), KEPT_GENERATIONS + 1);
        assert!(entries.contains_key("/evenkeel/generations/000001-0000000001"));
    }
}
