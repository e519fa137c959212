//! Reconciles one add-on with the config. Each has a reconciler of its own, so that none holds up another.
//!
//! Every controller observes it. One that finds a step to take does so under that add-on's lease. The step is decided
//! in [`evenkeel_plan::addons::next_step`], and what is pruned in [`evenkeel_plan::addons::prune`].

mod api;
pub mod ca_certificates;
pub mod content;
mod helm;
mod observe;
mod prune;
pub mod replication;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use evenkeel_api::{
    addons::{AddonStatus, State},
    membership::Membership,
    record::addons,
    status::Progress,
};
use evenkeel_config::{Addon, COREDNS, Packed, Sha256, Version};
use evenkeel_plan::{
    addons::{
        Dependencies, DesiredAddon, built_in,
        health::Health,
        helm::Revision,
        next_step::{self, AddonStep, Decision, Entry, ObservedAddon},
    },
    diagnostics::redaction,
};
use serde_json::Value;
use tokio::{sync::watch, time::sleep_until};
use tracing::debug;

use self::{
    api::Api,
    content::LoadedAddon,
    observe::{NotDrifted, Observation, Versions},
    steps::Steps,
};
use crate::{
    clients::cluster_store::{ClusterStore, in_time},
    runtime::{
        leader::Lease,
        reconciler::{Fault, Reconciler, Report},
    },
};

/// Something that undoes each of our steps must not keep us busy.
const MOST_STEPS: usize = 12;
const CONTENT_POLLED_EVERY: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(150);

#[derive(Clone, PartialEq)]
pub struct Input {
    /// Absent if the config no longer names it.
    pub addon: Option<Addon>,
    pub helm: PathBuf,
    pub helm_version: Version,
    pub dns_image: String,
    /// For pulling charts.
    pub environment: BTreeMap<String, String>,
    /// Those of content in the asset store. It is empty until that has been read.
    pub content_secrets: Vec<String>,
}

impl Input {
    fn secrets(&self, name: &str) -> Vec<String> {
        let own = self.addon.as_ref().map(|addon| addon.secrets(name)).unwrap_or_default();
        own.into_iter().chain(self.content_secrets.iter().cloned()).collect()
    }

    /// The digest of the content to install, if that is in the asset store.
    fn stored_content(&self) -> Option<Sha256> {
        self.addon.as_ref().filter(|addon| addon.enabled)?.stored_content()
    }

    /// Its manifests, as etcd keeps them for a rollback.
    fn packed_manifests(&self, objects: &[Value]) -> Result<Packed, String> {
        self.stored_content().map_or_else(|| Packed::of_objects(objects), |digest| Ok(Packed::stored(digest)))
    }

    /// Redacts the add-on's values from a message of the API server or a pod.
    fn without_values(&self, name: &str, message: &str) -> String {
        redaction::without(&self.secrets(name), message)
    }
}

/// Not part of the input, because a new input cancels the run and so kills Helm.
#[derive(Clone, Default, PartialEq)]
pub struct Constraints {
    pub blocker: Option<String>,
    pub may_prune: bool,
}

/// A change to any of this restarts the add-on's timeout and backoff.
#[derive(PartialEq)]
struct Situation {
    entry_revision: Option<i64>,
    helm_revision: Option<Revision>,
    desired: Option<Sha256>,
    blocker: Option<String>,
}

/// All that it followed from when an add-on was last found ready.
struct LastReady {
    input: Input,
    terms: Constraints,
    versions: Versions,
}

pub struct AddonReconciler {
    cluster_store: ClusterStore,
    name: String,
    /// Changes when a command asks to retry what has failed.
    retry_requests: watch::Receiver<()>,
    terms: watch::Receiver<Constraints>,
    since: Option<(Situation, Instant)>,
    down_since: Option<Instant>,
    not_drifted: NotDrifted,
    next_run_after: Instant,
    membership_revision: i64,
    /// Content from the asset store, which is held only until the add-on has settled.
    loaded: Option<LoadedAddon>,
    /// Spares reading that content again.
    last_ready: Option<LastReady>,
}

impl AddonReconciler {
    pub fn new(
        cluster_store: ClusterStore,
        name: String,
        retry_requests: watch::Receiver<()>,
        terms: watch::Receiver<Constraints>,
    ) -> Self {
        Self {
            cluster_store,
            name,
            retry_requests,
            terms,
            since: None,
            down_since: None,
            not_drifted: NotDrifted::new(),
            next_run_after: Instant::now(),
            membership_revision: 0,
            loaded: None,
            last_ready: None,
        }
    }

    /// False while this controller's config is not the cluster's, as when it has just come back.
    fn is_up_to_date(&self, membership: &Membership) -> Result<bool> {
        let own = self.cluster_store.store_context()?;
        Ok(membership.members.contains_key(&own.node_id)
            && (membership.members.len() == 1 || membership.generation == own.generation)
            && membership.epoch == own.epoch)
    }

    /// `None` if the add-on is to be removed.
    fn desired(&self, input: &Input, membership: &Membership) -> Result<Option<DesiredAddon>> {
        let Some(addon) = input.addon.as_ref().filter(|addon| addon.enabled) else { return Ok(None) };
        let cluster = &self.cluster_store.store_context()?.cluster;
        let complete = built_in::complete(&self.name, addon, membership, cluster, &input.dns_image);
        complete.and_then(|addon| DesiredAddon::of(&addon)).map(Some).map_err(anyhow::Error::msg)
    }

    fn decide(
        &mut self,
        input: &Input,
        desired: Option<&DesiredAddon>,
        observed: &Observation,
        terms: &Constraints,
        is_retry_requested: bool,
    ) -> Decision {
        let situation = Situation {
            entry_revision: observed.stored.values().next().map(|entry| entry.revision),
            helm_revision: observed.revision.clone(),
            desired: desired.map(|addon| addon.digest),
            blocker: terms.blocker.clone(),
        };
        self.since.take_if(|(earlier, _)| *earlier != situation);
        if matches!(observed.health, Health::Down(_)) {
            self.down_since.get_or_insert_with(Instant::now);
        } else {
            self.down_since = None;
        }
        next_step::decide(&ObservedAddon {
            addon: input.addon.as_ref(),
            desired,
            entry: observed.entry.as_ref(),
            revision: observed.revision.as_ref(),
            health: observed.health.clone(),
            has_drifted: !observed.drifted.is_empty(),
            has_leftovers: !observed.leftovers().is_empty(),
            blocker: terms.blocker.as_deref(),
            may_prune: terms.may_prune,
            waited: self.since.get_or_insert((situation, Instant::now())).1.elapsed(),
            down_for: self.down_since.map_or(Duration::ZERO, |since| since.elapsed()),
            is_retry_requested,
        })
    }

    /// For an add-on whose content is in the asset store. That is read only if something has changed.
    async fn converge_stored(
        &mut self,
        input: &Input,
        digest: Sha256,
        is_retry_requested: bool,
        report: &Report<'_, AddonStatus>,
    ) -> Result<AddonStatus, Fault> {
        let terms = self.terms.borrow().clone();
        if let Some(last) = self.last_ready.as_ref().filter(|last| last.input == *input && last.terms == terms) {
            let mut api = Api::new(self.cluster_store.clients().get()?.kube.clone());
            if last.versions.are_current(&self.cluster_store, &mut api, &self.name).await? {
                return Ok(State::Ready.into());
            }
        }
        self.last_ready = None;
        let loaded = match self.loaded.take().filter(|loaded| loaded.is_for(input)) {
            Some(loaded) => Some(loaded),
            None => LoadedAddon::read(self.cluster_store.layout(), &self.name, input, digest).await?,
        };
        let Some(loaded) = loaded else {
            self.next_run_after = Instant::now() + CONTENT_POLLED_EVERY;
            return Ok(State::Working.because("this controller has yet to fetch its content"));
        };
        let outcome = self.converge(&loaded.input, Some(&loaded.desired), is_retry_requested, report).await;
        if matches!(&outcome, Ok((status, _)) if Self::is_settled(status)) {
            loaded.release();
        } else {
            self.loaded = Some(loaded);
        }
        let (status, basis) = outcome?;
        if let Some((terms, versions)) = basis
            && status == AddonStatus::from(State::Ready)
        {
            self.last_ready = Some(LastReady { input: input.clone(), terms, versions });
        }
        Ok(status)
    }

    /// Takes steps until none is left. Returns the status, and what that follows from.
    async fn converge(
        &mut self,
        input: &Input,
        desired: Option<&DesiredAddon>,
        mut is_retry_requested: bool,
        report: &Report<'_, AddonStatus>,
    ) -> Result<(AddonStatus, Option<(Constraints, Versions)>), Fault> {
        let cluster_store = self.cluster_store.clone();
        let name = self.name.clone();
        let mut api = Api::new(cluster_store.clients().get()?.kube.clone());
        let mut lease = None;
        for _ in 0..MOST_STEPS {
            let began = Instant::now();
            // Any of the causes may quote a value, so only their redacted text is kept.
            let without_values = |error: anyhow::Error| anyhow!(input.without_values(&name, &format!("{error:#}")));
            let mut observed = Observation::of(&cluster_store, &mut api, &name, desired, &mut self.not_drifted)
                .await
                .map_err(without_values)?;
            if let Health::Degraded(why) | Health::Down(why) | Health::Failed(why) = &mut observed.health {
                *why = input.without_values(&name, why);
            }
            // A large add-on that is not ready must not keep the API server busy.
            self.next_run_after = Instant::now() + (began.elapsed() * 4).clamp(SHORTEST_PAUSE, Self::EVERY);
            let terms = self.terms.borrow().clone();
            let step = match self.decide(input, desired, &observed, &terms, is_retry_requested) {
                Decision::Rest(status) => return Ok((status, Some((terms, observed.into_versions())))),
                Decision::Do(step) => step,
            };
            // What was observed before the lease was taken may have been another controller's step, half done.
            let Some(lease) = &lease else {
                let node_id = &cluster_store.store_context()?.node_id;
                lease = Lease::take_at(&cluster_store, &addons::lease_key(&name), node_id).await?;
                if lease.is_none() {
                    return Ok((State::Working.because("another controller is working on it"), None));
                }
                continue;
            };
            // During the retry after a transient failure, `status` keeps showing that failure.
            let is_retry = observed.entry.as_ref().and_then(Entry::last_failure).is_some_and(|last| !last.is_lasting);
            if !is_retry && !matches!(step, AddonStep::Store(_) | AddonStep::Confirm | AddonStep::Prune) {
                report(Progress::Done(State::Working.because(step.doing())));
            }
            if matches!(step, AddonStep::Install | AddonStep::Store(_)) {
                is_retry_requested = false;
            }
            debug!(addon = %name, step = step.doing(), "taking a step");
            let steps = Steps { cluster_store: &cluster_store, api: &mut api, name: &name, input, observed };
            tokio::select! {
                taken = Box::pin(steps.take(step, desired)) => {
                    taken.map_err(without_values).with_context(|| format!("the add-on {name}"))?;
                }
                () = lease.keep() => return Err(anyhow!("the lease for the add-on {name} is lost").into()),
            }
        }
        Err(anyhow!("something keeps changing the objects of {name}; `repair: false` leaves them to it").into())
    }
}

impl Reconciler for AddonReconciler {
    type Input = Input;
    type Output = AddonStatus;
    const DOING: &'static str = "reconciling an add-on";
    const EVERY: Duration = Duration::from_secs(20);
    const RETRIES_WITHIN: Duration = Duration::from_secs(5);

    async fn run(&mut self, input: &Input, report: &Report<'_, AddonStatus>) -> Result<AddonStatus, Fault> {
        let is_retry_requested = self.retry_requests.borrow_and_update().has_changed();
        if is_retry_requested {
            self.down_since = None;
        } else {
            sleep_until(self.next_run_after.into()).await;
        }
        let membership = self.cluster_store.membership().await?;
        self.membership_revision = membership.revision;
        if !self.is_up_to_date(&membership)? {
            return Ok(State::Working.because("this controller has yet to catch up with the cluster"));
        }
        if let Some(digest) = input.stored_content() {
            return self.converge_stored(input, digest, is_retry_requested, report).await;
        }
        if let Some(loaded) = self.loaded.take() {
            loaded.release();
        }
        self.last_ready = None;
        let desired = self.desired(input, &membership)?;
        Ok(self.converge(input, desired.as_ref(), is_retry_requested, report).await?.0)
    }

    fn is_settled(status: &AddonStatus) -> bool {
        matches!(status.state, State::Ready | State::Failed | State::Waiting | State::Gone)
    }

    /// CoreDNS's values follow the membership.
    async fn nudged(&mut self) {
        if self.name == COREDNS && self.membership_revision > 0 {
            self.cluster_store.newer_than(self.membership_revision, Self::EVERY * 2).await
        } else {
            std::future::pending().await
        }
    }
}

/// Finds the add-ons that have an entry in etcd and are no longer enabled in the config.
pub struct RemovedAddons(pub ClusterStore);

impl Reconciler for RemovedAddons {
    /// The names of those that are enabled.
    type Input = BTreeSet<String>;
    type Output = Dependencies;
    const DOING: &'static str = "listing the add-ons";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, enabled: &Self::Input, _: &Report<'_, Dependencies>) -> Result<Dependencies, Fault> {
        let found = in_time(self.0.etcd()?.list(addons::ENTRIES)).await?;
        let store_context = self.0.store_context()?;
        let mut unwanted = Dependencies::new();
        for name in found.keys().filter_map(|key| key.strip_prefix(addons::ENTRIES)) {
            if !enabled.contains(name)
                && let Some(entry) = addons::read::<Entry>(&found, &addons::entry_key(name), &store_context.secrets)?
            {
                unwanted.insert(name.into(), entry.depends_on);
            }
        }
        Ok(unwanted)
    }

    fn is_settled(unwanted: &Dependencies) -> bool {
        unwanted.is_empty()
    }
}
