//! Keeps one add-on as the config wants it. Each has a task of its own, so that none holds another up.
//!
//! Every controller looks. One that finds a step to take does so under that add-on's lease.

mod api;
mod helm;
mod observe;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use evenkeel_api::{
    addons::{AddonStatus, State},
    record::addons,
    status::Progress,
};
use evenkeel_config::{Addon, COREDNS, Sha256};
use evenkeel_plan::{
    addons::{
        Dependencies, DesiredAddon, built_in,
        health::Health,
        helm::Revision,
        next_step::{self, AddonStep, Decision, Entry, ObservedAddon},
    },
    diagnostics::redaction,
};
use tokio::{sync::watch, time::sleep_until};

use self::{
    api::Api,
    observe::{Cleared, Observation},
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
const SHORTEST_REST: Duration = Duration::from_millis(150);

#[derive(Clone, PartialEq)]
pub struct Input {
    /// Absent: the config no longer names it.
    pub addon: Option<Addon>,
    pub helm: PathBuf,
    pub dns_image: String,
    /// For pulling charts.
    pub environment: BTreeMap<String, String>,
}

impl Input {
    fn secrets(&self, name: &str) -> Vec<String> {
        self.addon.as_ref().map(|addon| addon.secrets(name)).unwrap_or_default()
    }

    /// For what the API server or a pod has said.
    fn without_values(&self, name: &str, message: &str) -> String {
        redaction::without(&self.secrets(name), message)
    }
}

/// Apart from the input, because a change to that would kill a Helm that is at work.
#[derive(Clone, Default, PartialEq)]
pub struct Terms {
    pub blocker: Option<String>,
    pub may_prune: bool,
}

/// All that restarts the wait when it changes: the entry's revision, the release, what is wanted, and the blocker.
type Situation = (Option<i64>, Option<Revision>, Option<Sha256>, Option<String>);

pub struct AddonReconciler {
    cluster_store: ClusterStore,
    name: String,
    /// Changes when a command wants failures tried again.
    asks: watch::Receiver<()>,
    terms: watch::Receiver<Terms>,
    since: Option<(Situation, Instant)>,
    down_since: Option<Instant>,
    cleared: Cleared,
    rests_until: Instant,
    membership_revision: i64,
}

impl AddonReconciler {
    pub fn new(
        cluster_store: ClusterStore,
        name: String,
        asks: watch::Receiver<()>,
        terms: watch::Receiver<Terms>,
    ) -> Self {
        let cleared = Cleared::new();
        let rests_until = Instant::now();
        Self {
            cluster_store,
            name,
            asks,
            terms,
            since: None,
            down_since: None,
            cleared,
            rests_until,
            membership_revision: 0,
        }
    }

    /// The outer none: this controller's config is not the cluster's, as when it has just come back.
    async fn wanted(&mut self, input: &Input) -> Result<Option<Option<DesiredAddon>>> {
        let store_context = self.cluster_store.store_context()?;
        let membership = self.cluster_store.membership().await?;
        self.membership_revision = membership.revision;
        let is_current = membership.members.contains_key(&store_context.node_id)
            && (membership.members.len() == 1 || membership.generation == store_context.generation);
        let complete =
            |addon| built_in::complete(&self.name, addon, &membership, &store_context.cluster, &input.dns_image);
        let wanted =
            input.addon.as_ref().filter(|addon| addon.enabled).map(|addon| DesiredAddon::of(&complete(addon)?));
        Ok(Some(wanted.transpose().map_err(anyhow::Error::msg)?)
            .filter(|_| is_current && membership.epoch == store_context.epoch))
    }

    fn decide(&mut self, input: &Input, wanted: Option<&DesiredAddon>, look: &Observation, is_asked: bool) -> Decision {
        let terms = self.terms.borrow().clone();
        let entry_revision = look.stored.values().next().map(|entry| entry.revision);
        let situation = (entry_revision, look.revision.clone(), wanted.map(|it| it.digest), terms.blocker.clone());
        self.since.take_if(|(earlier, _)| *earlier != situation);
        let is_down = matches!(look.health, Health::Down(_));
        self.down_since = is_down.then(|| self.down_since.unwrap_or_else(Instant::now));
        next_step::decide(&ObservedAddon {
            addon: input.addon.as_ref(),
            wanted,
            entry: look.entry.as_ref(),
            revision: look.revision.as_ref(),
            health: look.health.clone(),
            has_drifted: !look.drifted.is_empty(),
            has_leftovers: !look.leftovers().is_empty(),
            blocker: terms.blocker.as_deref(),
            may_prune: terms.may_prune,
            waited: self.since.get_or_insert((situation, Instant::now())).1.elapsed(),
            down_for: self.down_since.map_or(Duration::ZERO, |since| since.elapsed()),
            is_asked,
        })
    }
}

impl Reconciler for AddonReconciler {
    type Input = Input;
    type Output = AddonStatus;
    const DOING: &'static str = "looking at an add-on";
    const EVERY: Duration = Duration::from_secs(20);
    const RETRIES_WITHIN: Duration = Duration::from_secs(5);

    async fn run(&mut self, input: &Input, report: &Report<'_, AddonStatus>) -> Result<AddonStatus, Fault> {
        let mut is_asked = self.asks.borrow_and_update().has_changed();
        if is_asked {
            self.down_since = None;
        } else {
            sleep_until(self.rests_until.into()).await;
        }
        let Some(wanted) = self.wanted(input).await? else {
            return Ok(State::Working.because("this controller has yet to catch up with the cluster"));
        };
        let cluster_store = self.cluster_store.clone();
        let name = self.name.clone();
        let wanted = wanted.as_ref();
        let mut api = Api::new(cluster_store.clients().get()?.kube.clone());
        let mut lease = None;
        for _ in 0..MOST_STEPS {
            let began = Instant::now();
            let without_values = |error: anyhow::Error| anyhow!(input.without_values(&name, &format!("{error:#}")));
            let mut look = Observation::at(&cluster_store, &mut api, &name, wanted, &mut self.cleared)
                .await
                .map_err(without_values)?;
            if let Health::Partly(why) | Health::Down(why) | Health::Hopeless(why) = &mut look.health {
                *why = input.without_values(&name, why);
            }
            // A large add-on that is not ready must not keep the API server busy.
            self.rests_until = Instant::now() + (began.elapsed() * 4).clamp(SHORTEST_REST, Self::EVERY);
            let step = match self.decide(input, wanted, &look, is_asked) {
                Decision::Rest(status) => return Ok(status),
                Decision::Do(step) => step,
            };
            // What was seen before the lease was taken may have been another controller's step, half done.
            let Some(lease) = &lease else {
                lease =
                    Lease::take_at(&cluster_store, &addons::lease_key(&name), &cluster_store.store_context()?.node_id)
                        .await?;
                if lease.is_none() {
                    return Ok(State::Working.because("another controller is at work on it"));
                }
                continue;
            };
            // A try that follows a passing fault leaves that in view.
            let is_retry =
                look.entry.iter().flat_map(|it| &it.tries).flat_map(|it| &it.failure).any(|it| !it.is_lasting);
            if !is_retry && !matches!(step, AddonStep::Note(_) | AddonStep::Confirm) {
                report(Progress::Done(State::Working.because(step.doing())));
            }
            is_asked &= !matches!(step, AddonStep::Install | AddonStep::Note(_));
            let steps = Steps { cluster_store: &cluster_store, api: &mut api, name: &name, input, look };
            tokio::select! {
                taken = Box::pin(steps.take(step, wanted)) => taken.map_err(|error| without_values(error).context(format!("the add-on {name}")))?,
                () = lease.keep() => return Err(anyhow!("the lease for the add-on {name} is lost").into()),
            }
        }
        Err(anyhow!("something keeps changing the objects of {name}; `repair: false` leaves them to it").into())
    }

    fn is_settled(status: &AddonStatus) -> bool {
        matches!(status.state, State::Ready | State::Failed | State::Waiting | State::Gone)
    }

    /// CoreDNS's values follow the membership.
    async fn nudged(&mut self) {
        let has_changed = async || self.cluster_store.newer_than(self.membership_revision, Self::EVERY * 2).await;
        if self.name == COREDNS && self.membership_revision > 0 {
            has_changed().await
        } else {
            std::future::pending().await
        }
    }
}

/// Finds the add-ons that are in the record and that the config no longer wants.
pub struct Unwanted(pub ClusterStore);

impl Reconciler for Unwanted {
    /// Those that it wants.
    type Input = BTreeSet<String>;
    type Output = Dependencies;
    const DOING: &'static str = "listing the add-ons";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, wanted: &Self::Input, _: &Report<'_, Dependencies>) -> Result<Dependencies, Fault> {
        let found = in_time(self.0.etcd()?.list(addons::ENTRIES)).await?;
        let store_context = self.0.store_context()?;
        let mut unwanted = Dependencies::new();
        for name in found.keys().filter_map(|key| key.strip_prefix(addons::ENTRIES)).filter(|it| !wanted.contains(*it))
        {
            let entry: Option<Entry> = addons::read(&found, &addons::entry_key(name), &store_context.secrets)?;
            unwanted.extend(entry.map(|entry| (name.into(), entry.depends_on)));
        }
        Ok(unwanted)
    }

    fn is_settled(unwanted: &Dependencies) -> bool {
        unwanted.is_empty()
    }
}
