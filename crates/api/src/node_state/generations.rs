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

/// The generations that a node runs, can roll back to, and has rejected.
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

impl Generations {
    pub(super) fn new(desired: Generation) -> Self {
        Self { desired, last_good: None, rejected: None, following: Following::default(), rejected_secrets: Vec::new() }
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

    /// The number of the last good generation. Absent after a restore, when that number may mean another generation.
    pub fn running(&self) -> Option<u64> {
        if self.following.is_unsure { None } else { self.last_good.as_ref().map(|good| good.number) }
    }

    /// What the node ran before the present rollout, or else its last good generation.
    pub fn baseline(&self) -> Option<&Generation> {
        self.following.before.as_ref().or(self.last_good.as_ref())
    }

    /// Whether a change has yet to pass verification, and there is a good generation to roll back to.
    pub fn is_unconfirmed(&self) -> bool {
        self.last_good.as_ref().is_some_and(|good| good.serial != self.desired.serial)
    }

    pub fn next_serial(&self) -> u64 {
        let rejected = self.rejected.as_ref().map_or(0, |rejected| rejected.serial);
        self.desired.serial.max(self.following.last_serial).max(rejected) + 1
    }

    /// The evenkeel binary that is to be the agent. Absent: whichever is installed.
    pub fn agent(&self) -> Option<&Asset> {
        let (_, assets) = self.runnable()?;
        assets.binaries.get(&Binary::Evenkeel)
    }

    /// What the node ran before the present rollout, if no binary but evenkeel has changed since.
    pub fn before_its_agent(&self) -> Option<&Generation> {
        let others = |generation: &Generation| generation.assets.clone().map(|set| set.with_agent(None));
        self.following.before.as_ref().filter(|before| others(before) == others(&self.desired))
    }

    /// Starts a change that `up` has made on this node.
    pub fn begin_local_change(&mut self, next: Generation) {
        if next.serial != self.desired.serial {
            self.rejected = None;
            self.following.unconfirmed = None;
        }
        self.desired = next;
    }

    /// Starts to run a generation of the cluster's, in the node's turn of a rollout.
    pub fn begin_turn(&mut self, next: Generation, turn: Turn) {
        let following = &mut self.following;
        if following.before.is_none() {
            following.before = self.last_good.clone();
        }
        following.last_serial = following.last_serial.max(next.serial);
        following.failure = None;
        following.unconfirmed = Some(UnconfirmedChange { turn, is_irreversible: false });
        following.agent_starts = 0;
        self.rejected = None;
        self.desired = next;
    }

    /// Makes a verified generation the last good one. Returns whether that completes the change of a turn.
    pub fn confirm(&mut self, generation: Generation) -> bool {
        let ends_turn = generation.serial == self.desired.serial && self.following.unconfirmed.is_some();
        if ends_turn {
            self.following.unconfirmed = None;
            self.following.is_unsure = false;
            self.following.agent_starts = 0;
        }
        self.last_good = Some(generation);
        ends_turn
    }

    pub fn mark_irreversible(&mut self) {
        if let Some(change) = &mut self.following.unconfirmed {
            change.is_irreversible = true;
        }
    }

    /// Ends the change of a turn as failed, for the node to report. Returns that change, if there was one.
    pub fn fail_turn(&mut self, diagnosis: &Diagnosis) -> Option<UnconfirmedChange> {
        let change = self.following.unconfirmed.take()?;
        let Turn { generation, attempt, .. } = change.turn;
        self.following.failure = Some(Failure { generation, attempt, diagnosis: diagnosis.clone() });
        Some(change)
    }

    /// Returns to the last good generation, and records why the desired one was rejected.
    pub fn reject(&mut self, mut diagnosis: Diagnosis) {
        let Some(good) = self.last_good.clone() else { return };
        diagnosis.details.push(format!("the change was rolled back: the node returns to generation {}", good.number));
        self.rejected = Some(Rejection { number: self.desired.number, serial: self.desired.serial, diagnosis });
        self.remember_secrets_beyond(&good.config);
        self.desired = good;
    }

    /// Returns to the last good generation from the change of a turn, without counting that as a failure.
    pub fn withdraw(&mut self) {
        if self.following.unconfirmed.take().is_some()
            && let Some(good) = &self.last_good
        {
            self.desired = good.clone();
        }
    }

    /// The cluster may have rolled the generation back while the host was off, so the node must ask for it again.
    pub fn after_boot(&mut self) {
        if let Some(change) = self.following.unconfirmed
            && change.turn.one_way.is_none()
            && !change.is_irreversible
        {
            self.withdraw();
        }
    }

    /// Forgets what the node ran before the rollout, once it is back there or runs what the cluster has settled on.
    pub fn forget_baseline_if_unneeded(&mut self, settled: u64) {
        let is_back = self.following.before.as_ref().map(|before| before.number) == self.running();
        if self.following.unconfirmed.is_none() && (is_back || self.running() == Some(settled)) {
            self.following.before = None;
        }
    }

    /// Keeps the desired generation's secrets for redaction. Call it before the config `kept` replaces that one.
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generation {
    /// Raised by each restore. Generations are ordered by it first.
    pub epoch: u32,
    /// The cluster's count. A change to this node's own document alone leaves it as it is, unless the node is alone.
    pub number: u64,
    /// Counts the generations that this node has tried, including changes to its own document.
    pub serial: u64,
    /// It came from the cluster, and was not made on this node.
    pub is_followed: bool,
    /// The keys that encrypt Secrets. Absent: those that the node has.
    pub keys: Option<Keys>,
    pub config: Config,
    /// Which of the config's Node documents is this node's.
    pub document: Option<usize>,
    pub origins: Origins,
    pub request: AssetRequest,
    /// What the request resolved to. It is stored, so that a newer evenkeel with newer defaults changes nothing.
    pub assets: Option<AssetSet>,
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
    /// How often an evenkeel that is not installed yet has been started, since the turn began or was confirmed.
    pub agent_starts: u32,
    /// Every binary that a generation has brought into the store.
    #[serde(rename = "programs")]
    pub binaries: BTreeSet<Sha256>,
}

/// A change that the node has made in its turn of a rollout, and that has yet to pass verification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnconfirmedChange {
    pub turn: Turn,
    /// The new version of the turn's one-way binary has answered, so the node must not roll back.
    #[serde(rename = "isCrossed")]
    pub is_irreversible: bool,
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
    let extras = ExtraRequest::all(&config.cluster);
    AssetRequest { kubernetes, mirror, binaries, extras, ..AssetRequest::new(source) }
}
