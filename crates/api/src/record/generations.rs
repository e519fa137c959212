//! The cluster's config in the record: its generations, and the entry that says which of them count.

use std::collections::BTreeMap;

use evenkeel_config::{Config, Node, Origins};
use evenkeel_pki::{Sealed, Secrets};
use serde::{Deserialize, Serialize};

use super::{Entries, Error, Publication, Write, decode, encode, parse, write};
use crate::{
    assets::{AssetRequest, AssetSet, Source},
    node_state::generations::Generation,
    rollout::{Keys, Step},
};

pub const CLUSTER: &str = "/evenkeel/cluster";
pub const GENERATIONS: &str = "/evenkeel/generations/";
pub const KEPT_GENERATIONS: usize = 20;

/// The entry at [`CLUSTER`], which says which generation the cluster runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Head {
    pub id: String,
    pub epoch: u32,
    pub generation: u64,
    pub last_good: Option<u64>,
    /// The latest generations that have passed verification.
    pub worked: Vec<u64>,
}

impl Head {
    pub fn read(found: &Entries, cluster_id: &str) -> Result<Self, Error> {
        let head: Self = decode(found, CLUSTER)?;
        if head.id != cluster_id {
            return Err(Error::OtherCluster { found: head.id, own: cluster_id.into() });
        }
        Ok(head)
    }

    pub fn at(mut self, generation: u64, last_good: Option<u64>) -> Self {
        self.worked.extend(last_good.filter(|good| !self.worked.contains(good)));
        self.worked.drain(..self.worked.len().saturating_sub(KEPT_GENERATIONS));
        Self { generation, last_good, ..self }
    }

    pub fn last_good_key(&self) -> Option<String> {
        Some(key(self.epoch, self.last_good?))
    }

    /// Whether the present generation has passed verification.
    pub fn is_settled(&self) -> bool {
        self.last_good == Some(self.generation)
    }
}

/// One generation of the whole cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub config: Config,
    pub request: AssetRequest,
    pub assets: Option<AssetSet>,
    pub origins: Origins,
    /// For each node's name, the generation in which the operator last gave it a document.
    pub given: BTreeMap<String, u64>,
    /// The Node documents that its command replaced, as the nodes ran them. `up` may have changed them there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<Node>,
    /// On the target of an upgrade: the steps before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// The keys that encrypt Secrets. Absent: those that the controllers have.
    pub keys: Option<Keys>,
    pub made: Option<Made>,
}

impl Spec {
    pub fn read(found: &Entries, key: &str, secrets: &Secrets) -> Result<Self, Error> {
        let entry: GenerationEntry = decode(found, key)?;
        let plain = secrets.record.open(key, &entry.spec);
        parse(key, &plain.map_err(|error| Error::Unreadable { key: key.into(), why: error.into() })?)
    }

    pub fn write(&self, found: &Entries, key: &str, secrets: &Secrets) -> Result<Write, Error> {
        let entry = GenerationEntry { spec: secrets.record.seal(key, serde_json::to_vec(self)?)? };
        Ok(write(found, key.into(), Some(encode(entry)?)))
    }

    fn of(generation: &Generation, publisher: &str) -> Self {
        let mut config = generation.config.clone();
        // Without a name, the publisher's own document would seem to be any joiner's.
        if let Some(own) = generation.document.and_then(|index| config.nodes.get_mut(index)) {
            own.name.get_or_insert_with(|| publisher.into());
        }
        let Generation { request, assets, keys, .. } = generation.clone();
        Self {
            config,
            request,
            assets,
            origins: Origins::default(),
            given: BTreeMap::new(),
            replaced: Vec::new(),
            steps: Vec::new(),
            keys,
            made: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct GenerationEntry {
    /// A sealed [`Spec`]: a config can hold passwords, and a URL a token.
    spec: Sealed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Made {
    /// In Unix seconds.
    pub at: i64,
    /// The name of the node on which the command ran.
    pub by: String,
    pub command: String,
    /// The generation that the command began from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<u64>,
}

/// Padded, so that the keys' order is the generations'.
pub fn key(epoch: u32, number: u64) -> String {
    format!("{GENERATIONS}{epoch:010}-{number:010}")
}

/// The numbers of one epoch's generations, in their order.
pub fn numbers(found: &Entries, epoch: u32) -> Vec<u64> {
    let prefix = format!("{GENERATIONS}{epoch:010}-");
    found.keys().filter_map(|key| key.strip_prefix(&prefix)?.parse().ok()).collect()
}

/// Deletes old generations, except those whose keys are `in_use`.
pub fn prune(found: &Entries, in_use: &[String]) -> Vec<Write> {
    let old = found.keys().filter(|key| key.starts_with(GENERATIONS)).rev().skip(KEPT_GENERATIONS);
    old.filter(|key| !in_use.contains(key)).map(|key| write(found, key.clone(), None)).collect()
}

pub fn publish(found: &Entries, publication: &Publication, secrets: &Secrets) -> Result<Vec<Write>, Error> {
    let Publication { cluster_id, me, generation, last_good, .. } = publication;
    let stored = decode::<Head>(found, CLUSTER).ok();
    // A node that does not know of a restore yet must not lower the epoch again.
    let epoch = stored.iter().map(|head| head.epoch).fold(generation.epoch, u32::max);
    let worked = stored.iter().flat_map(|head| head.worked.clone()).collect();
    let head = Head { id: cluster_id.clone(), epoch, generation: 0, last_good: None, worked };
    let head = head.at(generation.number, last_good.as_ref().map(|good| good.number));
    let mut writes = Vec::new();
    if stored.as_ref() != Some(&head) {
        writes.push(write(found, CLUSTER.into(), Some(encode(head)?)));
    }
    let mut in_use = Vec::new();
    for generation in std::iter::once(generation).chain(last_good) {
        let key = key(epoch, generation.number);
        let spec = Spec::of(generation, &me.identity.name);
        if in_use.contains(&key) {
            continue;
        }
        match Spec::read(found, &key, secrets) {
            // What came from the cluster is there in full, and the node has only its own part of it.
            Ok(stored) if stored == spec || generation.is_followed => {}
            Err(newer @ Error::Newer { .. }) => return Err(newer),
            // This node holds the original, so a damaged copy can be replaced.
            _ => writes.push(spec.write(found, &key, secrets)?),
        }
        in_use.push(key);
    }
    writes.extend(prune(found, &in_use));
    Ok(writes)
}

/// Begins an epoch with `own`, the generation of the node that carries the cluster on. The others then follow that.
pub fn begin_epoch(found: &Entries, epoch: u32, own: &Generation, secrets: &Secrets) -> Result<Vec<Write>, Error> {
    let head = Head::read(found, &secrets.cluster_id)?;
    let mut spec = Spec::read(found, &key(head.epoch, head.last_good.unwrap_or(head.generation)), secrets)?;
    spec.config.cluster = own.config.cluster.clone();
    spec.keys = Some(secrets.at_rest.clone());
    spec.assets = own.assets.clone().or(spec.assets);
    if own.request.source != Source::Cluster {
        spec.request = own.request.clone();
    }
    let head = Head { epoch, worked: Vec::new(), ..head }.at(own.number, Some(own.number));
    Ok(vec![spec.write(found, &key(epoch, own.number), secrets)?, write(found, CLUSTER.into(), Some(encode(head)?))])
}
