//! One add-on's next step: install, repair, roll back, prune or remove it. [`super::prune`] says what a prune deletes.
//!
//! The step follows from its entry in etcd and one observation of the cluster, so any controller can resume at any
//! point.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

use evenkeel_api::addons::{AddonStatus, State};
use evenkeel_config::{Addon, ProtectedKind, Sha256};
use serde::{Deserialize, Serialize};

use super::{DesiredAddon, health::Health, helm::Revision, objects::ObjectRef};

/// With their backoff, this many attempts take about two minutes.
const MOST_HALF_DONE_ATTEMPTS: u32 = 12;

/// An add-on's state in etcd. It is written before any of the add-on's objects, and deleted after all of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub is_chart: bool,
    pub namespace: String,
    /// Helm may have changed the release for us. Until then, one of that name is the operator's.
    pub has_release: bool,
    /// This and `prune` are copied from the config, because they are needed after the add-on is removed from it.
    pub depends_on: BTreeSet<String>,
    pub prune: BTreeSet<ProtectedKind>,
    /// The last release that was applied in full. Absent from the start of a step that changes objects until it
    /// succeeds.
    pub applied: Option<Release>,
    /// The last release that was ready.
    pub good: Option<Release>,
    #[serde(rename = "tries")]
    pub attempts: Option<Attempts>,
    /// The inventory of what we may have to prune. For a chart, that is only what Helm leaves behind.
    pub objects: BTreeSet<ObjectRef>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub digest: Sha256,
    /// Helm's revision. Manifests have none.
    pub revision: Option<u64>,
}

/// The attempts to install one release that has yet to become ready.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempts {
    pub digest: Sha256,
    pub failures: u32,
    /// Absent while the next attempt is under way.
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
    /// Absent if the config no longer names it.
    pub addon: Option<&'a Addon>,
    /// Absent if it is to be removed.
    pub desired: Option<&'a DesiredAddon>,
    pub entry: Option<&'a Entry>,
    /// The newest revision of its Helm release.
    pub revision: Option<&'a Revision>,
    /// This and the next two are about the release that is [`Entry::present`].
    pub health: Health,
    pub has_drifted: bool,
    pub has_leftovers: bool,
    pub blocker: Option<&'a str>,
    /// False while the config may yet be rolled back, so that nothing is deleted for it.
    pub may_prune: bool,
    /// Since the entry, the release, the desired state or the blocker last changed.
    pub waited: Duration,
    pub down_for: Duration,
    /// A command has asked to retry what has failed.
    pub is_retry_requested: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AddonStep {
    Install,
    /// Restores the last good release.
    RollBack,
    /// Applies drifted objects again.
    Repair,
    /// Records the release as the last good one.
    Confirm,
    /// Deletes the objects that only earlier releases had.
    Prune,
    /// Deletes the revision that a killed Helm has left pending.
    DropPendingRevision,
    /// Uninstalls it, and prunes all of its objects.
    Remove,
    /// Stores this entry, and changes nothing else.
    Store(Box<Entry>),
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
            Self::RollBack => "rolling back to its last good release",
            Self::Repair => "repairing its objects",
            Self::Prune => "pruning its old objects",
            Self::Confirm | Self::Store(_) => "storing its state",
            Self::DropPendingRevision => "recovering a release that was left pending",
            Self::Remove => "removing",
        }
    }
}

impl Entry {
    /// The release whose objects are in the cluster, unless a step is half done or someone else has changed the
    /// release.
    pub fn present(&self, revision: Option<&Revision>) -> Option<Release> {
        let deployed = revision.filter(|revision| revision.is_deployed()).map(|revision| revision.number);
        self.applied.filter(|applied| applied.revision == deployed)
    }

    /// If not, it is removed and installed anew.
    fn can_upgrade_to(&self, desired: &DesiredAddon) -> bool {
        self.is_chart == desired.is_chart() && (!self.is_chart || self.namespace == desired.namespace)
    }

    pub fn with_settings_of(&self, addon: &Addon) -> Self {
        let depends_on = if addon.enabled { addon.depends_on.clone() } else { self.depends_on.clone() };
        Self { depends_on, prune: addon.prune.clone(), ..self.clone() }
    }

    /// Why the newest attempt has failed, whichever release it was for.
    pub fn last_failure(&self) -> Option<&Failure> {
        self.attempts.as_ref()?.failure.as_ref()
    }

    fn attempts_for(&self, digest: Sha256) -> Option<&Attempts> {
        self.attempts.as_ref().filter(|attempts| attempts.digest == digest)
    }

    fn failure(&self, digest: Sha256) -> Option<&Failure> {
        self.attempts_for(digest)?.failure.as_ref()
    }

    fn failures(&self, digest: Sha256) -> u32 {
        self.attempts_for(digest).map_or(0, |attempts| attempts.failures)
    }

    pub fn begin_attempt(&mut self, digest: Sha256) {
        self.attempts = Some(Attempts { digest, failures: self.failures(digest), failure: None });
    }

    pub fn fail(&mut self, digest: Sha256, reason: &str, is_lasting: bool) {
        let failures = self.failures(digest).saturating_add(1);
        // An upgrade must not stay half done for ever.
        let is_stuck = self.good.is_some() && self.applied.is_none() && failures >= MOST_HALF_DONE_ATTEMPTS;
        let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(700).collect();
        let failure = Some(Failure { reason, is_lasting: is_lasting || is_stuck });
        self.attempts = Some(Attempts { digest, failures, failure });
    }

    /// For a rollback that cannot work, as when a claim has grown and cannot shrink.
    pub fn give_up_rollback(&mut self, why: &str) {
        self.good = None;
        if let Some(Attempts { digest, failure: Some(failure), .. }) = self.attempts.clone() {
            self.fail(digest, &format!("{}; it cannot go back: {why}", failure.reason), true);
        }
    }

    /// Each attempt to upgrade disturbs the release that works, so those are rare.
    fn backoff(&self, digest: Sha256, failure: &Failure) -> Duration {
        let (first, longest) = match (failure.is_lasting, self.good) {
            (false, _) => (1, 15),
            (true, None) => (30, 600),
            (true, Some(_)) => (600, 6 * 3600),
        };
        Duration::from_secs((first << self.failures(digest).saturating_sub(1).min(16)).min(longest))
    }
}

pub fn decide(observed: &ObservedAddon) -> Decision {
    let blocked = observed.blocker.map(|other| Decision::Rest(State::Waiting.because(format!("for {other}"))));
    let Some(entry) = observed.entry else {
        return match observed.desired {
            Some(_) => blocked.unwrap_or(Decision::Do(AddonStep::Install)),
            None => Decision::Rest(State::Gone.into()),
        };
    };
    if observed.may_prune
        && let Some(updated) = observed.addon.map(|addon| entry.with_settings_of(addon))
        && updated != *entry
    {
        return store(updated);
    }
    let (addon, desired) = match (observed.addon, observed.desired) {
        (Some(addon), Some(desired)) if entry.can_upgrade_to(desired) => (addon, desired),
        _ if observed.may_prune => return blocked.unwrap_or(Decision::Do(AddonStep::Remove)),
        _ => return Decision::Rest(State::Working.because("it is removed once the change has passed")),
    };
    if observed.revision.is_some_and(Revision::is_pending) {
        // With `applied`, no step of ours has begun, so the operator may be running Helm.
        let is_from_our_step = entry.has_release && entry.applied.is_none();
        if is_from_our_step || observed.waited > addon.timeout.0 {
            return Decision::Do(AddonStep::DropPendingRevision);
        }
        return Decision::Rest(State::Working.because("Helm is working on its release"));
    }
    if entry.attempts.as_ref().is_some_and(|attempts| attempts.digest != desired.digest) {
        return store(Entry { attempts: None, ..entry.clone() });
    }
    let present = entry.present(observed.revision).map(|release| release.digest);
    let failure = entry.failure(desired.digest);
    let rollback_target = entry.good.map(|good| good.digest).filter(|good| *good != desired.digest);
    if rollback_target.is_some() && present != rollback_target && failure.is_some_and(|failure| failure.is_lasting) {
        return Decision::Do(AddonStep::RollBack);
    }
    let is_installed = present == Some(desired.digest);
    let is_due = failure
        .is_none_or(|failure| observed.is_retry_requested || observed.waited >= entry.backoff(desired.digest, failure));
    if !is_installed && is_due && blocked.is_none() {
        return Decision::Do(AddonStep::Install);
    }
    if observed.has_drifted && addon.repair {
        return Decision::Do(AddonStep::Repair);
    }
    if is_installed {
        return decide_by_health(observed, addon, entry, desired.digest);
    }
    match failure {
        Some(Failure { reason, is_lasting: true }) if rollback_target.is_some() => {
            Decision::Rest(State::Failed.because(format!("{reason}; its last good release runs")))
        }
        Some(Failure { reason, is_lasting: true }) => Decision::Rest(State::Failed.because(reason)),
        _ => {
            let reason = failure.map(|failure| failure.reason.clone());
            blocked.unwrap_or(Decision::Rest(AddonStatus { state: State::Retrying, reason }))
        }
    }
}

/// For an add-on whose desired release is installed.
fn decide_by_health(observed: &ObservedAddon, addon: &Addon, entry: &Entry, digest: Sha256) -> Decision {
    let is_confirmed = entry.good == entry.applied;
    let has_failed = entry.failure(digest).is_some();
    let mut entry = entry.clone();
    match &observed.health {
        Health::Ready if !is_confirmed => Decision::Do(AddonStep::Confirm),
        Health::Ready if observed.has_leftovers && observed.may_prune => Decision::Do(AddonStep::Prune),
        Health::Ready => Decision::Rest(State::Ready.into()),
        // Nodes come and go, and their pods with them.
        Health::Degraded(why) if is_confirmed => Decision::Rest(State::Ready.because(why)),
        Health::Down(why) if is_confirmed && observed.down_for <= addon.timeout.0 => {
            Decision::Rest(State::Down.because(why))
        }
        Health::Down(why) | Health::Failed(why) if is_confirmed => Decision::Rest(State::Failed.because(why)),
        _ if has_failed && observed.is_retry_requested => {
            entry.begin_attempt(digest);
            store(entry)
        }
        Health::Degraded(why) | Health::Down(why) | Health::Failed(why) if has_failed => {
            Decision::Rest(State::Failed.because(why))
        }
        Health::Degraded(why) | Health::Down(why) if observed.waited <= addon.timeout.0 => {
            Decision::Rest(State::Working.because(why))
        }
        Health::Degraded(why) | Health::Down(why) | Health::Failed(why) => {
            entry.fail(digest, why, true);
            store(entry)
        }
    }
}

fn store(entry: Entry) -> Decision {
    Decision::Do(AddonStep::Store(entry.into()))
}
