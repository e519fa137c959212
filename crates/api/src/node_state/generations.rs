//! The generations of its config that a node stores.

use std::collections::BTreeSet;

use evenkeel_config::{Config, Node, Origins, Secret, Sha256, SourceName};
use serde::{Deserialize, Serialize};

use crate::{
    assets::{Asset, AssetRequest, AssetSet, Binary, ExtraRequest, Source},
    diagnosis::Diagnosis,
    rollout::{
        Keys,
        progress::{Failure, Turn},
    },
};

/// The generations that a node runs, can go back to, and has rejected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generations {
    pub desired: Generation,
    /// The newest generation that passed verification.
    pub last_good: Option<Generation>,
    /// The newest generation, if it was rolled back.
    pub rejected: Option<Rejection>,
    pub following: Following,
    /// The secrets of the latest changes that were rolled back. The logs may still quote them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected_secrets: Vec<Secret>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generation {
    /// Raised by each restore. Generations are ordered by it first.
    pub epoch: u32,
    /// The cluster's. A change to this node's own document alone leaves it as it is, unless the node is alone.
    pub number: u64,
    /// This node's own count of what it has tried.
    pub serial: u64,
    /// It came from the cluster, and was not made on this node.
    pub is_followed: bool,
    /// Absent: those that the node has.
    pub keys: Option<Keys>,
    pub config: Config,
    /// Which of the config's Node documents is this node's.
    pub document: Option<usize>,
    pub origins: Origins,
    pub request: AssetRequest,
    /// What the request came to. It is kept, so that a newer evenkeel with newer defaults changes nothing.
    pub assets: Option<AssetSet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    pub number: u64,
    pub serial: u64,
    pub diagnosis: Diagnosis,
}

/// What one `up` asks for.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub config: Config,
    pub document: Option<usize>,
    pub origins: Origins,
    /// From the command line.
    pub source: Option<Source>,
}

impl Generation {
    pub fn node(&self) -> Option<&Node> {
        self.config.nodes.get(self.document?)
    }

    /// `fetched` is the request of an earlier `assets fetch`, which counts where nothing else names a source.
    pub fn first(proposal: Proposal, fetched: Option<AssetRequest>) -> Self {
        let named = proposal.source.clone().or(source_in(&proposal.config));
        let source = named.or(fetched.map(|request| request.source)).unwrap_or(Source::Upstream);
        let Proposal { config, document, origins, .. } = proposal;
        let request = request(&config, source);
        let assets = None;
        let keys = None;
        Self { epoch: 1, number: 1, serial: 1, is_followed: false, keys, request, config, document, origins, assets }
    }
}

pub fn source_in(config: &Config) -> Option<Source> {
    config.cluster.assets.source.map(|name| match name {
        SourceName::Upstream => Source::Upstream,
        SourceName::Packages => Source::Packages,
    })
}

pub fn request(config: &Config, source: Source) -> AssetRequest {
    let assets = &config.cluster.assets;
    let kubernetes = config.cluster.kubernetes.version;
    let mirror = assets.mirror.clone();
    let binaries = assets.binaries.clone();
    AssetRequest { source, kubernetes, mirror, binaries, extras: ExtraRequest::all(&config.cluster) }
}

impl Generations {
    pub fn next_serial(&self) -> u64 {
        let taken = self.rejected.iter().map(|rejected| rejected.serial).chain([self.following.last_serial]);
        taken.fold(self.desired.serial, u64::max) + 1
    }

    /// The generation to run now. While a new one's binaries are fetched, the last good one carries on.
    pub fn runnable(&self) -> Option<(&Generation, &AssetSet)> {
        std::iter::once(&self.desired)
            .chain(&self.last_good)
            .find_map(|generation| Some((generation, generation.assets.as_ref()?)))
    }

    /// The runnable generation, or the desired one while none has its binaries.
    pub fn running_generation(&self) -> &Generation {
        self.runnable().map_or(&self.desired, |(generation, _)| generation)
    }

    /// A change that has not passed verification, with a good generation to go back to.
    pub fn is_unconfirmed(&self) -> bool {
        self.last_good.as_ref().is_some_and(|good| good.serial != self.desired.serial)
    }

    /// Call before the desired generation gives way to one with the config `kept`.
    pub fn remember_secrets_beyond(&mut self, kept: &Config) {
        const MOST: usize = 64;
        const LONGEST: usize = 4096;
        let kept = BTreeSet::from_iter(kept.secrets());
        for secret in self.desired.config.secrets() {
            let is_known = kept.contains(&secret) || self.rejected_secrets.iter().any(|known| known.expose() == secret);
            if !is_known && secret.len() <= LONGEST {
                self.rejected_secrets.push(Secret::new(secret));
            }
        }
        self.rejected_secrets.drain(..self.rejected_secrets.len().saturating_sub(MOST));
    }

    pub fn running(&self) -> Option<u64> {
        self.last_good.as_ref().filter(|_| !self.following.is_unsure).map(|good| good.number)
    }

    /// Ends a trial that has not failed.
    pub fn withdraw(&mut self) {
        if let Some((_, good)) = self.following.unconfirmed.take().zip(self.last_good.clone()) {
            self.desired = good;
        }
    }

    /// The cluster may have rolled the generation back while the host was off, so it must be asked for again.
    pub fn after_boot(&mut self) {
        if self
            .following
            .unconfirmed
            .is_some_and(|unconfirmed| unconfirmed.turn.one_way.is_none() && !unconfirmed.is_irreversible)
        {
            self.withdraw();
        }
    }

    /// Absent: whichever is installed.
    pub fn agent(&self) -> Option<&Asset> {
        self.runnable()?.1.binaries.get(&Binary::Evenkeel)
    }

    /// What it ran before, if no other program has changed since.
    pub fn before_its_agent(&self) -> Option<&Generation> {
        let others = |generation: &Generation| generation.assets.clone().map(|set| set.with_agent(None));
        self.following.before.as_ref().filter(|before| others(before) == others(&self.desired))
    }
}

/// What a node stores of its part in rollouts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Following {
    /// What it ran before, until the whole cluster has settled on what it runs now.
    pub before: Option<Generation>,
    #[serde(rename = "trial")]
    pub unconfirmed: Option<UnconfirmedChange>,
    pub failure: Option<Failure>,
    /// The cluster has been restored, so the same number may stand for another generation.
    pub is_unsure: bool,
    pub last_serial: u64,
    /// How often an evenkeel that is not installed yet has been started, since its trial began or ended.
    pub agent_starts: u32,
    /// Every binary that a generation has brought into the store.
    #[serde(rename = "programs")]
    pub binaries: BTreeSet<Sha256>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnconfirmedChange {
    pub turn: Turn,
    /// The turn's one-way binary has answered.
    #[serde(rename = "isCrossed")]
    pub is_irreversible: bool,
}
