//! Add-ons: the desired state of each, their dependencies, and what a command reports of them.
//!
//! - [`next_step`] decides when to install, repair, roll back, prune or remove one.
//! - [`prune`] decides which of its objects are deleted.
//! - [`health`] decides whether it is ready, and [`objects`] whether it has drifted.

pub mod built_in;
pub mod ca_certificates;
pub mod content;
pub mod crds;
pub mod errors;
pub mod health;
pub mod helm;
pub mod next_step;
pub mod objects;
pub mod prune;

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    addons::{AddonStatus, State, Statuses},
    diagnosis::Diagnosis,
    status::{Stage, StageState, Status},
};
use evenkeel_config::{Addon, COREDNS, Packed, Sha256, manifest, needs};
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::helm::Remote;

/// An add-on as it is to be installed.
#[derive(Clone, Debug, PartialEq)]
pub struct DesiredAddon {
    pub namespace: String,
    pub content: Content,
    pub values: Map<String, Value>,
    /// The digest of the other fields.
    pub digest: Sha256,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Content {
    Chart(Packed),
    Remote(Remote),
    Manifests(Vec<Value>),
}

impl DesiredAddon {
    /// Content that is in the asset store must have been put in place, with [`Addon::with_content`].
    pub fn of(addon: &Addon) -> Result<Self, String> {
        if addon.stored_content().is_some() {
            return Err("its content is in the asset store".into());
        }
        let content = match (Remote::of(addon), &addon.packed_chart, &addon.packed_manifests) {
            (Some(remote), ..) => Content::Remote(remote),
            (_, Some(chart), _) => Content::Chart(chart.clone()),
            (_, _, Some(packed)) => Content::Manifests(packed.objects()?),
            _ => Content::Manifests(manifest::objects(addon.manifests.as_deref().ok_or("it has no source")?)?),
        };
        let namespace = addon.namespace.clone().unwrap_or("default".into());
        let values = addon.values.clone();
        let digest = evenkeel_pki::sha256(json!([namespace, content, values]).to_string().as_bytes());
        Ok(Self { namespace, content, values, digest })
    }

    pub fn is_chart(&self) -> bool {
        !matches!(self.content, Content::Manifests(_))
    }
}

/// From each add-on's name to those that it depends on.
pub type Dependencies = BTreeMap<String, BTreeSet<String>>;

/// The dependencies of the enabled add-ons. CoreDNS needs the pod network, unless that needs CoreDNS.
pub fn dependencies(all: &BTreeMap<String, Addon>) -> Dependencies {
    let mut dependencies = Dependencies::new();
    let mut networks = Vec::new();
    for (name, addon) in all.iter().filter(|(_, addon)| addon.enabled) {
        dependencies.insert(name.clone(), addon.depends_on.clone());
        if addon.provides_network && !needs(all, name).contains(COREDNS) {
            networks.push(name.clone());
        }
    }
    dependencies.entry(COREDNS.into()).and_modify(|needed| needed.extend(networks));
    dependencies
}

/// The add-on that `name` must wait for: a dependency that is not ready, or, if `name` is being removed, a dependent
/// that is being removed too.
pub fn blocker(name: &str, wanted: &Dependencies, unwanted: &Dependencies, statuses: &Statuses) -> Option<String> {
    let is_ready = |other: &String| statuses.get(other).is_some_and(|status| status.state == State::Ready);
    match wanted.get(name) {
        Some(needed) => needed.iter().find(|other| !is_ready(other)).cloned(),
        None => unwanted.iter().find(|(_, needed)| needed.contains(name)).map(|(other, _)| other.clone()),
    }
}

/// A line for each add-on that is not ready.
pub fn unready(statuses: &Statuses) -> Vec<String> {
    let unready = statuses.iter().filter(|(_, status)| status.state != State::Ready);
    unready.map(|(name, status)| describe(name, status)).collect()
}

/// The status that knows the add-ons best. A controller whose own API server is down sees them as worse than they are.
pub fn best_view<'a>(all: impl Iterator<Item = &'a Status>) -> Option<&'a Status> {
    let views = all.filter(|status| !status.addons.is_empty());
    views.min_by_key(|status| (!status.healthy, unready(&status.addons).len()))
}

pub fn describe(name: &str, AddonStatus { state, reason }: &AddonStatus) -> String {
    let state = if *state == State::Failed { "has failed".into() } else { format!("is not ready ({state})") };
    format!("the add-on {name} {state}{}", reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default())
}

/// A command's result, once no add-on can get any further by itself.
pub fn verdict(statuses: &Statuses) -> Option<Result<(), Diagnosis>> {
    let mut failed = Vec::new();
    let mut waiting = Vec::new();
    for (name, status) in statuses {
        match status.state {
            State::Working | State::Retrying | State::Down => return None,
            State::Failed => failed.push(describe(name, status)),
            State::Waiting => waiting.push(describe(name, status)),
            State::Ready | State::Gone => {}
        }
    }
    let Some((first, others)) = failed.split_first() else { return waiting.is_empty().then_some(Ok(())) };
    let hint = "the cluster and its other add-ons run on; it is tried again by itself, and at once by the same command";
    Some(Err(Diagnosis { message: first.clone(), details: [others, &waiting].concat(), hint: Some(hint.into()) }))
}

/// The last stage is done only when the add-ons are.
pub fn update_last_stage(stage: &mut Stage, statuses: &Statuses) {
    let unready = statuses.iter().filter(|(_, status)| status.state != State::Ready);
    let worst = unready.min_by_key(|(_, status)| (status.state != State::Failed, status.state == State::Waiting));
    if let Some((name, status)) = worst
        && stage.state == StageState::Done
    {
        stage.state = if status.state == State::Failed { StageState::Failed } else { StageState::Working };
        stage.reason = Some(format!("{name}: {}", status.reason.clone().unwrap_or(status.state.to_string())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statuses(states: &[(&str, State)]) -> Statuses {
        states.iter().map(|(name, state)| (name.to_string(), state.because("why"))).collect()
    }

    #[test]
    fn a_failure_is_reported_once_the_others_have_come_as_far_as_they_can() {
        let of = |other| verdict(&statuses(&[("bad", State::Failed), ("other", other)]));
        assert_eq!(of(State::Working), None);
        let diagnosis = of(State::Waiting).unwrap().unwrap_err();
        assert_eq!((&*diagnosis.message, diagnosis.details.len()), ("the add-on bad has failed: why", 1));
        assert_eq!(verdict(&statuses(&[("a", State::Ready), ("b", State::Waiting)])), None);
        assert_eq!(verdict(&statuses(&[("a", State::Ready)])), Some(Ok(())));
    }

    #[test]
    fn a_dependency_comes_first_and_goes_last() {
        let both: Dependencies = [("app".into(), ["base".into()].into()), ("base".into(), [].into())].into();
        let none = Dependencies::new();
        let down = statuses(&[("base", State::Down)]);
        assert_eq!(["app", "base"].map(|name| blocker(name, &both, &none, &down)), [Some("base".into()), None]);
        assert_eq!(["app", "base"].map(|name| blocker(name, &none, &both, &down)), [None, Some("app".into())]);
        assert_eq!(blocker("app", &both, &none, &statuses(&[("base", State::Ready)])), None);
    }

    #[test]
    fn only_what_is_installed_counts_as_a_change() {
        let text = "{apiVersion: v1, kind: Namespace, metadata: {name: a}}";
        let digest = |addon: Addon| DesiredAddon::of(&addon).unwrap().digest;
        let plain = Addon { manifests: Some(text.into()), ..Addon::default() };
        let commented = Addon { manifests: Some(format!("# Ours.\n{text}")), repair: false, ..Addon::default() };
        assert_eq!(digest(plain.clone()), digest(commented));
        assert_ne!(digest(plain.clone()), digest(Addon { namespace: Some("other".into()), ..plain }));
    }
}
