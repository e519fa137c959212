//! The cluster's config in the record: its generations, and the entry that says which of them count.

use evenkeel_config::Config;
use evenkeel_pki::{Sealed, Secrets};
use serde::{Deserialize, Serialize};

use super::{Entries, Error, Publication, Write, decode, encode, parse, write};
use crate::{
    assets::{AssetRequest, AssetSet, Source},
    node_state::Generation,
};

pub const CLUSTER: &str = "/evenkeel/cluster";
pub(super) const GENERATIONS: &str = "/evenkeel/generations/";
pub(super) const KEPT_GENERATIONS: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Head {
    pub id: String,
    pub epoch: u32,
    pub generation: u64,
    pub last_good: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct GenerationEntry {
    /// A sealed [`Spec`]: a config can hold passwords, and a URL a token.
    spec: Sealed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub config: Config,
    pub request: AssetRequest,
    pub assets: Option<AssetSet>,
}

impl Head {
    pub fn read(found: &Entries, cluster_id: &str) -> Result<Self, Error> {
        let head: Self = decode(found, CLUSTER)?;
        if head.id != cluster_id {
            return Err(Error::OtherCluster { found: head.id, own: cluster_id.into() });
        }
        Ok(head)
    }

    pub fn last_good_key(&self) -> Option<String> {
        Some(key(self.epoch, self.last_good?))
    }

    /// Whether the present generation has passed verification.
    pub fn is_settled(&self) -> bool {
        self.last_good == Some(self.generation)
    }
}

impl Spec {
    pub fn read(found: &Entries, key: &str, secrets: &Secrets) -> Result<Self, Error> {
        let entry: GenerationEntry = decode(found, key)?;
        let plain = secrets.record.open(key, &entry.spec);
        parse(key, &plain.map_err(|error| Error::Unreadable { key: key.into(), why: error.to_string() })?)
    }

    fn write(&self, found: &Entries, key: &str, secrets: &Secrets) -> Result<Write, Error> {
        let entry = GenerationEntry { spec: secrets.record.seal(key, serde_json::to_vec(self)?)? };
        Ok(write(found, key.into(), Some(encode(entry)?)))
    }

    fn of(generation: &Generation, publisher: &str) -> Self {
        let mut config = generation.config.clone();
        // Without a name, the publisher's own document would seem to be any joiner's.
        if let Some(own) = generation.document.and_then(|index| config.nodes.get_mut(index)) {
            own.name.get_or_insert_with(|| publisher.into());
        }
        Self { config, request: generation.request.clone(), assets: generation.assets.clone() }
    }
}

/// Padded, so that the keys' order is the generations'.
fn key(epoch: u32, number: u64) -> String {
    format!("{GENERATIONS}{epoch:010}-{number:010}")
}

pub(super) fn publish(found: &Entries, publication: &Publication, secrets: &Secrets) -> Result<Vec<Write>, Error> {
    let Publication { cluster_id, me, generation, last_good, .. } = publication;
    let stored = decode::<Head>(found, CLUSTER).ok();
    // A node that has yet to hear of a restore must not take it back.
    let epoch = stored.iter().map(|head| head.epoch).fold(generation.epoch, u32::max);
    let head = Head {
        id: cluster_id.clone(),
        epoch,
        generation: generation.number,
        last_good: last_good.as_ref().map(|good| good.number),
    };
    let mut writes = Vec::new();
    if stored.as_ref() != Some(&head) {
        writes.push(write(found, CLUSTER.into(), Some(encode(head)?)));
    }
    let mut in_use = Vec::new();
    for generation in std::iter::once(generation).chain(last_good) {
        let (key, spec) = (key(epoch, generation.number), Spec::of(generation, &me.identity.name));
        if in_use.contains(&key) {
            continue;
        }
        match Spec::read(found, &key, secrets) {
            Ok(stored) if stored == spec => {}
            Err(newer @ Error::Newer { .. }) => return Err(newer),
            // This node holds the original, so a damaged copy can be replaced.
            _ => writes.push(spec.write(found, &key, secrets)?),
        }
        in_use.push(key);
    }
    let old = found.keys().filter(|key| key.starts_with(GENERATIONS)).rev().skip(KEPT_GENERATIONS);
    writes.extend(old.filter(|key| !in_use.contains(key)).map(|key| write(found, key.clone(), None)));
    Ok(writes)
}

/// Carries the last good generation into a new epoch. Joiners get their programs from `own`'s node from then on.
pub fn begin_epoch(found: &Entries, epoch: u32, own: &Generation, secrets: &Secrets) -> Result<Vec<Write>, Error> {
    let head = Head::read(found, &secrets.cluster_id)?;
    let number = head.last_good.unwrap_or(head.generation);
    let mut spec = Spec::read(found, &key(head.epoch, number), secrets)?;
    spec.assets = own.assets.clone().or(spec.assets);
    if own.request.source != Source::Cluster {
        spec.request = own.request.clone();
    }
    let head = Head { epoch, generation: number, last_good: Some(number), ..head };
    Ok(vec![spec.write(found, &key(epoch, number), secrets)?, write(found, CLUSTER.into(), Some(encode(head)?))])
}
