//! One add-on's next step.
//!
//! All follows from its entry in the record and one look at the cluster, so any controller can carry on at any point.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

use evenkeel_api::addons::{AddonStatus, State};
use evenkeel_config::{Addon, Precious, Sha256};
use serde::{Deserialize, Serialize};

use super::{DesiredAddon, health::Health, helm::Revision, objects::ObjectRef};

/// With the pauses between them, these many tries take some two minutes.
const MOST_HALF_DONE_TRIES: u32 = 12;

/// What the record knows of an add-on. It is written before anything of the add-on is, and deleted after all of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub is_chart: bool,
    pub namespace: String,
    /// Helm may have changed the release for us. Until then, one of that name is the operator's.
    pub has_release: bool,
    /// These two outlast the add-on's place in the config.
    pub depends_on: BTreeSet<String>,
    pub prune: BTreeSet<Precious>,
    /// What has last gone in whole. Absent from the start of a step that changes objects to its good end.
    pub applied: Option<Release>,
    /// What has last been ready.
    pub good: Option<Release>,
    pub tries: Option<Tries>,
    /// What we may have to prune. Of a chart, that is only what Helm leaves behind.
    pub objects: BTreeSet<ObjectRef>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub digest: Sha256,
    /// Helm's. Manifests have none.
    pub revision: Option<u64>,
}

/// Of one digest that has yet to become ready.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tries {
    pub digest: Sha256,
    pub failures: u32,
    /// Absent while the next try is under way.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub reason: String,
    /// It is unlikely to pass by itself.
    pub is_lasting: bool,
}

pub struct ObservedAddon<'a> {
    /// Absent: the config no longer names it.
    pub addon: Option<&'a Addon>,
    /// Absent: it is to go.
    pub wanted: Option<&'a DesiredAddon>,
    pub entry: Option<&'a Entry>,
    /// The newest of its Helm release.
    pub revision: Option<&'a Revision>,
    /// These three are about the release that is `present`.
    pub health: Health,
    pub has_drifted: bool,
    pub has_leftovers: bool,
    pub blocker: Option<&'a str>,
    /// A config that may yet be rolled back takes nothing away.
    pub may_prune: bool,
    /// Since the entry, the release, what is wanted or the blocker last changed.
    pub waited: Duration,
    pub down_for: Duration,
    /// A command wants what has failed to be tried again.
    pub is_asked: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AddonStep {
    Install,
    /// Puts the last good release back.
    GoBack,
    /// Puts drifted objects right.
    Repair,
    /// Notes the release as good, and prunes what only earlier ones had.
    Confirm,
    /// Deletes the revision that a killed Helm has left pending.
    Unstick,
    Remove,
    /// Stores this entry, and changes nothing else.
    Note(Box<Entry>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Do(AddonStep),
    Rest(AddonStatus),
}

impl AddonStep {
    pub fn doing(&self) -> &'static str {
        match self {
            Self::Install => "installing",
            Self::GoBack => "going back to its last good release",
            Self::Repair => "putting its objects right",
            Self::Confirm | Self::Note(_) => "noting its state",
            Self::Unstick => "recovering a release that was left pending",
            Self::Remove => "removing",
        }
    }
}

impl Entry {
    /// The release whose objects are in the cluster, unless a step is half done or another has changed the release.
    pub fn present(&self, revision: Option<&Revision>) -> Option<Release> {
        self.applied.filter(|applied| applied.revision == revision.filter(|it| it.is_deployed()).map(|it| it.number))
    }

    /// Whether `wanted` can be an upgrade of it.
    pub fn fits(&self, wanted: &DesiredAddon) -> bool {
        self.is_chart == wanted.is_chart() && (!self.is_chart || self.namespace == wanted.namespace)
    }

    pub fn following(&self, addon: &Addon) -> Self {
        let depends_on = if addon.enabled { addon.depends_on.clone() } else { self.depends_on.clone() };
        Self { depends_on, prune: addon.prune.clone(), ..self.clone() }
    }

    fn failure(&self, digest: Sha256) -> Option<&Failure> {
        self.tries.as_ref().filter(|tries| tries.digest == digest)?.failure.as_ref()
    }

    fn failures(&self, digest: Sha256) -> u32 {
        self.tries.as_ref().filter(|tries| tries.digest == digest).map_or(0, |tries| tries.failures)
    }

    pub fn try_again(&mut self, digest: Sha256) {
        self.tries = Some(Tries { digest, failures: self.failures(digest), failure: None });
    }

    pub fn fail(&mut self, digest: Sha256, reason: &str, is_lasting: bool) {
        let failures = self.failures(digest).saturating_add(1);
        // An upgrade must not stay half done for ever.
        let is_stuck = self.good.is_some() && self.applied.is_none() && failures >= MOST_HALF_DONE_TRIES;
        let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(700).collect();
        let failure = Some(Failure { reason, is_lasting: is_lasting || is_stuck });
        self.tries = Some(Tries { digest, failures, failure });
    }

    /// As when a claim has grown, and cannot shrink.
    pub fn lose_way_back(&mut self, why: &str) {
        self.good = None;
        if let Some(Tries { digest, failure: Some(failure), .. }) = self.tries.clone() {
            self.fail(digest, &format!("{}; it cannot go back: {why}", failure.reason), true);
        }
    }

    /// Each try of an upgrade disturbs the release that works, so those are rare.
    fn pause(&self, digest: Sha256, failure: &Failure) -> Duration {
        let (first, longest) = match (failure.is_lasting, self.good) {
            (false, _) => (1, 15),
            (true, None) => (30, 600),
            (true, Some(_)) => (600, 6 * 3600),
        };
        Duration::from_secs((first << self.failures(digest).saturating_sub(1).min(16)).min(longest))
    }
}

pub fn decide(scene: &ObservedAddon) -> Decision {
    let waiting = scene.blocker.map(|other| Decision::Rest(State::Waiting.because(format!("for {other}"))));
    let Some(entry) = scene.entry else {
        return match scene.wanted {
            Some(_) => waiting.unwrap_or(Decision::Do(AddonStep::Install)),
            None => Decision::Rest(State::Gone.into()),
        };
    };
    if let Some(followed) = scene.addon.map(|addon| entry.following(addon)).filter(|it| scene.may_prune && it != entry)
    {
        return Decision::Do(AddonStep::Note(followed.into()));
    }
    let Some((addon, wanted)) = scene.addon.zip(scene.wanted).filter(|(_, wanted)| entry.fits(wanted)) else {
        return match scene.may_prune {
            true => waiting.unwrap_or(Decision::Do(AddonStep::Remove)),
            false => Decision::Rest(State::Working.because("it is removed once the change has passed")),
        };
    };
    if scene.revision.is_some_and(Revision::is_pending) {
        // With `applied`, no step of ours has begun, so it may be the operator's own Helm at work.
        return match (entry.has_release && entry.applied.is_none()) || scene.waited > addon.timeout.0 {
            true => Decision::Do(AddonStep::Unstick),
            false => Decision::Rest(State::Working.because("Helm is at work on its release")),
        };
    }
    if entry.tries.as_ref().is_some_and(|tries| tries.digest != wanted.digest) {
        return Decision::Do(AddonStep::Note(Entry { tries: None, ..entry.clone() }.into()));
    }
    let present = entry.present(scene.revision).map(|it| it.digest);
    let failure = entry.failure(wanted.digest);
    let way_back = entry.good.map(|good| good.digest).filter(|good| *good != wanted.digest);
    if way_back.is_some() && present != way_back && failure.is_some_and(|failure| failure.is_lasting) {
        return Decision::Do(AddonStep::GoBack);
    }
    let is_in = present == Some(wanted.digest);
    let is_due = failure.is_none_or(|it| scene.is_asked || scene.waited >= entry.pause(wanted.digest, it));
    match failure {
        _ if !is_in && is_due && waiting.is_none() => Decision::Do(AddonStep::Install),
        _ if scene.has_drifted && addon.repair => Decision::Do(AddonStep::Repair),
        _ if is_in => judge(scene, addon, entry, wanted.digest),
        Some(Failure { reason, is_lasting: true }) if way_back.is_some() => {
            Decision::Rest(State::Failed.because(format!("{reason}; its last good release runs")))
        }
        Some(Failure { reason, is_lasting: true }) => Decision::Rest(State::Failed.because(reason)),
        failure => waiting.unwrap_or_else(|| {
            Decision::Rest(AddonStatus { state: State::Retrying, reason: failure.map(|it| it.reason.clone()) })
        }),
    }
}

/// What is wanted is in the cluster.
fn judge(scene: &ObservedAddon, addon: &Addon, entry: &Entry, digest: Sha256) -> Decision {
    let is_proven = entry.good == entry.applied;
    let has_failed = entry.failure(digest).is_some();
    let noted = |change: &dyn Fn(&mut Entry)| {
        let mut entry = entry.clone();
        change(&mut entry);
        Decision::Do(AddonStep::Note(entry.into()))
    };
    match &scene.health {
        Health::Ready if !is_proven || (scene.has_leftovers && scene.may_prune) => Decision::Do(AddonStep::Confirm),
        Health::Ready => Decision::Rest(State::Ready.into()),
        // Nodes come and go, and their pods with them.
        Health::Partly(why) if is_proven => Decision::Rest(State::Ready.because(why)),
        Health::Down(why) if is_proven && scene.down_for <= addon.timeout.0 => Decision::Rest(State::Down.because(why)),
        Health::Down(why) | Health::Hopeless(why) if is_proven => Decision::Rest(State::Failed.because(why)),
        _ if has_failed && scene.is_asked => noted(&|entry| entry.try_again(digest)),
        Health::Partly(why) | Health::Down(why) | Health::Hopeless(why) if has_failed => {
            Decision::Rest(State::Failed.because(why))
        }
        Health::Partly(why) | Health::Down(why) if scene.waited <= addon.timeout.0 => {
            Decision::Rest(State::Working.because(why))
        }
        Health::Partly(why) | Health::Down(why) | Health::Hopeless(why) => {
            noted(&|entry| entry.fail(digest, why, true))
        }
    }
}
